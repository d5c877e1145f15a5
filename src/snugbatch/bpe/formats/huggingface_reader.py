"""Reading tokenizer.json. Whatever could make Hugging Face's library give other ids is refused by name."""

import json
from contextlib import suppress
from typing import Any, TypeVar

from snugbatch.bpe.formats import huggingface_writer, subword_nmt
from snugbatch.bpe.formats.checks import (
    FeatureError,
    MalformedError,
    by_id,
    checked_id,
    checked_pattern,
    listed,
    merge_array,
)
from snugbatch.bpe.formats.huggingface_writer import VERSION
from snugbatch.bpe.model import AddedToken, Model, Unit, eos_among, pad_among
from snugbatch.bpe.names import BYTE_NAME, byte_name, bytes_named, name_of
from snugbatch.bpe.splitting.patterns import DIGITS_THEN_GPT2, SPLITS, UNSPLIT
from snugbatch.core.problems import quote
from snugbatch.core.types import Array

T = TypeVar("T")

_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "a whole number"}
_BARE = "load it with bare=True (--bare) for the ids of the text alone"


def read(document: dict[str, Any], *, bare: bool) -> Model:
    model = _field(document, "model", dict)
    notes = _field(model, "snugbatch", dict, {}, "model")
    if _field(notes, "version", int, VERSION, "model.snugbatch") > VERSION:
        raise FeatureError(f"version {quote(notes['version'])} of snugbatch's format; upgrade snugbatch")
    if model.get("end_of_word_suffix") == " " and (codes := _saved_codes(document)):
        return codes
    _check_features(document, model, bare)
    pattern, unit = _split(document)
    ids = _field(model, "vocab", dict, place="model")
    names = by_id(ids, "model.vocab")
    added = _added(document, ids, names)
    try:
        tokens, odd_names = _texts(names, unit, model, added)
    except UnicodeEncodeError as error:
        raise MalformedError(f"the token {quote(error.object)} has a lone surrogate") from None
    if unit == "byte":
        alphabet = {byte: ids[name] for byte in range(256) if (name := name_of(bytes([byte]), unit)) in ids}
    else:
        alphabet = {ord(name): id_ for name, id_ in ids.items() if len(name) == 1}
    byte_ids, unknown_id = ([], None) if unit == "byte" and len(alphabet) == 256 else _for_the_rest(model, ids, unit)
    roles = {"eos_id": eos_among(added), "pad_id": pad_among(added)}
    roles |= {role: notes[role] for role in roles if role in notes}
    for role, id_ in roles.items():
        if id_ is not None and checked_id(id_, f"model.snugbatch.{role}") not in tokens:
            raise MalformedError(f"model.snugbatch.{role} is {id_}, which no token has")
    return Model(
        pattern=pattern,
        unit=unit,
        tokens=listed(tokens),
        alphabet=alphabet,
        merges=_merges(_field(model, "merges", list, place="model"), ids),
        byte_ids=byte_ids,
        unknown_id=unknown_id,
        added=added,
        eos_id=roles["eos_id"],
        pad_id=roles["pad_id"],
        whole_words=_field(model, "ignore_merges", bool, False, "model"),
        odd_names=odd_names,
    )


def _saved_codes(document: dict[str, Any]) -> Model | None:
    """subword-nmt's codes, if the document is just what saving them gives."""
    with suppress(AttributeError, KeyError, TypeError, ValueError, MalformedError):
        lines = [f"{left} {right.replace(' ', '</w>')}" for left, right in document["model"]["merges"]]
        codes = subword_nmt.read("\n".join(["#version: 0.2", *lines]))
        saved = json.loads(huggingface_writer.write(codes))
        if saved == document | {"model": document["model"] | {"snugbatch": saved["model"]["snugbatch"]}}:
            return codes
    return None


