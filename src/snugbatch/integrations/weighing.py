"""Weighing each batch's loss, so that an update's gradient is that of its samples in one batch."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np

from snugbatch.core.checks import one_of
from snugbatch.core.launchers import process_group
from snugbatch.core.types import Batch
from snugbatch.datasets.protocol import Dataset
from snugbatch.loading.base import Prepare
from snugbatch.loading.loader import Loader
from snugbatch.loading.streaming.stream import Stream
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.tokenizing.marks import IGNORED

#: How a loss reduces a batch: to the mean over its targets, the mean over its samples, or a sum.
Reduction = Literal["tokens", "samples", "sum"]


class Part(NamedTuple):
    """One batch of an update, with the plan of the entries that it holds."""

    batch: Batch
    plan: BatchPlan

    @property
    def samples(self) -> int:
        return int(np.count_nonzero(~self.plan.filler))


def checked_reduction(reduction: Any) -> Reduction | None:
    return None if reduction is None else one_of("loss_reduction", reduction, ("tokens", "samples", "sum"))


def parts_of(loader: Loader | Stream, reduction: Reduction | None, prepare: Prepare = None) -> Generator[Part]:
    """One iteration of the loader, whose workers `prepare` each batch."""
    with loader._preparing(prepare), closing(iter(loader)) as batches:
        for batch in batches:
            data, plan = loader._last_handed()
            yield _without_fillers(loader, data, Part(batch, plan), reduction, prepare)


def parts_in_place(loader: Loader, plan: Plan, reduction: Reduction | None, prepare: Prepare = None) -> Generator[Part]:
    """This rank's batches of a plan, for an evaluation. The loader's position stays as it is."""
    with loader._preparing(prepare), closing(loader._batches_of(plan)) as batches:
        for _, own, batch in batches:
            yield _without_fillers(loader, loader.data, Part(batch, own), reduction, prepare)


def count_of(batch: Batch, samples: int, reduction: Reduction, *, shifted: bool = False) -> Any:
    """What the loss of a batch with so many real samples is a mean over. A sum is a mean over 1."""
    if reduction != "tokens":
        return samples if reduction == "samples" else min(samples, 1)
    if "labels" not in batch:
        raise ValueError(
            f'loss_reduction="tokens" counts the labels other than {IGNORED}, but a batch has only {", ".join(batch)}; '
            'give it "labels", or pass "samples" or "sum"'
        )
    # Context parallelism shifts the labels before it gives each rank its share of them.
    labels = batch.get("shift_labels", batch["labels"][..., 1:] if shifted else batch["labels"])
    return (labels != IGNORED).sum() * min(samples, 1)


def with_own_mean(part: Part, reduction: Reduction) -> tuple[Batch, int]:
    """The batch, such that a model gives the loss of this batch alone, and its count."""
    batch, count = dict(part.batch), int(count_of(part.batch, part.samples, reduction))
    if (divisor := batch.pop("num_items_in_batch", None)) is not None and reduction == "tokens":
        batch["num_items_in_batch"] = divisor * 0 + max(count, 1)  # a number or a tensor, as it was
    return batch, count


def updates(loader: Loader | Stream, *, loss_reduction: Reduction) -> Iterator[list[tuple[Batch, float]]]:
    """One iteration of a loader as optimizer updates: each is this rank's batches, with a weight for the loss of each.

    `loss_reduction` says what the loss of a batch is: the mean over its "tokens" (the entries of `labels` other than
    -100), the mean over its "samples", or a "sum". With each loss multiplied by its weight, and gradients averaged over
    ranks as DDP does, the gradient is that of the update's samples in one batch. Fillers weigh nothing.
    """
    reduction = one_of("loss_reduction", loss_reduction, ("tokens", "samples", "sum"))
    if loader.step % loader.accumulation and loader._resuming:
        raise ValueError("the position is in the middle of an update; stop, or save the state, after an optimizer step")
    with closing(parts_of(loader, reduction)) as parts:
        while update := [with_own_mean(part, reduction) for part in islice(parts, loader.accumulation)]:
            total = _total(loader, sum(count for _, count in update), reduction)
            yield [(batch, count * loader.world_size / max(total, 1)) for batch, count in update]


def _total(loader: Loader | Stream, own: int, reduction: Reduction) -> float:
    """The count of the whole update just handed over. Only targets take a word with the other ranks."""
    if reduction == "sum":
        return 1
    if reduction == "samples":
        return int(np.count_nonzero(~loader._last_handed()[1].whole_update().filler))
    if loader.world_size == 1:
        return own
    if not (group := process_group()):
        raise RuntimeError('loss_reduction="tokens" adds up the targets of all ranks; call init_process_group first')
    import torch

    # A backend such as NCCL takes no tensor of the CPU's. Its config reads "cuda:nccl".
    kinds = [pair.partition(":")[0] for pair in group.get_backend_config().split(",")]
    total = torch.tensor(own, device="cpu" if "cpu" in kinds else loader._tensors.device_of_kind(kinds[0]))
    group.all_reduce(total)
    processes: int = group.get_world_size()
    return int(total) * loader.world_size / processes  # Under tensor parallelism several processes are one rank.


def _without_fillers(
    loader: Loader | Stream, data: Dataset, part: Part, reduction: Reduction | None, prepare: Prepare
) -> Part:
    """Collates a batch anew if its fillers would add to the loss. Leaving them out is right for any loss.

    A batch of nothing else stays, and counts for 0: it must go through the model, or the other ranks would wait.
    """
    plan = part.plan
    if reduction is None or part.samples in (0, len(plan)) or (reduction == "tokens" and _has_inert_fillers(part)):
        return part
    plan = plan.take(~plan.filler)
    return Part(loader._collate(data, plan, prepare), plan)


def _has_inert_fillers(part: Part) -> bool:
    labels = part.batch.get("labels", ())
    return len(labels) == len(part.plan) and bool((labels[part.plan.filler] == IGNORED).all())
