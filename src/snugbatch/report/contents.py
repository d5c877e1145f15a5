"""What the entries of a batch hold, read from each kind of data in amounts that a page can show."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from snugbatch.core.extras import MissingExtraError
from snugbatch.core.problems import DataError
from snugbatch.core.types import Array
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.stored import Spans
from snugbatch.fields.marks import unmarked
from snugbatch.planning.batch import BatchPlan
from snugbatch.report.pictures import picture_url

T = TypeVar("T")
#: (start, end) pairs, as shares of an entry's length.
Stretches = list[tuple[float, float]]

_MOST_READ_TOKENS = 1 << 22
_STRETCHES_IN_A_ROW = 120
_QUOTED_RUNS, _QUOTED_TOKENS, _QUOTED_CHARACTERS = 4, 160, 160
_PHOTO_SIDE = 320
_LINE_BOX = (1024, 48)


@dataclass(frozen=True)
class Content:
    """Each kind fills in what it has. Other people's datasets are drawn from their sizes alone."""

    text: Spans = field(default_factory=list)
    picture: str | None = None
    failure: str | None = None


def read_content(data: object, entry: BatchPlan) -> Content:
    """`entry` is a batch plan of one entry."""
    if isinstance(data, BaseDataset) and data.kind in _READERS:
        return _from_its_part(data, entry, _READERS[data.kind])
    return Content()


def read_mask(data: object, entry: BatchPlan) -> Stretches:
    """What is not trained on."""
    return _from_its_part(data, entry, _mask) if isinstance(data, BaseDataset) and data.kind == "tokens" else []


def _from_its_part(data: BaseDataset, entry: BatchPlan, read: Callable[[Any, BatchPlan], T]) -> T:
    results: list[T] = data._per_entry(lambda part, own: [read(part, own)], entry)
    return results[0]


def _marked_ids(data: Any, entry: BatchPlan) -> Array:
    if entry.lengths.item() > _MOST_READ_TOKENS:
        entry = replace(entry, lengths=np.full_like(entry.lengths, _MOST_READ_TOKENS), truncated=np.zeros(1, bool))
    values: Array = data._gather(entry).values[: entry.lengths.item()]
    return values


def _mask(data: Any, entry: BatchPlan) -> Stretches:
    trained, length = _marked_ids(data, entry) >= 0, entry.lengths.item()
    if not length:
        return []
    trained[0] = False  # Nothing comes before it to predict it from.
    covered = len(trained) / length
    # A mask that changes more often than the eye can follow is sampled at even steps.
    cells = max(_STRETCHES_IN_A_ROW * length // entry.shape[-1], 3)
    if np.count_nonzero(np.diff(trained)) >= cells:
        trained = trained[(2 * np.arange(cells) + 1) * len(trained) // (2 * cells)]
    scale = covered / len(trained)
    return [(start * scale, end * scale) for start, end in _runs(trained) if not trained[start]]


def _tokens(data: Any, entry: BatchPlan) -> Content:
    values = _marked_ids(data, entry)
    runs = _runs(values >= 0)
    text = [
        (_quoted(data, unmarked(values[start:end])), bool(values[start] >= 0)) for start, end in runs[:_QUOTED_RUNS]
    ]
    return Content(text + [(" …", False)] * (len(runs) > _QUOTED_RUNS))


def _runs(flags: Array) -> list[tuple[int, int]]:
    return list(pairwise([0, *(np.flatnonzero(np.diff(flags)) + 1).tolist(), len(flags)])) if len(flags) else []


def _quoted(data: Any, ids: Array) -> str:
    """The start and the end of a run, since its ends are where a template or a mask goes wrong."""

    def spelled(some: Array) -> str:
        try:
            return str(data.decode(some))
        except (ValueError, MissingExtraError):  # The store has no tokenizer, or none that can run here.
            return "".join(f"{token} " for token in some.tolist())

    if len(ids) <= _QUOTED_TOKENS and len(text := spelled(ids)) <= _QUOTED_CHARACTERS:
        return text
    # A cut between tokens may fall inside a character.
    head, tail = spelled(ids[:_QUOTED_TOKENS]).rstrip("\ufffd"), spelled(ids[-_QUOTED_TOKENS:]).lstrip("\ufffd")
    return f"{head[: _QUOTED_CHARACTERS * 2 // 3]} … {tail[-_QUOTED_CHARACTERS // 3 :]}"


def _pair(data: Any, entry: BatchPlan) -> Content:
    row, table = data._row(entry.indices.item()), data._store.table()
    return Content(
        text=[(table.text("source_text", row), False), (" → ", False), (table.text("target_text", row), True)]
    )


def _line(data: Any, entry: BatchPlan) -> Content:
    index = entry.indices.item()
    return Content(text=[(data[index]["label"], True)], picture=picture_url(data.image(index), _LINE_BOX))


def _photo(data: Any, entry: BatchPlan) -> Content:
    index = entry.indices.item()
    caption = [(data[index]["caption"], True)]
    try:
        photo = data.image(index, max_side=_PHOTO_SIDE)
    except DataError as error:  # A plan needs no pixels, so a photo that has gone spoils only its own frame.
        return Content(text=caption, failure=error.problems[0].message)
    return Content(text=caption, picture=picture_url(photo, (_PHOTO_SIDE, _PHOTO_SIDE)))


_READERS: dict[str, Callable[[Any, BatchPlan], Content]] = {
    "tokens": _tokens,
    "pairs": _pair,
    "lines": _line,
    "images": _photo,
}
