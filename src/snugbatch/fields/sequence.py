"""The field of `Tokens`: text, ids or a dialogue, as ids with a loss flag each.

Each sort of content goes its fastest way, and they meet again in the order of their records.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.core.problems import BadRecordError, DataError, quote
from snugbatch.core.ragged import Ragged, Values, merged, offsets_of
from snugbatch.core.types import Array
from snugbatch.fields.base import Field
from snugbatch.fields.chat import ChatTemplate
from snugbatch.fields.contents import Completion, Content, Conversation
from snugbatch.fields.findings import Findings
from snugbatch.fields.ids import store_ids
from snugbatch.fields.marks import count_targets, marked, unmarked
from snugbatch.fields.tokenizing.encoders import Encoder
from snugbatch.fields.tokenizing.tokenization import NEEDS_TOKENIZER, Tokenization
from snugbatch.inputs.block_records import BlockRecords
from snugbatch.inputs.blocks import TextBlock
from snugbatch.inputs.text import read_text


@dataclass
class BlockContents:
    """What a dialect finds in a block. The first two are had without a Python object, and come with their numbers."""

    ids: tuple[Ragged, Array] | None = None
    texts: tuple[TextBlock, Array] | None = None
    others: dict[int, Content] = field(default_factory=dict)


class TokenSequence(Field):
    """`read` is the dialect. `alone` says that each record is a sample of its own, and so needs a target."""

    def __init__(
        self,
        read: Callable[[BlockRecords], BlockContents],
        tokenization: Tokenization,
        *,
        dtype: Any,
        allow_special: bool,
        chat_template: str | os.PathLike[str] | bool | None,
        alone: bool,
    ) -> None:
        super().__init__()
        if chat_template is not None:
            conventions = replace(tokenization.conventions, chat_template=_template_source(chat_template))
            tokenization = replace(tokenization, conventions=conventions)
        self._read, self._tokenization, self._alone = read, tokenization, alone
        self._dtype, self._allow_special = _integer_type(dtype), bool(allow_special)
        self._largest_id = int(np.iinfo(self._dtype or "int64").max)
        if (eos := tokenization.eos) is not None and eos > self._largest_id:
            raise ValueError(f"the eos id {eos} does not fit dtype {self._dtype}; leave dtype out to have it chosen")

    def _options(self) -> dict[str, Any]:
        plain = {"dtype": self._dtype, "allow_special": self._allow_special}
        return {"tokenizer": self._tokenization.digest, "eos": self._tokenization.eos, **plain}

    def _take(self, records: BlockRecords) -> dict[str, Values]:
        contents = self._read(records)
        runs = self._one_by_one(contents.others, records)
        if contents.ids is not None:
            runs.append((self._tokenization.frame_ids(contents.ids[0]), contents.ids[1]))
        if contents.texts is not None:
            texts, numbers = contents.texts
            if (encoder := self._tokenization.encoder) is None:  # One message, not one for each of a million lines.
                raise DataError.at(texts.file.path or texts.file.name, None, NEEDS_TOKENIZER)
            ids = encoder.encode(texts.data, texts.starts, texts.ends, allow_special=self._allow_special)
            runs.append((self._tokenization.frame_texts(ids), numbers))
        runs = [run for run in runs if len(run[1])] or [(Ragged.from_rows([], np.int64), np.empty(0, np.int64))]
        lengths = np.zeros(len(records), np.int64)
        for ids, numbers in runs:
            self._check(ids, numbers, records)
            lengths[numbers] = ids.lengths
        return {"tokens": Ragged.from_lengths(merged(*zip(*runs, strict=True)).values, lengths)}

    def _store(self, columns: dict[str, Any], info: dict[str, Any]) -> None:
        info["max_id"] = store_ids(columns, "", self._dtype)
        info["masked"] = "loss" in columns

    def _finish(self, found: Findings) -> None:
        encoder = self._tokenization.encoder
        found.assets["tokenizer"] = encoder and encoder.stored
        found.info |= {
            "eos_id": self._tokenization.eos_id,
            "pad_id": self._tokenization.pad_id,
            "max_id": max((shard.info["max_id"] for shard in found.shards), default=0),
            "masked": any(shard.info["masked"] for shard in found.shards),
            "tokenizer": encoder and encoder.digest,
        }

    def _one_by_one(self, contents: dict[int, Content], records: BlockRecords) -> list[tuple[Ragged, Array]]:
        by_sort: dict[type, dict[int, Any]] = defaultdict(dict)
        for number, content in contents.items():
            try:
                if not isinstance(content, np.ndarray):
                    self._encoder()
                if isinstance(content, Completion) and self._chat is not None:
                    turns = [{"role": "user", "content": content.prompt}]
                    content = Conversation([*turns, {"role": "assistant", "content": content.completion}])
                if isinstance(content, Conversation):
                    by_sort[Conversation][number] = self._rendered(content)
                else:
                    by_sort[str if isinstance(content, str) else type(content)][number] = content
            except BadRecordError as error:
                records.reject(number, str(error))
        ways = {np.ndarray: self._ids, str: self._texts, Completion: self._completions, Conversation: self._chats}
        return [(ways[sort](list(found.values())), np.array(list(found))) for sort, found in by_sort.items()]

    def _ids(self, rows: Sequence[Any]) -> Ragged:
        return self._tokenization.frame_ids(Ragged.from_rows(rows, np.int64))

    def _texts(self, texts: Sequence[Any]) -> Ragged:
        return self._tokenization.frame_texts(self._encoder().encode_texts(texts, allow_special=self._allow_special))

    def _completions(self, completions: Sequence[Any]) -> Ragged:
        """Without a chat template. The prompt is encoded on its own, as it will be when the model is used."""
        texts = [text for each in completions for text in (each.prompt, each.completion)]
        ids = self._encoder().encode_texts(texts, allow_special=self._allow_special)
        trained = np.repeat(np.arange(len(ids)) % 2 == 1, ids.lengths)
        return self._tokenization.frame_texts(Ragged(marked(ids.values, trained), ids.offsets[::2]))

    def _rendered(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        if self._chat is None:
            raise BadRecordError(
                "this is a conversation, but the tokenizer has no chat template; use an instruction model's"
                " tokenizer, or give one with chat_template= (--chat-template)"
            )
        rendered = self._chat.render(conversation)
        for number, message in enumerate(() if self._allow_special else conversation.messages):
            if token := self._special_tokens.search(str(message.get("content") or "")):
                raise BadRecordError(
                    f"message {number} holds the special token {quote(token[0])}, which would pass for the"
                    " template's own; remove it, or pass allow_special=True (--allow-special)"
                )
        return rendered

    def _chats(self, rendered: Sequence[Any]) -> Ragged:
        """A token is trained on if any of its characters is. The template brings its own BOS and closing tokens."""
        texts = [text for text, _ in rendered]
        ids, places = self._encoder().encode_located(texts)
        text_starts = offsets_of([len(text) for text in texts]).tolist()
        is_trained = np.zeros(text_starts[-1], bool)
        for before, (_, spans) in zip(text_starts, rendered, strict=False):
            for start, end in spans:
                is_trained[before + start : before + end] = True
        trained_before = offsets_of(is_trained)
        return Ragged(marked(ids.values, trained_before[places[:, 1]] > trained_before[places[:, 0]]), ids.offsets)

    def _check(self, ids: Ragged, numbers: Array, records: BlockRecords) -> None:
        lengths, lowest = ids.lengths, int(ids.values.min(initial=0))
        for number in numbers[lengths == 0].tolist():
            records.reject(number, "the text is empty, or the tokenizer makes no token of it; remove the record")
        if self._dtype is not None and max(int(ids.values.max(initial=0)), ~lowest) > self._largest_id:
            highest = np.maximum.reduceat(unmarked(ids.values), ids.offsets[:-1][lengths > 0])
            fix = f"which holds ids up to {self._largest_id}; leave dtype (--dtype) out to have it chosen"
            for row in np.flatnonzero(highest > self._largest_id).tolist():
                records.reject(
                    int(numbers[lengths > 0][row]), f"the id {highest[row]} does not fit {self._dtype}, {fix}"
                )
        if lowest < 0 and self._alone:
            idle = (count_targets(Ragged(ids.values >= 0, ids.offsets)) == 0) & (lengths > 1) & records.sound[numbers]
            for number in numbers[idle].tolist():
                records.warn(number, "this sample has no target, so it teaches nothing; check its labels, or remove it")

    def _encoder(self) -> Encoder:
        if self._tokenization.encoder is None:
            raise BadRecordError(NEEDS_TOKENIZER)
        return self._tokenization.encoder

    @cached_property
    def _chat(self) -> ChatTemplate | None:
        encoder, conventions = self._tokenization.encoder, self._tokenization.conventions
        if encoder is None or conventions.chat_template is None:
            return None
        return ChatTemplate(conventions.chat_template, conventions.named_tokens, list(encoder.added_tokens))

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        added = self._encoder().added_tokens
        return re.compile("|".join(re.escape(token) for token, special in added.items() if special) or "(?!)")


def _integer_type(dtype: Any) -> str | None:
    if dtype is None:
        return None
    try:
        if np.dtype(dtype).kind in "iu":
            return str(np.dtype(dtype).name)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError(f"dtype must be an integer type such as 'uint16' or 'uint32', not {quote(dtype)}")


def _template_source(given: str | os.PathLike[str] | bool) -> str | None:
    if given is False:
        return None
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    if isinstance(given, str | os.PathLike):
        return read_text(Path(given))
    raise TypeError(f"chat_template must be Jinja text, the path of a file with it, or False, not {quote(given)}")
