"""Whole records: turns, Alpaca's fields or a prompt with its completion, and what stands beside them."""

from collections.abc import Mapping
from typing import Any

from snugbatch.chat.contents import Conversation
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.dialects.dialogues.parts import dialect_note
from snugbatch.dialects.dialogues.turns import read_turns
from snugbatch.inputs.records import Record, from_json

#: The names under which a record keeps its turns.
TURN_FIELDS = ("messages", "conversations", "conversation")
ALPACA_ANSWERS = ("output", "response")


def is_turns(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def as_turns(value: Any, name: str, role: str) -> list[Any]:
    """From text, one turn, or a list of them."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if isinstance(value, Mapping):
        return [value]
    if isinstance(value := from_json(value), list | tuple):
        return list(value)
    raise BadRecordError(f"{quote(name)} is {quote(value)}; it must be text or a list of messages")


def prompt_turns(record: Record) -> list[Any]:
    """The turns before an answer that has a field of its own, in whichever convention the record has them."""
    if name := record.first(*TURN_FIELDS):
        return as_turns(from_json(record.take(name)), name, "user")
    if record.first("instruction"):
        return alpaca_prompt(record)
    return as_turns(record.take("prompt") or [], "prompt", "user")


def alpaca_prompt(record: Record) -> list[Any]:
    record.notes.add(dialect_note("Alpaca"))
    history = from_json(record.take("history")) or []
    if not isinstance(history, list | tuple):
        history = [history]
    turns = []
    for entry in map(from_json, history):
        if isinstance(entry, Mapping):
            turns.append(entry)
        elif isinstance(entry, list | tuple) and len(entry) == 2:
            turns += [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
        else:
            raise BadRecordError(f"'history' holds {quote(entry)}; it must be a list of [prompt, answer] pairs")
    texts = (text_of(record, "instruction"), text_of(record, "input", "context"))
    return [*turns, {"role": "user", "content": "\n".join(filter(None, texts))}]


def text_of(record: Record, *names: str) -> str:
    """The first of these fields, or nothing. A number is spelt out, since an answer may be one."""
    value = record.take(*names)
    if value is None or value != value:  # pandas has NaN for an empty cell.
        return ""
    if type(value) not in (int, float) and not isinstance(value, str):
        raise BadRecordError(f"{quote(record.first(*names))} is {quote(value)}; it must be text")
    return str(value)


def read_conversation(record: Record, turns: Any, prompt: Any = ()) -> Conversation:
    """`turns` after a `prompt` that carries no loss, with the record's system prompt, tools and options."""
    messages, weightless = read_turns(turns, record.notes)
    if prompt:
        before, _ = read_turns(prompt, record.notes)
        messages, weightless = before + messages, {*range(len(before)), *(len(before) + turn for turn in weightless)}
    if len(record.read) == len(record.fields):
        return Conversation(messages, None, frozenset(weightless))
    if system := text_of(record, "system", "system_prompt"):
        if not messages or messages[0]["role"] != "system":
            messages, weightless = [{"role": "system", "content": system}, *messages], {turn + 1 for turn in weightless}
        elif system.strip() not in (own := messages[0].get("content", "")):  # Many templates take only one.
            messages[0] = {**messages[0], "content": "\n\n".join(filter(None, (system, own)))}
    options = from_json(record.take("chat_template_kwargs")) or {}
    if not isinstance(options, Mapping):
        raise BadRecordError(f"'chat_template_kwargs' is {quote(options)}; it must be an object")
    options = {name: value for name, value in options.items() if value is not None}
    return Conversation(messages, _read_tools(record), frozenset(weightless), options)


def _read_tools(record: Record) -> Any:
    tools = from_json(record.take("tools")) or None
    is_bare = not record.first("messages", "prompt")  # ShareGPT's lack the wrapping that templates look for.
    if tools is None:
        tools, is_bare = from_json(record.take("functions")) or None, True
    if tools is None:
        return None
    tools = [from_json(tool) for tool in tools] if isinstance(tools, list | tuple) else [tools]
    if not all(isinstance(tool, dict) and isinstance(tool.get("function") or {}, dict) for tool in tools):
        raise BadRecordError(f"the tools are {quote(tools)}; each must be a JSON object that describes a function")
    return [{"type": "function", "function": tool} if is_bare and "function" not in tool else tool for tool in tools]
