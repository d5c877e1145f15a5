"""A window: some updates in a row, planned together from what the sources have next."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from snugbatch.core.digests import digest_bytes, digest_json
from snugbatch.core.types import Array
from snugbatch.datasets.epochs import groups_of
from snugbatch.datasets.measures import counted
from snugbatch.loading.streaming.offer import Offer
from snugbatch.loading.streaming.phases import Span
from snugbatch.loading.streaming.position import Position
from snugbatch.loading.streaming.sources import Sources
from snugbatch.planning.ordering import Shuffler
from snugbatch.planning.window import Queue, bins_a_batch, plan_updates

# Enough to fill rows to 99.99%, and few enough that half of them make a small state.
_PIECES_A_WINDOW = 1 << 15
# Of a group of shards, a window takes no more than this, so that few groups are in use at once.
_SHARE_OF_A_GROUP = 0.25
_FIRST_OFFER = 256
# What a window may leave over. That is missing from the phase's shares, unless later windows can make up for it.
_SPARE_OF_A_WINDOW, _SPARE_OF_A_PHASE = 0.05, 0.0005


class Piece(NamedTuple):
    """`length` tokens from `start` on, of a source's sample. With several size columns, `length` has one for each."""

    source: str
    sample: int
    start: int
    length: int | tuple[int, ...]


@dataclass(frozen=True)
class Settings:
    """All that a stream's updates depend on, beside its sources and phases."""

    seed: int
    shuffle_shards: int
    world_size: int
    accumulation: int


