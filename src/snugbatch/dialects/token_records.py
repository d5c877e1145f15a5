"""What one record holds: text, ids, a prompt with its completion, or a conversation."""

import numbers
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from snugbatch.chat.contents import Completion, Content, Conversation, Message
from snugbatch.core.problems import BadRecordError, encodable, quote
from snugbatch.core.types import Array
from snugbatch.dialects.dialogues.records import (
    ALPACA_ANSWERS,
    ANSWER_KEYS,
    BESIDE_DIALOGUES,
    PROMPT_KEYS,
    SAMPLE_KEYS,
    TURN_FIELDS,
    alpaca_prompt,
    dialogue_scope,
    is_turns,
    messages_of,
    prompt_turns,
    read_conversation,
    take_parsed,
    take_turns,
    text_of,
)
from snugbatch.dialects.dialogues.turns import read_turns
from snugbatch.inputs.records import Record, Scope, folded, from_json
from snugbatch.tokenizing.marks import IGNORED, MarkedIds, marked, whole_numbers

#: By these, the header of a table is known.
TABLE_KEYS = ("tokens", "input_ids", "messages", "prompt", "text", "labels", "completion")
#: Beside ids, each of these says with 1 and 0 which tokens are trained on.
LOSS_MASK_FIELDS = ("loss_mask", "completion_mask", "assistant_masks")
ID_FIELDS = ("tokens", "input_ids")
#: All that changes the meaning of the ids beside it.
BESIDE_IDS = ("labels", *LOSS_MASK_FIELDS, "attention_mask")
_MASKS = frozenset((*LOSS_MASK_FIELDS, "prompt_length", "seq_lengths"))


def read_record(record: Record, field: str | None, *, has_template: bool = False) -> Content:
    if record.fields is not record.value:
        if field is not None and not isinstance(record.value, str):
            raise BadRecordError(
                f"{quote(record.value)} has no fields, so no {quote(field)}; leave field (--field) out"
            )
        if is_turns(record.value):
            return read_conversation(record, read_turns(record, "messages", record.value))
        return _read_value(record.value, "the record")
    content = _read_usual(record, has_template) if field is None else _read_field(record, field)
    if len(record.read) < len(record.fields):
        if isinstance(content, Conversation | Completion) and record.first("label", "kto_tag", "chosen", "text"):
            _read_verdict(record, content)
            _refuse_preferences(record, content)
            if isinstance(text := record.peek("text"), str) and _is_made_from(text, messages_of(content)):
                record.take("text")
        elif isinstance(content, Conversation) and isinstance(prompt := record.peek("prompt"), str):  # noqa: SIM102
            if prompt == content.question:  # As in UltraChat. The account would find the same, more slowly.
                record.take("prompt")
        record.scope = partial(_scope, record, content, field)
    return content


def known_beside(field: str | None) -> frozenset[str]:
    """The keys that have a meaning beside text or ids. Whoever names a field has chosen among a record's readings."""
    if field is None:
        return _MASKS | SAMPLE_KEYS - {"tokens"}
    return _MASKS.union(PROMPT_KEYS, TURN_FIELDS) if folded(field) in ANSWER_KEYS else _MASKS


def _scope(record: Record, content: Content, field: str | None) -> Scope:
    if isinstance(content, MarkedIds):
        return Scope("", _MASKS)
    if isinstance(content, str):
        return Scope(content, known_beside(field))
    if field is not None:
        return Scope(messages_of(content), known_beside(field) | BESIDE_DIALOGUES, is_dialogue=True)
    return dialogue_scope(record, messages_of(content))


def _is_made_from(text: str, messages: list[Message]) -> bool:
    said = (turn.get("content", "") for turn in messages if turn["role"] != "system")
    return all(line.strip() in text for own in said for line in own.splitlines())


def _read_usual(record: Record, has_template: bool) -> Content:
    has_text = record.peek("text") is not None
    if has_text and not _may_be_ids(value := record.peek("tokens")):
        raise BadRecordError(
            f"'tokens' is {quote(value)}, not token ids; to read 'text' instead, pass field='text' (--field text)"
        )
    if name := record.first(*ID_FIELDS, "messages"):
        return _read_field(record, name)
    if record.first("prompt") and record.first("completion"):
        return _read_completion(record, "prompt", "completion", has_template)
    if has_template or not has_text:  # A dialogue outranks the text that was made from it.
        if name := record.first(*TURN_FIELDS):
            return _read_field(record, name)
        if record.first("instruction") and record.first(*ALPACA_ANSWERS):
            answer = {"role": "assistant", "content": text_of(record, *ALPACA_ANSWERS)}
            return read_conversation(record, [*alpaca_prompt(record), answer])
        if record.first("question") and record.first("answer"):
            return _read_completion(record, "question", "answer", has_template)
    if has_text:
        return _read_field(record, "text")
    _refuse_preferences(record, None)
    raise BadRecordError(
        "the record has no 'text', 'tokens', 'input_ids', 'messages', 'conversations', 'prompt' with 'completion', or"
        f" 'instruction' with 'output'; the fields found are {_found(record)}; name the one to use with field="
        " (--field), or a prompt and its answer as in rename={'problem': 'prompt', 'solution': 'completion'} (--rename)"
    )


