"""A conversation's text, the check that nothing has vanished from it, and the rule for its loss.

Loss runs from the end of the generation prompt before the assistant's texts through the stop token after them. Both are
looked for only between the traces of those texts and of their neighbours, so no loss can fall on another's words.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from snugbatch.chat.contents import Conversation, Message, function_of
from snugbatch.chat.forms import with_image_parts
from snugbatch.chat.probe import Render, TemplateProbe
from snugbatch.chat.sandbox import compile_template
from snugbatch.chat.traces import ANSWER, CALL, WRITTEN, Trace, find_traces, framed_traces
from snugbatch.core.problems import BadRecordError, encodable, quote

#: The day that a template is told unless another is given, so that a store does not depend on when it was built.
DEFAULT_DATE = datetime(2025, 1, 1)
Span = tuple[int, int]

_ANOTHER = "give another template with chat_template= (--chat-template)"
_MOST_PROBES = 256


@dataclass(slots=True)
class Rendering:
    text: str
    #: What the model must write.
    spans: list[Span]
    #: The texts that the template left out, or a part of which it did.
    lost: list[Trace]
    #: Whether the last span ends in something other than the assistant's own words or blanks.
    stops: bool
    empty_answers: int
    #: Whether the template printed the date.
    is_dated: bool
    #: How many messages it has.
    length: int
    #: Each span's turn, and the texts that the template kept. Neither follows a later change of the text or the spans.
    turns: list[int]
    found: list[Trace]


class ChatTemplate:
    """`variables` are what the template may name, such as `eos_token`. `tool_source` is for records with tools."""

    def __init__(
        self,
        source: str | None,
        variables: Mapping[str, Any],
        added_tokens: Iterable[str],
        *,
        tool_source: str | None = None,
        date: datetime = DEFAULT_DATE,
    ) -> None:
        self._sources = {False: source, True: tool_source or source}
        self._variables, self._added_tokens, self._date = dict(variables), list(added_tokens), date
        self._dates: list[str] = []
        self._compiled: dict[str, Callable[[dict[str, Any]], str]] = {}
        self._probes: dict[tuple[bool, str], TemplateProbe] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": {}, "_probes": {}}

    def render(self, conversation: Conversation) -> Rendering:
        messages = conversation.messages
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns:
            raise BadRecordError("the conversation has no assistant turn to train on; add one, or remove the record")
        render, probe = self._prepared(conversation)
        self._dates.clear()
        text = encodable(render(messages, conversation.tools, False), "the conversation")
        is_dated = bool(self._dates) and any(date in text for date in self._dates)

        def render_marked(marked: list[Message], tools: Any) -> str | None:
            try:
                return render(marked, tools, False)
            except BadRecordError:
                return None

        traced = framed_traces(conversation, text, probe.frame) or find_traces(conversation, text, render_marked)
        if not probe.is_known or traced is None:
            raise _uncertain()
        found, lost = traced
        traceless = sorted(set(turns).difference([trace.turn for trace in found]))
        if lost or not probe.writes_arguments:
            _check_answers(messages, lost, traceless, probe)
        for turn in traceless:
            _insert_empty(found, turn, text, probe, messages)
        lost += [trace for trace in found if trace.is_cut(text)]
        spans, turns, stops = _spans(text, found, conversation.untrained, probe)
        return Rendering(text, spans, lost, stops, len(traceless), is_dated, len(messages), turns, found)

    def prompt(self, conversation: Conversation) -> str:
        """The text that the model is given, to write the next turn."""
        render, _ = self._prepared(conversation)
        return render(conversation.messages, conversation.tools, True)

    def context(self, conversation: Conversation, written: str) -> str:
        """`prompt`, if it can stand for `written`, the same turns as the template writes them before a further one."""
        if not conversation.messages:
            return written
        prompt, (_, probe) = self.prompt(conversation), self._prepared(conversation)
        header = probe.prompt_after(conversation.messages[-1]["role"])
        return prompt if prompt.endswith(header) and written.endswith(header) else written

    def _spell_date(self, pattern: str) -> str:
        self._dates.append(spelt := self._date.strftime(pattern))
        return spelt

    def _prepared(self, conversation: Conversation) -> tuple[Render, TemplateProbe]:
        """A function that renders messages in the template's own form, and what is known of the template."""
        has_tools, options = conversation.tools is not None, conversation.options
        if (source := self._sources[has_tools]) is None:
            raise BadRecordError(f"the tokenizer has a chat template only for records with tools; {_ANOTHER}")
        if source not in self._compiled:
            self._compiled[source] = compile_template(source, self._spell_date)
        render = partial(_render, self._compiled[source], {"documents": None, **self._variables, **options})
        key = (has_tools, json.dumps(options, default=repr) if options else "")
        if (probe := self._probes.get(key)) is None:
            if len(self._probes) >= _MOST_PROBES:
                self._probes.clear()
            eos = self._variables.get("eos_token")
            probe = self._probes[key] = TemplateProbe(render, [*self._added_tokens, eos or ""], eos, has_tools)

        def render_in_form(messages: list[Message], tools: Any, prompting: bool) -> str:
            formed = map(probe.form.applied, messages)
            return render([*(map(with_image_parts, formed) if conversation.images else formed)], tools, prompting)

        return render_in_form, probe


