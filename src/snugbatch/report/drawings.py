"""Real batches as shapes for the page to draw. Positions and lengths are shares of the whole, from 0 to 1.

Every list here has a cap, which is what keeps the page small whatever the store holds.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from snugbatch.core.types import Array
from snugbatch.fields.image_reader import crop_box
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.report.contents import Content, Insets, Stretches, has_picture, read_content, read_insets, read_mask
from snugbatch.report.deliveries import batch_at, emptiest_batch
from snugbatch.report.samples import number_of, packed_sides, pair_sizes, place_of, sound_column, true_width

_ROWS, _PIECES_IN_A_ROW = 8, 100
_BLOCK_ROWS, _BLOCK_COLUMNS = 32, 6
_PICTURES, _WAVES = 12, 6
_QUOTES = 2
_BRANCHES = 24
_INSETS = 128


@dataclass(frozen=True)
class Entry:
    sample: int
    size: list[int]
    lengths: list[int]
    start: int
    filler: bool
    truncated: bool
    no_loss: Stretches
    insets: Insets
    content: Content
    place: str
    true_width: int | None
    """Of a line that is squeezed."""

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
class Branch:
    """What a sequence does not share, between two depths in its tree. It forks off the branch numbered `parent`."""

    start: float
    end: float
    parent: int


@dataclass(frozen=True)
class Photo:
    entry: Entry
    kept: tuple[float, float, float, float]
    """Left, top, width and height of the crop."""


@dataclass(frozen=True)
class Drawing:
    batch: BatchPlan
    form: str
    """"rows", "blocks", "lines", "waves" or "photos"."""
    padding: list[float] = field(default_factory=list)
    title: str = ""
    rows: list[Row] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    tree: list[Branch] = field(default_factory=list)
    """Under `share`: the start of the first row."""
    photos: list[Photo] = field(default_factory=list)
    quotes: list[Entry] = field(default_factory=list)
    sound: tuple[int, int] | None = None
    """For "waves": which column they are, and its sample rate."""

    @property
    def has_insets(self) -> bool:
        return any(entry.insets for entry in [*self.entries, *(piece for row in self.rows for piece in row.pieces)])


def draw_batches(data: object, plan: Plan) -> list[Drawing]:
    """The epoch's first batch, its last, where any shortfall ends up, one halfway, and the one that wastes most."""
    last, worst = len(plan) * plan.world_size - 1, emptiest_batch(plan)
    drawings = []
    for number in sorted({0, last // 2, last, worst or 0}) if last >= 0 else ():
        batch = batch_at(plan, number)
        title = f"Step {batch.step:,}" + f", rank {batch.rank}" * (plan.world_size > 1)
        drawings.append(draw_batch(data, batch, title + ", which wastes most" * (number == worst)))
    return drawings


def draw_batch(data: object, batch: BatchPlan, title: str) -> Drawing:
    draw = _packed if batch.strategy.packs else _padded if batch.strategy.pads else _bucket
    return replace(draw(data, batch), title=title)


def _packed(data: object, planned: BatchPlan) -> Drawing:
    batch = packed_sides(data, planned)
    assert batch.row_offsets is not None and planned.row_offsets is not None
    rows: list[Row] = []
    for row in _spread(batch.shape[0], _ROWS).tolist():
        first, stop = batch.row_offsets[row : row + 2].tolist()
        chosen = np.arange(first, min(stop, first + _PIECES_IN_A_ROW))
        insets = _INSETS - sum(len(piece.insets) for drawn in rows for piece in drawn.pieces)
        entries = _entries(data, batch, chosen, read=0, insets=insets)
        pieces = list(map(_own_part, entries, batch.own_lengths[chosen].tolist()))
        rows.append(Row(pieces, stop - first - len(pieces), int(batch.own_lengths[first:stop].sum())))
    padding = 1 - int(batch.own_lengths.sum()) / (batch.shape[0] * batch.shape[1])
    quotes = _entries(data, planned, np.arange(min(planned.row_offsets[1], _QUOTES)), read=_QUOTES, insets=0)
    return Drawing(planned, "rows", [padding], rows=rows, tree=_tree(batch), quotes=_with_text(quotes))


def _own_part(entry: Entry, own: int) -> Entry:
    """The entry without the start that it shares."""
    if own == (length := entry.lengths[0]):
        return entry
    shared = length - own
    moved = [(max(start * length - shared, 0) / own, (end * length - shared) / own) for start, end in entry.no_loss]
    return replace(entry, start=shared, lengths=[own], no_loss=[(start, end) for start, end in moved if end > start])


def _tree(batch: BatchPlan) -> list[Branch]:
    if batch.shared is None or batch.row_offsets is None:
        return []
    drawn = slice(min(batch.row_offsets[1], _BRANCHES))
    starts, ends = batch.shared[drawn].tolist(), batch.lengths[drawn].tolist()
    branches = []
    for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
        parent = next((other for other in reversed(range(number)) if starts[other] < start), number)
        branches.append(Branch(start / max(ends), end / max(ends), parent))
    return branches


def _pairs(data: object, batch: BatchPlan, sizes: Array) -> Drawing:
    """Each answer has a block of its own, and the two are padded alike."""
    both = np.minimum(sizes, batch.lengths)
    chosen = np.argsort(-batch.lengths[:, 0], kind="stable")[_spread(len(batch), _BLOCK_ROWS)]
    entries = [
        replace(entry, size=sizes[at].tolist(), lengths=both[at].tolist())
        for entry, at in zip(_entries(data, batch, chosen, read=_QUOTES), chosen.tolist(), strict=True)
    ]
    padding = (1 - both.mean(axis=0) / batch.shape[0]).tolist()
    return Drawing(
        replace(batch, shape=batch.shape * 2), "blocks", padding, entries=entries, quotes=_with_text(entries)
    )


def _padded(data: object, batch: BatchPlan) -> Drawing:
    if (sizes := pair_sizes(data, batch.indices)) is not None:
        return _pairs(data, batch, sizes)
    columns = list(zip(batch.lengths.mean(axis=0).tolist(), batch.shape, strict=True))[:_BLOCK_COLUMNS]
    padding = [1 - mean / length if length else 0.0 for mean, length in columns]
    longest_first = np.argsort(-batch.lengths.sum(axis=1), kind="stable")
    if (sound := sound_column(data)) and sound[0] < _BLOCK_COLUMNS:
        clips = _entries(data, batch, longest_first[_spread(len(batch), _WAVES)], read=_WAVES)
        return Drawing(batch, "waves", padding, entries=clips, sound=sound)
    if len(batch.shape) == 1 and len(batch) and has_picture(data, batch.take([0])):
        lines = _entries(data, batch, longest_first[_spread(len(batch), _PICTURES)], read=_PICTURES)
        return Drawing(batch, "lines", padding, entries=lines)
    has_images = any(read_insets(data, batch.take([at]), 0) for at in longest_first[:_BLOCK_ROWS].tolist())
    drawn = longest_first[_spread(len(batch), _ROWS if has_images else _BLOCK_ROWS)]
    entries = _entries(data, batch, drawn, read=_QUOTES)
    return Drawing(batch, "blocks", padding, entries=entries, quotes=_with_text(entries))


def _bucket(data: object, batch: BatchPlan) -> Drawing:
    photos = []
    for entry in _entries(data, batch, _spread(len(batch), _PICTURES), read=_PICTURES):
        width, height = entry.size
        left, top, right, bottom = crop_box((width, height), (batch.shape[0], batch.shape[1]))
        photos.append(Photo(entry, (left / width, top / height, (right - left) / width, (bottom - top) / height)))
    return Drawing(batch, "photos", photos=photos)


def _spread(length: int, most: int) -> Array:
    """At most so many positions, evenly from the first to the last."""
    return np.linspace(0, length - 1, min(length, most)).round().astype(np.int64)


def _entries(data: object, batch: BatchPlan, chosen: Array, *, read: int, insets: int = _INSETS) -> list[Entry]:
    """Only the first `read` of them get their content, and only so many `insets` their pictures."""
    entries: list[Entry] = []
    for at in chosen.tolist():
        one, sample, wanted = batch.take([at]), int(batch.indices[at]), len(entries) < read
        entry = Entry(
            sample=number_of(data, sample),
            size=one.sizes.reshape(-1)[:_BLOCK_COLUMNS].tolist(),
            lengths=one.lengths.reshape(-1)[:_BLOCK_COLUMNS].tolist(),
            start=0 if one.starts is None else one.starts.item(),
            filler=one.filler.item(),
            truncated=one.truncated.item(),
            no_loss=read_mask(data, one),
            insets=read_insets(data, one, insets),
            content=read_content(data, one) if wanted else Content(),
            place=place_of(data, sample) if wanted else "",
            true_width=true_width(data, sample),
        )
        entries.append(entry)
        insets -= len(entry.insets)
    return entries


def _with_text(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.content.text]
