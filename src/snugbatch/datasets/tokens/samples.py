"""From a block of input to marked ids. Each sort of record goes its fastest way, and they meet again in order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from snugbatch.core.problems import BadRecordError, DataError, Problems, quote
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array
from snugbatch.datasets.tokens.arrow_ids import ids_of_table
from snugbatch.datasets.tokens.rules import Rules
from snugbatch.datasets.tokens.scanner import scan_lines
from snugbatch.dialects.token_records import USUAL_FIELDS, read_record
from snugbatch.fields.contents import Completion, Conversation
from snugbatch.fields.marks import count_targets, marked, unmarked
from snugbatch.fields.tokenizing.encoders import Encoder
from snugbatch.inputs.blocks import BROKEN, ArrowBlock, Block, JsonBlock, TextBlock
from snugbatch.inputs.texts import sure_texts

_ALIKE_FAULTS = 10_000


@dataclass(frozen=True)
class Samples:
    """Marked ids, and for each row the number of its record in the block."""

    ids: Ragged
    records: Array

    def where(self, keep: Array) -> "Samples":
        return self if keep.all() else Samples(self.ids.take(np.flatnonzero(keep)), self.records[keep])


class BlockReader:
    def __init__(self, block: Block, rules: Rules, problems: Problems) -> None:
        self._block, self._rules, self._problems = block, rules, problems

    def samples(self) -> Samples:
        """One for each good record, before grouping."""
        parts, left = self.sure_samples()
        if left.any():
            parts += self._read_one_by_one(self._records(left))
        samples = self._checked(_merged(parts))
        if not len(samples.records) and len(self._block) > _ALIKE_FAULTS:
            self._stop_if_all_fail_alike()
        return samples

    def _stop_if_all_fail_alike(self) -> None:
        """Then an option is wrong, not the records, and a problem for each in a large corpus would fill memory."""
        if len(messages := {problem.message for problem in self._problems}) == 1:
            file, records = self._block.file, len(self._block)
            raise DataError.at(file.path or file.name, None, f"in {records:,} records in a row, {messages.pop()}")

    def sure_samples(self) -> tuple[list[Samples], Array]:
        """What can be read with no Python object a record, and a mask of the records that are left."""
        parts, left = [], np.ones(len(self._block), bool)
        for fast_way in (self._sure_ids, self._sure_texts):
            if left.any() and (part := fast_way()) is not None:
                parts.append(part)
                left[part.records] = False
        return parts, left

    def _sure_ids(self) -> Samples | None:
        block, field = self._block, self._rules.field
        if isinstance(block, JsonBlock):
            scanned = scan_lines(block.data, block.starts, block.ends, field)
            return self._with_eos(Samples(scanned.ids, np.flatnonzero(scanned.recognised)))
        if isinstance(block, ArrowBlock) and (ids := ids_of_table(block.table, field)) is not None:
            return self._with_eos(Samples(ids, np.arange(len(block))))
        return None

    def _sure_texts(self) -> Samples | None:
        block, encoder, field = self._block, self._rules.encoder, self._rules.field
        if isinstance(block, TextBlock):
            if encoder is None:  # One message says it, where a million lines would each have their own.
                raise DataError.at(block.file.path or block.file.name, None, _NEEDS_TOKENIZER)
            texts, numbers = block, np.arange(len(block))
        elif encoder is None:
            return None
        else:
            texts, numbers = sure_texts(block, field or "text", unless=() if field else USUAL_FIELDS[:-1])
        ids = encoder.encode(texts.data, texts.starts, texts.ends, allow_special=self._rules.allow_special)
        return self._framed_text(Samples(ids, numbers))

    def _records(self, wanted: Array) -> Iterator[tuple[int, Any]]:
        """Each wanted record as a Python value, with its number."""
        block = self._block
        if isinstance(block, JsonBlock):
            parsed = ((number, block.parse(number, self._problems)) for number in np.flatnonzero(wanted).tolist())
            yield from ((number, record) for number, record in parsed if record is not BROKEN)
            return
        faults = Problems()
        numbered = replace(block, lines=np.arange(len(block)))
        yield from ((number, record) for number, record in numbered.records(faults) if wanted[number])
        for fault in faults:
            self._error(fault.line or 0, fault.message)

    def _read_one_by_one(self, records: Iterable[tuple[int, Any]]) -> list[Samples]:
        by_sort: dict[type, dict[int, Any]] = defaultdict(dict)
        for number, record in records:
            try:
                content = read_record(record, self._rules.field)
                if not isinstance(content, np.ndarray):
                    self._encoder()
                if isinstance(content, Completion) and self._rules.chat is not None:
                    turns = [{"role": "user", "content": content.prompt}]
                    content = Conversation([*turns, {"role": "assistant", "content": content.completion}])
                if isinstance(content, Conversation):
                    by_sort[Conversation][number] = self._rendered(content)
                else:
                    by_sort[str if isinstance(content, str) else type(content)][number] = content
            except BadRecordError as error:
                self._error(number, str(error))
        readers = {np.ndarray: self._ids, str: self._texts, Completion: self._completions, Conversation: self._chats}
        return [readers[sort](list(found.values()), np.array(list(found))) for sort, found in by_sort.items()]

    def _ids(self, rows: Sequence[Any], numbers: Array) -> Samples:
        return self._with_eos(Samples(Ragged.from_rows(rows, np.int64), numbers))

    def _texts(self, texts: Sequence[Any], numbers: Array) -> Samples:
        ids = self._encoder().encode_texts(texts, allow_special=self._rules.allow_special)
        return self._framed_text(Samples(ids, numbers))

    def _completions(self, records: Sequence[Any], numbers: Array) -> Samples:
        """Without a chat template. The prompt is encoded on its own, as it will be when the model is used."""
        texts = [text for record in records for text in (record.prompt, record.completion)]
        ids = self._encoder().encode_texts(texts, allow_special=self._rules.allow_special)
        trained = np.repeat(np.arange(len(ids)) % 2 == 1, ids.lengths)
        return self._framed_text(Samples(Ragged(marked(ids.values, trained), ids.offsets[::2]), numbers))

    def _rendered(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        if self._rules.chat is None or self._rules.encoder is None:
            raise BadRecordError(
                "this is a conversation, but the tokenizer has no chat template; use an instruction model's"
                " tokenizer, or give one with chat_template= (--chat-template)"
            )
        rendered = self._rules.chat.render(conversation)
        if not self._rules.allow_special:
            for number, message in enumerate(conversation.messages):
                if token := self._rules.special_token_in(str(message.get("content") or "")):
                    raise BadRecordError(
                        f"message {number} holds the special token {quote(token)}, which would pass for the"
                        " template's own; remove it, or pass allow_special=True (--allow-special)"
                    )
        return rendered

    def _chats(self, rendered: Sequence[Any], numbers: Array) -> Samples:
        """A token is trained on if any of its characters is. The template brings its own BOS and closing tokens."""
        texts = [text for text, _ in rendered]
        ids, places = self._encoder().encode_located(texts)
        text_starts = offsets_of([len(text) for text in texts]).tolist()
        is_trained = np.zeros(text_starts[-1], bool)
        for before, (_, spans) in zip(text_starts, rendered, strict=False):
            for start, end in spans:
                is_trained[before + start : before + end] = True
        trained_before = offsets_of(is_trained)
        trained = trained_before[places[:, 1]] > trained_before[places[:, 0]]
        return Samples(Ragged(marked(ids.values, trained), ids.offsets), numbers)

    def _framed_text(self, samples: Samples) -> Samples:
        conventions, eos = self._rules.conventions, self._rules.eos
        closed = eos is None or conventions.suffix[-1:] == (eos,)
        suffix = conventions.suffix if closed else (*conventions.suffix, eos)
        return Samples(_framed(samples.ids, conventions.prefix, suffix), samples.records)

    def _with_eos(self, samples: Samples) -> Samples:
        eos = self._rules.eos
        return samples if eos is None else Samples(_framed(samples.ids, (), (eos,)), samples.records)

    def _without_empty(self, samples: Samples) -> Samples:
        filled = samples.ids.lengths > 0
        for number in samples.records[~filled].tolist():
            self._error(number, "the text is empty, or the tokenizer makes no token of it; remove the record")
        return samples.where(filled)

    def _checked(self, samples: Samples) -> Samples:
        samples, largest = self._without_empty(samples), self._rules.largest_id
        values = samples.ids.values
        if not len(values):
            return samples
        lowest = int(values.min())
        if self._rules.dtype is not None and max(int(values.max()), ~lowest) > largest:
            highest = np.maximum.reduceat(unmarked(values), samples.ids.offsets[:-1])
            for row in np.flatnonzero(highest > largest).tolist():
                fix = f"which holds ids up to {largest}; leave dtype (--dtype) out to have it chosen"
                self._error(samples.records[row], f"the id {highest[row]} does not fit {self._rules.dtype}, {fix}")
            samples = samples.where(highest <= largest)
        if lowest < 0 and self._rules.group == 1:
            targets = count_targets(Ragged(samples.ids.values >= 0, samples.ids.offsets))
            for line in self._block.lines[samples.records[(targets == 0) & (samples.ids.lengths > 1)]].tolist():
                message = "this sample has no target, so it teaches nothing; check its labels, or remove it"
                self._problems.warning(self._block.file.name, line, message)
        return samples

    def _encoder(self) -> Encoder:
        if self._rules.encoder is None:
            raise BadRecordError(_NEEDS_TOKENIZER)
        return self._rules.encoder

    def _error(self, number: int, message: str) -> None:
        self._problems.error(self._block.file.name, int(self._block.lines[number]), message)


_NEEDS_TOKENIZER = "this is text, which needs a tokenizer; give one with tokenizer= (--tokenizer), such as 'bytes'"


def _framed(ids: Ragged, prefix: Sequence[Any], suffix: Sequence[Any]) -> Ragged:
    """Each row between the two, unless it is empty. An added token carries loss if its neighbour in the row does."""
    if not (prefix or suffix):
        return ids
    filled = ids.lengths > 0
    offsets = ids.offsets + offsets_of(filled) * (len(prefix) + len(suffix))
    wide = max(*prefix, *suffix, 0) > np.iinfo(ids.values.dtype).max
    values, is_own = np.empty(offsets[-1], np.int64 if wide else ids.values.dtype), np.ones(offsets[-1], bool)
    ends = [
        (prefix, offsets[:-1][filled], ids.values[ids.offsets[:-1][filled]]),
        (suffix, offsets[1:][filled] - len(suffix), ids.values[ids.offsets[1:][filled] - 1]),
    ]
    for tokens, places, neighbours in ends:
        for shift, token in enumerate(tokens):
            values[places + shift] = np.where(neighbours < 0, ~token, token)
            is_own[places + shift] = False
    values[is_own] = ids.values
    return Ragged(values, offsets)


def _merged(parts: Sequence[Samples]) -> Samples:
    parts = [part for part in parts if len(part.records)]
    if len(parts) == 1:
        return parts[0]
    nothing = np.empty(0, np.int64)
    values = np.concatenate([nothing, *(part.ids.values for part in parts)])
    lengths = np.concatenate([nothing, *(part.ids.lengths for part in parts)])
    records = np.concatenate([nothing, *(part.records for part in parts)])
    order = np.argsort(records, kind="stable")
    return Samples(Ragged.from_lengths(values, lengths).take(order), records[order])
