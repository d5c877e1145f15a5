"""What one record holds: text, ids, a prompt with its completion, or a conversation."""

import json
import numbers
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from snugbatch.core.problems import BadRecordError, encodable, quote
from snugbatch.core.types import Array
from snugbatch.fields.contents import Completion, Content, Conversation
from snugbatch.fields.marks import IGNORED, marked
from snugbatch.inputs.blocks import find_field

#: A record is read from the first of these that it has.
USUAL_FIELDS = ("tokens", "input_ids", "messages", "prompt", "text")
#: Beside "input_ids", each of these says with 1 and 0 which tokens are trained on.
LOSS_MASK_FIELDS = ("loss_mask", "completion_mask", "assistant_masks")
_LARGEST_ID = 2**63 - 1


def read_record(record: Any, field: str | None) -> Content:
    if not isinstance(record, Mapping):
        if field is not None and not isinstance(record, str):
            raise BadRecordError(f"{quote(record)} has no fields, so no {quote(field)}; leave field (--field) out")
        return _read_value(record, "the record", None)

    def get(name: str) -> Any:
        key = name if name in record else find_field(list(record), name)
        return None if key is None else record[key]

    for name in USUAL_FIELDS if field is None else (field,):
        if (value := get(name)) is None:
            continue
        if name == "input_ids":
            return _read_input_ids(value, get)
        if name == "tokens" and field is None and not _may_be_ids(value) and get("text") is not None:
            raise BadRecordError(
                f"'tokens' is {quote(value)}, not token ids; to read 'text' instead, pass field='text' (--field text)"
            )
        if name != "prompt" or field is not None:
            return _read_value(value, quote(name), get("tools"))
        if (completion := get("completion")) is not None:
            return _read_completion(value, completion, get("tools"))
    found = ", ".join(quote(key) + " (null)" * (value is None) for key, value in list(record.items())[:20]) or "none"
    if field is not None:
        raise BadRecordError(f"the field {quote(field)} is missing; the fields found are {found}")
    raise BadRecordError(
        "the record has no 'text', 'tokens', 'input_ids', 'messages', or 'prompt' with 'completion'; the fields"
        f" found are {found}; name the one to use with field= (--field)"
    )


def _may_be_ids(value: Any) -> bool:
    """Corpora often keep a count of tokens, or a list of words, beside their text."""
    has_words = isinstance(value, list | tuple) and bool(value) and isinstance(value[0], str)
    return not (has_words or isinstance(value, numbers.Number))


def _read_value(value: Any, name: str, tools: Any) -> Content:
    if isinstance(value, str):
        if not value:
            raise BadRecordError(f"{name} is empty; remove the record")
        return encodable(value, name)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return Conversation(list(value), _read_tools(tools))
    ids = _whole_numbers(value, name, "text or a list of token ids")
    return ids - (ids < 0)


def _read_completion(prompt: Any, completion: Any, tools: Any) -> Content:
    if isinstance(prompt, str) and isinstance(completion, str):
        if not completion:
            raise BadRecordError("'completion' is empty, so there is nothing to train on; remove the record")
        return Completion(encodable(prompt, "'prompt'"), encodable(completion, "'completion'"))
    before, after = _as_turns(prompt, "prompt", "user"), _as_turns(completion, "completion", "assistant")
    return Conversation(before + after, _read_tools(tools), len(before))


def _as_turns(value: Any, name: str, role: str) -> list[Any]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if isinstance(value, list | tuple):
        return list(value)
    raise BadRecordError(f"{quote(name)} is {quote(value)}; it must be text or a list of messages")


def _read_tools(tools: Any) -> Any:
    if isinstance(tools, str):  # Arrow cannot hold schemas of many shapes, so datasets keep them as JSON.
        with suppress(ValueError, RecursionError):
            return json.loads(tools)
    return tools


def _read_input_ids(value: Any, get: Any) -> Array:
    ids = _whole_numbers(value, "'input_ids'", "a list of token ids")

    def beside(name: str, allowed: Any, rule: str) -> Array | None:
        if (given := get(name)) is None:
            return None
        given = np.asarray(given, np.int64) if _is_flags(given) else given
        values = _whole_numbers(given, quote(name), "a list with an entry for each id")
        if len(values) != len(ids):
            raise BadRecordError(f"{quote(name)} has {len(values):,} entries for {len(ids):,} ids; give one for each")
        if (wrong := np.flatnonzero((values != allowed[0]) & (values != allowed[1]))).size:
            raise BadRecordError(f"{name}[{wrong[0]}] is {values[wrong[0]]} beside the id {ids[wrong[0]]}; {rule}")
        return values

    trained = ids >= 0
    rule = f"a label must be its own id or {IGNORED}, and not shifted"
    if (labels := beside("labels", (np.abs(ids), IGNORED), rule)) is not None:
        trained &= labels != IGNORED
    for name in LOSS_MASK_FIELDS:
        if (mask := beside(name, (0, 1), "a mask holds 0 and 1")) is not None:
            trained &= mask == 1
    tokens = marked(np.abs(ids), trained)
    if (attended := beside("attention_mask", (0, 1), "a mask holds 0 and 1")) is not None:
        tokens = tokens[attended == 1]  # The rest is padding from an earlier tool.
        if not tokens.size:
            raise BadRecordError("'attention_mask' is all 0, so the record is empty; remove it")
    return tokens


def _is_flags(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        return bool(values.dtype.kind == "b")
    return isinstance(values, list) and set(map(type, values)) == {bool}


def _whole_numbers(value: Any, name: str, wanted: str) -> Array:
    if hasattr(value, "__array__") or isinstance(value, range):  # NumPy's, PyTorch's and the like
        array = np.asarray(value)
        if array.ndim == 1 and array.size and array.dtype.kind in "iu" and array.dtype.itemsize < 8:
            return array.astype(np.int64)
        value = array.tolist()
    if not isinstance(value, list | tuple):
        raise BadRecordError(f"{name} is {quote(value)}; it must be {wanted}")
    if not value:
        raise BadRecordError(f"{name} is empty; remove the record")
    if set(map(type, value)) != {int}:
        for place, item in enumerate(value):
            if isinstance(item, bool) or not isinstance(item, numbers.Integral):
                raise BadRecordError(f"entry {place} of {name} is {quote(item)}; token ids must be integers")
    if max(value) > _LARGEST_ID or min(value) < -_LARGEST_ID:
        raise BadRecordError(f"the id {quote(max(value, key=abs))} in {name} does not fit 64 bits; check the input")
    return np.array(value, np.int64)
