"""transformers' Trainer on a snugbatch Loader. Every use of its private parts is in this file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from snugbatch.core.problems import warn
from snugbatch.core.types import Batch
from snugbatch.integrations.transformers.checks import check_loader, check_training, check_vocabulary
from snugbatch.integrations.transformers.evaluation import Evaluation
from snugbatch.integrations.transformers.feeding import TrainingFeed
from snugbatch.integrations.transformers.models import key_filter
from snugbatch.integrations.transformers.packing import UncheckableError, packing_advice
from snugbatch.loading.loader import Loader
from snugbatch.loading.tensors import TorchTensors

if TYPE_CHECKING:
    from transformers import Trainer as _Host
else:
    _Host = object

_NO_LOSS = -100
# The public ways come too late to keep a checkpoint whole, and do not reach an evaluation's count of targets.
_PRIVATE_METHODS = ("_save_checkpoint", "_get_output_dir", "_get_num_items_in_batch")


class TrainerMixin(_Host):  # type: ignore[misc]
    """Makes any subclass of transformers' Trainer train on a Loader: `class Mine(TrainerMixin, SFTTrainer)`.

    The loader decides the batches, so the arguments on batch sizes, sampling and data loading have no effect. The loss
    of an update is the mean over its targets, and `eval_loss` that over all targets. Each checkpoint holds the loader's
    state, and resumes under any world size. `verify_packing=False` skips `check_packing`.
    """

    def __init__(
        self,
        *args: Any,
        train_loader: Loader | None = None,
        eval_loader: Loader | Mapping[str, Loader] | None = None,
        verify_packing: bool = True,
        **kwargs: Any,
    ) -> None:
        if any(isinstance(given, Loader) for given in (*args, kwargs.get("train_dataset"))):
            raise TypeError("pass a Loader as train_loader= or eval_loader=")
        if missing := [name for name in _PRIVATE_METHODS if not hasattr(super(TrainerMixin, self), name)]:
            raise RuntimeError(  # An override that is never called would give a wrong loss, and no error.
                f"the Trainer of transformers {transformers.__version__} has no {missing[0]}, which snugbatch needs; "
                "upgrade snugbatch, or install transformers 5.27"
            )
        self.train_loader, self.eval_loader, self._verify_packing = train_loader, eval_loader, verify_packing
        self.eval_dataset: Any
        self._feed: TrainingFeed | None = None
        self._start_feed: Callable[[], None] | None = None
        self._evaluation: Evaluation | None = None
        if train_loader is not None and any(base.__module__.startswith("trl.") for base in type(self).__mro__):
            kwargs.setdefault("train_dataset", _stand_in_dataset())
        if eval_loader is not None:
            kwargs.setdefault("eval_dataset", {})  # Trainer refuses an eval_strategy without one.
        super().__init__(*args, **kwargs)
        if eval_loader is not None:
            self.eval_dataset = dict(eval_loader) if isinstance(eval_loader, Mapping) else eval_loader
        for name, loader in self._loaders().items():
            check_loader(name, loader, self.args, ranks=self._ranks())

    def create_accelerator_and_postprocess(self) -> None:
        """Loader and arguments agree on the accumulation here, before DeepSpeed reads it. Either may have set it."""
        if isinstance(loader := self.train_loader, Loader):
            check_training(loader, self.args)
            if loader.accumulation > 1:
                self.args.gradient_accumulation_steps = loader.accumulation
            elif self.args.gradient_accumulation_steps > 1:
                steps = self.args.gradient_accumulation_steps
                loader._regroup(rank=loader.rank, world_size=loader.world_size, accumulation=steps)
        super().create_accelerator_and_postprocess()

    def _loaders(self) -> dict[str, Loader]:
        loaders = {"train_loader": self.train_loader}
        if isinstance(self.eval_loader, Mapping):
            loaders |= {f"eval_loader[{name!r}]": loader for name, loader in self.eval_loader.items()}
        else:
            loaders["eval_loader"] = self.eval_loader
        return {name: loader for name, loader in loaders.items() if loader is not None}

    def _ranks(self) -> int:
        """The processes that take different data: fewer than all under tensor or sequence parallelism."""
        return int(self.args.world_size // self.get_tp_size() // self.get_cp_size() // self.get_sp_size())

    def _batch_adapter(self) -> Callable[[Batch], Batch]:
        """The function that turns a loader's batch into the model's inputs."""
        tensors = TorchTensors(None)
        accepted = key_filter(self.model, keep=[*self.label_names, *(["labels"] if self.compute_loss_func else [])])

        def adapt(batch: Batch) -> Batch:
            batch = tensors.convert(accepted(batch) if self.args.remove_unused_columns else batch)
            batch.pop("num_items_in_batch", None)  # Counted here instead, so that any dataset and any model will do.
            return batch

        return adapt

    # Training

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (loader := self.train_loader) is None:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        if resume_from_checkpoint is True:  # If there is none, Trainer says so.
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
        # The feed starts once Trainer asks for batches: until then `model_init` or a trial may change what it needs.
        with (
            ExitStack() as run,
            _set(self, _start_feed=partial(self._feed_for, run, loader, resume_from_checkpoint or None)),
        ):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def _feed_for(self, run: ExitStack, loader: Loader, checkpoint: str | None) -> None:
        """Train on the loader's batches until `run` ends."""
        for each in self._loaders().values():
            check_vocabulary(each.data, self.model)
        feed = run.enter_context(closing(TrainingFeed(loader, self._batch_adapter(), self._check_packing)))
        steps = feed.start(checkpoint, max_steps=self.args.max_steps, epochs=self.args.num_train_epochs)
        run.enter_context(_set(self, _feed=feed))
        run.enter_context(_set(self.args, max_steps=steps, ignore_data_skip=True, average_tokens_across_devices=True))
        self.callback_handler.callbacks.insert(0, feed)  # first, so that the others see the true epoch
        run.callback(self.remove_callback, feed)

    def _check_packing(self) -> None:
        loaders = self._loaders().values() if self._verify_packing else ()
        batches = [loader[-1] for loader in loaders if loader.strategy.packs and len(loader)]
        one_row = all(loader.strategy.rows == 1 for loader in loaders if loader.strategy.packs)
        for batch in {tuple(batch): batch for batch in batches if "position_ids" in batch}.values():
            keys = {"attention_mask": "attention_mask" in batch, "images": "pixel_values" in batch}
            try:
                if advice := packing_advice(self.model, **keys, one_row=keys["images"] and one_row):
                    raise ValueError(f"{advice}; or pass verify_packing=False to train all the same")
            except UncheckableError as error:
                warn(f"{error}; if you know that it does, pass verify_packing=False")

    def get_train_dataloader(self) -> Any:
        if self.train_loader is None:
            return super().get_train_dataloader()
        if self._start_feed and not self._feed:
            self._start_feed()
        return self._feed or self.train_loader

    def get_total_train_batch_size(self, args: Any) -> int:
        """The mean number of samples in an update, from which Trainer reports its speed."""
        if self.train_loader is None:
            return int(super().get_total_train_batch_size(args))
        plan = self.train_loader.plan
        return round(plan.stats.samples * self.train_loader.accumulation / max(len(plan), 1))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._feed and self.args.should_save:
            self._feed.save(Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"))
        super()._save_checkpoint(model, trial)

    # The loss

    def _targets(self, batch: Batch) -> Any:
        # Some releases, such as 5.14, say of an encoder-decoder too that its loss shifts the labels.
        encoder_decoder = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        shifted = getattr(self, "_loss_shifts_labels", False) and not encoder_decoder
        return (batch["labels"][..., 1:] if shifted else batch["labels"]).ne(_NO_LOSS).sum()

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: Any) -> Any:
        """The targets of the whole update. In an evaluation, whatever makes the loss the mean of this batch alone."""
        evaluating = self._evaluation is not None
        if not ((self._feed or evaluating) and batch_samples and "labels" in batch_samples[0]):
            return super()._get_num_items_in_batch(batch_samples, device)
        targets = torch.stack([self._targets(batch) for batch in batch_samples]).sum().to(device)
        if not evaluating:
            targets = self.accelerator.gather(targets).sum() * self._ranks() // self.accelerator.num_processes
        elif self.compute_loss_func is None:
            return None
        elif self.args.average_tokens_across_devices:
            targets *= self._ranks()  # by which Trainer multiplies the function's result
        return targets.clamp(min=1)

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The model's own mean, weighted by this batch's share of the update's targets.

        Many models take `num_items_in_batch` and ignore it, so it is not left to them.
        """
        if not self._feed or num_items_in_batch is None or self.compute_loss_func is not None:
            return super().compute_loss(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )
        targets = self._targets(inputs)
        weight = targets * self._ranks() / num_items_in_batch
        if not (self.model_accepts_loss_kwargs or getattr(self, "loss_is_scaled_for_ga", False)):
            weight *= self.current_gradient_accumulation_steps  # Trainer is about to divide by it.
        # A batch of fillers has no mean, but must still go through the model, or the other ranks would wait.
        divisor = None if targets else num_items_in_batch
        result = super().compute_loss(model, inputs, return_outputs=return_outputs, num_items_in_batch=divisor)
        mean = result[0] if return_outputs else result
        loss = (mean if targets else mean.nan_to_num()) * weight
        return (loss, result[1]) if return_outputs else loss

    # Evaluation

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As Trainer's, where `eval_dataset` may also be a Loader or a dict of them."""
        given = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        if not any(isinstance(one, Loader) for one in given):
            return super().evaluate(eval_dataset, *args, **kwargs)
        with _set(self, eval_dataset=eval_dataset):  # A subclass would try to tokenize an argument.
            return super().evaluate(None, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str):
            chosen = self.eval_dataset[chosen]
        return self._evaluation_of(chosen) if isinstance(chosen, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        evaluation = self._evaluation_of(test_dataset)
        evaluation.check_one_row_a_sample()
        return evaluation

    def _evaluation_of(self, loader: Loader) -> Evaluation:
        check_loader("the evaluation's loader", loader, self.args, ranks=self._ranks())
        check_vocabulary(loader.data, self.model)
        return Evaluation(loader, self._batch_adapter(), self.accelerator)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        kwargs["metric_key_prefix"] = metric_key_prefix
        if not isinstance(evaluation := dataloader, Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        compute_metrics = self.compute_metrics and evaluation.metrics_from(self.compute_metrics)
        with _set(self, _evaluation=evaluation, gather_function=evaluation.gather, compute_metrics=compute_metrics):
            output = super().evaluation_loop(evaluation, *args, **kwargs)
        if (loss := evaluation.mean_loss()) is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        predictions, label_ids = evaluation.in_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=label_ids)

    def prediction_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is None or "labels" not in inputs:
            return super().prediction_step(model, inputs, *args, **kwargs)
        targets = int(self._targets(inputs))
        loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)
        if targets and loss is not None:
            self._evaluation.add_loss(float(loss), targets)
        return loss, *rest


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`Trainer(model, args, train_loader=loader, eval_loader=None)`; all else is as in transformers."""


@contextmanager
def _set(target: Any, **values: Any) -> Iterator[None]:
    """Give attributes other values for the time of a block."""
    before = {name: getattr(target, name) for name in values}
    try:
        vars(target).update(values)
        yield
    finally:
        vars(target).update(before)


def _stand_in_dataset() -> Any:
    """TRL's trainers insist on a dataset, though they never come to read this one."""
    return import_module("datasets").Dataset.from_dict({"input_ids": [[0, 0]]})
