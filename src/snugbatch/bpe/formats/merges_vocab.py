r"""merges_vocab.json: two maps to ids, whose keys are Python literals such as `b'\xe0\xb0\xa8'` and `(257, b' ')`.

A character needs no id to take part in a merge. The 256 ids after the highest are bytes, for those that are left over.
"""

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np

from snugbatch.bpe.formats.checks import MalformedError, by_id, checked_id, listed, merge_array
from snugbatch.bpe.model import Model
from snugbatch.bpe.splitting.patterns import SPLITS, UNSPLIT
from snugbatch.core import limits
from snugbatch.core.problems import quote, warn

_ESCAPE = r"""\\x[0-9a-fA-F]{2}|\\[nrt\\'"]"""
_CHARACTER = rf"""b'(?:{_ESCAPE}|[ -&(-\[\]-~]){{1,4}}'|b"(?:{_ESCAPE}|[ !#-\[\]-~]){{1,4}}\""""
_MERGE = re.compile(rf"\( *([0-9]{{1,9}}|{_CHARACTER}) *, *([0-9]{{1,9}}|{_CHARACTER}) *\)")

# The format's own numbering: the Telugu block, the full stop and the space; then the merges.
_CHARACTER_IDS = {0x0C00 + offset: offset for offset in range(127)} | {ord("."): 254, ord(" "): 255}
_FIRST_MERGE = 256


def read(document: dict[str, Any]) -> Model:
    for key in ("merges", "vocab"):
        if not isinstance(document.get(key), dict):
            raise MalformedError(f"{key} must be an object, not {quote(document.get(key))}")
    merge_keys = by_id(document["merges"], "merges")
    by_id(document["vocab"], "vocab")
    for key in document["vocab"].keys() & document["merges"].keys():
        if document["vocab"][key] != document["merges"][key]:
            raise MalformedError(f"{quote(key)} has one id in merges and another in vocab")
    keys = by_id(document["merges"] | document["vocab"], "vocab")
    texts = {id_: _character(key, "vocab") for id_, key in keys.items() if id_ not in merge_keys}
    alphabet = {ord(text.decode()): id_ for id_, text in texts.items()}
    if len(alphabet) < len(texts):
        raise MalformedError("vocab gives one character two ids")
    first_byte = max(keys, default=-1) + 1
    first_hidden = checked_id(first_byte + 256, "the last byte")
    hidden: list[bytes] = []
    lengths = {id_: len(text) for id_, text in texts.items()}
    merges: dict[tuple[int, int], int] = {}

    def symbol_of(part: str, key: str) -> int:
        if part.isdigit():
            if int(part) not in lengths or int(part) not in merge_keys:
                raise MalformedError(f"merges: {quote(key)} uses the id {part}, which no earlier merge has")
            return int(part)
        text = _character(part, "merges")
        symbol = alphabet.setdefault(ord(text.decode()), first_hidden + len(hidden))
        if symbol not in lengths:
            hidden.append(text)
            texts[symbol], lengths[symbol] = text, len(text)
        return symbol

    total = 0
    for id_, key in sorted(merge_keys.items()):
        if not (found := _MERGE.fullmatch(key)):
            raise MalformedError(f"merges: {quote(key)} is not a pair of characters or ids, such as (257, b'a')")
        left, right = symbol_of(found[1], key), symbol_of(found[2], key)
        if merges.setdefault((left, right), id_) != id_:
            raise MalformedError(f"merges: {quote(key)} repeats the merge with the id {merges[left, right]}")
        lengths[id_] = lengths[left] + lengths[right]
        if (total := total + lengths[id_]) > limits.MAX_TOKENIZER_BYTES:
            limit = limits.mebibytes(limits.MAX_TOKENIZER_BYTES)
            raise MalformedError(f"merges: at {quote(key)}, id {id_}, the tokens' texts pass the limit of {limit}")
    for (left, right), id_ in merges.items():
        texts[id_] = texts[left] + texts[right]
    tokens = {id_: text for id_, text in texts.items() if id_ < first_byte}
    # The format has no split. Cutting at line ends changes nothing unless a merge has one, and it is faster.
    crosses_lines = any(b"\n" in texts[id_] or b"\r" in texts[id_] for id_ in merge_keys)
    return Model(
        pattern=UNSPLIT if crosses_lines else SPLITS["none"],
        unit="char",
        tokens=listed(tokens | {first_byte + byte: bytes([byte]) for byte in range(256)}),
        alphabet=alphabet,
        merges=merge_array([(*pair, id_) for pair, id_ in merges.items()]),
        byte_ids=range(first_byte, first_byte + 256),
        hidden=hidden,
    )


