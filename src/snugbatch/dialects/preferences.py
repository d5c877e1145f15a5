"""Records that prefer one answer to another, in TRL's, ShareGPT's, Alpaca's and Anthropic's conventions."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import numpy as np

from snugbatch.chat.contents import Completion, Content, Conversation
from snugbatch.core.findings import DOUBTED, GUESSED
from snugbatch.core.problems import BadRecordError, encodable, quote
from snugbatch.dialects.dialogues.parts import HAS_IMAGE_PARTS
from snugbatch.dialects.dialogues.records import (
    TURN_FIELDS,
    as_turns,
    is_turns,
    prompt_turns,
    read_conversation,
    text_of,
)
from snugbatch.dialects.dialogues.turns import read_turns
from snugbatch.fields.preference import SIDES
from snugbatch.inputs.blocks import Block, Values
from snugbatch.inputs.records import Record, from_json
from snugbatch.tokenizing.marks import MarkedIds, marked, whole_numbers

_PROMPT_FIELDS = ("prompt", "question", "input")
_COMMON_START = GUESSED, "the prompt is what 'chosen' and 'rejected' both start with"
_AS_TURNS = GUESSED, "a prompt and answers in plain text are turns for the chat template"
_NO_PROMPT = DOUBTED, "the two answers have no prompt in {n record}; if they reply to something, give that as 'prompt'"
_MARGIN = (
    DOUBTED,
    "'margin' is not read, in {n record}; for RewardTrainer to use it, pass keep=['margin'] (--keep margin)",
)


def read_pairs(block: Block, *, has_template: bool) -> dict[str, Values]:
    """Give each record's "input_ids": its chosen and its rejected sequence, each with the prompt."""
    pairs: list[Any] = [None] * len(block)
    for row, record in block.rows():
        try:
            pairs[row] = _read_pair(record, has_template)
            if HAS_IMAGE_PARTS in record.notes or from_json(record.take("images", "image")) not in (None, []):
                raise BadRecordError("the record has images, and preferences are of text alone; remove the record")
        except BadRecordError as error:
            pairs[row] = error
            record.notes.clear()
        if record.first("margin") and "margin" not in record.kept:
            record.notes.add(_MARGIN)
    return {"input_ids": pairs}


def _read_pair(record: Record, has_template: bool) -> list[Content]:
    if record.first("chosen_ids") and record.first("rejected_ids"):
        return [_read_ids(record, f"{side}_ids") for side in SIDES]
    if missing := [side for side in SIDES if not record.first(side)]:
        found = ", ".join(map(quote, list(record.fields)[:20])) or "none"
        raise BadRecordError(
            f"the record has no {quote(missing[0])}; the fields found are {found}; name the better answer 'chosen' and"
            " the worse one 'rejected'"
        )
    answers = [_answer(record, side) for side in SIDES]
    if all(isinstance(answer, str) for answer in answers) and not record.first(*TURN_FIELDS, "instruction"):
        name = record.first(*_PROMPT_FIELDS)
        if record.peek(name) == "" if name else answers[0][:1] != answers[1][:1]:
            record.notes.add(_NO_PROMPT)
        if name is None:
            record.notes.add(_COMMON_START)
            return [*answers]
        if not is_turns(from_json(record.peek(name))):
            if not has_template:
                return [Completion(encodable(text_of(record, name), quote(name)), answer) for answer in answers]
            record.notes.add(_AS_TURNS)
    return [
        *_read_dialogues(record, [as_turns(one, side, "assistant") for one, side in zip(answers, SIDES, strict=True)])
    ]


def _answer(record: Record, side: str) -> Any:
    """Text, a turn or turns. An answer may itself be JSON text, so only that of turns is parsed."""
    value = record.take(side)
    if not isinstance(value, str):
        return value if isinstance(value, Mapping) or is_turns(from_json(value)) else text_of(record, side)
    first = parsed[0] if is_turns(parsed := from_json(value)) else parsed
    is_turn = isinstance(first, Mapping) and ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys())
    return parsed if is_turn else encodable(value, quote(side))


def _read_dialogues(record: Record, answers: list[list[Any]]) -> list[Conversation]:
    chosen, rejected = (read_turns(turns, record.notes)[0] for turns in answers)
    if chosen[0]["role"] == "assistant":
        prompt = _prompt(record)
        if not prompt or read_turns(prompt, record.notes)[0][-1]["role"] == "assistant":
            lack = "the prompt ends with the assistant's turn" if prompt else "the record has no prompt"
            raise BadRecordError(f"{lack}; give what the two answers reply to as 'prompt'")
        return [_conversation(record, turns, prompt) for turns in answers]

    if from_json(record.peek("messages")) == answers[0]:  # UltraFeedback has the chosen dialogue twice.
        record.take("messages")
    # Whole dialogues. A prompt beside them is a copy of their start, unless it has turns that they lack.
    record.notes.add(_COMMON_START)
    given = from_json(record.take("prompt"))
    before = read_turns(given, record.notes)[0] if is_turns(given) else []
    if before != chosen[: len(before)]:
        chosen, rejected = before + chosen, before + rejected
    shared = len([*takewhile(lambda turns: turns[0] == turns[1], zip(chosen[:-1], rejected[:-1], strict=False))])
    return [_conversation(record, turns[shared:], turns[:shared]) for turns in (chosen, rejected)]


def _conversation(record: Record, turns: list[Any], prompt: list[Any]) -> Conversation:
    """Each side reads the record afresh, since a field that has been read, such as `system`, is passed over."""
    conversation = read_conversation(fresh := Record(record.value), turns, prompt)
    record.read |= fresh.read
    record.notes |= fresh.notes
    return conversation


def _prompt(record: Record) -> list[Any]:
    """`messages` beside a `prompt` is mostly the chosen dialogue once more."""
    name = record.first("prompt") if record.first(*TURN_FIELDS, "instruction") else record.first(*_PROMPT_FIELDS)
    if name is None or record.first("instruction"):
        return prompt_turns(record)
    turns = from_json(record.take(name))
    return as_turns(turns if is_turns(turns) else text_of(record, name), name, "user")


def _read_ids(record: Record, name: str) -> MarkedIds:
    """TRL's tokenized form, as marked ids."""
    parts = [name] if from_json(record.take("prompt_ids")) in (None, []) else ["prompt_ids", name]
    *prompt, answer = (
        whole_numbers(from_json(record.take(part)), quote(part), "a list of token ids") for part in parts
    )
    if (lowest := min(ids.min() for ids in (*prompt, answer))) < 0:
        raise BadRecordError(f"the id {lowest} is negative; check the input")
    return MarkedIds(np.concatenate([*(marked(ids, False) for ids in prompt), answer]))
