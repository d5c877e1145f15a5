"""A file's bytes, decompressed if its first bytes say that they are compressed."""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from snugbatch.core.credentials import without_credentials
from snugbatch.core.remote_files import RemoteFile, RemoteReader
from snugbatch.core.types import StrPath

SUFFIXES = frozenset({".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"})
CHUNK_BYTES = 256 << 10

_START_BYTES = 4096
_READ_BYTES = 32 << 10  # A read that meets damage loses all that it had.
_XZ_MEMORY_BYTES = 512 << 20  # `xz -9` needs 65 MiB.
_SIGNATURE = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<xz>\xfd7zXZ\x00)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
)


class UnreadableError(Exception):
    """A file cannot be read past this point. Whoever counts its lines turns this into a problem."""


def open_input(path: StrPath) -> BinaryIO:
    """Open a file of records. Only a local Arrow file is opened otherwise, since it is mapped into memory."""
    if isinstance(path, RemoteFile):
        return io.BufferedReader(RemoteReader(path))
    try:
        return open(path, "rb")
    except OSError as error:
        error.filename = without_credentials(os.fspath(path))
        raise


def plain_suffix(path: StrPath) -> str:
    """The extension in lower case, compression aside: `a.JSONL.gz` gives ".jsonl"."""
    stem, dot, ending = os.fspath(path).rpartition(os.sep)[2].lower().rpartition(".")
    if dot + ending in SUFFIXES:
        stem, dot, ending = stem.rpartition(".")
    return dot + ending if stem and ending else ""


class ByteStream:
    """Streams a file as often as it is asked. One of fewer than `held_bytes` is opened only once.

    `start` is its first few kilobytes, decompressed. `position` is how far into the file on disk the stream has come.
    """

    def __init__(self, path: StrPath, held_bytes: int = _START_BYTES) -> None:
        self.path, self.suffix, self.position = path, plain_suffix(path), 0
        with open_input(path) as file:
            first = file.read(held_bytes)
        self.held = first if len(first) < held_bytes else None
        self.compression = signature.lastgroup if (signature := _SIGNATURE.match(first)) else None
        self.start = head_of(self.pieces(), _START_BYTES) if self.compression else first[:_START_BYTES]

    def pieces(self) -> Iterator[bytes]:
        """All that can be read. A damaged archive then raises `UnreadableError`."""
        with open_input(self.path) if self.held is None else io.BytesIO(self.held) as file:
            try:
                for piece in _decompressed(file, self.compression):
                    self.position = file.tell()
                    yield piece
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                if isinstance(error, OSError) and error.errno is not None:
                    raise
                raise UnreadableError(_damage(error, self.compression)) from error


def head_of(pieces: Iterable[bytes], size: int) -> bytes:
    """The first bytes of a stream. Damage is left for the real reading to report, at its line."""
    head = b""
    with suppress(UnreadableError):
        for piece in pieces:
            if len(head := head + piece) >= size:
                break
    return head[:size]


def _decompressed(file: BinaryIO, compression: str | None) -> Iterator[bytes]:
    if compression == "gzip":
        return iter(partial(gzip.GzipFile(fileobj=file).read1, CHUNK_BYTES), b"")
    if compression == "zstd":
        import pyarrow as pa

        return iter(partial(pa.CompressedInputStream(file, "zstd").read, _READ_BYTES), b"")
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
            piece, unused = decompressor.decompress(unused, CHUNK_BYTES), b""
            if piece:
                yield piece
        unused = decompressor.unused_data


def _damage(error: Exception, compression: str | None) -> str:
    reason = str(error).strip()
    if "memory" in reason.lower():
        return f"the {compression} archive needs more memory to unpack than is allowed; decompress it first"
    state = "cut off" if isinstance(error, EOFError) or "Truncated" in reason else f"damaged ({reason})"
    return f"the {compression} archive is {state}, and nothing from here on can be read; download or compress it again"
