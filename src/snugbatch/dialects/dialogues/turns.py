"""One turn of OpenAI's, ShareGPT's or LLaMA-Factory's, as a `Message`."""

from collections.abc import Mapping
from typing import Any

from snugbatch.chat.contents import Message
from snugbatch.chat.forms import REASONING_KEYS
from snugbatch.core.findings import DOUBTED
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.dialects.dialogues.parts import Notes, dialect_note, read_call, read_parts
from snugbatch.inputs.records import from_json

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "chatbot", "bing", "bard"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_PLAIN_ROLES = ("user", "assistant", "system")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train", "training")
_FRACTION = "a turn's weight is neither 0 nor 1 in {n record}, and counts as 1; repeat records to weigh them"
_NOT_THE_ASSISTANTS = "a turn that is not the assistant's has a weight in {n record}, but carries no loss; set it to 0"


def read_turns(turns: Any, notes: Notes) -> tuple[list[Message], set[int]]:
    """The messages, and the numbers of those whose weight is 0."""
    messages: list[Message] = []
    untrained = set()
    for number, turn in enumerate(turns):
        if type(turn) is dict and len(turn) == 2 and type(turn.get("content")) is str:  # noqa: SIM102
            if turn.get("role") in _PLAIN_ROLES:
                messages.append(turn)
                continue
        message, trained = _read_turn(turn, f"message {number}", notes)
        if message["role"] == "call":  # Calls are a part of the assistant's turn, though ShareGPT gives them their own.
            message["role"] = "assistant"
            if messages and messages[-1]["role"] == "assistant" and trained != (len(messages) - 1 in untrained):
                calls = messages[-1].get("tool_calls", []) + message["tool_calls"]
                if message.keys() == {"role", "tool_calls"}:
                    messages[-1] = {**messages[-1], "tool_calls": calls}
                    continue
        if not trained:
            untrained.add(len(messages))
        messages.append(message)
    return messages, untrained


def _read_turn(turn: Any, place: str, notes: Notes) -> tuple[Message, bool]:
    # Arrow gives each message every key that any has, as null.
    message = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, Mapping) else {}
    if "role" not in message and "from" in message:
        notes.add(dialect_note("ShareGPT"))
        names = {"from": "role", "value": "content"}
        message = {names.get(key, key): value for key, value in message.items()}
    if "role" not in message:
        raise BadRecordError(f"{place} is {quote(turn)}; it must have a 'role' and a 'content', or 'from' and 'value'")
    if (role := _ROLES.get(str(message["role"]).strip().lower())) is None:
        raise BadRecordError(
            f"{place} has the unknown role {quote(message['role'])}; use system, user, assistant or tool"
        )
    message["role"] = role
    if len(message) == 2 and role != "call" and type(message.get("content")) is str:
        return message, True
    trained = _take_weight(message, place, notes)
    _gather_calls(message, place, notes)
    _gather_reasoning(message, place)
    if not isinstance(message.get("content", ""), str):
        message |= read_parts(message, place, notes)
        message = {key: value for key, value in message.items() if value is not None}
    if not message.keys() & {"content", "tool_calls", "reasoning_content"}:
        raise BadRecordError(f"{place} has no 'content', only {', '.join(map(quote, message))}; give it its text")
    if role not in ("assistant", "call") and ("tool_calls" in message or message.get("reasoning_content")):
        raise BadRecordError(f"{place} has calls or reasoning, but the role {quote(role)}; give them to the assistant")
    if not all(isinstance(response, dict) for response in message.get("tool_responses", ())):
        raise BadRecordError(f"the 'tool_responses' of {place} must be a list of objects")
    return message, trained


def _take_weight(message: Message, place: str, notes: Notes) -> bool:
    weights = [message.pop(key) for key in _WEIGHT_KEYS if key in message]
    for weight in weights:
        if not (isinstance(weight, int | float) and weight >= 0):
            raise BadRecordError(f"the weight of {place} is {quote(weight)}; it must be 0 or 1")
        if weight and message["role"] not in ("assistant", "call"):
            notes.add((DOUBTED, _NOT_THE_ASSISTANTS))
        elif weight not in (0, 1):
            notes.add((DOUBTED, _FRACTION))
    return all(weights)


def _gather_calls(message: Message, place: str, notes: Notes) -> None:
    given = [message.pop("tool_calls", ""), message.pop("function_call", "")]
    if given[1]:
        notes.add(dialect_note("OpenAI's older calls"))
    calls = []
    for value, is_flat_kept in zip(given, (True, False), strict=True):
        calls += _calls(value, place, is_flat_kept)
    if message["role"] == "call":
        text = message.pop("content", "")
        if isinstance(text, str) and text.lstrip().startswith("<think>") and "</think>" in text:
            thought, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
            message["reasoning_content"] = thought.strip()
        calls += _calls(text, place, is_flat_kept=False)
    if calls:
        message["tool_calls"] = calls
    elif message["role"] == "call":
        raise BadRecordError(f"{place} is a call, but is empty; remove it")


def _calls(value: Any, place: str, is_flat_kept: bool) -> list[dict[str, Any]]:
    value = from_json(value) or []
    return [read_call(call, place, is_flat_kept) for call in (value if isinstance(value, list | tuple) else [value])]


def _gather_reasoning(message: Message, place: str) -> None:
    given = [message.pop(key) for key in REASONING_KEYS if key in message]
    if not all(isinstance(text, str) for text in given) or len(set(given) - {""}) > 1:
        raise BadRecordError(f"the reasoning of {place} is {', '.join(map(quote, given))}; it must be one text")
    if given:
        message["reasoning_content"] = max(given)
