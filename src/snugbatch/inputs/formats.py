"""What format a file is in, by its name and by how it starts.

A `.txt` file whose first lines are all JSON objects counts as JSON Lines, unless `document` says otherwise.
"""

import re
from contextlib import suppress
from typing import Literal, TypeAlias

from snugbatch.inputs.compression import ByteStream, head_of
from snugbatch.inputs.decoding import TAR_START, TextStream
from snugbatch.inputs.jsontext import BrokenJsonError, parse_json

#: "json values" are objects one after another, each on many lines, as `jq` prints them.
Format: TypeAlias = Literal["text", "table", "json lines", "json array", "json values"]

JSON_LINES_SUFFIXES = frozenset({".jsonl", ".ndjson", ".jsonlines", ".bin"})
PARQUET_SUFFIXES = frozenset({".parquet", ".pq"})
TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".tab"})
TAR_SUFFIXES = frozenset({".tar", ".tgz"})
DATA_SUFFIXES = JSON_LINES_SUFFIXES | PARQUET_SUFFIXES | TABLE_SUFFIXES | {".json", ".txt", ".text"}

_TEXT_SUFFIXES = frozenset({".txt", ".text", ".md"})
_BLANKS = b"\xef\xbb\xbf \t\r\n"
_OBJECTS_START = re.compile(rb'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_IDS_START = re.compile(rb"\[[ \t]*-?\d")
_PARQUET_START = re.compile(rb"PAR1[\x00-\x08\x0e-\x1f]")
_HEAD_BYTES = 256 << 10
_LINES_JUDGED = 50


def binary_format(stream: ByteStream) -> Literal["parquet", "arrow", "tar"] | None:
    """None for a file that is to be read as text."""
    start, suffix = stream.start, stream.suffix
    if _PARQUET_START.match(start):
        return "parquet"
    if start.startswith(b"ARROW1\0\0") or (suffix == ".arrow" and start.startswith(b"\xff" * 4)):
        return "arrow"
    if TAR_START.match(start) or (suffix in TAR_SUFFIXES and bytes(8) in start):
        return "tar"
    if suffix in PARQUET_SUFFIXES and not start.lstrip(_BLANKS).startswith((b"{", b"[", b"version ")):
        return "parquet"  # Damaged, and to be reported as such.
    return None


def text_format(stream: TextStream, *, whole_documents: bool = False, as_table: bool = False) -> Format:
    """With `whole_documents`, only its name can make a file JSON. With `as_table`, all that is not JSON is a table."""
    suffix, held = stream.raw.suffix, stream.raw.held
    head = (held if stream.is_verbatim and held else head_of(stream.pieces(), _HEAD_BYTES)).lstrip(_BLANKS)
    is_named_json = suffix in JSON_LINES_SUFFIXES or suffix == ".json"
    if is_named_json or (not whole_documents and _OBJECTS_START.match(head)):
        lines = [line.strip(_BLANKS) for line in head.split(b"\n", _LINES_JUDGED)[:_LINES_JUDGED] if line.strip()]
        found = _json_format(lines or [b""])
        # Text may well quote some JSON, so a file that is named as text must be nothing else.
        if suffix not in _TEXT_SUFFIXES or found == "json array" or all(line.startswith(b'{"') for line in lines):
            return found
    return "table" if as_table or suffix in TABLE_SUFFIXES else "text"


def _json_format(lines: list[bytes]) -> Format:
    if not lines[0].startswith(b"["):
        return "json values" if lines[0] == b"{" else "json lines"
    if len(lines) > 1:
        with suppress(BrokenJsonError):
            parse_json(lines[0].decode(errors="replace"))
            return "json lines"
    return "json lines" if _IDS_START.match(lines[0]) else "json array"
