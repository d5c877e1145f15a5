"""Records that prefer one answer to another, in TRL's, ShareGPT's, Alpaca's and Anthropic's conventions."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from snugbatch.chat.contents import Completion, Content, Conversation, Message
from snugbatch.core.findings import DOUBTED, GUESSED
from snugbatch.core.problems import BadRecordError, encodable, quote
from snugbatch.dialects.dialogues.parts import HAS_IMAGE_PARTS
from snugbatch.dialects.dialogues.records import (
    TURN_FIELDS,
    dialogue_scope,
    is_turns,
    messages_of,
    prompt_turns,
    read_conversation,
    take_parsed,
    take_turns,
    text_of,
)
from snugbatch.fields.preference import SIDES
from snugbatch.inputs.blocks import Block, Values
from snugbatch.inputs.records import Record, Scope, from_json
from snugbatch.tokenizing.marks import MarkedIds, marked, whole_numbers

_PROMPT_FIELDS = ("prompt", "question", "input")
_COMMON_START = GUESSED, "the prompt is what 'chosen' and 'rejected' both start with"
_AS_TURNS = GUESSED, "a prompt and answers in plain text are turns for the chat template"
_NO_PROMPT = DOUBTED, "the two answers have no prompt in {n record}; if they reply to something, give that as 'prompt'"
_LEAST_PROMPT = 4  # Two whole texts have a prompt if they start with so many characters alike.
_OPENAI_SIDES = ("preferred_output", "non_preferred_output")


def read_pairs(block: Block, *, has_template: bool) -> dict[str, Values]:
    """Give each record's "input_ids": its chosen and its rejected sequence, each with the prompt."""
    pairs: list[Any] = [None] * len(block)
    for row, record in block.rows():
        try:
            pairs[row] = _read_pair(record, has_template)
            if HAS_IMAGE_PARTS in record.notes or from_json(record.take("images", "image")) not in (None, []):
                raise BadRecordError("the record has images, and preferences are of text alone; remove the record")
            record.scope = partial(_scope, record, pairs[row])
        except BadRecordError as error:
            pairs[row] = error
            record.notes.clear()
    return {"input_ids": pairs}


def _scope(record: Record, pair: Sequence[Content]) -> Scope:
    messages: list[Message] = []
    for side in pair:
        if isinstance(side, Conversation | Completion):
            messages += messages_of(side)
        elif isinstance(side, str):
            start = side[:_LEAST_PROMPT] if all(str(own).startswith(side[:_LEAST_PROMPT]) for own in pair) else ""
            messages += [{"role": "user", "content": start}, {"role": "assistant", "content": side}]
        else:
            return Scope("", ["margin"])
    return dialogue_scope(record, messages)


def _read_pair(record: Record, has_template: bool) -> Sequence[Content]:
    if record.first("chosen_ids") and record.first("rejected_ids"):
        return [_read_ids(record, f"{side}_ids") for side in SIDES]
    if all(map(record.first, _OPENAI_SIDES)) and isinstance(given := from_json(record.peek("input")), Mapping):
        record.take("input")
        asked = record.enter("input", given)
        prompt = take_turns(asked, "messages", "user")
        return [read_conversation(asked, take_turns(record, side, "assistant"), prompt) for side in _OPENAI_SIDES]
    if missing := [side for side in SIDES if not record.first(side)]:
        found = ", ".join(map(quote, list(record.fields)[:20])) or "none"
        raise BadRecordError(
            f"the record has no {quote(missing[0])}; the fields found are {found}; name the answers as in"
            " rename={'better': 'chosen', 'worse': 'rejected'} (--rename)"
        )
    are_texts = not any(isinstance(own := take_parsed(record, side), Mapping) or is_turns(own) for side in SIDES)
    if are_texts and not record.first(*TURN_FIELDS, "instruction"):
        answers = [encodable(text_of(record, side), quote(side)) for side in SIDES]
        name = record.first(*_PROMPT_FIELDS)
        if record.peek(name) == "" if name else answers[0][:1] != answers[1][:1]:
            record.notes.add(_NO_PROMPT)
        if name is None:
            record.notes.add(_COMMON_START)
            return answers
        if not is_turns(take_parsed(record, name)):
            if not has_template:
                return [Completion(encodable(text_of(record, name), quote(name)), answer) for answer in answers]
            record.notes.add(_AS_TURNS)
    return _read_dialogues(record, *(take_turns(record, side, "assistant") for side in SIDES))


def _read_dialogues(record: Record, chosen: list[Message], rejected: list[Message]) -> list[Conversation]:
    if not (chosen and rejected):
        raise BadRecordError("an answer has no turn; remove the record")
    if (chosen[0]["role"] == "assistant") != (rejected[0]["role"] == "assistant"):
        raise BadRecordError("one side is a whole dialogue, and the other only an answer; give both in the same form")
    if chosen[0]["role"] == "assistant":
        prompt = _prompt(record)
        if not prompt or prompt[-1]["role"] == "assistant":
            lack = "the prompt ends with the assistant's turn" if prompt else "the record has no prompt"
            raise BadRecordError(f"{lack}; give what the two answers reply to as 'prompt', as with rename= (--rename)")
        return [read_conversation(record, turns, prompt) for turns in (chosen, rejected)]

    if from_json(record.peek("messages")) == from_json(record.peek("chosen")):  # As in UltraFeedback.
        record.take("messages")
    # Whole dialogues. A prompt beside them is a copy of their start, unless it has turns that they lack.
    record.notes.add(_COMMON_START)
    before = take_turns(record, "prompt", "user") if is_turns(from_json(record.peek("prompt"))) else []
    if before != chosen[: len(before)]:
        chosen, rejected = before + chosen, before + rejected
    shared = len([*takewhile(lambda turns: turns[0] == turns[1], zip(chosen[:-1], rejected[:-1], strict=False))])
    return [read_conversation(record, turns[shared:], turns[:shared]) for turns in (chosen, rejected)]


def _prompt(record: Record) -> list[Message]:
    """`messages` beside a `prompt` is mostly the chosen dialogue once more."""
    name = record.first("prompt") if record.first(*TURN_FIELDS) else record.first(*_PROMPT_FIELDS)
    return prompt_turns(record) if name is None or record.first("instruction") else take_turns(record, name, "user")


def _read_ids(record: Record, name: str) -> MarkedIds:
    """TRL's tokenized form, as marked ids."""
    parts = [name] if from_json(record.take("prompt_ids")) in (None, []) else ["prompt_ids", name]
    *prompt, answer = (
        whole_numbers(from_json(record.take(part)), quote(part), "a list of token ids") for part in parts
    )
    if (lowest := min(ids.min() for ids in (*prompt, answer))) < 0:
        raise BadRecordError(f"the id {lowest} is negative; check the input")
    return MarkedIds(np.concatenate([*(marked(ids, False) for ids in prompt), answer]))
