"""The flags of the builds that tokenize dialogues."""

import json
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

from snugbatch.core.problems import quote

ChatTemplate = Annotated[
    str | None, Option(metavar="FILE|none", help="A Jinja chat template in place of the tokenizer's.")
]
TemplateOptions = Annotated[
    str | None, Option(metavar="JSON", help="""Variables for the template: '{"enable_thinking": false}'.""")
]
Date = Annotated[str | None, Option(metavar="DAY", help="For a template that prints the date.  [default: 2025-01-01]")]
AllowSpecial = Annotated[bool, Option("--allow-special", help="Let special tokens in the text become those tokens.")]


def eos_of(text: str | None) -> Any:
    if text is not None and text.isascii() and text.removeprefix("-").isdigit():
        return int(text)
    return text is not None and (text.lower() in ("auto", "true") or text)


def json_object(text: str | None) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text or "{}"), dict):
            return value
    raise ValueError(f"""--template-options must be a JSON object such as '{{"name": true}}', not {quote(text)}""")
