"""Inputs of any size for each kind of data, made by repeating real ones, and how each is built and batched."""

import json
import lzma
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count, cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import snugbatch as sb
from benchmarks.harness import data

_DOCUMENT_BYTES = 4000
_FEATURE_WIDTH = 1024


@dataclass(frozen=True)
class Workload:
    """`pieces(folder)` writes on for ever, and yields the size of each piece that it has written."""

    pieces: Callable[[Path], Iterator[int]]
    build: Callable[..., Any]
    strategy: Any

    def write(self, folder: Path, size: float) -> Path:
        folder.mkdir()
        for written in self.pieces(folder):
            if (size := size - written) <= 0:
                break
        return folder


def gpt2_beside(inputs: Path) -> str:
    """It is fetched with the inputs, so that no build asks the hub."""
    return str(inputs.with_name("gpt2.json"))


@cache
def _documents() -> list[bytes]:
    """Runs of whole lines from all five languages, shuffled, as JSON Lines."""
    documents, lines = [], bytearray()
    for path in sorted(data("text").glob("*.txt.xz")):
        for line in lzma.decompress(path.read_bytes()).splitlines(keepends=True):
            lines += line
            if len(lines) >= _DOCUMENT_BYTES:
                documents.append(json.dumps({"text": lines.decode()}, ensure_ascii=False).encode() + b"\n")
                lines.clear()
    return [documents[number] for number in np.random.default_rng(0).permutation(len(documents))]


def _text(folder: Path) -> Iterator[int]:
    """In two files, since datatrove gives each worker whole ones."""
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("openai-community/gpt2", "tokenizer.json"), gpt2_beside(folder))
    with (folder / "0.jsonl").open("wb") as first, (folder / "1.jsonl").open("wb") as second:
        for file, document in zip(cycle([first, second]), cycle(_documents())):
            yield file.write(document)


def _sentences(folder: Path) -> Iterator[int]:
    sides = [lzma.decompress(data(f"parallel/multi30k/train.{side}.xz").read_bytes()) for side in ("en", "de")]
    with (folder / "source").open("wb") as source, (folder / "target").open("wb") as target:
        while True:
            yield source.write(sides[0]) + target.write(sides[1])


def _videos(folder: Path) -> Iterator[int]:
    import h5py

    phoenix = [data(f"parallel/phoenix2014t/train.{part}").read_bytes().splitlines() for part in ("gloss", "de")]
    frames = np.load(data("lengths/phoenix2014t_train_frames.npy"))
    noise = np.random.default_rng(0).random((frames.max(), _FEATURE_WIDTH), np.float32)
    with (
        (folder / "source").open("wb") as source,
        (folder / "target").open("wb") as target,
        h5py.File(folder / "features.h5", "w") as features,
    ):
        for key, (gloss, german, length) in enumerate(cycle(zip(*phoenix, frames, strict=True))):
            features[str(key)] = noise[:length]
            yield source.write(gloss + b"\n") + target.write(german + b"\n") + noise[:length].nbytes


def _lines(folder: Path) -> Iterator[int]:
    labelled = [line.split("\t") for line in data("ocr/labels.txt").read_text("utf-8").splitlines()]
    with (folder / "labels.txt").open("w", encoding="utf-8") as labels:
        for round_ in count():
            (folder / str(round_)).mkdir()
            for number, (path, label) in enumerate(labelled):
                labels.write(f"{round_}/{number}.png\t{label}\n")
                yield _copy(data("ocr") / path, folder / f"{round_}/{number}.png")


def _photos(folder: Path) -> Iterator[int]:
    for round_ in count():
        (copies := folder / str(round_)).mkdir()
        for photo in sorted(data("photos").glob("*.jpg")):
            yield sum(_copy(file, copies / file.name) for file in (photo, photo.with_suffix(".txt")))


def linked_folder(folder: Path, photos: list[Path], count: int) -> Path:
    """`count` photos with captions, as hard links to one copy of each of `photos`."""
    originals = folder / ".originals"
    originals.mkdir(parents=True)
    photos = [Path(shutil.copy(photo, originals)) for photo in photos]
    for number in range(count):
        photo = photos[number % len(photos)]
        path = folder / f"{number // 1000:02}" / f"{number:05}.jpg"
        path.parent.mkdir(exist_ok=True)
        os.link(photo, path)
        path.with_suffix(".txt").write_text(f"a photo of {photo.stem}\n", "utf-8")
    return folder


def large_baseline_jpegs() -> list[Path]:
    return [path for path in sorted(data("photos/large").glob("*.jpg")) if "progressive" not in Image.open(path).info]


def _copy(source: Path, target: Path) -> int:
    return shutil.copyfile(source, target).stat().st_size


def _build_tokens(folder: Path, out: Path, **options: Any) -> sb.Tokens:
    return sb.Tokens.build(folder, out, tokenizer=gpt2_beside(folder), eos="<|endoftext|>", **options)


def _build_pairs(folder: Path, out: Path, **options: Any) -> sb.Pairs:
    features = next(folder.glob("*.h5"), None)
    return sb.Pairs.build(folder / "source", folder / "target", out, features=features, **options)


def _build_lines(folder: Path, out: Path, **options: Any) -> sb.Lines:
    return sb.Lines.build(folder / "labels.txt", out, max_width=512, **options)


WORKLOADS = {
    "tokens": Workload(_text, _build_tokens, sb.Packed(2048, rows=8, overlong="split")),
    "pairs": Workload(_sentences, _build_pairs, sb.Padded(16384)),
    "features": Workload(_videos, _build_pairs, sb.Padded({"source": 1024, "target": 1024, "frames": 4096})),
    "lines": Workload(_lines, _build_lines, sb.Padded(batch_size=64)),
    "images": Workload(_photos, sb.Images.build, sb.AspectBuckets(256, 32)),
}
