"""The files that records name: found as people spell them, and hashed, so that a change is noticed."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from snugbatch.core.credentials import is_url
from snugbatch.core.files import stamp
from snugbatch.core.hashing import PIECE_BYTES, hash_pieces
from snugbatch.core.problems import quote
from snugbatch.core.types import StrPath
from snugbatch.inputs.files import InputFile, locate, stored_name


class Link(NamedTuple):
    path: str
    #: Its path from the store's root, spelt the same on every system.
    name: str
    #: From before it was read.
    stamp: str
    #: Of its content; `None` if it cannot be read.
    hash: int | None
    #: That of a small file, on its first reading.
    content: bytes | None = None

    @classmethod
    def to(cls, path: str, name: str) -> "Link":
        """May raise `OSError`. What is no regular file has no hash."""
        before = stamp(path)
        if not os.path.isfile(path):
            return cls(path, name, before, None)
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            first = file.read(min(size, PIECE_BYTES))
            if size <= PIECE_BYTES:
                return cls(path, name, before, hash_pieces([first]), first)
            rest: Iterator[bytes] = iter(partial(file.read, PIECE_BYTES), b"")
            return cls(path, name, before, hash_pieces(chain([first], rest)))


class Links(dict[str, Link]):
    """Those of one block, by name. Paths start at `root` or else, with `beside_input`, at their own file's folder."""

    def __init__(self, root: StrPath, *, beside_input: bool = False) -> None:
        self._root, self._beside_input = Path(os.path.abspath(root)), beside_input
        self._top = os.path.join(self._root, "")

    def follow(self, written: str, named_in: InputFile) -> Link:
        if is_url(written.strip()):
            raise ValueError(f"{quote(written)} is a URL, and a build fetches nothing; download it, and give its path")
        start = os.path.dirname(named_in.path) if self._beside_input and named_in.path else self._top
        if not os.path.lexists(path := os.path.normpath(os.path.join(start, written))):
            path = os.path.normpath(locate(start, written.strip()))
        if path.startswith(self._top) or os.path.isabs(written):
            name = stored_name(self._root, path.removeprefix(self._top))
        else:
            name = stored_name(self._root, os.path.relpath(path, self._root))
        if (link := self.get(name)) is None:
            try:
                link = Link.to(path, name)
            except OSError as error:
                self[name] = Link(path, name, stamp(path), None)
                raise ValueError(f"{quote(written)} cannot be read ({error.strerror}); mend or remove it") from None
            self[name] = link._replace(content=None)
        if link.hash is None:
            raise ValueError(f"the file {quote(written)} is missing; correct the path or --root (root=)")
        return link
