"""Conversations as ids with loss flags, and the account of what their template left out."""

import datetime
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.core.digests import digest_json
from snugbatch.core.problems import BadRecordError, count, quote
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.fields.chat.template import DEFAULT_DATE, ChatTemplate, Rendering
from snugbatch.fields.chat.traces import ANSWER, BESIDE_CALL, REASONING, TOOLS
from snugbatch.fields.contents import MESSAGE_KEYS, Conversation
from snugbatch.fields.findings import Findings
from snugbatch.fields.marks import marked
from snugbatch.fields.tokenizing.special import SpecialTokens
from snugbatch.fields.tokenizing.tokenization import NEEDS_TOKENIZER, Tokenization
from snugbatch.inputs.block_records import GUESSED, UNREAD, BlockRecords
from snugbatch.inputs.text import read_text

NO_STOP = "the last answer has no stop token in {}, so the model does not learn to stop there"
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}
_LOST_NAMES = {ANSWER: "part of an answer", REASONING: REASONING, BESIDE_CALL: BESIDE_CALL, TOOLS: TOOLS}


class Dialogues:
    """The options of a build that concern dialogues, checked. `tokenization` has the template that is in force."""

    def __init__(
        self,
        tokenization: Tokenization,
        *,
        chat_template: str | os.PathLike[str] | bool | None,
        template_options: Mapping[str, Any] | None,
        date: str | datetime.date | None,
        allow_special: bool,
    ) -> None:
        if chat_template is not None:
            conventions = replace(tokenization.conventions, chat_template=_source(chat_template), tool_template=None)
            tokenization = replace(tokenization, conventions=conventions)
        self.tokenization, self.allow_special = tokenization, allow_special
        self._variables, self._date = _checked_variables(template_options), None if date is None else _day(date)
        self._sources = [tokenization.conventions.chat_template, tokenization.conventions.tool_template]
        self.has_template = tokenization.encoder is not None and self._sources != [None, None]

    def options(self) -> dict[str, Any]:
        """For the manifest. Each is absent at its default, as in the stores that were built before it."""
        given = {
            "template_options": self._variables,
            "date": self._date and self._date.date().isoformat(),
            "tool_template": self._sources[1] and digest_json(self._sources[1]),
        }
        return {name: value for name, value in given.items() if value}

    def render(self, conversation: Conversation, records: BlockRecords, number: int) -> Rendering:
        """Record `number`'s text and spans. Whatever is lost or unused is counted."""
        if not self.has_template:
            raise BadRecordError(
                "this is a conversation, but the tokenizer has no chat template; use an instruction model's"
                " tokenizer, or give one with chat_template= (--chat-template)"
            )
        rendering = self._template.render(conversation)
        for turn, message in enumerate(conversation.messages):
            said = " ".join(map(str, message.values()))
            if not self.allow_special and (token := self.special_tokens.first_in(said)):
                raise BadRecordError(
                    f"message {turn} holds the special token {quote(token)}, which would pass for the"
                    " template's own; remove it, or pass allow_special=True (--allow-special)"
                )
        for key in set().union(*conversation.messages) - MESSAGE_KEYS - self._words:
            records.tally(UNREAD, f"messages.{key}", number)
        for name in {*self._variables, *conversation.options} - self._words:
            records.tally("idle option", str(name), number)
        for trace in rendering.lost:
            records.tally("lost", _LOST_NAMES.get(trace.kind, f"{trace.kind} turn"), number, text=quote(trace.text))
        if rendering.empty_answers:
            records.tally("empty answer", "", number, rendering.empty_answers)
        if not rendering.stops and not self._gets_eos(rendering):
            records.tally("no stop in template", "", number)
        if self._date is None and rendering.is_dated:
            records.tally(GUESSED, f"the date is {DEFAULT_DATE:%Y-%m-%d}, unless date= (--date) gives another", number)
        return rendering

    def encode(self, renderings: Sequence[Rendering]) -> Ragged:
        """Marked ids. A token is trained on if any of its characters is."""
        if (encoder := self.tokenization.encoder) is None:
            raise BadRecordError(NEEDS_TOKENIZER)
        ids, places = encoder.encode_located([rendering.text for rendering in renderings])
        text_starts = offsets_of([len(rendering.text) for rendering in renderings]).tolist()
        spans = [
            (before + start, before + end)
            for before, rendering in zip(text_starts, renderings, strict=False)
            for start, end in rendering.spans
            if start < end
        ]
        starts, ends = np.array([*spans, (text_starts[-1], text_starts[-1] + 1)]).T.copy()
        next_starts = starts[ends.searchsorted(places[:, 0], "right")]
        values = marked(ids.values, np.maximum(next_starts, places[:, 0]) < places[:, 1])
        if not (gets_eos := np.array([*map(self._gets_eos, renderings)])).any():
            return Ragged(values, ids.offsets)
        closed = np.insert(values, ids.offsets[1:][gets_eos], self.tokenization.eos or 0)
        return Ragged(closed, ids.offsets + offsets_of(gets_eos))

    def finish(self, found: Findings) -> None:
        if lost := found.tallies("lost"):
            found.info["lost"] = {name: tally.count for name, tally in lost.items()}
        for name, tally in lost.items():
            fix = "give a template that keeps it"
            if name == REASONING:
                fix = f"if it keeps only the last turn's, end a record at each such turn, or else {fix}"
            times = f"{count(tally.count, 'time')}, first {tally.text}"
            found.warn(tally, f"the chat template drops text ({name}) {times}; {fix} (--chat-template)")
        for name, tally in found.tallies("idle option").items():
            given = f"which {count(tally.count, 'record')} gave it"
            found.warn(tally, f"the chat template never uses {quote(name)}, {given}; check the name")
        for tally in found.tallies("no stop in template").values():
            fix = "give one with eos= (--eos) if nothing follows the last answer, or else another template"
            found.warn(
                tally, f"{NO_STOP.format(count(tally.count, 'sample'))}; the chat template writes none, so {fix}"
            )
        for tally in found.tallies("empty answer").values():
            empty = count(tally.count, "answer is", "answers are")
            found.warn(tally, f"{empty} empty, which teaches the model to say nothing; fill them in or remove them")

    def _gets_eos(self, rendering: Rendering) -> bool:
        is_open = not rendering.stops and rendering.spans[-1][1] == len(rendering.text)
        return is_open and self.tokenization.eos is not None

    @cached_property
    def _template(self) -> ChatTemplate:
        variables = {**self.tokenization.conventions.named_tokens, **self._variables}
        source, tool_source = self._sources
        return ChatTemplate(source, variables, self._added, tool_source=tool_source, date=self._date or DEFAULT_DATE)

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        return SpecialTokens(self._added)

    @property
    def _added(self) -> dict[str, bool]:
        return self.tokenization.encoder.added_tokens if self.tokenization.encoder else {}

    @cached_property
    def _words(self) -> set[str]:
        """A template cannot use a key or a variable that it does not name."""
        return set(re.findall(r"\w+", " ".join(filter(None, self._sources))))


def _source(given: str | os.PathLike[str] | bool) -> str | None:
    if given is False:
        return None
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    if isinstance(given, str | os.PathLike):
        return read_text(Path(given))
    raise TypeError(f"chat_template must be Jinja text, the path of a file with it, or False, not {quote(given)}")


def _checked_variables(given: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        variables: dict[str, Any] = json.loads(json.dumps({**(given or {})}, allow_nan=False))
    except (TypeError, ValueError):
        raise TypeError(f"template_options must map names to plain JSON values, not {quote(given)}") from None
    if taken := sorted(_OWN_VARIABLES & variables.keys()):
        raise ValueError(f"template_options cannot set {quote(taken[0])}, which comes from each record; leave it out")
    return variables


def _day(given: str | datetime.date) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(str(given)[:10])
    except ValueError:
        raise ValueError(f"date must be a day such as '2025-01-31', not {quote(given)}") from None
