"""From the marked ids of a batch's entries to the arrays that a model takes."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array, Batch
from snugbatch.datasets.tokens.marks import IGNORED
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.strategies import Packed

EXTRAS = ("indices", "segment_ids", "attention_mask")


@dataclass(frozen=True, slots=True)
class Rows:
    """A batch laid out. A segment is one piece of a sample, or a stretch of padding."""

    input_ids: Array
    labels: Array
    positions: Array  # within the segment
    bounds: Array  # int32: where each segment starts in the flattened rows, and the end
    longest_segment: int
    targets: int


def lay_out(batch: BatchPlan, pieces: Ragged, pad_id: int, *, shifted: bool = False) -> Rows:
    """`pieces` has each entry's marked ids. For `shifted` labels it may add the token that follows the entry."""
    row_offsets = _row_offsets(batch)
    shape = (len(row_offsets) - 1, batch.shape[-1])
    if shape[0] * shape[1] > np.iinfo(np.int32).max:
        raise ValueError(f"a batch of {shape[0]:,} x {shape[1]:,} tokens is past what int32 boundaries can hold")
    # Padding is cut like a sample, so that no position is higher than the model was promised.
    longest = batch.strategy.max_length if isinstance(batch.strategy, Packed) else None
    longest = longest or max(shape[1], 1)
    input_ids, labels, positions = np.empty(shape, np.int64), np.empty(shape, np.int64), np.empty(shape, np.int64)
    bounds = np.empty(len(batch) + shape[0] * (shape[1] // longest + 1) + 1, np.int32)
    lengths = np.ascontiguousarray(batch.lengths.reshape(-1), np.int64)
    if not len(lengths) == len(pieces) == len(batch.filler):
        raise ValueError("token batches need one size a sample")
    segments, longest_segment, targets = _lay_out(
        pieces.values,
        pieces.offsets,
        lengths,
        batch.filler,
        row_offsets,
        pad_id,
        longest,
        int(shifted),
        input_ids,
        labels,
        positions,
        bounds,
    )
    if segments < 0:
        raise ValueError(f"the entries of this batch plan do not fit its shape, {batch.shape}")
    return Rows(input_ids, labels, positions, bounds[: segments + 1], longest_segment, targets)


def for_transformers(batch: BatchPlan, rows: Rows, update_targets: int, extras: Collection[str]) -> Batch:
    collated: Batch = {"input_ids": rows.input_ids, "labels": rows.labels}
    if batch.row_offsets is None:
        collated["attention_mask"] = (np.arange(batch.shape[-1]) < batch.lengths.reshape(-1, 1)).astype(np.int64)
    else:
        collated["position_ids"] = rows.positions
        collated["cu_seq_lens_q"], collated["cu_seq_lens_k"] = rows.bounds, rows.bounds.copy()
        collated["max_length_q"] = collated["max_length_k"] = rows.longest_segment
        collated["use_cache"] = False  # With a cache, transformers lets the documents of a row attend to each other.
    # DDP averages gradients over ranks, which the division undoes. With no target at all, 0 / 1 is a loss of 0.
    collated["num_items_in_batch"] = max(update_targets, 1) / batch.world_size
    return _with_extras(collated, batch, rows, extras) if extras else collated


def for_internlm(batch: BatchPlan, rows: Rows, extras: Collection[str]) -> Batch:
    height, width = rows.input_ids.shape
    edges = rows.bounds.searchsorted(np.arange(height + 1) * width).tolist()
    bounds = [rows.bounds[edges[row] : edges[row + 1] + 1] - np.int32(row * width) for row in range(height)]
    collated = {
        "input_ids": rows.input_ids,
        "labels": rows.labels,
        "indexes": rows.positions,
        "type_ids": np.zeros_like(rows.input_ids),
        "cu_seqlens": np.stack(bounds) if len({len(row) for row in bounds}) == 1 else bounds,
        "loss_weights": (_row_sums(batch, ~batch.filler) > 0).astype(np.float32),
    }
    return _with_extras(collated, batch, rows, extras)


def _with_extras(collated: Batch, batch: BatchPlan, rows: Rows, extras: Collection[str]) -> Batch:
    if "indices" in extras:
        collated["indices"] = batch.indices.copy()
    if "segment_ids" in extras:
        collated["segment_ids"] = _segment_ids(batch, rows)
    if "attention_mask" in extras:
        collated["attention_mask"] = _block_mask(rows)
    return collated


def _row_offsets(batch: BatchPlan) -> Array:
    return np.arange(len(batch) + 1) if batch.row_offsets is None else np.ascontiguousarray(batch.row_offsets, np.int64)


def _row_sums(batch: BatchPlan, per_entry: Array) -> Array:
    return np.diff(np.concatenate([[0], np.cumsum(per_entry)])[_row_offsets(batch)])


def _segment_ids(batch: BatchPlan, rows: Rows) -> Array:
    """From 1 in each row, and 0 on padding."""
    real = np.arange(batch.shape[-1]) < _row_sums(batch, batch.lengths.reshape(-1))[:, None]
    segment_ids: Array = np.cumsum(rows.positions == 0, axis=1) * real
    return segment_ids


def _block_mask(rows: Rows) -> Array:
    """`[rows, 1, length, length]`, to be added to attention scores: each token sees its own segment up to itself."""
    columns = np.arange(rows.positions.shape[1])
    segment_starts = (columns - rows.positions)[:, :, None]
    seen = (columns >= segment_starts) & (columns <= columns[:, None])
    return np.where(seen, np.float32(0), np.finfo(np.float32).min)[:, None]


@kernel
def _lay_out(
    values: Array,
    offsets: Array,
    lengths: Array,
    filler: Array,
    row_offsets: Array,
    pad_id: int,
    longest_padding: int,
    shift: int,
    input_ids: Array,
    labels: Array,
    positions: Array,
    bounds: Array,
) -> tuple[int, int, int]:
    """Returns the number of segments (-1 if the entries do not fit), the longest of them, and the targets."""
    height, width = input_ids.shape
    segments = longest = targets = 0
    for row in range(height):
        if not 0 <= row_offsets[row] <= row_offsets[row + 1] <= len(lengths):
            return -1, 0, 0
        entry, column = row_offsets[row], 0
        while entry < row_offsets[row + 1] or column < width:
            real = entry < row_offsets[row + 1]
            length = lengths[entry] if real else min(longest_padding, width - column)
            piece = values[offsets[entry] : offsets[entry + 1]] if real else values[:0]
            if not 0 <= length <= width - column or (real and length > len(piece)):
                return -1, 0, 0
            # Slices make the loops below count from 0, which lets them use vector instructions.
            piece_ids = input_ids[row, column : column + length]
            piece_labels = labels[row, column : column + length]
            piece_positions = positions[row, column : column + length]
            following = piece[shift : shift + length] if real and not filler[entry] else values[:0]
            for j in range(length):
                piece_positions[j] = j
            if real:
                for j in range(length):
                    piece_ids[j] = piece[j] ^ (piece[j] >> 63)
            else:
                for j in range(length):
                    piece_ids[j] = pad_id
            for j in range(len(following)):
                piece_labels[j] = following[j] if following[j] >= 0 else IGNORED
                targets += following[j] >= 0
            for j in range(len(following), length):
                piece_labels[j] = IGNORED
            if len(following) and not shift:
                targets -= following[0] >= 0
                piece_labels[0] = IGNORED
            if length:
                bounds[segments] = row * width + column
                segments += 1
                longest = max(longest, length)
            column += length
            entry += 1
    bounds[segments] = height * width
    return segments, longest, targets
