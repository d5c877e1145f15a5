"""The work that `benchmarks.released` times. It uses public names only, so that either release can run it.

A `Work` is set up in a folder of its own, beside the folder `inputs` that both releases share.
"""

import csv
import json
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, wraps
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

import snugbatch as sb
from benchmarks.harness import data
from benchmarks.large_inputs import WORKLOADS, gpt2_beside, large_baseline_jpegs, linked_folder
from benchmarks.tokens import instruction_ids, peak_megabytes, write_ids

SCALE = float(os.environ.get("BENCHMARK_SCALE", 1))
PACKED = sb.Packed(2048, rows=8)


@dataclass(frozen=True)
class Work:
    """`run` is timed. `output` is not: it turns what `run` returned into text or numbers that can be compared."""

    run: Callable[[], Any]
    output: Callable[[Any], Any]


def scaled(count: float) -> int:
    return max(2, round(count * SCALE))


# Inputs


def written_once(write: Callable[..., object]) -> Callable[..., Path]:
    """The function gives the path of an input, which `write(path, ...)` makes if neither release has yet."""

    @wraps(write)
    def path_of(name: str, *arguments: Any) -> Path:
        if not (path := Path("../inputs", name).resolve()).exists():
            write(path, *arguments)
        return path

    return path_of


@written_once
def _workload(path: Path, kind: str, megabytes: float) -> None:
    WORKLOADS[kind].write(path, megabytes * 1e6 * SCALE)


@written_once
def _ids(path: Path, parts: int, copies: int = 1) -> None:
    """The same samples, in any number of files."""
    samples = instruction_ids(1)
    path.mkdir()
    for part in range(parts):
        write_ids(path / f"{part:03}.jsonl", samples.take(np.arange(part, len(samples), parts)), copies)


@written_once
def _english(path: Path) -> None:
    lines = lzma.decompress(data("text/en.txt.xz").read_bytes()).decode().split("\n")
    _write_rows(path, ("id", "text"), list(enumerate(filter(str.strip, lines[: scaled(len(lines))]))))


@written_once
def _multi30k(path: Path) -> None:
    sides = (lzma.decompress(data(f"parallel/multi30k/train.{side}.xz").read_bytes()) for side in ("en", "de"))
    pairs = zip(*([" ".join(line.split()) for line in side.decode().splitlines()] for side in sides), strict=True)
    _write_rows(path, ("source", "target"), list(pairs) * scaled(5))


def _write_rows(path: Path, names: tuple[str, str], rows: list[Any]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)
        elif path.suffix == ".txt":
            file.writelines(f"{text}\n" for _, text in rows)
        else:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows([names, *rows])


@written_once
def _tiny_files(path: Path, count: int) -> None:
    for number in range(count):
        (folder := path / f"{number // 1000:03}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number:06}.txt").write_text(f"file {number}\n")


@written_once
def _short_records(path: Path, count: int) -> None:
    path.write_text("".join(f"[{100_000 + number}, 1]\n" for number in range(count)))


_linked = written_once(linked_folder)
_MEGABYTES = {"tokens": 40, "pairs": 12, "features": 200, "lines": 30, "images": 30}


def _inputs_of(kind: str) -> Path:
    return _workload(kind, kind, _MEGABYTES[kind])


def _gpt2() -> str:
    return gpt2_beside(_inputs_of("tokens"))


# Building


