"""Asks the system for just the pages that a batch needs, while a store is not in memory.

Left alone, the system reads far around each page that is missed, hundreds of bytes for each one used. That is the
quickest way to load a whole store, and the slowest to get a first batch, or any batch of a store too large to keep.
"""

import ctypes
import mmap
import os
import sys
from functools import cache
from typing import Any

from snugbatch.core.types import Array

# Whether the process has read from disk is looked up once in so many reads, which keeps a warm store quick.
_READS_A_LOOK = 16
# A store that fits in memory is left to the system once a piece has been asked for in every so many bytes.
_BYTES_A_PIECE = 1 << 18


class Pager:
    def __init__(self, store_bytes: int) -> None:
        self._reads, self._disk_reads, self._cold = 0, -1, True
        self._pieces_left: float = 0
        if sys.platform != "win32":
            fits = 2 * store_bytes < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
            self._pieces_left = store_bytes // _BYTES_A_PIECE if fits else float("inf")

    def is_needed(self) -> bool:
        """Called once for each read."""
        if self._pieces_left <= 0:
            return False
        if self._reads % _READS_A_LOOK == 0:
            disk_reads = _disk_reads()
            self._cold, self._disk_reads = disk_reads != self._disk_reads, disk_reads
        self._reads += 1
        return self._cold

    def ask_for(self, starts: Array, stops: Array) -> None:
        """Start to read those ranges of mapped addresses, all at once. It is only advice, so a refusal is no error."""
        self._pieces_left -= len(starts)
        advise = _madvise()
        for start, stop in zip((starts - starts % mmap.PAGESIZE).tolist(), stops.tolist(), strict=True):
            advise(start, stop - start, mmap.MADV_WILLNEED)


def _disk_reads() -> int:
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


@cache
def _madvise() -> Any:
    """Python's own works only on maps that it made, and these are Arrow's."""
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function
