"""What TRL's trainers need beyond transformers' own. TRL itself is never imported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from snugbatch.core.types import Batch
from snugbatch.integrations.transformers.gathering import gather_rows
from snugbatch.integrations.transformers.models import scores_by_token, unwrapped
from snugbatch.integrations.weighing import Reduction
from snugbatch.tokenizing.marks import IGNORED

_ON_PAIRS = {"DPOTrainer", "RewardTrainer"}
_SUPPORTED = {"SFTTrainer", *_ON_PAIRS}
# These sort the pairs of a batch, or take the mean over its tokens.
_NOT_BY_PAIR = {"aot", "aot_unpaired", "sft"}
REFERENCE_KEYS = ("ref_chosen_logps", "ref_rejected_logps")
# The keys of a packed batch that are for the model, and those that say where its sides are.
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "node_bounds", "subtree_ends")
_ROW_KEYS = ("input_ids", "position_ids", *_BOUNDS)
_SIDE_KEYS = ("labels", "side_ids", "side_lengths", "last_tokens")


def trainers_in(trainer: Any) -> list[str]:
    """The names of TRL's trainers that this one is, the most specific first."""
    bases = (base for base in type(trainer).__mro__ if base.__module__.startswith("trl."))
    return [base.__name__ for base in bases if base.__name__.lstrip("_") != "BaseTrainer"]


def compares_pairs(trainer: Any) -> bool:
    return not _ON_PAIRS.isdisjoint(trainers_in(trainer))


def check_supported(trainer: Any) -> None:
    if others := [name for name in trainers_in(trainer) if name not in _SUPPORTED]:
        raise TypeError(
            f"TRL's {others[0]} makes batches of its own kind, so it cannot train on a loader; use it without "
            f"TrainerMixin, which works with {', '.join(sorted(_SUPPORTED))}"
        )


def pair_loss(trainer: Any) -> tuple[str, Reduction | None]:
    """A name for the loss of a trainer that compares pairs, and its reduction."""
    others = sorted(_NOT_BY_PAIR.intersection(getattr(trainer, "loss_types", ())))
    return (f"loss_type={others[0]!r}", None) if others else (trainers_in(trainer)[0], "samples")


def pair_filter(trainer: Any) -> Callable[[Batch], Batch]:
    """A function that keeps what the trainer's own collator would give: it passes all else on to the model."""
    own = ["margin"] if "RewardTrainer" in trainers_in(trainer) else ["completion_mask", *REFERENCE_KEYS]

    def kept(batch: Batch) -> Batch:
        sides = _SIDE_KEYS if "side_ids" in batch else ()
        return {key: batch[key] for key in (*_ROW_KEYS, "attention_mask", *sides, *own) if key in batch}

    return kept


def models_of(trainer: Any) -> list[Any]:
    """The trainer's model, and any reference model."""
    return [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]


def _keep_hidden_states(backbone: Any, arguments: Any, inputs: Batch, output: Any) -> None:
    """Hands TRL's head only the targets, in our order. By itself it passes over the rest only on a GPU."""
    if (places := inputs.get("hidden_to_keep")) is not None:
        states = output.last_hidden_state.flatten(0, 1)
        output.last_hidden_state = states[places.to(states.device)][None]


