"""Text, or its token ids."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, final

import numpy as np

from snugbatch.core.problems import count, encodable, quote, warn
from snugbatch.core.ragged import Ragged, Values, merged
from snugbatch.core.types import Array
from snugbatch.fields.base import Field, StoredField
from snugbatch.fields.findings import Findings
from snugbatch.fields.ids import IdsReader, store_ids, tally_unknown, warn_of_unknown, whole_numbers
from snugbatch.fields.marks import IGNORED

if TYPE_CHECKING:
    from snugbatch.fields.tokenizing.tokenization import Tokenization
    from snugbatch.inputs.block_records import BlockRecords

_WHISPER_START = "<|startoftranscript|>"
_ENGLISH_ONLY_START = 50257  # Its id in the models that were trained without a language and a task.


@final
class Text(Field):
    """Text for `tokenizer` to encode, or ids. Its size is its number of ids, and a batch has int64 `[B, T]`.

    `tokenizer` and `eos` are as for `Tokens.build`. `pad` is a token's id or text, by default the tokenizer's pad id,
    else its EOS, else 0. A field named `labels` is padded with -100, has that on fillers too, and may hold it. It
    lacks Whisper's start token, which the model adds.
    """

    def __init__(
        self,
        key: str | None = None,
        *,
        tokenizer: Any = None,
        eos: int | str | bool | None = None,
        pad: int | str | None = None,
    ) -> None:
        from snugbatch.fields.tokenizing.tokenization import Tokenization  # Opening a store does without it.

        super().__init__(key)
        self._tokenization = Tokenization.resolve(tokenizer, eos)
        self._pad_id = self._tokenization.pad_id if pad is None else self._tokenization.id_of("pad", pad)
        _warn_of_bare_whisper(self._tokenization)

    def encode(self, value: Any) -> str | Array:
        if isinstance(value, str):
            if self._tokenization.encoder is None:
                raise ValueError("this is text, which needs a tokenizer; give one, as in Text(tokenizer='bytes')")
            return encodable(value, "it")
        ids = (
            np.empty(0, np.int64)
            if isinstance(value, list) and not value
            else whole_numbers(value, "it", "text or ids")
        )
        if len(negative := ids[(ids < 0) & ((ids != IGNORED) | (self._name != "labels"))]):
            raise ValueError(f"the id {negative[0]} is negative; only a field named 'labels' may hold {IGNORED}")
        return np.where(ids < 0, ~0, ids)

    def _framing(self) -> "Tokenization":
        """Whisper puts its start token before the labels itself, and would otherwise learn to write a second one."""
        own = self._tokenization
        if self._name == "labels" and _has_in_prefix(own, 0, _WHISPER_START):
            return replace(own, conventions=replace(own.conventions, prefix=own.conventions.prefix[1:]))
        return own

    def _take(self, records: "BlockRecords") -> dict[str, Values]:
        values: list[Any] = records.each(self._key, self.encode, np.empty(0, np.int64))
        is_text = np.array([isinstance(value, str) for value in values], bool)
        places, tokenization = [np.flatnonzero(~is_text), np.flatnonzero(is_text)], self._framing()
        runs = [tokenization.frame_ids(Ragged.from_rows((values[number] for number in places[0]), np.int64))]
        if (encoder := tokenization.encoder) is not None:
            encoded = encoder.encode_texts([values[number] for number in places[1]], allow_special=False)
            runs.append(tokenization.frame_texts(encoded, empty_too=True))
        ids = merged(runs, places)
        tally_unknown(records, self._name, ids, None if encoder is None else encoder.unk_id, values.__getitem__)
        for number in np.flatnonzero(records.sound).tolist():
            if not len(values[number]):
                records.tally("empty", self._name, number)
        return {f"{self._name}.tokens": ids}

    def _store(self, columns: dict[str, Any], info: dict[str, Any]) -> None:
        store_ids(columns, f"{self._name}.")

    def _finish(self, found: Findings) -> None:
        warn_of_unknown(found, self._name)
        if empty := found.tallies("empty").get(self._name):
            message = f"{quote(self._key)} is empty in {count(empty.count, 'record')}; remove them if that is a slip"
            found.warn(empty, message)
        tokenization, encoder = self._tokenization, self._tokenization.encoder
        closing = tokenization.suffix or [token for token in [tokenization.eos_id] if token is not None]
        found.info.setdefault("fields", {})[self._name] = {"closing": closing, "tokenizer": encoder and encoder.digest}
        if encoder is not None:
            found.assets.setdefault("tokenizers", {})[encoder.digest] = encoder.stored

    def _options(self) -> dict[str, Any]:
        return {"tokenizer": self._tokenization.digest, "eos": self._tokenization.eos, "pad": self._pad_id}

    @classmethod
    def _open(cls, stored: StoredField) -> IdsReader:
        return IdsReader(
            stored.name,
            stored.store,
            stored.table,
            prefix=f"{stored.name}.",
            pad_id=stored.options["pad"],
            asset=["tokenizers", stored.info["tokenizer"]],
            **stored.info,
        )


def _has_in_prefix(tokenization: "Tokenization", place: int, *tokens: str) -> bool:
    """Whether the tokenizer starts each text with one of these tokens in that place."""
    encoder, prefix = tokenization.encoder, tokenization.conventions.prefix
    return encoder is not None and place < len(prefix) and prefix[place] in map(encoder.token_id, tokens)


def _warn_of_bare_whisper(tokenization: "Tokenization") -> None:
    if (
        _has_in_prefix(tokenization, 0, _WHISPER_START)
        and tokenization.conventions.prefix[0] != _ENGLISH_ONLY_START
        and not _has_in_prefix(tokenization, 2, "<|transcribe|>", "<|translate|>")
    ):
        warn(
            "this Whisper tokenizer does not start a text with both a language and a task, as the model was trained"
            " and as `generate` will; give AutoTokenizer.from_pretrained(NAME, language='german', task='transcribe')"
            " with your language, or the folder that its save_pretrained writes"
        )
