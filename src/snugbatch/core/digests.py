"""Content hashes, as 32 hexadecimal digits. Stores and loader states hold them, so the method must never change.

They notice change and damage, not forgery. Every byte of a build is hashed, and SHA-1 is the standard library's one
hash that is fast on all processors: SHA-256 is slow on those without instructions for it, and BLAKE2 uses none.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

_CHUNK_BYTES = 1 << 18


class Hasher:
    def __init__(self) -> None:
        self._state = hashlib.sha1(usedforsecurity=False)

    def update(self, buffer: Any) -> None:
        self._state.update(buffer)

    def hexdigest(self) -> str:
        return self._state.hexdigest()[:32]


def digest_bytes(*buffers: Any) -> str:
    """The hash of bytes, contiguous arrays or other buffers, taken end to end."""
    state = Hasher()
    for buffer in buffers:
        state.update(buffer)
    return state.hexdigest()


def digest_file(path: Path) -> str:
    state = Hasher()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            state.update(chunk)
    return state.hexdigest()


def digest_json(value: object) -> str:
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
