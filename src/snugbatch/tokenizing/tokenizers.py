"""From whatever was given as `tokenizer=` to an encoder, and to the conventions of its model."""

import errno
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from snugbatch.bpe.encoding import rewrites_text
from snugbatch.bpe.errors import UnsupportedTokenizerError
from snugbatch.bpe.model import AddedToken, eos_among
from snugbatch.bpe.tokenizer import Tokenizer
from snugbatch.core.extras import require
from snugbatch.core.garbage import collector_paused
from snugbatch.core.limits import MAX_TOKENIZER_BYTES
from snugbatch.core.problems import DataError, quote, warn
from snugbatch.inputs.text import read_text
from snugbatch.tokenizing.encoders import BytesEncoder, Encoder, HuggingFaceEncoder, OwnEncoder, PythonEncoder

_FILE_SUFFIXES = (".json", ".tiktoken", ".bpe", ".codes", ".txt", ".model")


@dataclass(frozen=True)
class Conventions:
    """What a model expects around its text. All of it is plain JSON."""

    eos_id: int | None = None
    pad_id: int | None = None
    #: The special tokens that the tokenizer puts before and after any text, such as Llama's BOS.
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    chat_template: str | None = None
    #: "bos_token", "eos_token" and the like, which chat templates name.
    named_tokens: Mapping[str, str] = field(default_factory=dict)
    #: The chat template for records with tools, where that is another one.
    tool_template: str | None = None
    #: What parts a pair of texts, if it takes pairs, and the token type from there on, if its model has types.
    between: tuple[int, ...] = ()
    second_type: int = 0


class StoredTokenizer(NamedTuple):
    """The tokenizer of another store."""

    encoder: Encoder
    conventions: Conventions


@collector_paused()
def open_tokenizer(given: Any, *, as_target: bool = False) -> tuple[Encoder, Conventions]:
    """`"bytes"`, a `Tokenizer`, a file, a model's folder or name, or a tokenizer of transformers or tokenizers.

    `as_target` gives the ids of transformers' `text_target=`, which differ in a model for translation.
    """
    if isinstance(given, StoredTokenizer):
        return given
    if isinstance(given, Tokenizer):
        return _own(given)
    if isinstance(given, str) and given == "bytes":
        return BytesEncoder(), Conventions()
    if isinstance(given, str | os.PathLike):
        return _from_name(given, as_target)
    if hasattr(given, "special_tokens_map") and hasattr(given, "get_vocab"):
        return _from_transformers(given, as_target)
    if hasattr(given, "to_str") and hasattr(given, "encode_batch"):
        return _from_tokenizers(given)
    raise TypeError(
        f"tokenizer must be 'bytes', a Tokenizer, a path, or a Hugging Face tokenizer or model name, not {quote(given)}"
    )


def _own(tokenizer: Tokenizer) -> tuple[Encoder, Conventions]:
    encoder = OwnEncoder(tokenizer)
    ids = {"eos_token": tokenizer.eos_id, "pad_token": tokenizer.pad_id}
    named = {name: tokenizer.decode([token_id]) for name, token_id in ids.items() if token_id is not None}
    return encoder, Conventions(tokenizer.eos_id, tokenizer.pad_id, named_tokens=named)


