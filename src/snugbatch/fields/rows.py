"""From the marked ids of a batch's entries to the arrays that a model takes."""

from collections.abc import Collection
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.ragged import Ragged, offsets_of, ranges
from snugbatch.core.types import Array, Batch
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.readers import FieldReader
from snugbatch.fields.trees import NeedsPackedAttention, check_shared, cut_into_nodes
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.tokenizing.marks import IGNORED

EXTRAS = ("indices", "segment_ids", "source_ids", "attention_mask", "seq_idx")
_IDS, _LABELS, _POSITIONS = range(3)
_FEWEST_FIXED_SEGMENTS = 64
_MOST_ENTRIES: "WeakKeyDictionary[Plan, int]" = WeakKeyDictionary()


class Rows(NamedTuple):
    """A batch laid out. A segment is one piece of a sample, padded to `multiple_of`, or a stretch of padding.

    Under `share`, the segments are the nodes of trees, and positions are depths in those.
    """

    input_ids: Array
    labels: Array
    positions: Array  # within the segment
    bounds: Array  # int32: where each segment starts in the flattened rows, and the end
    longest_segment: int
    targets: int
    subtree_ends: Array | None = None  # int32, under `share`: where each segment's last descendant ends


def lay_out(batch: BatchPlan, pieces: Ragged, pad_id: int, *, shifted: bool = False) -> Rows:
    """`pieces` has each entry's marked ids. For `shifted` labels it may add the token that follows the entry."""
    row_offsets, lengths = _row_offsets(batch), batch.own_lengths
    height, width = len(row_offsets) - 1, batch.shape[-1]
    if height * width >= 2**31:
        raise ValueError(f"a batch of {height:,} x {width:,} tokens is past what int32 boundaries can hold")
    # Padding is cut like a sample, so that no position is higher than the model was promised.
    longest = batch.strategy.longest_piece or width or 1
    step = batch.strategy.multiple_of if batch.strategy.packs else 1
    offsets = pieces.offsets
    if batch.shared is not None:
        check_shared(pieces, batch.shared)
        offsets = offsets + np.append(batch.shared, 0)
    out = np.empty((3, height, width), np.int64)
    bounds = np.empty(len(lengths) + height * (width // longest + 1) + 1, np.int32)
    segments, longest_segment, targets = _lay_out(
        pieces.values,
        offsets,
        lengths,
        batch.filler,
        row_offsets,
        pad_id,
        longest,
        step,
        int(shifted),
        out,
        bounds,
    )
    if segments < 0:
        raise ValueError(f"the entries of this batch plan do not fit its shape, {batch.shape}")
    bounds, subtree_ends = bounds[: segments + 1], None
    if batch.shared is not None:
        depths = np.zeros(segments + 1, np.int64)
        depths[bounds.searchsorted(entry_starts(batch))] = batch.shared
        bounds, subtree_ends = cut_into_nodes(bounds, depths[:-1], out[_POSITIONS])
    return Rows(out[_IDS], out[_LABELS], out[_POSITIONS], bounds, longest_segment, targets, subtree_ends)


def for_transformers(batch: BatchPlan, rows: Rows, ids: FieldReader) -> Batch:
    """The keys that a causal model takes. `ids` has read the rows, and counts the targets of their whole update."""
    update_targets = batch._update_total(
        ids, lambda update: int(ids.per_entry(IdsReader.targets, update).sum()), own=rows.targets
    )
    collated: Batch = {"input_ids": rows.input_ids, "labels": rows.labels}
    if batch.row_offsets is None:
        collated["attention_mask"] = (np.arange(batch.shape[-1]) < batch.lengths.reshape(-1, 1)).astype(np.int64)
    else:
        collated |= packing_keys(rows)
    # DDP averages gradients over ranks, which the division undoes. With no target at all, 0 / 1 is a loss of 0.
    collated["num_items_in_batch"] = max(update_targets, 1) / batch.world_size
    return collated


def for_generation(collated: Batch, batch: BatchPlan, apart: Collection[str]) -> Batch:
    """A padded batch with its padding on the left, and nothing for a loss. The keys `apart` stay as they are."""
    height, width = collated["input_ids"].shape
    cells = np.arange(height)[:, None], (np.arange(width) + batch.lengths.reshape(-1, 1)) % width
    return {
        key: value[cells] if key not in apart and np.shape(value)[:2] == (height, width) else value
        for key, value in collated.items()
        if key not in ("labels", "num_items_in_batch")
    }


def packing_keys(rows: Rows) -> Batch:
    """The keys that tell a model which tokens of a packed row belong together."""
    # With a cache, transformers lets the documents of a row attend to each other.
    keys: Batch = {"position_ids": rows.positions, "use_cache": False}
    if rows.subtree_ends is not None:
        trees = {"node_bounds": rows.bounds, "subtree_ends": rows.subtree_ends}
        return {**keys, **trees, "attention_mask": NeedsPackedAttention()}
    keys |= {"cu_seq_lens_q": rows.bounds, "cu_seq_lens_k": rows.bounds.copy()}
    return keys | dict.fromkeys(["max_length_q", "max_length_k"], rows.longest_segment)


def fixed_shapes(batch: BatchPlan, collated: Batch) -> Batch:
    """Other values for the keys that vary though the rows do not: a compiler takes a Python number for a constant."""
    fixed: Batch = {"num_items_in_batch": np.array(collated["num_items_in_batch"], np.float32)}
    if (bounds := collated.get("cu_seq_lens_q")) is not None:
        bounds = np.pad(bounds, (0, _most_segments(batch) + 1 - len(bounds)), "edge")  # segments of no length
        fixed |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds.copy()}
        fixed |= dict.fromkeys(["max_length_q", "max_length_k"], collated["input_ids"].shape[1])
    if (bounds := collated.get("node_bounds")) is not None:
        missing = 2 * _most_segments(batch) + 1 - len(bounds)  # Each entry cuts one node in two, at most.
        fixed |= {name: np.pad(collated[name], (0, missing), "edge") for name in ("node_bounds", "subtree_ends")}
    return fixed


def _most_segments(batch: BatchPlan) -> int:
    """A bound for all packed batches of this one's plan. FlashAttention's backward pass takes memory for each segment.

    It is a power of two, so that another epoch seldom has another.
    """
    entries, (height, width) = len(batch), batch.shape
    if isinstance(plan := batch._plan, Plan):
        if plan not in _MOST_ENTRIES:
            _MOST_ENTRIES[plan] = int(np.diff(plan._layout.first_entry(np.arange(len(plan._layout) + 1))).max())
        entries = _MOST_ENTRIES[plan]
    paddings = height * -(-width // (batch.strategy.longest_piece or width))
    return min(max(1 << (entries + paddings - 1).bit_length(), _FEWEST_FIXED_SEGMENTS), height * width)


def extra_keys(batch: BatchPlan, rows: Rows, extras: Collection[str]) -> Batch:
    collated = {}
    if "indices" in extras:
        collated["indices"] = batch.indices.copy()
    if "segment_ids" in extras:
        collated["segment_ids"] = _segment_ids(batch, rows)
    if "attention_mask" in extras:
        collated["attention_mask"] = _block_mask(rows)
    if "seq_idx" in extras:
        collated["seq_idx"] = np.cumsum(rows.positions == 0, axis=1, dtype=np.int32) - 1
    return collated


def _row_offsets(batch: BatchPlan) -> Array:
    return np.arange(len(batch) + 1) if batch.row_offsets is None else batch.row_offsets


def row_sums(batch: BatchPlan, per_entry: Array) -> Array:
    return np.diff(offsets_of(per_entry)[_row_offsets(batch)])


def entry_starts(batch: BatchPlan) -> Array:
    """Where each entry's own tokens start in the flattened rows."""
    row_offsets = _row_offsets(batch)
    starts: Array = np.repeat(np.arange(len(row_offsets) - 1) * batch.shape[-1], np.diff(row_offsets))
    return starts + batch.row_positions


def per_token(batch: BatchPlan, per_entry: Array, *, padding: int) -> Array:
    """int64, shaped like the batch's ids: each entry's number at each of its own tokens."""
    numbers = np.full((len(_row_offsets(batch)) - 1, batch.shape[-1]), padding, np.int64)
    numbers.reshape(-1)[ranges(entry_starts(batch), batch.own_lengths)] = np.repeat(per_entry, batch.own_lengths)
    return numbers


def _segment_ids(batch: BatchPlan, rows: Rows) -> Array:
    """From 1 in each row, and 0 on padding."""
    segment_ids: Array = np.cumsum(rows.positions == 0, axis=1) * per_token(batch, np.ones(len(batch)), padding=0)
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
    step: int,
    shift: int,
    out: Array,
    bounds: Array,
) -> tuple[int, int, int]:
    """Returns the number of segments (-1 if the entries do not fit), the longest of them, and the targets.

    The inner loops index with unsigned numbers: spared the test for a negative index, they use vector instructions.
    """
    _, height, width = out.shape
    segments = longest = targets = 0
    for row in range(height):
        entry, stop, column = row_offsets[row], row_offsets[row + 1], 0
        if not 0 <= entry <= stop <= len(lengths) == len(filler) == len(offsets) - 1:
            return -1, 0, 0
        while entry < stop or column < width:
            start = np.uint64(column)
            if entry < stop:
                length, first, held = lengths[entry], np.uint64(offsets[entry]), offsets[entry + 1] - offsets[entry]
                segment = length if step == 1 else -(-length // step) * step
                if not 0 <= length <= held or segment > width - column:
                    return -1, 0, 0
                for j in range(np.uint64(length)):
                    out[_IDS, row, start + j] = values[first + j] ^ (values[first + j] >> 63)
                labelled = 0 if filler[entry] else max(min(length, held - shift), 0)
                for j in range(np.uint64(labelled)):
                    label = values[first + np.uint64(shift) + j]
                    out[_LABELS, row, start + j] = label if label >= 0 else IGNORED
                    targets += label >= 0
                if labelled and not shift:
                    targets -= values[first] >= 0
                    out[_LABELS, row, column] = IGNORED
            else:
                segment, length, labelled = min(longest_padding, width - column), 0, 0
            for j in range(np.uint64(length), np.uint64(segment)):
                out[_IDS, row, start + j] = pad_id
            for j in range(np.uint64(labelled), np.uint64(segment)):
                out[_LABELS, row, start + j] = IGNORED
            for j in range(np.uint64(segment)):
                out[_POSITIONS, row, start + j] = j
            if segment:
                bounds[segments] = row * width + column
                segments += 1
                longest = max(longest, segment)
            column += segment
            entry += 1
    bounds[segments] = height * width
    return segments, longest, targets
