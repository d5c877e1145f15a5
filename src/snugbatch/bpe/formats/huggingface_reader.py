"""Reading tokenizer.json. Whatever could make Hugging Face's library give other ids is refused by name."""

import json
from contextlib import suppress
from dataclasses import replace
from itertools import chain, repeat
from operator import add
from typing import Any

import numpy as np

from snugbatch.bpe.encoder.rewriting import rewritten_text
from snugbatch.bpe.formats import huggingface_writer, subword_nmt
from snugbatch.bpe.formats.checks import (
    FeatureError,
    MalformedError,
    by_id,
    checked_id,
    listed,
    merge_array,
)
from snugbatch.bpe.formats.huggingface_stages import field_of, read_stages, steps_of
from snugbatch.bpe.formats.huggingface_writer import VERSION
from snugbatch.bpe.model import SPACE_MARK, AddedToken, Model, Rewrite, Rewriting, Unit, eos_among, pad_among
from snugbatch.bpe.names import BYTE_NAME, byte_name, name_of, texts_named
from snugbatch.core.problems import quote
from snugbatch.core.types import Array

_BARE = "load it with bare=True (--bare) for the ids of the text alone"


def read(document: dict[str, Any], *, bare: bool) -> Model:
    model = field_of(document, "model", dict)
    notes = field_of(model, "snugbatch", dict, {}, "model")
    if field_of(notes, "version", int, VERSION, "model.snugbatch") > VERSION:
        raise FeatureError(f"version {quote(notes['version'])} of snugbatch's format; upgrade snugbatch")
    if model.get("end_of_word_suffix") == " " and (codes := _saved_codes(document)):
        return codes
    _check_features(document, model, bare)
    pattern, unit, rewriting = read_stages(document)
    ids = field_of(model, "vocab", dict, place="model")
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
    read_model = Model(
        pattern=pattern,
        unit=unit,
        tokens=listed(tokens),
        alphabet=alphabet,
        merges=_merges(field_of(model, "merges", list, place="model"), ids),
        byte_ids=byte_ids,
        unknown_id=unknown_id,
        added=added,
        eos_id=roles["eos_id"],
        pad_id=roles["pad_id"],
        whole_words=field_of(model, "ignore_merges", bool, False, "model"),
        odd_names=odd_names,
        rewriting=rewriting,
    )
    return read_model if rewriting is None else _fitted_to(rewriting, read_model)


def _fitted_to(rewriting: Rewriting, model: Model) -> Model:
    """Where spaces are replaced by a mark, the model gets a space for that mark instead, and the text can stay."""
    for token in (token for token in model.added if token.second_pass):
        takes_blanks = token.takes_space_before or token.takes_space_after
        if (takes_blanks and rewriting.normalizer.spaces) or rewritten_text(
            Rewrite(nfc=True), token.text
        ) != token.text:
            raise FeatureError(f"the added token {quote(token.text)}, which the normalizer changes")
    if not rewriting.marks_spaces:
        return model
    if ord(SPACE_MARK) not in model.alphabet:
        raise FeatureError(f"a vocabulary without the token {SPACE_MARK!r}")
    mark, odd_names = SPACE_MARK.encode(), dict(model.odd_names)
    for id_, text in enumerate(model.tokens):
        if text and b" " in text and id_ not in odd_names:  # No text leads to it, and its name must not get a mark.
            odd_names[id_] = text.decode()
    tokens = [text and text.replace(mark, b" ") for text in model.tokens]
    alphabet = {**model.alphabet, ord(" "): model.alphabet[ord(SPACE_MARK)]}
    if model.whole_words and len(odd_names) > len(model.odd_names):
        raise FeatureError("ignore_merges with spaces in the vocabulary")
    return replace(model, tokens=tokens, alphabet=alphabet, odd_names=odd_names)


def _saved_codes(document: dict[str, Any]) -> Model | None:
    """subword-nmt's codes, if the document is just what saving them gives."""
    with suppress(AttributeError, KeyError, TypeError, ValueError, MalformedError):
        lines = [f"{left} {right.replace(' ', '</w>')}" for left, right in document["model"]["merges"]]
        codes = subword_nmt.read("\n".join(["#version: 0.2", *lines]))
        saved = json.loads(huggingface_writer.write(codes))
        if saved == document | {"model": document["model"] | {"snugbatch": saved["model"]["snugbatch"]}}:
            return codes
    return None


