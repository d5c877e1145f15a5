"""Pairs of texts, with or without frames of features, batched under a budget for each."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, Unpack

import numpy as np
from numpy.typing import DTypeLike

from snugbatch.core.checks import fraction, one_of, whole_number
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import quote
from snugbatch.core.ragged import length_mask
from snugbatch.core.types import Batch, StrPath
from snugbatch.datasets.base import BaseDataset, kept_keys
from snugbatch.datasets.stored import StoredDataset
from snugbatch.dialects import sltunet
from snugbatch.dialects.parallel.parts import SIDES, Dialect, index_of_key
from snugbatch.fields.base import Field
from snugbatch.fields.chosen import named_fields
from snugbatch.fields.frames import FramesReader
from snugbatch.fields.marks import IGNORED
from snugbatch.fields.pair_text import PairText, PairTextReader
from snugbatch.fields.readers import FieldReader
from snugbatch.fields.sides import Side, differ, doubts, open_side
from snugbatch.fields.vocabulary import Vocabulary
from snugbatch.inputs.decoding import checked_encoding
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.store import Store

if TYPE_CHECKING:
    from snugbatch.building.build import Build
    from snugbatch.dialects.parallel.opening import Corpus

VocabOption: TypeAlias = "Sequence[str] | Mapping[str, int] | StrPath | Pairs | None"

_ALL_COLUMNS = (*SIDES, "frames")
_OWN_KEYS = (
    *_ALL_COLUMNS,
    "features",
    "feature_key",
    "has_features",
    "source_lengths",
    "target_lengths",
    "feature_lengths",
)


class Pairs(StoredDataset):
    """A store of parallel text. Its sizes are source, target and, with features, frames; plan it with `Padded`.

    In each epoch a share `dropout_rate` of the pairs is segmented anew, with the BPE `dropout` of each side.
    `variants=True` draws one of a key's variants (`7_0`, `7_1`, ...) for each pair and epoch; `variants=11` draws a
    number below 11, and takes the plain key if that variant is missing. Leave all three alone for evaluation.

    A batch has int64 `source`, `target`, `source_lengths`, `target_lengths` and `indices`, and `loss_weights`. With
    features it also has `features` (`[B, F, D]`, padded with 0), `feature_lengths` and `has_features`. The kept
    fields come too. `layout="sltunet"` or `"transformers"` gives that tool's keys instead.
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
        **fetching: Unpack[RemoteOptions],
    ) -> None:
        self._dropout, self._dropout_rate = _checked_dropout(dropout), fraction("dropout_rate", dropout_rate)
        is_flag = variants is None or isinstance(variants, bool | np.bool_)
        self._variants = bool(variants) if is_flag else whole_number("variants", variants, minimum=0, maximum=10**9)
        self._layout = one_of("layout", layout, (None, "sltunet", "transformers"))
        super().__init__(path, **fetching)
        self._is_sltunet = self._options["dialect"] == "sltunet"
        self.size_columns = _ALL_COLUMNS if self._info["features"] else SIDES
        self._sized = (*SIDES, "features") if self._info["features"] else SIDES
        for name, rate in self._dropout.items():
            if rate and not self._info[name]["has_merges"]:
                raise ValueError(
                    f"dropout on the {name} needs merges, and {self.path} has none; build it with a BPE tokenizer or"
                    f" codes as {name}_tokenizer, or set that side of dropout=(source, target) to 0"
                )

    @classmethod
    def build(
        cls,
        source: Any,
        target: Any,
        out: StrPath,
        *,
        features: StrPath | Mapping[Any, Any] | None = None,
        dialect: Literal["plain", "sltunet"] = "plain",
        source_tokenizer: Any = None,
        target_tokenizer: Any = None,
        source_vocab: VocabOption = None,
        target_vocab: VocabOption = None,
        keep_vocab_ids: bool = False,
        source_prefix: str = "",
        feature_dtype: DTypeLike | None = None,
        fields: Sequence[str | int] | None = None,
        header: bool | None = None,
        quotes: bool | None = None,
        keep: Mapping[str, Field] | Iterable[str] | None = None,
        strip_number: bool = False,
        encoding: str | None = None,
        skip_bad: bool = False,
        overwrite: bool = False,
        jobs: int | None = None,
        engine: str = "local",
    ) -> Self:
        """Write a store from two line-parallel files, or with `target=None` from one table, and open it.

        A side takes its ids from a tokenizer, from a vocabulary, or from subword-nmt codes with a vocabulary. Given
        neither it learns a vocabulary of its whitespace tokens. `source_vocab=train` takes another store's. A
        vocabulary is numbered from `<pad>`, `<unk>` and `<eos>`, unless `keep_vocab_ids`. `source_prefix` starts every
        source, as "translate English to German: " does for T5.

        `features` is an HDF5 file, a folder of `.npy` files or a mapping, with `[frames, width]` under each key. A
        pair's key is its index in the `"sltunet"` dialect, or a field of the table, or else its position from 0.

        `fields` names a table's source, target and key. `header` says whether its first row names the columns, and
        `quotes=False` that its quotes are plain text. `strip_number` drops a number at the start of either text. `keep`
        stores other columns, as for `Tokens.build`. Two iterables of texts work like two files, and an iterable of
        records or a Hugging Face dataset like a table.
        """
        from snugbatch.building.build import Build
        from snugbatch.building.released import keeps_released_store
        from snugbatch.dialects.parallel.columns import Layout
        from snugbatch.dialects.parallel.opening import checked_fields, open_pairs

        encoding, kept = checked_encoding(encoding), named_fields("keep", keep, taken=_OWN_KEYS)
        is_current = not keeps_released_store(out, overwrite)
        side = partial(open_side, encoding=encoding, keep_ids=bool(keep_vocab_ids))
        target_side = partial(side, "target", _unwrapped(target_tokenizer), _unwrapped(target_vocab))
        sides = {
            "source": side("source", _unwrapped(source_tokenizer), _unwrapped(source_vocab)),
            "target": target_side(as_target=is_current),
        }
        parsing = Dialect.checked(dialect, strip_number=strip_number, source_prefix=source_prefix)
        header, quotes = one_of("header", header, (None, True, False)), one_of("quotes", quotes, (None, True, False))
        layout = Layout(checked_fields(fields), header, quotes, features is not None, is_current)
        corpus = open_pairs(source, target, parsing, sides, features, feature_dtype, layout, encoding, media=bool(kept))

        def may_change(_: Store) -> bool:
            return corpus.text.has_instructions() or differ(sides["target"], target_side(as_target=True))

        common: dict[str, Any] = {"skip_bad": skip_bad, "overwrite": overwrite, "jobs": jobs, "engine": engine}
        with Build(out, cls.kind, corpus.options, corpus.files, keep=kept, may_change=may_change, **common) as build:
            if not build.up_to_date:
                _fill(build, corpus, engine=engine, jobs=jobs)
        return cls._from_build(build)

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

    def summary(self) -> dict[str, Any]:
        own = {
            f"{name}_{figure}": self._info[name][key]
            for figure, key in (("tokens", "tokens"), ("vocab_size", "vocab_size"), ("unknown_tokens", "unknown"))
            for name in SIDES
        }
        own["tokens"] = own["source_tokens"] + own["target_tokens"]
        if self._info["features"]:
            frames = self._frames.stored_sizes
            own |= {"with_features": int(np.count_nonzero(frames)), "frames": int(frames.sum(dtype=np.int64))}
            own |= {"feature_width": self._frames.width, "feature_dtype": self._frames.dtype.name}
        return {**super().summary(), **own}

    @cached_property
    def _texts(self) -> dict[str, PairTextReader]:
        return {
            name: PairTextReader(name, self._store, self._table, self._dropout[name], self._dropout_rate)
            for name in SIDES
        }

    @cached_property
    def _frames(self) -> FramesReader:
        return FramesReader(self._store, self._table, self._variants)

    @cached_property
    def _readers(self) -> dict[str, FieldReader]:
        return {**self._texts, "features": self._frames, **self._kept}

    def _sample(self, index: int) -> dict[str, Any]:
        own = {name: reader.value(index) for name, reader in self._texts.items()} | self._feature_key(index)
        return (
            own | ({"features": self._frames.value(index)} if self._info["features"] else {}) | super()._sample(index)
        )

    def _described(self, index: int) -> dict[str, Any]:
        texts = {name: self._table.text(f"{name}_text", index) for name in SIDES}
        ids = {f"{name}_ids": reader.exported(index) for name, reader in self._texts.items()}
        frames = {"frames": len(self._frames.value(index))} if self._info["features"] else {}
        return {**texts, **ids, **self._feature_key(index), **frames}

    def _feature_key(self, index: int) -> dict[str, Any]:
        return (
            {"feature_key": index_of_key(self._frames.key(index))} if self._is_sltunet or self._info["features"] else {}
        )

    def _only_input(self) -> str:
        return str(self._info["source"]["file"])

    def _exported(self) -> Iterator[dict[str, Any]]:
        return map(self._described, range(len(self)))

    def _traits(self) -> dict[str, object]:
        return {**super()._traits(), "layout": self._layout}

    def _fit(self, data: BaseDataset, strategy: Strategy) -> Strategy:
        if not strategy.pads:
            raise ValueError(
                f"pairs need Padded(budget) or Padded(batch_size=...) (--budget or --batch-size), not {strategy.name}"
            )
        if not self._info["features"]:
            return replace(
                strategy, budget=_without_frames(strategy.budget), max_length=_without_frames(strategy.max_length)
            )
        *text_budgets, frames = strategy.for_columns(_ALL_COLUMNS, SIDES).caps("budget", len(_ALL_COLUMNS))
        most_pairs = min(filter(None, [*text_budgets, strategy.batch_size]), default=np.inf)
        if self._layout == "sltunet" and frames and frames < most_pairs:  # The dummy frames count too.
            return replace(strategy, batch_size=frames)
        return strategy

    def _collate(self, data: BaseDataset, batch: BatchPlan) -> Batch:
        if self._layout == "transformers":
            return _for_transformers(data._padded(batch, SIDES), batch)
        plain = super()._collate(data, batch)
        if self._layout is None:
            return plain
        keys = data._readers["features"].per_entry(
            lambda own, entries: list(map(own.key, entries.indices.tolist())), batch
        )
        return sltunet.as_batch(plain, keys) | kept_keys(plain, self._kept)


