"""The tokenizer as users see it."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.bpe.encoder.encoder import Encoder
from snugbatch.bpe.encoder.words import NO_KEYS
from snugbatch.bpe.formats import files as formats
from snugbatch.bpe.model import SPACE_MARK, Model
from snugbatch.bpe.spans import span_of, spans_with_gaps, utf8
from snugbatch.bpe.splitting.patterns import PUBLISHED_SPLITS, SPLITS
from snugbatch.core import limits
from snugbatch.core.arrays import frozen
from snugbatch.core.checks import fraction, one_of, whole_number
from snugbatch.core.problems import DataError, quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.randomness import draws, stream_key
from snugbatch.core.types import Array, StrPath
from snugbatch.engines.tasks import worker_count

# Less text than this is encoded before another thread has filled a cache of its own.
_BYTES_A_THREAD = 1 << 20


class Tokenizer:
    """A byte-pair encoding, made by `train` or `load`. It never changes, so threads may share it, and it pickles."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise TypeError("a Tokenizer is made by Tokenizer.train(...) or Tokenizer.load(path)")
        self._model = model

    @classmethod
    def train(
        cls,
        files: StrPath | Iterable[StrPath] | None = None,
        *,
        texts: Iterable[Any] | None = None,
        vocab_size: int,
        split: str = "words",
        unit: str = "char",
        special: Sequence[str] = (),
        base: "Tokenizer | StrPath | None" = None,
        min_frequency: int = 1,
        max_token_length: int | None = None,
        field: str | None = None,
        document: str = "line",
        encoding: str | None = None,
        skip_bad: bool = False,
        jobs: int | None = None,
        engine: str = "local",
    ) -> "Tokenizer":
        """Learn merges from files and folders, or from `texts`, until there are `vocab_size` ids in all.

        `split` says where no merge may cross: "words", "spaces", "gpt2", or "none" for line ends only. `unit` is
        "char", with bytes for unseen characters, or "byte". A pair must occur `min_frequency` times, and a token has
        at most `max_token_length` units.

        `base` is a tokenizer to extend. It keeps its ids, its unit and, unless `split` is other than "words", its
        split; only GPT-2's split becomes "words", which differs from it just in keeping marks with their letters.
        """
        from snugbatch.bpe.training.corpus import Corpus  # Reading needs Arrow, and encoding does not.
        from snugbatch.bpe.training.trainer import Recipe, train

        if base is not None and not isinstance(base, Tokenizer):
            base = cls.load(base)
        model = None if base is None else base._model
        recipe = Recipe.checked(vocab_size, split, unit, special, model, min_frequency, max_token_length)
        return cls(train(Corpus.open(files, texts, field, document, encoding, skip_bad), recipe, engine, jobs))

    @classmethod
    def load(
        cls, path: StrPath, *, split: str | None = None, special: Mapping[str, int] | None = None, bare: bool = False
    ) -> "Tokenizer":
        """Read a tokenizer.json (or its folder), merges_vocab.json, subword-nmt codes or a .tiktoken file.

        `split` and `special` give what a .tiktoken file does not hold. A tokenizer.json that truncates, pads or puts
        ids around each text is refused, unless `bare` asks for the ids of the text alone.
        """
        splits = SPLITS | PUBLISHED_SPLITS
        pattern = None if split is None else splits[one_of("split", split, splits)]
        if special is not None:
            if not isinstance(special, Mapping) or not all(utf8(name, "a special token") for name in special):
                raise TypeError(f"special must map each special token to its id, not be {quote(special)}")
            highest = limits.MAX_VOCAB_SIZE - 1
            special = {name: whole_number(name, id_, minimum=0, maximum=highest) for name, id_ in special.items()}
        tokenizer = cls(formats.load(Path(path), pattern=pattern, special=special, bare=bare))
        with formats.faults_of(Path(path)):
            tokenizer._encoder = Encoder(tokenizer._model)
        return tokenizer

    def save(self, path: StrPath, format: str = "huggingface", *, renumber: bool = False) -> None:
        """Write as "huggingface", "merges_vocab", "subword-nmt" or "tiktoken", if that format gives the same ids.

        merges_vocab.json has a numbering of its own, which `renumber` accepts.
        """
        formats.save(self._model, Path(path), one_of("format", format, formats.FORMATS), renumber=renumber)

    @classmethod
    def from_json(cls, text: str) -> "Tokenizer":
        """The tokenizer of `to_json`, or of the text of a tokenizer.json, bare."""
        return cls(formats.from_json(text))

    def to_json(self) -> str:
        """The same string for the same tokenizer, whatever format it came from."""
        return formats.to_json(self._model)

    @property
    def vocab_size(self) -> int:
        """The highest id plus one."""
        return len(self._model.tokens)

    @property
    def eos_id(self) -> int | None:
        return self._model.eos_id

    @property
    def pad_id(self) -> int | None:
        return self._model.pad_id

    @property
    def unk_id(self) -> int | None:
        """None unless a loaded format gives unknown text an id. A trained tokenizer knows all text."""
        return self._model.unknown_id

    def token_id(self, text: str) -> int | None:
        """The id of the one token, special or not, that spells `text`; None if there is none."""
        name = utf8(text, "text")
        return self._ids.get(
            name, self._ids.get(name.replace(SPACE_MARK.encode(), b" ")) if self._model.marks_spaces else None
        )

    def encode(self, text: str, *, dropout: float = 0.0, seed: int = 0, allow_special: bool = False) -> Array:
        """int32 ids. A special token's text is ordinary text unless `allow_special`."""
        dropout, keys = _dropout(dropout, seed, 1)
        return self._encoder.encode(*span_of(text), bool(allow_special), dropout, keys).values

    def encode_batch(
        self,
        texts: Iterable[str],
        *,
        dropout: float = 0.0,
        seed: int = 0,
        allow_special: bool = False,
        jobs: int | None = None,
    ) -> Ragged:
        """A row of ids for each text, made on up to `jobs` threads. Each row has dropout draws of its own."""
        if isinstance(texts, str | bytes):
            raise TypeError(f"texts must be several strings, not the one {quote(texts)}; use encode for that")
        data, starts, ends = spans_with_gaps(list(texts))
        dropout, keys = _dropout(dropout, seed, len(starts))
        threads = min(worker_count("local", jobs), len(data) // _BYTES_A_THREAD)
        encoder = self._encoder

        def encode(rows: slice) -> Ragged:
            return encoder.encode(data, starts[rows], ends[rows], bool(allow_special), dropout, keys[rows])

        if threads <= 1:
            return encode(slice(None))
        cuts = [0, *np.searchsorted(starts, np.arange(1, threads) * len(data) // threads), len(starts)]
        with ThreadPoolExecutor(threads) as pool:
            parts = list(pool.map(encode, (slice(*bounds) for bounds in pairwise(cuts))))
        values, lengths = zip(*((part.values, part.lengths) for part in parts), strict=True)
        return Ragged.from_lengths(np.concatenate(values), np.concatenate(lengths))

    def decode(self, ids: ArrayLike | Iterable[int]) -> str:
        """The text of a sequence of ids. Where they stop in the middle of a character, it has U+FFFD."""
        numbers = _whole_numbers(ids)
        try:
            text = b"".join(map(self._texts.__getitem__, numbers)).decode(errors="replace")
        except KeyError as error:
            [id_] = error.args
            reason = "no token has it" if 0 <= id_ < self.vocab_size else f"ids run from 0 to {self.vocab_size - 1}"
            fix = "check that the ids come from this tokenizer"
            raise DataError(f"the id {id_} at position {numbers.index(id_)} is unknown: {reason}; {fix}") from None
        if self._model.rewriting and self._model.rewriting.strips_prefix:
            return text.removeprefix(" ")
        return text.removesuffix(" ") if self._model.word_end else text

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model,)

    def __repr__(self) -> str:
        return f"<Tokenizer of {self.vocab_size:,} ids, {len(self._model.merges):,} merges>"

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._model)

    @cached_property
    def _texts(self) -> dict[int, bytes]:
        return {id_: text for id_, text in enumerate(self._model.tokens) if text is not None}

    @cached_property
    def _lengths(self) -> Array:
        return np.array([len(text or b"") for text in self._model.tokens], np.int64)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        model = self._model
        ids = {bytes([byte]): id_ for byte, id_ in enumerate(model.byte_ids)}
        fallback = set(model.byte_ids)
        ids |= {text: id_ for id_, text in enumerate(model.tokens) if text and id_ not in fallback}
        return ids | {token.text.encode(): token.id for token in model.added}


def _whole_numbers(ids: Any) -> list[int]:
    if type(ids) is list and set(map(type, ids)) == {int}:  # For a few ids, NumPy would take most of the time.
        return ids
    array = np.asarray(list(ids) if not hasattr(ids, "__array__") and isinstance(ids, Iterable) else ids)
    is_whole = array.dtype.kind in "iu" or all(type(id_) is int for id_ in array.flat)
    if array.ndim != 1 or not is_whole or isinstance(ids, bytes):
        raise TypeError(f"ids must be one sequence of whole numbers, not {quote(ids)}")
    numbers: list[int] = array.tolist()
    return numbers


def _dropout(dropout: float, seed: int, rows: int) -> tuple[float, Array]:
    if type(dropout) is float and not dropout:
        return 0.0, NO_KEYS
    key = stream_key(whole_number("seed", seed, minimum=None), 0, "bpe dropout")
    return fraction("dropout", dropout), frozen(draws(key, np.arange(rows)), np.uint64)
