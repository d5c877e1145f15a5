"""What a token sequence can be made from, whatever convention its record was written in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from snugbatch.tokenizing.marks import MarkedIds

#: One turn, in the form of transformers. `role` is always there. `content` is text, and is absent only beside
#: `tool_calls` or `reasoning_content`. A call's `arguments` are an object or JSON text, as the record had them.
Message = dict[str, Any]
#: The keys of a message whose meaning is known. Any other goes to the template as it is.
MESSAGE_KEYS = frozenset(("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name"))
#: Stands in a message's content for an image. Unicode keeps this character out of text, for uses such as this.
IMAGE = "\ufdd0"


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str

    @property
    def question(self) -> str:
        return self.prompt.strip()


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: Any = None
    #: The numbers of the messages that carry no loss even if the assistant speaks in them.
    untrained: frozenset[int] = frozenset()
    #: The record's own variables for the template.
    options: Mapping[str, Any] = field(default_factory=dict)
    #: A path, bytes or the like for each `IMAGE`.
    images: Sequence[Any] = ()

    @property
    def question(self) -> str:
        """The text of the user's first turn or, without one, of all turns. It is the dialogue's subject."""
        asked = [message for message in self.messages if message["role"] == "user"][:1]
        return "".join(message.get("content", "") for message in asked or self.messages).strip()


Content = str | MarkedIds | Completion | Conversation


def function_of(call: Mapping[str, Any]) -> Any:
    """The `name` and `arguments` of a call or a tool, which OpenAI nests and others do not."""
    return call.get("function") or call


def with_function(call: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], **changes}} if call.get("function") else {**call, **changes}
