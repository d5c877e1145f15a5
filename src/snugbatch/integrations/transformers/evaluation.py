"""One evaluation of a loader: its batches, their loss as one batch, and their rows in the data's order."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather, recursively_apply

from snugbatch.core.types import Batch
from snugbatch.integrations.transformers.gathering import gather_rows
from snugbatch.integrations.transformers.model_inputs import Adapter
from snugbatch.integrations.weighing import Part, Reduction, parts_in_place
from snugbatch.loading.loader import Loader

_FILLER = -1


class Evaluation:
    """Stands in for a DataLoader. It leaves the loader's position alone, so each evaluation sees the same batches."""

    def __init__(
        self,
        loader: Loader,
        adapter: Adapter,
        reduction: Reduction | None,
        device: Any,
        replicas: int,
        on_begin: Callable[[], None],
    ) -> None:
        """`replicas` processes in a row are given the same batches."""
        self.dataset = loader.data  # from which Trainer counts the samples
        self.reduction = reduction
        #: The real samples of the batch at hand, and what its loss is a mean over.
        self.samples: int = 0
        self.count: Any = 0
        self._loader, self._adapter, self._device, self._replicas = loader, adapter, device, replicas
        self._plan = loader._whole_current_epoch().plan
        self._at_last_step, self._loss_sum, self._total = False, 0.0, 0
        self._on_begin = on_begin
        self._rows = [np.empty(0, np.int64)]

    def __len__(self) -> int:
        return len(self._plan)

    def __iter__(self) -> Iterator[Batch]:
        self._on_begin()
        parts = parts_in_place(self._loader, self._plan, self.reduction or "tokens", self._adapter.ahead)
        with closing(parts):
            for step, part in enumerate(parts):
                self._at_last_step, self.samples = step == len(self) - 1, part.samples
                if not self._plan.strategy.packs:
                    self._rows.append(self.gather(self._places(part)).cpu().numpy())
                yield self._adapter.at_hand(part.batch)

    def add_loss(self, mean: Any) -> None:
        if count := int(self.count):
            self._loss_sum += float(mean) * count
            self._total += count

    def loss(self) -> float | None:
        """That of the batches of all ranks as one. Each rank must call this."""
        loss, total = gather(torch.tensor([[self._loss_sum, self._total]], device=self._device)).sum(0).tolist()
        return loss / (self._replicas if self.reduction == "sum" else total) if total else None

    def gather(self, tensors: Any) -> Any:
        return gather_rows(tensors, replicas=self._replicas)

    def metrics_from(self, compute_metrics: Callable[..., Any]) -> Callable[..., Any]:
        """The user's function, given what it would get from a DataLoader."""

        def compute(prediction: Any, **options: Any) -> Any:
            if "compute_result" in options:  # Under batch_eval_metrics, Trainer knows only a DataLoader's last batch.
                return compute_metrics(prediction, compute_result=self._at_last_step)
            parts = {name: getattr(prediction, name) for name in ("predictions", "label_ids", "inputs")}
            return compute_metrics(type(prediction)(**self.in_order(parts), losses=prediction.losses))

        return compute

    def in_order(self, gathered: Any) -> Any:
        """Sorts the arrays whose rows are those of the batches by sample, and drops the fillers' rows."""
        if self._plan.strategy.packs:
            return gathered
        places = np.concatenate(self._rows)
        rows = np.argsort(places, kind="stable")[np.count_nonzero(places == _FILLER) :]
        return recursively_apply(
            lambda array: array[rows],
            gathered,
            test_type=lambda value: isinstance(value, np.ndarray) and len(value) == len(places),
        )

    def check_one_row_a_sample(self) -> None:
        plan = self._plan
        if plan.strategy.packs:
            raise ValueError("predict gives one row for each sample, and packed rows hold several; use sb.Padded")
        if plan.stats.repeated or plan.stats.samples != len(self.dataset):
            raise ValueError(
                "predict gives one row for each sample, and this loader skips or repeats some; use shuffle=False, and "
                'overlong="truncate" in place of "skip"'
            )

    def _places(self, part: Part) -> Any:
        """Where each row of a batch belongs. As in one batch, all chosen answers come before all rejected ones."""
        sides = np.arange(2 if getattr(self.dataset, "kind", None) == "preferences" else 1)[:, None]
        places = np.where(part.plan.filler, _FILLER, part.plan.indices + sides * len(self.dataset))
        return torch.tensor(places.ravel(), device=self._device)
