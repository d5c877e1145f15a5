"""What TRL's trainers need beyond transformers' own. TRL itself is never imported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from snugbatch.core.types import Batch
from snugbatch.integrations.transformers.gathering import gather_rows
from snugbatch.integrations.weighing import Reduction

_ON_PAIRS = {"DPOTrainer", "RewardTrainer"}
_SUPPORTED = {"SFTTrainer", *_ON_PAIRS}
# These sort the pairs of a batch, or take the mean over its tokens.
_NOT_BY_PAIR = {"aot", "aot_unpaired", "sft"}


def trainers_in(trainer: Any) -> list[str]:
    """The names of TRL's trainers that this one is, the most specific first."""
    bases = (base for base in type(trainer).__mro__ if base.__module__.startswith("trl."))
    return [base.__name__ for base in bases if base.__name__.lstrip("_") != "BaseTrainer"]


def compares_pairs(trainer: Any) -> bool:
    return not _ON_PAIRS.isdisjoint(trainers_in(trainer))


def check_supported(trainer: Any, args: Any) -> None:
    if others := [name for name in trainers_in(trainer) if name not in _SUPPORTED]:
        raise TypeError(
            f"TRL's {others[0]} makes batches of its own kind, so it cannot train on a loader; use it without "
            f"TrainerMixin, which works with {', '.join(sorted(_SUPPORTED))}"
        )
    if getattr(args, "precompute_ref_log_probs", False):
        raise ValueError("precompute_ref_log_probs reads a dataset, and a loader has none to add them to; turn it off")


def pair_loss(trainer: Any) -> tuple[str, Reduction | None]:
    """A name for the loss of a trainer that compares pairs, and its reduction."""
    others = sorted(_NOT_BY_PAIR.intersection(getattr(trainer, "loss_types", ())))
    return (f"loss_type={others[0]!r}", None) if others else (trainers_in(trainer)[0], "samples")


def pair_filter(trainer: Any) -> Callable[[Batch], Batch]:
    """A function that keeps what the trainer's own collator would give: it passes all else on to the model."""
    own = ["margin"] if "RewardTrainer" in trainers_in(trainer) else ["completion_mask"]
    return lambda batch: {key: batch[key] for key in ("input_ids", "attention_mask", *own) if key in batch}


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
