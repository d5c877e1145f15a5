"""The inputs that `tests.released_batches` builds from. They are kept in its fixture, so no encoder's bytes matter."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
from PIL import Image

import snugbatch as sb

WORDS = "the low lower newest wider river bank rain snow sun über café పుస్తకం 20".split()  # noqa: SIM905
CODES = "#version: 0.2\nl o\ne r</w>\nlo w\nn e\nw e\nr a\ni n</w>\ns n\nt h\nth e</w>\n"


def sentences(count, seed, longest=9):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, longest))) for _ in range(count)]


def write(name, content, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))


def lines(texts):
    return "".join(f"{text}\n" for text in texts)


def json_lines(records):
    return lines(json.dumps(record, ensure_ascii=index % 2 == 0) for index, record in enumerate(records))


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def picture(width, height, seed, format="PNG", mode="RGB", **options):
    """Smooth colour under some noise, so that a shifted crop or another filter shows."""
    draw = np.random.default_rng(seed)
    coarse = Image.fromarray(draw.integers(0, 256, (4, 5, 4), np.uint8)[..., : 4 if mode == "RGBA" else 3])
    pixels = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR), np.int64)
    noisy = np.clip(pixels + 24 * draw.integers(-1, 2, (height, width, 1)), 0, 255).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(noisy).convert(mode).save(file, format, **options)
    return file.getvalue()


def write_tokenizers():
    texts = sentences(60, 0)
    sb.Tokenizer.train(texts=texts, vocab_size=310, special=["</s>", "<pad>"]).save("tokenizer.json")
    # With a normaliser, only Hugging Face's library can run it.
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
    foreign = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    foreign.normalizer = tokenizers.normalizers.Lowercase()
    foreign.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    foreign.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    foreign.add_special_tokens(["[PAD]", "[UNK]", "[CLS]", "[SEP]"])
    foreign.save("wordpiece.json")


def write_tokens():
    texts, answers = sentences(14, 1), sentences(14, 2, 4)
    draw = random.Random(3)
    ids = [[draw.randrange(300) for _ in range(draw.randint(2, 40))] for _ in range(14)]
    write("text.txt", lines([*texts[:5], "", *texts[5:]]))
    write("text.txt.gz", gzip.compress(lines(texts).encode()))
    write("utf16.txt", lines(texts).replace("\n", "\r\n"), "utf-16")
    write("latin.txt", lines(["café über", "the river"]), "cp1252")
    write("paragraphs.txt", "\n\n".join(f"{text}\n{answer}" for text, answer in zip(texts, answers, strict=True)))
    write("text.jsonl", json_lines({"id": row, "text": f'{text}\n"so"'} for row, text in enumerate(texts)))
    write("text.json", json.dumps([{"body": text} for text in texts], indent=1))
    rows = [("id", "text"), *((row, f'{text}, "so"\nit is' if row % 3 else text) for row, text in enumerate(texts))]
    write("text.csv", table(rows))
    write("semicolons.csv", table(rows, ";"), "utf-8-sig")
    write("text.tsv", lines(["id\ttext", '0\t"low" he said', *(f"{row}\t{text}" for row, text in enumerate(texts))]))
    pq.write_table(pa.table({"text": texts}), "text.parquet", row_group_size=5)
    pq.write_table(pa.table({"input_ids": ids, "labels": [[-100, *row[1:]] for row in ids]}), "ids.parquet")
    with pa.ipc.new_stream("ids.arrow", pa.table({"tokens": ids}).schema) as writer:
        writer.write_table(pa.table({"tokens": ids}))
    write("ids.jsonl", json_lines({"tokens": row} for row in ids))
    write("wide.jsonl", json_lines([row[0] * 1000, *row] for row in ids))
    masked = [{"tokens": [-row[0], *row[1:]]} for row in ids[:4]]
    masked += [{"input_ids": row, "labels": [-100, *row[1:]]} for row in ids[4:8]]
    masked += [{"input_ids": row, "loss_mask": [place % 2 for place in range(len(row))]} for row in ids[8:11]]
    masked += [{"input_ids": [*row, 0], "attention_mask": [1] * len(row) + [0]} for row in ids[11:]]
    write("masked.jsonl", json_lines(masked))
    write("bad.jsonl", lines(['{"tokens": [1, 2]}', "{", '{"tokens": [2.5]}', "", "[]", '{"tokens": [-3]}', "[4, 5]"]))
    turns = list(zip(texts, answers, strict=True))
    write("prompts.jsonl", json_lines({"prompt": text, "completion": f" {answer}"} for text, answer in turns))
    write("prompts.csv", table([("prompt", "completion"), *turns]))
    dialogues = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in turns]
    write("chats.jsonl", json_lines({"messages": turns * (1 + row % 2)} for row, turns in enumerate(dialogues)))
    for number, text in enumerate(sentences(9, 4, 3)):
        write(f"many/{number % 3}/{number:03}.txt", f"{text}\n")
    for name, part in (("a", ids[:7]), ("b", ids[7:])):
        write(f"internlm/{name}/train.bin", json_lines({"tokens": row} for row in part))


def write_pairs():
    sources, targets = sentences(14, 5, 6), sentences(14, 6)
    pairs = list(zip(sources, targets, strict=True))
    write("train.src", lines(sources))
    write("train.tgt", lines(targets))
    write("train.tgt.gz", gzip.compress(lines(targets).encode()))
    write("bad.tgt", lines([*targets[:3], "", *targets[4:]]))
    write("vocab.txt", lines(WORDS[:-2]))
    write("pairs.tsv", lines(map("\t".join, pairs)))
    write("pairs.csv", table([("id", "en", "de"), *((row, a, f'{b}, "so"') for row, (a, b) in enumerate(pairs))]))
    write("pairs.jsonl", json_lines({"source": a, "target": b} for a, b in pairs))
    write("translation.jsonl", json_lines({"translation": {"en": a, "de": b}} for a, b in pairs))
    pq.write_table(pa.table({"src": sources, "tgt": targets}), "pairs.parquet")
    keys = [-1 if row % 4 == 3 else row for row in range(len(pairs))]
    write("keyed.tsv", table([("video", "gloss", "text"), *zip(keys, sources, targets, strict=True)], "\t"))

    write(
        "far.tsv", table([("key", "source", "target"), *zip((0, 1396, 1, 9999), sources, targets, strict=False)], "\t")
    )
    for key in (0, 1, 1396, 9999):  # A shard ends with the key 1396.
        Path("far").mkdir(exist_ok=True)
        np.save(f"far/{key}.npy", np.arange(40.0 + key % 3).reshape(-1, 1) + key)

    draw = np.random.default_rng(7)
    Path("frames").mkdir()
    with h5py.File("frames.h5", "w") as file:
        for row in range(len(pairs)):
            for variant in ("", "_0", "_1")[: 1 + row % 3]:
                file[f"{row}{variant}"] = draw.integers(-9, 9, (draw.integers(20, 50), 2)).astype(np.float32) / 4
            np.save(f"frames/{row}.npy", file[str(row)][()])

    write("codes.bpe", CODES)
    codes = sb.Tokenizer.load("codes.bpe")
    segmented = [[codes.decode([number]) for number in codes.encode(word)] for word in WORDS[:10]]
    pieces = {word: "@@ ".join(parts) for word, parts in zip(WORDS, segmented, strict=False)}
    texts = [[" ".join(pieces.get(word, word) for word in text.split()) for text in pair] for pair in pairs]
    tagged = (f"{key} {'<aug> ' * (key % 5 == 1)}{text}" for key, (text, _) in zip(keys, texts, strict=True))
    write("slt.src", lines(tagged))
    write("slt.tgt", lines(text for _, text in texts))
    letters = [f"{letter}{mark}" for letter in sorted(set("".join(WORDS[:10]))) for mark in ("", "@@")]
    write("slt.vocab", lines(dict.fromkeys(["<aug>", *" ".join(pieces.values()).split(), *letters, "lo@@"])))


def write_lines():
    labels = sentences(12, 8, 3)
    files = [picture(14 + 9 * row, 10 + row % 4, row, ("PNG", "BMP", "JPEG")[row % 3]) for row in range(11)]
    files.append(picture(30, 12, 0, mode="RGBA"))
    paths = [f"img/{row}.png" for row in range(len(files))]
    for path, content in zip(paths, files, strict=True):
        write(f"ocr/{path}", content)
    rows = list(zip(paths, labels, strict=True))
    write("ocr/train.txt", lines(map("\t".join, rows)))
    write("ocr/bad.txt", lines(["img/0.png\tlow", "", "img/none.png\tsun", "img/1.png\tcafe\u0301"]))
    write("ocr/table.csv", table([("text", "file_name"), *(row[::-1] for row in rows)]))
    write("ocr/img/4540.png", files[0])  # A shard ends with this name.
    write("ocr/long.txt", lines(f"img/{name}.png\t{name}" for name in (0, 1, 4540, 2, 3, 4540, 4)))
    with lmdb.open("ocr.lmdb", lock=False) as database, database.begin(write=True) as transaction:
        for row, ((path, label), content) in enumerate(zip(rows, files, strict=True)):
            for key, value in (("image", content), ("label", label.encode()), ("path", path.encode())):
                transaction.put(f"{key}-{row:09}".encode(), value)


def write_photos():
    turned = Image.Exif()
    turned[0x0112] = 6
    write("photos/a red fox_001.png", picture(40, 30, 0))
    write("photos/clear.png", picture(21, 33, 1, mode="RGBA"))
    write("photos/clear.txt", " through glass \n")
    write("photos/large.jpg", picture(200, 136, 2, "JPEG", quality=60))
    write("photos/turned.jpg", picture(50, 30, 3, "JPEG", exif=turned))
    write("photos/twice/grey.png", picture(30, 31, 4, mode="L"))
    write("photos/twice/small.bmp", picture(9, 7, 5, "BMP"))
    write("photos/twice/small.caption", "enlarged")
    write("photos/twice/multiply.txt", "2.5")
    for name in ("listed/0.png", "listed/1.png", "table/0.png", "table/1.png"):
        write(f"photos/{name}", picture(24 + len(name), 24, sum(name.encode())))
    captions = [("0.png", "über"), ("0.png", "again"), ("1.png", "snow, rain")]
    write("photos/listed/metadata.jsonl", json_lines({"file_name": name, "text": text} for name, text in captions))
    write("photos/table/metadata.csv", table([("file_name", "caption"), *captions[1:]]))
    for number in range(12):
        write(f"album/{number:02}.bmp", picture(4 + number % 3, 4, number, "BMP"))
    write("album/03_1881.bmp", picture(6, 5, 0, "BMP"))  # A shard ends with this name.
    write("album/cut.png", picture(20, 20, 0)[:200])


def write_all():
    """Into the current folder."""
    for writer in (write_tokenizers, write_tokens, write_pairs, write_lines, write_photos):
        writer()
