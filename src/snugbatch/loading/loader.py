"""The loader: planned batches, collated ahead of the training loop."""

import multiprocessing
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, Literal

from snugbatch.core.checks import one_of, position, whole_number
from snugbatch.core.problems import quote
from snugbatch.core.types import Batch
from snugbatch.datasets.protocol import Dataset
from snugbatch.loading import fetching
from snugbatch.loading.collating import collate
from snugbatch.loading.epoch import Epoch
from snugbatch.loading.prefetch import Prefetcher
from snugbatch.loading.processes import WorkerProcesses
from snugbatch.loading.schedule import Schedule
from snugbatch.loading.shared_epoch import SharedEpoch
from snugbatch.loading.tensors import tensors_for
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy


class Loader(Schedule):
    """This rank's batches of `data`, one epoch for each iteration.

    Rank and world size default to torch.distributed's, then to RANK and WORLD_SIZE, then to 0 and 1. `accumulation`
    batches make one optimizer update. `shuffle=False` gives the same order in every epoch, for evaluation.

    `workers` threads collate ahead and plan the next epoch; 0 starts nothing. For a transform that holds the GIL take
    `worker_type="process"`, started by `start_method` (default: multiprocessing's). The batches are the same in any
    case. With `tensors="torch"` they are moved to `device`, through pinned memory if that is a GPU.
    """

    def __init__(
        self,
        data: Dataset,
        strategy: Strategy,
        *,
        seed: int = 0,
        shuffle: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        accumulation: int = 1,
        workers: int = 2,
        worker_type: Literal["thread", "process"] = "thread",
        start_method: Literal["fork", "spawn", "forkserver"] | None = None,
        tensors: Literal["numpy", "torch"] = "numpy",
        device: Any = None,
    ) -> None:
        if not all(hasattr(data, name) for name in ("fingerprint", "sizes", "repeats", "collate")):
            raise TypeError(
                f"data must be a snugbatch dataset, not {quote(data)}; open a store with sb.open_store(path), or adapt "
                "a dataset of your own with sb.wrap(dataset, sizes, collate)"
            )
        self._workers = whole_number("workers", workers, minimum=0)
        self._worker_type = one_of("worker_type", worker_type, ("thread", "process"))
        self._start_method = one_of("start_method", start_method, (None, *multiprocessing.get_all_start_methods()))
        if start_method is not None and worker_type != "process":
            raise ValueError(f'start_method={start_method!r} needs worker_type="process"')
        self._tensors = tensors_for(tensors, device)
        self._shared_epoch = SharedEpoch()
        fetching.check_room(data)
        super().__init__(
            data, strategy, seed=seed, shuffle=shuffle, rank=rank, world_size=world_size, accumulation=accumulation
        )

    def __iter__(self) -> Generator[Batch]:
        """The current epoch from its first step, or from the loaded position just after `load_state_dict`."""
        epoch, start = self._pass_start()
        following = self._whole_epoch(epoch.number + 1)
        with closing(self._batches(epoch.plan, start - epoch.first_step, lambda: following.plan)) as batches:
            yield from self._hand_over(map(self._tensors.move, batches), epoch, start, following)

    def __getitem__(self, step: int) -> Batch:
        """Any batch of the current epoch, made here and now. The position stays as it is."""
        if (epoch := self._shared_epoch.published()) not in (None, self.epoch):
            self._epoch = self._whole_epoch(epoch)
        batch = self._epoch.batch(position("step", step, len(self)), self._rank)
        return self._tensors.move(self._tensors.convert(collate(self._data, batch)))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed over so far. It is plain JSON, and the same on every rank."""
        return self._state_at(self._epoch, self._step)

    def __repr__(self) -> str:
        return (
            f"<Loader of {self.strategy} at step {self.step} of epoch {self.epoch}, "
            f"rank {self.rank} of {self.world_size}>"
        )

    def _last_handed(self) -> tuple[Dataset, BatchPlan]:
        """What the batch just handed over was made from."""
        epoch, step = self._handed
        return self._data, epoch.batch(step, self._rank)

    @property
    def _datasets(self) -> tuple[Dataset, ...]:
        return (self._data,)

    @property
    def _strategies(self) -> tuple[Strategy, ...]:
        return (self.strategy,)

    def _move(self, epoch: Epoch, step: int) -> None:
        if step == 0 or epoch is not self._epoch:
            self._shared_epoch.publish(epoch.number)
        super()._move(epoch, step)

    def _load(self, plan: Plan) -> Generator[Batch]:
        """The batches of any plan of this data for one rank. The position stays as it is."""
        with closing(self._batches(plan)) as batches:
            yield from map(self._tensors.move, batches)

    def _batches(self, plan: Plan, start: int = 0, halfway: Callable[[], object] = lambda: None) -> Generator[Batch]:
        """The workers are gone before the last batch is given, so it does not matter whether anyone asks for more."""
        steps, convert, rank = range(start, len(plan)), self._tensors.convert, self._rank % plan.world_size
        fetching.fetch_ahead(self._data, plan, rank, start)
        if not (self._workers and steps):
            yield from (convert(collate(self._data, batch)) for batch in plan.batches(rank, start=start))
            return
        processes: WorkerProcesses | None = None

        def make(step: int) -> Batch:
            return convert(processes.collate(step) if processes else collate(self._data, plan.batch(step, rank)))

        workers = min(self._workers, len(steps))
        with ExitStack() as stack:
            if self._worker_type == "process":
                processes = stack.enter_context(closing(WorkerProcesses(self._data, plan, rank)))
                processes.start(workers, self._start_method)
            prefetcher = stack.enter_context(closing(Prefetcher(make, steps, workers=workers, halfway=halfway)))
            if processes:
                stack.callback(processes.kill)  # or closing the prefetcher would wait for their batches
            batches = iter(prefetcher)
            yield from islice(batches, len(steps) - 1)
            last = next(batches)
        yield last
