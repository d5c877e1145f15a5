"""Text, or its token ids."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from snugbatch.core import utf8
from snugbatch.core.arrays import narrowest
from snugbatch.core.columns import as_strings, signed_rows, spread, to_ragged
from snugbatch.core.findings import DOUBTED, UNKNOWN, Findings
from snugbatch.core.hashing import hash_columns, hash_ids
from snugbatch.core.problems import encodable, quote
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array
from snugbatch.fields import whisper
from snugbatch.fields.base import ROWS, Columns, Field, Learnt
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.readers import FieldReader
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table
from snugbatch.tokenizing.marks import IGNORED, MarkedIds, count_targets, unmarked, whole_numbers

if TYPE_CHECKING:
    from snugbatch.inputs.blocks import Block, Values

#: Some samples' rows in a block, and their columns: marked "tokens", a "subject", and perhaps more.
Run = tuple[Array, dict[str, Any]]

#: A tokenizer that lacks a greater share of the tokens is not meant for the text.
_MOST_UNKNOWN = 0.2


class Text(Field):
    """Text for `tokenizer` to encode, or ids. Its size is its number of ids, and a batch has int64 `[B, T]`.

    `tokenizer` and `eos` are as for `Tokens.build`. `pad` is a token's id or text, by default the tokenizer's pad id,
    else its EOS, else 0. A field named `labels` is padded with -100, has that on fillers too, and may hold it. It
    lacks Whisper's start token, which the model adds, and has the record's `language`.
    """

    opening_options = ("pad_id", "dropout", "dropout_rate", "mask_prob")
    #: How ids are stored, if not in the narrowest type.
    _dtype: str | None = None

    def __init__(
        self,
        key: str | None = None,
        *,
        tokenizer: Any = None,
        eos: int | str | bool | None = None,
        pad: int | str | None = None,
    ) -> None:
        from snugbatch.tokenizing.tokenization import Tokenization  # Opening a store does without it.

        super().__init__(key)
        self._tokenization = tokenizer if isinstance(tokenizer, Tokenization) else Tokenization.resolve(tokenizer, eos)
        self._pad_id = self._tokenization.pad_id if pad is None else self._tokenization.id_of("pad", pad)
        self._has_languages = whisper.is_multilingual(self._tokenization)

    def encode(self, value: Any) -> Any:
        if isinstance(value, str):
            if self._tokenization.encoder is None and not self.needs_learning:
                raise ValueError("this is text, which needs a tokenizer; give one, as in Text(tokenizer='bytes')")
            return encodable(value, "it")
        is_empty = isinstance(value, list | np.ndarray) and not len(value)
        ids = np.empty(0, np.int64) if is_empty else whole_numbers(value, "it", "text or ids")
        if len(negative := ids[(ids < 0) & ((ids != IGNORED) | (self._name != "labels"))]):
            raise ValueError(f"the id {negative[0]} is negative; only a field named 'labels' may hold {IGNORED}")
        return MarkedIds(np.where(ids < 0, ~0, ids))

    def bound_to(self, name: str) -> Self:
        bound = super().bound_to(name)
        if name == "labels":
            bound._tokenization = whisper.without_start(self._tokenization)
        return bound

    def stored_options(self) -> dict[str, Any]:
        return {**self._tokenization.options(), "pad": self._pad_id}

    def learn(self, values: "Values", block: "Block") -> Counter[str]:
        counts: Counter[str] = Counter()
        for sort, _, texts in self._sorted(values, block):
            counts.update(self._tokenization.count(self._tokenization.prepare(texts)) if sort is str else ())
        return counts

    def after_learning(self, counts: Counter[str]) -> Self:
        learnt = self.bound_to(self._name)
        learnt._tokenization = self._tokenization.learnt(counts)
        return learnt

    @property
    def needs_learning(self) -> bool:
        return self._tokenization.learns is not None

    @property
    def suits_threads(self) -> bool:
        return self._tokenization.is_compiled

    def encode_block(self, values: "Values", block: "Block") -> Columns:
        """Each sort of value goes its fastest way, and they meet again in the order of their rows."""
        runs = [run for sort, rows, own in self._sorted(values, block) for run in self._runs(sort, rows, own, block)]
        columns: Columns = {}
        counts = np.ones(len(block), np.int64)
        for rows, _ in runs:
            np.add.at(counts, rows[1:][rows[1:] == rows[:-1]], 1)
        if (firsts := offsets_of(counts))[-1] > len(block):  # Some record has several samples.
            columns[ROWS] = np.arange(len(block)).repeat(counts)
            runs = [(firsts[rows] + np.arange(len(rows)) - rows.searchsorted(rows), own) for rows, own in runs]
        for part, empty in self._no_columns().items():
            having = [(own[part], rows) for rows, own in runs if part in own and len(rows)] or [(empty, np.arange(0))]
            columns[part] = spread([column for column, _ in having], [rows for _, rows in having], firsts[-1])
        return columns

    def seal_columns(self, columns: Columns, found: Findings) -> Columns:
        """Part the marked ids into ids and, if some token carries no loss, flags."""
        ids: Any = columns["tokens"]
        is_masked = ids.values.min(initial=0) < 0
        tokens = unmarked(ids.values) if is_masked else ids.values
        facts = {"max_id": tokens.max(initial=0), "masked": is_masked, "size": ids.lengths.max(initial=0)}
        for fact, value in facts.items():
            found.note_largest(f"{self._name} {fact}", value)
        stored_type = f"u{np.dtype(self._dtype or np.min_scalar_type(int(facts['max_id']))).itemsize}"
        sealed = {**columns, "key": hash_ids(ids), "tokens": Ragged(tokens.astype(stored_type), ids.offsets)}
        if is_masked:
            sealed["loss"] = flags = Ragged(ids.values >= 0, ids.offsets)
            sealed["targets"] = narrowest(count_targets(flags))
        if isinstance(text := columns.get("text"), Ragged):
            sealed |= {"text": as_strings(text), "key": hash_columns([sealed["key"], text], len(text))}
        return sealed

    def finish_build(self, found: Findings) -> Learnt:
        self._refuse_unknown(found)
        own, encoder = self._tokenization, self._tokenization.encoder
        max_id, masked, size = (found.largest.get(f"{self._name} {fact}", 0) for fact in ("max_id", "masked", "size"))
        info: dict[str, Any] = {"encoder": encoder and encoder.digest, "runner": encoder and encoder.runner}
        info |= {"vocab_size": encoder and encoder.vocab_size, "prefix": own.conventions.prefix}
        info |= {"closing": own.suffix or [token for token in [own.eos_id] if token is not None], "eos_id": own.eos_id}
        info |= {"pad_id": self._pad_id, "max_id": max_id, "masked": bool(masked), "largest": [size]}
        return Learnt(info, encoder and {**encoder.stored, "conventions": asdict(own.conventions)})

    @classmethod
    def open(cls, stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
        pad_id, mask_prob = options.pop("pad_id", None), options.pop("mask_prob", 0)
        if stored.info.get("runner") == "characters":
            from snugbatch.fields.drawn_ids import CharactersReader

            return CharactersReader(stored, table, mask_prob=mask_prob)
        if mask_prob:
            raise ValueError(f"mask_prob needs labels in an alphabet, and {stored.store.path} has a tokenizer's ids")
        if options.get("dropout") and options.get("dropout_rate", 1):
            from snugbatch.fields.drawn_ids import DropoutReader

            return DropoutReader(stored, table, **options)
        return IdsReader(stored, table, pad_id=pad_id)

    def _sorted(self, values: "Values", block: "Block") -> Iterator[tuple[type, Array, Any]]:
        """Each sort of value with its rows: texts, as UTF-8, and marked ids as a `Ragged`; others as lists."""
        if (whole := self._whole_column(values)) is not None:
            rows = np.flatnonzero(block.present)
            yield whole[0], rows, whole[1] if len(rows) == len(block) else whole[1].take(rows)
            return
        by_sort: dict[type, dict[int, Any]] = {}
        for row, value in enumerate(self._each(values, block, lambda value, _: self.encode(value), None)):
            if value is not None:
                by_sort.setdefault(str if isinstance(value, str) else type(value), {})[row] = value
        for sort, own in by_sort.items():
            contents: Any = list(own.values())
            if sort is str:
                contents = utf8.from_strings(contents)
            elif sort is MarkedIds:
                contents = Ragged.from_rows((ids.values for ids in contents), np.int64)
            yield sort, np.array(list(own)), contents

    def _whole_column(self, values: "Values") -> tuple[type, Ragged] | None:
        """The values without a Python object each, if `encode` would object to none. A dialect's `Ragged` is marked."""
        if not isinstance(values, pa.Array):
            return (MarkedIds, values) if isinstance(values, Ragged) else None
        if values.type == pa.large_string():
            return (str, to_ragged(values)) if self._tokenization.encoder or self.needs_learning else None
        if (ids := signed_rows(values)) is not None and ids.values.min(initial=0) >= 0:
            return MarkedIds, ids
        return None

    def _runs(self, sort: type, rows: Array, values: Any, block: "Block") -> Iterator[Run]:
        if sort is MarkedIds:
            self._check_lengths(values, rows, block)
            plain = Ragged(unmarked(values.values), values.offsets) if values.values.min(initial=0) < 0 else values
            yield rows, {"tokens": self._tokenization.frame_ids(values), "subject": hash_ids(plain)}
            return
        ids, whole = self._encode_texts(self._tokenization.prepare(values), rows, block)
        self._check_lengths(ids, rows, block)
        subjects = hash_columns([whole if self._tokenization.segmented else values], len(rows))
        own = self._tokenization
        ids = whisper.framed_in_languages(own, ids, rows, block) if self._has_languages else own.frame_texts(ids)
        yield rows, {"tokens": ids, "subject": subjects, "text": whole}

    def _no_columns(self) -> dict[str, Any]:
        """Those that a block gets, with no row."""
        columns = {"tokens": Ragged.from_rows([], np.int32), "subject": np.empty(0, np.uint64)}
        return {**columns, "text": Ragged.from_rows([], np.uint8)} if self._tokenization.keeps_text else columns

    def _encode_texts(self, texts: Ragged, rows: Array, block: "Block") -> tuple[Ragged, Ragged]:
        """As `Tokenization.encode`. Each text is from that row of the block."""
        ids, whole = self._tokenization.encode(texts)
        assert self._tokenization.encoder is not None
        for place, fault in self._tokenization.encoder.faults(texts, ids):
            block.reject(int(rows[place]), fault)
        self._count_unknown(ids, rows, block, lambda place, _: utf8.text_at(texts, place))
        return ids, whole

    def _count_unknown(self, ids: Ragged, rows: Array, block: "Block", context: Any) -> None:
        """`context` gives some text around the token, from its row's place and its own in `ids`."""
        unk_id = self._tokenization.encoder and self._tokenization.encoder.unk_id
        if unk_id is not None and len(found := np.flatnonzero(ids.values == unk_id)):
            place = int(ids.offsets.searchsorted(found[0], "right")) - 1
            message = (
                f"{{n unknown {self._noun} token}} became <unk>, the first in {{first}}; extend the vocabulary if"
                " that is too many"
            )
            block.tally(DOUBTED, message, rows[place], len(found), quote(context(place, int(found[0]))))
            block.tally(UNKNOWN, self._name, rows[place], len(found), context(place, int(found[0]))[:200])
        if unk_id is not None and len(rows):
            block.tally(".tokens", self._name, rows[0], len(ids.values))

    def _refuse_unknown(self, found: Findings) -> None:
        """A vocabulary of words is another matter: it may well lack so many of a small validation set's."""
        unknown, encoder = found.tallies.get(UNKNOWN, {}).get(self._name), self._tokenization.encoder
        if unknown is None or encoder is None or encoder.runner == "words":
            return
        if (share := unknown.count / found.counts(".tokens")[self._name]) > _MOST_UNKNOWN:
            text, cases = unknown.example, ("upper", "lower")
            ids, _ = self._tokenization.encode(utf8.from_strings([text, text.upper(), text.lower()]))
            now, *others = (np.count_nonzero(row == encoder.unk_id) for row in ids)
            fixes = [f"write the text in {case} case" for case, n in zip(cases, others, strict=True) if 2 * n < now]
            fix = fixes[0] if fixes else "choose a tokenizer that is made for such text"
            found.refusal = f"the tokenizer lacks {share:.0%} of the {self._noun} tokens, as in {quote(text)}; {fix}"

    def _check_lengths(self, ids: Ragged, rows: Array, block: "Block") -> None:
        """Judge bare ids. A kind that keeps its text has judged the blank ones itself."""
        if not self._tokenization.keeps_text:
            message = f"{quote(self.key)} is empty in {{n record}}; remove them if that is a slip"
            block.doubt(rows[(ids.lengths == 0) & block.sound[rows]], message)

    @property
    def _noun(self) -> str:
        return self._name
