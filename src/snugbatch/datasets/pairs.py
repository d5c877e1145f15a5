"""Pairs of texts, with or without frames of features, batched under a budget for each."""

import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, Unpack

import numpy as np
from numpy.typing import DTypeLike

from snugbatch.building.options import BuildOptions, takes_build_options
from snugbatch.core.checks import fraction, one_of
from snugbatch.core.findings import UNKNOWN
from snugbatch.core.problems import Problems, count, encodable, quote
from snugbatch.core.ragged import length_mask
from snugbatch.core.types import Batch, StrPath
from snugbatch.datasets.base import BaseDataset, bookkeeping, kept_keys
from snugbatch.datasets.stored import StoredDataset, rows_as_text
from snugbatch.dialects import sltunet
from snugbatch.fields.array import Array
from snugbatch.fields.base import Field
from snugbatch.fields.readers import Absent, FieldReader
from snugbatch.fields.registry import chosen_fields
from snugbatch.fields.string import Origin
from snugbatch.fields.text import Text
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.manifest import MANIFEST
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.store import Store
from snugbatch.tokenizing.marks import IGNORED

if TYPE_CHECKING:
    from snugbatch.inputs.blocks import Block
    from snugbatch.tokenizing.tokenization import Tokenization
    from snugbatch.tokenizing.vocabulary import Vocabulary