def as_padded(trainer: Any, model: Any, batch: Batch) -> tuple[Any, Batch]:
    """For packed pairs, a model and a batch with which TRL's own loss sees a row for each side.

    That batch holds only what the loss reads. That model runs the packed rows, and deals out the results by side.
    """
    if "side_ids" not in batch:
        return model, batch
    rows = {key: batch[key] for key in _ROW_KEYS if key in batch} | {"use_cache": False}
    padded = {key: batch[key] for key in ("margin", *REFERENCE_KEYS) if key in batch}
    padded["attention_mask"] = batch["side_lengths"]  # TRL only adds it up.

    def rewards(**_: Any) -> Any:
        with scores_by_token(trainer.model):
            output = model(**rows)
        output.logits = output.logits.flatten(0, 1)[batch["last_tokens"]]
        return output

    if "RewardTrainer" in trainers_in(trainer):
        return rewards, padded
    backbone, labels = unwrapped(model).base_model, batch["labels"].flatten()
    if _keep_hidden_states not in backbone._forward_hooks.values():
        backbone.register_forward_hook(_keep_hidden_states, with_kwargs=True)
    places = labels.ne(IGNORED).nonzero()[:, 0]
    sides, order = batch["side_ids"].flatten()[places].sort(stable=True)
    targets = {"hidden_to_keep": places[order] - 1, "shift_labels": labels[None, places[order]]}
    counts = sides.bincount(minlength=len(batch["side_lengths"]))
    is_target = torch.arange(max(int(counts.max()), 1), device=counts.device) < counts[:, None]

    def log_probs(fused_lm_head: bool = False, **options: Any) -> Any:
        inputs = rows | {key: options[key] for key in options.keys() & {"output_router_logits"}}
        if not fused_lm_head:
            return model(**inputs)
        output = model(**inputs, **targets, fused_lm_head=True)
        for name, values in list(output.items()):
            if values.ndim == 2:
                output[name] = values.new_zeros(is_target.shape).masked_scatter(is_target.to(values.device), values)
        return output

    mask = torch.nn.functional.pad(is_target, (1, 0)).long()
    return log_probs, padded | {"input_ids": torch.zeros_like(mask), "completion_mask": mask}


def reference_log_probs(trainer: Any, batch: Batch) -> tuple[Any, Any]:
    """Those of the chosen and of the rejected sides. Without a reference model, TRL turns the adapter off."""
    chosen, rejected = trainer.compute_ref_log_probs(*as_padded(trainer, models_of(trainer)[-1], batch))
    return chosen, rejected


def reference_name(trainer: Any) -> list[Any]:
    """All that the reference's log-probabilities depend on, besides the data."""
    config = unwrapped(models_of(trainer)[-1]).config.to_diff_dict()
    return [trainer._precompute_model_hash, config, trainer.ld_alpha, trainer.accelerator.mixed_precision]


@contextmanager
def packed_reference(trainer: Any, batch: Batch) -> Iterator[Batch]:
    """Gives packed pairs their reference's log-probabilities, which DPO's loss would compute from padded rows."""
    if "side_ids" not in batch or getattr(trainer, "precompute_ref_logps", True):
        yield batch
        return
    trainer.precompute_ref_logps = True
    try:
        yield batch | dict(zip(REFERENCE_KEYS, reference_log_probs(trainer, batch), strict=True))
    finally:
        trainer.precompute_ref_logps = False


def stand_in_dataset() -> Any:
    """TRL's trainers insist on a dataset, though they never come to read this one."""
    return import_module("datasets").Dataset.from_dict({"input_ids": [[0, 0]]})


def gather_by_pair(trainer: Any, samples: int, pairs: int) -> Callable[[Any], Any]:
    """How TRL must gather its metrics in a step in which this rank has so many `samples`, of so many `pairs` in all."""
    gathers_means = "RewardTrainer" in trainers_in(trainer)

    def gathered(values: Any) -> Any:
        if values.ndim == 0:
            values = values.repeat(max(samples, 1) if gathers_means and values.is_floating_point() else 1)
        return gather_rows(values[:0] if pairs and not samples else values)

    return gathered


@contextmanager
def metrics_counted(trainer: Any, times: int) -> Iterator[None]:
    """TRL logs the plain mean of what each step notes. Noted once for each pair, that is the mean over pairs."""
    noted = trainer._metrics["train" if trainer.model.training else "eval"]
    before = {name: len(values) for name, values in noted.items()}
    yield
    for name, values in noted.items():
        values[before.get(name, 0) :] *= times
