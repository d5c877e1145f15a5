"""The field of `Tokens`: text, ids or a dialogue, as ids with a loss flag each.

Each sort of content goes its fastest way, and they meet again in the order of their records.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from snugbatch.bpe.spans import spans_of_texts
from snugbatch.core.garbage import collector_paused
from snugbatch.core.problems import BadRecordError, DataError, count, quote
from snugbatch.core.ragged import Ragged, Values, merged
from snugbatch.core.types import Array
from snugbatch.fields.base import Field
from snugbatch.fields.chat.dialogues import NO_STOP, Dialogues
from snugbatch.fields.contents import Completion, Content, Conversation
from snugbatch.fields.findings import Findings
from snugbatch.fields.ids import store_ids, warn_of_unknown
from snugbatch.fields.marks import count_targets, marked, unmarked
from snugbatch.fields.tokenizing.encoders import Encoder
from snugbatch.fields.tokenizing.tokenization import NEEDS_TOKENIZER
from snugbatch.inputs.block_records import BlockRecords
from snugbatch.inputs.blocks import TextBlock

#: The topic under which a dialect counts what it cannot honour. The name is the warning, with {} for the count.
DOUBTED = "doubted"


@dataclass
class BlockContents:
    """What a dialect finds in a block. The first two are had without a Python object, and come with their numbers."""

    ids: tuple[Ragged, Array] | None = None
    texts: tuple[TextBlock, Array] | None = None
    others: dict[int, Content] = field(default_factory=dict)


class TokenSequence(Field):
    """`read` is the dialect. `alone` says that each record is a sample of its own, and so needs a target."""

    def __init__(
        self, read: Callable[[BlockRecords], BlockContents], dialogues: Dialogues, *, dtype: Any, alone: bool
    ) -> None:
        super().__init__()
        self._read, self._dialogues, self._tokenization = read, dialogues, dialogues.tokenization
        self._dtype, self._allow_special, self._alone = _integer_type(dtype), dialogues.allow_special, alone
        self._largest_id = int(np.iinfo(self._dtype or "int64").max)
        if (eos := self._tokenization.eos) is not None and eos > self._largest_id:
            raise ValueError(f"the eos id {eos} does not fit dtype {self._dtype}; leave dtype out to have it chosen")

    def _options(self) -> dict[str, Any]:
        plain = {"dtype": self._dtype, "allow_special": self._allow_special}
        return {
            "tokenizer": self._tokenization.digest,
            "eos": self._tokenization.eos,
            **plain,
            **self._dialogues.options(),
        }

    def _take(self, records: BlockRecords) -> dict[str, Values]:
        with collector_paused():
            contents = self._read(records)
            runs = self._one_by_one(contents.others, records)
        if contents.ids is not None:
            runs.append((self._tokenization.frame_ids(contents.ids[0]), contents.ids[1]))
        if contents.texts is not None:
            texts, numbers = contents.texts
            if self._tokenization.encoder is None:  # One message, not one for each of a million lines.
                raise DataError.at(texts.file.path or texts.file.name, None, NEEDS_TOKENIZER)
            ids = self._encode(texts.data, texts.starts, texts.ends, numbers, records)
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
        self._dialogues.finish(found)
        for name, tally in found.tallies(DOUBTED).items():
            found.warn(tally, name.format(count(tally.count, "record")))
        for tally in found.tallies("no stop").values():
            found.warn(tally, f"{NO_STOP.format(count(tally.count, 'sample'))}; add one with eos=True (--eos auto)")
        for tally in found.tallies("spelt").values():
            spelt = f"the text spells a special token in {count(tally.count, 'record')}, first {tally.text}"
            fix = "if it is meant as the token, pass allow_special=True (--allow-special)"
            found.warn(tally, f"{spelt}, which is encoded as ordinary letters; {fix}")
        if unknown := warn_of_unknown(found, "text"):
            found.info["unknown_tokens"] = unknown

    def _one_by_one(self, contents: dict[int, Content], records: BlockRecords) -> list[tuple[Ragged, Array]]:
        by_sort: dict[type, dict[int, Any]] = defaultdict(dict)
        for number, content in contents.items():
            try:
                if not isinstance(content, np.ndarray):
                    self._encoder()
                if isinstance(content, Conversation):
                    by_sort[Conversation][number] = self._dialogues.render(content, records, number)
                else:
                    by_sort[str if isinstance(content, str) else type(content)][number] = content
            except BadRecordError as error:
                records.reject(number, str(error))
        ways = {np.ndarray: self._ids, str: self._texts, Completion: self._completions, Conversation: self._chats}
        found = ((ways[sort], list(own.values()), np.array(list(own))) for sort, own in by_sort.items())
        return [(way(values, numbers, records), numbers) for way, values, numbers in found]

    def _ids(self, rows: Sequence[Any], numbers: Array, records: BlockRecords) -> Ragged:
        return self._tokenization.frame_ids(Ragged.from_rows(rows, np.int64))

    def _texts(self, texts: Sequence[Any], numbers: Array, records: BlockRecords) -> Ragged:
        return self._tokenization.frame_texts(self._encode(*spans_of_texts(texts), numbers, records))

    def _completions(self, completions: Sequence[Any], numbers: Array, records: BlockRecords) -> Ragged:
        """Without a chat template. The prompt is encoded on its own, as it will be when the model is used."""
        texts = [text for each in completions for text in (each.prompt, each.completion)]
        ids = self._encode(*spans_of_texts(texts), numbers.repeat(2), records)
        trained = np.repeat(np.arange(len(ids)) % 2 == 1, ids.lengths)
        if not self._tokenization.suffix:
            special = self._dialogues.special_tokens
            spelt = [self._allow_special and special.first_in(each.completion) is not None for each in completions]
            if len(unstopped := numbers[~np.array(spelt)]):
                records.tally("no stop", "", int(unstopped[0]), len(unstopped))
        return self._tokenization.frame_texts(Ragged(marked(ids.values, trained), ids.offsets[::2]))

    def _chats(self, renderings: Sequence[Any], numbers: Array, records: BlockRecords) -> Ragged:
        ids = self._dialogues.encode(renderings)
        if self._unk_id is not None:
            self._tally_unknown(Ragged(unmarked(ids.values), ids.offsets), numbers, records)
        return ids

    def _encode(self, data: Array, starts: Array, ends: Array, numbers: Array, records: BlockRecords) -> Ragged:
        """The ids of spans of UTF-8, each from the record of that number."""
        ids = self._encoder().encode(data, starts, ends, allow_special=self._allow_special)
        self._tally_unknown(ids, numbers, records)
        if not self._allow_special:
            rows, token = self._dialogues.special_tokens.spans_with_one(data, starts, ends)
            if len(rows):
                records.tally("spelt", "", int(numbers[rows[0]]), len(np.unique(numbers[rows])), quote(token))
        return ids

    def _tally_unknown(self, ids: Ragged, numbers: Array, records: BlockRecords) -> None:
        if self._unk_id is not None and len(found := np.flatnonzero(ids.values == self._unk_id)):
            row = int(ids.offsets.searchsorted(found[0], "right")) - 1
            nearby = ids.values[max(found[0] - 8, ids.offsets[row]) : min(found[0] + 8, ids.offsets[row + 1])]
            records.tally("unknown", "text", int(numbers[row]), len(found), quote(self._encoder().decode(nearby)))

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
    def _unk_id(self) -> int | None:
        return self._encoder().unk_id


def _integer_type(dtype: Any) -> str | None:
    if dtype is None:
        return None
    try:
        if np.dtype(dtype).kind in "iu":
            return str(np.dtype(dtype).name)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError(f"dtype must be an integer type such as 'uint16' or 'uint32', not {quote(dtype)}")
