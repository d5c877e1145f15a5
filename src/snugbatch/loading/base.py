"""What `Loader` and `Stream` share: their options, the step count, and the way from plans to batches."""

import atexit
import multiprocessing
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from snugbatch.core.checks import one_of, whole_number
from snugbatch.core.types import Batch
from snugbatch.datasets.protocol import Dataset
from snugbatch.loading.collating import collate
from snugbatch.loading.prefetch import Prefetcher
from snugbatch.loading.processes import WorkerProcesses
from snugbatch.loading.ranks import find_rank, warn_of_wrong_rank
from snugbatch.loading.tensors import Tensors
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan


@dataclass(eq=False)
class Segment:
    """Steps that are planned together, from `first_step` on: an epoch of a loader, or a window of a stream."""

    data: Dataset
    plan: Plan
    first_step: int = 0


S = TypeVar("S", bound=Segment)
#: What a trainer does to each collated batch, if anything.
Prepare: TypeAlias = Callable[[Batch], Batch] | None


class BaseLoader(ABC):
    """One rank's way through a run. A subclass plans the run's segments, and saves and restores its position."""

    #: Whether the next iteration goes on from `step`. If not, it starts the epoch again.
    _resuming = True
    _last_batch: tuple[Dataset, BatchPlan] | None = None
    _prepare: Prepare = None

    def __init__(
        self,
        *,
        seed: int,
        rank: int | None,
        world_size: int | None,
        accumulation: int,
        workers: int = 0,
        worker_type: str = "thread",
        start_method: str | None = None,
        tensors: str = "numpy",
        device: Any = None,
    ) -> None:
        self._seed = whole_number("seed", seed, minimum=None)
        self._has_default_ranks = rank is None and world_size is None
        self._rank, self._world_size = find_rank(rank, world_size)
        self._accumulation = whole_number("accumulation", accumulation)
        self._workers = whole_number("workers", workers, minimum=0)
        self._worker_type = one_of("worker_type", worker_type, ("thread", "process"))
        self._start_method = one_of("start_method", start_method, (None, *multiprocessing.get_all_start_methods()))
        if start_method is not None and worker_type != "process":
            raise ValueError(f'start_method={start_method!r} needs worker_type="process"')
        self._tensors = Tensors(tensors, device, rank=self._rank)
        self._step = 0
        self._seeks = 0  # Lets an iterator notice that the position was moved under it.

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    @property
    def accumulation(self) -> int:
        return self._accumulation

    @property
    def step(self) -> int:
        """The batches handed over so far, in a loader's epoch or a stream's run. Each `accumulation` end an update."""
        return self._step

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last_batch": None, "_prepare": None}

    def _last_handed(self) -> tuple[Dataset, BatchPlan]:
        """What the batch just handed over was made from."""
        assert self._last_batch is not None
        return self._last_batch

    def _set_ranks(self, *, rank: int, world_size: int, accumulation: int) -> None:
        """Take these from a trainer whose own arguments decide them. A position that is being resumed is kept."""
        self._rank, self._has_default_ranks = rank, False
        if (world_size, accumulation) != (self._world_size, self._accumulation):
            self._replan(world_size, accumulation)

    @abstractmethod
    def _replan(self, world_size: int, accumulation: int) -> None:
        """Go on under another world size or accumulation."""

    def _check_ranks(self) -> None:
        if self._has_default_ranks:
            warn_of_wrong_rank(self._rank, self._world_size)

    def _check_unmoved(self, seeks: int) -> None:
        if seeks != self._seeks:
            raise RuntimeError(
                "the position was moved during this iteration, by set_epoch, load_state_dict or another iteration of "
                "a stream; start a new one"
            )

    @contextmanager
    def _preparing(self, prepare: Prepare) -> Iterator[None]:
        """Have the workers of an iteration that starts within the block apply `prepare` to each batch."""
        self._prepare = prepare
        try:
            yield
        finally:
            self._prepare = None

    def _collate(self, data: Dataset, plan: BatchPlan, prepare: Prepare = None) -> Batch:
        """Make one batch in this thread, on its device."""
        return self._tensors.move(self._ready(collate(data, plan), prepare))

    def _ready(self, collated: Batch, prepare: Prepare) -> Batch:
        """All that a worker can do to a collated batch."""
        batch = self._tensors.convert(collated)
        return self._tensors.pin(prepare(batch) if prepare else batch)

    def _batches(
        self, steps: range, segment_at: Callable[[int], S], halfway: Callable[[], object] = lambda: None
    ) -> Generator[tuple[S, BatchPlan, Batch]]:
        """The segment, plan and batch of each step. With workers, `halfway` runs in the background at half time.

        The workers stop before the last batch is given, so nobody has to exhaust or close the iterator.
        """
        prepare = self._prepare
        if not (self._workers and steps):
            for segment, plan in self._plans(steps, segment_at):
                yield segment, plan, self._collate(segment.data, plan, prepare)
            return
        processes: WorkerProcesses | None = None

        def make(step: int) -> tuple[S, BatchPlan, Batch]:
            segment = segment_at(step)
            plan = segment.plan.batch(step - segment.first_step, self._rank_in(segment.plan))
            batch = processes.collate(plan.step) if processes else collate(segment.data, plan)
            return segment, plan, self._ready(batch, prepare)

        workers = min(self._workers, len(steps))
        with ExitStack() as stack:
            atexit.register(stack.close)  # By the time that Python collects a half-read iterator, modules are gone.
            stack.callback(atexit.unregister, stack.close)
            if self._worker_type == "process":  # Only a Loader has this option, and it iterates over one segment.
                only = segment_at(steps.start)
                processes = stack.enter_context(
                    closing(WorkerProcesses(only.data, only.plan, self._rank_in(only.plan)))
                )
                processes.start(workers, self._start_method)
            prefetcher = stack.enter_context(closing(Prefetcher(make, steps, workers=workers, halfway=halfway)))
            if processes:
                stack.callback(processes.kill)  # or closing the prefetcher would wait for their batches
            made = ((segment, plan, self._tensors.move(batch)) for segment, plan, batch in prefetcher)
            yield from islice(made, len(steps) - 1)
            last = next(made)
        yield last

    def _plans(self, steps: range, segment_at: Callable[[int], S]) -> Iterator[tuple[S, BatchPlan]]:
        """The segment and plan of each step, which is faster than asking for them one by one."""
        step = steps.start
        while step < steps.stop:
            segment = segment_at(step)
            for plan in segment.plan.batches(self._rank_in(segment.plan), start=step - segment.first_step):
                yield segment, plan
            step = segment.first_step + len(segment.plan)

    def _rank_in(self, plan: Plan) -> int:
        return self._rank % plan.world_size  # `compute` gives each rank a plan of its own.