def _field(owner: Any, key: str, kind: type[T], default: T | None = None, place: str = "") -> T:
    if not isinstance(owner, dict):
        raise MalformedError(f"{place} must be an object, not {quote(owner)}")
    value = default if owner.get(key) is None else owner[key]
    if type(value) is not kind:
        raise MalformedError(f"{place}{'.' if place else ''}{key} must be {_KINDS[kind]}, not {quote(value)}")
    return value


def _steps(owner: dict[str, Any], key: str, list_key: str) -> list[dict[str, Any]]:
    """The steps of a stage, with sequences flattened."""
    if owner.get(key) is None:
        return []
    if _field(owner[key], "type", str, place=key) != "Sequence":
        return [owner[key]]
    inner = _field(owner[key], list_key, list, place=key)
    return [step for part in inner for step in _steps({key: part}, key, list_key)]


def _check_features(document: dict[str, Any], model: dict[str, Any], bare: bool) -> None:
    guess = "BPE" if "merges" in model else "Unigram" if isinstance(model.get("vocab"), list) else "WordPiece"
    if (kind := _field(model, "type", str, guess, "model")) != "BPE":
        raise FeatureError(f"the model type {quote(kind)}")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise FeatureError(f"the option {option} = {quote(model[option])}")
    if normalizers := _steps(document, "normalizer", "normalizers"):
        raise FeatureError(f"the normalizer {_kinds(normalizers)}")
    for step in _steps(document, "decoder", "decoders"):
        if step["type"] not in ("ByteLevel", "ByteFallback", "Fuse"):
            raise FeatureError(f"the decoder {quote(step['type'])}")
    if bare:
        return
    for option in ("truncation", "padding"):
        if document.get(option) is not None:
            raise FeatureError(f"{option}; {_BARE}")
    for step in _steps(document, "post_processor", "processors"):
        template = _field(step, "single", list, [], "post_processor")
        adds_nothing = len(template) == 1 and isinstance(template[0], dict) and "Sequence" in template[0]
        if step["type"] != "ByteLevel" and not adds_nothing:
            raise FeatureError(f"the post_processor {quote(step['type'])}, which puts ids around each text; {_BARE}")


def _kinds(steps: list[dict[str, Any]]) -> str:
    return " then ".join(quote(step["type"]) for step in steps[:8])


def _split(document: dict[str, Any]) -> tuple[str, Unit]:
    steps = _steps(document, "pre_tokenizer", "pretokenizers")
    unit: Unit = "byte" if steps and steps[-1]["type"] == "ByteLevel" else "char"
    cutters = steps[:-1] if unit == "byte" else steps
    if unit == "byte" and _field(steps[-1], "add_prefix_space", bool, place="pre_tokenizer"):
        raise FeatureError("the pre_tokenizer option add_prefix_space")
    if unit == "byte" and _field(steps[-1], "use_regex", bool, True, "pre_tokenizer"):
        if not cutters:
            return SPLITS["gpt2"], unit
        if cutters == [{"type": "Digits", "individual_digits": True}]:
            return DIGITS_THEN_GPT2, unit
    elif not cutters:
        return UNSPLIT, unit
    elif len(cutters) == 1 and cutters[0]["type"] == "Split":
        return _pattern(cutters[0]), unit
    raise FeatureError(f"the pre_tokenizer {_kinds(steps)}")


def _pattern(step: dict[str, Any]) -> str:
    behavior, inverted = step.get("behavior"), _field(step, "invert", bool, False, "pre_tokenizer")
    # Accepted patterns match all text, so removing what they do not match removes nothing.
    if behavior != "Isolated" and (behavior, inverted) != ("Removed", True):
        raise FeatureError(f"the pre_tokenizer 'Split' with the behavior {quote(behavior)}")
    pattern = _field(step, "pattern", dict, place="pre_tokenizer")
    if "Regex" not in pattern:
        raise FeatureError(f"the pre_tokenizer 'Split' at {quote(pattern)}")
    return checked_pattern(_field(pattern, "Regex", str, place="pre_tokenizer.pattern"))


