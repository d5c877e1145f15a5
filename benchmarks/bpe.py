"""The tokenizer against its peers, each on one thread."""

import io
import json
import lzma
import os
import random
import subprocess
import sys
import tempfile
from functools import cache, partial
from itertools import chain
from pathlib import Path

os.environ.update(RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import gigabpe
import gigatoken
import numpy as np
import sentencepiece
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download
from tiktoken.load import load_tiktoken_bpe
from tokenizers import models, pre_tokenizers, trainers

import snugbatch as sb
from benchmarks.harness import Table, agree, data, race, run, scratch, take_turns, timed
from tests.bpe import rewriting

NEW_TOKENIZERS = Path(__file__).parent.parent / "build" / "tokenizers-1.0"
LANGUAGES = ("en", "te", "hi", "vi", "zh")
SENTENCEPIECE = {
    "model_type": "bpe",
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "byte_fallback": True,
    "character_coverage": 1.0,
    "max_sentence_length": 1 << 20,
    "num_threads": 1,
    "minloglevel": 2,
}


@cache
def corpus(language):
    return lzma.decompress(data(f"text/{language}.txt.xz").read_bytes())


def lines_of(language):
    return [line for line in corpus(language).decode().split("\n") if line.strip()]


@cache
def gpt2_path():
    return hf_hub_download("openai-community/gpt2", "tokenizer.json")


def merges_of(tokenizer_json):
    return json.loads(tokenizer_json)["model"]["merges"]


def train_sentencepiece(path, vocab_size, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=str(path), model_writer=model, vocab_size=vocab_size, **SENTENCEPIECE, **options
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def train_tokenizers(lines, vocab_size, unit):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if unit == "byte":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=vocab_size, show_progress=False, **options))
    return tokenizer


def training():
    table = Table(["work", "snugbatch, seconds", "peer", "its seconds", "ratio"])
    with scratch(0.1) as folder:
        for language, vocab_size, split, unit in [("en", 32000, "gpt2", "byte"), ("te", 5000, "none", "char")]:
            path = folder / f"{language}.txt"
            seconds = _training_times(path, lines_of(language), vocab_size, split, unit)
            ours = seconds.pop("snugbatch")
            for peer, theirs in seconds.items():
                work = f'{vocab_size:,} ids on `{language}`, split `"{split}"`'
                table.add(work, ours.shown(".2f"), peer, theirs.shown(".2f"), f"{theirs / ours:.1f}")
    return table


def _training_times(path, lines, vocab_size, split, unit):
    path.write_text("\n".join(lines), "utf-8")
    made = {}

    def ours():
        made["ours"] = sb.Tokenizer.train(path, vocab_size=vocab_size, split=split, unit=unit, jobs=1)

    runners = {"snugbatch": ours}
    if unit == "byte":
        runners["gigabpe"] = lambda: gigabpe.train_bpe([str(path)], vocab_size, pretokenizer="bytelevel", threads=1)
    runners |= {
        "tokenizers": lambda: made.update(theirs=train_tokenizers(lines, vocab_size, unit)),
        "sentencepiece": lambda: train_sentencepiece(path, vocab_size, split_by_whitespace=split != "none"),
    }
    seconds = race(runners)
    agree(merges_of(made["ours"].to_json()) == merges_of(made["theirs"].to_str()), f"the merges of {path.name}")
    return seconds


def loaded_gpt2():
    return sb.Tokenizer.load(gpt2_path())


