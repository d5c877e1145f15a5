"""Which keys of a record hold a pair's source, target and feature key, and whether a table's first row names them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from snugbatch.core.problems import count, quote
from snugbatch.inputs.records import find_key, folded, list_keys

#: The first of these that a record has settles the matter, whatever other keys there are.
_USUAL_NAMES = (
    ("source", "target"),
    ("src", "tgt"),
    ("src", "trg"),
    ("source_text", "target_text"),
    ("src_text", "tgt_text"),
    ("gloss", "text"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
)
_KEY_NAMES = ("feature_key", "feature", "features", "key", "video", "index", "id", "name")
_SOURCE_WORDS = "source|src|input|gloss|orth|original|question|prompt|instruction|article"
_TARGET_WORDS = "target|tgt|trg|output|translation|reference|answer|completion|response|summary|label"
_OTHER_WORDS = "text|sentence|document|english|german|french|spanish|italian|russian|chinese|japanese|arabic|hindi"
_COLUMN_NAME = re.compile(
    r"[a-z]{2}|[a-z]{2,3}[_-][A-Z][A-Za-z]{1,3}"  # Languages, as in de, de_DE and deu_Latn.
    rf"|(?i:(?:(?:{_SOURCE_WORDS}|{_TARGET_WORDS}|{_OTHER_WORDS})s?[ _]?)+\d?)"
)
_NAME_THEM = "name the source's and the target's with --fields en,de (fields=('en', 'de'))"


class Sides(NamedTuple):
    """As the record spells them."""

    source: str
    target: str
    key: str | None
    #: What follows the source on a new line, as Alpaca's input does its instruction.
    context: str | None = None
    #: For the build's account, if neither the user nor the plainest names said so.
    guess: str | None = None


@dataclass(frozen=True)
class Naming:
    """What the user says of the keys. `fields` are names or, in CSV and TSV, also the columns' numbers from 1."""

    fields: tuple[str, ...] | None = None
    header: bool | None = None

    @property
    def keys(self) -> list[str]:
        """Those by which a table's header is known."""
        names = self.fields or [name for pair in _USUAL_NAMES for name in pair]
        return [name for name in names if not name.isdecimal()]

    def sides(self, keys: Sequence[object], *, is_table: bool) -> Sides | None:
        """Only the columns of CSV and TSV have an order, by which to tell `de` from `en`."""
        return _find_sides(self, tuple(keys), is_table)

    def lacking(self, keys: Sequence[object]) -> str:
        own = [key for key in keys if not str(key).startswith("__")]
        return (
            f"expected the fields {list_keys(self.fields or _USUAL_NAMES[0])}, but found {list_keys(own)}; {_NAME_THEM}"
        )

    def name_columns(self, row: Sequence[str]) -> list[str] | None:
        """As for `Reading`: numbers, if the row is a pair."""
        cells = list(row)
        while len(cells) > 2 and not cells[-1]:  # A spreadsheet may end each row with a delimiter.
            cells.pop()
        is_header = self._is_header(cells) if self.header is None else self.header
        numbers = [str(number) for number in range(1, len(cells) + 1)]
        if self.sides(cells if is_header else numbers, is_table=True):
            return None if is_header else numbers
        if len(cells) == 1:
            fix = "put a tab between source and target, or give the targets as a second file"
        elif self.header is False:
            fix = "without a header, give their numbers, as in --fields 1,2"
        else:
            fix = f"{_NAME_THEM}, or if there is no header, give their numbers, as in --fields 1,2"
        wanted, found = list_keys(self.fields or _USUAL_NAMES[0]), count(len(cells), "column")
        raise ValueError(f"expected the columns {wanted}, but found {found}: {list_keys(cells)}; {fix}")

    def _is_header(self, cells: Sequence[str]) -> bool:
        if self.fields and self.keys:
            return True
        if self.fields:
            cells = [cell for number, cell in enumerate(cells, 1) if str(number) in self.fields]
        elif _usual_sides(cells):
            return True
        names = list(filter(None, cells))
        are_distinct = len(set(map(folded, names))) == len(names) > 1  # Unlike "text" and its German, "Text".
        return are_distinct and all(folded(name) in _KEY_NAMES or _COLUMN_NAME.fullmatch(name) for name in names)


@lru_cache(maxsize=64)
def _find_sides(naming: Naming, keys: tuple[object, ...], is_table: bool) -> Sides | None:
    names = [key for key in keys if isinstance(key, str)]
    if naming.fields:
        by_number = {str(number): name for number, name in enumerate(names, 1) if is_table}
        found = [by_number.get(field, find_key(names, field)) for field in naming.fields]
        if None in found:
            return None
        source, target, *key = map(str, found)
        sides = Sides(source, target, key[0] if key else _key_among(names, source, target))
        if naming.keys:
            return sides
    elif usual := _usual_sides(names):
        return usual
    elif only := _only_texts(names, is_ordered=is_table):
        sides = Sides(*only, _key_among(names, *only))
    else:
        return None
    guess = f"{quote(sides.source)} is the source and {quote(sides.target)} the target"
    if not is_table:
        return sides._replace(guess=guess)
    if naming.header is not None:
        return sides
    if names[0] == "1":
        return sides._replace(guess="the table's first row is a pair; if it is a header, pass header=True (--header)")
    return sides._replace(guess=f"the table has a header, by which {guess}; if not, pass header=False (--no-header)")


def _usual_sides(names: Sequence[str]) -> Sides | None:
    for usual in _USUAL_NAMES:
        source, target = (find_key(names, name) for name in usual)
        if source and target:
            sides = Sides(source, target, _key_among(names, source, target))
            if usual[0] != "instruction":
                return sides
            guess = "Alpaca's layout, whose source is the instruction and then any input"
            return sides._replace(context=find_key(names, "input") or find_key(names, "context"), guess=guess)
    return None


def _only_texts(names: Sequence[str], *, is_ordered: bool) -> tuple[str, str] | None:
    """Source and target, if there are just two texts, and their names or else their order say which is which."""
    texts = [name for name in names if name and not name.startswith("__") and folded(name) not in _KEY_NAMES]
    if len(texts) != 2:
        return None
    first, second = map(_leaning_to_target, texts)
    if first > second:
        return texts[1], texts[0]
    return (texts[0], texts[1]) if first < second or is_ordered else None


def _leaning_to_target(name: str) -> int:
    words = {word.removesuffix("s") for word in folded(name).split("_")} | {folded(name)}
    return bool(words & set(_TARGET_WORDS.split("|"))) - bool(words & set(_SOURCE_WORDS.split("|")))


def _key_among(names: Sequence[str], *sides: str) -> str | None:
    others = [name for name in names if name not in sides]
    return next(filter(None, (find_key(others, name) for name in _KEY_NAMES)), None)
