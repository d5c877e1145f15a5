"""Conversations through a chat template, with the spans that the assistant is trained on.

Most templates do not say which text is the assistant's. So each conversation is rendered a second time with a marker
on both sides of what the assistant said. If taking the markers out gives the true rendering, their places are certain.
A turn that is more than its content, or whose content the template rewrites, is found by what surrounds it.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from snugbatch.core.extras import require
from snugbatch.core.problems import BadRecordError, encodable, quote
from snugbatch.fields.contents import Conversation

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
Span = tuple[int, int]
Message = dict[str, Any]

# Noncharacters: Unicode keeps them for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MARKED = re.compile(f"{_OPEN}[^{_OPEN}{_CLOSE}]*{_CLOSE}")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_PLAIN_KEYS = {"role", "content", "name"}


class ChatTemplate:
    """`variables` are the special tokens that a template may name. `added_tokens` are those that can close a turn."""

    def __init__(self, source: str, variables: Mapping[str, str], added_tokens: Sequence[str]) -> None:
        self.source, self.variables = source, dict(variables)
        self._added_tokens = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        self._today = datetime.now()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and in it each of the assistant's turns with its closing token."""
        messages, tools = [_checked(*turn) for turn in enumerate(conversation.messages)], conversation.tools
        turns = [i for i in range(conversation.prompt_turns, len(messages)) if messages[i]["role"] == "assistant"]
        if not turns:
            raise BadRecordError("the conversation has no assistant turn to train on; add one, or remove the record")
        text = encodable(self._render(messages, tools), "the conversation")
        for turn in turns:
            messages[turn] = self._without_idle_keys(messages, tools, turn, text)
        spans = self._spans_by_markers(messages, tools, [turn for turn in turns if not _extras(messages[turn])], text)
        return text, [spans.get(turn) or self._span_by_surroundings(messages, tools, turn, text) for turn in turns]

    def _without_idle_keys(self, messages: list[Message], tools: Any, turn: int, text: str) -> Message:
        """The turn without what leaves no trace in the text: an id, say, or reasoning that the template drops."""
        message = messages[turn]
        for key in _extras(message):
            without = {name: value for name, value in message.items() if name != key}
            with suppress(BadRecordError):
                if self._render(_replaced(messages, turn, without), tools) == text:
                    message = without
        return message

    def _spans_by_markers(self, messages: list[Message], tools: Any, turns: list[int], text: str) -> dict[int, Span]:
        # A template may trim the content, so if markers around all of it fail, they go inside its outer blanks.
        for inside_blanks in (False, True):
            probe = list(messages)
            for turn in turns:
                probe[turn] = {**messages[turn], "content": _with_markers(messages[turn]["content"], inside_blanks)}
            rendered = self._render(probe, tools)
            found = list(_MARKED.finditer(rendered))
            if len(found) == len(turns) and _MARKED.sub(lambda match: match[0][1:-1], rendered) == text:
                spans = [(match.start() - 2 * n, match.end() - 2 * n - 2) for n, match in enumerate(found)]
                return {turn: (start, self._closed(text, end)) for turn, (start, end) in zip(turns, spans, strict=True)}
        return {}

    def _span_by_surroundings(self, messages: list[Message], tools: Any, turn: int, text: str) -> Span:
        for find in (self._span_by_prefixes, self._span_by_stand_in):
            with suppress(BadRecordError):  # The template may refuse a probe, though it took the conversation.
                if span := find(messages, tools, turn, text):
                    return span
        raise BadRecordError(
            f"the chat template rewrites or drops message {turn}, so the tokens to train on cannot be found for"
            " certain; give another template with chat_template= (--chat-template), or give input_ids with labels"
        )

    def _span_by_prefixes(self, messages: list[Message], tools: Any, turn: int, text: str) -> Span | None:
        """All that the model would write after the prompt for this turn, unless later turns change it."""
        before = self._render(messages[:turn], tools, prompting=True)
        through = self._render(messages[: turn + 1], tools)
        if before == self._render(messages[:turn], tools) or not through.startswith(before):
            return None
        closing, trailing = self._ending
        end = len(through.removesuffix(trailing))
        return (len(before), end) if end > len(before) and text.startswith(through[:end]) and closing.strip() else None

    def _span_by_stand_in(self, messages: list[Message], tools: Any, turn: int, text: str) -> Span | None:
        """What stands where a plain answer in this turn's place would, if all else stays the same."""
        rendered = self._render(_replaced(messages, turn, {"role": "assistant", "content": _OPEN}), tools)
        before, marker, after = rendered.partition(_OPEN)
        if not text.startswith(before):
            before = before.rstrip(" ")  # Mistral's puts a space before an answer, but not before a tool call.
        end = len(text) - len(after)
        if marker and end >= len(before) and text.startswith(before) and text.endswith(after):
            return len(before), self._closed(text, end)
        return None

    def _closed(self, text: str, end: int) -> int:
        """Past the closing token, if it follows the content that ends at `end`."""
        closing, _ = self._ending
        after_blanks = len(text) - len(text[end:].lstrip())
        for candidate in (closing, *self._added_tokens):
            token, start = (candidate.lstrip(), after_blanks) if candidate.strip() else (candidate, end)
            if token and text.startswith(token, start):
                return start + len(token)
        return end

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """What follows the assistant's last word in a conversation: up to the closing token, and the rest."""
        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _OPEN + "Hello" + _CLOSE}]
        _, marker, tail = self._render(probe, None).rpartition(_CLOSE)
        tail = tail if marker else ""
        ends = [(tail.index(token), -len(token)) for token in self._added_tokens if token in tail]
        length = min(ends)[0] - min(ends)[1] if ends else len(tail.rstrip() or tail)
        return tail[:length], tail[length:]

    def _render(self, messages: list[Message], tools: Any, *, prompting: bool = False) -> str:
        template = self._compiled
        try:
            text: str = template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=prompting, **self.variables
            )
        except Exception as error:  # noqa: BLE001 - A template is a program, and fails as it likes.
            raise BadRecordError(
                f"the chat template refuses this conversation ({quote(str(error))}); mend it"
            ) from None
        return text

    @cached_property
    def _compiled(self) -> Any:
        """In a sandbox, with the settings and helpers that templates on the Hugging Face Hub are written for."""
        jinja = require("jinja2", extra="hf", purpose="A chat template")
        sandbox = require("jinja2.sandbox", extra="hf", purpose="A chat template")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=self._today.strftime)
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], self.source)
        try:
            return environment.from_string(source)
        except jinja.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None


