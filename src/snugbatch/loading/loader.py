"""The loader: planned batches, collated ahead of the training loop."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, Literal

from snugbatch.core.checks import position
from snugbatch.core.problems import quote
from snugbatch.core.types import Batch
from snugbatch.datasets.protocol import Dataset
from snugbatch.loading import fetching
from snugbatch.loading.base import Segment
from snugbatch.loading.dataloaders import SharedEpoch
from snugbatch.loading.epoch import Epoch
from snugbatch.loading.schedule import Schedule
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
        self._shared_epoch = SharedEpoch()
        fetching.check_room(data)
        super().__init__(
            data,
            strategy,
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            accumulation=accumulation,
            workers=workers,
            worker_type=worker_type,
            start_method=start_method,
            tensors=tensors,
            device=device,
        )
        self._datasets, self._strategies = (data,), (self.strategy,)

    def __iter__(self) -> Generator[Batch]:
        """The current epoch from its first step, or from the loaded position just after `load_state_dict`."""
        epoch, start = self._iteration_start()
        following = self._whole_epoch(epoch.number + 1)
        with closing(self._batches_of(epoch.plan, start - epoch.first_step, lambda: following.plan)) as batches:
            for _, plan, batch in self._hand_over(batches, epoch, start, following):
                self._last_batch = self._data, plan
                yield batch

    def __getitem__(self, step: int) -> Batch:
        """Any batch of the current epoch, made here and now. The position stays as it is."""
        if (epoch := self._shared_epoch.published()) not in (None, self.epoch):
            self._epoch = self._whole_epoch(epoch)
        step = position("step", step, len(self))
        if self._shuffle:
            self._shared_epoch.check_first_pass(step, len(self))
        return self._collate(self._data, self._epoch.batch(step, self._rank))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed over so far. It is plain JSON, and the same on every rank."""
        return self._state_at(self._epoch, self._step)

    def __repr__(self) -> str:
        return (
            f"<Loader of {self.strategy} at step {self.step} of epoch {self.epoch}, "
            f"rank {self.rank} of {self.world_size}>"
        )

    def _move(self, epoch: Epoch, step: int) -> None:
        if step == 0 or epoch is not self._epoch:
            self._shared_epoch.publish(epoch.number)
        super()._move(epoch, step)

    def _load(self, plan: Plan) -> Generator[Batch]:
        """The batches of any plan of this data for one rank. The position stays as it is."""
        with closing(self._batches_of(plan)) as batches:
            yield from (batch for _, _, batch in batches)

    def _batches_of(
        self, plan: Plan, start: int = 0, halfway: Callable[[], object] = lambda: None
    ) -> Generator[tuple[Segment, BatchPlan, Batch]]:
        segment = Segment(self._data, plan)
        fetching.fetch_ahead(self._data, plan, self._rank_in(plan), start)
        return self._batches(range(start, len(plan)), lambda step: segment, halfway)
