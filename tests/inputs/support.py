"""Reading as a build does, and saving files as people do."""

import bz2
import gzip
import json
import lzma
import pickle
from dataclasses import dataclass, field

import pyarrow as pa

from snugbatch.core.problems import Problems
from snugbatch.inputs.opening import open_sources
from snugbatch.inputs.texts import texts_of

COMPRESSORS = {
    ".gz": gzip.compress,
    ".xz": lambda content: lzma.compress(content, preset=0),
    ".bz2": lambda content: bz2.compress(content, 1),
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}

WAYS_TO_SAVE = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.removesuffix("\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    **{suffix: lambda text, pack=pack: pack(text.encode("utf-8-sig")) for suffix, pack in COMPRESSORS.items()},
}


@dataclass
class Reading:
    records: list = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    parts: list = field(default_factory=list)
    counts: list = field(default_factory=list)

    @property
    def values(self):
        return [value for _, value in self.records]

    @property
    def digests(self):
        return [part.digest() for part in self.parts]


def read(inputs, *, texts=False, **options):
    """Everything in `inputs`, with lines counted from each file's start. Each part goes through pickle."""
    reading = Reading()
    for source in open_sources(inputs, **options):
        if source.file.path is not None:
            source = pickle.loads(pickle.dumps(source))
        before, parts = 0, [pickle.loads(pickle.dumps(part)) for part in source.parts()]
        assert source.size in (None, sum(part.size for part in parts))
        for part in parts:
            problems = Problems()
            block = part.read(problems)
            block = texts_of(block, options.get("field"), problems) if texts else block
            reading.records += [(before + line, value) for line, value in block.records(problems)]
            reading.problems += [problem.shifted(before) for problem in problems]
            reading.counts.append(len(block))
            before += block.line_count
        reading.parts += parts
    return reading


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
