"""Small stores of made-up data, so that each example runs without an argument."""

import atexit
import json
import os
import random
import shutil
import tempfile
import wave
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import snugbatch as sb

ENGLISH = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
GERMAN = ["eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun"]


def tokens(language: list[str] = ENGLISH) -> Path:
    folder = _scratch_folder()
    sb.Tokens.build([{"text": " ".join(words)} for words in _phrases(language)], folder / "store", tokenizer="bytes")
    return folder / "store"


def labelled_texts() -> Path:
    path, languages = _scratch_folder() / "train.jsonl", [ENGLISH, GERMAN]
    records = ({"text": " ".join(words), "label": n} for n, own in enumerate(languages) for words in _phrases(own))
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def annotated_pairs() -> Path:
    """Each has a query, its translation as a passage, another text with its language as a label, and tagged words."""
    path, chance, records = _scratch_folder() / "train.jsonl", random.Random(0), []
    for english, german in zip(_phrases(ENGLISH), _phrases(GERMAN), strict=True):
        label, other = chance.choice([("English", english), ("German", german)])
        record = {"query": " ".join(english), "passage": " ".join(german), "other": " ".join(other), "label": label}
        records.append(
            {**record, "words": english, "tags": ["odd" if word in ENGLISH[::2] else "even" for word in english]}
        )
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def word_tokenizer():
    from transformers import BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *ENGLISH, *GERMAN]
    return BertTokenizer({token: number for number, token in enumerate(tokens)}, do_lower_case=False)


def preferences() -> Path:
    path = _scratch_folder() / "pairs.jsonl"
    answers = zip(_phrases(ENGLISH), _phrases(GERMAN), strict=True)
    records = (
        {"prompt": f"Say phrase {number}: ", "chosen": " ".join(good), "rejected": " ".join(bad)}
        for number, (good, bad) in enumerate(answers)
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def pairs() -> Path:
    folder = _scratch_folder()
    for name, words in [("train.en", ENGLISH), ("train.de", GERMAN)]:
        (folder / name).write_text("".join(" ".join(phrase) + "\n" for phrase in _phrases(words)), "utf-8")
    sb.Pairs.build(folder / "train.en", folder / "train.de", folder / "store")
    return folder / "store"


def lines() -> Path:
    folder = _scratch_folder()
    labels = ["".join(digits[:8]) for digits in _phrases(list("123456789"))]
    for number, label in enumerate(labels):
        image = Image.new("RGB", (7 * len(label) + 8, 16), "white")
        ImageDraw.Draw(image).text((4, 2), label, fill="black")
        image.save(folder / f"{number}.png")
    (folder / "labels.txt").write_text("".join(f"{i}.png\t{label}\n" for i, label in enumerate(labels)), "utf-8")
    sb.Lines.build(folder / "labels.txt", folder / "store")
    return folder / "store"


def images() -> Path:
    folder, chance = _scratch_folder(), random.Random(0)
    (folder / "images").mkdir()
    for number in range(40):
        size, colour = (chance.randint(64, 160), chance.randint(64, 160)), chance.choice(["red", "green", "blue"])
        image = Image.new("RGB", size, "white")
        ImageDraw.Draw(image).ellipse((0, 0, *size), fill=colour)
        image.save(folder / f"images/a {colour} ellipse_{number}.png")
    sb.Images.build(folder / "images", folder / "store")
    return folder / "store"


def speech() -> Path:
    """A manifest: of the real clips in SNUGBATCH_DATA if they are there, and otherwise of a tone for each word."""
    if (data := os.environ.get("SNUGBATCH_DATA")) and (real := Path(data, "speech/manifest.jsonl")).exists():
        return real
    folder, time = _scratch_folder(), np.arange(2400) / 8000
    with (folder / "manifest.jsonl").open("w", encoding="utf-8") as manifest:
        for number, words in enumerate(_phrases(ENGLISH)[:100]):
            tones = np.concatenate([np.sin(2 * np.pi * 200 * (1 + ENGLISH.index(word)) * time) for word in words])
            with wave.open(str(folder / f"{number}.wav"), "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes((tones * 10_000).astype("<i2").tobytes())
            print(json.dumps({"audio_filepath": f"{number}.wav", "text": " ".join(words)}), file=manifest)
    return folder / "manifest.jsonl"


def dialogues() -> Path:
    """LLaMA-Factory's six in SNUGBATCH_DATA if they are there, and otherwise some about plain colours."""
    if (data := os.environ.get("SNUGBATCH_DATA")) and (real := Path(data, "dialogues/mllm_demo.json")).exists():
        return real
    folder, records = _scratch_folder(), []
    for number, colour in enumerate(["red", "green", "blue"] * 5):
        Image.new("RGB", (40 + 10 * number, 80), colour).save(folder / f"{number}.png")
        turns = [{"from": "human", "value": "<image>Which colour?"}, {"from": "gpt", "value": f"It is {colour}."}]
        records.append({"conversations": turns, "images": [f"{number}.png"]})
    (folder / "train.json").write_text(json.dumps(records), "utf-8")
    return folder / "train.json"


def _phrases(words: list[str]) -> list[list[str]]:
    """The same numbers in each language, from 1 to 12 of them a phrase."""
    chance = random.Random(0)
    return [chance.choices(words, k=chance.randint(1, 12)) for _ in range(200)]


def _scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="snugbatch-example-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)