def encoding():
    with scratch(0.1) as folder:
        loaded_gpt2().save(folder / "gpt2.tiktoken", "tiktoken")
        os.environ["TIKTOKEN_CACHE_DIR"] = ""
        ranks = load_tiktoken_bpe(str(folder / "gpt2.tiktoken"))
    # tiktoken's own spelling of GPT-2's split, which it runs fastest.
    pattern = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
    openai = tiktoken.Encoding("gpt2", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    ways = {
        "one string": {
            "snugbatch": sb.Tokenizer.encode,
            "gigatoken": gigatoken.Tokenizer.encode,
            "tiktoken": lambda tokenizer, text: tokenizer.encode_to_numpy(text, disallowed_special=()),
        },
        "lines": {
            "snugbatch": lambda tokenizer, lines: tokenizer.encode_batch(lines, jobs=1).values,
            "gigatoken": lambda tokenizer, lines: tokenizer.encode_batch(lines, parallel=False).layout.content.data,
            "tiktoken": lambda tokenizer, lines: list(map(tokenizer.encode_ordinary, lines)),
        },
    }
    loaders = {
        "snugbatch": loaded_gpt2,
        "gigatoken": lambda: gigatoken.Tokenizer(gpt2_path()),
        "tiktoken": lambda: openai,
    }
    loaded_gpt2().encode("compiled by now")
    peers = ["gigatoken", "tokenizers 1.0", "tiktoken"]
    table = Table(["text", "as", "snugbatch, MB/s", *peers, "ratios"])
    for language in LANGUAGES:
        for way, encoders in ways.items():
            seconds = _encoding_times(language, way, loaders, encoders)
            speeds = [seconds[name].shown(".0f", rate_of=len(corpus(language)) / 1e6) for name in ["snugbatch", *peers]]
            ratios = ", ".join(f"{seconds[peer] / seconds['snugbatch']:.2f}" for peer in peers)
            table.add(f"`{language}`", way, *speeds, ratios)
    return table


def _encoding_times(language, way, loaders, encoders):
    """Every round has a new tokenizer and new strings, so no cache is warm."""
    ids = {}

    def one_round(name):
        tokenizer, text = loaders[name](), lines_of(language) if way == "lines" else corpus(language).decode()
        ids.pop(name, None)
        seconds = timed(lambda: ids.update({name: encoders[name](tokenizer, text)}))
        if isinstance(ids[name], list):
            ids[name] = np.fromiter(chain(*ids[name]), np.int32)
        return seconds

    def new_tokenizers():
        if not NEW_TOKENIZERS.is_dir():
            sys.exit(f"First run: pip install --no-deps --target {NEW_TOKENIZERS} tokenizers==1.0.0")
        script = Path(__file__).with_name("new_tokenizers.py")
        command = [sys.executable, "-P", script, gpt2_path(), folder / "text", way, folder / "ids.npy"]
        seconds = float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(NEW_TOKENIZERS)}))
        ids["tokenizers 1.0"] = np.load(folder / "ids.npy")
        return seconds

    with scratch(0.2) as folder:
        (folder / "text").write_bytes(corpus(language))
        seconds = take_turns(
            {name: partial(one_round, name) for name in loaders} | {"tokenizers 1.0": new_tokenizers}, 5
        )
    agree(all(np.array_equal(found, ids["tiktoken"]) for found in ids.values()), f"the ids of {language}")
    return seconds


def building():
    """With tokenizers that rewrite their text, of the structure of Qwen's and Llama 2's and the size of GPT-2's."""
    lines = [line for language in LANGUAGES for line in lines_of(language)]
    made = {
        "NFC, as Qwen's": rewriting.byte_level(lines[::8], 50_000),
        "SentencePiece's, as Llama 2's": rewriting.sentencepiece(lines[::8], 50_000),
    }
    stores = {}
    with scratch(2) as folder:
        texts, paths = folder / "texts.jsonl", {name: folder / f"{number}.json" for number, name in enumerate(made)}
        texts.write_text("".join(json.dumps({"text": line}, ensure_ascii=False) + "\n" for line in lines), "utf-8")
        for name, tokenizer in made.items():
            tokenizer.save(str(paths[name]))

        def build(name, tokenizer):
            stores[name] = sb.Tokens.build(texts, tempfile.mkdtemp(dir=folder), tokenizer=tokenizer, eos=False, jobs=1)

        paths = {"GPT-2's": gpt2_path(), **paths}
        seconds = race({name: partial(build, name, path) for name, path in paths.items()}, rounds=5)
        for name, tokenizer in made.items():
            tokenizer.encode_special_tokens = True
            theirs = (tokenizer.encode_batch_fast([line], add_special_tokens=False)[0].ids for line in lines)
            ours = (stores[name][index]["tokens"].tolist() for index in range(len(stores[name])))
            agree(all(one == other for one, other in zip(ours, theirs, strict=True)), f"the ids of {name}")
        megabytes = texts.stat().st_size / 1e6
    table = Table(["tokenizer", "building, MB/s", "of the speed with GPT-2's"])
    for name, timing in seconds.items():
        table.add(name, timing.shown(".0f", rate_of=megabytes), f"{next(iter(seconds.values())) / timing:.2f}")
    return table


