"""Turning a batch's arrays into torch tensors, and moving them to a device."""

from collections import UserDict
from collections.abc import Callable
from copy import copy
from types import ModuleType
from typing import Any

import numpy as np

from snugbatch.core.checks import one_of
from snugbatch.core.extras import require
from snugbatch.core.problems import quote
from snugbatch.core.types import Batch


class NumpyArrays:
    """Leaves batches as they are."""

    def convert(self, batch: Batch) -> Batch:
        return batch

    def move(self, batch: Batch) -> Batch:
        return batch


class TorchTensors:
    def __init__(self, device: Any) -> None:
        torch = require("torch", extra="torch", purpose='tensors="torch"')
        self._device = None if device is None else _checked_device(torch, device)
        self._pins = self._device is not None and self._device.type == "cuda"

    def convert(self, batch: Batch) -> Batch:
        """The work that a worker can do ahead: make tensors, in pinned memory if they are bound for a GPU."""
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
        """Done at the last moment, so that prefetched batches take no memory on the device."""
        if self._device is None:
            return batch
        import torch

        return _map_leaves(lambda tensor: tensor.to(self._device, non_blocking=self._pins), batch, torch.Tensor)


def tensors_for(tensors: str, device: Any) -> NumpyArrays | TorchTensors:
    """From the two options of a loader."""
    if one_of("tensors", tensors, ("numpy", "torch")) == "numpy" and device is not None:
        raise ValueError(f'device={quote(device)} needs tensors="torch"')
    return TorchTensors(device) if tensors == "torch" else NumpyArrays()


def _checked_device(torch: ModuleType, given: Any) -> Any:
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
