"""subword-nmt's codes: one merge a line, with `</w>` for the end of a word.

The file gives no ids. Here the 256 bytes come first, then ASCII at the end of a word, then the other symbols as they
appear, so no character is unknown. A token that ends a word has a space at the end of its text.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from snugbatch.bpe.formats.checks import FeatureError, MalformedError, merge_array
from snugbatch.bpe.model import AddedToken, Model, eos_among, pad_among
from snugbatch.bpe.splitting.patterns import SEPARATED
from snugbatch.core import limits
from snugbatch.core.problems import DataError, quote

_MARK = "</w>"
_HEADER = "#version:"
_FIRST_TOKENS = [*(bytes([byte]) for byte in range(256)), *(bytes([byte]) + b" " for byte in range(128))]
_RESERVED = ("<pad>", "<unk>", "<eos>")


def read(text: str) -> Model:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if not _is_blank(line)]
    header = lines[0][1].strip() if lines else ""
    has_header = header.startswith(_HEADER)
    version = header.removeprefix(_HEADER).strip() if has_header else "0.1"
    if version not in ("0.1", "0.2"):
        raise FeatureError(f"version {quote(version)} of subword-nmt's codes")
    if version == "0.2" and "\nĠ" in text and _MARK not in text:
        raise FeatureError("a byte-level merges.txt, which lacks the ids; load the tokenizer.json of its model")
    symbols = {text: id_ for id_, text in enumerate(_FIRST_TOKENS)}
    merges: dict[tuple[int, int], int] = {}
    for number, line in lines[has_header:]:
        parts = _parts(line)
        if len(parts) != 2 and not (has_header or merges):
            raise DataError(
                f"this is no tokenizer.json, merges_vocab.json, subword-nmt codes or .tiktoken file: it starts with"
                f" {quote(line)}"
            )
        if len(parts) != 2 or "\r" in "".join(parts):
            raise MalformedError(f"a merge must be two symbols with a space between them, not {quote(line)}", number)
        left, right = parts
        if left.endswith(_MARK) or ((left + right).endswith(_MARK) and not right.endswith(_MARK)):
            raise MalformedError(f"the merge {quote(line)} has {_MARK}, the end of a word, inside a word", number)
        texts = [
            (part.removesuffix(_MARK) + " " * part.endswith(_MARK)).encode() for part in (left, right, left + right)
        ]
        first, second, result = (symbols.setdefault(text, len(symbols)) for text in texts)
        merges.setdefault((first, second), result)
        if len(symbols) > limits.MAX_VOCAB_SIZE // 4:
            raise MalformedError(
                f"the codes have more symbols than the limit of {limits.MAX_VOCAB_SIZE // 4:,}", number
            )
    # A word may end in any character, and if the mark is separate in any symbol.
    for stem in [text.decode().removesuffix(" ") for text in list(symbols)[len(_FIRST_TOKENS) :]]:
        if len(stem) == 1 or version == "0.1":
            symbols.setdefault(stem.encode(), len(symbols))
            symbols.setdefault(stem.encode() + b" ", len(symbols))
    return Model(
        pattern=SEPARATED,
        unit="char",
        tokens=list(symbols),
        alphabet=_alphabet(symbols),
        merges=merge_array([(*pair, result) for pair, result in merges.items()]),
        byte_ids=range(256),
        word_end="attached" if version == "0.2" else "separate",
    )


def _parts(line: str) -> list[str]:
    return [part for part in line.strip("\r").split(" ") if part]


def _is_blank(line: str) -> bool:
    """Other whitespace than the space can be a symbol."""
    return not line.strip() and len(_parts(line)) != 2


def write(model: Model) -> str:
    if not model.word_end:
        raise ValueError(
            "subword-nmt marks the end of each word and drops the spaces, while this tokenizer keeps them in its tokens"
        )
    texts = model.symbols
    lines = [f"{_HEADER} 0.2"] if model.word_end == "attached" else []
    lines += [
        f"{texts[left].decode()} {texts[right].decode().replace(' ', _MARK)}"
        for left, right, _ in model.merges.tolist()
    ]
    return "".join(f"{line}\n" for line in lines or [f"{_HEADER} 0.1"])


def with_vocabulary(model: Model, pieces: Sequence[str], unknown_id: int) -> Model:
    """The same codes with a vocabulary's ids: each piece, written as in `su@@ n`, has its position."""
    tokens = [(piece[:-2] if piece.endswith("@@") and len(piece) > 2 else piece + " ").encode() for piece in pieces]
    added = [AddedToken(piece, id_) for id_, piece in enumerate(pieces) if piece in _RESERVED or id_ == unknown_id]
    reserved = {token.id for token in added}
    symbols = {text: id_ for id_, text in reversed(list(enumerate(tokens))) if id_ not in reserved}
    old = model.symbols
    used = [old[symbol] for symbol in np.unique(model.merges).tolist()]
    stems = [text.removesuffix(b" ") for text in [*symbols, *used]]
    stems = [stem for stem in stems if model.word_end == "separate" or len(stem.decode()) == 1]
    wanted = [b" ", *used, *stems, *(stem + b" " for stem in stems)]
    hidden = sorted({text for text in wanted if text and text not in symbols})
    symbols |= {text: symbol for symbol, text in enumerate(hidden, len(tokens))}
    return replace(
        model,
        tokens=tokens,
        hidden=hidden,
        alphabet=_alphabet(symbols),
        merges=np.array([symbols.get(text, -1) for text in old], np.int32)[model.merges],
        byte_ids=(),
        unknown_id=unknown_id,
        added=added,
        eos_id=eos_among(added),
        pad_id=pad_among(added),
    )


def read_with_vocabulary(codes: str, pieces: Any, unknown_id: Any) -> Model:
    if pieces is None:
        return read(codes)
    if not isinstance(pieces, list) or not all(isinstance(piece, str) and piece for piece in pieces):
        raise MalformedError(f"the vocabulary must be a list of pieces, not {quote(pieces)}")
    if type(unknown_id) is not int or not 0 <= unknown_id < len(pieces) <= limits.MAX_VOCAB_SIZE:
        raise MalformedError(f"a vocabulary of {len(pieces):,} pieces cannot have the unknown id {quote(unknown_id)}")
    return with_vocabulary(read(codes), pieces, unknown_id)


def vocabulary_of(model: Model) -> list[str]:
    return [text[:-1].decode() if text.endswith(b" ") else text.decode() + "@@" for text in model.tokens if text]


def _alphabet(symbols: dict[bytes, int]) -> dict[int, int]:
    characters = ((text.decode(errors="ignore"), text, symbol) for text, symbol in symbols.items() if len(text) <= 4)
    return {ord(name): symbol for name, text, symbol in characters if len(name) == 1 and name.encode() == text}
