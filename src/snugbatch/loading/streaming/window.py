"""A window: some updates in a row, planned together from what the sources have next."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from snugbatch.core.digests import digest_bytes, digest_json
from snugbatch.core.types import Array
from snugbatch.datasets.measures import counted
from snugbatch.loading.base import Segment
from snugbatch.loading.streaming.candidates import Candidates, concatenate
from snugbatch.loading.streaming.phases import Span
from snugbatch.loading.streaming.position import Position
from snugbatch.loading.streaming.sources import Excerpt, Sources
from snugbatch.planning.ordering import Shuffler
from snugbatch.planning.window import bins_a_batch, plan_updates

# Enough to fill rows to 99.99%, and few enough that half of them make a small state.
_PIECES_A_WINDOW = 1 << 15
# A window takes at most this share of a group of shards, so that few groups are in use at once.
_SHARE_OF_A_GROUP = 0.25
_FIRST_CANDIDATES = 256
# The share that a window may leave unplanned. It skews the phase's mixture, unless later windows make up for it.
_SPARE_OF_A_WINDOW, _SPARE_OF_A_PHASE = 0.05, 0.0005


class Piece(NamedTuple):
    """`length` tokens from `start` on, of a source's sample. With several size columns, `length` has one for each."""

    source: str
    sample: int
    start: int
    length: int | tuple[int, ...]


@dataclass(frozen=True)
class Settings:
    """The options that a stream's updates depend on, besides its sources and phases."""

    seed: int
    shuffle_shards: int
    world_size: int
    accumulation: int


