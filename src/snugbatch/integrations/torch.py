"""For a plain loop: weights for its losses, and planned batches for a DataLoader over a dataset of your own."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.checks import whole_number
from snugbatch.core.problems import count
from snugbatch.core.types import Batch
from snugbatch.datasets.protocol import Dataset
from snugbatch.datasets.wrapped import wrap
from snugbatch.integrations.weighing import updates
from snugbatch.loading.dataloaders import check_not_shared_out
from snugbatch.loading.epoch import Epoch
from snugbatch.loading.schedule import Schedule
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy

__all__ = ["BatchSampler", "updates"]


class BatchSampler(Schedule):
    """Lists of sample numbers, for `DataLoader(dataset, batch_sampler=...)`. Epochs and resume are as in `Loader`.

    A list says no more than which samples: cutting them under `overlong="truncate"` is left to your collate function,
    and fillers look like any other sample. `sb.wrap` tells a collate function both.
    """

    def __init__(
        self,
        sizes: ArrayLike | Dataset,
        strategy: Strategy,
        *,
        seed: int = 0,
        shuffle: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        accumulation: int = 1,
        repeats: ArrayLike | None = None,
    ) -> None:
        if not isinstance(sizes, Dataset):
            sizes = _numbers_of(sizes, repeats)
        elif repeats is not None:
            raise ValueError("a dataset brings its own repeats; pass repeats only with an array of sizes")
        super().__init__(
            sizes, strategy, seed=seed, shuffle=shuffle, rank=rank, world_size=world_size, accumulation=accumulation
        )
        if strategy.splits:
            _refuse_pieces(self.plan)
        self._last_pass: tuple[Epoch, int] | None = None

    def __iter__(self) -> Iterator[list[int]]:
        check_not_shared_out(self._world_size)
        epoch, start = self._last_pass = self._iteration_start()
        _refuse_pieces(epoch.plan)
        batches = (epoch.batch(step, self._rank).indices.tolist() for step in range(start, epoch.length))
        yield from self._hand_over(batches, epoch, start, self._whole_epoch(epoch.number + 1))

    def state_dict(self, *, steps_done: int) -> dict[str, Any]:
        """The position after `steps_done` batches of the epoch being trained on, counted from that epoch's start.

        A DataLoader reads its sampler ahead, even past the end of the epoch, so only the training loop knows.
        """
        epoch, start = self._last_pass or (self._epoch, self._step)
        steps_done = whole_number("steps_done", steps_done, minimum=0, maximum=epoch.length)
        if steps_done < start:
            raise ValueError(
                f"steps_done is {steps_done}, but this epoch was resumed at step {start}; count from the start of the "
                "epoch, as in enumerate(dataloader, sampler.step + 1)"
            )
        if steps_done == epoch.length:
            return self._state_at(self._whole_epoch(epoch.number + 1), 0)
        return self._state_at(epoch, steps_done)

    def _seek(self, epoch: Epoch, step: int, *, resuming: bool) -> None:
        super()._seek(epoch, step, resuming=resuming)
        self._last_pass = None


def _numbers_of(sizes: ArrayLike, repeats: ArrayLike | None) -> Dataset:
    """A dataset of these sizes, whose samples are their own numbers."""
    return wrap(range(len(np.atleast_1d(sizes))), sizes, _as_indices, repeats=repeats)


def _as_indices(samples: list[int], batch: BatchPlan) -> Batch:
    return {"indices": samples}


def _refuse_pieces(plan: Plan) -> None:
    if len(plan.split):
        raise ValueError(
            f"this plan splits {count(len(plan.split), 'sample')}, and a list of indices cannot say which piece is "
            'meant; use method="fit" with another overlong=, or sb.wrap, whose collate function is told the pieces'
        )
