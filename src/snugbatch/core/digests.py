"""Content hashes, as 32 hexadecimal digits. Stores and loader states hold them, so the method must never change."""

import hashlib
import json
from pathlib import Path
from typing import Any


def hasher() -> hashlib.blake2b:
    return hashlib.blake2b(digest_size=16)


def digest_bytes(*buffers: Any) -> str:
    """The hash of bytes, contiguous arrays or other buffers, taken end to end."""
    state = hasher()
    for buffer in buffers:
        state.update(buffer)
    return state.hexdigest()


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, hasher).hexdigest()


def digest_json(value: object) -> str:
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
