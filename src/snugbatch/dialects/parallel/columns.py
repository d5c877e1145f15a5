"""Which fields of a record hold the source, the target and the feature key, and whether a row names columns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from snugbatch.inputs.names import find_field, folded

#: Names that settle the matter, whatever other fields there are.
SIDE_NAMES = (
    ("source", "target"),
    ("src", "tgt"),
    ("src", "trg"),
    ("source_text", "target_text"),
    ("src_text", "tgt_text"),
    ("gloss", "text"),
    ("input", "output"),
)
NAME_THEM = "name the source's and the target's with --fields en,de (fields=('en', 'de'))"

_INSTRUCTION_NAMES = (("instruction", "output"), ("instruction", "response"))
_KEY_NAMES = ("feature_key", "feature", "features", "key", "video", "index", "id", "name")


def _words(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


_SOURCE_WORDS = _words("source src input inputs gloss glosses orth original question prompt instruction article")
_TARGET_WORDS = _words(
    "target targets tgt trg output outputs translation translated reference answer completion response summary label"
)
_COLUMN_WORDS = (
    _SOURCE_WORDS
    | _TARGET_WORDS
    | _words("text texts sentence sentences sent document lang language column col")
    | _words("af am ar bg bn ca cs da de el en es et eu fa fi fr gu ha he hi hr hu it ja jp kk km kn ko lt lv ml mr")
    | _words("ms ne nl pa pl pt ro ru si sk sl sr sv sw ta te th tr uk ur vi yo zh zu")
    | _words("ara ben ces deu eng fra fre ger hin ita jpn kor nld pol por rus spa tam tel tur ukr vie zho")
    | _words("arabic bengali chinese czech danish dutch english finnish french german greek hebrew hindi hungarian")
    | _words("indonesian italian japanese kannada korean malayalam marathi norwegian persian polish portuguese")
    | _words("romanian russian spanish swahili swedish tamil telugu thai turkish ukrainian urdu vietnamese")
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_ /-]{0,40}")
_LOCALE = re.compile(r"([a-z]{2,3})[_-]([A-Z]{2}|[A-Z][a-z]{3})")  # as in en_US and eng_Latn


class Columns(NamedTuple):
    """As the record spells them."""

    source: str
    target: str
    key: str | None
    #: Whether nothing but the words in their names says that these are the sides.
    is_guess: bool = False
    #: Whether the source is Alpaca's instruction; and the field, if there is one, that follows it on a new line.
    is_instruction: bool = False
    context: str | None = None


@dataclass(frozen=True)
class Layout:
    """What the user says of a table or of records. `fields` are names, or in a table also column numbers from 1."""

    fields: tuple[str, ...] | None = None
    header: bool | None = None
    quotes: bool | None = None
    #: Whether there are features to look for a key of.
    keyed: bool = False
    #: The first release took Alpaca's `input` alone for the source, and its stores must still be up to date.
    knows_instructions: bool = True

    def columns(self, names: Iterable[str], *, ordered: bool = False) -> Columns | None:
        """Without `fields`, two that are not called as in `SIDE_NAMES` must be the only texts.

        `answer` and `question` say which is the source. `de` and `en` do not, and need `ordered` names, as a table has.
        """
        return _find_columns(tuple(names), self.fields, ordered, self.knows_instructions)


@lru_cache(maxsize=64)
def _find_columns(
    names: tuple[str, ...], fields: tuple[str, ...] | None, ordered: bool, knows_instructions: bool
) -> Columns | None:
    instructions = _INSTRUCTION_NAMES if knows_instructions and not fields else ()
    known = [fields] if fields else [*SIDE_NAMES[:-1], *instructions, SIDE_NAMES[-1]]
    for place, wanted in enumerate([*known, *([] if fields else _only_texts(names, ordered))]):
        source, target, *key = (find_field(names, name) for name in wanted)
        if source and target and all(key):
            others = [name for name in names if name not in (source, target)]
            keys = key or [find_field(others, name) for name in _KEY_NAMES]
            columns = Columns(source, target, next(filter(None, keys), None), is_guess=place >= len(known))
            context = find_field(others, "input") or find_field(others, "context")
            return columns._replace(is_instruction=True, context=context) if wanted in instructions else columns
    return None


def is_header(cells: Sequence[str]) -> bool:
    """Whether each cell is what people call a column. No two may be the same, as `text` and its translation are."""
    names = list(filter(None, cells))
    return len(set(map(folded, names))) == len(names) > 1 and all(
        folded(name) in _KEY_NAMES or _is_text_name(name) for name in names
    )


def _only_texts(names: Sequence[str], ordered: bool) -> list[tuple[str, ...]]:
    texts = tuple(name for name in names if name and folded(name) not in _KEY_NAMES)
    if len(texts) != 2 or not is_header(texts):
        return []
    first, second = (bool(words & _TARGET_WORDS) - bool(words & _SOURCE_WORDS) for words in map(_words_in, texts))
    return [texts[::-1]] if first > second else [texts] if first < second or ordered else []


def _is_text_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and _words_in(name) <= _COLUMN_WORDS


def _words_in(name: str) -> set[str]:
    locale = _LOCALE.fullmatch(name)
    return {word.lower() for word in _WORD.findall(locale[1] if locale else name)}