def _fill(build: "Build", corpus: "Corpus", *, engine: str, jobs: int | None) -> None:
    """Survey the text for its tokens and its feature keys, copy the features in use, and make the pairs' shards."""
    from snugbatch.dialects.parallel.feature_copying import FeatureCopy
    from snugbatch.dialects.parallel.jobs import survey

    found, text, catalog = survey(corpus, engine=engine, jobs=jobs), corpus.text, None
    if corpus.features is not None:
        copy = FeatureCopy(corpus.features, found.all_keys, corpus.options["feature_dtype"])
        copied = build.run(copy.jobs(), None, depends_on=copy.catalog.dtype, total_bytes=copy.size)
        catalog = copy.completed(receipt.info for receipt in copied)
    build.found.info["features"] = catalog and {"width": catalog.width, "dtype": catalog.dtype}

    learnt = {name: Side(None, Vocabulary.from_counts(counts)) for name, counts in found.token_counts.items()}
    sides = {name: side or learnt[name] for name, side in corpus.sides.items()}
    files, segmented = dict(zip(SIDES, text.files, strict=True)), corpus.dialect.is_sltunet
    fields = [PairText(name, sides[name], files[name].name, segmented=segmented) for name in SIDES]
    digests = {name: digest_json(side.digests) for name, side in sides.items()}
    build.run(
        found.jobs(corpus, catalog), fields, counts_unread=text.has_fields, depends_on=digests, total_bytes=text.size
    )
    build.found.absorb(text.found)
    build.found.problems.extend(
        doubts(sides["source"], sides["target"], text.files[0].name, corpus.dialect.source_prefix)
    )
    if text.fatal:
        build.refuse(text.fatal, "any pair may be mismatched, so skipping bad ones would not help")
    build.publish()


