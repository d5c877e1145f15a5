"""The chat templates in TRL's package, one set of dialogues, and what transformers makes of them."""

import json
from importlib.util import find_spec
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def user(text):
    return {"role": "user", "content": text}


def assistant(text=None, **more):
    return {"role": "assistant", **({} if text is None else {"content": text}), **more}


def call(name, **arguments):
    return {"id": name[-9:], "type": "function", "function": {"name": name, "arguments": arguments}}


def result(name, text):
    return {"role": "tool", "tool_call_id": name[-9:], "name": name, "content": text}


def tool(name, key):
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": "Which"}}, "required": [key]}
    return {"type": "function", "function": {"name": name, "description": "Looks it up", "parameters": parameters}}


TOOLS = [tool("findweather", "city"), tool("findshares", "ticker")]
WEATHER, SHARES = call("findweather", city="Oslo"), call("findshares", ticker="ACME")
_FIRST = [user("Is it cold?"), assistant("Très froid.")]
_SECOND = [user("And tomorrow?"), assistant("Milder, I hope!")]
_SNOW, _PRICE = result("findweather", "Snow at dawn"), result("findshares", "Up by nine")
DIALOGUES = {
    "plain": {"messages": _FIRST},
    "turns": {"messages": _FIRST + _SECOND},
    "system": {"messages": [{"role": "system", "content": "Speak softly."}, *_FIRST, *_SECOND]},
    "weight": {"messages": [_FIRST[0], {**_FIRST[1], "weight": 0}, *_SECOND]},
    "reasoning": {
        "messages": [
            _FIRST[0],
            {**_FIRST[1], "reasoning_content": "Winter, surely."},
            _SECOND[0],
            {**_SECOND[1], "thinking": "A thaw is due."},
        ]
    },
    "call": {"messages": [_FIRST[0], assistant(tool_calls=[WEATHER]), _SNOW, _FIRST[1], *_SECOND], "tools": TOOLS},
    "last call": {"messages": [_FIRST[0], assistant("", tool_calls=[WEATHER])], "tools": TOOLS},
    "parallel calls": {
        "messages": [_FIRST[0], assistant("One moment.", tool_calls=[WEATHER, SHARES]), _SNOW, _PRICE, _FIRST[1]],
        "tools": TOOLS,
    },
}


def transformers_renders(name, messages, tools=None, **options):
    """The text and the `{% generation %}` spans, or None if the template refuses."""
    try:
        (text,), spans = render_jinja_template(
            [messages],
            tools,
            chat_template=source(name),
            return_assistant_tokens_mask=name.endswith("_training"),
            **TOKENS,
            **options,
        )
    except Exception:  # noqa: BLE001 - A template fails as it likes.
        return None
    return text, spans[0] if spans else None


def _as_parts(message):
    return {**message, "content": [{"type": "text", "text": message["content"]}]} if "content" in message else message


def _with_content(message):
    return {"content": "", **message}


def _with_text_arguments(message):
    calls = [
        {**each, "function": {**each["function"], "arguments": json.dumps(each["function"]["arguments"])}}
        for each in message.get("tool_calls", [])
    ]
    return {**message, "tool_calls": calls} if calls else message


def reference(name, messages, tools, needed):
    """The messages in the first form of which transformers keeps all that is `needed`, their text and their spans."""
    if name == "lfm2_2_5_vl_v2":  # It does not close a turn that has no content.
        messages = [*map(_with_content, messages)]
    for changes in ([], [_with_content], [_as_parts], [_with_text_arguments], [_with_text_arguments, _with_content]):
        given = messages
        for change in changes:
            given = [*map(change, given)]
        rendered = transformers_renders(name, given, tools)
        if rendered and all(text in rendered[0] for text in needed):
            return given, *rendered
    return messages, None, None


def trained(data, index=0):
    return [text for text, is_trained in data.describe(index)["spans"] if is_trained]


def warnings_of(data):
    return [problem.message for problem in data.problems]
