"""A file's bytes, decompressed if its first bytes say that they are compressed."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Generator
from pathlib import Path, PurePath
from typing import Any, BinaryIO

SUFFIXES = frozenset({".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"})
CHUNK_BYTES = 256 << 10

_SIGNATURES = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
}


class UnreadableError(Exception):
    """A file cannot be read past this point. Whoever counts its lines turns this into a problem."""


def plain_suffix(path: PurePath) -> str:
    """The extension in lower case, compression aside: `a.JSONL.gz` gives ".jsonl"."""
    suffix = path.suffix.lower()
    return path.with_suffix("").suffix.lower() if suffix in SUFFIXES else suffix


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
            read = _reader(file, self.compression)
            while chunk := self._next_chunk(read):
                self.position = file.tell()
                yield chunk

    def _next_chunk(self, read: Callable[[int], bytes]) -> bytes:
        try:
            return read(CHUNK_BYTES)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise
            cut_off = isinstance(error, EOFError) or "Truncated" in str(error)
            state = "cut off" if cut_off else f"damaged ({str(error).strip()})"
            raise UnreadableError(
                f"the {self.compression} archive is {state}, and nothing from here on can be read;"
                " download or compress the file again"
            ) from error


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


def _reader(file: BinaryIO, compression: str | None) -> Callable[[int], bytes]:
    if compression is None:
        return file.read
    if compression == "zstd":
        import pyarrow as pa

        stream = pa.CompressedInputStream(file, "zstd")
        # A read that meets damage loses all it had, so reads are short.
        return lambda size: stream.read(min(size, 32 << 10))
    openers: dict[str, Any] = {"gzip": gzip.open, "xz": lzma.open, "bzip2": bz2.open}
    read: Callable[[int], bytes] = openers[compression](file).read1
    return read
