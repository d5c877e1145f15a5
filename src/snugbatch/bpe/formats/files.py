"""Telling the formats apart, and getting their text to and from files."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugbatch.bpe.errors import UnsupportedTokenizerError
from snugbatch.bpe.formats import huggingface_reader, huggingface_writer, merges_vocab, subword_nmt, tiktoken
from snugbatch.bpe.formats.checks import FeatureError, MalformedError
from snugbatch.bpe.model import Model
from snugbatch.core import limits
from snugbatch.core.files import write_whole
from snugbatch.core.garbage import collector_paused
from snugbatch.core.problems import DataError
from snugbatch.inputs.jsontext import BrokenJsonError, parse_json
from snugbatch.inputs.text import read_text

FORMATS = ("huggingface", "merges_vocab", "subword-nmt", "tiktoken")

_NATIVE_NAME = "tokenizer.json"
_JSON_START = re.compile(r'\s*(\{\s*("[^"\n]*"\s*:|"[^"\n]*$|\}|$)|\[\s*[\[{"])')
_RANKS_START = re.compile(r"\s*[A-Za-z0-9+/]+==? +[0-9]+\s*\n")


@collector_paused()
def load(path: Path, *, pattern: str | None, special: Mapping[str, int] | None, bare: bool) -> Model:
    path = path / _NATIVE_NAME if path.is_dir() else path
    text = _text_of(path)
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
    is_json = suffixes[-1:] == [".json"] or _JSON_START.match(text)
    with faults_of(path):
        if not text.strip():
            raise MalformedError("the file is empty")
        if not is_json and (".tiktoken" in suffixes or _RANKS_START.match(text)):
            saved_pattern, saved_special = _tiktoken_settings(path)
            return tiktoken.read(text, pattern or saved_pattern, saved_special if special is None else special)
        if pattern is not None or special is not None:
            raise ValueError(f"split and special are for .tiktoken files, which lack them; {path} has its own")
        if not is_json:
            return subword_nmt.read(text)
        model = _from_document(parse_json(text), bare)
    return _with_roles_beside(model, path) if path.name == _NATIVE_NAME else model


def save(model: Model, path: Path, format: str, *, renumber: bool) -> None:
    if renumber and format != "merges_vocab":
        raise ValueError('renumber is for format="merges_vocab"; the other formats keep the ids')
    path = path / _NATIVE_NAME if path.is_dir() and format == "huggingface" else path
    try:
        if model.rewriting and format != "huggingface":
            raise ValueError("it cannot hold a normalizer, replaced spaces or a prefix space")
        if format == "tiktoken":
            ranks, settings = tiktoken.write(model)
            contents = {_settings_path(path): settings, path: ranks}
        elif format == "merges_vocab":
            contents = {path: merges_vocab.write(model, renumber=renumber)}
        else:
            contents = {path: (huggingface_writer if format == "huggingface" else subword_nmt).write(model)}
    except ValueError as error:
        raise ValueError(f"saving in the format {format!r} would change the encoding: {error}") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    for target, content in contents.items():
        write_whole(target, content.encode())


def check_format(format: str, split: str, unit: str, renumber: bool) -> None:
    """Raise unless a tokenizer that is yet to be trained with these options can be saved in the format."""
    fits, need = {
        "huggingface": (True, ""),
        "merges_vocab": ((split, unit, renumber) == ("none", "char", True), 'split="none", unit="char" and --renumber'),
        "subword-nmt": (False, "a tokenizer that was loaded from such codes"),
        "tiktoken": (unit == "byte", 'unit="byte"'),
    }[format]
    if not fits:
        raise ValueError(f"saving in the format {format!r} would change the encoding: it takes {need}")


@collector_paused()
def to_json(model: Model) -> str:
    """tokenizer.json, except for the origins that it cannot always hold: codes, and some merges_vocab.json."""
    if model.word_end:
        vocabulary = None if model.unknown_id is None else subword_nmt.vocabulary_of(model)
        return json.dumps({"codes": subword_nmt.write(model), "vocabulary": vocabulary, "unknown_id": model.unknown_id})
    try:
        return huggingface_writer.write(model)
    except ValueError:
        if model.rewriting:
            raise
        return merges_vocab.write(model)


@collector_paused()
def from_json(text: str) -> Model:
    with faults_of("<tokenizer>"):
        return _from_document(parse_json(text), bare=True)


def _from_document(document: Any, bare: bool) -> Model:
    if isinstance(document, dict) and "model" in document:
        return huggingface_reader.read(document, bare=bare)
    if isinstance(document, dict) and "merges" in document:
        return merges_vocab.read(document)
    if isinstance(document, dict) and isinstance(document.get("codes"), str):
        return subword_nmt.read_with_vocabulary(
            document["codes"], document.get("vocabulary"), document.get("unknown_id")
        )
    raise DataError(
        'this JSON is no tokenizer: tokenizer.json has the key "model", and merges_vocab.json "merges" and "vocab"'
    )


@contextmanager
def faults_of(file: Path | str) -> Iterator[None]:
    try:
        yield
    except BrokenJsonError as error:
        raise DataError.at(file, error.lines_in + 1, str(error)) from None
    except MalformedError as error:
        raise DataError.at(file, error.line, str(error)) from None
    except UnicodeEncodeError:
        raise DataError.at(file, None, "a token has a lone surrogate; get a sound copy of the file") from None
    except FeatureError as error:
        raise UnsupportedTokenizerError.at(file, None, f"snugbatch's encoder does not implement {error}") from None
    except DataError as error:
        raise error if error.problems else DataError.at(file, None, error.summary) from None


def _text_of(path: Path) -> str:
    return read_text(path, limit=limits.MAX_TOKENIZER_BYTES)


def _settings_path(path: Path) -> Path:
    return path.with_name(path.name + tiktoken.SETTINGS_SUFFIX)


def _tiktoken_settings(path: Path) -> tuple[str | None, dict[str, int]]:
    settings = _settings_path(path)
    if not settings.is_file():
        return None, {}
    with faults_of(settings):
        return tiktoken.read_settings(parse_json(_text_of(settings)))


def _with_roles_beside(model: Model, path: Path) -> Model:
    """A model's folder says in tokenizer_config.json which tokens end and pad a text."""
    config = {}
    with suppress(OSError, ValueError):
        config = parse_json(_text_of(path.with_name("tokenizer_config.json")))
    for role in ("eos", "pad") if isinstance(config, dict) else ():
        entry = config.get(f"{role}_token")
        name = entry.get("content") if isinstance(entry, dict) else entry
        roles: dict[str, Any] = {f"{role}_id": token.id for token in model.added if token.text == name}
        model = replace(model, **roles)
    return model
