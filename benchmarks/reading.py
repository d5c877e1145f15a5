"""From a file to checked UTF-8 texts, ready for the tokenizer."""

import csv
import lzma
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import orjson

from benchmarks.harness import Table, agree, data, race, run, scratch
from snugbatch.bpe.training.corpus import Corpus
from snugbatch.core import utf8
from snugbatch.core.ragged import Ragged


def blocks(path: Path) -> Iterator[Ragged]:
    return Corpus.open(path, None, field=None, document="line", encoding=None, skip_bad=False).blocks()


def python_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8", newline="\n") as file:
        yield from (line.removesuffix("\n") for line in file if not line.isspace())


def orjson_texts(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        yield from (orjson.loads(line)["text"] for line in file)


def csv_texts(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8", newline="") as file:
        yield from (text for _, text in islice(csv.reader(file), 1, None))


def reading() -> Table:
    table = Table(["input", "snugbatch, MB/s", "peer", "peer, MB/s", "ratio"])
    with scratch(0.1) as folder:
        for language, name in [("English", "en"), ("Telugu", "te")]:
            plain, records, rows = (folder / f"corpus.{suffix}" for suffix in ("txt", "jsonl", "csv"))
            plain.write_bytes(lzma.decompress(data(f"text/{name}.txt.xz").read_bytes()))
            lines = enumerate(python_lines(plain))
            records.write_bytes(b"".join(orjson.dumps({"id": i, "text": line}) + b"\n" for i, line in lines))
            with rows.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("id", "text"), *enumerate(python_lines(plain))])
            for form, path, peer_name, peer in [
                ("text", plain, "Python's `open`", python_lines),
                ("JSON Lines", records, "orjson", orjson_texts),
                ("CSV", rows, "Python's `csv`", csv_texts),
            ]:
                ours = [text for block in blocks(path) for text in utf8.as_strings(block)]
                agree(ours == list(peer(path)), f"{language} {form}")
                seconds = race(
                    {
                        "ours": lambda path=path: sum(map(len, blocks(path))),
                        "peer": lambda path=path, peer=peer: sum(map(len, peer(path))),
                    }
                )
                megabytes = path.stat().st_size / 1e6
                table.add(
                    f"{language}, {form}",
                    f"{megabytes / seconds['ours']:,.0f}",
                    peer_name,
                    f"{megabytes / seconds['peer']:,.0f}",
                    f"{seconds['peer'] / seconds['ours']:.1f}",
                )
    return table


if __name__ == "__main__":
    run({"reading": reading})
