"""`Text` that is a whole sample for a language model: it may also be a prompt with its completion, or a dialogue."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from snugbatch.chat.contents import Completion, Conversation
from snugbatch.chat.dialogues import NO_STOP, Dialogues
from snugbatch.chat.template import Rendering
from snugbatch.core import utf8
from snugbatch.core.findings import DOUBTED, Findings
from snugbatch.core.garbage import collector_paused
from snugbatch.core.hashing import hash_columns
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.fields.base import Columns, Learnt, rows_of
from snugbatch.fields.prefixes import prefix_columns
from snugbatch.fields.text import Run, Text
from snugbatch.inputs.blocks import Block, Values
from snugbatch.tokenizing.marks import MarkedIds, marked, unmarked
from snugbatch.tokenizing.tokenization import NEEDS_TOKENIZER

# Finding each token's place in its text takes some hundred bytes of memory a token.
_CHARACTERS_AT_A_TIME = 1 << 17
_FEWEST_MARKED_UP = 10
_SPELT = (
    "the text spells a special token in {n record}, first {first}, which is encoded as ordinary letters; if it is meant"
    " as the token, pass allow_special=True (--allow-special)"
)


class ChatText(Text):
    """Its values come from a dialect, which has checked them. A dialogue's subject is the user's first turn."""

    def __init__(self, dialogues: Dialogues, *, dtype: Any = None) -> None:
        super().__init__(tokenizer=dialogues.tokenization)
        self._dialogues, self._dtype = dialogues, _integer_type(dtype)
        self._largest_id = int(np.iinfo(self._dtype or "int64").max)
        if (eos := self._tokenization.ending) is not None and eos > self._largest_id:
            raise ValueError(f"the eos id {eos} does not fit dtype {self._dtype}; leave dtype out to have it chosen")

    def encode(self, value: Any) -> Any:
        if not isinstance(value, MarkedIds) and self._tokenization.encoder is None:
            raise ValueError(NEEDS_TOKENIZER)
        return value

    def stored_options(self) -> dict[str, Any]:
        return {**super().stored_options(), "dtype": self._dtype, **self._dialogues.options()}

    def encode_block(self, values: Values, block: Block) -> Columns:
        with collector_paused():
            columns = super().encode_block(values, block)
        ids: Any = columns["tokens"]
        if self._dtype is not None:
            too_high = np.flatnonzero(unmarked(ids.values) > self._largest_id)
            holders = rows_of(columns, block)[ids.offsets.searchsorted(too_high, "right") - 1]
            rows, firsts = np.unique(holders, return_index=True)
            fix = f"which holds ids up to {self._largest_id}; leave dtype (--dtype) out to have it chosen"
            for row, token in zip(rows.tolist(), unmarked(ids.values[too_high[firsts]]), strict=True):
                block.reject(row, f"the id {token} does not fit {self._dtype}, {fix}")
        return columns

    def seal_columns(self, columns: Columns, found: Findings) -> Columns:
        """Add the hashes for `share`, which are no part of a sample's key."""
        ids: Any = columns["tokens"]
        sealed = super().seal_columns(columns, found)
        return {**sealed, **prefix_columns(ids, self._added_ids)} if "loss" in sealed else sealed

    def finish_build(self, found: Findings) -> Learnt:
        info, asset = super().finish_build(found)
        spelt = found.tallies.get(DOUBTED, {}).get(_SPELT)
        if spelt and spelt.count >= max(_FEWEST_MARKED_UP, found.counts(".texts")[self._name] / 2):
            found.refusal = (
                f"most texts spell a special token, first {spelt.example}, so it is markup, and would be trained on as"
                " letters; pass allow_special=True (--allow-special), or remove it with convert= (--convert)"
            )
        has_text = found.largest.get(f"{self._name} text")
        return Learnt({**info, "default_eos": self._tokenization.default_eos if has_text else None}, asset)

    @cached_property
    def _added_ids(self) -> list[int]:
        if (encoder := self._tokenization.encoder) is None:
            return []
        ids = (encoder.token_id(token) for token in encoder.added_tokens if token.strip())
        return [token for token in ids if token is not None]

    def _runs(self, sort: type, rows: Array, values: Any, block: Block) -> Iterator[Run]:
        block.found.note_largest(f"{self._name} text", sort is not MarkedIds and len(rows) > 0)
        if sort is Completion:
            yield rows, {"tokens": self._completions(values, rows, block), "subject": self._subjects(values)}
        elif sort is Conversation:
            for rendered in self._rendered(values, rows, block):
                own, dialogues, renderings = zip(*rendered, strict=True)
                columns = self._chats(renderings, np.array(own), block)
                yield np.array(own), {**columns, "subject": self._subjects(dialogues, renderings, own)}
        else:
            yield from super()._runs(sort, rows, values, block)

    def _rendered(
        self, dialogues: Sequence[Conversation], rows: Array, block: Block
    ) -> Iterator[list[tuple[int, Conversation, Rendering]]]:
        """Render the dialogues, and give the sound ones' samples a few at a time."""
        held, characters = [], 0
        for row, dialogue in zip(rows.tolist(), dialogues, strict=True):
            try:
                renderings = self._dialogues.render(dialogue, block, row)
            except BadRecordError as error:
                block.reject(row, str(error))
                continue
            held += [(row, dialogue, rendering) for rendering in renderings]
            characters += sum(len(rendering.text) for rendering in renderings)
            if characters >= _CHARACTERS_AT_A_TIME:
                yield held
                held, characters = [], 0
                gc.collect(0)  # The collector is paused, and a template's macros leave cycles behind.
        if held:
            yield held

    def _chats(self, renderings: Sequence[Any], rows: Array, block: Block) -> dict[str, Any]:
        ids, encoder = self._dialogues.encode(renderings), self._tokenization.encoder
        assert encoder is not None
        plain = Ragged(unmarked(ids.values), ids.offsets)
        self._count_unknown(plain, rows, block, lambda _, at: encoder.decode(plain.values[max(at - 8, 0) : at + 8]))
        return {"tokens": ids}

    def _subjects(self, dialogues: Sequence[Any], renderings: Sequence[Any] = (), rows: Sequence[int] = ()) -> Array:
        return hash_columns([[each.question.encode(errors="replace") for each in dialogues]], len(dialogues))

    def _completions(self, completions: Sequence[Completion], rows: Array, block: Block) -> Ragged:
        """Without a chat template. The prompt is encoded on its own, as it will be when the model is used."""
        own = self._tokenization
        texts = utf8.from_strings(text for each in completions for text in (each.prompt, each.completion))
        ids, _ = self._encode_texts(texts, rows.repeat(2), block)
        special = self._dialogues.special_tokens
        is_open = np.array([not (own.allow_special and special.first_in(each.completion)) for each in completions])
        if not own.suffix:
            block.doubt(rows[is_open], f"{NO_STOP}; give one with eos= (--eos)")
        trained = np.repeat(np.arange(len(ids)) % 2 == 1, ids.lengths)
        joined = Ragged(marked(ids.values, trained), ids.offsets[::2])
        self._check_lengths(joined, rows, block)
        return own.frame_texts(joined, is_open)

    def _encode_texts(self, texts: Ragged, rows: Array, block: Block) -> tuple[Ragged, Ragged]:
        if not self._tokenization.allow_special:
            places, token = self._dialogues.special_tokens.spans_with_one(*utf8.as_spans(texts))
            block.doubt(np.unique(rows[places]), _SPELT, quote(token))
            if len(rows):
                block.tally(".texts", self._name, rows[0], 1 + int(np.count_nonzero(np.diff(rows))))
        return super()._encode_texts(texts, rows, block)

    def _check_lengths(self, ids: Ragged, rows: Array, block: Block) -> None:
        for row in rows[ids.lengths == 0].tolist():
            block.reject(row, "the text is empty, or the tokenizer makes no token of it; remove the record")

    def _about(self, fault: str) -> str:
        return fault

    @property
    def _noun(self) -> str:
        return "text"


def _integer_type(dtype: Any) -> str | None:
    if dtype is None:
        return None
    with suppress(TypeError, ValueError, SyntaxError):
        if np.dtype(dtype).kind in "iu":
            return str(np.dtype(dtype).name)
    raise ValueError(f"dtype must be an integer type such as 'uint16' or 'uint32', not {quote(dtype)}")