def _from_name(name: str | os.PathLike[str], as_target: bool) -> tuple[Encoder, Conventions]:
    path = Path(name).expanduser()
    if path.is_file():
        return _from_file(path, as_target)
    if (path / "tokenizer.json").is_file() and not (path / "tokenizer_config.json").exists():
        return _from_file(path / "tokenizer.json", as_target)
    is_model_name = isinstance(name, str) and not name.startswith(("/", ".", "~")) and name.count("/") < 2
    if not path.is_dir() and (not is_model_name or path.suffix.lower() in _FILE_SUFFIXES):
        raise FileNotFoundError(errno.ENOENT, "there is no such tokenizer file or folder", str(name))
    transformers = require("transformers", extra="hf", purpose=f"The tokenizer {quote(str(name))}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(str(path), trust_remote_code=False)
    except Exception as error:  # noqa: BLE001 - The library raises plain `Exception`s too.
        cause = str(error).strip().partition("\n")[0]
        raise DataError.at(path, None, f"is no tokenizer file, and transformers cannot load it ({cause})") from None
    return _from_transformers(tokenizer, as_target)


def _from_file(path: Path, as_target: bool) -> tuple[Encoder, Conventions]:
    own = None
    with suppress(UnsupportedTokenizerError):
        own = Tokenizer.load(path)
    if own is None or rewrites_text(own):
        encoder, conventions = _from_tokenizers(_backend(read_text(path, limit=MAX_TOKENIZER_BYTES), path), own)
    else:
        encoder, conventions = _own(own)
    if path.name != "tokenizer.json" or not (config := path.with_name("tokenizer_config.json")).is_file():
        return encoder, conventions
    try:
        settings = dict(json.loads(read_text(config, limit=MAX_TOKENIZER_BYTES)))
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError.at(config, getattr(error, "lineno", None), f"is not a JSON object ({error}); mend it") from None
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    if found := {name: read_text(file) for name in files if (file := path.parent / files[name]).is_file()}:
        settings["chat_template"] = templates_in(settings) | found
    if as_target:
        conventions = _in_target_language(encoder, conventions, settings)
    return encoder, _configured(encoder, conventions, settings)


def _from_transformers(tokenizer: Any, as_target: bool) -> tuple[Encoder, Conventions]:
    if hasattr(getattr(tokenizer, "backend_tokenizer", None), "to_str"):
        encoder, conventions = _from_tokenizers(tokenizer.backend_tokenizer)
    else:
        _say_slower("snugbatch's encoder needs a tokenizer.json, and there is none")
        encoder = PythonEncoder(tokenizer.get_vocab(), tokenizer)
        conventions = _around(tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a"))
    if as_target and getattr(tokenizer, "tgt_lang", "") is not None:  # Without one, it is set to its side's language.
        encoder, conventions = _for_targets(tokenizer, encoder, conventions)
    if "token_type_ids" not in getattr(tokenizer, "model_input_names", ()):  # As in DistilBERT.
        conventions = replace(conventions, second_type=0)
    settings = {**tokenizer.special_tokens_map, "chat_template": getattr(tokenizer, "chat_template", None)}
    return encoder, _configured(encoder, conventions, settings)


def _for_targets(tokenizer: Any, encoder: Encoder, conventions: Conventions) -> tuple[Encoder, Conventions]:
    if isinstance(encoder, PythonEncoder):  # Marian splits each side in its own way.
        own = getattr(tokenizer, "separate_vocabs", False)
        encoder = PythonEncoder(tokenizer.target_encoder if own else tokenizer.get_vocab(), tokenizer, as_target=True)
    bare, framed = (tokenizer(text_target="a", add_special_tokens=added)["input_ids"] for added in (False, True))
    if framed == [*conventions.prefix, *bare, *conventions.suffix]:
        return encoder, conventions
    around = _around(bare, framed)
    return encoder, replace(conventions, prefix=around.prefix, suffix=around.suffix)


def _in_target_language(encoder: Encoder, conventions: Conventions, settings: Mapping[str, Any]) -> Conventions:
    """A saved `tokenizer.json` puts the code of the source's language round a text."""
    source, target = (encoder.token_id(str(settings.get(name))) for name in ("src_lang", "tgt_lang"))
    if not settings.get("tgt_lang") or target is None:
        return conventions
    prefix, suffix = (
        tuple(target if i == source else i for i in ids) for ids in (conventions.prefix, conventions.suffix)
    )
    return replace(conventions, prefix=prefix, suffix=suffix)


def _backend(definition: str, path: Path | None = None) -> Any:
    """A new tokenizer of the tokenizers library, which neither truncates, pads nor drops merges."""
    tokenizers = require("tokenizers", extra="hf", purpose="This tokenizer")
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # noqa: BLE001 - The library raises nothing narrower.
        raise DataError.at(path or "the tokenizer", None, f"tokenizers cannot load it either ({error})") from None
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend


def _from_tokenizers(backend: Any, own: Tokenizer | None = None) -> tuple[Encoder, Conventions]:
    """Our encoder, which may be at hand as `own`, if it gives the same ids once the later steps are set apart."""
    if backend.truncation or backend.padding or getattr(backend.model, "dropout", None):
        backend = _backend(backend.to_str())  # The user's own must stay as it is.
    bare = backend.encode("a", add_special_tokens=False)
    framed = bare if backend.post_processor is None else backend.post_processor.process(bare)
    conventions = _for_pairs(
        _around(bare.ids, framed.ids, framed.special_tokens_mask), bare.ids, backend.encode("a", "a")
    )
    try:
        own = own or Tokenizer.from_json(backend.to_str())
    except DataError as error:
        # Hugging Face's library has loaded it, so whatever we object to is no fault of the file.
        _say_slower(error.problems[0].message)
        backend = _backend(backend.to_str())
        backend.post_processor = None
        added = [AddedToken(token.content, number) for number, token in backend.get_added_tokens_decoder().items()]
        conventions = replace(conventions, eos_id=eos_among(added))
        return HuggingFaceEncoder(json.dumps(json.loads(backend.to_str()), ensure_ascii=False)), conventions
    encoder, roles = _own(own)
    return encoder, replace(conventions, eos_id=roles.eos_id, pad_id=roles.pad_id, named_tokens=roles.named_tokens)


def _say_slower(cause: str) -> None:
    warn(f"{cause}, so Hugging Face's runs this tokenizer: the ids are the same, and a build is several times slower")


def _around(bare: list[int], framed: list[int], is_added: list[int] | None = None) -> Conventions:
    """`framed` is `bare` with the tokenizer's special tokens around it."""
    places = (i for i in range(len(framed)) if framed[i : i + len(bare)] == bare and not (is_added and is_added[i]))
    start = next(places, len(framed))
    return Conventions(prefix=tuple(framed[:start]), suffix=tuple(framed[start + len(bare) :]))


def _for_pairs(conventions: Conventions, bare: list[int], pair: Any) -> Conventions:
    """`pair` is the encoding of a text with itself. Only BERT's form is known, with any tokens between the two."""
    head, tail = [*conventions.prefix, *bare], [*bare, *conventions.suffix]
    between, second_type = pair.ids[len(head) : len(pair.ids) - len(tail)], max(pair.type_ids, default=0)
    types = [0] * len(head + between) + [second_type] * len(tail)
    if (pair.ids, pair.type_ids) != (head + between + tail, types):
        return conventions
    return replace(conventions, between=tuple(between), second_type=second_type)


def _configured(encoder: Encoder, conventions: Conventions, settings: Mapping[str, Any]) -> Conventions:
    """With what `tokenizer_config.json` says."""
    named = dict(conventions.named_tokens)
    for name, token in settings.items():
        text = token.get("content") if isinstance(token, Mapping) else token
        if name.endswith("_token") and isinstance(text, str):
            named[name] = text
    eos_id, pad_id = (encoder.token_id(named[name]) if name in named else None for name in ("eos_token", "pad_token"))
    templates = templates_in(settings)
    conventions = replace(conventions, chat_template=templates.get("default"), tool_template=templates.get("tool_use"))
    return replace(conventions, eos_id=eos_id, pad_id=pad_id, named_tokens=named)


def templates_in(settings: Mapping[str, Any]) -> dict[Any, str]:
    """The chat templates by name."""
    given = settings.get("chat_template")
    if isinstance(given, list):
        given = {entry.get("name"): entry.get("template") for entry in given if isinstance(entry, Mapping)}
    named = given if isinstance(given, Mapping) else {"default": given}
    return {name: template for name, template in named.items() if isinstance(template, str)}