def dropout():
    lines = lines_of("en")[::8]
    megabytes = sum(len(line.encode()) for line in lines) / 1e6
    with scratch(0.1) as folder:
        (folder / "en.txt").write_text("\n".join(lines_of("en")), "utf-8")
        ours = sb.Tokenizer.train(folder / "en.txt", vocab_size=32000, jobs=1)
        theirs = train_sentencepiece(folder / "en.txt", 32000)
    rows = {}
    runners = {
        "snugbatch": lambda: rows.update(ours=ours.encode_batch(lines, dropout=0.1, jobs=1)),
        "sentencepiece": lambda: rows.update(
            theirs=theirs.encode(lines, enable_sampling=True, alpha=0.1, num_threads=1)
        ),
    }
    seconds = race(runners, rounds=9)
    agree(list(map(ours.decode, rows["ours"])) == theirs.decode(rows["theirs"]) == lines, "the decoded lines")
    table = Table(["work", "snugbatch, MB/s", "sentencepiece", "ratio"])
    speeds = [each.shown(".1f", rate_of=megabytes) for each in seconds.values()]
    table.add("dropout 0.1, 32,000 ids of `en`", *speeds, f"{seconds['sentencepiece'] / seconds['snugbatch']:.1f}")
    return table


def compression():
    lines = lines_of("te")
    held_out, rest = lines[9::10], [line for number, line in enumerate(lines) if number % 10 != 9]
    table = Table(["split", "Telugu characters a token"])
    for split in ("words", "spaces", "none", "gpt2"):
        tokenizer = sb.Tokenizer.train(texts=rest, vocab_size=5000, split=split, jobs=1)
        rows = tokenizer.encode_batch(held_out)
        agree(list(map(tokenizer.decode, rows)) == held_out, "the decoded lines")
        table.add(f'`"{split}"`', f"{sum(map(len, held_out)) / len(rows.values):.2f}")
    return table


def long_words():
    letters = [character for character in corpus("zh").decode() if character.isalpha()]
    words = {"`z`": lambda size: "z" * size, "Chinese": lambda size: "".join(random.Random(0).choices(letters, k=size))}
    table = Table(["one word of", "work", "seconds for a million characters", "ten million", "ratio"])
    for name, make in words.items():
        short, long = (_long_word_times(make(size)) for size in (1_000_000, 10_000_000))
        for work in short:
            ratio = f"{long[work] / short[work]:.1f}"
            table.add(name, work, short[work].shown(".3f"), long[work].shown(".2f"), ratio)
    return table


def _long_word_times(word):
    gpt2, made = loaded_gpt2(), {}
    vocab_size = 256 + len(set(word)) + (16 if len(set(word)) == 1 else 2000)
    runners = {
        "training": lambda: made.update(own=sb.Tokenizer.train(texts=[word], vocab_size=vocab_size, jobs=1)),
        "encoding with the result": lambda: made.update(own_ids=made["own"].encode(word)),
        "encoding with GPT-2's": lambda: made.update(gpt2_ids=gpt2.encode(word)),
    }
    seconds = race(runners)
    agree(made["own"].decode(made["own_ids"]) == gpt2.decode(made["gpt2_ids"]) == word, "the decoded word")
    return seconds


if __name__ == "__main__":
    run(
        {
            "bpe-training": training,
            "bpe-encoding": encoding,
            "bpe-building": building,
            "bpe-dropout": dropout,
            "bpe-compression": compression,
            "bpe-long-words": long_words,
        }
    )
