"""Looking into a model, which may be one of transformers', a wrapper around one, or any torch module."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from accelerate.utils import extract_model_from_parallel

from snugbatch.core.types import Batch


def key_filter(model: Any, *, keep: Collection[str] = (), named_only: bool = False) -> Callable[[Batch], Batch]:
    """A function that drops the keys of a batch that the model's `forward` has no parameter for."""
    parameters = inspect.signature(model.forward).parameters
    takes_any = not named_only and any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return lambda batch: {key: value for key, value in batch.items() if takes_any or key in parameters or key in keep}


def language_model_in(model: Any) -> Any:
    """The outermost module that says which is its table of token embeddings, or None."""
    return next((module for module in model.modules() if token_table_of(module) is not None), None)


def token_table_of(module: Any) -> Any:
    """The table that a module names as its input embeddings, within any adapter that wraps it, or None."""
    with suppress(AttributeError, NotImplementedError):
        return next((part for part in module.get_input_embeddings().modules() if hasattr(part, "num_embeddings")), None)
    return None


def attention_of(model: Any) -> str:
    """transformers' name for the attention of the model's text, or "" for any other model."""
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "get_text_config"):
            return str(module.config.get_text_config()._attn_implementation)
    return ""


def takes_4d_mask(model: Any) -> bool:
    """FlashAttention reads any mask as one of padding. It indexes out of bounds then, which ends a CUDA context."""
    return "flash" not in attention_of(model)


@contextmanager
def scores_by_token(model: Any) -> Iterator[None]:
    """Within the block, a decoder that scores each row gives the score of every token as its logits."""
    if (head := getattr(unwrapped(model), "score", None)) is None:
        yield
        return
    scores: list[Any] = []
    with (
        head.register_forward_hook(lambda _, inputs, output: scores.append(output)),
        # First, since a sharded model's own hook must see the tensor that the backward pass starts from.
        model.register_forward_hook(lambda _, inputs, output: setattr(output, "logits", scores.pop()), prepend=True),
    ):
        yield


def unwrapped(model: Any) -> Any:
    """The model within DDP, FSDP, torch.compile or PEFT, none of which changes its loss."""
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model
