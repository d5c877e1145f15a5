"""A folder behind a URL, which notes each request and fails where it is told to."""

from pathlib import Path

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

import snugbatch as sb


class Watched(LocalFileSystem):
    """`watched://PATH`. `before(verb, name)` may raise, and `after(name, content)` may change what was read."""

    protocol = ("watched", "file")
    cachable = False

    def __init__(self, before=lambda verb, name: None, after=lambda name, content: content, **_):
        super().__init__()
        self._before, self._after = before, after

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("watched://").rpartition("@")[2])

    def cat_file(self, path, **options):
        self._before("read", Path(path).name)
        return self._after(Path(path).name, super().cat_file(path, **options))

    def pipe_file(self, path, value, **options):
        self._before("write", Path(path).name)
        super().pipe_file(path, value, **options)


fsspec.register_implementation("watched", Watched, clobber=True)


def numbered(out, lengths, *, first=0, shard_bytes=4000):
    """A store in which no two tokens have the same id."""
    ids = np.split(np.arange(first, first + sum(lengths)), np.cumsum(lengths)[:-1])
    Path(f"{out}.jsonl").write_text("".join(f'{{"tokens": {row.tolist()}}}\n' for row in ids))
    return sb.Tokens.build(f"{out}.jsonl", out, shard_bytes=shard_bytes, jobs=1)


def bytes_in(cache):
    sizes = {}
    for path in Path(cache).glob("*.*"):
        try:
            sizes[path.stem] = path.stat().st_size
        except FileNotFoundError:
            continue
    return sum(sizes.values())
