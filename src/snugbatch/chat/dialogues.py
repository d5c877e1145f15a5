"""Conversations as ids with loss flags, and the account of what their template left out."""

import datetime
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.chat.contents import MESSAGE_KEYS, Conversation
from snugbatch.chat.template import DEFAULT_DATE, ChatTemplate, Rendering
from snugbatch.chat.traces import ANSWER, BESIDE_CALL, REASONING, TOOLS, WRITTEN
from snugbatch.core.findings import DOUBTED, GUESSED, LOST
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.inputs.blocks import Block
from snugbatch.inputs.records import is_empty
from snugbatch.inputs.text import read_text
from snugbatch.tokenizing.marks import marked
from snugbatch.tokenizing.special import SpecialTokens
from snugbatch.tokenizing.tokenization import NEEDS_TOKENIZER, Tokenization

NO_STOP = "the last answer has no stop token in {n sample}, so the model does not learn to stop there"
_NO_STOP_IN_TEMPLATE = (
    f"{NO_STOP}; the chat template writes none, so give one with eos= (--eos) if nothing follows the last answer, or"
    " else another template"
)
_EMPTY_ANSWER = "{n empty answer} would teach the model to say nothing; fill them in or remove them"
_KEEP_IT = "{n time}, first {first}; give a template that keeps it (--chat-template)"
_ANY_ANSWER = {"role": "assistant", "content": "Answer"}
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}
_LOST_NAMES = {ANSWER: "part of an answer", REASONING: REASONING, BESIDE_CALL: BESIDE_CALL, TOOLS: TOOLS}


class Dialogues:
    """The options of a build that concern dialogues, checked. `tokenization` has the template that is in force.

    `samples` makes a dialogue's renderings. By default there is one, of all of it.
    """

    def __init__(
        self,
        tokenization: Tokenization,
        *,
        chat_template: str | os.PathLike[str] | bool | None,
        template_options: Mapping[str, Any] | None,
        date: str | datetime.date | None,
        samples: Callable[[ChatTemplate, Conversation], list[Rendering]] | None = None,
    ) -> None:
        if chat_template is not None:
            conventions = replace(tokenization.conventions, chat_template=_source(chat_template), tool_template=None)
            tokenization = replace(tokenization, conventions=conventions)
        self.tokenization, self._samples = tokenization, samples or _whole
        self._variables, self._date = _checked_variables(template_options), None if date is None else _day(date)
        self._sources = [tokenization.conventions.chat_template, tokenization.conventions.tool_template]
        self.has_template = tokenization.encoder is not None and self._sources != [None, None]

    def options(self) -> dict[str, Any]:
        """As JSON, for the manifest."""
        return {"template_options": self._variables or None, "date": self._date and self._date.date().isoformat()}

    def render(self, conversation: Conversation, block: Block, row: int) -> Sequence[Rendering]:
        """Render the samples of the dialogue in that row of the block, and count whatever is lost or unused."""
        if not self.has_template:
            raise BadRecordError(
                "this is a conversation, but the tokenizer has no chat template; use an instruction model's"
                " tokenizer, or give one with chat_template= (--chat-template)"
            )
        renderings = self._samples(self._template, conversation)
        if self.tokenization.allow_special:
            self._refuse_templated(conversation, renderings[0].text)
        for turn, message in enumerate(conversation.messages):
            said = " ".join(map(str, message.values()))
            if not self.tokenization.allow_special and (token := self.special_tokens.first_in(said)):
                self._refuse_templated(conversation, renderings[0].text)
                raise BadRecordError(
                    f"message {turn} holds the special token {quote(token)}, which would pass for the"
                    " template's own; remove it, or pass allow_special=True (--allow-special)"
                )
        for key in (set().union(*conversation.messages) - MESSAGE_KEYS) & self._words:
            if self._uses(key, conversation):
                block.read_within(row, key)
        for name in {*self._variables, *conversation.options} - self._words:
            block.doubt(
                [row], f"the chat template never uses {quote(name)}, which {{n record}} gave it; check the name"
            )
        for rendering in renderings:
            self._note_losses(rendering, block, row)
        if self._date is None and renderings[0].is_dated:
            block.tally(GUESSED, f"the date is {DEFAULT_DATE:%Y-%m-%d}, unless date= (--date) gives another", row)
        return renderings

    def _note_losses(self, rendering: Rendering, block: Block, row: int) -> None:
        for trace in rendering.lost:
            name = _LOST_NAMES.get(trace.kind, f"{trace.kind} turn")
            if trace.kind not in WRITTEN and trace.end < 0:
                fix = "pass ignore=['tools'] (--ignore tools)" if trace.kind == TOOLS else "change it with convert="
                raise BadRecordError(
                    f"the chat template drops the {name} {quote(trace.text)}, on which the answer may rest; give a"
                    f" template that keeps it (--chat-template), or {fix}"
                )
            block.tally(LOST, name, row)
            block.doubt([row], f"the chat template drops text ({name}) {_KEEP_IT}", quote(trace.text))
        if rendering.empty_answers:
            block.tally(DOUBTED, _EMPTY_ANSWER, row, rendering.empty_answers)
        if not rendering.stops and not self._gets_eos(rendering):
            block.doubt([row], _NO_STOP_IN_TEMPLATE)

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
        closed = np.insert(values, ids.offsets[1:][gets_eos], self.tokenization.ending or 0)
        return Ragged(closed, ids.offsets + offsets_of(gets_eos))

    def _refuse_templated(self, conversation: Conversation, text: str) -> None:
        """Refuse a prompt that starts with the special token that the template itself starts with."""
        if (opening := self.special_tokens.first_in(text)) and conversation.question.startswith(opening):
            raise BadRecordError(
                f"the prompt starts with {quote(opening)}, so it has been through a chat template already; pass"
                " chat_template=False (--chat-template none) with allow_special=True (--allow-special)"
            )

    def _uses(self, key: str, conversation: Conversation) -> bool:
        """Whether the text depends on that key in each turn that has it."""
        text = self._template.render(conversation).text
        for turn, message in enumerate(conversation.messages):
            if not is_empty(message.get(key)):
                messages = list(conversation.messages)
                messages[turn] = {name: value for name, value in message.items() if name != key}
                with suppress(BadRecordError):
                    if self._template.render(replace(conversation, messages=messages)).text == text:
                        return False
        return True

    def _gets_eos(self, rendering: Rendering) -> bool:
        is_open = not rendering.stops and rendering.spans[-1][1] == len(rendering.text)
        return is_open and self.tokenization.ending is not None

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


def _whole(template: ChatTemplate, conversation: Conversation) -> list[Rendering]:
    return [template.render(conversation)]


def as_prompt(template: ChatTemplate, conversation: Conversation) -> list[Rendering]:
    """The dialogue up to the generation prompt. It is first rendered with an answer, to find what would be lost."""
    answered = template.render(replace(conversation, messages=[*conversation.messages, _ANY_ANSWER]))
    lost = [trace for trace in answered.lost if trace.kind != REASONING]
    return [replace(answered, text=template.prompt(conversation), spans=[], lost=lost, stops=True, empty_answers=0)]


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
