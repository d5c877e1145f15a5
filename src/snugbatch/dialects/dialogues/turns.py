"""One turn of OpenAI's, ShareGPT's or LLaMA-Factory's, as a `Message`."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from snugbatch.chat.contents import Message, function_of
from snugbatch.chat.forms import REASONING_KEYS
from snugbatch.core.findings import DOUBTED
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.dialects.dialogues.parts import IMAGE_PARTS, RESULT_PARTS, dialect_note, read_calls, read_parts
from snugbatch.inputs.records import Record, is_empty

#: A message has this key if its weight is 0.
UNTRAINED = "<untrained>"

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "chatbot", "bing", "bard"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_PLAIN_ROLES = ("user", "assistant", "system")
_OWN_KEYS = ("role", "content", UNTRAINED, IMAGE_PARTS, RESULT_PARTS)
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train", "training", "trainable")
_NOT_THE_ASSISTANTS = "a turn that is not the assistant's has a weight in {n record}, but carries no loss; set it to 0"
_SHAREGPT = dialect_note("ShareGPT")
_WRAPPED_RESULT = re.compile(r"<tool_response>\s*(.*?)\s*</tool_response>", re.DOTALL)


def read_turns(record: Record, name: str, turns: Sequence[Any]) -> list[Message]:
    """The turns that lay under that name in the record."""
    messages: list[Message] = []
    has_results = False
    for number, turn in enumerate(turns):
        if type(turn) is dict and len(turn) == 2:  # Most turns are a role and a text, and need no account.
            if type(turn.get("content")) is str and turn.get("role") in _PLAIN_ROLES:
                messages.append(turn)
                continue
            if type(turn.get("value")) is str and turn.get("from") in ("human", "gpt", "system"):
                messages.append({"role": _ROLES[turn["from"]], "content": turn["value"]})
                record.notes.add(_SHAREGPT)
                continue
        for message in _read_turn(record.enter(name, turn), f"message {number}"):
            has_results |= message["role"] == "tool"
            if message["role"] != "call":
                messages.append(message)
            elif messages and _continues(messages[-1], message):
                calls = messages[-1].get("tool_calls", []) + message["tool_calls"]
                messages[-1] = {**messages[-1], "tool_calls": calls}
            else:
                messages.append({**message, "role": "assistant"})
    return _in_order_of_calls(messages) if has_results else messages


def _continues(before: Message, call: Message) -> bool:
    """Calls are a part of the assistant's turn, though ShareGPT gives them their own."""
    has_only_calls = call.keys() <= {"role", "tool_calls", UNTRAINED}
    return before["role"] == "assistant" and has_only_calls and (UNTRAINED in before) == (UNTRAINED in call)


def _read_turn(turn: Record, place: str) -> list[Message]:
    """One message, or several if it holds several results."""
    if (speaker := turn.take("role", "from")) is None:
        raise BadRecordError(
            f"{place} is {quote(turn.value)}; it must have a 'role' and a 'content', or 'from' and 'value', so name"
            " its keys as in rename={'messages.speaker': 'messages.role'} (--rename)"
        )
    if "from" in turn.read:
        turn.notes.add(_SHAREGPT)
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise BadRecordError(f"{place} has the unknown role {quote(speaker)}; use system, user, assistant or tool")
    message = {"role": role, "content": turn.take("content", "value")}
    if turn.first(*_WEIGHT_KEYS) and _is_untrained(turn, role, place):
        message[UNTRAINED] = True
    if len(turn.read) < len(turn.fields) or role == "call":
        message |= {key: turn.take(key) for key in ("name", "tool_call_id")}
        _gather_reasoning(message, turn, place)
        _gather_calls(message, turn, place)
        # The chat template may know the other keys.
        message |= {key: own for key, own in turn.fields.items() if key not in turn.read and key not in _OWN_KEYS}
    if not isinstance(message["content"], str | None):
        message |= read_parts(message, turn, turn.first("content", "value") or "", place)
    # Arrow gives each turn every key that any has, as null.
    message = {key: value for key, value in message.items() if value is not None}
    results = message.pop(RESULT_PARTS, [])
    if not message.keys() & {"content", "tool_calls", "reasoning_content"} and not results:
        raise BadRecordError(f"{place} has no 'content', only {', '.join(map(quote, message))}; give it its text")
    if role not in ("assistant", "call") and ("tool_calls" in message or message.get("reasoning_content")):
        raise BadRecordError(f"{place} has calls or reasoning, but the role {quote(role)}; give them to the assistant")
    if not all(isinstance(response, dict) for response in message.get("tool_responses", ())):
        raise BadRecordError(f"the 'tool_responses' of {place} must be a list of objects")
    if results:
        if role not in ("user", "tool"):
            raise BadRecordError(f"{place} has a tool's result, but the role {quote(role)}; give it a turn of its own")
        return [*results, message] if not is_empty(message.get("content")) else results
    return _unwrapped(message, place) if role == "tool" else [message]


