"""How the usual losses reduce a batch."""

import re
from typing import Any

from snugbatch.core.problems import warn
from snugbatch.integrations.transformers import trl
from snugbatch.integrations.transformers.models import unwrapped
from snugbatch.integrations.weighing import Reduction

_OVER_TOKENS = re.compile(r"(ForCausalLM|LMHeadModel|ForMaskedLM|ForConditionalGeneration|ForTokenClassification)$")
_CLASSIFIER = re.compile(r"For((Sequence|Image|Audio|Video)Classification|MultipleChoice)$")
_LIBRARIES = ("snugbatch.", "transformers.", "trl.")


def known_reduction(trainer: Any) -> Reduction | None:
    """That of the loss that this trainer computes. If it cannot be known, None and a warning."""
    model = unwrapped(trainer.model)
    if own := own_loss(trainer):
        source, reduction = own, None
    elif trl.compares_pairs(trainer):
        source, reduction = trl.pair_loss(trainer)
    elif trainer.compute_loss_func is not None:
        source, reduction = "compute_loss_func", None
    else:
        source, reduction = type(model).__name__, _reduction_of(model)
    if reduction is None:
        warn(
            f"snugbatch does not know how the loss of {source} reduces a batch, so it may weigh batches of unequal "
            'size wrongly; pass loss_reduction="tokens" for a mean over the labels other than -100, "samples" for a '
            'mean over samples, or "sum"'
        )
    return reduction


def own_loss(trainer: Any) -> str | None:
    """The name of the user's own `compute_loss`, if the trainer has one."""
    overriding = (base for base in type(trainer).__mro__ if "compute_loss" in vars(base))
    return next(
        (f"{base.__name__}.compute_loss" for base in overriding if not base.__module__.startswith(_LIBRARIES)), None
    )


def shifts_labels(model: Any) -> bool:
    """Whether the first label of a row is no target."""
    model = unwrapped(model)
    is_causal = hasattr(model, "can_generate") and model.can_generate() and not head_of(model).endswith("ForMaskedLM")
    return is_causal and not model.config.is_encoder_decoder


def head_of(model: Any) -> str:
    """The name of the class whose `forward` computes the loss."""
    owner = next(base for base in type(model).__mro__ if "forward" in vars(base)).__name__
    return owner.removeprefix("Generic")


def _reduction_of(model: Any) -> Reduction | None:
    head, config = head_of(model), getattr(model, "config", None)
    if not hasattr(config, "is_encoder_decoder"):
        return None
    if head.endswith("ForCTC"):
        return {"sum": "sum", "mean": "samples"}.get(getattr(config, "ctc_loss_reduction", ""))  # type: ignore[return-value]
    if _CLASSIFIER.search(head):
        # A class is a target like a token: -100 is passed over, on a filler too.
        problem = config.problem_type or ("regression" if config.num_labels == 1 else None)  # type: ignore[union-attr]
        return "samples" if problem in ("regression", "multi_label_classification") else "tokens"
    return "tokens" if _OVER_TOKENS.search(head) or head.endswith(("MTModel", "EncoderDecoderModel")) else None
