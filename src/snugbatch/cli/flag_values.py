"""The options of a build that are typed otherwise than they are given in Python."""

import inspect
import json
import runpy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from snugbatch import fields
from snugbatch.core.credentials import is_url
from snugbatch.core.problems import quote

_WORDS = {"none": None, "true": True, "auto": True, "false": False}


@dataclass(frozen=True)
class Flag:
    """One way to type an option. What it leaves out follows from the option's name, annotation and description."""

    metavar: str | None = None
    help: str | None = None
    parse: Callable[[Any], Any] = lambda value: value
    type: Any = None
    name: str | None = None


def _fields(flag: str, given: list[str]) -> dict[str, Any]:
    """Each is `NAME=TYPE[,OPTION=VALUE...]`, or names with commas between them, which stand for values."""
    chosen: dict[str, Any] = {}
    for text in given:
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


def _token(text: str) -> Any:
    return _plain(text) is not None and _plain(text)


def _json_object(flag: str, text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ValueError(f"""{flag} must be a JSON object such as '{{"name": true}}', not {quote(text)}""")


class _Url(str):
    """Like a `Path`, it is never taken for a text."""

    def __fspath__(self) -> str:
        return str(self)


def _input(text: str) -> Path | _Url:
    return _Url(text) if is_url(text) else Path(text)


def _storage_options(text: str) -> dict[str, Any]:
    with suppress(ValueError):  # That message would quote the credentials.
        return _json_object("", text)
    raise ValueError("""--storage-options must be a JSON object such as '{"anon": true}'""")


def _renames(given: list[str]) -> dict[str, str]:
    pairs = [text.partition("=") for texts in given for text in texts.split(",")]
    if not all(old and new for old, _, new in pairs):
        raise ValueError(f"--rename takes THEIRS=OURS, as in body=text, not {quote(given)}")
    return {old: new for old, _, new in pairs}


def _function(text: str) -> Any:
    place, _, name = text.rpartition(":")
    if not place.endswith(".py") or not callable(function := runpy.run_path(place).get(name)):
        raise ValueError(f"--convert finds no function {quote(text)}; write FILE.py:NAME")
    return function


_TOKENIZER = "'bytes', a tokenizer file, or a Hugging Face model's folder or name."
_SIDE = [Flag("FILE|STORE", "a tokenizer, subword-nmt codes, or a store to take them from.")]
_VOCAB = [Flag("FILE|STORE", "one token a line, or a store to take them from; by default it is learnt.", Path)]
_TYPES = "once for each field: text, audio, image, array or value, as in ids=text,key=body,tokenizer=bytes."

#: By an option's name, or by a kind's and an option's.
FLAGS: dict[str, list[Flag]] = {
    "inputs": [Flag("INPUT", "files, folders or URLs.", lambda given: list(map(_input, given)), list[str])],
    "keep": [
        Flag(
            "NAME[=TYPE]",
            "further fields of the records to store, as in id,label or mask=image.",
            partial(_fields, "--keep"),
            list[str] | None,
        )
    ],
    "convert": [Flag("FILE.py:NAME", parse=_function)],
    "rename": [Flag("THEIRS=OURS", parse=_renames, type=list[str])],
    "ignore": [Flag("KEY", parse=lambda given: ",".join(given).split(","), type=list[str])],
    "like": [Flag("STORE")],
    "storage_options": [Flag("JSON", parse=_storage_options)],
    "root": [Flag("FOLDER")],
    "tokenizer": [Flag("FILE|NAME", _TOKENIZER)],
    "eos": [Flag("ID|TOKEN|auto|none", "what ends a record's text; 'auto' is the tokenizer's EOS.", _token)],
    "chat_template": [
        Flag("FILE|none", "a Jinja template in place of the tokenizer's.", lambda text: text != "none" and text)
    ],
    "template_options": [
        Flag(
            "JSON",
            """variables for the chat template, such as '{"enable_thinking": false}'.""",
            partial(_json_object, "--template-options"),
        )
    ],
    "source": [Flag("SOURCE", "one text a line, or tables or records that hold both sides.")],
    "target": [Flag("TARGET", type=str | None)],
    "source_tokenizer": _SIDE,
    "target_tokenizer": _SIDE,
    "source_vocab": _VOCAB,
    "target_vocab": _VOCAB,
    "tokens field": [Flag("KEY[,KEY]", parse=lambda text: text.split(",") if "," in text else text)],
    "pairs fields": [Flag("SOURCE,TARGET[,KEY]", parse=lambda text: text.split(","))],
    "records fields": [Flag("NAME=TYPE[,OPTION=VALUE]", _TYPES, partial(_fields, "--field"), list[str], "field")],
    "annotations_or_lmdb": [Flag("ANNOTATIONS|FOLDER")],
    "alphabet": [
        Flag("CHARACTERS", "in the order of their ids; by default they are learnt from the labels."),
        Flag("STORE|FILE", "take the alphabet from a store, or a text or JSON file.", Path, name="alphabet_from"),
    ],
    "normalize": [Flag("NFC|NFD|NFKC|NFKD|none", parse=lambda text: None if text.lower() == "none" else text.upper())],
}
