"""One evaluation of a loader: its batches, the mean loss over their targets, and their rows in the data's order."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply

from snugbatch.core.types import Array, Batch
from snugbatch.loading.loader import Loader

_FILLER = -1


class Evaluation:
    """Stands in for a DataLoader. It leaves the loader's position alone, so each evaluation sees the same batches."""

    def __init__(self, loader: Loader, prepare: Callable[[Batch], Batch], accelerator: Any) -> None:
        self.dataset = loader.data  # from which Trainer counts the samples
        self._loader, self._prepare, self._accelerator = loader, prepare, accelerator
        self._plan = loader._whole_current_epoch().plan
        self._at_last_step, self._loss_sum, self._targets = False, 0.0, 0

    def __len__(self) -> int:
        return len(self._plan)

    def __iter__(self) -> Iterator[Batch]:
        with closing(self._loader._batches(self._plan)) as batches:
            for step, batch in enumerate(batches):
                self._at_last_step = step == len(self) - 1
                yield self._prepare(batch)

    def add_loss(self, mean: float, targets: int) -> None:
        self._loss_sum += mean * targets
        self._targets += targets

    def mean_loss(self) -> float | None:
        """Over the targets of all ranks, each of which must call this."""
        sums = torch.tensor([[self._loss_sum, self._targets]], device=self._accelerator.device)
        loss, targets = self._accelerator.gather(sums).sum(0).tolist()
        return loss / targets if targets else None

    def gather(self, tensors: Any) -> Any:
        """As `Accelerator.gather`, though the ranks' batches differ in their number of rows."""
        accelerator = self._accelerator

        def gather(tensor: Any) -> Any:
            tensor = torch.atleast_1d(tensor)
            counts = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
            padded = accelerator.gather(accelerator.pad_across_processes(tensor)).chunk(len(counts))
            return torch.cat([rows[:count] for rows, count in zip(padded, counts, strict=True)])

        return recursively_apply(gather, tensors)

    def metrics_from(self, compute_metrics: Callable[..., Any]) -> Callable[..., Any]:
        """The user's function, given what it would get from a DataLoader."""

        def compute(prediction: Any, **options: Any) -> Any:
            if "compute_result" in options:  # Under batch_eval_metrics, Trainer knows only a DataLoader's last batch.
                return compute_metrics(prediction, compute_result=self._at_last_step)
            parts = {name: getattr(prediction, name) for name in ("predictions", "label_ids", "inputs")}
            return compute_metrics(type(prediction)(**self.in_order(parts), losses=prediction.losses))

        return compute

    def in_order(self, gathered: Any) -> Any:
        """Sorts arrays that have a row for each entry of the plan by sample, and drops the fillers' rows."""
        if self._plan.strategy.packs:
            return gathered
        samples = self._samples
        rows = np.argsort(samples, kind="stable")[np.count_nonzero(samples == _FILLER) :]
        return recursively_apply(
            lambda array: array[rows],
            gathered,
            test_type=lambda value: isinstance(value, np.ndarray) and len(value) == len(samples),
        )

    def check_one_row_a_sample(self) -> None:
        if self._plan.strategy.packs:
            raise ValueError("predict gives one row for each sample, and packed rows hold several; use sb.Padded")
        if not np.array_equal(self.in_order(self._samples), np.arange(len(self.dataset))):
            raise ValueError(
                "predict gives one row for each sample, and this loader skips or repeats some; use shuffle=False, and "
                'overlong="truncate" in place of "skip"'
            )

    @cached_property
    def _samples(self) -> Array:
        """The sample in each row that is gathered from the ranks."""
        plan = self._plan
        batches = (plan.batch(step, rank) for step in range(len(plan)) for rank in range(plan.world_size))
        samples = [np.where(batch.filler, _FILLER, batch.indices) for batch in batches]
        return np.concatenate(samples) if samples else np.empty(0, np.int64)
