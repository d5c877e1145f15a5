"""Whole records: turns, Alpaca's fields or a prompt with its completion, and what stands beside them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from snugbatch.chat.contents import Completion, Conversation, Message, function_of
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.dialects.dialogues.parts import dialect_note
from snugbatch.dialects.dialogues.turns import UNTRAINED, read_turns
from snugbatch.inputs.records import Record, Scope, from_json

#: The names under which a record keeps its turns.
TURN_FIELDS = ("messages", "conversations", "conversation")
ALPACA_ANSWERS = ("output", "response")
ANSWER_KEYS = (*ALPACA_ANSWERS, "completion", "answer", "chosen", "rejected", "preferred_output")
PROMPT_KEYS = ("prompt", "question", "instruction", "input", "context", "history", "system", "system_prompt")
#: What some convention puts beside a dialogue, to be a part of it or to change its loss.
BESIDE_DIALOGUES = frozenset(
    (
        *("system_message", "system_instruction", "document", "documents", "passage", "objects"),
        *("reasoning", "reasoning_content", "thinking"),
        *("label", "labels", "kto_tag", "loss_mask", "mask", "train", "trainable", "enable_thinking", "margin"),
    )
)
#: All that makes a sample in some convention.
SAMPLE_KEYS = frozenset((*TURN_FIELDS, *ANSWER_KEYS, *PROMPT_KEYS, "text", "tokens", "input_ids"))

_DIALOGUE_KEYS = SAMPLE_KEYS - {"tokens"} | BESIDE_DIALOGUES
_SPELT_TURNS = re.compile(r"""\s*(\[\s*\{.*?["'](role|content|from)|\{\s*["']role)["']\s*:""", re.DOTALL)
_SENTENCE_BYTES = 60


def is_turns(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def take_parsed(record: Record, name: str) -> Any:
    """Text, a turn or turns. An answer may itself be JSON text, so only that of turns is parsed."""
    value = record.take(name)
    if not isinstance(value, str):
        return value.tolist() if getattr(value, "dtype", None) == "O" else value  # pandas gives lists as arrays.
    parsed = from_json(value)
    if parsed is value and (_SPELT_TURNS.match(value) or (name in TURN_FIELDS and value.startswith(("[", "{")))):
        raise BadRecordError(
            f"{quote(name)} is {quote(value)}, which is cut off or is no JSON; save the records as JSON Lines"
        )
    first = parsed[0] if is_turns(parsed) else parsed
    is_turn = isinstance(first, Mapping) and ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys())
    return parsed if is_turn or name in TURN_FIELDS else value


def take_turns(record: Record, name: str, role: str) -> list[Message]:
    """From one turn, a list of them, or a text that is spoken in that role."""
    value = take_parsed(record, name)
    if not isinstance(value, Mapping | list | tuple):
        return [] if value is None else [{"role": role, "content": text_of(record, name)}]
    return read_turns(record, name, [value] if isinstance(value, Mapping) else value)


def prompt_turns(record: Record) -> list[Message]:
    """The turns before an answer that has a field of its own, in whichever convention the record has them."""
    if record.first("instruction") and not record.first(*TURN_FIELDS):
        return alpaca_prompt(record)
    return take_turns(record, record.first(*TURN_FIELDS, "prompt", "question") or "", "user")


def alpaca_prompt(record: Record) -> list[Message]:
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
    return [*read_turns(record, "history", turns), {"role": "user", "content": "\n".join(filter(None, texts))}]


def messages_of(content: Conversation | Completion) -> list[Message]:
    if isinstance(content, Conversation):
        return content.messages
    return [{"role": "user", "content": content.prompt}, {"role": "assistant", "content": content.completion}]


def dialogue_scope(record: Record, messages: list[Message]) -> Scope:
    """Any text may be what a dialogue lacks. Beside a prompt and an answer in plain text, a sentence may be a part."""
    if not any(turn["role"] == "user" and turn.get("content") for turn in messages) or messages[-1]["role"] == "user":
        least_text: float = 1
    elif record.first(*TURN_FIELDS) or not isinstance(record.peek(record.first(*ANSWER_KEYS) or ""), str):
        least_text = math.inf
    else:
        least_text = _SENTENCE_BYTES
    return Scope(messages, _DIALOGUE_KEYS, is_dialogue=True, has_structure=True, least_text=least_text)


def text_of(record: Record, *names: str) -> str:
    """The first of these fields, or nothing. A number is spelt out, since an answer may be one."""
    value = record.take(*names)
    if value is None or value != value:  # pandas has NaN for an empty cell.
        return ""
    if type(value) not in (int, float) and not isinstance(value, str):
        raise BadRecordError(f"{quote(record.first(*names))} is {quote(value)}; it must be text")
    return str(value)


def read_conversation(record: Record, turns: list[Message], prompt: Sequence[Message] = ()) -> Conversation:
    """`turns` after a `prompt` that carries no loss, with the record's system prompt, tools and options."""
    messages, weightless = [*prompt, *turns], set(range(len(prompt)))
    for number, message in enumerate(messages):
        if UNTRAINED in message:
            messages[number] = {key: value for key, value in message.items() if key != UNTRAINED}
            weightless.add(number)
    if not record.first("system", "system_prompt", "tools", "functions", "chat_template_kwargs"):
        # Even an empty set of its own would take a sixth of a short dialogue's memory.
        return Conversation(messages, None, frozenset(weightless)) if weightless else Conversation(messages)
    if system := text_of(record, "system", "system_prompt"):
        if not messages or messages[0]["role"] != "system":
            messages, weightless = [{"role": "system", "content": system}, *messages], {turn + 1 for turn in weightless}
        elif system.strip() not in (own := messages[0].get("content", "")):  # Many templates take only one.
            messages[0] = {**messages[0], "content": "\n\n".join(filter(None, (system, own)))}
    options = from_json(record.take("chat_template_kwargs")) or {}
    if not isinstance(options, Mapping):
        raise BadRecordError(f"'chat_template_kwargs' is {quote(options)}; it must be an object")
    options = {name: value for name, value in options.items() if value is not None}
    if (tools := _read_tools(record)) and messages and _lists_tools(messages[0], tools):
        raise BadRecordError(
            "the system turn lists the tools already, and the chat template would list them again; pass"
            f" ignore=[{record.first('tools', 'functions')!r}] (--ignore)"
        )
    return Conversation(messages, tools, frozenset(weightless), options)


def _lists_tools(message: Message, tools: list[dict[str, Any]]) -> bool:
    text = message.get("content", "") if message["role"] in ("system", "developer") else ""
    named = text and re.findall(r"""["']name["']:\s*["']([^"']+)""", text)
    return bool(named) and any(function_of(tool).get("name") in named for tool in tools)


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
    is_bare = is_bare or any("input_schema" in tool for tool in tools)
    return [_wrapped(tool) if is_bare and "function" not in tool else tool for tool in tools]


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's form. Anthropic has another name for the parameters."""
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
    return {"type": "function", "function": function}