def _added(document: dict[str, Any], ids: dict[str, int], names: dict[int, str]) -> list[AddedToken]:
    added: dict[str, AddedToken] = {}
    next_id = len(ids)
    for number, entry in enumerate(_field(document, "added_tokens", list, [])):
        place = f"added_tokens[{number}]"
        text = _field(entry, "content", str, place=place)
        id_ = checked_id(entry.get("id"), place)
        special, before, after, normalized, single_word = (
            _field(entry, flag, bool, False, place)
            for flag in ("special", "lstrip", "rstrip", "normalized", "single_word")
        )
        if single_word:
            raise FeatureError(f"the option single_word of the added token {quote(text)}")
        if not text or text in added:
            raise MalformedError(f"{place}: the token {quote(text)} is {'listed twice' if text else 'empty'}")
        if names.get(id_, text) != text:
            raise MalformedError(f"{place}: {quote(names[id_])} and {quote(text)} both have the id {id_}")
        if id_ != ids.get(text, next_id):
            raise FeatureError(
                f"the id {id_} for the added token {quote(text)}, to which Hugging Face's library would give"
                f" {ids.get(text, next_id)}"
            )
        next_id += text not in ids
        added[text] = AddedToken(text, id_, special, before, after, second_pass=normalized)
    return list(added.values())


def _texts(
    names: dict[int, str], unit: Unit, model: dict[str, Any], added: list[AddedToken]
) -> tuple[dict[int, bytes], dict[int, str | None]]:
    tokens = {}
    odd_names: dict[int, str | None] = {}
    has_fallback = unit == "char" and _field(model, "byte_fallback", bool, False, "model")
    for id_, name in names.items():
        text = name.encode() if unit == "char" else bytes_named(name)
        if has_fallback and (byte := BYTE_NAME.fullmatch(name)):
            text, odd_names[id_] = bytes([int(byte[1], 16)]), name
        elif text is None:
            text, odd_names[id_] = name.encode(), name
        tokens[id_] = text
    for token in added:
        tokens[token.id], odd_names[token.id] = token.text.encode(), names.get(token.id)
    return tokens, odd_names


def _for_the_rest(model: dict[str, Any], ids: dict[str, int], unit: Unit) -> tuple[list[int], int | None]:
    """The byte ids or the unknown id, for what the alphabet lacks."""
    if _field(model, "byte_fallback", bool, False, "model"):
        # An ASCII character that has a token never falls back.
        byte_ids = [ids.get(byte_name(byte), ids.get(chr(byte), -1) if byte < 128 else -1) for byte in range(256)]
        if unit == "byte" or -1 in byte_ids:
            raise FeatureError("byte_fallback without a token for every byte")
        return byte_ids, None
    if model.get("unk_token") is None:
        return [], None
    if (name := _field(model, "unk_token", str, place="model")) not in ids:
        raise MalformedError(f"model.unk_token is {quote(name)}, which model.vocab lacks")
    if model.get("fuse_unk"):
        raise FeatureError("the option fuse_unk")
    return [], ids[name]


def _merges(entries: list[Any], ids: dict[str, int]) -> Array:
    merges: dict[tuple[int, int], tuple[int, int, int]] = {}
    for number, entry in enumerate(entries):
        if isinstance(entry, str) and entry.startswith("#version"):
            continue
        parts = entry.split(" ") if isinstance(entry, str) else entry
        if type(parts) is not list or len(parts) != 2 or not all(parts) or not type(parts[0]) is type(parts[1]) is str:
            raise MalformedError(f"model.merges[{number}] must be two tokens, not {quote(entry)}")
        left, right = parts
        try:
            pair = ids[left], ids[right]
            merges.pop(pair, None)  # Of two equal merges, the later counts.
            merges[pair] = (*pair, ids[left + right])
        except KeyError as error:
            place = f"model.merges[{number}], {quote(entry)},"
            raise MalformedError(f"{place} needs the token {quote(error.args[0])}, which model.vocab lacks") from None
    return merge_array(list(merges.values()))
