"""The forms in which templates want their messages."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from snugbatch.chat.contents import IMAGE, Message, function_of, with_function
from snugbatch.core.problems import BadRecordError, quote

#: Templates read a turn's reasoning under any of these names.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Form:
    """How one template takes messages. The default is the form that most take."""

    #: Content is a list of parts, as for vision models.
    parts: bool = False
    #: A turn that has only calls still needs a `content`.
    needs_content: bool = False
    #: Whether a call's `arguments` can be an object, and whether they can be text.
    object_arguments: bool = True
    text_arguments: bool = False
    #: Whether a call is nested under `function`, or None if either will do.
    nested: bool | None = None

    def applied(self, message: Message) -> Message:
        if "tool_calls" in message:
            message = {**message, "tool_calls": [self._call(call) for call in message["tool_calls"]]}
        if "reasoning_content" in message:
            message = {**message, **dict.fromkeys(REASONING_KEYS, message["reasoning_content"])}
        if "content" not in message and (self.needs_content or "tool_calls" not in message):
            message = {**message, "content": ""}
        if self.parts and "content" in message:
            message = {**message, "content": [{"type": "text", "text": message["content"]}]}
        return message

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        call = with_function(call, arguments=self._arguments(function_of(call)["arguments"]))
        if self.nested is None or self.nested == ("function" in call):
            return call
        if self.nested:
            function = {key: call.pop(key) for key in ("name", "arguments")}
            return {"type": "function", **call, "function": function}
        function = call.pop("function")
        return {**call, **function}

    def _arguments(self, given: Any) -> Any:
        if not isinstance(given, str):
            return given if self.object_arguments else json.dumps(given, ensure_ascii=False)
        if self.object_arguments and (parsed := arguments_object(given)) is not None:
            return parsed
        if self.text_arguments or not self.object_arguments:
            return given
        raise BadRecordError(
            f"a call's arguments are {quote(given)}, but the chat template needs a JSON object; mend them"
        )


def with_image_parts(message: Message) -> Message:
    """A message in any form, with a part in place of each `IMAGE`."""
    content = message.get("content", "")
    if IMAGE not in (text := content if isinstance(content, str) else content[0]["text"]):
        return message
    pieces = filter(None, re.split(f"({IMAGE})", text))
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return {**message, "content": parts}


def arguments_object(arguments: Any) -> dict[str, Any] | None:
    """From JSON text, even if it was encoded twice."""
    with suppress(ValueError, RecursionError):
        while isinstance(arguments, str):
            arguments = json.loads(arguments.strip() or "{}")
    return arguments if isinstance(arguments, dict) else None
