"""Sharing small inputs out among jobs."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def bundles(
    items: Iterable[T], name: Callable[[T], str], *, mean: int, size: Callable[[T], int], most_bytes: int
) -> Iterator[list[T]]:
    """Runs of about `mean` items, in order, each closed early once it holds `most_bytes`.

    An item's name decides whether a run ends with it, so a new file changes its own run and leaves the others be.
    """
    run: list[T] = []
    held = 0
    for item in items:
        run.append(item)
        held += size(item)
        if held >= most_bytes or _scattered(name(item)) * mean < 1 << 32:
            yield run
            run, held = [], 0
    if run:
        yield run


def _scattered(name: str) -> int:
    # A checksum is linear, so numbered names would fall in step; the multiplication breaks that up.
    return zlib.crc32(name.encode(errors="surrogatepass")) * 0x9E3779B1 & 0xFFFFFFFF