def _character(literal: str, place: str) -> bytes:
    if re.fullmatch(_CHARACTER, literal):
        text = literal[2:-1].encode().decode("unicode_escape").encode("latin-1")
        character = text.decode(errors="ignore")
        if len(character) == 1 and character.encode() == text:
            return text
    raise MalformedError(f"{place}: {quote(literal)} is not one character's UTF-8 as a bytes literal, such as b'a'")


def write(model: Model, *, renumber: bool = False) -> str:
    _check_merges(model)
    if renumber:
        model = _renumbered(model)
    results = model.merges[:, 2]
    size = len(model.tokens)
    if (
        model.added
        or list(model.byte_ids) != list(range(size - 256, size))
        or (size > 256 and model.tokens[size - 257] is None)
        or (np.diff(results) <= 0).any()
        or set(model.alphabet.values()) & set(model.byte_ids)
        or sum(token is not None for token in model.tokens) + len(model.hidden)
        != len(model.alphabet) + len(results) + 256
    ):
        raise ValueError("its ids are laid out differently; pass renumber=True (--renumber) to let them change")
    parts: dict[int, bytes | int] = {symbol: chr(code).encode() for code, symbol in model.alphabet.items()}
    vocab = {repr(text): symbol for symbol, text in parts.items() if symbol < size}
    merges = {repr((parts.get(left, left), parts.get(right, right))): id_ for left, right, id_ in model.merges.tolist()}
    return json.dumps({"merges": merges, "vocab": merges | vocab})


def _check_merges(model: Model) -> None:
    if model.unit != "char" or model.pattern not in (SPLITS["none"], UNSPLIT) or model.whole_words:
        raise ValueError(
            'it merges characters across spaces, so it takes a tokenizer with split="none" and unit="char"'
        )
    if any(not token.special for token in model.added):
        raise ValueError("it has no added tokens")
    texts = model.symbols
    made = set(model.alphabet.values())
    for left, right, result in model.merges.tolist():
        if left not in made or right not in made or result in made:
            raise ValueError(f"it applies each merge once, in order, and {quote(texts[result])} is made out of order")
        if model.pattern != UNSPLIT and (b"\n" in texts[result] or b"\r" in texts[result]):
            raise ValueError(f"it would merge {quote(texts[result])} across the end of a line")
        made.add(result)


def _renumbered(model: Model) -> Model:
    if model.added:
        warn(f"merges_vocab.json has no special tokens, so {quote([token.text for token in model.added])} are left out")
    texts = model.symbols
    first_byte = _FIRST_MERGE + len(model.merges)
    without_id = [code for code in model.alphabet if code not in _CHARACTER_IDS]
    alphabet = _CHARACTER_IDS | {code: symbol for symbol, code in enumerate(without_id, first_byte + 256)}
    symbols = np.full(len(texts), -1, np.int32)
    symbols[list(model.alphabet.values())] = [alphabet[code] for code in model.alphabet]
    symbols[model.merges[:, 2]] = np.arange(_FIRST_MERGE, first_byte)
    characters = listed({id_: chr(code).encode() for code, id_ in _CHARACTER_IDS.items()})
    return replace(
        model,
        tokens=[
            *characters,
            *(texts[result] for result in model.merges[:, 2]),
            *(bytes([byte]) for byte in range(256)),
        ],
        alphabet=alphabet,
        merges=symbols[model.merges],
        byte_ids=range(first_byte, first_byte + 256),
        hidden=[chr(code).encode() for code in without_id],
        added=(),
    )
