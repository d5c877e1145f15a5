"""From `--field` and `--keep` to fields."""

import inspect
from typing import Any

from snugbatch import fields
from snugbatch.core.problems import quote

_WORDS = {"none": None, "true": True, "auto": True, "false": False}


def fields_from_flags(flag: str, given: list[str] | None) -> dict[str, Any]:
    """Each is `NAME=TYPE[,OPTION=VALUE...]`, or names with commas between them, which stand for values."""
    chosen: dict[str, Any] = {}
    for text in given or ():
        first, *options = (word.strip() for word in text.split(","))
        name, _, kind = first.partition("=")
        named = {name: _field(flag, kind, options)} if kind else {word: fields.Value() for word in [name, *options]}
        if twice := named.keys() & chosen.keys():
            raise ValueError(f"{flag} names {quote(twice.pop())} twice; give one another name, and key=")
        chosen |= named
    return chosen


def _field(flag: str, kind: str, options: list[str]) -> Any:
    if kind.capitalize() not in fields.__all__:
        types = ", ".join(map(str.lower, fields.__all__))
        raise ValueError(
            f"{flag} has no type {quote(kind)}; write NAME=TYPE with one of {types}, as in photo=image,key=jpg"
        )
    cls = getattr(fields, kind.capitalize())
    known, named = inspect.signature(cls).parameters, {}
    for option, _, value in (text.partition("=") for text in options):
        if option not in known or not value:
            raise ValueError(f"{flag}: {kind} takes {'=..., '.join(known)}=..., not {quote(option)}")
        named[option] = value if option in ("key", "tokenizer") else _plain(value)
    return cls(**named)


def _plain(text: str) -> Any:
    return int(text) if text.isascii() and text.removeprefix("-").isdigit() else _WORDS.get(text.lower(), text)
