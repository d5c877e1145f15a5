"""Padding the pairs of a batch, under snugbatch's keys, SLTUNET's or those of transformers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array, Batch
from snugbatch.planning.batch import BatchPlan

LAYOUTS = (None, "sltunet", "transformers")
NO_LOSS = -100


@dataclass(frozen=True)
class Gathered:
    """The entries of a batch, cut to their planned lengths. They are taken apart one by one only in a `Mix`."""

    source: Ragged
    target: Ragged
    features: Sequence[Array | None]
    feature_keys: Sequence[int | str]

    @classmethod
    def of(cls, entries: Iterable[tuple[Any, ...]]) -> Self:
        if isinstance(entries, cls):
            return entries
        source, target, features, keys = list(zip(*entries, strict=True)) or [()] * 4
        return cls(Ragged.from_rows(source, np.int64), Ragged.from_rows(target, np.int64), features, keys)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return zip(self.source, self.target, self.features, self.feature_keys, strict=True)


@dataclass(frozen=True)
class Layouts:
    pad_ids: tuple[int, int]
    #: None in a store without features.
    feature_dtype: np.dtype[Any] | None
    feature_width: int

    def default(self, batch: BatchPlan, pairs: Gathered) -> Batch:
        collated = {
            "source": _padded(pairs.source, batch.shape[0], self.pad_ids[0], np.int64),
            "target": _padded(pairs.target, batch.shape[1], self.pad_ids[1], np.int64),
            "source_lengths": batch.lengths[:, 0].astype(np.int64),
            "target_lengths": batch.lengths[:, 1].astype(np.int64),
        }
        if self.feature_dtype is not None:
            lengths = _frame_counts(batch)
            features = self._stacked(pairs.features, batch.shape[2], self.feature_dtype)
            collated |= {"features": features, "feature_lengths": lengths, "has_features": lengths > 0}
        return {**collated, "indices": batch.indices.astype(np.int64), "loss_weights": _loss_weights(batch)}

    def sltunet(self, batch: BatchPlan, pairs: Gathered) -> Batch:
        """A text-only pair has one frame of zeros, which the mask covers."""
        lengths, frames = _frame_counts(batch), max((1, *batch.shape[2:]))
        source = _padded(pairs.source, batch.shape[0], self.pad_ids[0], np.int32)
        labelled = _mask(pairs.source.lengths, batch.shape[0])
        index = batch.indices.tolist()
        texts = ([ids.tolist() for ids in side] for side in (pairs.source, pairs.target))
        return {
            "src": source,
            "tgt": _padded(pairs.target, batch.shape[1], self.pad_ids[1], np.int32),
            "img": self._stacked(pairs.features, frames, np.float32),
            "mask": _mask(np.maximum(lengths, 1), frames).astype(np.float32),
            "is_img": (lengths > 0).astype(np.float32),
            "spar": (np.ascontiguousarray(np.argwhere(labelled)), source[labelled], np.array(source.shape, np.int64)),
            "index": index,
            "raw": list(zip(index, *texts, pairs.feature_keys, strict=True)),
            "loss_weights": _loss_weights(batch),
        }

    def transformers(self, batch: BatchPlan, pairs: Gathered) -> Batch:
        """Nothing but what an encoder-decoder model of text takes, so that `model(**batch)` is safe."""
        labels = _padded(pairs.target, batch.shape[1], NO_LOSS, np.int64)
        labels[batch.filler] = NO_LOSS
        return {
            "input_ids": _padded(pairs.source, batch.shape[0], self.pad_ids[0], np.int64),
            "attention_mask": _mask(pairs.source.lengths, batch.shape[0]).astype(np.int64),
            "labels": labels,
        }

    def _stacked(self, features: Sequence[Array | None], frames: int, dtype: DTypeLike) -> Array:
        """Each byte is written once: zeroing the whole block first would take as long as the copy."""
        block = np.empty((len(features), frames, self.feature_width), dtype)
        if block.size:
            for row, values in zip(block, features, strict=True):
                filled = 0
                if values is not None:
                    filled = len(values)
                    row[:filled] = values
                row[filled:] = 0
        return block


def _padded(rows: Ragged, width: int, pad: int, dtype: DTypeLike) -> Array:
    block = np.full((len(rows), width), pad, dtype)
    block[_mask(rows.lengths, width)] = rows.values
    return block


def _mask(lengths: Array, width: int) -> Array:
    return np.arange(width) < lengths[:, None]


def _frame_counts(batch: BatchPlan) -> Array:
    counts: Array = batch.lengths[:, 2:].sum(axis=1, dtype=np.int64)
    return counts


def _loss_weights(batch: BatchPlan) -> Array:
    return (~batch.filler).astype(np.float32)
