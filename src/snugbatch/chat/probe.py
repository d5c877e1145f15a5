"""What a template does around any turn, learnt by rendering a few made-up conversations."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import product, takewhile
from typing import Any

from snugbatch.chat.contents import Message
from snugbatch.chat.forms import Form
from snugbatch.core.problems import BadRecordError

#: From messages, tools and whether to add the generation prompt, to text. It raises `BadRecordError`.
Render = Callable[[list[Message], Any, bool], str]

_SYSTEM, _QUESTION, _ANSWER, _AGAIN, _LAST, _VALUE, _RESULT = (f"Probe{letter}" for letter in "abcdefg")
_ID, _NAME = "call12345", "probe_tool"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A tool", "parameters": _PARAMETERS}}]
_TAG = r"<[^<>\s]+>"


def _turn(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def _call(arguments: Any) -> Message:
    function = {"name": _NAME, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": _ID, "type": "function", "function": function}]}


class TemplateProbe:
    """The form that a template takes, its generation prompts, and its stop tokens.

    `tokens` are the tokenizer's added ones. Anything in angle brackets is taken for a token too.
    """

    def __init__(self, render: Render, tokens: Iterable[str], eos: str | None, has_tools: bool) -> None:
        self._render, self._tokens, self._eos = render, sorted(filter(str.strip, tokens), key=len, reverse=True), eos
        self._tools = _TOOLS if has_tools else None
        self.form, self._opening = Form(), [_turn("user", _QUESTION)]
        #: Whether the template took the simplest conversation. If not, nothing is known of it.
        self.is_known = self._find_text_form()
        self.writes_arguments = self._find_call_form()
        #: By who spoke last, all that follows their text when the model is prompted.
        self._prompts: dict[str, str] = {}
        #: What opens a turn, for templates that close turns with no token.
        self._headers: list[str] = []
        self._stops: set[str] = set()
        self._learn_turns()
        self._answer_stop = _any_of(self._stops)
        self._learn_calls()
        self._any_stop = _any_of(self._stops)
        self._shared_end = lru_cache(1024)(self._find_shared_end)
        self.frame = lru_cache(256)(self._find_frame)

    def prompt_after(self, speaker: str) -> str:
        return self._prompts.get(speaker) or self._prompts["user"]

    def prompt_end(self, text: str, start: int, end: int, speaker: str) -> int | None:
        """The end of the generation prompt that follows `speaker`, or of as much of it as `text[start:end]` has."""
        prompt = self.prompt_after(speaker)
        if (place := text.find(prompt, start, end)) >= 0:
            return place + len(prompt)
        length = self._shared_end(prompt, text[start:end])
        return start + length if length else None

    def stop_end(self, text: str, start: int, end: int) -> int | None:
        """The end of the first stop token in `text[start:end]`: an answer's or, failing that, a call's own."""
        stop = self._answer_stop.search(text, start, end) or self._any_stop.search(text, start, end)
        return stop.end() if stop else None

    def plain_end(self, text: str, start: int, end: int) -> int | None:
        """Where a turn ends that has no stop token in `text[start:end]`: before the next one's header."""
        if end < len(text):
            places = [place for header in self._headers if (place := text.rfind(header, start, end)) >= 0]
            if not places:
                return None
            end = min(places)
        elif text.endswith(self._epilogue, start):
            end -= len(self._epilogue)
        return start + len(text[start:end].rstrip() or text[start:end])

    def _find_frame(self, roles: tuple[str, ...]) -> list[str] | None:
        """What is written before, between and after the texts of such turns, if each text comes once and in order."""
        cells = re.split(r"Probe(\d+)x", self._probe([_turn(role, f"Probe{n}x") for n, role in enumerate(roles)]))
        return cells[::2] if cells[1::2] == list(map(str, range(len(roles)))) else None

    def _find_shared_end(self, prompt: str, gap: str) -> int:
        """Earlier turns often lack the prompt's last part, such as `<think>`."""
        match = SequenceMatcher(None, gap, prompt, autojunk=False).find_longest_match()
        whole = len(self._shared_start(prompt, prompt[: match.b + match.size]))
        return match.a + whole - match.b if whole > match.b else 0

    def _find_text_form(self) -> bool:
        for question, system, parts in product((_QUESTION, ""), ([], [_turn("system", _SYSTEM)]), (False, True)):
            form, opening = Form(parts=parts), [*system, _turn("user", _QUESTION)]
            if _ANSWER in (text := self._probe([*opening, _turn("assistant", _ANSWER)], form)) and question in text:
                self.form, self._opening = form, opening
                return True
        return False

    def _find_call_form(self) -> bool:
        def writes(form: Form, arguments: Any, wrongly: str) -> bool:
            text = self._probe([*self._opening, _call(arguments)], form, tools=_TOOLS).rpartition(_QUESTION)[2]
            return _VALUE in text and _NAME in text and wrongly not in text

        bare, filled = (
            self._probe([*self._opening, _call({})], replace(self.form, needs_content=needs), tools=_TOOLS)
            for needs in (False, True)
        )
        is_left_open = bare != filled and filled.startswith(bare)
        for needs_content in (is_left_open, not is_left_open):
            forms = []
            for nested in (True, False):
                form = replace(self.form, needs_content=needs_content, nested=nested)
                as_text = writes(replace(form, object_arguments=False), f'{{"key": "{_VALUE}"}}', '\\"')
                # A template that prints an object as Python does was written for text.
                as_object = writes(form, {"key": _VALUE}, "{'key'" if as_text else "\0")
                if as_text or as_object:
                    forms.append(replace(form, object_arguments=as_object, text_arguments=as_text))
            if forms:
                self.form = replace(forms[0], nested=None) if len(forms) == 2 else forms[0]
                return True
        self.form = replace(self.form, needs_content=True, text_arguments=True)
        return False

    def _learn_turns(self) -> None:
        asked = self._opening
        answered = [*asked, _turn("assistant", _ANSWER)]
        once = self._probe(answered)
        twice = self._probe([*answered, _turn("user", _AGAIN), _turn("assistant", _LAST)]) or once
        unprompted = _between(self._probe(asked), _QUESTION)
        prompt = _between(self._probe(asked, prompting=True), _QUESTION)
        before_answer = _between(twice if _QUESTION in twice else once, _QUESTION, _ANSWER)
        # Without a generation prompt, the header before a plain answer stands for one.
        self._is_promptless = prompt == unprompted and before_answer.strip() != prompt.strip()
        self._prompts["user"] = prompt = before_answer if self._is_promptless or not prompt else prompt
        closing = self._shared_start(unprompted, before_answer)
        #: What follows any whole conversation, as Phi's EOS does.
        self._epilogue = unprompted[len(closing) :]
        self._headers += filter(str.strip, [prompt[len(closing) :].rstrip()])
        last, followed = _between(once, _ANSWER).removesuffix(self._epilogue), _between(twice, _ANSWER, _AGAIN)
        self._is_unclosed = not last.strip()
        self._learn_ending(last, followed)

    def _learn_calls(self) -> None:
        called = [*self._opening, _call({"key": _VALUE})]
        returned = [*called, _turn("tool", _RESULT, tool_call_id=_ID, name=_NAME)]
        answered = self._probe([*returned, _turn("assistant", _ANSWER)], tools=_TOOLS)
        prompted = self._probe(returned, tools=_TOOLS, prompting=True)
        prompt = _between(answered if self._is_promptless else prompted, _RESULT, _ANSWER)
        self._prompts["tool"] = prompt.rpartition(_ID)[2].rpartition(_NAME)[2]
        anchor = _VALUE if self.writes_arguments else _NAME
        last = _between(self._probe(called, tools=_TOOLS).rpartition(_QUESTION)[2], anchor)
        followed = _between(answered.partition(_RESULT)[0], _VALUE) or last
        if not all(any(stop in ending for stop in self._stops) for ending in (last, followed)):
            self._learn_ending(last.removesuffix(self._epilogue), followed)

    def _learn_ending(self, last: str, followed: str) -> None:
        """From what follows the assistant's last word when nothing else does, and when another turn does."""
        shared = self._shared_start(last, followed)
        own, other = self._words(last[len(shared) :].strip()), self._words(followed[len(shared) :].lstrip())
        if len(own) > 1:  # The template adds more than a closing token to the last turn.
            stops = [next(filter(self._is_token, self._words(ending)), "") for ending in (last, followed)]
        elif own or self._is_unclosed:  # The last turn has a token of its own, or the next header serves as one.
            stops = own + other[:1]
        else:
            stops = [self._eos] if self._eos and self._eos in last else self._words(last.rstrip())[-1:]
        self._stops.update(filter(self._is_token, stops))
        self._headers += filter(str.strip, [followed[len(shared) :].partition(_NAME)[0].rstrip()])

    def _probe(
        self, messages: list[Message], form: Form | None = None, *, tools: Any = None, prompting: bool = False
    ) -> str:
        """The text, or none if the template refuses."""
        with suppress(BadRecordError):
            return self._render([*map((form or self.form).applied, messages)], tools or self._tools, prompting)
        return ""

    def _words(self, text: str) -> list[str]:
        tokens = [re.escape(token) for token in self._tokens if token in text]
        return re.findall("|".join([*tokens, _TAG, r"\w+", "."]), text, re.DOTALL)

    def _is_token(self, word: str) -> bool:
        return word in self._tokens or bool(re.fullmatch(_TAG, word))

    def _shared_start(self, one: str, other: str) -> str:
        """In whole words and tokens."""
        pairs = zip(self._words(one), self._words(other), strict=False)
        return "".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _between(text: str, first: str, second: str = "\0") -> str:
    """What follows `first`, up to `second` if that is there."""
    return text.partition(first)[2].partition(second)[0]
