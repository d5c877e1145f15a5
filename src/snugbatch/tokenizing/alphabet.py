"""Labels to ids and back, one id a code point."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from snugbatch.core import utf8
from snugbatch.core.problems import DataError, quote, warn
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.inputs.jsontext import parse_json
from snugbatch.inputs.text import read_text
from snugbatch.tokenizing.encoders import Encoder, texts_in

Normalization: TypeAlias = Literal["NFC", "NFD", "NFKC", "NFKD"] | None
NORMALIZATIONS = ("NFC", "NFD", "NFKC", "NFKD", None)

PAD, START, END, MASK = range(4)
FIRST_CHARACTER = 4


def normalized(text: str, form: Normalization) -> str:
    return text if form is None else unicodedata.normalize(form, text)


def read_alphabet(path: Path) -> str:
    """A text file's characters without its line ends. From a .json file: a string, a list, or either under "chars"."""
    text = read_text(path)
    if path.suffix.lower() != ".json":
        return text.replace("\n", "")
    try:
        value = parse_json(text)
        return "".join(value["chars"] if isinstance(value, dict) else value)
    except (ValueError, TypeError, KeyError):
        raise DataError.at(path, None, 'holds no alphabet; write it as {"chars": "abc"}, or as a text file') from None


def tidy_alphabet(characters: str, form: Normalization) -> str:
    """A user's alphabet, spelt as normalised labels will be.

    Normalising the whole string would join a mark to whichever letter stands before it and move every later id. So
    that is done only if the string repeats characters and then no longer does: it was saved in decomposed form.
    """
    if not characters:
        raise ValueError("alphabet is empty; give its characters, or None to learn them from the labels")
    whole = normalized(characters, form)
    if _repeated(characters) and not _repeated(whole):
        return whole
    spellings = (normalized(character, form) for character in characters)
    tidy = "".join(new if len(new) == 1 else old for old, new in zip(characters, spellings, strict=True))
    if repeated := _repeated(tidy):
        warn(f"the alphabet {quote(tidy)} repeats {_described(repeated)}; each takes the id of its last place")
    return tidy


class Alphabet(Encoder):
    """Ids 0 to 3 are pad, start, end and mask, and character `i` has id `i + 4`."""

    runner = "characters"
    is_compiled = False

    def __init__(self, characters: str) -> None:
        self.characters, self.unk_id, self.added_tokens = characters, None, {}
        self._ids = {character: FIRST_CHARACTER + i for i, character in enumerate(characters)}

    @property
    def definition(self) -> str:
        return self.characters

    @property
    def vocab_size(self) -> int:
        return FIRST_CHARACTER + len(self.characters)

    def encode(self, data: Array, starts: Array, ends: Array, *, allow_special: bool) -> Ragged:
        """A character that the alphabet lacks gets the pad id, by which `faults` finds it."""
        texts = texts_in(data, starts, ends)
        ids = np.fromiter(map(self._ids.get, "".join(texts), repeat(PAD)), np.int32)
        return Ragged.from_lengths(ids, list(map(len, texts)))

    def faults(self, texts: Ragged, ids: Ragged) -> Iterator[tuple[int, str]]:
        for row in np.unique(ids.offsets.searchsorted(np.flatnonzero(ids.values == PAD), "right") - 1).tolist():
            label = utf8.text_at(texts, row)
            unknown = _described(character for character in dict.fromkeys(label) if character not in self._ids)
            yield row, f"the label {quote(label)} has {unknown}, which the alphabet lacks; {self._fix(label)}"

    def decode(self, ids: Array) -> str:
        """Pad, start and end give nothing, and a mask gives "*"."""
        spellings = ["", "", "", "*", *self.characters]
        return "".join(spellings[i] if i < len(spellings) else f"<{i}>" for i in ids.tolist())

    def token_id(self, text: str) -> int | None:
        return self._ids.get(text)

    def _fix(self, label: str) -> str:
        for form in ("NFC", "NFD"):
            if all(character in self._ids for character in unicodedata.normalize(form, label)):
                return f'the alphabet spells it in another Unicode normalisation, so pass normalize="{form}"'
        return "extend the alphabet or correct the label"


def _repeated(characters: str) -> list[str]:
    return [character for character, times in Counter(characters).items() if times > 1]


def _described(characters: Iterable[str]) -> str:
    return ", ".join(f"{character!r} (U+{ord(character):04X})" for character in characters)
