"""A file's bytes, decompressed if its first bytes say that they are compressed."""

import bz2
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from snugbatch.core.types import StrPath

SUFFIXES = frozenset({".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"})
CHUNK_BYTES = 256 << 10

_READ_BYTES = 32 << 10
_ZSTD_READ_BYTES = 32 << 10  # A read that meets damage loses all that it had.
_XZ_MEMORY_BYTES = 512 << 20  # `xz -9` needs 65 MiB.
_SIGNATURES = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
}


class UnreadableError(Exception):
    """A file cannot be read past this point. Whoever counts its lines turns this into a problem."""


def plain_suffix(path: StrPath) -> str:
    """The extension in lower case, compression aside: `a.JSONL.gz` gives ".jsonl"."""
    stem, dot, ending = os.fspath(path).rpartition(os.sep)[2].rpartition(".")
    suffix = dot + ending.lower() if stem and ending else ""
    if suffix in SUFFIXES:
        stem, dot, ending = stem.rpartition(".")
        return dot + ending.lower() if stem and ending else ""
    return suffix


class ByteStream:
    """Streams a file in chunks, as often as it is asked. `position` is how far into the file on disk that has come."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0
        with path.open("rb") as file:
            start = file.read(16)
        self.compression = next((name for name, signature in _SIGNATURES.items() if signature.match(start)), None)

    def chunks(self) -> Generator[bytes]:
        """All that can be read. A damaged archive then raises `UnreadableError`."""
        with self.path.open("rb") as file:
            try:
                for chunk in _decompressed(file, self.compression):
                    self.position = file.tell()
                    yield chunk
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                if isinstance(error, OSError) and error.errno is not None:
                    raise
                raise UnreadableError(_damage(error, self.compression)) from error


def head_of(chunks: Generator[bytes], size: int = CHUNK_BYTES) -> bytes:
    """The first bytes of a stream. Damage is left for the real reading to report, at its line."""
    head = bytearray()
    try:
        for chunk in chunks:
            head += chunk
            if len(head) >= size:
                break
    except UnreadableError:
        pass
    chunks.close()
    return bytes(head[:size])


def _decompressed(file: BinaryIO, compression: str | None) -> Iterator[bytes]:
    if compression == "gzip":
        return iter(partial(gzip.GzipFile(fileobj=file).read1, CHUNK_BYTES), b"")
    if compression == "zstd":
        import pyarrow as pa

        return iter(partial(pa.CompressedInputStream(file, "zstd").read, _ZSTD_READ_BYTES), b"")
    if compression == "xz":
        return _streams(file, partial(lzma.LZMADecompressor, memlimit=_XZ_MEMORY_BYTES))
    if compression == "bzip2":
        return _streams(file, bz2.BZ2Decompressor)
    return iter(partial(file.read, CHUNK_BYTES), b"")


def _streams(file: BinaryIO, new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """`lzma.open` and `bz2.open` would end without a word at padding, or at a later stream whose start is damaged."""
    unused = b""
    while unused := unused or file.read(_READ_BYTES):
        if not (unused := unused.lstrip(b"\0")):
            continue
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (unused := unused or file.read(_READ_BYTES)):
                raise EOFError
            chunk, unused = decompressor.decompress(unused, CHUNK_BYTES), b""
            if chunk:
                yield chunk
        unused = decompressor.unused_data


def _damage(error: Exception, compression: str | None) -> str:
    reason = str(error).strip()
    if "memory" in reason.lower():
        return f"the {compression} archive needs more memory to unpack than is allowed; decompress it first"
    state = "cut off" if isinstance(error, EOFError) or "Truncated" in reason else f"damaged ({reason})"
    return f"the {compression} archive is {state}, and nothing from here on can be read; download or compress it again"