SIDES = ("source", "target")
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
        self._layout = one_of("layout", layout, (None, "sltunet", "transformers"))
        rate = fraction("dropout_rate", dropout_rate)
        drawn = {name: {"dropout": own, "dropout_rate": rate} for name, own in _checked_dropout(dropout).items()}
        super().__init__(path, **fetching)
        self._open_fields({**drawn, "features": {"variants": variants}})
        if layout == "transformers" and "features" in self._fields:
            raise ValueError('layout="transformers" has no place for features; leave it out, or build without them')
        self._sized = tuple(name for name in (*SIDES, "features") if name in self._fields)
        self.size_columns = _ALL_COLUMNS[: len(self._sized)]

    @classmethod
    @takes_build_options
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
        strip_number: bool = False,
        **options: Any,
    ) -> Self:
        """Store parallel text, with or without frames of features, in the folder `out`.

        A side takes its ids from a tokenizer, from a vocabulary, or from subword-nmt codes with a vocabulary. Given
        neither it learns a vocabulary of its whitespace tokens. Another store of pairs, given as either, lends its own.

        Args:
            source: a file or an iterable of texts; or with `target=None`, tables or records that hold both sides.
            target: the same for the targets, line by line.
            features: an HDF5 file, a folder of `.npy` files or a mapping, with `[frames, width]` under each pair's key:
                its index in the "sltunet" dialect, or a field of the table, or else its position from 0.
            dialect: with "sltunet", each source starts with the index of its features, and texts come in pieces.
            source_tokenizer: as for `Tokens.build`, or subword-nmt codes.
            target_tokenizer: the same for the target.
            source_vocab: a list of tokens, or a file with one a line.
            target_vocab: the same for the target.
            keep_vocab_ids: number a vocabulary as it is listed, and not from `<pad>`, `<unk>` and `<eos>`.
            source_prefix: what starts every source, as "translate English to German: " does for T5.
            feature_dtype: "float16", "float32" or "float64"; by default the features' own type.
            fields: a table's source, target and perhaps key, by their names or their numbers from 1.
            header: whether a table's first row names the columns.
            quotes: whether quotes round a table's cell are taken off.
            strip_number: drop a number at the start of either text.
        """
        from snugbatch.dialects.pairs import open_pairs
        from snugbatch.tokenizing.sides import language_of, open_side

        shared, warnings = BuildOptions(**options), Problems()
        kept = chosen_fields("keep", shared.keep, taken=_OWN_KEYS)
        reading = shared.reading(out, media=bool(kept))
        table: dict[str, Any] = {"dialect": dialect, "fields": fields, "header": header, "quotes": quotes}
        inputs, named = open_pairs(source, target, reading, features=features, strip_number=strip_number, **table)
        prefixes = {"source": _checked_prefix(source_prefix, dialect), "target": ""}
        sides = {}
        for name, *given in (("source", source_tokenizer, source_vocab), ("target", target_tokenizer, target_vocab)):
            tokenizer, vocab = (_lent(name, option) or option for option in given)
            side = open_side(name, tokenizer, vocab, warnings, encoding=reading.encoding, keep_ids=bool(keep_vocab_ids))
            if side.prefix and not prefixes[name]:
                fix = "pass it again as source_prefix (--source-prefix), and take it off any sources that have it"
                message = f"the store that lends the ids has the prefix {quote(side.prefix)}; {fix}"
                warnings.error(inputs.files[0].name, None, message)
            sides[name] = replace(side, prefix=prefixes[name], segmented=dialect == "sltunet")
        if (language := language_of(sides["source"])) and language == language_of(sides["target"]):
            fix = "if their languages differ, load the tokenizer with src_lang and tgt_lang"
            warnings.warning(inputs.files[0].name, None, f"both sides are marked {quote(language)}; {fix}")
        own: dict[str, Field] = {name: Text(tokenizer=side) for name, side in sides.items()}
        dtype = _checked_dtype(feature_dtype, features)
        if features is not None:
            own["features"] = Array(dtype=dtype)
        if features is not None or dialect == "sltunet":
            own["feature_key"] = Origin()
        table |= {
            "fields": fields and list(map(str, fields)),
            "features": features is not None,
            "strip_number": bool(strip_number),
        }
        recipe = {"inputs": inputs, "dialect": named, "fields": own, "kept": kept, "options": table}
        return cls._build(out, shared, **recipe, check=_warn_of_few_frames, warnings=dict.fromkeys(warnings))

    @property
    def source_tokenizer(self) -> Any:
        """The source's `Tokenizer`; that of the tokenizers library if it ran the build; or else `None`."""
        return self._fields["source"].encoder.tokenizer

    @property
    def target_tokenizer(self) -> Any:
        return self._fields["target"].encoder.tokenizer

    @property
    def source_vocab(self) -> "Vocabulary | None":
        """The tokens in the order of their ids; `None` where a tokenizer gives the ids."""
        return getattr(self._fields["source"].encoder, "vocabulary", None)

    @property
    def target_vocab(self) -> "Vocabulary | None":
        return getattr(self._fields["target"].encoder, "vocabulary", None)

    @property
    def vocab_sizes(self) -> tuple[int, int]:
        """Of source and target: the highest id plus one."""
        return self._fields["source"].vocab_size, self._fields["target"].vocab_size

    @property
    def pad_ids(self) -> tuple[int, int]:
        return self._fields["source"].pad_id, self._fields["target"].pad_id

    @property
    def eos_ids(self) -> tuple[int | None, int | None]:
        """The id that closes each side's texts; `None` for a tokenizer that has none."""
        source, target = (next(iter(self._fields[name].closing), None) for name in SIDES)
        return source, target

    def decode(self, ids: Any, *, side: Literal["source", "target"] = "target") -> Any:
        """The text of a row of ids, up to its first EOS; for `[B, T]` ids, a list of texts."""
        return rows_as_text(ids, self._fields[one_of("side", side, SIDES)].text_of)

    def summary(self) -> dict[str, Any]:
        own: dict[str, Any] = {
            f"{name}_tokens": int(self._fields[name].stored_sizes.sum(dtype=np.int64)) for name in SIDES
        }
        own["tokens"] = sum(own.values())
        own |= {f"{name}_vocab_size": self._fields[name].vocab_size for name in SIDES}
        own |= {f"{name}_unknown_tokens": self._noted(UNKNOWN, name) for name in SIDES}
        if (features := self._fields.get("features")) is not None:
            frames = features.stored_sizes
            own |= {"with_features": int(np.count_nonzero(frames)), "frames": int(frames.sum(dtype=np.int64))}
            own |= {"feature_width": features.width, "feature_dtype": features.dtype.name}
        return {**super().summary(), **own}

    @cached_property
    def _readers(self) -> dict[str, FieldReader]:
        """Pairs with features and pairs without may be mixed."""
        names = [*SIDES, "features", "feature_key"] if self._layout == "sltunet" else [*SIDES, "features"]
        return {
            name: self._fields[name] if name in self._fields else Absent(name, self._table) for name in names
        } | self._kept

    def _sample(self, index: int) -> dict[str, Any]:
        own = {name: self._fields[name].value(index) for name in self._sized}
        return own | self._feature_key(index) | super()._sample(index)

    def _described(self, index: int) -> dict[str, Any]:
        texts = {name: self._fields[name].stored_text(index) for name in SIDES}
        ids = {f"{name}_ids": self._fields[name].exported(index) for name in SIDES}
        frames = {"frames": int(self._fields["features"].stored_sizes[index])} if "features" in self._fields else {}
        return {**texts, **ids, **self._feature_key(index), **frames}

    def _feature_key(self, index: int) -> dict[str, Any]:
        keys = self._fields.get("feature_key")
        return {} if keys is None else {"feature_key": sltunet.index_of_key(keys.value(index))}

    def _exported(self) -> Iterator[dict[str, Any]]:
        return map(self._described, range(len(self)))

    def _traits(self) -> dict[str, object]:
        return {"layout": self._layout, **super()._traits()}

    def _fit(self, data: BaseDataset, strategy: Strategy) -> Strategy:
        if not strategy.pads:
            raise ValueError(
                f"pairs need Padded(budget) or Padded(batch_size=...) (--budget or --batch-size), not {strategy.name}"
            )
        super()._fit(data, strategy)
        if "features" not in self._fields:
            budget, max_length = map(_without_frames, (strategy.budget, strategy.max_length))
            return replace(strategy, budget=budget, max_length=max_length)
        *text_budgets, frames = strategy.for_columns(_ALL_COLUMNS, SIDES).caps("budget", len(_ALL_COLUMNS))
        most_pairs = min(filter(None, [*text_budgets, strategy.batch_size]), default=np.inf)
        if self._layout == "sltunet" and frames and frames < most_pairs:  # The dummy frames count too.
            return replace(strategy, batch_size=frames)
        return strategy

    def _collate(self, data: BaseDataset, batch: BatchPlan) -> Batch:
        if self._layout == "transformers":
            return _for_transformers(data._padded(batch, SIDES), batch, self._fields["target"].closing)
        plain = data._padded(batch, data._readers) | bookkeeping(batch)
        if (lengths := plain.pop("features_lengths", None)) is None:
            del plain["features"]
        else:
            plain |= {"feature_lengths": lengths, "has_features": lengths > 0}
        return plain if self._layout is None else sltunet.as_batch(plain, batch) | kept_keys(plain, self._kept)


