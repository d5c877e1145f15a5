"""Labels to ids and back, one id a code point."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from snugbatch.core.problems import DataError, quote, warn
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.inputs.jsontext import parse_json
from snugbatch.inputs.text import read_text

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


class Alphabet:
    """Ids 0 to 3 are pad, start, end and mask, and character `i` has id `i + 4`."""

    def __init__(self, characters: str, form: Normalization) -> None:
        self.characters = characters
        self.form = form
        self._ids = {character: FIRST_CHARACTER + i for i, character in enumerate(characters)}
        # The last entry stands for all higher code points.
        self._ids_by_code = np.full(max(map(ord, characters), default=0) + 2, -1, np.int32)
        self._ids_by_code[list(map(ord, self._ids))] = list(self._ids.values())

    def __len__(self) -> int:
        return FIRST_CHARACTER + len(self.characters)

    def objection(self, label: str) -> str | None:
        """Why a normalised label cannot be encoded, if it cannot."""
        unknown = [character for character in dict.fromkeys(label) if character not in self._ids]
        if not unknown:
            return None
        return f"the label {quote(label)} has {_described(unknown)}, which the alphabet lacks; {self._fix(label)}"

    def encode(self, labels: Sequence[str]) -> Ragged:
        """The ids of normalised labels, each between start and end."""
        codes = np.frombuffer(f" {'  '.join(labels)} ".encode("utf-32-le", "surrogatepass"), np.uint32)
        offsets = offsets_of(np.array([len(label) + 2 for label in labels], np.int64))
        ids = self._ids_by_code.take(codes[: offsets[-1]], mode="clip").astype(np.int64)
        ids[offsets[:-1]], ids[offsets[1:] - 1] = START, END
        if (ids < 0).any():
            raise ValueError(next(filter(None, map(self.objection, labels))))
        return Ragged(ids, offsets)

    def decode(self, ids: Iterable[int]) -> str:
        """The text up to the first end id. Pad and start give nothing, and a mask gives "*"."""
        characters = []
        for number in ids:
            if number == END:
                break
            if not 0 <= number < len(self):
                raise ValueError(f"id {number} is outside the alphabet, whose ids are 0 to {len(self) - 1}")
            if number >= MASK:
                characters.append("*" if number == MASK else self.characters[number - FIRST_CHARACTER])
        return "".join(characters)

    def _fix(self, label: str) -> str:
        for form in ("NFC", "NFD"):
            if all(character in self._ids for character in unicodedata.normalize(form, label)):
                return f'the alphabet spells it in another Unicode normalisation, so pass normalize="{form}"'
        return "extend the alphabet or correct the label"


def _repeated(characters: str) -> list[str]:
    return [character for character, times in Counter(characters).items() if times > 1]


def _described(characters: Iterable[str]) -> str:
    return ", ".join(f"{character!r} (U+{ord(character):04X})" for character in characters)
