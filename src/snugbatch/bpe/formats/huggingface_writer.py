"""Writing tokenizer.json."""

import json
from typing import Any

from snugbatch.bpe.formats.huggingface_reader import VERSION
from snugbatch.bpe.model import Model
from snugbatch.bpe.names import BYTE_NAME, byte_name, name_of
from snugbatch.bpe.splitting.patterns import DIGITS_THEN_GPT2, SPLITS, UNSPLIT
from snugbatch.core.problems import quote


def write(model: Model) -> str:
    if model.word_end:
        raise ValueError(
            "subword-nmt keeps a character that its codes lack, and tokenizer.json cannot do that at the end of a word"
        )
    names = _names(model)
    ids: dict[str, int] = {}
    for id_, name in names.items():
        if ids.setdefault(name, id_) != id_:
            raise ValueError(
                f"the ids {ids[name]} and {id_} both spell {quote(name)}, and it has one id for a spelling"
            )
    hidden_ids = [model.byte_ids[text[0]] for text in model.hidden]
    symbols = names | {symbol: names[id_] for symbol, id_ in enumerate(hidden_ids, len(model.tokens))}
    fallback = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    document = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {
                "id": token.id,
                "content": token.text,
                "single_word": False,
                "lstrip": token.takes_space_before,
                "rstrip": token.takes_space_after,
                "normalized": token.second_pass,
                "special": token.special,
            }
            for token in model.added
        ],
        "normalizer": None,
        "pre_tokenizer": _pre_tokenizer(model),
        "post_processor": None,
        "decoder": _byte_level(True) if model.unit == "byte" else fallback if model.byte_ids else {"type": "Fuse"},
        "model": {
            "type": "BPE",
            "snugbatch": {"version": VERSION, "eos_id": model.eos_id, "pad_id": model.pad_id},
            "dropout": None,
            "unk_token": None if model.unknown_id is None else names[model.unknown_id],
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": False,
            "byte_fallback": bool(model.byte_ids),
            "ignore_merges": model.whole_words,
            "vocab": ids,
            "merges": [(symbols[left], symbols[right]) for left, right, _ in model.merges.tolist()],
        },
    }
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")) + "\n"


def _names(model: Model) -> dict[int, str]:
    odd: dict[int, str | None] = {token.id: token.text for token in model.added}
    ordinary = set(model.alphabet.values())
    odd |= {id_: byte_name(byte) for byte, id_ in enumerate(model.byte_ids) if id_ not in ordinary}
    odd |= model.odd_names
    for text in model.hidden:
        if len(text) > 1:
            raise ValueError(f"{quote(text.decode())} takes part in merges but has no id, which it cannot express")
        odd[model.byte_ids[text[0]]] = text.decode()  # The character takes its byte's id, which comes to the same.
    names = {}
    for id_, token in enumerate(model.tokens):
        if token is not None and (name := odd[id_] if id_ in odd else name_of(token, model.unit)) is not None:
            if model.byte_ids and id_ not in odd and BYTE_NAME.fullmatch(name):
                raise ValueError(f"the token {quote(name)} would be taken for a byte")
            names[id_] = name
    return names


def _pre_tokenizer(model: Model) -> dict[str, Any] | None:
    split = {"type": "Split", "pattern": {"Regex": model.pattern}, "behavior": "Isolated", "invert": False}
    if model.unit == "char":
        return None if model.pattern == UNSPLIT else split
    if model.pattern in (SPLITS["gpt2"], UNSPLIT):
        return _byte_level(model.pattern != UNSPLIT)
    digits = model.pattern == DIGITS_THEN_GPT2
    first = {"type": "Digits", "individual_digits": True} if digits else split
    return {"type": "Sequence", "pretokenizers": [first, _byte_level(digits)]}


def _byte_level(use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