def _render(
    compiled: Callable[[dict[str, Any]], str], variables: Any, messages: list[Message], tools: Any, prompting: bool
) -> str:
    try:
        return compiled({**variables, "messages": messages, "tools": tools, "add_generation_prompt": prompting})
    except Exception as error:  # noqa: BLE001 - A template is a program, and fails as it likes.
        cause = repr(str(error)[:300])
        raise BadRecordError(f"the chat template refuses this conversation ({cause}); mend it, or {_ANOTHER}") from None


def _check_answers(messages: list[Message], lost: list[Trace], traceless: list[int], probe: TemplateProbe) -> None:
    """Refuse a rendering that has lost what the assistant did."""
    for trace in sorted(lost, key=lambda trace: trace.kind != CALL):
        if trace.kind == CALL:
            lack = "cannot write all of this turn" if probe.writes_arguments else "has no tool calls"
            raise BadRecordError(f"the chat template {lack}, so the call of {quote(trace.text)} is lost; {_ANOTHER}")
        if trace.kind == ANSWER or trace.turn in traceless:
            raise BadRecordError(
                f"the chat template drops the assistant's {trace.kind} {quote(trace.text)}; {_ANOTHER}"
            )
    for message in () if probe.writes_arguments else messages:
        for function in map(function_of, message.get("tool_calls", ())):
            if function["arguments"] not in ({}, "", "{}"):
                raise BadRecordError(f"the chat template drops the arguments of {quote(function['name'])}; {_ANOTHER}")


def _insert_empty(found: list[Trace], turn: int, text: str, probe: TemplateProbe, messages: list[Message]) -> None:
    """An empty answer has no text to mark, so its trace is the prompt that stands in its place."""
    place = next(
        (place for place, trace in enumerate(found) if trace.turn > turn and trace.kind != "system"), len(found)
    )
    start, end = found[place - 1].end if place else 0, found[place].start if place < len(found) else len(text)
    if (prompted := probe.prompt_end(text, start, end, messages[turn - 1]["role"])) is None or not (
        probe.stop_end(text, prompted, end) or probe.plain_end(text, prompted, end) is not None
    ):
        raise BadRecordError(f"the chat template drops message {turn}, an empty answer; fill it in or remove it")
    found.insert(place, Trace(ANSWER, turn, "", prompted, prompted))


def _spans(
    text: str, found: list[Trace], untrained: frozenset[int], probe: TemplateProbe
) -> tuple[list[Span], list[int], bool]:
    """A span for each run of one turn's traces, each span's turn, and whether the last of them has a stop."""
    spans, turns = [], []
    cursor, start, speaker, stops, runs_on = 0, None, "user", True, False
    for place, trace in enumerate(found, 1):
        if trace.kind not in WRITTEN:
            cursor, speaker, runs_on = trace.end, trace.kind, False
            continue
        if start is None:
            start = cursor if runs_on else probe.prompt_end(text, cursor, trace.start, speaker)
            if start is None:
                start = trace.start - len(trace.text) * (trace.kind == CALL)
        following = found[place] if place < len(found) else None
        if following is not None and following.turn == trace.turn and following.kind in WRITTEN:
            continue
        limit = len(text) if following is None else following.start
        stop = probe.stop_end(text, trace.end, limit)
        end = stop or probe.plain_end(text, trace.end, limit)
        runs_on = end is None and following is not None and following.kind in WRITTEN
        if end is None and trace.kind == CALL and not runs_on:
            raise _uncertain()
        cursor = trace.end if end is None else end
        if trace.turn not in untrained:
            spans.append((start, cursor))
            turns.append(trace.turn)
            stops = bool(stop) or (trace.kind != CALL and bool(text[trace.end : cursor].strip()))
        start, speaker = None, "user"
    return spans, turns, stops


def _uncertain() -> BadRecordError:
    return BadRecordError(
        "the chat template rewrites this conversation, so the tokens to train on cannot be found for certain;"
        f" {_ANOTHER}, or give input_ids with labels"
    )
