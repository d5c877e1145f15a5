"""Writes the files that the saved stores are built from. Each archive carries them, so no encoder's bytes matter."""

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
import soundfile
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
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    foreign = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    foreign.normalizer = tokenizers.normalizers.Lowercase()
    foreign.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    foreign.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    foreign.add_special_tokens(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
    foreign.save("wordpiece.json")


def dialogue(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def write_tokens():
    texts, answers = sentences(14, 1), sentences(14, 2, 4)
    draw = random.Random(3)
    ids = [[draw.randrange(300) for _ in range(draw.randint(2, 30))] for _ in range(14)]
    write("text.txt", lines([*texts[:5], "", *texts[5:]]))
    write("text.txt.gz", gzip.compress(lines(answers).encode(), mtime=0))
    write("text.csv", table([("id", "text"), *((row, f'{text}, "so"\nit is') for row, text in enumerate(texts))]))
    pq.write_table(pa.table({"text": answers}), "text.parquet", row_group_size=5)
    write("ids.jsonl", json_lines({"tokens": row} for row in ids))
    write("wide.jsonl", json_lines([row[0] * 1000, *row] for row in ids))
    masked = [{"tokens": [-row[0], *row[1:]]} for row in ids[:7]]
    masked += [{"input_ids": row, "labels": [-100, *row[1:]]} for row in ids[7:]]
    write("masked.jsonl", json_lines(masked))
    write("bad.jsonl", lines(["[1, 2]", "{", '{"tokens": [2.5]}', "", "[3, 9, 9]", "[4, 5]", "[6]", "[7, 8]"]))

    turns = list(zip(texts, answers, strict=True))
    write("prompts.jsonl", json_lines({"prompt": text, "completion": f" {answer}"} for text, answer in turns))
    write("chats.jsonl", json_lines({"messages": dialogue(*turn * (1 + row % 2))} for row, turn in enumerate(turns)))
    labelled = [{"text": text, "label": row % 3, "score": row / 4, "name": f"n{row}"} for row, text in enumerate(texts)]
    write("labelled.jsonl", json_lines(labelled))
    write("tagged.jsonl", json_lines({"tokens": row, "tags": [token % 5 for token in row]} for row in ids))
    preferences = [
        {"prompt": text, "chosen": f" {answer}", "rejected": f" not {answer}", "margin": row / 2}
        for row, (text, answer) in enumerate(turns)
    ]
    write("preferences.jsonl", json_lines(preferences))


def write_pairs():
    sources, targets = sentences(14, 5, 6), sentences(14, 6)
    pairs = list(zip(sources, targets, strict=True))
    write("train.src", lines(sources))
    write("train.tgt", lines(targets))
    write("vocab.txt", lines(WORDS[:-2]))
    write("pairs.jsonl", json_lines({"source": a, "target": b, "domain": len(a) % 3} for a, b in pairs))
    keys = [-1 if row % 4 == 3 else row for row in range(len(pairs))]
    write("keyed.tsv", table([("video", "gloss", "text"), *zip(keys, sources, targets, strict=True)], "\t"))

    draw = np.random.default_rng(7)
    Path("frames").mkdir()
    with h5py.File("frames.h5", "w") as file:
        for row in range(len(pairs)):
            for variant in ("", "_0", "_1")[: 1 + row % 3]:
                file[f"{row}{variant}"] = draw.integers(-9, 9, (draw.integers(20, 40), 2)).astype(np.float32) / 4
            np.save(f"frames/{row}.npy", file[str(row)][()])

    write("codes.bpe", CODES)
    codes = sb.Tokenizer.load("codes.bpe")
    pieces = {word: "@@ ".join(codes.decode([number]) for number in codes.encode(word)) for word in WORDS[:10]}
    texts = [[" ".join(pieces.get(word, word) for word in text.split()) for text in pair] for pair in pairs]
    tagged = (f"{key} {'<aug> ' * (key % 5 == 1)}{text}" for key, (text, _) in zip(keys, texts, strict=True))
    write("slt.src", lines(tagged))
    write("slt.tgt", lines(text for _, text in texts))
    letters = [f"{letter}{mark}" for letter in sorted(set("".join(WORDS[:10]))) for mark in ("", "@@")]
    write("slt.vocab", lines(dict.fromkeys(["<aug>", *" ".join(pieces.values()).split(), *letters, "lo@@"])))


def write_lines():
    labels = sentences(8, 8, 3)
    files = [picture(12 + 5 * row, 4 + row % 3, row) for row in range(7)] + [picture(20, 6, 0, mode="RGBA")]
    paths = [f"img/{row}.png" for row in range(len(files))]
    for path, content in zip(paths, files, strict=True):
        write(f"ocr/{path}", content)
    rows = list(zip(paths, labels, strict=True))
    write("ocr/train.txt", lines(map("\t".join, rows)))
    write("ocr/writers.csv", table([("file_name", "text", "writer"), *((*row, len(row[1])) for row in rows)]))
    with lmdb.open("ocr.lmdb", lock=False) as database, database.begin(write=True) as transaction:
        for row, ((path, label), content) in enumerate(zip(rows, files, strict=True)):
            for key, value in (("image", content), ("label", label.encode()), ("path", path.encode())):
                transaction.put(f"{key}-{row:09}".encode(), value)


def write_photos():
    turned = Image.Exif()
    turned[0x0112] = 6
    write("photos/a red fox_001.png", picture(20, 15, 0))
    write("photos/clear.png", picture(11, 17, 1, mode="RGBA"))
    write("photos/clear.txt", " through glass, wet, at night, far \n")
    write("photos/large.jpg", picture(100, 68, 2, "JPEG", quality=40))
    write("photos/large.txt", "sks, river, bank, rain, sun")
    write("photos/turned.jpg", picture(25, 15, 3, "JPEG", exif=turned))
    write("photos/turned.txt", "upright")
    write("photos/twice/grey.png", picture(15, 16, 4, mode="L"))
    write("photos/twice/grey.txt", "grey, flat, dull")
    write("photos/twice/small.bmp", picture(9, 7, 5, "BMP"))
    write("photos/twice/small.caption", "enlarged")
    write("photos/twice/multiply.txt", "2.5")
    for number in range(2):
        write(f"photos/listed/{number}.png", picture(18 + number, 12, number))
    captions = [("0.png", "über"), ("0.png", "again"), ("1.png", "snow, rain")]
    write("photos/listed/metadata.jsonl", json_lines({"file_name": name, "text": text} for name, text in captions))

    files, texts = [picture(9 + number, 14 - number, number) for number in range(6)], sentences(6, 9, 3)
    for number, content in enumerate(files):
        write(f"masked/{number}.png", content)
        write(f"masked/{number}-masklabel.png", picture(9 + number, 14 - number, 50 + number, mode="L"))
        write(f"masked/{number}.txt", texts[number])
        write(f"kohya/{('3_red fox', '1_snow')[number % 2]}/{number}.png", content)
    images = [{"bytes": content, "path": None} for content in files]
    pq.write_table(pa.table({"image": images, "text": texts, "score": [0.5, 1, 2] * 2}), "photos.parquet")

    seen = [
        {"messages": dialogue(f"<image>{text}?", "Yes."), "images": [f"masked/{number}.png"]}
        for number, text in enumerate(texts)
    ]
    seen[2] = {"messages": dialogue("Two and two?", "Four.")}
    seen[4] = {"messages": dialogue("<image> or <image>", "No."), "images": ["masked/4.png", "masked/2.png"]}
    write("seen.jsonl", json_lines(seen))


def write_records():
    Path("clips").mkdir()
    records = []
    for row, text in enumerate(sentences(6, 10, 3)):
        sound = np.sin(np.arange(40 + 15 * row) * (row + 1) / 9) / 2
        soundfile.write(f"clips/{row}.wav", sound, 8000, "FLOAT" if row == 4 else "PCM_16")
        files = {"audio": f"clips/{row}.wav", "image": f"masked/{row}.png", "frames": f"frames/{row}.npy"}
        values = {"speaker": row % 2, "name": f"n{row}", "clean": row > 2, "weight": row / 4}
        arrays = {"codes": [list(range(row + 2))] * 2, "spans": " ".join(f"{n}-{n + row}" for n in range(row + 1))}
        records.append({"text": text, **files, **values, **arrays})
    write("records.jsonl", json_lines(records))


def write_token_file():
    """More documents than count as one shard."""
    documents = [[1 + number % 250] * (1 + number % 3) + [0] for number in range(8400)]
    np.concatenate(documents).astype(np.uint16).tofile("bare.bin")


def write_all():
    """Into the current folder."""
    for writer in (write_tokenizers, write_tokens, write_pairs, write_lines, write_photos, write_records):
        writer()
