"""What a turn is made of: content in parts, and calls."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from snugbatch.chat.contents import IMAGE, Message
from snugbatch.core.findings import GUESSED
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.inputs.records import Record, from_json, is_empty


def dialect_note(name: str) -> tuple[str, str]:
    return GUESSED, f"the dialect is {name}"


#: By a part's type, the key of the message that it belongs under.
_PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text"), "content"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
}
_CALL_TYPES = ("tool_call", "tool_use")
#: Under this key a message has the results that were among its parts, as messages.
RESULT_PARTS = "result_parts"
#: Under this key a message has, for each of its parts that is an image, the image, its number, or `None`.
IMAGE_PARTS = "image_parts"
HAS_IMAGE_PARTS = dialect_note("images in parts")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "value", "index")


def read_parts(message: Message, holder: Record, name: str, place: str) -> Message:
    """The keys that stand for a content that is not text, and lay under `name`. Texts are joined as they are."""
    parts = from_json(message["content"])
    is_list = isinstance(parts, list | tuple)
    if message["role"] in ("tool", "ipython") and not (is_list and parts and all(map(_is_part, parts))):
        return {"content": json.dumps(parts, ensure_ascii=False, default=str)}  # A result may be any JSON.
    if not is_list:
        raise BadRecordError(f"the content of {place} is {quote(parts)}; it must be text or a list of parts")
    holder.notes.add(dialect_note("content in parts"))
    found: Message = {key: message[key] for key in ("reasoning_content", "tool_calls") if key in message}
    for part in parts:
        if type(part) is dict and len(part) == 2 and part.get("type") == "text":  # The usual part needs no account.
            part = text if type(text := part.get("text", part.get("value"))) is str else part
        read = {"content": part} if isinstance(part, str) else _read_part(holder.enter(name, part), place)
        for key, value in read.items():
            found[key] = found[key] + value if key in found else value
    return {"content": None if found else "", **found}


def read_calls(holder: Record, name: str, value: Any, place: str) -> list[dict[str, Any]]:
    """Nested as OpenAI's are, except in `tool_calls`, where transformers passes on either form."""
    if value is None or not (value := from_json(value)):
        return []
    calls = value if isinstance(value, list | tuple) else [value]
    return [_read_call(holder.enter(name, from_json(call)), place, is_flat_kept=name == "tool_calls") for call in calls]


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and str(value.get("type")).startswith(
        (*_PART_TYPES, *_IMAGE_TYPES, "audio", "video")
    )


def _filled(record: Record, names: Sequence[str]) -> str:
    """The first of these keys that holds something, or failing that is there."""
    given = [name for name in names if record.peek(name) is not None]
    return next((name for name in given if not is_empty(record.peek(name))), given[0] if given else "")


def _read_part(part: Record, place: str) -> Message:
    kind = str(part.take("type") or "text")
    if kind in _IMAGE_TYPES:
        part.notes.add(HAS_IMAGE_PARTS)
        if isinstance(image := part.take(name := _filled(part, _IMAGE_KEYS)), Mapping):
            struct = part.enter(name, image)
            image = struct.take("url") or {key: struct.take(key) for key in ("bytes", "path")}
        return {"content": IMAGE, IMAGE_PARTS: [None if isinstance(image, str) and not image else image]}
    value = part.take(name := _filled(part, ("text", "value", "content", kind)))
    if kind in _CALL_TYPES:
        return {"tool_calls": read_calls(part, name, value, place) if value else [_read_call(part, place)]}
    if kind == "tool_result":
        result = {"role": "tool", "content": "" if value is None else value, "tool_call_id": part.take("tool_use_id")}
        if part.peek("is_error") is False:
            part.take("is_error")
        text = {} if isinstance(result["content"], str) else read_parts(result, part, name, place)
        return {RESULT_PARTS: [{key: own for key, own in (result | text).items() if own is not None}]}
    if kind in _PART_TYPES and isinstance(value, str):
        return {_PART_TYPES[kind]: value}
    raise BadRecordError(
        f"{place} has the part {quote(part.value)}, which cannot be read; a part has the 'type' text, image, reasoning"
        " or tool_call, and a 'text' or a 'value'"
    )


def _read_call(call: Record, place: str, *, is_flat_kept: bool = False) -> dict[str, Any]:
    function = call.enter("function", call.take("function")) if call.first("function") else call
    if not (isinstance(name := function.take("name"), str) and name):
        raise BadRecordError(
            f"a call in {place} is {quote(call.value)}; it must be a JSON object with 'name' and 'arguments'"
        )
    arguments = function.take(_filled(function, ("arguments", "parameters", "args", "input")))
    read = {"name": name, "arguments": {} if arguments is None else arguments}
    beside = {key: own for key in ("id", "type") if (own := call.take(key)) is not None}
    if function is call and is_flat_kept and beside.get("type", "function") == "function":
        return {**beside, **read}
    return {**beside, "type": "function", "function": read}
