"""Pairs of a chosen and a rejected answer, for DPO and reward models."""

import datetime
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, Unpack

import numpy as np

from snugbatch.core.checks import whole_number
from snugbatch.core.ragged import joined, length_mask, padded
from snugbatch.core.types import Array, Batch, StrPath
from snugbatch.datasets.base import BaseDataset, Cost, bookkeeping, truncation_cost
from snugbatch.datasets.stored import StoredDataset
from snugbatch.fields.base import Field
from snugbatch.fields.chosen import named_fields
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.marks import unmarked
from snugbatch.fields.preference import LONGER, PROMPT, SHARED, SIDES, LongerSide, Preference
from snugbatch.fields.readers import FieldReader
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import PaddedPairs, Strategy
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.store import Store

_KEYS = ("input_ids", "attention_mask", "completion_mask")


class Preferences(StoredDataset):
    """A store of prompts, each with a chosen and a rejected answer. A pair's size is that of its longer sequence.

    A batch of `B` pairs has TRL's keys, int64 `[2B, L]` with all the chosen first: `input_ids`, `attention_mask` and
    `completion_mask`. It also has `indices`, `loss_weights` and the kept fields. A budget covers all of `[2B, L]`, and
    `max_length` one sequence. `pad_id` is as for `Tokens`.
    """

    kind = "preferences"
    _sized = (LONGER,)

    def __init__(self, path: StrPath | Store, *, pad_id: int | None = None, **fetching: Unpack[RemoteOptions]) -> None:
        super().__init__(path, **fetching)
        self.pad_id: int = self._info["pad_id"] if pad_id is None else whole_number("pad_id", pad_id, minimum=0)

    @classmethod
    def build(
        cls,
        inputs: Any,
        out: StrPath,
        *,
        tokenizer: Any = None,
        keep: Mapping[str, Field] | Iterable[str] | None = None,
        eos: int | str | bool | None = None,
        chat_template: str | os.PathLike[str] | bool | None = None,
        template_options: Mapping[str, Any] | None = None,
        date: str | datetime.date | None = None,
        allow_special: bool = False,
        encoding: str | None = None,
        shard_bytes: int = 16 << 20,
        skip_bad: bool = False,
        overwrite: bool = False,
        jobs: int | None = None,
        engine: str = "local",
    ) -> Self:
        """Write a store into the folder `out`, and open it.

        A record has `chosen` and `rejected`: text, a turn, or whole dialogues. The prompt is `prompt`, ShareGPT's or
        Alpaca's, or else what the two start with. The options are those of `Tokens.build`, except that plain text gets
        the tokenizer's EOS unless `eos` is False.
        """
        from snugbatch.building.build import Build
        from snugbatch.dialects.preferences import read_pairs
        from snugbatch.fields.chat.dialogues import Dialogues
        from snugbatch.fields.tokenizing.tokenization import Tokenization
        from snugbatch.inputs.opening import find_sources

        kept = named_fields("keep", keep, taken=[*SIDES, LONGER, "prompt_length", *_KEYS])
        tokenization = Tokenization.resolve(tokenizer, eos)
        dialogues = Dialogues(
            replace(tokenization, eos=tokenization.conventions.eos_id) if eos is None else tokenization,
            chat_template=chat_template,
            template_options=template_options,
            date=date,
            allow_special=bool(allow_special),
        )
        pair = Preference(partial(read_pairs, has_template=dialogues.has_template), dialogues)
        part_bytes = whole_number("shard_bytes", shard_bytes)
        found = find_sources(inputs, encoding=encoding, part_bytes=part_bytes, skip=out, field=SIDES[0])
        options = {**pair._options(), "encoding": encoding, "shard_bytes": part_bytes}
        common: dict[str, Any] = {"skip_bad": skip_bad, "overwrite": overwrite, "jobs": jobs, "engine": engine}
        with Build(out, cls.kind, options, found.files, keep=kept, **common) as build:
            if not build.up_to_date:
                build.run_sources(found, [pair])
                build.publish()
        return cls._from_build(build)

    def summary(self) -> dict[str, Any]:
        tokens = sum(int(self._readers[side].stored_sizes.sum(dtype=np.int64)) for side in SIDES)
        return {**super().summary(), "tokens": tokens, **{key: self._info[key] for key in ("max_id", "identical")}}

    @cached_property
    def _sides(self) -> dict[str, IdsReader]:
        options = {"closing": (), "pad_id": self.pad_id, "tokenizer": self._info["tokenizer"], "asset": ["tokenizer"]}
        return {side: IdsReader(side, self._store, self._table, prefix=f"{side}.", **options) for side in SIDES}

    @cached_property
    def _readers(self) -> dict[str, FieldReader]:
        return {LONGER: LongerSide(self._table), **self._sides, **self._kept}

    def _sample(self, index: int) -> dict[str, Any]:
        sides = {side: unmarked(next(reader.each([index]))) for side, reader in self._sides.items()}
        return {**sides, "prompt_length": self._table.number(PROMPT, index), **super()._sample(index)}

    def _described(self, index: int) -> dict[str, Any]:
        sample, spell = self._sample(index), self._sides[SIDES[0]].spell
        lengths = {f"{side}_length": len(sample[side]) for side in SIDES}
        return lengths | {name.removesuffix("_ids"): spell(ids) for name, ids in _parted(sample).items()}

    def _exported(self) -> Iterator[dict[str, Any]]:
        return ({name: ids.tolist() for name, ids in _parted(sample).items()} for sample in self)

    def _fit(self, data: BaseDataset, strategy: Strategy) -> Strategy:
        if not strategy.pads:
            raise ValueError("each answer of a pair needs a row of its own; use Padded (--budget or --batch-size)")
        return PaddedPairs.of(strategy)

    def _collate(self, data: BaseDataset, batch: BatchPlan) -> Batch:
        def read(side: str) -> Any:
            whole = data._entries(batch, side)
            return data._readers[side].read(replace(whole, lengths=np.minimum(whole.lengths, batch.lengths)))

        both = joined([read(side) for side in SIDES])
        ids, real = padded(both, batch.shape[0], ~self.pad_id), length_mask(both.lengths, batch.shape[0])
        completion = (ids >= 0) & ~np.tile(batch.filler, 2)[:, None]
        collated = dict(zip(_KEYS, (unmarked(ids), real.astype(np.int64), completion.astype(np.int64)), strict=True))
        return {**collated, **data._padded(batch, self._kept), **bookkeeping(batch)}

    def _costs(self, data: BaseDataset, plan: Plan) -> list[Cost]:
        cut, kept = plan.truncated, plan.truncated_lengths

        def at_cut(column: str) -> Array:
            return data._readers[LONGER].per_sample(lambda own: own.table.numbers(column, np.int64))[cut]

        is_unanswered, shared = kept <= at_cut(PROMPT), at_cut(SHARED)
        is_alike = ~is_unanswered & (kept <= shared) & (shared < plan.sizes[cut])
        return [
            truncation_cost(data, "no_target", cut[is_unanswered], "with no answer", "pair"),
            truncation_cost(data, "no_difference", cut[is_alike], "with no difference between the answers", "pair"),
        ]


def _parted(sample: dict[str, Any]) -> dict[str, Array]:
    """Under TRL's names for a tokenized pair."""
    prompt = sample["prompt_length"]
    return {"prompt_ids": sample[SIDES[0]][:prompt], **{f"{side}_ids": sample[side][prompt:] for side in SIDES}}
