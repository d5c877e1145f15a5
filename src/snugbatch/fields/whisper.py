"""The tokens that start Whisper's transcripts."""

from dataclasses import replace
from typing import TYPE_CHECKING

from snugbatch.core.problems import quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.tokenizing.framing import framed

if TYPE_CHECKING:
    from snugbatch.inputs.blocks import Block
    from snugbatch.tokenizing.tokenization import Tokenization

_ENGLISH_ONLY_START = 50257  # The start token's id in the models that were trained without a language and a task.
_FIX = "give a code such as 'de' under 'language', or have no such key and load the tokenizer with language='german'"


def without_start(own: "Tokenization") -> "Tokenization":
    """Whisper puts its start token before the labels itself, and would otherwise learn to write a second one."""
    prefix = own.conventions.prefix
    is_whisper = prefix[:1] == (_id(own, "startoftranscript"),)
    return replace(own, conventions=replace(own.conventions, prefix=prefix[1:])) if is_whisper else own


def is_multilingual(own: "Tokenization") -> bool:
    """The start token may be gone already, as in the tokenizer that `like` gives. Whisper's others have higher ids."""
    start = _id(own, "startoftranscript") if own.conventions.prefix else None
    return start is not None and start != _ENGLISH_ONLY_START and own.conventions.prefix[0] >= start


def framed_in_languages(own: "Tokenization", ids: Ragged, rows: Array, block: "Block") -> Ragged:
    """Frame each text with its record's language or else the tokenizer's, and with a task, as `generate` will."""
    from snugbatch.inputs.blocks import as_objects  # Opening a store does without the readers.

    prefix, stated = own.conventions.prefix, as_objects(block.column("language", "lang", "locale"))
    start, translate, transcribe = (_id(own, name) or 0 for name in ("startoftranscript", "translate", "transcribe"))
    languages = range(start + 1, translate)
    usual = next((token for token in prefix if token in languages), None)
    before, after = [start] if start in prefix else [], [token for token in prefix if token >= translate]
    task = [] if translate in prefix or transcribe in prefix else [transcribe]
    whole = framed(ids, [*before, start, *task, *after], own.suffix)
    for first, row in zip(whole.offsets.tolist(), rows.tolist(), strict=False):
        token = _id(own, str(stated[row]).lower().replace("_", "-").partition("-")[0]) if stated[row] else usual
        if token in languages:
            whole.values[first + len(before)] = token
        else:
            block.reject(row, f"Whisper needs a language that it knows, and has {quote(stated[row] or None)}; {_FIX}")
    return whole


def _id(own: "Tokenization", name: str) -> int | None:
    return None if own.encoder is None else own.encoder.token_id(f"<|{name}|>")
