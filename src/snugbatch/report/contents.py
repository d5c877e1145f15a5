"""What the entries of a batch hold, read from each kind of data in amounts that a page can show."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from snugbatch.core.extras import MissingExtraError
from snugbatch.core.problems import DataError
from snugbatch.core.types import Array
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.stored import Spans
from snugbatch.datasets.tokens.marks import unmarked
from snugbatch.planning.batch import BatchPlan
from snugbatch.report.pictures import picture_url

_MOST_READ_TOKENS = 1 << 20
_QUOTED_RUNS, _QUOTED_TOKENS, _QUOTED_CHARACTERS = 4, 160, 160
_PHOTO_SIDE = 320
_LINE_BOX = (1024, 48)


@dataclass(frozen=True)
class Content:
    """Each kind fills in what it has. Other people's datasets are drawn from their sizes alone."""

    no_loss: list[tuple[float, float]] = field(default_factory=list)
    """Stretches of the entry that are not trained on, as (start, end) shares of its length."""
    text: Spans = field(default_factory=list)
    picture: str | None = None
    failure: str | None = None


def read_contents(data: object, batch: BatchPlan, *, stretches: int = 0) -> list[Content]:
    """One for each entry. A loss mask is drawn in at most so many `stretches` for each whole row."""
    read = _READERS.get(data.kind) if isinstance(data, BaseDataset) else None
    if not isinstance(data, BaseDataset) or read is None or not len(batch):
        return [Content()] * len(batch)

    def read_each(part: Any, entries: BatchPlan) -> list[Content]:
        return [read(part, entries.take([entry]), stretches) for entry in range(len(entries))]

    return list(data._per_entry(read_each, batch))


def _tokens(data: Any, entry: BatchPlan, stretches: int) -> Content:
    length = int(entry.lengths.item())
    if length > _MOST_READ_TOKENS:
        entry = replace(entry, lengths=np.full_like(entry.lengths, _MOST_READ_TOKENS), truncated=np.zeros(1, bool))
    values = data._gather(entry).values[: entry.lengths.item()]
    trained = values >= 0
    runs = _runs(trained)
    text = [(_quoted(data, unmarked(values[start:end])), bool(trained[start])) for start, end in runs[:_QUOTED_RUNS]]
    if len(runs) > _QUOTED_RUNS:
        text.append((" …", False))

    # A mask that changes more often than the eye can follow is sampled at even steps.
    cells, covered = max(stretches * length // max(entry.shape[-1], 1), 2), len(values) / max(length, 1)
    if len(runs) > cells:
        trained = trained[np.arange(cells) * len(trained) // cells]
    scale = covered / max(len(trained), 1)
    return Content([(start * scale, end * scale) for start, end in _runs(trained) if not trained[start]], text)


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
    head, tail = spelled(ids[:_QUOTED_TOKENS]), spelled(ids[-_QUOTED_TOKENS:])
    return f"{head[: _QUOTED_CHARACTERS * 2 // 3]} … {tail[-_QUOTED_CHARACTERS // 3 :]}"


def _pair(data: Any, entry: BatchPlan, _stretches: int) -> Content:
    row, table = data._row(entry.indices.item()), data._store.table()
    return Content(
        text=[(table.text("source_text", row), False), (" → ", False), (table.text("target_text", row), True)]
    )


def _line(data: Any, entry: BatchPlan, _stretches: int) -> Content:
    index = entry.indices.item()
    return Content(text=[(data[index]["label"], True)], picture=picture_url(data.image(index), _LINE_BOX))


def _photo(data: Any, entry: BatchPlan, _stretches: int) -> Content:
    index = entry.indices.item()
    caption = [(data[index]["caption"], True)]
    try:
        photo = data.image(index, max_side=_PHOTO_SIDE)
    except DataError as error:  # A plan needs no pixels, so a photo that has gone spoils only its own frame.
        return Content(text=caption, failure=error.problems[0].message)
    return Content(text=caption, picture=picture_url(photo, (_PHOTO_SIDE, _PHOTO_SIDE)))


_READERS: dict[str, Callable[[Any, BatchPlan, int], Content]] = {
    "tokens": _tokens,
    "pairs": _pair,
    "lines": _line,
    "images": _photo,
}
