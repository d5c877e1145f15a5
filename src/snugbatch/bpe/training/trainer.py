"""From a corpus to a model. Ids go to special tokens, then bytes, then characters, then merges."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from string import hexdigits
from typing import Any

import numpy as np

from snugbatch.bpe.encoder.encoder import merge_each
from snugbatch.bpe.encoder.tables import tables_of
from snugbatch.bpe.model import AddedToken, Model, eos_among, pad_among
from snugbatch.bpe.names import BYTE_ORDER, byte_name, bytes_named, name_of
from snugbatch.bpe.spans import utf8
from snugbatch.bpe.splitting.patterns import SPLITS
from snugbatch.bpe.training.corpus import Corpus
from snugbatch.bpe.training.counting import Words
from snugbatch.bpe.training.learning import learn
from snugbatch.bpe.training.pairs import index_of
from snugbatch.core import limits
from snugbatch.core.checks import one_of, whole_number
from snugbatch.core.problems import DataError, count, quote, warn

# No real word is this long, and it keeps a corpus of one endless word from making a file too large to load.
_LONGEST_TOKEN = 1 << 16
_BYTES_DECODED_AT_ONCE = 1 << 20
_NO_MERGES = np.empty((0, 3), np.int32)


@dataclass(frozen=True)
class Recipe:
    start: Model  # All that is known before the corpus is read.
    vocab_size: int
    min_frequency: int
    max_token_length: int

    @classmethod
    def checked(
        cls,
        vocab_size: int,
        split: str,
        unit: Any,
        special: Iterable[str],
        base: Model | None,
        min_frequency: int,
        max_token_length: int | None,
    ) -> "Recipe":
        one_of("split", split, SPLITS)
        one_of("unit", unit, ("char", "byte"))
        if base is None:
            start = Model(pattern=SPLITS[split], unit=unit, tokens=[], alphabet={}, merges=_NO_MERGES)
        else:
            start = _opened(base, split, unit)
        recipe = cls(
            _with_bytes(_with_special(start, special)),
            whole_number("vocab_size", vocab_size, maximum=limits.MAX_VOCAB_SIZE),
            whole_number("min_frequency", min_frequency, maximum=1 << 60),
            whole_number("max_token_length", _LONGEST_TOKEN if max_token_length is None else max_token_length),
        )
        if recipe.vocab_size < len(recipe.start.tokens):
            what = "256 bytes" if base is None else f"base's {len(base.tokens):,} ids"
            raise ValueError(
                f"vocab_size is {vocab_size}, but the alphabet, with the {what} and the special tokens, takes at least"
                f" {len(recipe.start.tokens):,} ids; raise vocab_size, which counts all ids"
            )
        return recipe


def train(corpus: Corpus, recipe: Recipe, engine: str, jobs: int | None) -> Model:
    words = corpus.count_words(recipe.start.pattern, engine, jobs)
    if not len(words.counts):
        raise DataError("there is no text to train on: the input is empty or blank")
    model = _with_characters(recipe.start, words) if recipe.start.unit == "char" else recipe.start
    if recipe.vocab_size < len(model.tokens):
        raise ValueError(
            f"vocab_size is {recipe.vocab_size}, but the alphabet takes {len(model.tokens):,} ids,"
            f" {len(model.tokens) - len(recipe.start.tokens):,} of them for the characters of this text;"
            ' raise vocab_size, or use unit="byte"'
        )
    texts = model.symbols
    merges = learn(
        index_of(merge_each(tables_of(model), *words.spans), words.counts),
        texts,
        np.array([len(text.decode(errors="replace") if model.unit == "char" else text) for text in texts]),
        _taken_texts(model),
        vocab_size=recipe.vocab_size,
        min_frequency=recipe.min_frequency,
        max_length=min(recipe.max_token_length, 1 << 60),
    )
    for left, right, _ in merges.tolist():
        texts.append(texts[left] + texts[right])
    if len(texts) < recipe.vocab_size:
        often = f" that occurs {recipe.min_frequency:,} times" if recipe.min_frequency > 1 else ""
        warn(
            f"no pair{often} is left after {count(len(merges), 'merge')}, so training stopped at {len(texts):,} ids,"
            f" not {recipe.vocab_size:,}"
        )
    tokens = [*model.tokens, *texts[len(model.tokens) :]]
    return replace(model, tokens=tokens, merges=np.concatenate([model.merges, merges]))


def _opened(base: Model, split: str, unit: str) -> Model:
    """The base, made ready for more ids."""
    if base.word_end:
        raise ValueError("subword-nmt codes cannot be a base: they have no ids to keep; train a new tokenizer")
    if base.rewriting:
        raise ValueError(
            "a tokenizer with a normalizer, replaced spaces or a prefix space cannot be a base; train a new one"
        )
    if unit == "byte" and base.unit == "char":
        raise ValueError('the base merges characters, so unit="byte" does not fit it; leave unit out')
    return replace(
        base,
        pattern=base.pattern if split == "words" and base.pattern != SPLITS["gpt2"] else SPLITS[split],
        tokens=[*base.tokens, *base.hidden],
        hidden=(),
        # In tokenizer.json, only the last ids may be missing from the vocabulary.
        odd_names={**base.odd_names, **{token.id: token.text for token in base.added}},
    )


def _with_special(model: Model, special: Iterable[str]) -> Model:
    if isinstance(special, str):
        raise TypeError(f"special must be a list of tokens, such as [{quote(special)}], not one string")
    tokens, added = list(model.tokens), {token.text: token for token in model.added}
    ordinary = set(tokens)
    for text in special:
        encoded = utf8(text, "a special token")
        if text in added:
            continue
        as_ordinary = encoded if model.unit == "char" else bytes_named(text)
        is_one_unit = len(text) == 1 and as_ordinary is not None
        if not text or is_one_unit or text in map(byte_name, range(256)) or (as_ordinary and as_ordinary in ordinary):
            raise ValueError(f"the special token {quote(text)} could not be told from an ordinary one; rename it")
        added[text] = AddedToken(text, len(tokens))
        tokens.append(encoded)
    listed = list(added.values())
    return replace(
        model,
        tokens=tokens,
        added=listed,
        eos_id=eos_among(listed) if model.eos_id is None else model.eos_id,
        pad_id=pad_among(listed) if model.pad_id is None else model.pad_id,
    )


def _with_bytes(model: Model) -> Model:
    if model.unit == "byte":
        return _with_units(model, {byte: bytes([byte]) for byte in BYTE_ORDER})
    if model.byte_ids:
        return model
    tokens = [*model.tokens, *(bytes([byte]) for byte in range(256))]
    return replace(model, tokens=tokens, byte_ids=range(len(model.tokens), len(tokens)), unknown_id=None)


def _with_characters(model: Model, words: Words) -> Model:
    text = words.texts.values.data
    seen = np.zeros(0x110000, np.bool_)
    pieces = (text[start : start + _BYTES_DECODED_AT_ONCE] for start in range(0, len(text), _BYTES_DECODED_AT_ONCE))
    for piece in codecs.iterdecode(map(bytes, pieces), "utf-8"):
        seen[np.frombuffer(piece.encode("utf-32-le"), "<u4")] = True
    return _with_units(model, {code: chr(code).encode() for code in np.flatnonzero(seen).tolist()})


def _with_units(model: Model, units: dict[int, bytes]) -> Model:
    tokens, alphabet = list(model.tokens), dict(model.alphabet)
    added = {token.text: token.id for token in model.added}
    for code, text in units.items():
        if code not in alphabet:
            alphabet[code] = added.get(name_of(text, model.unit), len(tokens))
            tokens += [text] * (alphabet[code] == len(tokens))
    return replace(model, tokens=tokens, alphabet=alphabet)


def _taken_texts(model: Model) -> list[bytes]:
    """What a new token must not spell, since tokenizer.json would take it for another."""
    if model.unit == "byte":
        return [*model.symbols, *(bytes_named(token.text) or b"" for token in model.added)]
    return [*model.symbols, *(f"<0x{high}{low}>".encode() for high, low in product(hexdigits + "+", hexdigits))]
