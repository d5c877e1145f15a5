"""Real batches as shapes for the page to draw. Positions and lengths are shares of the whole, from 0 to 1.

Every list here has a cap, which is what keeps the page small whatever the store holds.
"""

from dataclasses import dataclass, field

import numpy as np

from snugbatch.core.types import Array
from snugbatch.datasets.images.cropping import crop_box
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Packed, Padded
from snugbatch.report.contents import Content, read_contents
from snugbatch.report.losses import place_of

_ROWS, _PIECES_IN_A_ROW, _STRETCHES_IN_A_ROW = 8, 100, 120
_BLOCK_ROWS, _BLOCK_COLUMNS = 32, 6
_PICTURES = 12
_QUOTES = 3


@dataclass(frozen=True)
class Entry:
    sample: int
    size: list[int]
    lengths: list[int]
    start: int
    filler: bool
    truncated: bool
    content: Content

    @property
    def is_piece(self) -> bool:
        return self.start > 0 or (not self.truncated and self.lengths[0] < self.size[0])


@dataclass(frozen=True)
class Row:
    """A packed row: its first pieces, then any others as one stretch, then padding."""

    pieces: list[Entry]
    others: int
    used: int


@dataclass(frozen=True)
class Photo:
    entry: Entry
    place: str
    kept: tuple[float, float, float, float]
    """Left, top, width and height of the crop."""


@dataclass(frozen=True)
class Drawing:
    batch: BatchPlan
    form: str
    """"rows", "blocks", "lines" or "photos"."""
    padding: list[float] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    photos: list[Photo] = field(default_factory=list)
    quotes: list[tuple[Entry, str]] = field(default_factory=list)
    """A few entries whose text is shown, with their places."""


def draw_batches(data: object, plan: Plan) -> list[Drawing]:
    """The epoch's first batch, its last, where any shortfall ends up, and one halfway."""
    last = len(plan) * plan.world_size - 1
    batches = [plan.batch(*divmod(number, plan.world_size)) for number in sorted({0, last // 2, last}) if last >= 0]
    if isinstance(plan.strategy, Packed):
        return [_packed(data, batch) for batch in batches]
    return [(_padded if isinstance(plan.strategy, Padded) else _bucket)(data, batch) for batch in batches]


def _packed(data: object, batch: BatchPlan) -> Drawing:
    assert batch.row_offsets is not None
    offsets, rows = batch.row_offsets, []
    for row in _spread(batch.shape[0], _ROWS).tolist():
        first, stop = offsets[row : row + 2].tolist()
        pieces = _entries(data, batch, np.arange(first, min(stop, first + _PIECES_IN_A_ROW)))
        rows.append(Row(pieces, stop - first - len(pieces), int(batch.lengths[first:stop].sum())))
    padding = 1 - int(batch.lengths.sum()) / (batch.shape[0] * batch.shape[1])
    return Drawing(batch, "rows", [padding], rows=rows, quotes=_quotes(data, rows[0].pieces))


def _padded(data: object, batch: BatchPlan) -> Drawing:
    is_lines = getattr(data, "kind", None) == "lines"
    longest_first = np.argsort(-batch.lengths.sum(axis=1), kind="stable")
    chosen = longest_first[_spread(len(batch), _PICTURES if is_lines else _BLOCK_ROWS)]
    entries = _entries(data, batch, chosen)
    columns = list(zip(batch.lengths.mean(axis=0).tolist(), batch.shape, strict=True))[:_BLOCK_COLUMNS]
    padding = [1 - mean / length if length else 0.0 for mean, length in columns]
    if is_lines:
        return Drawing(batch, "lines", padding, entries=entries)
    return Drawing(batch, "blocks", padding, entries=entries, quotes=_quotes(data, entries))


def _bucket(data: object, batch: BatchPlan) -> Drawing:
    photos = []
    for entry in _entries(data, batch, _spread(len(batch), _PICTURES)):
        width, height = entry.size
        left, top, right, bottom = crop_box((width, height), (batch.shape[0], batch.shape[1]))
        kept = left / width, top / height, (right - left) / width, (bottom - top) / height
        photos.append(Photo(entry, place_of(data, entry.sample), kept))
    return Drawing(batch, "photos", photos=photos)


def _spread(length: int, most: int) -> Array:
    """At most so many positions, evenly from the first to the last."""
    return np.linspace(0, length - 1, min(length, most)).round().astype(np.int64)


def _entries(data: object, batch: BatchPlan, chosen: Array) -> list[Entry]:
    rising = np.sort(chosen)
    read = read_contents(data, batch.take(rising), stretches=_STRETCHES_IN_A_ROW)
    contents = dict(zip(rising.tolist(), read, strict=True))
    return [
        Entry(
            sample=int(batch.indices[at]),
            size=batch.sizes[at].reshape(-1)[:_BLOCK_COLUMNS].tolist(),
            lengths=batch.lengths[at].reshape(-1)[:_BLOCK_COLUMNS].tolist(),
            start=0 if batch.starts is None else int(batch.starts[at]),
            filler=bool(batch.filler[at]),
            truncated=bool(batch.truncated[at]),
            content=contents[at],
        )
        for at in chosen.tolist()
    ]


def _quotes(data: object, entries: list[Entry]) -> list[tuple[Entry, str]]:
    return [(entry, place_of(data, entry.sample)) for entry in entries[:_QUOTES] if entry.content.text]
