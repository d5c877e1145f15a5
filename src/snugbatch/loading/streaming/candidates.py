"""The samples that a window may plan from, merged over the sources by their weights."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from snugbatch.core.problems import DataError, quote
from snugbatch.core.types import Array
from snugbatch.datasets.epochs import groups_of, sequences_of
from snugbatch.datasets.measures import counted
from snugbatch.loading.streaming.phases import Span
from snugbatch.loading.streaming.position import Position
from snugbatch.loading.streaming.sources import Sources
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.window import Queue, bin_shares


class Candidates:
    """Of each source of a phase, what earlier windows left over, and the next `fresh` samples after its cursor.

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
        #: The range of samples that each source has.
        self.sample_runs = dict(zip(places, _slices([len(own) for own in places.values()]), strict=True))
        self.sizes = self.data.drawn_sizes(span.strategy, seed, start.update)

        rests = np.concatenate([cursor.rests for cursor in cursors.values()])
        rests[:, 0] = np.concatenate(
            [self.sample_runs[name].start + places[name].searchsorted(cursors[name].rests[:, 0]) for name in places]
        )
        self.pieces, self.skipped = self._within_limits(rests, span)
        self.samples = self.pieces.samples_of(np.arange(len(self.pieces)))
        self.amounts = counted(self.data, self.pieces.lengths).astype(np.int64)
        #: The least share of a row or a padded batch that each piece takes up.
        self.bin_shares = bin_shares(self.pieces, span.strategy)
        #: The range of pieces that each source has.
        self.piece_runs = {
            name: slice(*self.samples.searchsorted([run.start, run.stop])) for name, run in self.sample_runs.items()
        }

        # Whether each sample is left over from an earlier window.
        overdue = np.concatenate([places[name] < cursors[name].place for name in places])
        for name, run in self.piece_runs.items():
            if fresh[name] >= 2 * cursors[name].samples and not self.amounts[run][~overdue[self.samples[run]]].any():
                raise DataError(
                    f"source {quote(name)} has nothing to deliver under {span.strategy}: each sample is empty or"
                    " skipped; change overlong or min_length, or give the source no weight"
                )
        self.order = self._fair_order(span.shares, {name: cursor.amounts[-1] for name, cursor in cursors.items()})
        recurring = all(2 * len(places[name]) > cursor.samples for name, cursor in cursors.items())
        self.queue = Queue(
            self.pieces, self.order, self.bin_shares, self.sizes, groups_of(self.data), overdue, recurring
        )

    def _within_limits(self, rests: Array, span: Span) -> tuple[Pieces, Array]:
        """The pieces that fit the strategy, and the skipped samples. A begun sample is never truncated or skipped."""
        whole, strategy = np.delete(np.arange(len(self.sizes)), rests[:, 0]), span.strategy
        pieces, skipped = self.data.within_limits(Pieces(self.sizes[whole], whole), self.sizes, strategy)
        if len(rests):
            begun = Pieces(rests[:, 2:].astype(self.sizes.dtype), rests[:, 0], starts=rests[:, 1])
            pieces = concatenate(pieces, begun)
            pieces = pieces.take(np.argsort(pieces.samples_of(np.arange(len(pieces))), kind="stable"))
        if len(pieces) and (len(rests) or strategy.splits):
            pieces = pieces.no_longer_than(int(strategy.length_limits(1)[0]))
        samples = pieces.samples_of(np.arange(len(pieces)))
        return replace(pieces, samples=samples, sequences=sequences_of(self.data, strategy)), skipped

    def _fair_order(self, shares: Mapping[str, float], delivered: Mapping[str, int]) -> Array:
        """Weighted fair queuing: sort the pieces by (tokens delivered + half the piece) / share.

        The queue ends where the first source runs out of candidates.
        """
        times, horizon = np.empty(len(self.pieces)), np.inf
        for name, run in self.piece_runs.items():
            ends = delivered[name] + np.cumsum(self.amounts[run])
            times[run] = (ends - self.amounts[run] / 2) / shares[name]
            horizon = min(horizon, ends.max(initial=delivered[name]) / shares[name])
        queue = np.argsort(times, kind="stable")
        return queue[: times[queue].searchsorted(horizon, "right")]


def concatenate(*runs: Pieces) -> Pieces:
    """Join runs of pieces into one, which has `samples`, `starts` and `truncated` even if they do not."""
    lengths = np.concatenate([run.lengths for run in runs])
    starts = [np.zeros(len(run), lengths.dtype) if run.starts is None else run.starts for run in runs]
    truncated = [np.zeros(len(run), bool) if run.truncated is None else run.truncated for run in runs]
    samples = np.concatenate([run.samples_of(np.arange(len(run))) for run in runs])
    return Pieces(
        lengths, samples, starts=np.concatenate(starts, dtype=lengths.dtype), truncated=np.concatenate(truncated)
    )


def _slices(lengths: list[int]) -> list[slice]:
    ends = np.cumsum(lengths).tolist()
    return [slice(end - length, end) for end, length in zip(ends, lengths, strict=True)]
