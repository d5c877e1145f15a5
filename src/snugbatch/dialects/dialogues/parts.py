"""What a turn is made of: content in parts, and calls."""

import json
from collections.abc import Mapping
from typing import Any

from snugbatch.chat.contents import IMAGE, Message, function_of, with_function
from snugbatch.core.findings import GUESSED
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.inputs.records import from_json

#: What the build's account should count of a record, as pairs of a topic and a name.
Notes = set[tuple[str, str]]


def dialect_note(name: str) -> tuple[str, str]:
    return GUESSED, f"the dialect is {name}"


#: By a part's type, the key of the message that it belongs under.
_PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text"), "content"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
    "tool_call": "tool_calls",
}
#: Under this key a message has, for each of its parts that is an image, the image, its number, or `None`.
IMAGE_PARTS = "image_parts"
HAS_IMAGE_PARTS = dialect_note("images in parts")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "value", "index")


def read_parts(message: Message, place: str, notes: Notes) -> Message:
    """The keys that stand for a content that is not text. Texts are joined, with nothing between them."""
    parts = from_json(message["content"])
    is_list = isinstance(parts, list | tuple)
    if message["role"] in ("tool", "ipython") and not (is_list and parts and all(map(_is_part, parts))):
        return {"content": json.dumps(parts, ensure_ascii=False, default=str)}  # A result may be any JSON.
    if not is_list:
        raise BadRecordError(f"the content of {place} is {quote(parts)}; it must be text or a list of parts")
    notes.add(dialect_note("content in parts"))
    found: Message = {key: message[key] for key in ("reasoning_content", "tool_calls") if key in message}
    for part in parts:
        if isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES:
            notes.add(HAS_IMAGE_PARTS)
            found.setdefault(IMAGE_PARTS, []).append(_image_in(part))
            part = IMAGE
        key, value = _read_part(part, place)
        found[key] = found[key] + value if key in found else value
    return {"content": None if found else "", **found}


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and str(value.get("type")).startswith(
        (*_PART_TYPES, *_IMAGE_TYPES, "audio", "video")
    )


def _image_in(part: Mapping[str, Any]) -> Any:
    image = next((part[key] for key in _IMAGE_KEYS if part.get(key) not in (None, "")), None)
    return image.get("url", image) if isinstance(image, Mapping) else image


def _read_part(part: Any, place: str) -> tuple[str, Any]:
    if isinstance(part, str):
        return "content", part
    kind = str(part.get("type", "text")) if isinstance(part, Mapping) else ""
    if key := _PART_TYPES.get(kind):
        values = [part[name] for name in ("text", "value", "content", kind) if part.get(name) is not None]
        value = next(filter(None, values), "" if values else None)
        if key == "tool_calls":
            return key, [read_call(from_json(value or part), place, is_flat_kept=False)]
        if isinstance(value, str):
            return key, value
    raise BadRecordError(
        f"{place} has the part {quote(part)}, which cannot be read; a part has the 'type' text, image, reasoning or"
        " tool_call, and a 'text' or a 'value'"
    )


def read_call(call: Any, place: str, is_flat_kept: bool) -> dict[str, Any]:
    """Nested as OpenAI's are, unless it `is_flat_kept`: in `tool_calls`, transformers passes on either form."""
    function = function_of(call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
        raise BadRecordError(
            f"a call in {place} is {quote(call)}; it must be a JSON object with 'name' and 'arguments'"
        )
    call = {key: value for key, value in call.items() if value is not None}
    if "function" not in call and not is_flat_kept:
        beside = {"id": call.pop("id")} if "id" in call else {}
        call.pop("type", None)
        call = {**beside, "type": "function", "function": call}
    if function.get("arguments") is None:
        call = with_function(call, arguments=function.get("parameters") or {})
    return {"type": "function", **call} if "function" in call and "type" not in call else dict(call)
