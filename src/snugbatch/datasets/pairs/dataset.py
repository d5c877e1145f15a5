"""Pairs of texts, with or without frames of features, batched under a budget for each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from snugbatch.core.checks import fraction, one_of, whole_number
from snugbatch.core.problems import warn
from snugbatch.core.types import Array, Batch, StrPath
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.exporting import write_json_lines
from snugbatch.datasets.pairs.build import Request, build_pairs
from snugbatch.datasets.pairs.feature_sources import open_features
from snugbatch.datasets.pairs.features import Features
from snugbatch.datasets.pairs.layouts import LAYOUTS, Gathered, Layouts
from snugbatch.datasets.pairs.options import (
    checked_dropout,
    checked_feature_dtype,
    checked_fields,
    checked_variants,
    open_side,
)
from snugbatch.datasets.pairs.records import DIALECTS, SIDES, Dialect, index_of_key
from snugbatch.datasets.pairs.texts import Texts
from snugbatch.datasets.pairs.vocabulary import Vocabulary
from snugbatch.datasets.stored import StoredDataset
from snugbatch.inputs.decoding import checked_encoding
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Padded, Strategy, column_caps, for_columns
from snugbatch.storage.store import Store

VocabOption: TypeAlias = "Sequence[str] | Mapping[str, int] | StrPath | Pairs | None"

_ALL_COLUMNS = (*SIDES, "frames")


class Pairs(StoredDataset):
    """A store of parallel text. Its sizes are source, target and, with features, frames; plan it with `Padded`.

    In each epoch a share `dropout_rate` of the pairs is segmented anew, with the BPE `dropout` of each side.
    `variants=True` draws one of a key's variants (`7_0`, `7_1`, ...) for each pair and epoch; `variants=11` draws a
    number below 11, and takes the plain key if that variant is missing. Leave all three alone for evaluation.

    A batch has int64 `source`, `target`, `source_lengths`, `target_lengths` and `indices`, and `loss_weights`. With
    features it also has `features` (`[B, F, D]`, padded with 0), `feature_lengths` and `has_features`.
    `layout="sltunet"` or `"transformers"` gives that tool's keys instead.
    """

    kind = "pairs"
    text_columns = SIDES

    def __init__(
        self,
        path: StrPath | Store,
        *,
        dropout: float | tuple[float, float] = 0.0,
        dropout_rate: float = 1.0,
        variants: bool | int = False,
        layout: Literal["sltunet", "transformers"] | None = None,
    ) -> None:
        self._dropout, self._dropout_rate = checked_dropout(dropout), fraction("dropout_rate", dropout_rate)
        self._variants = checked_variants(variants)
        self._layout = one_of("layout", layout, LAYOUTS)
        super().__init__(path)
        self._info, options = self._store.manifest.info, self._store.manifest.options
        self._is_sltunet = options["dialect"] == "sltunet"
        self.size_columns = _ALL_COLUMNS if self._info["features"] else SIDES
        for name, rate in self._dropout.items():
            if rate and not self._info[name]["has_merges"]:
                raise ValueError(
                    f"dropout on the {name} needs merges, and {self.path} has none; build it with a BPE tokenizer or"
                    f" codes as {name}_tokenizer, or set that side of dropout=(source, target) to 0"
                )

    @classmethod
    def build(
        cls,
        source: StrPath,
        target: StrPath | None,
        out: StrPath,
        *,
        features: StrPath | Mapping[Any, Any] | None = None,
        dialect: Literal["plain", "sltunet"] = "plain",
        source_tokenizer: Any = None,
        target_tokenizer: Any = None,
        source_vocab: VocabOption = None,
        target_vocab: VocabOption = None,
        feature_dtype: DTypeLike | None = None,
        fields: Sequence[str | int] | None = None,
        strip_number: bool = False,
        encoding: str | None = None,
        skip_bad: bool = False,
        overwrite: bool = False,
        jobs: int | None = None,
        engine: str = "local",
    ) -> Self:
        """Write a store from two line-parallel files, or with `target=None` from one table, and open it.

        A side takes its ids from a tokenizer, from a vocabulary, or from subword-nmt codes with a vocabulary. Given
        neither it learns a vocabulary of its whitespace tokens. `source_vocab=train` takes another store's.

        `features` is an HDF5 file, a folder of `.npy` files or a mapping, with `[frames, width]` under each key. A
        pair's key is its index in the `"sltunet"` dialect, or a field of the table, or else its position from 0.

        `fields` names a table's source, target and key. `strip_number` drops a number at the start of either text.
        """
        encoding = checked_encoding(encoding)
        request = Request(
            dialect=Dialect(one_of("dialect", dialect, DIALECTS), bool(strip_number)),
            sides={
                "source": open_side("source", source_tokenizer, source_vocab, encoding=encoding),
                "target": open_side("target", target_tokenizer, target_vocab, encoding=encoding),
            },
            features=None if features is None else open_features(features),
            feature_dtype=checked_feature_dtype(feature_dtype, features),
            fields=checked_fields(fields),
            encoding=encoding,
        )
        common = {"skip_bad": skip_bad, "overwrite": overwrite, "jobs": jobs, "engine": engine}
        return cls._from_build(build_pairs(source, target, out, request, **common))

    @property
    def source_tokenizer(self) -> Any:
        """The source's `Tokenizer`; that of the tokenizers library if it ran the build; or else `None`."""
        return getattr(self._texts["source"].side.encoder, "tokenizer", None)

    @property
    def target_tokenizer(self) -> Any:
        return getattr(self._texts["target"].side.encoder, "tokenizer", None)

    @property
    def source_vocab(self) -> Vocabulary | None:
        """The tokens in the order of their ids; `None` where a tokenizer gives the ids."""
        return self._texts["source"].side.vocabulary

    @property
    def target_vocab(self) -> Vocabulary | None:
        return self._texts["target"].side.vocabulary

    @property
    def vocab_sizes(self) -> tuple[int, int]:
        """Of source and target: the highest id plus one."""
        return self._info["source"]["vocab_size"], self._info["target"]["vocab_size"]

    @property
    def pad_ids(self) -> tuple[int, int]:
        return self._texts["source"].side.pad_id, self._texts["target"].side.pad_id

    @property
    def eos_ids(self) -> tuple[int | None, int | None]:
        """The id that closes each side's texts; `None` for a tokenizer that has none."""
        source, target = (next(iter(self._texts[name].side.suffix), None) for name in SIDES)
        return source, target

    def decode(self, ids: Any, *, side: Literal["source", "target"] = "target") -> Any:
        """The text of a row of ids, up to its first EOS; for `[B, T]` ids, a list of texts."""
        values = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if values and np.ndim(values[0]):
            return [self.decode(row, side=side) for row in values]
        return self._texts[one_of("side", side, SIDES)].side.decode(map(int, values), segmented=self._is_sltunet)

    def sizes(self, *, seed: int = 0, epoch: int = 0) -> Array:
        """`[n, 2]` or `[n, 3]`: the ids of each side, EOS included, and the frames, after that epoch's draws."""
        seed, epoch = whole_number("seed", seed, minimum=None), whole_number("epoch", epoch, minimum=None)
        columns = [texts.drawn_lengths(seed, epoch) for texts in self._texts.values()]
        if self._features:
            columns.append(self._features.frames[self._features.forms(self._rows(np.arange(len(self))), seed, epoch)])
        return np.stack(columns, axis=1)

    def summary(self) -> dict[str, Any]:
        own = {
            f"{name}_{figure}": self._info[name][key]
            for figure, key in (("tokens", "tokens"), ("vocab_size", "vocab_size"), ("unknown_tokens", "unknown"))
            for name in SIDES
        }
        own["tokens"] = own["source_tokens"] + own["target_tokens"]
        if self._features:
            frames = self._stored_sizes()[:, 2]
            own |= {"with_features": int(np.count_nonzero(frames)), "frames": int(frames.sum(dtype=np.int64))}
            own |= {"feature_width": self._features.width, "feature_dtype": self._features.dtype.name}
        return {**super().summary(), **own}

    @cached_property
    def _texts(self) -> dict[str, Texts]:
        return {
            name: Texts(self._store, name, self._selection, self._dropout[name], self._dropout_rate) for name in SIDES
        }

    @cached_property
    def _features(self) -> Features | None:
        return Features(self._store, self._variants) if self._info["features"] else None

    @cached_property
    def _layouts(self) -> Layouts:
        features = self._features
        return Layouts(self.pad_ids, features.dtype if features else None, features.width if features else 0)

    def _stored_sizes(self) -> Array:
        columns = [texts.stored_lengths() for texts in self._texts.values()]
        if self._features:
            columns.append(self._features.frames[self._selected(self._features.first_forms)])
        return np.stack(columns, axis=1)

    def _undrawn_sizes(self) -> Array | None:
        return self._stored_sizes() if self._variants or any(texts.draws for texts in self._texts.values()) else None

    def _feature_key(self, row: int) -> int | str:
        keyed = self._is_sltunet or self._features
        return index_of_key(self._store.table().text("feature_key", row) if keyed else "")

    def _sample(self, row: int) -> dict[str, Any]:
        sample: dict[str, Any] = {name: self._store.table().values(name, row).astype(np.int64) for name in SIDES}
        if self._is_sltunet or self._features:
            sample["feature_key"] = self._feature_key(row)
        if self._features:
            sample["features"] = self._features.read(int(self._features.first_forms[row]))
        return sample

    def _describe(self, row: int) -> dict[str, Any]:
        sample = self._sample(row)
        described: dict[str, Any] = {name: self._store.table().text(f"{name}_text", row) for name in SIDES}
        described |= {f"{name}_ids": sample.pop(name).tolist() for name in SIDES}
        if self._features:
            sample["frames"] = len(sample.pop("features"))
        return described | sample

    def _place(self, row: int) -> tuple[str, int | None]:
        return self._input_path(self._info["source"]["file"]), self._store.table().line(row)

    def _export(self, out: Path, format: str, *, overwrite: bool) -> None:
        write_json_lines(out, map(self._describe, map(self._row, range(len(self)))), overwrite=overwrite)

    def _likeness(self) -> dict[str, object]:
        sides = {f"{name} tokenizer or vocabulary": self._info[name]["digest"] for name in SIDES}
        features = {f"feature {name}": value for name, value in (self._info["features"] or {}).items()}
        return {**sides, "layout": self._layout, **features}

    def _check_strategy(self, strategy: Strategy) -> None:
        if not isinstance(strategy, Padded):
            raise ValueError(
                "pairs need Padded(budget) or Padded(batch_size=...) (--budget or --batch-size),"
                f" not {type(strategy).__name__}"
            )

    def _check_plan(self, plan: Plan, source: BaseDataset | None = None) -> None:
        if not plan.shuffle and (self if source is None else source)._undrawn_sizes() is not None:
            warn(
                "shuffle=False is for evaluation, but these pairs have dropout or variants, which are still drawn in"
                " each epoch; open the store without those options, and split or select it again if this is a part"
            )

    def _fitted_strategy(self, strategy: Strategy) -> Strategy:
        assert isinstance(strategy, Padded)
        if self._features is None:
            budget, max_length = _without_frames(strategy.budget), _without_frames(strategy.max_length)
            return replace(strategy, budget=budget, max_length=max_length)
        *text_budgets, frames = column_caps(for_columns(strategy, _ALL_COLUMNS, SIDES), "budget", len(_ALL_COLUMNS))
        most_pairs = min(filter(None, [*text_budgets, strategy.batch_size]), default=np.inf)
        if self._layout == "sltunet" and frames and frames < most_pairs:  # The dummy frames count too.
            return replace(strategy, batch_size=frames)
        return strategy

    def _gather(self, batch: BatchPlan) -> Gathered:
        if not isinstance(batch.strategy, Padded) or len(batch.shape) < len(self.size_columns):
            raise ValueError(f"a batch of pairs must be planned with Padded on {', '.join(self.size_columns)}")
        rows = self._rows(batch.indices)
        source, target = (texts.read(batch, column) for column, texts in enumerate(self._texts.values()))
        features: Sequence[Array | None] = [None] * len(rows)
        if self._features and self._layout != "transformers":
            features = self._features.read_planned(batch, rows)
        keys = list(map(self._feature_key, rows.tolist())) if self._layout == "sltunet" else [-1] * len(rows)
        return Gathered(source, target, features, keys)

    def _assemble(self, batch: BatchPlan, samples: Iterable[tuple[Any, ...]]) -> Batch:
        collated: Batch = getattr(self._layouts, self._layout or "default")(batch, Gathered.of(samples))
        return collated


def _without_frames(caps: Any) -> Any:
    """One strategy may serve a store with features and one without."""
    if isinstance(caps, Mapping):
        return {name: cap for name, cap in caps.items() if name != "frames"}
    return caps[:2] if isinstance(caps, tuple) and len(caps) == len(_ALL_COLUMNS) else caps