def _check_features(document: dict[str, Any], model: dict[str, Any], bare: bool) -> None:
    guess = "BPE" if "merges" in model else "Unigram" if isinstance(model.get("vocab"), list) else "WordPiece"
    if (kind := field_of(model, "type", str, guess, "model")) != "BPE":
        raise FeatureError(f"the model type {quote(kind)}")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise FeatureError(f"the option {option} = {quote(model[option])}")
    if bare:
        return
    for option in ("truncation", "padding"):
        if document.get(option) is not None:
            raise FeatureError(f"{option}; {_BARE}")
    for step in steps_of(document, "post_processor", "processors"):
        template = field_of(step, "single", list, [], "post_processor")
        adds_nothing = len(template) == 1 and isinstance(template[0], dict) and "Sequence" in template[0]
        if step["type"] != "ByteLevel" and not adds_nothing:
            raise FeatureError(f"the post_processor {quote(step['type'])}, which puts ids around each text; {_BARE}")


def _added(document: dict[str, Any], ids: dict[str, int], names: dict[int, str]) -> list[AddedToken]:
    added: dict[str, AddedToken] = {}
    next_id = len(ids)
    for number, entry in enumerate(field_of(document, "added_tokens", list, [])):
        place = f"added_tokens[{number}]"
        text = field_of(entry, "content", str, place=place)
        id_ = checked_id(entry.get("id"), place)
        special, before, after, normalized, single_word = (
            field_of(entry, flag, bool, False, place)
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
    texts = dict(zip(names, texts_named(names.values(), unit), strict=True))
    tokens = {id_: names[id_].encode() if text is None else text for id_, text in texts.items()}
    odd_names: dict[int, str | None] = {id_: names[id_] for id_, text in texts.items() if text is None}
    if unit == "char" and field_of(model, "byte_fallback", bool, False, "model"):
        for id_, name in names.items():
            if byte := BYTE_NAME.fullmatch(name):
                tokens[id_], odd_names[id_] = bytes([int(byte[1], 16)]), name
    for token in added:
        tokens[token.id], odd_names[token.id] = token.text.encode(), names.get(token.id)
    return tokens, odd_names


def _for_the_rest(model: dict[str, Any], ids: dict[str, int], unit: Unit) -> tuple[list[int], int | None]:
    """The byte ids or the unknown id, for what the alphabet lacks."""
    if field_of(model, "byte_fallback", bool, False, "model"):
        # An ASCII character that has a token never falls back.
        byte_ids = [ids.get(byte_name(byte), ids.get(chr(byte), -1) if byte < 128 else -1) for byte in range(256)]
        if unit == "byte" or -1 in byte_ids:
            raise FeatureError("byte_fallback without a token for every byte")
        return byte_ids, None
    if model.get("unk_token") is None:
        return [], None
    if (name := field_of(model, "unk_token", str, place="model")) not in ids:
        raise MalformedError(f"model.unk_token is {quote(name)}, which model.vocab lacks")
    if model.get("fuse_unk"):
        raise FeatureError("the option fuse_unk")
    return [], ids[name]


def _usual_merges(entries: list[Any], ids: dict[str, int]) -> Array | None:
    """All at once, if each is two tokens, written alike, and none comes twice."""
    kinds = set(map(type, entries))
    if kinds == {str} and set(map(str.count, entries, repeat(" "))) == {1}:
        parts = " ".join(entries).split(" ")
    elif kinds == {list} and set(map(len, entries)) == {2}:
        parts = list(chain.from_iterable(entries))
    else:
        return None
    try:
        pairs = np.fromiter(map(ids.__getitem__, parts), np.int32, len(parts))
        results = np.fromiter(map(ids.__getitem__, map(add, parts[::2], parts[1::2])), np.int32, len(entries))
    except (KeyError, TypeError):
        return None
    is_usual = all(parts) and "#version" not in "".join(parts[::2]) and np.diff(np.sort(pairs.view(np.int64))).all()
    return np.column_stack([pairs.reshape(-1, 2), results]) if is_usual else None


def _merges(entries: list[Any], ids: dict[str, int]) -> Array:
    if (usual := _usual_merges(entries, ids)) is not None:
        return usual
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
