"""From the likeliest id at each frame of a CTC model to the ids of its text."""

from itertools import groupby
from typing import Any

import numpy as np


def best_paths(ids: Any, lengths: Any, blank: int) -> list[Any]:
    """Each run of an id counts once, and a blank not at all. `ids` are `[T]` or `[B, T]`, cut at `lengths`."""
    frames = np.asarray(ids.tolist() if hasattr(ids, "tolist") else ids)
    if frames.ndim not in (1, 2) or (frames.size and frames.dtype.kind not in "iu"):
        found = f"{frames.dtype} {list(frames.shape)}"
        raise TypeError(f"ids must be whole numbers, [T] or [B, T], not {found}; pass logits.argmax(-1)")
    if frames.ndim == 1:
        return [number for number, _ in groupby(frames[:lengths].tolist()) if number != blank]
    if lengths is not None and len(lengths) != len(frames):
        raise ValueError(f"ids has {len(frames):,} rows, but lengths {len(lengths):,}; give ids as [B, T], not [T, B]")
    ends = [None] * len(frames) if lengths is None else map(int, lengths)
    return [best_paths(row, end, blank) for row, end in zip(frames, ends, strict=True)]
