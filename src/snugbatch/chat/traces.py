"""Where each text of a conversation lies in its rendering, and which have vanished.

The conversation is rendered a second time with numbered markers on its texts. If taking the markers out gives the true
rendering, their places are certain, and a text whose marker is missing is lost. Most conversations need no second
rendering, since theirs is just their texts within the frame that made-up turns of the same roles get.
"""

import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snugbatch.chat.contents import IMAGE, Conversation, Message, function_of, with_function
from snugbatch.chat.forms import arguments_object

ANSWER, REASONING, CALL, BESIDE_CALL, TOOLS = "answer", "reasoning", "call", "text beside a call", "tools"
#: The kinds of text that the assistant writes.
WRITTEN = frozenset((ANSWER, REASONING, CALL, BESIDE_CALL))

_WORD_OUTSIDE_TAGS = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|/\w+|(\w+)")


@dataclass(slots=True)
class Trace:
    """One text of a conversation. `kind` is one of the names above, or the role of whoever gave the text."""

    kind: str
    #: The number of its message.
    turn: int
    text: str
    #: Its place in the rendering, or -1.
    start: int = -1
    end: int = -1

    def is_cut(self, rendering: str) -> bool:
        """Whether the template kept the end of the text, but left out more of it than blanks."""
        if self.end - self.start >= len(self.text) or self.kind in (CALL, TOOLS):
            return False
        return len("".join(rendering[self.start : self.end].split())) < len("".join(self.text.split()))


def framed_traces(
    conversation: Conversation, rendering: str, frame_of: Callable[[tuple[str, ...]], list[str] | None]
) -> tuple[list[Trace], list[Trace]] | None:
    """As `find_traces`, if the rendering is nothing but each turn's text within the usual frame for these roles."""
    messages = conversation.messages
    if conversation.tools is not None or conversation.images or not all(map(_is_plain, messages)):
        return None
    if (frame := frame_of(tuple([message["role"] for message in messages]))) is None:
        return None
    found, expected = [], frame[0]
    for turn, message in enumerate(messages):
        kind, text = ANSWER if message["role"] == "assistant" else message["role"], message["content"].strip()
        found.append(Trace(kind, turn, text, len(expected), len(expected) + len(text)))
        expected += text + frame[turn + 1]
    return (found, []) if expected == rendering else None


def _is_plain(message: Message) -> bool:
    """Whether it is a role and one text, without reasoning."""
    text = message.get("content", "")
    return len(message) == 2 and bool(text.strip()) and "</think>" not in text


def find_traces(
    conversation: Conversation, rendering: str, render: Callable[[list[Message], Any], str | None]
) -> tuple[list[Trace], list[Trace]] | None:
    """The traces in the order of the rendering, and the texts that left none. None if the markers change it."""
    fence = "~^_"  # No filter changes these characters, and two fences cannot overlap.
    while fence in rendering:
        fence = "~^" + fence[1:]
    for gently in (False, True):
        marker = _Marker(fence, rendering, gently)
        messages = [marker.message(*numbered) for numbered in enumerate(conversation.messages)]
        marked = render(messages, marker.tools(conversation.tools))
        cells = [] if marked is None else marked.split(fence)
        if cells and "".join(cells[::2]) == rendering and (located := _located(marker.traces, cells)):
            return located
    return None


def _located(traces: list[Trace], cells: list[str]) -> tuple[list[Trace], list[Trace]] | None:
    """`cells` are stretches of the rendering and markers, in turn. A marker below 0 opens a text."""
    found, place, opened, start = [], 0, None, 0
    for stretch, marker in zip(cells[::2], map(int, cells[1::2]), strict=False):
        place += len(stretch)
        if marker < 0:
            if opened is not None:
                return None
            opened, start = ~marker, place
            continue
        trace = traces[marker]
        if opened != marker:
            start = place
        opened = None
        if trace.end < 0:
            trace.start, trace.end = start, place
            found.append(trace)
        elif trace.kind not in WRITTEN:  # Of the assistant's only the first counts: a call's name may head its result.
            found.append(Trace(trace.kind, trace.turn, trace.text, start, place))
    return None if opened is not None else (found, [trace for trace in traces if trace.end < 0])