def _for_transformers(plain: Batch, batch: BatchPlan) -> Batch:
    """Nothing but what an encoder-decoder model of text takes, so that `model(**batch)` is safe."""
    trained = length_mask(plain["target_lengths"], batch.shape[1]) & ~batch.filler[:, None]
    return {
        "input_ids": plain["source"],
        "attention_mask": length_mask(plain["source_lengths"], batch.shape[0]).astype(np.int64),
        "labels": np.where(trained, plain["target"], IGNORED),
    }


def _unwrapped(option: Any) -> Any:
    """A dataset that lends its tokenizer or vocabulary, as its store."""
    return option._store if isinstance(option, StoredDataset) else option


def _checked_dropout(dropout: Any) -> dict[str, float]:
    rates = (dropout or 0.0,) * 2 if dropout is None or isinstance(dropout, numbers.Number) else dropout
    if not isinstance(rates, tuple | list) or len(rates) != len(SIDES):
        raise TypeError(f"dropout must be a number, or one for each side as in (0.1, 0.0), not {quote(dropout)}")
    return {name: fraction(f"dropout on the {name}", rate) for name, rate in zip(SIDES, rates, strict=True)}


def _without_frames(caps: Any) -> Any:
    """One strategy may serve a store with features and one without."""
    if isinstance(caps, Mapping):
        return {name: cap for name, cap in caps.items() if name != "frames"}
    return caps[:2] if isinstance(caps, tuple) and len(caps) == len(_ALL_COLUMNS) else caps
