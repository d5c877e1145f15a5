"""Training with Lightning on planned batches."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

from snugbatch.core.extras import require
from snugbatch.core.problems import quote, warn
from snugbatch.core.types import Batch
from snugbatch.integrations.held_out import check_held_out
from snugbatch.integrations.weighing import Part, Reduction, checked_reduction, parts_in_place, updates, with_own_mean
from snugbatch.loading.loader import Loader
from snugbatch.loading.streaming.stream import Stream
from snugbatch.loading.tensors import Tensors

require("lightning", extra="lightning", purpose="Training with Lightning")

import torch  # noqa: E402
from lightning.pytorch import Callback, LightningDataModule  # noqa: E402

__all__ = ["DataModule"]


class DataModule(LightningDataModule):  # type: ignore[misc]
    """Gives Lightning a loader's batches: `trainer.fit(module, DataModule(train_loader, val_loader))`.

    Epochs have their true lengths, the loaders get the strategy's data-parallel rank, and a checkpoint resumes with
    the next update. A Stream is one epoch.

    `training_step` returns the loss of its batch. Unless that is divided by the batch's `num_items_in_batch`,
    `loss_reduction` says what it is: the mean over the batch's "tokens" (its labels other than -100), over its
    "samples", or a "sum". The gradient is then that of the update's samples in one batch.
    """

    def __init__(
        self,
        train_loader: Loader | Stream,
        val_loader: Loader | None = None,
        *,
        loss_reduction: Reduction | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(train_loader, Loader | Stream):
            raise TypeError(f"train_loader must be a snugbatch Loader or Stream, not {quote(train_loader)}")
        if not isinstance(val_loader, Loader | None):
            raise TypeError(f"val_loader must be a snugbatch Loader, not {quote(val_loader)}")
        if val_loader is not None:
            check_held_out(train_loader, val_loader, "val_loader")
        self.train_loader, self.val_loader = train_loader, val_loader
        #: What the loss of the validation batch at hand is a mean over: the `batch_size` to log it with.
        self.count = 0
        self._reduction = checked_reduction(loss_reduction)
        self._callback = _Callback()
        self._tensors = Tensors("torch")

    def setup(self, stage: str) -> None:
        trainer, loader = self.trainer, self.train_loader
        if len({loader.accumulation, trainer.accumulate_grad_batches} - {1}) > 1:
            raise ValueError(
                f"train_loader has accumulation={loader.accumulation}, but the trainer has accumulate_grad_batches="
                f"{trainer.accumulate_grad_batches}; set only one of them, or both the same"
            )
        sharing = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        ranks = {"rank": sharing["rank"], "world_size": sharing["num_replicas"]}
        if self.val_loader is not None:
            self.val_loader._set_ranks(**ranks, accumulation=self.val_loader.accumulation)
        if stage != "fit":
            return
        loader._set_ranks(**ranks, accumulation=max(loader.accumulation, trainer.accumulate_grad_batches))
        if trainer.lightning_module.automatic_optimization:
            trainer.accumulate_grad_batches = loader.accumulation
        trainer.reload_dataloaders_every_n_epochs = 1  # It would otherwise read the length of one epoch for all.
        trainer.callbacks[:] = [self._callback, *(one for one in trainer.callbacks if not isinstance(one, _Callback))]
        self._callback.restored = None
        self._callback.start_at(None)
        if isinstance(loader, Loader) and not loader._resuming:
            loader.set_epoch(trainer.current_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last whole update, since a checkpoint has no gradients."""
        return self._callback.trained_state(self.trainer) or self.train_loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn == "fit":
            (loader := self.train_loader).load_state_dict(state_dict)
            self._callback.restored = loader
            self._callback.start_at(None)

    def train_dataloader(self) -> "_Epoch":
        """Called at the start of each epoch, and before that by whoever asks for `estimated_stepping_batches`."""
        trainer, loader = self.trainer, self.train_loader
        if isinstance(loader, Stream):
            before = trainer.current_epoch * _stream_epoch(loader, trainer) if trainer.ckpt_path else loader.step
            return _Epoch(max(len(loader) - before, 0), self._training_batches)
        if loader.step and not loader._resuming:  # A hook has cut the last epoch short.
            loader.set_epoch(loader.epoch + 1)
        is_restored = trainer.ckpt_path and loader._resuming
        return _Epoch(
            loader._length_of(trainer.current_epoch) if is_restored else loader.remaining, self._training_batches
        )

    def val_dataloader(self) -> Any:
        if (loader := self.val_loader) is None:
            return []
        plan = loader._whole_current_epoch().plan

        def batches() -> Generator[Batch]:
            with closing(parts_in_place(loader, plan, self._reduction)) as parts:
                for part in parts:
                    divides = "num_items_in_batch" in part.batch
                    batch, self.count = with_own_mean(part, self._reduction or ("tokens" if divides else "samples"))
                    yield self._converted(batch)

        return _Epoch(len(plan), batches)

    def _training_batches(self) -> Generator[Batch]:
        trainer, loader = self.trainer, self.train_loader
        self._callback.start_at(loader.state_dict())
        # Lightning divides each loss by the accumulation, and DeepSpeed does so once more.
        divisor = trainer.accumulate_grad_batches ** (2 if trainer.strategy.handles_gradient_accumulation else 1)
        with closing(self._weighed()) as weighed:
            for batch, weight, ends_update in weighed:
                self._callback.weight = weight * divisor
                ends_epoch = trainer.fit_loop.batch_idx + 2 == trainer.num_training_batches
                if isinstance(loader, Stream):
                    trainer.should_stop |= ends_epoch and loader.step == len(loader)
                elif ends_epoch and loader.step:  # under limit_train_batches
                    loader.set_epoch(loader.epoch + 1)
                if ends_update or ends_epoch:
                    self._callback.pending = trainer.global_step, loader.state_dict()
                yield self._converted(batch)

    def _weighed(self) -> Generator[tuple[Batch, float, bool]]:
        """Each batch, the weight of its own loss, and whether it ends an update."""
        loader = self.train_loader
        if self._reduction is not None:
            for update in updates(loader, loss_reduction=self._reduction):
                for number, (batch, weight) in enumerate(update, 1):
                    yield batch, weight, number == len(update)
            return
        for batch in loader:
            plan, weight = loader._last_handed()[1], 1 / self.trainer.accumulate_grad_batches
            if (update_targets := batch.get("num_items_in_batch")) is not None:
                batch, count = with_own_mean(Part(batch, plan), "tokens")
                weight = count / float(update_targets)
            elif loader.world_size * loader.accumulation > 1 or plan.filler.any():
                warn(
                    'batches of unequal size get the same weight; give DataModule a loss_reduction of "tokens" for a '
                    'mean over the labels other than -100, "samples" for a mean over samples, or "sum"'
                )
            yield batch, weight, loader.step % loader.accumulation == 0

    def _converted(self, batch: Batch) -> Batch:
        batch = self._tensors.convert(batch)
        if not isinstance(count := batch.get("num_items_in_batch", 0), int | float):
            batch["num_items_in_batch"] = torch.as_tensor(count).long()  # Lightning may round floats to 16 bits.
        return batch


