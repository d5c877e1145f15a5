"""transformers' Trainer on a snugbatch Loader. Every use of its private parts is in this file."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from snugbatch.core.problems import warn
from snugbatch.core.types import Batch
from snugbatch.integrations.held_out import check_held_out
from snugbatch.integrations.transformers import checks, reference, trl
from snugbatch.integrations.transformers.attention import has_packed_attention, use_packed_attention
from snugbatch.integrations.transformers.evaluation import Evaluation
from snugbatch.integrations.transformers.feeding import TrainingFeed
from snugbatch.integrations.transformers.gathering import gather_rows
from snugbatch.integrations.transformers.logits import logits_at_targets
from snugbatch.integrations.transformers.losses import known_reduction, own_loss, shifts_labels
from snugbatch.integrations.transformers.model_inputs import Adapter, batch_adapter
from snugbatch.integrations.transformers.models import attention_of
from snugbatch.integrations.transformers.packing import UncheckableError, prepare_for_packing, takes_logits_at_targets
from snugbatch.integrations.transformers.runs import run_of
from snugbatch.integrations.weighing import Reduction, checked_reduction, count_of
from snugbatch.loading.loader import Loader
from snugbatch.loading.streaming.stream import Stream

if TYPE_CHECKING:
    from transformers import Trainer as _Host
else:
    _Host = object

# The public ways come too late to keep a checkpoint whole, and do not reach an evaluation's count of targets.
_PRIVATE_METHODS = ("_save_checkpoint", "_get_output_dir", "_get_num_items_in_batch")


class TrainerMixin(_Host):  # type: ignore[misc]
    """Makes any subclass of Trainer train on a Loader or a Stream: `class Mine(TrainerMixin, SFTTrainer)`.

    The loader decides the batches, so the arguments on batch sizes, sampling and workers have no effect. The loss
    of an update, and `eval_loss`, are those of their samples in one batch. For a loss of your own, `loss_reduction`
    says what it is: the mean over a batch's "tokens" (its labels other than -100), over its "samples", or a "sum".
    Each checkpoint holds the loader's state, and resumes under any world size.

    For packed rows the model gets `use_packed_attention`, unless it has a variable-length kernel or `check_packing`
    fails with it, and computes logits only at targets. `verify_packing=False` skips the check, and with it both of
    these, but for the attention that shared rows need.
    """

    def __init__(
        self,
        *args: Any,
        train_loader: Loader | Stream | None = None,
        eval_loader: Loader | Mapping[str, Loader] | None = None,
        loss_reduction: Reduction | None = None,
        verify_packing: bool = True,
        **kwargs: Any,
    ) -> None:
        if any(isinstance(given, Loader | Stream) for given in (*args, kwargs.get("train_dataset"))):
            raise TypeError("pass a Loader as train_loader= or eval_loader=")
        if missing := [name for name in _PRIVATE_METHODS if not hasattr(super(TrainerMixin, self), name)]:
            raise RuntimeError(  # An override that is never called would give a wrong loss, and no error.
                f"the Trainer of transformers {transformers.__version__} has no {missing[0]}, which snugbatch needs; "
                "upgrade snugbatch, or install transformers 5.27"
            )
        self.train_loader, self.eval_loader, self._verify_packing = train_loader, eval_loader, verify_packing
        self.eval_dataset: Any
        self._named_reduction = checked_reduction(loss_reduction)
        self._feed: TrainingFeed | None = None
        self._start_feed: Callable[[], None] | None = None
        self._evaluation: Evaluation | None = None
        self._is_weighing = self._shifted = self._ignores_data_skip = self._spares_logits = False
        self._references: dict[int, Any] = {}  # by the id of the loader
        self._stand_in = None

        # Subclasses differ in what comes before these two, but the collator always follows the arguments.
        given = (pair for pair in pairwise([*args, None]) if isinstance(pair[0], transformers.TrainingArguments))
        _, collator = next(given, (None, None))
        self._collator = kwargs.get("data_collator", collator)
        self._has_dataset = any(kwargs.get(name) is not None for name in ("train_dataset", "eval_dataset"))
        if self._loaders():
            trl.check_supported(self)
            if trl.trainers_in(self) and (train_loader is not None or kwargs.get("train_dataset") is None):
                self._stand_in = kwargs.setdefault("train_dataset", trl.stand_in_dataset())
        if eval_loader is not None:
            kwargs.setdefault("eval_dataset", {})  # Trainer refuses an eval_strategy without one.
        super().__init__(*args, **kwargs)
        if eval_loader is not None:
            self.eval_dataset = dict(eval_loader) if isinstance(eval_loader, Mapping) else eval_loader
        if loss_reduction is not None:  # Outermost, since a subclass's own method need not call this class's.
            self.compute_loss = partial(self._weighed_loss, self.compute_loss)  # type: ignore[method-assign]
        for name, loader in self._loaders().items():
            self._adopt(name, loader)

    def create_accelerator_and_postprocess(self) -> None:
        """Loader and arguments agree on the accumulation here, before DeepSpeed reads it. Either may have set it."""
        if isinstance(loader := self.train_loader, Loader | Stream):
            checks.check_training(loader, self.args)
            steps = max(loader.accumulation, self.args.gradient_accumulation_steps)
            self.args.gradient_accumulation_steps = steps
            loader._set_ranks(rank=loader.rank, world_size=loader.world_size, accumulation=steps)
        super().create_accelerator_and_postprocess()

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's trainers tokenize their datasets here."""
        return dataset if dataset is self._stand_in else super()._prepare_dataset(dataset, *args, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """DPOTrainer calls this as it is made, while the model is still its own reference."""
        loaders = self._loaders() if name == "train" else {}
        for role, loader in loaders.items():
            checks.place_loader(role, loader, self, replicas=self._replicas())
            if not isinstance(loader, Loader):
                raise ValueError("precompute_ref_log_probs would go through a Stream's whole data; turn it off")
            if self.is_deepspeed_enabled and self.ref_model is None:
                raise ValueError("under DeepSpeed, precompute_ref_log_probs needs a ref_model; pass one")
            checks.check_fit(loader, self)
            self._prepare_models([loader], trl.models_of(self)[-1:])
            self._references[id(loader)] = reference.precomputed(self, loader, self._replicas())
        return dataset if dataset is self._stand_in else super()._precompute_ref_logps(dataset, name, *args, **kwargs)

    def _adapter(self, loader: Loader | Stream, *, generates: bool = False) -> Adapter:
        if getattr(self.args, "precompute_ref_log_probs", False) and id(loader) not in self._references:
            raise ValueError("under precompute_ref_log_probs, give each loader to the trainer as it is made")
        return batch_adapter(self, generates=generates, reference=self._references.get(id(loader)))

    def _loaders(self) -> dict[str, Loader | Stream]:
        loaders = {"train_loader": self.train_loader}
        if isinstance(self.eval_loader, Mapping):
            loaders |= {f"eval_loader[{name!r}]": loader for name, loader in self.eval_loader.items()}
        else:
            loaders["eval_loader"] = self.eval_loader
        return {name: loader for name, loader in loaders.items() if loader is not None}

    def _replicas(self) -> int:
        """The processes that take the same batches: several under tensor or context parallelism."""
        return int(self.get_tp_size() * self.get_cp_size())

    def _adopt(self, name: str, loader: Loader | Stream) -> None:
        checks.check_parallelism(self)
        checks.place_loader(name, loader, self, replicas=self._replicas())
        if self.train_loader is not None and name != "train_loader":
            check_held_out(self.train_loader, loader, name)
        if self._collator is not None:
            checks.check_collator(self._collator, loader, has_other_use=self._has_dataset)

    def _reduction(self) -> Reduction | None:
        """Looks at the loss anew for each run, since `model_init` may have made another model."""
        self._shifted = shifts_labels(self.model)
        reduction = self._named_reduction or known_reduction(self)
        if reduction in ("samples", "sum") and self.get_cp_size() > 1:
            raise ValueError("context parallelism cuts samples apart, so it needs a loss that is a mean over tokens")
        return reduction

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

    def _feed_for(self, run: ExitStack, loader: Loader | Stream, checkpoint: str | None) -> None:
        """Train on the loader's batches until `run` ends."""
        for each in self._loaders().values():
            checks.check_fit(each, self)
        if self.model_wrapped is self.model and self.accelerator.distributed_type.value.startswith("MULTI_"):
            # After an `evaluate`, Accelerate would not wrap the model in DDP, and each rank would train its own.
            self.model._is_accelerate_prepared = False
        feed = TrainingFeed(run_of(loader), self._adapter(loader), self._reduction(), self._begin_training)
        run.enter_context(closing(feed))
        steps = feed.start(checkpoint, self.args)
        for name, each in self._loaders().items():
            checks.warn_of_skips(name, each)
        run.enter_context(_set(self, _feed=feed, _ignores_data_skip=self.args.ignore_data_skip))
        run.enter_context(_set(self.args, max_steps=steps, ignore_data_skip=True, average_tokens_across_devices=True))
        self.callback_handler.callbacks.insert(0, feed)  # first, so that the others see the true epoch
        run.callback(self.remove_callback, feed)

    def _begin_training(self) -> None:
        self._prepare_models(self._loaders().values(), trl.models_of(self))
        self._spares_logits = self._verify_packing and self._shifted and self._may_spare_logits()

    def _may_spare_logits(self) -> bool:
        if own_loss(self) or self.compute_loss_func or self.label_smoother or trl.trainers_in(self):
            return False  # These read other logits, or have a head of their own.
        # The rows are joined into one, which only a variable-length kernel does not mind.
        takes_one_row = has_packed_attention(self.model) or "flash" in attention_of(self.model)
        packs = any(strategy.packs for strategy in self._loaders()["train_loader"]._strategies)
        return packs and takes_one_row and not self.args.torch_compile and takes_logits_at_targets(self.model)

    def _prepare_models(self, loaders: Collection[Loader | Stream], models: list[Any]) -> None:
        """Give them the attention that the loaders' packed rows call for, and check that it keeps samples apart."""
        if not self._verify_packing:
            if any(map(_shares, loaders)):
                for model in models:
                    use_packed_attention(model)
            return
        if self.get_cp_size() > 1 and any(run_of(loader).packed_examples() for loader in loaders):
            raise ValueError(
                "context parallelism attends over whole rows, so packed documents would see each other; use sb.Padded, "
                "or pass verify_packing=False to train all the same"
            )
        try:
            for model in models:  # Packed attention would break a compiled graph at every layer.
                if advice := prepare_for_packing(model, loaders, also_unshared=not self.args.torch_compile):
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
        return run_of(self.train_loader).samples_an_update()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._feed and self.args.should_save:
            self._feed.save(Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"))
        # The arguments are saved too, and whoever resumes with them must not start the data afresh unasked.
        with _set(self.args, ignore_data_skip=self._ignores_data_skip) if self._feed else nullcontext():
            super()._save_checkpoint(model, trial)

    # The loss

    def _source(self) -> Evaluation | TrainingFeed | None:
        """Where the batch at hand comes from, if from a loader."""
        if self._evaluation is not None:
            return self._evaluation
        return self._feed if self.model.training else None

    def _count(self, batch: Batch, samples: int, reduction: Reduction | None) -> Any:
        """What the batch's loss is a mean over. An unknown loss with labels is taken for a mean over those."""
        if reduction is None and ("labels" not in batch or trl.compares_pairs(self)):
            return None
        count = count_of(batch, samples, reduction or "tokens", shifted=self._shifted)
        return torch.as_tensor(count, device=self.args.device)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: Any) -> Any:
        """The count of the whole update, over all ranks. In an evaluation, that of the batch alone."""
        if (evaluation := self._evaluation) is not None:
            return None if evaluation.count is None else evaluation.count.clamp(min=1)
        if not ((feed := self._feed) and feed.waiting):
            return super()._get_num_items_in_batch(batch_samples, device)
        counts = [self._count(*drawn, feed.reduction) for drawn in zip(batch_samples, feed.waiting, strict=True)]
        if counts[0] is None:
            return None
        if feed.reduction == "sum":
            return torch.ones_like(counts[0])
        return (self.accelerator.gather(sum(counts)).sum() // self._replicas()).clamp(min=1)

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The loss of this batch alone, weighed by its share of the update."""
        source = self._source()
        with ExitStack() as stack:
            if source is not None and trl.compares_pairs(self):
                pairs = int(gather_rows(torch.tensor(source.samples, device=self.args.device)).sum())
                stack.enter_context(_set(self.accelerator, gather=trl.gather_by_pair(self, source.samples, pairs)))
                stack.enter_context(trl.metrics_counted(self, pairs))
                model, inputs = trl.as_padded(self, model, stack.enter_context(trl.packed_reference(self, inputs)))
            elif isinstance(source, TrainingFeed) and self._spares_logits and not return_outputs:
                inputs = logits_at_targets(inputs) if "labels" in inputs and "shift_labels" not in inputs else inputs
            return self._weighed_loss(super().compute_loss, model, inputs, return_outputs, num_items_in_batch)

    def _weighed_loss(
        self,
        compute: Callable[..., Any],
        model: Any,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Many models take `num_items_in_batch` and ignore it. Given the batch's own count, all give its own mean."""
        source, total = self._source(), num_items_in_batch
        has_function = self.compute_loss_func is not None  # which by Trainer's rule divides by the total itself
        if source is None or total is None or self._is_weighing or (has_function and source.reduction is None):
            return compute(model, inputs, return_outputs=return_outputs, num_items_in_batch=total)
        count = self._count(inputs, source.samples, source.reduction)
        own = count.clamp(min=1) if has_function or source.reduction in (None, "tokens") else None
        with (
            _set(self, _is_weighing=True, current_gradient_accumulation_steps=1),
            _set(self.args, average_tokens_across_devices=False),
        ):
            result = compute(model, inputs, return_outputs=return_outputs, num_items_in_batch=own)
        if isinstance(source, Evaluation):
            source.count = count  # Under context parallelism it is now that of this rank's share.
            return result
        weight = count * (self.args.world_size // self.get_tp_size()) / total  # Gradients are averaged over those.
        if (is_scaled := getattr(self, "loss_is_scaled_for_ga", None)) is None:
            is_scaled = self.model_accepts_loss_kwargs or has_function
        if not is_scaled:
            weight *= self.current_gradient_accumulation_steps  # Trainer is about to divide by it.
        mean = result[0] if return_outputs else result
        loss = torch.where(count > 0, mean, 0) * weight  # Over no target, the mean is NaN.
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
        self._adopt("the evaluation's loader", loader)
        checks.check_fit(loader, self)
        checks.check_generation(self)
        adapter = self._adapter(loader, generates=getattr(self.args, "predict_with_generate", False))
        unready = [model for model in trl.models_of(self) if _shares(loader) and not has_packed_attention(model)]
        on_begin = partial(self._prepare_models, [loader] if unready else [], unready)
        return Evaluation(loader, adapter, self._reduction(), self.args.device, self._replicas(), on_begin)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        kwargs["metric_key_prefix"] = metric_key_prefix
        if not isinstance(evaluation := dataloader, Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        compute_metrics = self.compute_metrics and evaluation.metrics_from(self.compute_metrics)
        with (
            _set(self, _evaluation=evaluation, gather_function=evaluation.gather, compute_metrics=compute_metrics),
            _set(self.args, average_tokens_across_devices=False),
        ):
            output = super().evaluation_loop(evaluation, *args, **kwargs)
        if (loss := evaluation.loss()) is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        predictions, label_ids = evaluation.in_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=label_ids)

    def prediction_step(self, model: Any, inputs: Batch, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        if (evaluation := self._evaluation) is None:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        is_unlabelled = evaluation.reduction == "tokens" and "labels" not in inputs
        evaluation.count = None if is_unlabelled else self._count(inputs, evaluation.samples, evaluation.reduction)
        # A prediction is a whole row, and context parallelism would leave each rank with scattered parts of it.
        whole_rows = _set(self.accelerator, maybe_context_parallel=lambda **buffers: nullcontext())
        with nullcontext() if prediction_loss_only else whole_rows:
            loss, *rest = super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        if loss is not None and evaluation.count is not None:
            evaluation.add_loss(loss)
        return loss, *rest


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`Trainer(model, args, train_loader=loader, eval_loader=None)`; all else is as in transformers."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """As `Trainer`. Under `predict_with_generate`, what is generated comes in the data's order."""


def _shares(loader: Loader | Stream) -> bool:
    return any(strategy.shares for strategy in loader._strategies)


@contextmanager
def _set(target: Any, **values: Any) -> Iterator[None]:
    """Give attributes other values for the time of a block."""
    own = vars(target)
    before = {name: own[name] for name in values if name in own}
    try:
        own.update(values)
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)
