"""Token records as prompts to generate from. A final answer is set apart, as the reference."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from snugbatch.chat.contents import Completion, Content, Conversation
from snugbatch.core.problems import BadRecordError
from snugbatch.dialects.dialogues.records import (
    ANSWER_KEYS,
    TURN_FIELDS,
    dialogue_scope,
    prompt_turns,
    read_conversation,
)
from snugbatch.dialects.tokens import TokenDialect
from snugbatch.inputs.blocks import Block, Values, as_objects
from snugbatch.inputs.records import Record
from snugbatch.tokenizing.marks import MarkedIds

REFERENCE = "reference"


class PromptDialect(TokenDialect):
    """Gives "tokens", and as "reference" the final answer, or else what the record has under that key."""

    def __call__(self, block: Block) -> dict[str, Values]:
        contents: Any = super().__call__(block)["tokens"]
        references = ["" if own is None else own for own in as_objects(block.column(REFERENCE))]
        for row, content in enumerate(contents):
            contents[row], answer = _parted(content)
            references[row] = answer or references[row]
        return {"tokens": contents, REFERENCE: references}

    def _whole_column(self, block: Block) -> None:
        return None

    def _content(self, record: Record) -> Content:
        is_unanswered = not (self.field or record.first(*ANSWER_KEYS, *TURN_FIELDS))
        if not (is_unanswered and record.first("prompt", "question", "instruction")):
            return super()._content(record)
        asked = read_conversation(record, prompt_turns(record))
        record.scope = partial(dialogue_scope, record, asked.messages)
        is_plain = not self.has_template and len(asked.messages) == 1 and not asked.tools
        return asked.messages[0]["content"] if is_plain else asked


def _parted(content: Any) -> tuple[Any, str]:
    """The prompt and the answer. An answer that is only calls is given as their JSON."""
    if isinstance(content, Completion):
        return content.prompt, content.completion
    if isinstance(content, MarkedIds) and content.values.min() < 0:
        return BadRecordError("these ids have labels, and so an answer; give only the prompt's ids"), ""
    if not (isinstance(content, Conversation) and content.messages and content.messages[-1]["role"] == "assistant"):
        return content, ""
    *asked, answer = content.messages
    calls = json.dumps(answer["tool_calls"], ensure_ascii=False, default=str) if "tool_calls" in answer else ""
    return replace(content, messages=asked), answer.get("content") or calls
