"""Telling the workers of a torch DataLoader which epoch it is."""

import os
import sys
from contextlib import suppress
from multiprocessing import parent_process
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from typing import Any


class SharedEpoch:
    """The current epoch's number in shared memory, which a loader sets and its DataLoader workers read.

    Persistent workers copy a loader once. Without this they would serve its first epoch for ever.
    """

    def __init__(self, cell: Any = None, owner: int | None = None) -> None:
        self._cell, self._owner = cell, owner
        if cell is None:
            self._allocate()

    def publish(self, epoch: int) -> None:
        if self._owner != os.getpid():  # a copy in a child, such as a rank, which goes its own way
            self._allocate()
        if self._cell is not None:
            self._cell.value = epoch

    def published(self) -> int | None:
        """The epoch that was last published, if this process is a DataLoader worker of the one that did so."""
        torch_data = sys.modules.get("torch.utils.data")
        if self._cell is None or torch_data is None or torch_data.get_worker_info() is None:
            return None
        parent = parent_process()
        return self._cell.value if parent and parent.pid == self._owner and self._cell.value >= 0 else None

    def _allocate(self) -> None:
        self._cell, self._owner = None, os.getpid()
        with suppress(OSError):  # Without shared memory there are no DataLoader workers either.
            self._cell = RawValue("q", -1)

    def __reduce__(self) -> tuple[Any, ...]:
        """Shared memory can be pickled only for a process that is starting. Any other copy stands alone."""
        return type(self), (self._cell, self._owner) if get_spawning_popen() else ()
