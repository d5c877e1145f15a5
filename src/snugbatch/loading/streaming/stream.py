"""The stream: a position in a run of phases, and the batches from there on."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any, Literal

from snugbatch.core.checks import position, whole_number
from snugbatch.core.problems import DataError, count, quote, warn
from snugbatch.core.types import Batch
from snugbatch.datasets.protocol import Dataset
from snugbatch.datasets.stored import StoredDataset
from snugbatch.loading.collating import collate
from snugbatch.loading.prefetch import Prefetcher, batches_ahead
from snugbatch.loading.ranks import check_guess, find_rank
from snugbatch.loading.streaming.phases import Phase, Span
from snugbatch.loading.streaming.position import BegunUpdate, Position, State, state_from_json, state_to_json
from snugbatch.loading.streaming.shards import OpenWindows, check_room
from snugbatch.loading.streaming.sources import Sources
from snugbatch.loading.streaming.stats import SourceStats, run_stats
from snugbatch.loading.streaming.window import Piece, Settings, Window
from snugbatch.loading.tensors import tensors_for
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.strategies import Packed, Padded

# So many samples are searched for overlong ones before the first batch, which takes no longer for a larger corpus.
_SAMPLES_SEARCHED = 1 << 21
# How full a phase's updates are is judged from windows with so many samples in all.
_SAMPLES_A_FORECAST = 1000


class Stream:
    """This rank's batches of a run that is counted in updates, from `sources` of any size.

    The `phases` follow one another, and each has exactly its updates. A source's shards come in a random order, with
    the samples of `shuffle_shards` of them mixed at a time, and it is used up before any of it comes again. A resume
    may change the weights, the phases, the ranks and the sources. The other options are as for `Loader`.
    """

    _step: int
    #: The window of the last batch, that batch, and the window that `samples_at` was last asked about.
    _window: Window | None
    _handed: BatchPlan | None
    _asked: Window | None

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
        self._guessed_ranks = rank is None and world_size is None
        self._rank, world_size = find_rank(rank, world_size)
        self._settings = Settings(
            whole_number("seed", seed, minimum=None),
            whole_number("shuffle_shards", shuffle_shards),
            world_size,
            whole_number("accumulation", accumulation),
        )
        self._workers = whole_number("workers", workers, minimum=0)
        self._tensors = tensors_for(tensors, device)
        self._amounts_a_pass: dict[tuple[str, Packed | Padded], int] = {}
        self._costs_told: set[str] = set()
        self._seeks = 0  # Lets an iterator notice that the position was moved under it.
        self._seek(self._adopted(Position()), None, 0)
        self._search_for_overlong()
        self._check_room()

    @property
    def sources(self) -> dict[str, StoredDataset]:
        return {name: order.data for name, order in self._sources.orders.items()}

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self._phases

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._settings.world_size

    @property
    def accumulation(self) -> int:
        return self._settings.accumulation

    @property
    def step(self) -> int:
        """The batches of the whole run that have been handed over. An update ends at each `accumulation`."""
        return self._step

    @property
    def stats(self) -> dict[str, SourceStats]:
        """For each source, its share of each phase and its passes. The first call reads the sizes of all samples."""
        now = self._position()

        @cache
        def amount_an_update(strategy: Packed | Padded, shares: tuple[tuple[str, float], ...], updates: int) -> float:
            window = self._trial(Span(0, updates, strategy, dict(shares)))
            samples = len(window.data)
            while window.stop < updates and samples < _SAMPLES_A_FORECAST:
                window = Window(self._sources, window.end, window.span, self._settings)
                samples += len(window.data)
            return sum(cursor.amounts[-1] for cursor in window.end.cursors.values()) / window.stop

        def of_span(span: Span) -> float:
            return amount_an_update(span.strategy, tuple(span.shares.items()), span.stop - span.first)

        return run_stats(self._sources.names, self._spans, now, of_span, self._amount_a_pass)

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
        if self._guessed_ranks:
            check_guess(self._rank, self.world_size)
        self._seeks = seeks = self._seeks + 1

        accumulation, steps = self.accumulation, range(self._step, len(self))
        windows = OpenWindows(self._sources, self._spans, self._window_from, self._window or self._origin)

        def made_from(window: Window, plan: BatchPlan) -> tuple[Window, BatchPlan, Batch]:
            return window, plan, self._tensors.convert(collate(window.data, plan))

        def make(step: int) -> tuple[Window, BatchPlan, Batch]:
            """The worker that comes to a window first plans it, while the loop has the batches that are ready."""
            window = windows.at(step // accumulation, done=self._step // accumulation)
            return made_from(window, window.plan.batch(step - window.start.update * accumulation, self._rank))

        def make_here() -> Iterator[tuple[Window, BatchPlan, Batch]]:
            while self._step < steps.stop:
                window = windows.at(update := self._step // accumulation, done=update)
                plans = window.plan.batches(self._rank, start=self._step - window.start.update * accumulation)
                yield from (made_from(window, plan) for plan in plans)

        with ExitStack() as stack:
            made: Iterable[tuple[Window, BatchPlan, Batch]] = make_here()
            if self._workers:
                prefetcher = Prefetcher(make, steps, workers=self._workers, halfway=lambda: None)
                made = stack.enter_context(closing(prefetcher))
            for window, plan, batch in made:
                if window is not self._window:
                    self._warn_of_costs(window)
                batch = self._tensors.move(batch)
                self._window, self._handed, self._step = window, plan, self._step + 1
                if self._step == steps.stop:
                    stack.close()  # so that it does not matter whether anyone asks for more
                yield batch
                if self._seeks != seeks:
                    raise RuntimeError("load_state_dict or another iteration has moved this stream; iterate anew")

    def samples_at(self, update: int) -> list[Piece]:
        """The `(source, sample, start, length)` of each piece of that update on all ranks, sorted. No sample is read.

        It plans its way there: from the present update, or else from the start.
        """
        update = position("update", update, self._spans[-1].stop)
        known = [window for window in (self._window, self._asked) if window and window.start.update <= update]
        if known:
            window = max(known, key=lambda window: window.start.update)
        elif self._origin.update <= update:
            window = self._window_from(self._origin)
        else:
            window = self._window_before_origin(update)
        while window.stop <= update:
            window = self._window_from(self._origin if window.stop <= self._origin.update <= update else window.end)
        self._asked = window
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
        window = self._window_around(saved, now) if saved.window or begun else None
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
        """A copy plans its window again, as the shards that one holds are this process's."""
        return {**vars(self), "_window": None, "_asked": None, "_handed": None, "_state": self.state_dict()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.load_state_dict(vars(self).pop("_state"))

    # What trainers need of a stream, as of a loader

    @property
    def _datasets(self) -> tuple[Dataset, ...]:
        return tuple(self.sources.values())

    @property
    def _strategies(self) -> tuple[Packed | Padded, ...]:
        return tuple(span.strategy for span in self._spans)

    def _last_handed(self) -> tuple[Dataset, BatchPlan]:
        """What the batch just handed over was made from."""
        assert self._window is not None and self._handed is not None
        return self._window.data, self._handed

    def _regroup(self, *, rank: int, world_size: int, accumulation: int) -> None:
        """For a trainer whose own arguments decide these. The position is kept."""
        self._rank, self._guessed_ranks = rank, False
        if (settings := replace(self._settings, world_size=world_size, accumulation=accumulation)) != self._settings:
            state, self._settings = self.state_dict(), settings
            self.load_state_dict(state)
            self._check_room()

    # Windows

    def _seek(self, origin: Position, window: Window | None, step: int) -> None:
        """From `origin` on, the present settings hold."""
        self._origin, self._window, self._step = origin, window, step
        self._asked = self._handed = None
        self._seeks += 1

    def _position(self) -> Position:
        """After the last whole update."""
        return self._window.position_at(self._step // self.accumulation) if self._window else self._origin

    def _adopted(self, saved: Position) -> Position:
        return self._sources.adopt(saved, self._settings.seed, self._settings.shuffle_shards)

    def _window_from(self, start: Position) -> Window:
        span = next(span for span in self._spans if start.update < span.stop)
        return Window(self._sources, start, span, self._settings)

    def _window_around(self, saved: State, now: Position) -> Window | None:
        """The saved window as the present settings plan it, if that leads to the saved position."""
        with suppress(DataError):  # which may be about samples that are behind us
            window = self._window_from(self._adopted(saved.window or saved.position))
            if now.update < window.stop and window.position_at(now.update).text == now.text:
                return window
        return None

    def _window_before_origin(self, update: int) -> Window:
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
        """A window of that phase, as if it began here."""
        start = replace(self._position(), update=span.first, mixture="")
        return Window(self._sources, start, span, self._settings)

    # Checks

    def _amount_a_pass(self, name: str, strategy: Packed | Padded) -> int:
        if (name, strategy) not in self._amounts_a_pass:
            self._amounts_a_pass[name, strategy] = self._sources.survey(name, strategy)[0]
        return self._amounts_a_pass[name, strategy]

    def _search_for_overlong(self) -> None:
        refusing = (span for span in self._spans if span.strategy.overlong == "error" and not span.strategy.splits)
        searches = dict.fromkeys((name, span.strategy) for span in refusing for name in span.shares)
        unsearched = {
            quote(name): None
            for name, strategy in searches
            if self._sources.survey(name, strategy, _SAMPLES_SEARCHED // len(searches))[1] < len(self.sources[name])
        }
        if unsearched:
            warn(
                f"{', '.join(unsearched)}: too large to be searched for overlong samples before the first batch, and"
                " one would stop the run when it is reached; set overlong, or read `stats`, which searches them all"
            )

    def _warn_of_costs(self, window: Window) -> None:
        """What a `Loader` says of its epoch before it starts, a stream says once, in the first window that has it."""
        if window.span.strategy.overlong != "truncate":
            return
        for cost in window.data._lead._costs(window.data, window.plan):
            if cost.warning and cost.name not in self._costs_told:
                self._costs_told.add(cost.name)
                warn(f"in updates {window.start.update:,} to {window.stop - 1:,} alone, {cost.warning}")

    def _check_room(self) -> None:
        updates_ahead = 1 + -(-batches_ahead(self._workers) // self.accumulation)  # A rank may lag by one.
        check_room(self._sources, self._spans, self._trial, self._settings.shuffle_shards, updates_ahead)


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
