"""Putting lines together as a batch, in each layout."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from snugbatch.core.randomness import stream_key, uniforms
from snugbatch.core.types import Array, Batch
from snugbatch.datasets.lines.alphabet import MASK, Alphabet
from snugbatch.planning.batch import BatchPlan


class LoadedLine(NamedTuple):
    planes: Array  # uint8 [1 or 3, height, width]
    label: str
    masked: Array | None  # bool, one for each character
    filename: str  # Empty unless the layout needs it.


def draw_masks(batch: BatchPlan, labels: Sequence[str], chance: float) -> Sequence[Array | None]:
    if not chance:
        return [None] * len(labels)
    places = (batch.copies[:, None] << 32) + np.arange(max(map(len, labels), default=0))
    masked = uniforms(stream_key(batch.seed, batch.epoch, "mask"), batch.indices[:, None], places) < chance
    return [row[: len(label)] for row, label in zip(masked, labels, strict=True)]


def line_batch(batch: BatchPlan, lines: Sequence[LoadedLine], alphabet: Alphabet, height: int) -> Batch:
    """The default layout. `targets` are the labels before masking."""
    widths = np.array([line.planes.shape[2] for line in lines], np.int64)
    levels = np.full((len(lines), 3, height, batch.shape[0]), 255, np.uint8)
    for padded, line, width in zip(levels, lines, widths.tolist(), strict=True):
        padded[:, :, :width] = line.planes

    targets, lengths = alphabet.encode([line.label for line in lines])
    labels = targets.copy()
    for ids, line in zip(labels, lines, strict=True):
        if line.masked is not None:
            ids[1 : 1 + len(line.label)][line.masked] = MASK

    return {
        "images": np.divide(levels, np.float32(255)),
        "widths": widths,
        "labels": labels,
        "targets": targets,
        "label_lengths": lengths,
        "indices": batch.indices.astype(np.int64),
        "loss_weights": (~batch.filler).astype(np.float32),
    }


def in_vietocr_layout(plain: Batch, lines: Sequence[LoadedLine]) -> Batch:
    targets = plain["targets"]
    return {
        "img": plain["images"],
        "tgt_input": np.ascontiguousarray(plain["labels"].T),
        "tgt_output": np.pad(targets[:, 1:], [(0, 0), (0, 1)]),
        "tgt_padding_mask": np.arange(targets.shape[1]) >= plain["label_lengths"][:, None] - 1,
        "filenames": [line.filename for line in lines],
        "loss_weights": plain["loss_weights"],
    }
