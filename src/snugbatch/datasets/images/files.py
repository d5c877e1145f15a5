"""Finding a photo's file again, and knowing whether it is still the one that was built from."""

import os
import zlib
from pathlib import Path
from urllib.parse import quote_from_bytes, unquote_to_bytes

from snugbatch.reading.inputs import locate, portable_name

HEADER_BYTES = 4096


def stored_name(root: Path, relative: str) -> str:
    """The file's portable name or, where that would lead to no file or to another, its bytes percent-encoded."""
    if relative.isascii():
        return relative
    name = portable_name(Path(relative))
    return name if locate(root, name) == root / relative else quote_from_bytes(os.fsencode(relative))


def stored_path(root: Path, name: str) -> Path:
    """Undoes `stored_name`."""
    path = locate(root, name)
    if "%" in name and not path.exists() and (decoded := root / os.fsdecode(unquote_to_bytes(name))).exists():
        return decoded
    return path


def checksum(content: bytes, *, quick: bool) -> int:
    """Checked each time a photo is loaded, so it is a CRC: a cryptographic hash would add a tenth to that time."""
    return zlib.crc32(content[:HEADER_BYTES] if quick else content)
