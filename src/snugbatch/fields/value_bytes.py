"""A field's value as bytes, and back."""

import json
from functools import lru_cache
from typing import Any

import numpy as np

from snugbatch.core import limits
from snugbatch.core.problems import quote
from snugbatch.core.types import Array


def packed(stored: Any) -> tuple[bytes, str]:
    """A value's bytes, and their form: "bytes", "json", or an array's type and shape."""
    if isinstance(stored, np.ndarray) and stored.dtype.kind in "biufc":
        content, form = stored.tobytes(), " ".join([stored.dtype.str, *map(str, stored.shape)])
    elif isinstance(stored, bytes):
        content, form = stored, "bytes"
    else:
        try:
            content, form = json.dumps(stored.item() if isinstance(stored, np.generic) else stored).encode(), "json"
        except TypeError:
            raise TypeError(f"encode must give a NumPy array of numbers, bytes or JSON, not {quote(stored)}") from None
    if len(content) > limits.MAX_RECORD_BYTES:
        raise ValueError(f"it is larger than the limit of {limits.mebibytes(limits.MAX_RECORD_BYTES)}; split it")
    return content, form


def unpacked(content: Array, form: str) -> Any:
    if form in ("bytes", "json"):
        return content.tobytes() if form == "bytes" else json.loads(content.tobytes())
    dtype, shape = _array_form(form)
    return content.view(dtype).reshape(shape)


@lru_cache(maxsize=4096)
def _array_form(form: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    dtype, *shape = form.split()
    return np.dtype(dtype), tuple(map(int, shape))
