"""What format a file is in, by its name and by how it starts."""

import json
import re
from pathlib import Path
from typing import Any, Literal, TypeAlias

from snugbatch.inputs.compression import ByteStream, head_of, plain_suffix
from snugbatch.inputs.decoding import TAR_START, TextStream
from snugbatch.inputs.folders import TAR_SUFFIXES
from snugbatch.inputs.jsontext import BrokenJsonError, parse_json

# "json values" are objects one after another, each on many lines, as `jq` prints them.
Format: TypeAlias = Literal["text", "table", "json lines", "json array", "json values"]

_JSON_SUFFIXES = frozenset({".jsonl", ".ndjson", ".jsonlines", ".json", ".bin"})
_TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".tab"})
_TEXT_SUFFIXES = frozenset({".txt", ".text", ".md"})
_PARQUET_SUFFIXES = frozenset({".parquet", ".pq"})
_OBJECTS_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_IDS_START = re.compile(r"\[\s*-?\d")
_PARQUET_START = re.compile(rb"PAR1[\x00-\x08\x0e-\x1f]")
_LINES_JUDGED = 50


def binary_format(stream: ByteStream) -> Literal["parquet", "arrow", "tar"] | None:
    """None for a file that is to be read as text."""
    start = head_of(stream.chunks(), 512)
    if _PARQUET_START.match(start):
        return "parquet"
    if start.startswith(b"ARROW1\0\0") or (plain_suffix(stream.path) == ".arrow" and start.startswith(b"\xff" * 4)):
        return "arrow"
    if TAR_START.match(start) or (plain_suffix(stream.path) in TAR_SUFFIXES and bytes(8) in start):
        return "tar"
    is_text = start[:64].lstrip(b"\xef\xbb\xbf \r\n").startswith((b"{", b"[", b"version "))
    return "parquet" if plain_suffix(stream.path) in _PARQUET_SUFFIXES and not is_text else None


def format_of(path: Path, head: str, *, whole_documents: bool = False) -> Format:
    """`head` is the start of the text. With `whole_documents`, only its name can make a file JSON."""
    suffix = plain_suffix(path)
    head = head.lstrip("\ufeff \t\r\n")
    lines = [line for line in head.split("\n", _LINES_JUDGED)[:_LINES_JUDGED] if line.strip()]
    if suffix in _JSON_SUFFIXES:
        return _json_format(head, lines)
    if not whole_documents and _holds_objects(head, lines, strictly=suffix in _TEXT_SUFFIXES):
        return _json_format(head, lines)
    return "table" if suffix in _TABLE_SUFFIXES else "text"


def is_delimited(stream: TextStream) -> bool:
    """Where rows with fields are wanted, all that is neither binary nor JSON is CSV or TSV, whatever its name."""
    return not binary_format(stream.raw) and format_of(stream.raw.path, stream.head()) in ("table", "text")


def _holds_objects(head: str, lines: list[str], *, strictly: bool) -> bool:
    """Text may well quote some JSON, so a file that is named as text must be nothing else."""
    if not _OBJECTS_START.match(head):
        return False
    if not strictly or _json_format(head, lines) == "json array":
        return True
    return all(line.lstrip("\ufeff ").startswith('{"') for line in lines)


def _json_format(head: str, lines: list[str]) -> Format:
    if head.startswith("["):
        first_is_whole = _value_of(lines[0]) is not None
        is_a_record = _IDS_START.match(lines[0]) or (first_is_whole and len(lines) > 1)
        return "json lines" if is_a_record else "json array"
    if head.startswith("{") and (lines[0].strip() == "{" or _first_value_spans_lines(head)):
        return "json values"
    return "json lines"


def _value_of(line: str) -> Any:
    try:
        return parse_json(line)
    except BrokenJsonError:
        return None


def _first_value_spans_lines(head: str) -> bool:
    try:
        _, end = json.JSONDecoder().raw_decode(head)
    except (ValueError, RecursionError):
        return False
    return "\n" in head[:end]