def _read_field(record: Record, name: str) -> Content:
    name = name if name in record.fields else folded(name)
    if (value := record.take(name) if name == "text" else take_parsed(record, name)) is None:
        raise BadRecordError(f"the field {quote(name)} is missing; the fields found are {_found(record)}")
    if is_turns(value) or (name in ANSWER_KEYS and isinstance(value, Mapping)):
        turns = read_turns(record, name, [value] if isinstance(value, Mapping) else value)
        is_answer = name in ANSWER_KEYS and turns[0]["role"] == "assistant"
        return read_conversation(record, turns, prompt_turns(record) if is_answer else ())
    if name in ID_FIELDS and (name == "input_ids" or not isinstance(value, str) or value.startswith("[")):
        return _with_masks(whole_numbers(from_json(value), quote(name), "a list of token ids"), record)
    return _read_value(value, quote(name))


def _found(record: Record) -> str:
    fields = list(record.fields.items())[:20]
    return ", ".join(quote(key) + " (null)" * (value is None) for key, value in fields) or "none"


def _read_verdict(record: Record, content: Conversation | Completion) -> None:
    """KTO's label says whether the last answer is good. The turns before that are its prompt."""
    name = record.first("label", "kto_tag") or ""
    if (verdict := str(record.peek(name)).strip().lower()) not in ("true", "false"):
        return
    if verdict == "false" and name not in record.kept:
        raise BadRecordError(
            f"{quote(name)} is false, which marks an answer to avoid, as in KTO; leave such records out with"
            f" skip_bad=True (--skip-bad), or store the label with keep=[{quote(name)}] (--keep {name})"
        )
    record.take(name)
    if isinstance(content, Conversation) and not record.first("completion"):
        asked = [number for number, turn in enumerate(content.messages) if turn["role"] == "user"]
        content.untrained = content.untrained.union(range(max(asked, default=0)))


def _refuse_preferences(record: Record, content: Conversation | Completion | None) -> None:
    """Some records keep their answers apart from the dialogue."""
    is_answered = isinstance(content, Completion) or (
        content and [turn["role"] for turn in content.messages[-1:]] == ["assistant"]
    )
    if not is_answered and record.first("chosen") and record.first("rejected"):
        fix = "field='chosen' (--field chosen)"
        if isinstance(record.peek("chosen"), str) and (prompt := record.first("instruction", "prompt", "question")):
            answer = {"instruction": "output", "prompt": "completion", "question": "answer"}[prompt]
            fix = f"rename={{'chosen': {answer!r}}} (--rename chosen={answer}) and ignore=['rejected'] (--ignore)"
        raise BadRecordError(f"this record is a preference between two answers; to train on the chosen one, pass {fix}")


def _may_be_ids(value: Any) -> bool:
    """Corpora often keep a count of tokens, or a list of words, beside their text."""
    has_words = isinstance(value, list | tuple) and bool(value) and isinstance(value[0], str)
    return not (has_words or isinstance(value, numbers.Number))


def _read_value(value: Any, name: str) -> Content:
    if isinstance(value, str):
        if not value:
            raise BadRecordError(f"{name} is empty; remove the record")
        return encodable(value, name)
    ids = whole_numbers(value, name, "text or a list of token ids")
    return MarkedIds(ids - (ids < 0))


def _read_completion(record: Record, asked: str, answered: str, has_template: bool) -> Content:
    """The answer to a prompt in plain text may itself be JSON text, unless that spells the assistant's turns."""
    prompt, completion, parsed = take_parsed(record, asked), record.peek(answered), take_parsed(record, answered)
    is_spelt = is_turns(parsed) and parsed[0].get("role", parsed[0].get("from")) in ("assistant", "gpt")
    if is_spelt or not (isinstance(prompt, str) and isinstance(completion, str)):
        return read_conversation(record, take_turns(record, answered, "assistant"), take_turns(record, asked, "user"))
    if not completion:
        raise BadRecordError(f"{quote(answered)} is empty, so there is nothing to train on; remove the record")
    plain = Completion(encodable(prompt, repr(asked)), encodable(completion, repr(answered)))
    if not has_template:
        return plain
    question, answer = messages_of(plain)
    return read_conversation(record, [answer], [question])


def _with_masks(ids: Array, record: Record) -> MarkedIds:
    def beside(name: str, allowed: Any, rule: str) -> Array | None:
        given = from_json(record.peek(name))
        if given is None or (name == "labels" and name in record.kept):  # Kept labels are a classifier's.
            return None
        if record.first("tokens") and isinstance(given, str | numbers.Number):  # A class, which is counted as unread.
            return None
        record.take(name)
        given = np.asarray(given, np.int64) if _is_flags(given) else given
        values = whole_numbers(given, quote(name), "a list with an entry for each id")
        if len(values) != len(ids):
            raise BadRecordError(f"{quote(name)} has {len(values):,} entries for {len(ids):,} ids; give one for each")
        if (wrong := np.flatnonzero((values != allowed[0]) & (values != allowed[1]))).size:
            raise BadRecordError(f"{name}[{wrong[0]}] is {values[wrong[0]]} beside the id {ids[wrong[0]]}; {rule}")
        return values

    trained = ids >= 0
    rule = f"a label must be its own id or {IGNORED}, and not shifted"
    if (labels := beside("labels", (np.abs(ids), IGNORED), rule)) is not None:
        trained &= labels != IGNORED
    for name in LOSS_MASK_FIELDS:
        if (mask := beside(name, (0, 1), "a mask holds 0 and 1")) is not None:
            trained &= mask == 1
    tokens = marked(np.abs(ids), trained)
    if (attended := beside("attention_mask", (0, 1), "a mask holds 0 and 1")) is not None:
        tokens = tokens[attended == 1]  # The rest is padding from an earlier tool.
        if not tokens.size:
            raise BadRecordError("'attention_mask' is all 0, so the record is empty; remove it")
    return MarkedIds(tokens)


def _is_flags(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        return bool(values.dtype.kind == "b")
    return isinstance(values, list) and set(map(type, values)) == {bool}
