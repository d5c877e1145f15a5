"""What one record holds: text, ids, a prompt with its completion, or a conversation."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from snugbatch.chat.contents import Completion, Content, Conversation
from snugbatch.core.problems import BadRecordError, encodable, quote
from snugbatch.core.types import Array
from snugbatch.dialects.dialogues.records import (
    ALPACA_ANSWERS,
    TURN_FIELDS,
    alpaca_prompt,
    as_turns,
    is_turns,
    prompt_turns,
    read_conversation,
    text_of,
)
from snugbatch.inputs.records import Record, folded, from_json
from snugbatch.tokenizing.marks import IGNORED, MarkedIds, marked, whole_numbers

#: A record is read from the first of these that it has, and failing those as ShareGPT's or Alpaca's.
USUAL_FIELDS = ("tokens", "input_ids", "messages", "prompt", "text")
#: By these, the header of a table is known.
TABLE_KEYS = (*USUAL_FIELDS, "labels", "completion")
#: Beside ids, each of these says with 1 and 0 which tokens are trained on.
LOSS_MASK_FIELDS = ("loss_mask", "completion_mask", "assistant_masks")
ID_FIELDS = ("tokens", "input_ids")
#: All that changes the meaning of the ids beside it.
BESIDE_IDS = ("labels", *LOSS_MASK_FIELDS, "attention_mask")


def read_record(record: Record, field: str | None, *, has_template: bool = False) -> Content:
    if record.fields is not record.value:
        if field is not None and not isinstance(record.value, str):
            raise BadRecordError(
                f"{quote(record.value)} has no fields, so no {quote(field)}; leave field (--field) out"
            )
        return _read_value(record.value, "the record", record)
    content = _read_usual(record, has_template) if field is None else _read_field(record, field)
    if isinstance(content, Conversation | Completion) and len(record.read) < len(record.fields):
        _refuse_preferences(record, content)
    return content


def _read_usual(record: Record, has_template: bool) -> Content:
    for name in (*USUAL_FIELDS, *TURN_FIELDS[1:]):
        if (value := record.peek(name)) is None:
            continue
        if name == "tokens" and not _may_be_ids(value) and record.peek("text") is not None:
            raise BadRecordError(
                f"'tokens' is {quote(value)}, not token ids; to read 'text' instead, pass field='text' (--field text)"
            )
        if name != "prompt":
            return _read_field(record, name)
        if record.peek("completion") is not None:
            return _read_completion(record, has_template)
    if record.first("instruction") and record.first(*ALPACA_ANSWERS):
        answer = {"role": "assistant", "content": text_of(record, *ALPACA_ANSWERS)}
        return read_conversation(record, [*alpaca_prompt(record), answer])
    _refuse_preferences(record, None)
    raise BadRecordError(
        "the record has no 'text', 'tokens', 'input_ids', 'messages', 'conversations', 'prompt' with 'completion', or"
        f" 'instruction' with 'output'; the fields found are {_found(record)}; name the one to use with field="
        " (--field), or rename a prompt and its answer to 'prompt' and 'completion'"
    )


def _read_field(record: Record, name: str) -> Content:
    if (value := record.take(name if name in record.fields else folded(name))) is None:
        raise BadRecordError(f"the field {quote(name)} is missing; the fields found are {_found(record)}")
    if name == "input_ids":
        return _with_masks(whole_numbers(value, "'input_ids'", "a list of token ids"), record)
    if name == "tokens" and not (isinstance(value, str) or is_turns(value)) and record.first(*BESIDE_IDS):
        return _with_masks(whole_numbers(value, "'tokens'", "a list of token ids"), record)
    if name in TURN_FIELDS and is_turns(turns := from_json(value)):
        return read_conversation(record, turns)
    if name == "chosen" and (isinstance(value, Mapping) or is_turns(value)):
        turns = as_turns(value, name, "assistant")
        is_whole = read_conversation(Record({}), turns).messages[0]["role"] != "assistant"
        return read_conversation(record, turns, () if is_whole else prompt_turns(record))
    return _read_value(value, quote(name), record)


def _found(record: Record) -> str:
    fields = list(record.fields.items())[:20]
    return ", ".join(quote(key) + " (null)" * (value is None) for key, value in fields) or "none"


def _refuse_preferences(record: Record, content: Conversation | Completion | None) -> None:
    """Some records hold an answer to avoid, or keep their answers apart from the dialogue."""
    name = record.first("label", "kto_tag")
    verdict = str(record.peek(name)).strip().lower() if name and content and name not in record.kept else None
    if name and verdict == "true":
        record.take(name)
    elif name and verdict == "false":
        raise BadRecordError(
            f"{quote(name)} is false, which marks an answer to avoid, as in KTO; leave such records out with"
            f" skip_bad=True (--skip-bad), or store the label with keep=[{quote(name)}] (--keep {name})"
        )
    is_answered = isinstance(content, Completion) or (
        content and [turn["role"] for turn in content.messages[-1:]] == ["assistant"]
    )
    if not is_answered and record.first("chosen") and record.first("rejected"):
        fix = "pass field='chosen' (--field chosen)"
        if isinstance(record.peek("chosen"), str) and record.first("instruction", "prompt"):
            fix = f"rename 'chosen' to {'output' if record.first('instruction') else 'completion'!r}"
        raise BadRecordError(f"this record is a preference between two answers; to train on the chosen one, {fix}")


def _may_be_ids(value: Any) -> bool:
    """Corpora often keep a count of tokens, or a list of words, beside their text."""
    has_words = isinstance(value, list | tuple) and bool(value) and isinstance(value[0], str)
    return not (has_words or isinstance(value, numbers.Number))


def _read_value(value: Any, name: str, record: Record) -> Content:
    if isinstance(value, str):
        if not value:
            raise BadRecordError(f"{name} is empty; remove the record")
        return encodable(value, name)
    if is_turns(value):
        return read_conversation(record, value)
    ids = whole_numbers(value, name, "text or a list of token ids")
    return MarkedIds(ids - (ids < 0))


def _read_completion(record: Record, has_template: bool) -> Content:
    prompt, completion = record.take("prompt"), record.take("completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        if not completion:
            raise BadRecordError("'completion' is empty, so there is nothing to train on; remove the record")
        if not has_template:
            return Completion(encodable(prompt, "'prompt'"), encodable(completion, "'completion'"))
    turns = as_turns(completion, "completion", "assistant")
    return read_conversation(record, turns, as_turns(prompt, "prompt", "user"))


def _with_masks(ids: Array, record: Record) -> MarkedIds:
    def beside(name: str, allowed: Any, rule: str) -> Array | None:
        given = record.peek(name)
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
