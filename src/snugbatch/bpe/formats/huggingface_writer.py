"""Writing tokenizer.json."""

import json
from typing import Any

from snugbatch.bpe.model import SPACE_MARK, Model
from snugbatch.bpe.names import BYTE_NAME, byte_name, names_of
from snugbatch.bpe.splitting.patterns import DIGITS_THEN_GPT2, SPLITS, UNSPLIT
from snugbatch.core.problems import quote

# Of the notes that snugbatch leaves under model.snugbatch, where Hugging Face's library passes over them.
VERSION = 1


def write(model: Model) -> str:
    if model.word_end:
        _check_codes(model)
    names = _names(model)
    ids = dict(zip(names.values(), names, strict=True))
    if len(ids) < len(names):
        id_, name = next((id_, name) for id_, name in names.items() if ids[name] != id_)
        raise ValueError(f"the ids {id_} and {ids[name]} both spell {quote(name)}, and it has one id for a spelling")
    hidden_ids = [model.byte_ids[text[0]] for text in model.hidden]
    symbols = names | {symbol: names[id_] for symbol, id_ in enumerate(hidden_ids, len(model.tokens))}
    lefts, rights = (map(symbols.__getitem__, column) for column in model.merges.T[:2].tolist())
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
        "decoder": _decoder(model),
        "model": {
            "type": "BPE",
            "snugbatch": {"version": VERSION, "eos_id": model.eos_id, "pad_id": model.pad_id},
            "dropout": None,
            "unk_token": None if model.unknown_id is None else names[model.unknown_id],
            "continuing_subword_prefix": None,
            "end_of_word_suffix": " " if model.word_end else None,
            "fuse_unk": False,
            "byte_fallback": bool(model.byte_ids),
            "ignore_merges": model.whole_words,
            "vocab": ids,
            "merges": list(zip(lefts, rights, strict=True)),
        },
    }
    document |= model.rewriting.saved if model.rewriting else {}
    return json.dumps(document, ensure_ascii=False, check_circular=False, separators=(",", ":")) + "\n"


def _check_codes(model: Model) -> None:
    if model.word_end == "separate" or not model.byte_ids:
        raise ValueError("it can hold subword-nmt's codes only if they are of version 0.2 and have no vocabulary")
    used: set[int] = set()
    for left, right, result in model.merges.tolist():
        if result in used:  # subword-nmt would finish this merge everywhere before it went back to the earlier one.
            raise ValueError(f"the codes use {quote(model.symbols[result].decode())} before the merge that makes it")
        if right == model.byte_ids[ord(" ")]:
            raise ValueError("the codes merge </w> by itself, which version 0.2 never does")
        used |= {left, right}


def _names(model: Model) -> dict[int, str]:
    odd: dict[int, str | None] = {token.id: token.text for token in model.added}
    ordinary = set(model.alphabet.values())
    odd |= {id_: byte_name(byte) for byte, id_ in enumerate(model.byte_ids) if id_ not in ordinary}
    odd |= model.odd_names
    if model.word_end:  # The mark falls back with an unknown character that it is attached to.
        odd |= {model.byte_ids[ord(" ")]: byte_name(ord(" "))}
    for text in model.hidden:
        if len(text) > 1:
            raise ValueError(f"{quote(text.decode())} takes part in merges but has no id, which it cannot express")
        odd[model.byte_ids[text[0]]] = text.decode()  # The character takes its byte's id, which comes to the same.
    texts = list(model.tokens)
    odd = {id_: name for id_, name in odd.items() if texts[id_] is not None}
    for id_ in odd:
        texts[id_] = None
    plain = names_of([text or b"" for text in texts], model.unit)
    if model.byte_ids and (name := next(filter(BYTE_NAME.fullmatch, plain), None)):
        raise ValueError(f"the token {quote(name)} would be taken for a byte")
    if model.marks_spaces:
        plain = [name.replace(" ", SPACE_MARK) for name in plain]
    names = dict(enumerate(plain))
    for id_ in [id_ for id_, text in enumerate(texts) if text is None]:
        if (name := odd.get(id_)) is None:
            del names[id_]
        else:
            names[id_] = name
    return names


def _pre_tokenizer(model: Model) -> dict[str, Any] | None:
    split = {"type": "Split", "pattern": {"Regex": model.pattern}, "behavior": "Isolated", "invert": False}
    if model.word_end:
        return split | {"pattern": {"Regex": r"[ \r\n]+"}, "behavior": "Removed"}
    if model.unit == "char":
        return None if model.pattern == UNSPLIT else split
    if model.pattern in (SPLITS["gpt2"], UNSPLIT):
        return _byte_level(model.pattern != UNSPLIT)
    digits = model.pattern == DIGITS_THEN_GPT2
    first = {"type": "Digits", "individual_digits": True} if digits else split
    return {"type": "Sequence", "pretokenizers": [first, _byte_level(digits)]}


def _decoder(model: Model) -> dict[str, Any]:
    if model.unit == "byte":
        return _byte_level(True)
    steps: list[dict[str, Any]] = [{"type": "ByteFallback"}, {"type": "Fuse"}] if model.byte_ids else [{"type": "Fuse"}]
    if model.word_end:
        steps.append({"type": "Replace", "pattern": {"Regex": r" \z"}, "content": ""})
    return {"type": "Sequence", "decoders": steps}


def _byte_level(use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
