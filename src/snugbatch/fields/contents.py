"""What a token sequence can be made from, whatever convention its record was written in."""

from dataclasses import dataclass
from typing import Any

from snugbatch.core.types import Array


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Conversation:
    messages: list[Any]
    tools: Any = None
    prompt_turns: int = 0  # Turns that carry no loss, whoever speaks in them.


#: Text, or marked ids, or one of the two kinds of dialogue.
Content = str | Array | Completion | Conversation
