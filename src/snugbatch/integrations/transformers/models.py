"""Looking into a model, which may be one of transformers', a wrapper around one, or any torch module."""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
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


def takes_4d_mask(model: Any) -> bool:
    """FlashAttention reads any mask as one of padding. It indexes out of bounds then, which ends a CUDA context."""
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "get_text_config"):
            return "flash" not in str(module.config.get_text_config()._attn_implementation)
    return True


def unwrapped(model: Any) -> Any:
    """The model within DDP, FSDP, torch.compile or PEFT, none of which changes its loss."""
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model
