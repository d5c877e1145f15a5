"""The input of `encode` and `decode`: lines of a file or of standard input, a batch at a time."""

import sys
from collections.abc import Iterator
from pathlib import Path

from snugbatch.core import limits
from snugbatch.core.problems import DataError, Problems

_CHARACTERS_A_BATCH = 1 << 20


def name_of(path: Path | None) -> str:
    return "<stdin>" if path in (None, Path("-")) else str(path)


def batches(path: Path | None, encoding: str | None) -> Iterator[list[str]]:
    """Blank lines count too, so that output and input agree line for line. A person typing is answered at once."""
    is_piped = path in (None, Path("-"))
    enough = 1 if is_piped and sys.stdin.isatty() else _CHARACTERS_A_BATCH
    batch, size = [], 0
    for line in _piped_lines(encoding) if is_piped or path is None else _file_lines(path, encoding):
        batch.append(line)
        if (size := size + len(line) + 1) >= enough:
            yield batch
            batch, size = [], 0
    yield batch


def _file_lines(path: Path, encoding: str | None) -> Iterator[str]:
    from snugbatch.inputs.text import read_lines

    problems = Problems()
    for _, line in read_lines(path, problems, encoding=encoding):
        if not problems.errors:
            yield line
    problems.settle()


def _piped_lines(encoding: str | None) -> Iterator[str]:
    from snugbatch.inputs.decoding import undecodable
    from snugbatch.inputs.text import checked_encoding, too_long

    checked_encoding(encoding)
    if encoding and "\n".encode(encoding)[-1:] != b"\n":
        raise ValueError(f"standard input cannot be read as {encoding}; give the file's name instead")
    for number, raw in enumerate(iter(lambda: sys.stdin.buffer.readline(limits.MAX_RECORD_BYTES + 1), b""), 1):
        if len(raw) > limits.MAX_RECORD_BYTES:
            raise DataError.at(name_of(None), number, too_long("line"))
        try:
            line = raw.decode(encoding or "utf-8")
        except UnicodeDecodeError as error:
            raise DataError.at(name_of(None), number, undecodable(error, encoding or "utf-8")) from None
        yield line.removesuffix("\n").removesuffix("\r").removeprefix("\ufeff" if number == 1 else "")