class _Marker:
    """Marks copies of messages.

    Done `gently`, it spares what templates look at: a call's name, tags, empty results, and the system prompt.
    """

    def __init__(self, fence: str, rendering: str, gently: bool) -> None:
        self._fence, self._rendering, self._gently = fence, rendering, gently
        self.traces: list[Trace] = []

    def message(self, turn: int, message: Message) -> Message:
        message, role, content = dict(message), message["role"], message.get("content")
        if self._gently and turn == 0 and role in ("system", "developer"):  # It comes before any loss.
            if not all(word[1] in self._rendering for word in _plain_words(content or "")):
                self.traces.append(Trace(role, turn, content or ""))
            return message
        if role != "assistant":
            message["content"] = self._around(role, turn, content or "", even_empty=role == "tool" and not self._gently)
            return message
        if reasoning := message.get("reasoning_content"):
            message["reasoning_content"] = self._around(REASONING, turn, reasoning)
        if content:
            message["content"] = self._said(BESIDE_CALL if "tool_calls" in message else ANSWER, turn, content)
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(turn, call) for call in message["tool_calls"]]
        if "tool_responses" in message:  # Gemma's own form keeps results in the assistant's turn.
            message["tool_responses"] = [self._named("tool", turn, each, "name") for each in message["tool_responses"]]
        return message

    def tools(self, tools: Any) -> Any:
        if not (tools and isinstance(tools, list) and isinstance(tools[0], dict)):
            return tools
        function = function_of(tools[0])
        return [self._named(TOOLS, -1, tools[0], "description" if function.get("description") else "name"), *tools[1:]]

    def _said(self, kind: str, turn: int, content: str) -> str:
        """Templates take what comes before `</think>` for reasoning."""
        thought, closed, content = content.rpartition("</think>")
        if closed:
            before, opened, thought = thought.rpartition("<think>")
            thought = self._around(REASONING, turn, before) + opened + self._around(REASONING, turn, thought)
        return thought + closed + self._around(kind, turn, content)

    def _call(self, turn: int, call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        arguments = arguments_object(function["arguments"]) if self._gently else None
        for key, value in (arguments or {}).items():
            if arguments and isinstance(value, str) and value.strip():
                marked = self._after(CALL, turn, value, function["name"])
                return with_function(call, arguments={**arguments, key: marked})
        return self._named(CALL, turn, call, "name")

    def _named(self, kind: str, turn: int, entry: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(text := function_of(entry).get(key), str):
            return entry
        return with_function(entry, **{key: self._after(kind, turn, text, function_of(entry).get("name", text))})

    def _after(self, kind: str, turn: int, text: str, name: str) -> str:
        self.traces.append(Trace(kind, turn, name))
        core = text.rstrip()
        return f"{core}{self._fence}{len(self.traces) - 1}{self._fence}{text[len(core) :]}"

    def _around(self, kind: str, turn: int, text: str, even_empty: bool = False) -> str:
        """Inside the outer blanks, which a template may trim, and the outer images, which it may move."""
        core = text.strip() if IMAGE not in text else text.strip(IMAGE + string.whitespace).strip()
        if not (core or even_empty):
            return text
        start = text.find(core[:1])
        if self._gently and (words := _plain_words(text)):
            start, core = words[0].start(), text[words[0].start() : words[-1].end()]
        number, fence = len(self.traces), self._fence
        self.traces.append(Trace(kind, turn, core.replace(IMAGE, "")))
        return f"{text[:start]}{fence}{~number}{fence}{core}{fence}{number}{fence}{text[start + len(core) :]}"


def _plain_words(text: str) -> list[re.Match[str]]:
    return [word for word in _WORD_OUTSIDE_TAGS.finditer(text) if word[1]]