def _is_untrained(turn: Record, role: str, place: str) -> bool:
    weights = [weight for key in _WEIGHT_KEYS if (weight := turn.take(key)) is not None]
    for weight in weights:
        if not (isinstance(weight, int | float) and weight in (0, 1)):
            raise BadRecordError(
                f"the weight of {place} is {quote(weight)}, but a turn carries full loss or none; make it 0 or 1, as"
                " with convert= (--convert)"
            )
        if weight and role not in ("assistant", "call"):
            turn.notes.add((DOUBTED, _NOT_THE_ASSISTANTS))
    return not all(weights)


def _gather_calls(message: Message, turn: Record, place: str) -> None:
    if turn.peek("function_call"):
        turn.notes.add(dialect_note("OpenAI's older calls"))
    calls = [call for key in ("tool_calls", "function_call") for call in read_calls(turn, key, turn.take(key), place)]
    if message["role"] == "call":
        text, message["content"] = message["content"], None
        if isinstance(text, str) and text.lstrip().startswith("<think>") and "</think>" in text:
            thought, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
            message["reasoning_content"] = thought.strip()
        calls += read_calls(turn, turn.first("content", "value") or "", text, place)
    if calls:
        message["tool_calls"] = calls
    elif message["role"] == "call":
        raise BadRecordError(f"{place} is a call, but is empty; remove it")


def _gather_reasoning(message: Message, turn: Record, place: str) -> None:
    given = [text for key in REASONING_KEYS if (text := turn.take(key)) is not None]
    if not all(isinstance(text, str) for text in given) or len(set(given) - {""}) > 1:
        raise BadRecordError(f"the reasoning of {place} is {', '.join(map(quote, given))}; it must be one text")
    if given:
        message["reasoning_content"] = max(given)


def _unwrapped(result: Message, place: str) -> list[Message]:
    """The results without Hermes's tags, since the chat template writes its own."""
    if "<tool_response>" not in result["content"]:
        return [result]
    if _WRAPPED_RESULT.sub("", result["content"]).strip():
        raise BadRecordError(f"{place} has text beside its <tool_response>; remove the tags, which a template adds")
    return [{**result, "content": text} for text in _WRAPPED_RESULT.findall(result["content"])]


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Most templates write neither id nor name, so only its place says which call a result answers."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        calls = ordered[-1].get("tool_calls", []) if is_result and ordered else []
        ordered += _sorted_by(calls, run) if len(calls) > 1 else run
    return ordered


def _sorted_by(calls: list[dict[str, Any]], results: list[Message]) -> list[Message]:
    ids, names = [call.get("id") for call in calls], [function_of(call)["name"] for call in calls]
    for asked, key in ((ids, "tool_call_id"), (names, "name")):
        answered = [result.get(key) for result in results]
        if all(asked.count(own) == 1 for own in answered) and None not in answered:
            if sorted(map(asked.index, answered)) != list(range(len(results))):
                fault = f"the calls {quote(asked)} have results only for {quote(answered)}"
                raise BadRecordError(f"{fault}; give each call one result")
            return sorted(results, key=lambda result: asked.index(result[key]))
    return results