class Window(Segment):
    """The plan of the updates from `start` to `stop`, which depends only on the arguments. Keeps its shards open."""

    data: Excerpt

    def __init__(self, sources: Sources, start: Position, span: Span, settings: Settings) -> None:
        self.start, self.span, self._sources, self._settings = start, span, sources, settings
        # As `start`, with a new stretch if this window begins a new mixture.
        self._base = start.with_mixture(digest_json([span.first, span.shares]))
        self._batches_per_update = settings.world_size * settings.accumulation
        self._bins_per_update = self._batches_per_update * bins_a_batch(span.strategy)
        candidates, self.updates = self._enough_candidates()
        self._candidates, self.stop = candidates, start.update + self.updates

        made_up_for = (span.stop - self.stop) / 4
        spare = min(_SPARE_OF_A_WINDOW * self.updates, max(made_up_for, _SPARE_OF_A_PHASE * (span.stop - span.first)))
        ranks = {"world_size": settings.world_size, "accumulation": settings.accumulation}
        shuffler = Shuffler(settings.seed, start.update, shuffle=True)
        plan, self._taken = plan_updates(candidates.queue, span.strategy, self.updates, shuffler, spare=spare, **ranks)
        super().__init__(candidates.data, plan, start.update * settings.accumulation)

    @cached_property
    def end(self) -> Position:
        return self._position_after(self.updates)

    def position_at(self, update: int) -> Position:
        """The position just before that update."""
        done = update - self.start.update
        return self.start if not done else self.end if done == self.updates else self._position_after(done)

    def pieces_at(self, update: int) -> list[Piece]:
        first = (update - self.start.update) * self._batches_per_update
        pieces = self.plan._pieces.take(np.sort(self._entries(first, first + self._batches_per_update)))
        samples = pieces.samples_of(np.arange(len(pieces)))
        names = map(self._sources.names.__getitem__, self.data.sources[samples].tolist())
        starts = [0] * len(pieces) if pieces.starts is None else pieces.starts.tolist()
        lengths = (row[0] if len(row) == 1 else tuple(row) for row in pieces.lengths.tolist())
        return sorted(map(Piece, names, self.data.indices[samples].tolist(), starts, lengths))

    def digest_at(self, update: int) -> str:
        """Hash that update's batches, in the order of their steps and ranks."""
        first = (update - self.start.update) * self._batches_per_update
        stop, pieces = first + self._batches_per_update, self.plan._pieces
        entries, bounds = self._entries(first, stop), self.plan._layout.first_entry(np.arange(first, stop))
        columns = [self._candidates.places[pieces.samples_of(entries)], pieces.lengths[entries], bounds - bounds[0]]
        return digest_bytes(self.position_at(update + 1).text.encode(), *(column.astype("<i8") for column in columns))

    def taken_from(self, name: str) -> Array:
        """The indices, in that source, of the samples that this window has taken from it."""
        candidates = self._candidates
        run = candidates.piece_runs.get(name, slice(0))
        indices: Array = self.data.indices[candidates.samples[run][self._taken[run]]]
        return indices

    def _enough_candidates(self) -> tuple[Candidates, int]:
        """Draw more and more candidates until they fill a window. Gives them, and the number of updates they fill."""
        fresh = {name: min(_FIRST_CANDIDATES, self._sample_limit(name)) for name in self.span.shares}
        while True:
            candidates = Candidates(self._sources, self._base, self.span, fresh, self._settings.seed)
            wanted, samples_per_update = self._estimate(candidates)
            covered = int((candidates.bin_shares[candidates.order].sum() + 1e-7) / self._bins_per_update)
            if covered >= (wanted if self.start.update + wanted == self.span.stop else 0.75 * wanted):
                return candidates, min(covered, wanted)
            for name, run in candidates.sample_runs.items():
                lacking = math.ceil(1.1 * wanted * samples_per_update[name]) + 8 - (run.stop - run.start)
                fresh[name] += max(lacking, fresh[name] // 4 + 1)

    def _estimate(self, candidates: Candidates) -> tuple[int, dict[str, float]]:
        """Estimate how many updates the window should have, and how many samples of each source an update takes."""
        bins, pieces, samples = 0.0, 0.0, {}
        for name, share in self.span.shares.items():
            run, drawn = candidates.piece_runs[name], candidates.sample_runs[name]
            if amount := int(candidates.amounts[run].sum()):
                bins += share * candidates.bin_shares[run].sum() / amount
                pieces += share * (run.stop - run.start) / amount
                samples[name] = share * (drawn.stop - drawn.start) / amount
        if len(samples) < len(self.span.shares):  # All candidates of a source are skipped.
            return 1, dict.fromkeys(self.span.shares, 0.0)
        amount_per_update = self._bins_per_update / bins
        samples = {name: each * amount_per_update for name, each in samples.items()}
        most = [_PIECES_A_WINDOW / (pieces * amount_per_update + self._bins_per_update)]
        most += [self._sample_limit(name) / each for name, each in samples.items()]
        return min(max(int(min(most)), 1), self.span.stop - self.start.update), samples

    def _sample_limit(self, name: str) -> int:
        """The most samples that a window should take from that source."""
        order, cursor = self._sources.orders[name], self._base.cursors[name]
        group = order.group_at(cursor, cursor.place)
        if group.stop - group.first == cursor.samples:
            return cursor.samples
        following = order.group_at(cursor, group.stop)
        own, of_next = (math.ceil(_SHARE_OF_A_GROUP * (one.stop - one.first)) for one in (group, following))
        return min(own, group.stop - cursor.place + of_next)

    def _entries(self, first: int, stop: int) -> Array:
        """The pieces of these batches of the plan, without fillers."""
        layout = self.plan._layout
        where = slice(layout.first_entry(first), layout.first_entry(stop))
        entries: Array = layout.bins.entries[where]
        return entries if layout.filler is None else entries[~layout.filler[where]]

    def _position_after(self, done: int) -> Position:
        candidates, planned = self._candidates, self.plan._pieces
        delivered = planned.take(entries := self._entries(0, done * self._batches_per_update))
        given = planned.samples_of(entries)
        amounts = np.bincount(self.data.sources[given], counted(self.data, delivered.lengths), len(self._sources.names))
        cut = given[:0] if delivered.truncated is None else given[delivered.truncated]
        whole, rests = self._undelivered(entries)

        cursors = dict(self._base.cursors)
        for name, run in candidates.sample_runs.items():
            cursor, own = cursors[name], candidates.piece_runs[name]
            place = int(candidates.places[candidates.samples[own][self._taken[own]]].max(initial=cursor.place - 1)) + 1
            reached = run.start + int(candidates.places[run].searchsorted(place))
            due, own_rests, skipped = (
                values[slice(*samples.searchsorted([run.start, reached]))]
                for values, samples in [(whole, whole), (rests, rests[:, 0]), (candidates.skipped, candidates.skipped)]
            )
            cursors[name] = replace(
                cursor,
                place=place,
                due=candidates.places[due],
                rests=np.column_stack([candidates.places[own_rests[:, 0]], own_rests[:, 1:]]),
                amounts=(*cursor.amounts[:-1], cursor.amounts[-1] + int(amounts[self._sources.names.index(name)])),
                skipped=cursor.skipped + len(skipped),
                truncated=cursor.truncated + int(np.count_nonzero((cut >= run.start) & (cut < run.stop))),
            ).shuffled_by(self._settings.seed, self._settings.shuffle_shards)
        return replace(self._base, update=self.start.update + done, cursors=cursors)

    def _undelivered(self, delivered: Array) -> tuple[Array, Array]:
        """The candidates that are left: whole samples, and the sample, start and length of the rests of others."""
        candidates, planned = self._candidates, self.plan._pieces
        left = concatenate(
            planned.take(np.flatnonzero(np.bincount(delivered, minlength=len(planned)) == 0)),
            candidates.pieces.take(np.flatnonzero(~self._taken)),
        )
        left = replace(left, lengths=left.lengths[:, :1]).joined()
        assert left.samples is not None and left.starts is not None and left.truncated is not None
        untouched = left.truncated | (left.lengths[:, 0] == candidates.sizes[left.samples, 0])
        rests = np.column_stack([left.samples, left.starts, left.lengths[:, 0]])[~untouched].astype(np.int64)
        return left.samples[untouched], rests
