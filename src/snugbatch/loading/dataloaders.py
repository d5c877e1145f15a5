"""A loader within a torch DataLoader, which knows nothing of epochs or of the loader's ranks."""

import os
import sys
import traceback
from contextlib import suppress
from multiprocessing import parent_process
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any

_EPOCH, _FIRST_FETCHED, _LAST_FETCHED = range(3)


def check_not_shared_out(world_size: int) -> None:
    if world_size > 1 and _is_called_by("accelerate.data_loader", "BatchSamplerShard"):
        raise ValueError(
            "these batches are this rank's share already, and Accelerate would share them out again and skip the "
            "rest; leave the DataLoader out of accelerator.prepare"
        )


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
            self._cell[:] = [epoch, False, False]

    def published(self) -> int | None:
        """The epoch that was last published, if this process is a DataLoader worker of the one that did so."""
        return self._cell[_EPOCH] if self._is_worker() and self._cell[_EPOCH] >= 0 else None

    def check_first_pass(self, step: int, steps: int) -> None:
        """Raise if a DataLoader begins the epoch again, having fetched both its ends since it was published."""
        is_ours = self._is_worker() or (self._cell is not None and self._owner == os.getpid())
        if not (step in (0, steps - 1) and is_ours and _is_called_by("torch.utils.data._utils.fetch")):
            return
        if step == 0 and self._cell[_FIRST_FETCHED] and self._cell[_LAST_FETCHED]:
            raise RuntimeError(
                "a DataLoader is going through the loader's epoch again, and would give the very same batches; call "
                "loader.set_epoch(epoch) before each pass, or loop over the loader itself"
            )
        if step == 0:
            self._cell[_FIRST_FETCHED] = True
        if step == steps - 1:
            self._cell[_LAST_FETCHED] = True

    def _is_worker(self) -> bool:
        torch_data, parent = sys.modules.get("torch.utils.data"), parent_process()
        if self._cell is None or torch_data is None or torch_data.get_worker_info() is None:
            return False
        return parent is not None and parent.pid == self._owner

    def _allocate(self) -> None:
        self._cell, self._owner = None, os.getpid()
        with suppress(OSError):  # Without shared memory there are no DataLoader workers either.
            self._cell = RawArray("q", [-1, False, False])

    def __reduce__(self) -> tuple[Any, ...]:
        """Shared memory can be pickled only for a process that is starting. Any other copy stands alone."""
        return type(self), (self._cell, self._owner) if get_spawning_popen() else ()


def _is_called_by(module: str, owner: str = "") -> bool:
    """Whether that module's code, or that of the class `owner` in it, is among the callers. Nothing else tells."""
    callers = traceback.walk_stack(sys._getframe()) if module in sys.modules else ()
    return any(
        frame.f_globals.get("__name__") == module and frame.f_code.co_qualname.startswith(owner) for frame, _ in callers
    )
