"""SLTUNET's batches. Its files are parallel text in the dialect "sltunet"."""

from collections.abc import Sequence

import numpy as np

from snugbatch.core.ragged import length_mask
from snugbatch.core.types import Array, Batch
from snugbatch.dialects.parallel.parts import SIDES, index_of_key


def as_batch(plain: Batch, keys: Sequence[str]) -> Batch:
    """SLTUNET's keys, from ours and the features' `keys`. A text-only pair has one frame of zeros, under the mask."""
    source, index = plain["source"].astype(np.int32), plain["indices"].tolist()
    features = plain.get("features", np.empty((len(index), 0, 0)))
    if not features.shape[1]:
        features = np.zeros((len(index), 1, features.shape[2]), np.float32)
    lengths = plain.get("feature_lengths", np.zeros(len(index), np.int64))
    labelled = length_mask(plain["source_lengths"], source.shape[1])
    texts = (_unpadded(plain[side], plain[f"{side}_lengths"]) for side in SIDES)
    return {
        "src": source,
        "tgt": plain["target"].astype(np.int32),
        "img": features.astype(np.float32, copy=False),
        "mask": length_mask(np.maximum(lengths, 1), features.shape[1]).astype(np.float32),
        "is_img": (lengths > 0).astype(np.float32),
        "spar": (np.ascontiguousarray(np.argwhere(labelled)), source[labelled], np.array(source.shape, np.int64)),
        "index": index,
        "raw": list(zip(index, *texts, map(index_of_key, keys), strict=True)),
        "loss_weights": plain["loss_weights"],
    }


def _unpadded(ids: Array, lengths: Array) -> list[list[int]]:
    return [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]
