"""What a user's function returns for a batch, as a value of some field for each sample."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from snugbatch.core.problems import quote
from snugbatch.fields.array import Array
from snugbatch.fields.base import Field
from snugbatch.fields.value import Value
from snugbatch.inputs.iterables import is_a

#: By form, the field that stores a result.
FIELDS: dict[str, Field] = {"value": Value(), "array": Array(axis=None), "padded array": Array()}
#: By name, the form of each result.
Forms = dict[str, str]

_NOT_IN_NUMPY = ("bfloat", "float8")


def by_sample(returned: Any, samples: int) -> tuple[Forms, dict[str, list[Any]]]:
    """A list for each name. An array that comes with `NAME_lengths` is trimmed to them."""
    if not isinstance(returned, Mapping) or not returned:
        raise TypeError(f"the function must return a dict such as {{'latents': array}}, not {quote(returned)}")
    columns = {name: _column(name, values, samples) for name, values in returned.items()}
    forms = {}
    for name in returned:
        if (lengths := columns.get(f"{name}_lengths")) is not None:
            forms[name] = "padded array"
            columns[name] = [_trimmed(name, *each) for each in zip(columns[name], lengths, strict=True)]
        elif name == name.removesuffix("_lengths") or name.removesuffix("_lengths") not in columns:
            forms[name] = "array" if isinstance(columns[name][0], np.ndarray | list | tuple) else "value"
    return forms, columns


def _column(name: Any, given: Any, samples: int) -> list[Any]:
    if not isinstance(name, str) or not name.isidentifier() or name in ("indices", "loss_weights"):
        fault = "which every batch has of its own" if name in ("indices", "loss_weights") else "which is not one word"
        raise ValueError(f"the function may not return {quote(name)}, {fault}; leave it out, or rename it")
    values = _on_host(given)
    is_listed = isinstance(values, np.ndarray | list | tuple)
    if not is_listed or len(values) != samples:
        found = f"has {len(values):,}" if is_listed else "is no list"
        raise ValueError(f"{quote(name)} must have one value for each of the batch's {samples:,} samples, but {found}")
    return list(map(_on_host, values))


def _trimmed(name: str, padded: Any, length: Any) -> Any:
    room = len(padded) if np.ndim(padded) else 0
    if type(length) is not int or not 0 <= length <= room:
        raise ValueError(
            f"{name}_lengths must be whole numbers from 0 to {room}, the first axis of a sample's {name} of the shape"
            f" {list(np.shape(padded))}, not {quote(length)}"
        )
    return padded[:length]


def _on_host(value: Any) -> Any:
    """Any library's array as NumPy's, and a lone number as Python's. float32 holds the types that NumPy lacks."""
    if is_a(value, "torch", "Tensor"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype).removeprefix("torch.").startswith(_NOT_IN_NUMPY) else value
    if not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    array = array.astype(np.float32) if array.dtype.name.startswith(_NOT_IN_NUMPY) else array
    return array if array.ndim else array.item()
