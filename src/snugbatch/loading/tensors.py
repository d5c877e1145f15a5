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


class Tensors:
    """Applies a loader's `tensors` and `device` options to its batches."""

    def __init__(self, tensors: str, device: Any = None) -> None:
        self._is_torch = one_of("tensors", tensors, ("numpy", "torch")) == "torch"
        if self._is_torch:
            require("torch", extra="torch", purpose='tensors="torch"')
        elif device is not None:
            raise ValueError(f'device={quote(device)} needs tensors="torch"')
        self._device = None if device is None else _checked_device(device)
        self._pins = self._device is not None and self._device.type == "cuda"

    def convert(self, batch: Batch) -> Batch:
        """Turn arrays into tensors, in pinned memory if they are bound for a GPU. A worker can do this ahead."""
        if not self._is_torch:
            return batch
        import torch

        def tensor(array: Any) -> Any:
            if array.dtype.kind not in "biufc":
                return array
            # torch shares the memory, and cannot do so with a read-only or reversed array.
            return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))

        batch = _map_leaves(tensor, batch, np.ndarray)
        if self._pins:
            with torch.cuda.device(self._device):
                return _map_leaves(torch.Tensor.pin_memory, batch, torch.Tensor)
        return batch

    def move(self, batch: Batch) -> Batch:
        """Move tensors to the device. Do this last, so that prefetched batches take no memory there."""
        if self._device is None:
            return batch
        import torch

        return _map_leaves(lambda tensor: tensor.to(self._device, non_blocking=self._pins), batch, torch.Tensor)


def _checked_device(given: Any) -> Any:
    import torch

    try:
        device = torch.device(given)
    except RuntimeError as error:
        raise ValueError(f"device {quote(given)} is not one that torch knows: {error}") from None
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f'device is {quote(given)}, but torch finds no CUDA device; try device="cpu"')
    # Each thread has a current device of its own, so the workers need the number.
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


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
