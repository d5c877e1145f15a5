"""The stream: a position in a run of phases, and the batches from there on."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from snugbatch.core.checks import position, whole_number
from snugbatch.core.problems import DataError, count, quote, warn
from snugbatch.core.types import Batch
from snugbatch.datasets.stored import StoredDataset
from snugbatch.loading.base import BaseLoader
from snugbatch.loading.prefetch import batches_ahead
from snugbatch.loading.streaming.phases import Phase, Span
from snugbatch.loading.streaming.position import BegunUpdate, Position, State, state_from_json, state_to_json
from snugbatch.loading.streaming.shards import OpenWindows, check_room
from snugbatch.loading.streaming.sources import Sources
from snugbatch.loading.streaming.stats import SourceStats, run_stats
from snugbatch.loading.streaming.window import Piece, Settings, Window
from snugbatch.planning.strategies import Packed, Padded

# So many samples in all are looked at before the first batch, so that a larger corpus takes no longer to start: to
# forecast the passes, and to search stores that do not give their largest size for overlong ones.
_SAMPLES_SURVEYED, _SAMPLES_SEARCHED = 1 << 16, 1 << 21
# The tokens in a phase's updates are forecast from trial windows with at least this many samples in all.
_FORECAST_SAMPLES = 1000


class Stream(BaseLoader):
    """This rank's batches of a run that is counted in updates, from `sources` of any size.

    The `phases` follow one another, and each has exactly its updates. A source's shards come in a random order, with
    the samples of `shuffle_shards` of them mixed at a time, and it is used up before any of it comes again. A resume
    may change the weights, the phases, the ranks and the sources. The other options are as for `Loader`.
    """

    #: The window of the last batch, and the one that `samples_at` was last asked about.
    _window: Window | None
    _inspected: Window | None

    def __init__(
        self,
        sources: Mapping[str, StoredDataset],
        phases: Sequence[Phase],
        *,
        seed: int = 0,
        shuffle_shards: int = 16,
        rank: int | None = None,
        world_size: int | None = None,
        accumulation: int = 1,
        workers: int = 2,
        tensors: Literal["numpy", "torch"] = "numpy",
        device: Any = None,
    ) -> None:
        self._sources = Sources(sources)
        self._spans = _spans(phases, self._sources)
        self._phases = tuple(phases)
        self._datasets = tuple(sources.values())
        self._strategies = tuple(span.strategy for span in self._spans)
        self._shuffle_shards = whole_number("shuffle_shards", shuffle_shards)
        super().__init__(
            seed=seed,
            rank=rank,
            world_size=world_size,
            accumulation=accumulation,
            workers=workers,
            tensors=tensors,
            device=device,
        )
        self._amounts_per_pass: dict[tuple[str, Packed | Padded], int] = {}
        self._warned_costs: set[str] = set()
        self._seek(self._adopted(Position()), None, 0)
        self._estimates = self._survey()
        self._warn_of_passes()
        self._check_room()

    @property
    def sources(self) -> dict[str, StoredDataset]:
        return {name: order.data for name, order in self._sources.orders.items()}

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self._phases

    @property
    def stats(self) -> dict[str, SourceStats]:
        """For each source, its share of each phase and its passes. The first call reads the sizes of all samples."""
        return self._forecast(self._amount_per_pass)

    def __len__(self) -> int:
        """The batches of the whole run on each rank."""
        return self._spans[-1].stop * self.accumulation

    def __repr__(self) -> str:
        lines = [f"<Stream at step {self.step:,} of {len(self):,}, rank {self.rank} of {self.world_size}"]
        for span in self._spans:
            shares = ", ".join(f"{name} {share:.1%}" for name, share in span.shares.items())
            lines.append(f" {count(span.stop - span.first, 'update')} of {shares}, under {span.strategy}")
        return "\n".join(lines) + ">"

    def __iter__(self) -> Generator[Batch]:
        """From `step` to the end of the run."""
        self._check_ranks()
        self._seeks = seeks = self._seeks + 1  # An older iterator would repeat this one's batches.
        windows = OpenWindows(self._sources, self._spans, self._window_from, self._window or self._origin)

        def window_at(step: int) -> Window:
            return windows.at(step // self.accumulation, done=self._step // self.accumulation)

        with closing(self._batches(range(self._step, len(self)), window_at)) as batches:
            for window, plan, batch in batches:
                if window is not self._window:
                    self._warn_of_costs(window)
                self._window, self._last_batch, self._step = window, (window.data, plan), self._step + 1
                yield batch
                self._check_unmoved(seeks)

    def samples_at(self, update: int) -> list[Piece]:
        """The `(source, sample, start, length)` of each piece of that update on all ranks, sorted. No sample is read.

        It plans its way there: from the present update, or else from the start.
        """
        update = position("update", update, self._spans[-1].stop)
        known = [window for window in (self._window, self._inspected) if window and window.start.update <= update]
        if known:
            window = max(known, key=lambda window: window.start.update)
        elif self._origin.update <= update:
            window = self._window_from(self._origin)
        else:
            window = self._window_before_origin(update)
        while window.stop <= update:
            window = self._window_from(self._origin if window.stop <= self._origin.update <= update else window.end)
        self._inspected = window
        return window.pieces_at(update)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed over so far. It is plain JSON, and the same on every rank."""
        (update, batches), window = divmod(self._step, self.accumulation), self._window
        if window is None or update == window.stop:
            return state_to_json(State(self._position()))
        begun = BegunUpdate(batches, self.world_size, self.accumulation, window.digest_at(update)) if batches else None
        return state_to_json(State(self._position(), window.start if update > window.start.update else None, begun))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position. Under the settings that it was saved under, the very same updates follow.

        A state that is refused changes nothing.
        """
        saved = state_from_json(state)
        now, begun = self._adopted(saved.position), saved.begun
        if now.update + bool(begun) > self._spans[-1].stop:
            raise ValueError(
                f"the state was saved after {count(now.update, 'update')}, but the phases have only"
                f" {self._spans[-1].stop:,}; phases count from the start of the run, so keep those that are over"
            )
        window = self._replanned_window(saved, now) if saved.window or begun else None
        if begun and not (
            window
            and (begun.world_size, begun.accumulation) == (self.world_size, self.accumulation)
            and window.digest_at(now.update) == begun.digest
        ):
            raise ValueError(
                f"the state was saved in the middle of an update, after {begun.batches} of its {begun.accumulation}"
                f" batches, so it needs the sources, phases and seed that it was saved under, world_size="
                f"{begun.world_size} and accumulation={begun.accumulation}; to change them, save between updates"
            )
        self._seek(
            window.start if window else now, window, now.update * self.accumulation + (begun.batches if begun else 0)
        )

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the windows, which hold open shards. A copy plans them again from the state."""
        return {**super().__getstate__(), "_window": None, "_inspected": None, "_state": self.state_dict()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.load_state_dict(vars(self).pop("_state"))

    def _replan(self, world_size: int, accumulation: int) -> None:
        state = self.state_dict()
        self._world_size, self._accumulation = world_size, accumulation
        self.load_state_dict(state)
        self._warn_of_passes()
        self._check_room()

    # Windows

    @property
    def _settings(self) -> Settings:
        return Settings(self._seed, self._shuffle_shards, self._world_size, self._accumulation)

    def _seek(self, origin: Position, window: Window | None, step: int) -> None:
        """Move to `step`. `origin` is the earliest position from which the present settings are known to apply."""
        self._origin, self._window, self._step = origin, window, step
        self._inspected = self._last_batch = None
        self._seeks += 1

    def _position(self) -> Position:
        """The position after the last whole update."""
        return self._window.position_at(self._step // self.accumulation) if self._window else self._origin

    def _adopted(self, saved: Position) -> Position:
        return self._sources.adopt(saved, self._seed, self._shuffle_shards)

    def _window_from(self, start: Position) -> Window:
        span = next(span for span in self._spans if start.update < span.stop)
        return Window(self._sources, start, span, self._settings)

    def _replanned_window(self, saved: State, now: Position) -> Window | None:
        """Plan the saved window under the present settings. None unless that leads to the saved position."""
        with suppress(DataError):  # which may be about samples that are delivered already
            window = self._window_from(self._adopted(saved.window or saved.position))
            if now.update < window.stop and window.position_at(now.update).text == now.text:
                return window
        return None

    def _window_before_origin(self, update: int) -> Window:
        """Replay the run from its start to find an update before the last resume. Raises if it went otherwise."""
        found = window = self._window_from(self._adopted(Position()))
        while window.stop < self._origin.update:
            window = self._window_from(window.end)
            found = window if window.start.update <= update else found
        if window.end.text != self._origin.text:
            raise ValueError(
                f"update {update:,} was delivered before a resume, under other settings; ask a stream that has those,"
                f" or ask for update {self._origin.update:,} or later"
            )
        return found

    def _trial(self, span: Span) -> Window:
        """Plan a window of that phase, as if the phase began at the present position."""
        start = replace(self._position(), update=span.first, mixture="")
        return Window(self._sources, start, span, self._settings)

    # Checks

    def _forecast(self, amount_per_pass: Callable[[str, Packed | Padded], float]) -> dict[str, SourceStats]:
        """Plan a trial of each phase, which raises if a source has nothing to deliver in it."""

        @cache
        def amount_per_update(strategy: Packed | Padded, shares: tuple[tuple[str, float], ...], updates: int) -> float:
            window = self._trial(Span(0, updates, strategy, dict(shares)))
            samples = len(window.data)
            while window.stop < updates and samples < _FORECAST_SAMPLES:
                window = Window(self._sources, window.end, window.span, self._settings)
                samples += len(window.data)
            return sum(cursor.amounts[-1] for cursor in window.end.cursors.values()) / window.stop

        def of_span(span: Span) -> float:
            return amount_per_update(span.strategy, tuple(span.shares.items()), span.stop - span.first)

        return run_stats(self._sources.names, self._spans, self._position(), of_span, amount_per_pass)

    def _amount_per_pass(self, name: str, strategy: Packed | Padded) -> int:
        if (name, strategy) not in self._amounts_per_pass:
            self._amounts_per_pass[name, strategy] = self._sources.survey(name, strategy)[0]
        return self._amounts_per_pass[name, strategy]

    def _survey(self) -> dict[tuple[str, Packed | Padded], float]:
        """Estimate the tokens in a pass of each source, under each of its strategies. Raises for an overlong sample."""
        uses = dict.fromkeys((name, span.strategy) for span in self._spans for name in span.shares)
        estimates, unsearched = {}, set()
        for name, strategy in uses:
            data, may_stop = self._sources.orders[name].data, strategy.overlong == "error" and not strategy.splits
            largest: list[Any] = [own.info.get("largest") for own in data._store.fields if own.name in data._sized]
            is_blind = may_stop and None in largest
            most = (_SAMPLES_SEARCHED if is_blind else _SAMPLES_SURVEYED) // len(uses) + 1
            if may_stop and not is_blind and largest and strategy.overlong_cells(np.hstack(largest)[None]).any():
                most = len(data)
            amount, samples = self._sources.survey(name, strategy, most)
            estimates[name, strategy] = amount * len(data) / samples
            if is_blind and samples < len(data):
                unsearched.add(quote(name))
        if names := ", ".join(sorted(unsearched)):
            warn(
                f"{names}: too large to be searched for overlong samples before the first batch, and one would stop the"
                " run when it is reached; set overlong, or read `stats`, which searches them all"
            )
        return estimates

    def _warn_of_passes(self) -> None:
        for name, one in self._forecast(lambda *use: self._estimates[use]).items():
            if one.passes > 1:
                fix = "lower its weight if that is not meant"
                warn(f"{name} would repeat: the run goes through it about {one.passes:.3g} times; {fix}")

    def _warn_of_costs(self, window: Window) -> None:
        """Warn of each harm that truncation does, once, in the first window where it occurs."""
        if window.span.strategy.overlong != "truncate":
            return
        for cost in window.data._lead._costs(window.data, window.plan):
            if cost.warning and cost.name not in self._warned_costs:
                self._warned_costs.add(cost.name)
                warn(f"in updates {window.start.update:,} to {window.stop - 1:,} alone, {cost.warning}")

    def _check_room(self) -> None:
        updates_ahead = 1 + -(-batches_ahead(self._workers) // self.accumulation)  # A rank may lag by one.
        check_room(self._sources, self._spans, self._trial, self._shuffle_shards, updates_ahead)


def _spans(phases: Sequence[Phase], sources: Sources) -> list[Span]:
    if not isinstance(phases, Sequence) or not phases or not all(isinstance(phase, Phase) for phase in phases):
        raise TypeError(f"phases must be a list of one or more sb.Phase(updates, strategy), not {quote(phases)}")
    spans = []
    for number, (phase, stop) in enumerate(zip(phases, accumulate(phase.updates for phase in phases), strict=True)):
        if phase.weights is None and len(sources.names) > 1:
            raise ValueError(f"phase {number} needs weights, as there are several sources: {quote(sources.names)}")
        weights = phase.weights or {sources.names[0]: 1.0}
        for name, weight in weights.items():
            if name not in sources.orders and (weight or not isinstance(name, str)):
                raise ValueError(
                    f"phase {number} has a weight for {quote(name)}, but the sources are {quote(sources.names)}"
                )
            if weight and not len(sources.orders[name].data):
                raise ValueError(f"source {quote(name)} is empty, so it cannot fill a weight of {weight:g}; give it 0")
        total = sum(sorted(weights.values()))
        shares = {name: weights[name] / total for name in sources.names if weights.get(name)}
        spans.append(Span(stop - phase.updates, stop, sources.fitted(phase), shares))
    return spans