class _Epoch:
    """Batches whose number stays what it was, though the loader moves on to the next epoch with the last of them."""

    def __init__(self, length: int, batches: Callable[[], Iterator[Batch]]) -> None:
        self._length, self._batches = length, batches

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        return self._batches()

    # The DataModule keeps the state. Without these two, Lightning would warn that it cannot resume.

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _Callback(Callback):  # type: ignore[misc]
    #: That of the batch at hand.
    weight = 1.0
    #: The loader, once a checkpoint has given it its position.
    restored: Loader | Stream | None = None
    #: While the last batch of an update is at hand: `global_step` before it, and the position after it.
    pending: tuple[int, dict[str, Any]] | None = None
    _trained: dict[str, Any] | None = None

    def start_at(self, state: dict[str, Any] | None) -> None:
        self._trained, self.pending = state, None

    def trained_state(self, trainer: Any) -> dict[str, Any] | None:
        """The position that goes with the weights, even within a step. None until the loader has gone past it."""
        return self.pending[1] if self.pending and trainer.global_step > self.pending[0] else self._trained

    def on_train_batch_end(self, trainer: Any, module: Any, *rest: Any) -> None:
        """The update is over, even if a module that optimizes by hand has taken no step."""
        if self.pending:
            self.start_at(self.pending[1])

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        """Scales the gradient of the batch at hand. The loss that is logged stays the batch's own."""
        if (weight := self.weight) != 1:
            loss.register_hook(lambda gradient: gradient * weight)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Sets Lightning's counts to the loader's position, which has been loaded by now.

        Lightning would take the end of one epoch for the middle of a longer next one, and knows nothing of an update
        that is done again, or of steps that other ranks or another budget have changed.
        """
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        if (loader := self.restored) is None:
            raise ValueError(
                "this checkpoint was not saved with snugbatch's DataModule, so the position in the data is unknown; "
                "load its weights and start a new run"
            )
        if isinstance(loader, Stream):
            epoch, step = divmod(loader.step, _stream_epoch(loader, trainer))
        else:
            epoch, step = loader.epoch, loader.step
        loop, begun = checkpoint["loops"]["fit_loop"], epoch + bool(step)
        epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
        loop["epoch_progress"] = {"total": epochs, "current": epochs}
        total = loop["epoch_loop.batch_progress"]["total"]
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += total["processed"] - total["completed"]
        batches = {"total": dict.fromkeys(total, total["processed"]), "current": dict.fromkeys(total, step)}
        loop["epoch_loop.batch_progress"] = {**batches, "is_last_batch": False}


def _stream_epoch(stream: Stream, trainer: Any) -> int:
    """The batches of one of Lightning's epochs: all, unless `limit_train_batches` cuts the stream into several."""
    limit = trainer.limit_train_batches
    return max(min(limit if isinstance(limit, int) else int(limit * len(stream)), len(stream)), 1)
