"""Hiding tokens for a masked language model, by draws that depend on nothing but seed, epoch, sample and position."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from snugbatch.core.checks import fraction, whole_number
from snugbatch.core.ragged import Ragged, ranges
from snugbatch.core.randomness import draws, stream_key, uniforms
from snugbatch.core.types import Array, Batch
from snugbatch.fields import rows
from snugbatch.fields.ids import IdsReader
from snugbatch.planning.batch import BatchPlan
from snugbatch.tokenizing.marks import IGNORED, unmarked

_MASK_TOKENS = ("[MASK]", "<mask>")
# BERT's shares of the chosen tokens: the rest stay as they are.
_MASKED, _REPLACED = 0.8, 0.1


@dataclass(frozen=True)
class Masking:
    """Each token that carries loss and is not special is chosen to be a target with this `probability`."""

    probability: float
    mask_id: int
    vocab_size: int
    special_ids: tuple[int, ...]

    @classmethod
    def checked(cls, probability: Any, mask_id: Any, ids: IdsReader, max_id: int) -> Self:
        if not fraction("masking", probability):
            raise ValueError("masking is 0, which leaves no target; 0.15 is usual")
        encoder = ids.encoder
        if mask_id is None and encoder is not None:
            mask_id = next((found for text in _MASK_TOKENS if (found := encoder.token_id(text)) is not None), None)
        if mask_id is None:
            raise ValueError(f"the store's tokenizer has no {' or '.join(_MASK_TOKENS)}; give the token's mask_id")
        added = (
            [encoder.token_id(text) for text, is_special in encoder.added_tokens.items() if is_special]
            if encoder
            else []
        )
        special = {*ids.closing, *(token for token in added if token is not None)}
        mask_id = whole_number("mask_id", mask_id, minimum=0)
        return cls(float(probability), mask_id, encoder.vocab_size if encoder else max_id + 1, tuple(sorted(special)))

    def inputs_and_labels(self, batch: BatchPlan, pieces: Ragged, pad_id: int) -> Batch:
        """`pieces` has each entry's marked ids."""
        ids, lengths = unmarked(pieces.values), pieces.lengths
        positions = ranges(np.zeros_like(lengths) if batch.starts is None else batch.starts, lengths)
        entries = draws(stream_key(batch.seed, batch.epoch, "masked samples"), batch.indices, batch.copies)
        tokens = np.repeat(entries.view(np.int64), lengths), positions
        draw = uniforms(stream_key(batch.seed, batch.epoch, "masks"), *tokens) / self.probability
        chosen = (draw < 1) & (pieces.values >= 0) & ~np.isin(ids, self.special_ids) & ~np.repeat(batch.filler, lengths)
        # Within the tenth that is replaced, the same draw is uniform again.
        random = ((draw - _MASKED) / _REPLACED * self.vocab_size).astype(np.int64)
        shown = np.select([~chosen, draw < _MASKED, random < self.vocab_size], [ids, self.mask_id, random], ids)

        def laid_out(values: Array, padding: int) -> Array:
            return rows.lay_out(batch, Ragged(values, pieces.offsets), padding).input_ids

        labels = laid_out(np.where(chosen, ids + 1, 0), 0) - 1
        return {"input_ids": laid_out(shown, pad_id), "labels": np.where(labels < 0, IGNORED, labels)}