def _warn_of_few_frames(block: "Block", encoded: Mapping[str, Any]) -> None:
    if "sizes" not in encoded.get("features", ()):
        return
    sizes, lengths = encoded["features"]["sizes"], encoded["source"]["tokens"].lengths
    fewest = np.minimum.reduceat(sizes.values, sizes.offsets[:-1])
    for row in np.flatnonzero(block.sound & (fewest > 0) & (lengths > fewest)).tolist():
        key, tokens, frames = encoded["feature_key"]["value"][row], lengths[row], fewest[row]
        fault = (
            f"the source has {count(tokens, 'token')}, but the features {quote(key)} have only {count(frames, 'frame')}"
        )
        block.warn(row, f"{fault}, so CTC cannot align them; check that they belong together")


def _for_transformers(plain: Batch, batch: BatchPlan, closing: tuple[int, ...]) -> Batch:
    """Nothing but what an encoder-decoder model of text takes, so that `model(**batch)` is safe."""
    trained = length_mask(plain["target_lengths"], batch.shape[1]) & ~batch.filler[:, None]
    trained &= ~(
        (batch.lengths < batch.sizes)[:, 1:2] & np.isin(plain["target"], closing)
    )  # Truncation put those there.
    return {
        "input_ids": plain["source"],
        "attention_mask": length_mask(plain["source_lengths"], batch.shape[0]).astype(np.int64),
        "labels": np.where(trained, plain["target"], IGNORED),
    }


def _lent(name: str, given: Any) -> "Tokenization | None":
    """That side of another store of pairs; `None` if `given` is no store."""
    from snugbatch.tokenizing.encoders import PythonEncoder
    from snugbatch.tokenizing.sides import side

    if isinstance(given, StoredDataset):
        store = given._store
    elif isinstance(given, str | os.PathLike) and (Path(given).expanduser() / MANIFEST).is_file():
        store = Store(given)
    else:
        return None
    if store.manifest.kind != Pairs.kind:
        raise ValueError(
            f"{store.path} holds {store.manifest.kind}, not pairs; give its tokenizer itself for the {name}"
        )
    ids = Pairs(store)._fields[name]
    if isinstance(ids.encoder, PythonEncoder):
        raise ValueError(f"{store.path} cannot keep the code of its {name} tokenizer; give that tokenizer again")
    prefix = store.fields[SIDES.index(name)].options["prefix"]
    return replace(side(ids.encoder, ids.info["prefix"], ids.closing, ids.pad_id), prefix=prefix)


def _checked_prefix(prefix: Any, dialect: str) -> str:
    if not isinstance(prefix, str | None):
        raise TypeError(f"source_prefix must be text, such as 'summarize: ', not {quote(prefix)}")
    if prefix and dialect == "sltunet":
        raise ValueError("source_prefix is for the plain dialect: SLTUNET's sources come in pieces, after a tag")
    return encodable(prefix or "", "source_prefix")


def _checked_dtype(dtype: Any, features: object) -> str | None:
    if dtype is None:
        return None
    if features is None:
        raise ValueError("feature_dtype needs features")
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    return one_of("feature_dtype", name, ("float16", "float32", "float64"))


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
