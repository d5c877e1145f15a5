"""SLTUNET's batches, and the index of features that starts each of its source lines."""

import re

import numpy as np

from snugbatch.core.problems import BadRecordError, quote
from snugbatch.core.ragged import length_mask
from snugbatch.core.types import Array, Batch
from snugbatch.planning.batch import BatchPlan

_INDEX = re.compile(r"[+-]?[0-9]{1,18}")


def split_index(line: str) -> tuple[str, str]:
    """A source line's feature key, and its text."""
    index, text = [*line.split(None, 1), "", ""][:2]
    if not _INDEX.fullmatch(index):
        raise BadRecordError(
            f"the feature index {quote(index)} is not a whole number; in the sltunet dialect, start each source line"
            " with the index of its features, or with -1 if it has none"
        )
    return key_of_index(int(index)), text


def key_of_index(index: int) -> str:
    return "" if index < 0 else str(index)


def index_of_key(key: str) -> int | str:
    """The key as SLTUNET has it, if it is a number: -1 for a text-only pair."""
    return int(key) if _INDEX.fullmatch(key) and key == str(int(key)) else key or -1


def as_batch(batch: Batch, plan: BatchPlan) -> Batch:
    """A batch under SLTUNET's keys. A text-only pair has one frame of zeros, under the mask."""
    source, index = batch["source"].astype(np.int32), batch["indices"].tolist()
    features = batch.get("features", np.empty((len(index), 0, 0)))
    if not features.shape[1]:
        features = np.zeros((len(index), 1, features.shape[2]), np.float32)
    lengths = batch.get("feature_lengths", np.zeros(len(index), np.int64))
    labelled = length_mask(batch["source_lengths"], source.shape[1])
    texts = (_unpadded(batch[side], batch[f"{side}_lengths"]) for side in ("source", "target"))
    keys = [key or "" for key in batch["feature_key"]]
    return {
        "src": source,
        "tgt": batch["target"].astype(np.int32),
        "img": features.astype(np.float32, copy=False),
        "mask": length_mask(np.maximum(lengths, 1), features.shape[1]).astype(np.float32),
        "is_img": (lengths > 0).astype(np.float32),
        "spar": (np.ascontiguousarray(np.argwhere(labelled)), source[labelled], np.array(source.shape, np.int64)),
        "index": index,
        "raw": list(zip(index, *texts, map(index_of_key, keys), strict=True)),
        "loss_weights": batch["loss_weights"],
    }


def _unpadded(ids: Array, lengths: Array) -> list[list[int]]:
    return [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]
