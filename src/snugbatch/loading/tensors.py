"""Turning a batch's arrays into torch tensors, and moving them to a device."""

from collections import UserDict
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from snugbatch.core.checks import one_of
from snugbatch.core.extras import require
from snugbatch.core.problems import quote
from snugbatch.core.types import Batch
from snugbatch.loading.ranks import local_rank


class Tensors:
    """Applies a loader's `tensors` and `device` options to its batches."""

    def __init__(self, tensors: str, device: Any = None, *, rank: int = 0) -> None:
        self._is_torch = one_of("tensors", tensors, ("numpy", "torch")) == "torch"
        if self._is_torch:
            require("torch", extra="torch", purpose='tensors="torch"')
        elif device is not None:
            raise ValueError(f'device={quote(device)} needs tensors="torch"')
        self._rank = rank
        self._device = None if device is None else _checked_device(device, rank)
        self._pins = self._device is not None and self._device.type == "cuda"

    def convert(self, batch: Batch) -> Batch:
        """Turn arrays into tensors."""
        if not self._is_torch:
            return batch
        import torch

        def tensor(array: Any) -> Any:
            if array.dtype.kind not in "biufc":
                return array
            # torch shares the memory, and cannot do so with a read-only or reversed array.
            return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))

        return _map_leaves(tensor, batch, np.ndarray)

    def pin(self, batch: Batch) -> Batch:
        """Put tensors in pinned memory, if they are bound for a GPU."""
        if not self._pins:
            return batch
        import torch

        with torch.cuda.device(self._device):
            return _map_leaves(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, batch, torch.Tensor)

    def device_of_kind(self, kind: str) -> Any:
        """The batches' device if it is of that kind, such as "cuda", and else this rank's."""
        return self._device if self._device and self._device.type == kind else _checked_device(kind, self._rank)

    def move(self, batch: Batch) -> Batch:
        """Move tensors to the device. Do this last, so that prefetched batches take no memory there."""
        if self._device is None:
            return batch
        import torch

        return _map_leaves(lambda tensor: tensor.to(self._device, non_blocking=self._pins), batch, torch.Tensor)


def _checked_device(given: Any, rank: int) -> Any:
    import torch

    try:
        device = torch.device(given)
    except RuntimeError as error:
        raise ValueError(f"device {quote(given)} is not one that torch knows: {error}") from None
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f'device is {quote(given)}, but torch finds no CUDA device; try device="cpu"')
    if device.index is not None:
        return device
    # Each thread has a current device of its own, so the workers need the number. It is 0 on every rank until set.
    return torch.device("cuda", torch.cuda.current_device() or local_rank(rank) % torch.cuda.device_count())


def _map_leaves(function: Callable[[Any], Any], batch: Batch, kind: type) -> Batch:
    """A copy of the batch with `function` applied to each `kind` in it, within lists, tuples and dicts too."""

    def mapped(value: Any) -> Any:
        if isinstance(value, kind):
            return function(value)
        if isinstance(value, dict | UserDict):
            mapping = copy(value)
            mapping.update({key: mapped(item) for key, item in value.items()})
            return mapping
        if isinstance(value, list | tuple):
            items = map(mapped, value)
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        return value

    result: Batch = mapped(batch)
    return result
