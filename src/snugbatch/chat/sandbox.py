"""Jinja's sandbox, with the settings and helpers that templates on the Hugging Face Hub are written for."""

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from snugbatch.core.extras import require

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_DICT_ATTRIBUTES = frozenset(dir(dict))


def compile_template(source: str, strftime_now: Callable[[str], str]) -> Callable[[dict[str, Any]], str]:
    """A function from the template's variables to its text."""
    jinja = require("jinja2", extra="hf", purpose="A chat template")
    sandbox = require("jinja2.sandbox", extra="hf", purpose="A chat template")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    _quicken(environment)
    helpers = {**environment.globals, "raise_exception": _refuse, "strftime_now": strftime_now}
    environment.globals.clear()  # Jinja would copy them, slowly, for each rendering.
    source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
    try:
        template = environment.from_string(source)
    except jinja.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None
    template.globals = {}
    return lambda variables: template.render(helpers | variables)


def _quicken(environment: Any) -> None:
    """Most of a rendering's time goes on looking up attributes. This changes none of the sandbox's answers."""
    look_up, is_safe = environment.getattr, environment.is_safe_attribute
    verdicts: dict[tuple[type, str], bool] = {}

    def attribute(owner: Any, name: str) -> Any:
        if type(owner) is dict and name not in _DICT_ATTRIBUTES:  # Jinja finds a key by catching an AttributeError.
            return owner[name] if name in owner else environment.undefined(obj=owner, name=name)
        if verdicts.get((type(owner), name)) and not callable(value := getattr(owner, name, look_up)):
            return value  # Methods, and what is missing, have further checks.
        return look_up(owner, name)

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in verdicts:  # The verdict rests on these two alone.
            verdicts[key] = is_safe(owner, name, value)
        return verdicts[key]

    environment.getattr, environment.is_safe_attribute = attribute, is_safe_attribute


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
