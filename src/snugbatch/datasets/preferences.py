"""Pairs of a chosen and a rejected answer, for DPO and reward models."""

import datetime
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, Unpack, cast

import numpy as np

from snugbatch.building.options import BuildOptions, takes_build_options
from snugbatch.core.types import Array, Batch, StrPath
from snugbatch.datasets.base import BaseDataset, Cost, bookkeeping, truncation_cost
from snugbatch.datasets.stored import StoredDataset
from snugbatch.fields.preference import IDENTICAL, LONGER, PROMPT, SHARED, SIDES, Preference, PreferenceReader
from snugbatch.fields.prefixes import lack_of_prefixes
from snugbatch.fields.readers import FieldReader
from snugbatch.fields.registry import chosen_fields
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.sequences import Sequences
from snugbatch.planning.strategies import PackedPairs, PaddedPairs, Strategy
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.store import Store

_KEYS = ("input_ids", "attention_mask", "completion_mask", "side_ids", "side_lengths", "last_tokens")


class Preferences(StoredDataset):
    """A store of prompts, each with a chosen and a rejected answer. A pair's size is that of its longer sequence.

    A batch of `B` pairs has TRL's keys, int64 `[2B, L]` with all the chosen first: `input_ids`, `attention_mask` and
    `completion_mask`. It also has `indices`, `loss_weights` and the kept fields. A budget covers all of `[2B, L]`, and
    `max_length` one sequence. `pad_id` is as for `Tokens`.

    Under `Packed` a pair stays in one row, of which each sequence may take half. A batch then has the keys of packed
    `Tokens`, and numbers its `2B` sides in the same order: `side_ids` gives each token's side, and `side_lengths` and
    `last_tokens` each side's length and the flat position of its last token.
    """

    kind = "preferences"
    _sized = ("input_ids",)

    def __init__(self, path: StrPath | Store, *, pad_id: int | None = None, **fetching: Unpack[RemoteOptions]) -> None:
        super().__init__(path, **fetching)
        self._open_fields({"input_ids": {"pad_id": pad_id}})
        self.pad_id: int = self._pair.sides[SIDES[0]].pad_id

    @classmethod
    @takes_build_options
    def build(
        cls,
        inputs: Any,
        out: StrPath,
        *,
        tokenizer: Any = None,
        eos: int | str | bool | None = None,
        chat_template: str | os.PathLike[str] | bool | None = None,
        template_options: Mapping[str, Any] | None = None,
        date: str | datetime.date | None = None,
        allow_special: bool = False,
        **options: Any,
    ) -> Self:
        """Store prompts with a chosen and a rejected answer in the folder `out`.

        A record has `chosen` and `rejected`: text, a turn, or whole dialogues. The prompt is `prompt`, ShareGPT's or
        Alpaca's, or else what the two start with.

        Args:
            inputs: files, folders, or an iterable of records.
            tokenizer: `"bytes"`, a `Tokenizer`, a path, or a Hugging Face tokenizer or model name.
            eos: the token that ends plain text, by its id or text; by default the tokenizer's EOS. `False` for none.
            chat_template: Jinja text, or a file of it, in place of the tokenizer's; `False` for none.
            template_options: variables for the chat template, such as `{"enable_thinking": False}`.
            date: the day for a chat template that prints it; by default "2025-01-01".
            allow_special: let special tokens in the text become those tokens.
        """
        from snugbatch.chat.dialogues import Dialogues
        from snugbatch.dialects.preferences import read_pairs
        from snugbatch.fields.chat_text import ChatText
        from snugbatch.inputs.opening import find_inputs
        from snugbatch.tokenizing.tokenization import Tokenization

        shared = BuildOptions(**options)
        kept = chosen_fields("keep", shared.keep, taken=[*SIDES, LONGER, "prompt_length", *_KEYS])
        tokenization = Tokenization.resolve(tokenizer, eos, allow_special=allow_special)
        if eos is None:
            tokenization = replace(tokenization, eos=tokenization.conventions.eos_id)
        dialogues = Dialogues(tokenization, chat_template=chat_template, template_options=template_options, date=date)
        return cls._build(
            out,
            shared,
            inputs=find_inputs(inputs, shared.reading(out, keys=SIDES, media=bool(kept))),
            dialect=partial(read_pairs, has_template=dialogues.has_template),
            fields={"input_ids": Preference(ChatText(dialogues))},
            kept=kept,
        )

    def summary(self) -> dict[str, Any]:
        tokens = sum(int(side.stored_sizes.sum(dtype=np.int64)) for side in self._pair.sides.values())
        own = {"max_id": self._store.fields[0].info["max_id"], "identical": self._noted(IDENTICAL)}
        return {**super().summary(), "tokens": tokens, **own}

    @property
    def _pair(self) -> PreferenceReader:
        pair: PreferenceReader = self._fields["input_ids"]
        return pair

    @cached_property
    def _readers(self) -> dict[str, FieldReader]:
        return {"input_ids": self._pair, **self._pair.sides, **self._kept}

    def _sample(self, index: int) -> dict[str, Any]:
        return self._pair.value(index) | super()._sample(index)

    def _described(self, index: int) -> dict[str, Any]:
        sample, spell = self._sample(index), self._pair.sides[SIDES[0]].spell
        lengths = {f"{side}_length": len(sample[side]) for side in SIDES}
        return lengths | {name.removesuffix("_ids"): spell(ids) for name, ids in _parted(sample).items()}

    def _exported(self) -> Iterator[dict[str, Any]]:
        return ({name: ids.tolist() for name, ids in _parted(sample).items()} for sample in self)

    def _fit(self, data: BaseDataset, strategy: Strategy) -> Strategy:
        if strategy.resizes or strategy.splits:
            raise ValueError(
                "a pair stays whole; use Padded (--budget or --batch-size), or Packed (--pack) without method='concat'"
                " and overlong='split'"
            )
        if strategy.packs and "labels" in self._kept:
            raise ValueError("packed pairs have labels of their own; keep that field under another name, or use Padded")
        return super()._fit(data, PackedPairs.of(strategy) if strategy.packs else PaddedPairs.of(strategy))

    def _sharing_obstacle(self) -> str | None:
        return lack_of_prefixes(self._store)

    def _sequences(self, data: BaseDataset, strategy: Strategy) -> Sequences:
        return _pair_of(data).sequences(share=strategy.shares)

    def _collate(self, data: BaseDataset, batch: BatchPlan) -> Batch:
        pairs = _pair_of(data).pack(batch) if batch.strategy.packs else data._padded(batch, ["input_ids"])
        return pairs | data._padded(batch, self._kept) | bookkeeping(batch)

    def _costs(self, data: BaseDataset, plan: Plan) -> list[Cost]:
        cut, kept = plan.truncated, plan.truncated_lengths

        def at_cut(column: str) -> Array:
            return data._readers["input_ids"].per_sample(lambda own: own.numbers(column))[cut]

        is_unanswered, shared = kept <= at_cut(PROMPT), at_cut(SHARED)
        is_alike = ~is_unanswered & (kept <= shared) & (shared < plan.sizes[cut])
        return [
            truncation_cost(data, "no_target", cut[is_unanswered], "with no answer", "pair"),
            truncation_cost(data, "no_difference", cut[is_alike], "with no difference between the answers", "pair"),
        ]


def _pair_of(data: BaseDataset) -> PreferenceReader:
    """The pairs of a mix always have one reader."""
    return cast(PreferenceReader, data._readers["input_ids"])


def _parted(sample: dict[str, Any]) -> dict[str, Array]:
    """Under TRL's names for a tokenized pair."""
    prompt = sample["prompt_length"]
    return {"prompt_ids": sample[SIDES[0]][:prompt], **{f"{side}_ids": sample[side][prompt:] for side in SIDES}}