class Window:
    """A pure function of its arguments. It holds open the shards of its samples."""

    def __init__(self, sources: Sources, start: Position, span: Span, settings: Settings) -> None:
        self.start, self.span, self._sources, self._settings = start, span, sources, settings
        self._from = start.under(digest_json([span.first, span.shares]))
        self._batches_an_update = settings.world_size * settings.accumulation
        self._bins_an_update = self._batches_an_update * bins_a_batch(span.strategy)
        offer, self.updates = self._sufficient_offer()
        self._offer, self.data, self.stop = offer, offer.data, start.update + self.updates

        made_up_for = (span.stop - self.stop) / 4
        spare = min(_SPARE_OF_A_WINDOW * self.updates, max(made_up_for, _SPARE_OF_A_PHASE * (span.stop - span.first)))
        recurring = all(2 * (run.stop - run.start) > start.cursors[name].samples for name, run in offer.runs.items())
        queue = Queue(offer.pieces, offer.queue, offer.sizes, groups_of(offer.data), offer.overdue, recurring)
        ranks = {"world_size": settings.world_size, "accumulation": settings.accumulation}
        shuffler = Shuffler(settings.seed, start.update, shuffle=True)
        self.plan, self._taken = plan_updates(queue, span.strategy, self.updates, shuffler, spare=spare, **ranks)

    @cached_property
    def end(self) -> Position:
        return self._after(self.updates)

    def position_at(self, update: int) -> Position:
        """Once the updates before that one are delivered."""
        done = update - self.start.update
        return self.start if not done else self.end if done == self.updates else self._after(done)

    def pieces_at(self, update: int) -> list[Piece]:
        first = (update - self.start.update) * self._batches_an_update
        pieces = self.plan._pieces.take(np.sort(self._entries(first, first + self._batches_an_update)))
        samples = pieces.samples_of(np.arange(len(pieces)))
        names = map(self._sources.names.__getitem__, self.data.sources[samples].tolist())
        starts = [0] * len(pieces) if pieces.starts is None else pieces.starts.tolist()
        lengths = (row[0] if len(row) == 1 else tuple(row) for row in pieces.lengths.tolist())
        return sorted(map(Piece, names, self.data.indices[samples].tolist(), starts, lengths))

    def digest_at(self, update: int) -> str:
        """Of that update's batches, each with its step and rank."""
        first = (update - self.start.update) * self._batches_an_update
        stop, pieces = first + self._batches_an_update, self.plan._pieces
        entries, bounds = self._entries(first, stop), self.plan._layout.first_entry(np.arange(first, stop))
        columns = [self._offer.places[pieces.samples_of(entries)], pieces.lengths[entries], bounds - bounds[0]]
        return digest_bytes(self.position_at(update + 1).text.encode(), *(column.astype("<i8") for column in columns))

    def taken_from(self, name: str) -> Array:
        """The source's samples that this window has taken, by their indices there."""
        offer = self._offer
        run = offer.piece_runs.get(name, slice(0))
        indices: Array = self.data.indices[offer.samples[run][self._taken[run]]]
        return indices

    def _sufficient_offer(self) -> tuple[Offer, int]:
        """A small offer shows how long the samples are, and so how many a window needs. Also gives its updates."""
        fresh = {name: min(_FIRST_OFFER, self._most_from(name)) for name in self.span.shares}
        while True:
            offer = Offer(self._sources, self._from, self.span, fresh, self._settings.seed)
            wanted, samples_an_update = self._estimate(offer)
            covered = int((offer.bin_shares[offer.queue].sum() + 1e-7) / self._bins_an_update)
            if covered >= (wanted if self.start.update + wanted == self.span.stop else 0.75 * wanted):
                return offer, min(covered, wanted)
            for name, run in offer.runs.items():
                lacking = math.ceil(1.1 * wanted * samples_an_update[name]) + 8 - (run.stop - run.start)
                fresh[name] += max(lacking, fresh[name] // 4 + 1)

    def _estimate(self, offer: Offer) -> tuple[int, dict[str, float]]:
        """How many updates the window should have, and how many samples of each source an update takes."""
        bins, pieces, samples = 0.0, 0.0, {}
        for name, share in self.span.shares.items():
            run, offered = offer.piece_runs[name], offer.runs[name].stop - offer.runs[name].start
            if amount := int(offer.amounts[run].sum()):
                bins += share * offer.bin_shares[run].sum() / amount
                pieces += share * (run.stop - run.start) / amount
                samples[name] = share * offered / amount
        if len(samples) < len(self.span.shares):  # A source has offered only samples that are skipped.
            return 1, dict.fromkeys(self.span.shares, 0.0)
        amount_an_update = self._bins_an_update / bins
        samples = {name: each * amount_an_update for name, each in samples.items()}
        most = [_PIECES_A_WINDOW / (pieces * amount_an_update + self._bins_an_update)]
        most += [self._most_from(name) / each for name, each in samples.items()]
        return min(max(int(min(most)), 1), self.span.stop - self.start.update), samples

    def _most_from(self, name: str) -> int:
        order, cursor = self._sources.orders[name], self._from.cursors[name]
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

    def _after(self, done: int) -> Position:
        offer, planned = self._offer, self.plan._pieces
        delivered = planned.take(entries := self._entries(0, done * self._batches_an_update))
        given = planned.samples_of(entries)
        amounts = np.bincount(self.data.sources[given], counted(self.data, delivered.lengths), len(self._sources.names))
        cut = given[:0] if delivered.truncated is None else given[delivered.truncated]
        whole, rests = self._undelivered(entries)

        cursors = dict(self._from.cursors)
        for name, run in offer.runs.items():
            cursor, own = cursors[name], offer.piece_runs[name]
            place = int(offer.places[offer.samples[own][self._taken[own]]].max(initial=cursor.place - 1)) + 1
            reached = run.start + int(offer.places[run].searchsorted(place))
            due, own_rests, skipped = (
                values[slice(*samples.searchsorted([run.start, reached]))]
                for values, samples in [(whole, whole), (rests, rests[:, 0]), (offer.skipped, offer.skipped)]
            )
            cursors[name] = replace(
                cursor,
                place=place,
                due=offer.places[due],
                rests=np.column_stack([offer.places[own_rests[:, 0]], own_rests[:, 1:]]),
                amounts=(*cursor.amounts[:-1], cursor.amounts[-1] + int(amounts[self._sources.names.index(name)])),
                skipped=cursor.skipped + len(skipped),
                truncated=cursor.truncated + int(np.count_nonzero((cut >= run.start) & (cut < run.stop))),
            ).shuffled_by(self._settings.seed, self._settings.shuffle_shards)
        return replace(self._from, update=self.start.update + done, cursors=cursors)

    def _undelivered(self, delivered: Array) -> tuple[Array, Array]:
        """Of all that was offered: the samples that are untouched, and the sample, start and length of other pieces."""
        offer, planned = self._offer, self.plan._pieces
        runs = [
            planned.take(np.flatnonzero(np.bincount(delivered, minlength=len(planned)) == 0)),
            offer.pieces.take(np.flatnonzero(~self._taken)),
        ]
        starts = [np.zeros(len(run), np.int64) if run.starts is None else run.starts for run in runs]
        truncated = [np.zeros(len(run), bool) if run.truncated is None else run.truncated for run in runs]
        left = replace(
            runs[0],
            lengths=np.concatenate([run.lengths[:, :1] for run in runs]),
            samples=np.concatenate([run.samples_of(np.arange(len(run))) for run in runs]),
            starts=np.concatenate(starts),
            truncated=np.concatenate(truncated),
        ).joined()
        assert left.samples is not None and left.starts is not None and left.truncated is not None
        untouched = left.truncated | (left.lengths[:, 0] == offer.sizes[left.samples, 0])
        rests = np.column_stack([left.samples, left.starts, left.lengths[:, 0]])[~untouched].astype(np.int64)
        return left.samples[untouched], rests