def _contents(store: Any) -> str:
    """A hash of all the sizes, and of some 200 samples."""
    content = sha256(store.sizes().astype(np.int64).tobytes())
    for index in range(0, len(store), 1 + len(store) // 200):
        for _, value in sorted(store[index].items()):
            content.update(value.astype(float).tobytes() if isinstance(value, np.ndarray) else str(value).encode())
    return content.hexdigest()


def _building(build: Callable[..., Any], *inputs: Any, jobs: int = 1, **options: Any) -> Work:
    def contents(store: Any) -> str:
        found = _contents(store)
        shutil.rmtree(store.path)
        return found

    return Work(lambda: build(*inputs, tempfile.mkdtemp(dir="."), jobs=jobs, **options), contents)


def build_workload(kind: str, jobs: int = 1) -> Work:
    return _building(WORKLOADS[kind].build, _inputs_of(kind), jobs=jobs)


def build_ids() -> Work:
    return _building(sb.Tokens.build, _ids("ids-twice", 1, 2))


def build_english(suffix: str) -> Work:
    return _building(sb.Tokens.build, _english(f"english.{suffix}"), tokenizer=_gpt2(), eos=False)


def build_pairs(suffix: str) -> Work:
    return _building(sb.Pairs.build, _multi30k(f"multi30k.{suffix}"), None)


def build_photos_quickly() -> Work:
    return _building(sb.Images.build, _linked("coco", sorted(data("photos").glob("*.jpg")), scaled(4000)), quick=True)


def build_memory() -> Work:
    return Work(lambda: peak_megabytes(_ids("ids-twice", 1, 2), Path(tempfile.mkdtemp(dir="."))), float)


def build_unchanged() -> Work:
    build = partial(sb.Tokens.build, _tiny_files("tiny", scaled(100_000)), "store", tokenizer="bytes", jobs=1)
    build()
    return Work(build, lambda store: [len(store) if store.built.unchanged else np.nan])


def walk_unchanged() -> Work:
    top = _tiny_files("tiny", scaled(100_000))

    def walk() -> list[Any]:
        return [os.stat(f"{folder}/{name}") for folder, _, names in os.walk(top) for name in names]  # noqa: PTH116

    return Work(walk, lambda found: [len(found)])


# Loading


def _loading(dataset: Callable[[], Any], strategy: Any, sums: Callable[[Any], list[float]]) -> Work:
    """An epoch, planning included. Its output is sums over the batches, which hold in any order."""

    def epoch() -> Any:
        for _ in sb.Loader(dataset(), strategy, workers=0):
            pass

    @cache
    def output(_: None) -> Any:
        return np.sum([sums(batch) for batch in sb.Loader(dataset(), strategy, workers=0)], axis=0)

    return Work(epoch, output)


def _sums(*keys: str) -> Callable[[Any], list[float]]:
    return lambda batch: [np.sum(batch[key], dtype=float) for key in keys]


def _id_stores(parts: int) -> list[Any]:
    files = sorted(_ids(f"ids-{parts}", parts).iterdir())
    return [sb.Tokens.build(file, f"store-{parts}-{file.stem}", jobs=1) for file in files]


def load_packed(*, opening: bool = False) -> Work:
    (store,) = _id_stores(1)
    return _loading(
        lambda: sb.Tokens(store.path) if opening else store, PACKED, _sums("input_ids", "num_items_in_batch")
    )


def load_mix(parts: int) -> Work:
    mix = sb.Mix(_id_stores(parts))
    return _loading(lambda: mix, PACKED, _sums("input_ids", "num_items_in_batch"))


def load_padded() -> Work:
    (store,) = _id_stores(1)
    return _loading(lambda: store, sb.Padded(16384), _sums("input_ids"))


def load_records() -> Work:
    from snugbatch import fields

    store = sb.Records.build(_ids("ids-1", 1), "records", fields={"ids": fields.Text("tokens")}, jobs=1)
    return _loading(lambda: store, sb.Padded(16384), _sums("ids"))


def load_workload(kind: str) -> Work:
    store = WORKLOADS[kind].build(_inputs_of(kind), "store", jobs=1)
    sums = {
        "pairs": _sums("source", "target"),
        "features": _sums("source", "target", "features"),
        "lines": lambda batch: [(1 - batch["images"]).sum(dtype=float), batch["labels"].sum()],
        "images": partial(_mean_levels, len(store)),
    }
    return _loading(lambda: store, WORKLOADS[kind].strategy, sums[kind])


def _mean_levels(photos: int, batch: Any) -> Any:
    levels = np.zeros(photos)
    levels[batch["indices"]] = (batch["pixel_values"].mean(axis=(1, 2, 3)) + 1) * 127.5
    return levels


def load_large_photos(resolution: int) -> Work:
    store = sb.Images.build(_linked("large", large_baseline_jpegs(), 6), "store", jobs=1)
    return _loading(lambda: store, sb.AspectBuckets(resolution, 2), partial(_mean_levels, len(store)))


def load_with_dropout() -> Work:
    sides = [data(f"parallel/multi30k/train.{side}.xz") for side in ("en", "de")]
    tokenizer = sb.Tokenizer.train(sides, vocab_size=4000, special=["<eos>"], jobs=1)
    sb.Pairs.build(*sides, "store", source_tokenizer=tokenizer, target_tokenizer=tokenizer, jobs=1)
    # Opened anew, so that no round finds the draws of the one before.
    return _loading(lambda: sb.Pairs("store", dropout=0.1), sb.Padded(1024), _sums("source", "target"))


def open_many_shards() -> Work:
    sb.Tokens.build(_short_records("short.jsonl", scaled(2000)), "store", shard_bytes=16, jobs=1)

    def first_batch() -> Any:
        return next(iter(sb.Loader(sb.open_store("store"), sb.Padded(batch_size=32), shuffle=False, workers=0)))

    return Work(first_batch, lambda batch: batch["input_ids"].shape)


def plan_command() -> Work:
    (store,) = _id_stores(1)
    command = [sys.executable, "-m", "snugbatch", "plan", store.path, "--pack", "2048", "--json"]
    return Work(partial(subprocess.check_output, command), lambda printed: [json.loads(printed)["tokens"]])
