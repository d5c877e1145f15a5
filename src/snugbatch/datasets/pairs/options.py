"""From the options of `Pairs` and of its build, as users give them, to checked values."""

import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.core.checks import fraction, one_of, whole_number
from snugbatch.core.problems import quote
from snugbatch.datasets.pairs.records import SIDES
from snugbatch.datasets.pairs.sides import Side
from snugbatch.datasets.pairs.vocabulary import Vocabulary
from snugbatch.datasets.stored import StoredDataset
from snugbatch.fields.tokenizing.encoders import PythonEncoder
from snugbatch.fields.tokenizing.opening import open_tokenizer
from snugbatch.storage.manifest import MANIFEST
from snugbatch.storage.store import Store


def open_side(name: str, tokenizer: Any, vocab: Any, *, encoding: str | None) -> Side | None:
    """None if neither is given, so that the vocabulary is to be learnt. A store that is given alone lends both."""
    with_tokenizer = None if tokenizer is None else _lent_side(tokenizer, name) or _tokenizer_side(tokenizer)
    with_vocab = None if vocab is None else _lent_side(vocab, name) or Side(None, _vocabulary(name, vocab, encoding))
    if with_tokenizer is None or with_vocab is None or with_vocab.vocabulary is None:
        return with_tokenizer or with_vocab
    if with_tokenizer.encoder and not with_tokenizer.has_codes:
        raise ValueError(
            f"{name}_tokenizer has ids of its own, so leave out {name}_vocab; only subword-nmt codes take a vocabulary"
        )
    return Side(with_tokenizer.encoder, with_vocab.vocabulary)


def checked_dropout(dropout: Any) -> dict[str, float]:
    rates = (dropout or 0.0,) * 2 if dropout is None or isinstance(dropout, numbers.Number) else dropout
    if not isinstance(rates, tuple | list) or len(rates) != len(SIDES):
        raise TypeError(f"dropout must be a number, or one for each side as in (0.1, 0.0), not {quote(dropout)}")
    return {name: fraction(f"dropout on the {name}", rate) for name, rate in zip(SIDES, rates, strict=True)}


def checked_variants(variants: Any) -> int:
    if variants is None or isinstance(variants, bool | np.bool_):
        return bool(variants)
    return whole_number("variants", variants, minimum=0, maximum=10**9)


def checked_feature_dtype(dtype: Any, features: object) -> str | None:
    if dtype is None:
        return None
    if features is None:
        raise ValueError("feature_dtype needs features")
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    return one_of("feature_dtype", name, ("float16", "float32", "float64"))


def checked_fields(fields: Sequence[str | int] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    if isinstance(fields, str) or not isinstance(fields, Sequence) or len(fields) not in (2, 3):
        raise ValueError(
            f"fields must name source, target and perhaps the key, as in ('en', 'de'), not {quote(fields)}"
        )
    return tuple(map(str, fields))


def _lent_side(given: object, name: str) -> Side | None:
    """That side of another store of pairs; None if `given` is no store."""
    if isinstance(given, StoredDataset):
        store = given._store
    elif isinstance(given, str | os.PathLike) and (Path(given).expanduser() / MANIFEST).is_file():
        store = Store(Path(given).expanduser())
    else:
        return None
    if store.manifest.kind != "pairs":
        raise ValueError(
            f"{store.path} holds {store.manifest.kind}, not pairs; give its tokenizer itself for the {name}"
        )
    side = Side.from_store(store, name)
    if isinstance(side.encoder, PythonEncoder):
        raise ValueError(f"{store.path} cannot keep the code of its {name} tokenizer; give that tokenizer again")
    return side


def _tokenizer_side(given: object) -> Side:
    encoder, conventions = open_tokenizer(given)
    eos = () if conventions.eos_id is None else (conventions.eos_id,)
    pad_id = (conventions.eos_id or 0) if conventions.pad_id is None else conventions.pad_id
    return Side(encoder, None, conventions.prefix, conventions.suffix or eos, pad_id)


def _vocabulary(name: str, given: object, encoding: str | None) -> Vocabulary:
    if isinstance(given, str | os.PathLike):
        return Vocabulary.load(Path(given).expanduser(), encoding=encoding)
    if isinstance(given, Mapping):
        vocabulary = Vocabulary(sorted(given, key=given.__getitem__))
        if all(given.get(token, number) == number for number, token in enumerate(vocabulary)):
            return vocabulary
        raise ValueError(f"the ids in {name}_vocab must run on without a gap from <pad> 0, <unk> 1 and <eos> 2")
    if isinstance(given, Sequence):
        return Vocabulary(given)
    raise TypeError(f"{name}_vocab must be a file of tokens, a list of them, or a store of pairs, not {quote(given)}")
