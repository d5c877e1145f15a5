"""Reading as a build does, and saving files as people do."""

import bz2
import gzip
import json
import lzma
import pickle
from dataclasses import dataclass, field

import pyarrow as pa

from snugbatch.core.findings import Findings
from snugbatch.core.problems import BadRecordError
from snugbatch.inputs.blocks import BARE
from snugbatch.inputs.opening import find_inputs
from snugbatch.inputs.sources import Reading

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
    "utf-32": lambda text: text.encode("utf-32"),
    **{suffix: lambda text, pack=pack: pack(text.encode("utf-8-sig")) for suffix, pack in COMPRESSORS.items()},
}


@dataclass
class Result:
    records: list = field(default_factory=list)
    found: Findings = field(default_factory=Findings)
    chunks: list = field(default_factory=list)
    counts: list = field(default_factory=list)

    @property
    def values(self):
        return [value for _, value in self.records]

    @property
    def problems(self):
        return self.found.problems

    @property
    def digests(self):
        return [chunk.digest() for chunk in self.chunks]


def open_sources(inputs, **options):
    return find_inputs(inputs, Reading(**options)).open()


def first_block(inputs, **options):
    return next(open_sources(inputs, **options)[0].chunks()).read()


def plain_columns(block):
    """Those that fields would take from Arrow, each checked against the records."""
    table = block.content.table()
    columns = {key: block.plain_column(key) for key in ([] if table is None else table.column_names)}
    columns = {key: column for key, column in columns.items() if column is not None}
    if table is not None:
        values = list(block.content.values())
        for key, column in columns.items():
            expected = values if key == BARE else [value[key] for value in values]
            assert repr(column.to_pylist()) == repr([getattr(each, "tolist", lambda e=each: e)() for each in expected])
        for key in set(table.column_names) - {BARE}:
            assert table[key].is_valid().to_pylist() == [
                isinstance(value, BadRecordError) or value.get(key) is not None for value in values
            ]
    return columns


def read(inputs, *, texts=False, **options):
    """Everything in `inputs`, with lines counted from each file's start. What workers are sent goes through pickle."""
    result = Result()
    for source in open_sources(inputs, **options):
        if source.portable:
            source = pickle.loads(pickle.dumps(source))
        before, chunks = 0, [pickle.loads(pickle.dumps(chunk)) for chunk in source.chunks()]
        assert source.size in (None, sum(chunk.size for chunk in chunks))
        for chunk in chunks:
            block = chunk.read()
            before = before if chunk.lines_before is None else chunk.lines_before
            plain_columns(block)
            for row, record in block.rows():
                value = record.take("text") if texts and record.fields else record.value
                result.records.append((before + int(block.lines[row]), value))
            result.found.absorb(block.close(), before)
            result.counts.append(len(block))
            before += block.line_count
        result.found.absorb(source.found)
        result.chunks += chunks
    return result


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