def _checked(number: int, message: Any) -> Message:
    if not isinstance(message, Mapping) or "role" not in message:
        raise BadRecordError(f"message {number} is {quote(message)}; it must have a 'role' and a 'content'")
    # Arrow gives each message every key that any has, as null.
    checked = {key: value for key, value in message.items() if value is not None}
    if checked.get("role") not in ROLES:
        raise BadRecordError(
            f"message {number} has the unknown role {quote(message['role'])}; use one of {', '.join(ROLES)}"
        )
    content = checked.get("content", "" if "tool_calls" in checked else None)
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text") or "") for part in content)
    if not isinstance(content, str):
        raise BadRecordError(f"the content of message {number} is {quote(content)}; it must be text")
    return {**checked, "content": content}


def _extras(message: Message) -> list[str]:
    """The keys that may put more into a turn than its content."""
    filled = (key for key, value in message.items() if isinstance(value, str | list | Mapping) and value)
    return [key for key in filled if key not in _PLAIN_KEYS]


def _replaced(messages: list[Message], turn: int, message: Message) -> list[Message]:
    return [*messages[:turn], message, *messages[turn + 1 :]]


def _with_markers(content: str, inside_blanks: bool) -> str:
    core = content.strip() if inside_blanks else content
    before, _, after = content.partition(core) if core else ("", "", content)
    return before + _OPEN + core + _CLOSE + after


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
