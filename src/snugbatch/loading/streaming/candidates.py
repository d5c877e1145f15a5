"""What the sources have next, in the order in which the weights would take it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from snugbatch.core.problems import DataError, quote
from snugbatch.core.types import Array
from snugbatch.datasets.measures import counted
from snugbatch.loading.streaming.phases import Span
from snugbatch.loading.streaming.position import Position
from snugbatch.loading.streaming.sources import Sources
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.window import bin_shares


class Offer:
    """All that is due of each source of a phase, and so many `fresh` samples beyond its cursor.

    Samples are numbered as in `data`: by source, and then by place. So are the `pieces`, which fit the strategy.
    """

    def __init__(self, sources: Sources, start: Position, span: Span, fresh: Mapping[str, int], seed: int) -> None:
        cursors = {name: start.cursors[name] for name in span.shares}
        places = {
            name: np.append(cursor.open_places, np.arange(cursor.place, cursor.place + fresh[name]))
            for name, cursor in cursors.items()
        }
        self.data = sources.excerpt(
            {name: sources.orders[name].indices(cursors[name], places[name]) for name in places}
        )
        self.places = np.concatenate(list(places.values()))
        #: The samples of each source.
        self.runs = dict(zip(places, _slices([len(own) for own in places.values()]), strict=True))
        self.sizes = self.data.drawn_sizes(span.strategy, seed, start.update)

        rests = np.concatenate([cursor.rests for cursor in cursors.values()])
        rests[:, 0] = np.concatenate(
            [self.runs[name].start + places[name].searchsorted(cursors[name].rests[:, 0]) for name in places]
        )
        self.pieces, self.skipped = self._within_limits(rests, span)
        self.samples = self.pieces.samples_of(np.arange(len(self.pieces)))
        self.amounts = counted(self.data, self.pieces.lengths).astype(np.int64)
        #: Of a row or a padded batch, the least that each piece takes up.
        self.bin_shares = bin_shares(self.pieces.lengths, span.strategy)
        #: The pieces of each source.
        self.piece_runs = {
            name: slice(*self.samples.searchsorted([run.start, run.stop])) for name, run in self.runs.items()
        }
        #: Whether each sample was due already.
        self.overdue = np.concatenate([places[name] < cursors[name].place for name in places])

        for name, run in self.piece_runs.items():
            if (
                fresh[name] >= 2 * cursors[name].samples
                and not self.amounts[run][~self.overdue[self.samples[run]]].any()
            ):
                raise DataError(
                    f"source {quote(name)} has nothing to deliver under {span.strategy}: each sample is empty or"
                    " skipped; change overlong or min_length, or give the source no weight"
                )
        self.queue = self._merged(span.shares, {name: cursor.amounts[-1] for name, cursor in cursors.items()})

    def _within_limits(self, rests: Array, span: Span) -> tuple[Pieces, Array]:
        """The rest of a sample that is partly delivered is never cut off or skipped, whatever the strategy."""
        whole, strategy = np.delete(np.arange(len(self.sizes)), rests[:, 0]), span.strategy
        pieces, skipped = self.data.admitted(Pieces(self.sizes[whole], whole), self.sizes, strategy)
        if len(rests):
            samples, none = (
                np.append(pieces.samples_of(np.arange(len(pieces))), rests[:, 0]),
                np.zeros(len(pieces), bool),
            )
            pieces = Pieces(
                np.concatenate([pieces.lengths, rests[:, 2:].astype(self.sizes.dtype)]),
                samples,
                starts=np.append(none, rests[:, 1]).astype(self.sizes.dtype),
                truncated=np.append(none if pieces.truncated is None else pieces.truncated, np.zeros(len(rests), bool)),
            ).take(np.argsort(samples, kind="stable"))
        if len(pieces) and (len(rests) or strategy.splits):
            pieces = pieces.no_longer_than(int(strategy.length_limits(1)[0]))
        return replace(pieces, samples=pieces.samples_of(np.arange(len(pieces)))), skipped

    def _merged(self, shares: Mapping[str, float], delivered: Mapping[str, int]) -> Array:
        """The pieces in an order in which each beginning has the shares, as far as all sources have offered.

        A piece's turn is the total at which its source would be owed half of it.
        """
        turns, horizon = np.empty(len(self.pieces)), np.inf
        for name, run in self.piece_runs.items():
            ends = delivered[name] + np.cumsum(self.amounts[run])
            turns[run] = (ends - self.amounts[run] / 2) / shares[name]
            horizon = min(horizon, ends.max(initial=delivered[name]) / shares[name])
        queue = np.argsort(turns, kind="stable")
        return queue[: turns[queue].searchsorted(horizon, "right")]


def _slices(lengths: list[int]) -> list[slice]:
    ends = np.cumsum(lengths).tolist()
    return [slice(end - length, end) for end, length in zip(ends, lengths, strict=True)]
