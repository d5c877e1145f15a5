"""Looking into a model, which may be one of transformers', a wrapper around one, or any torch module."""

import inspect
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from snugbatch.core.types import Batch


def accepted_by(model: Any, batch: Batch, *, keep: Collection[str] = ()) -> Batch:
    """The batch without the keys that the model's `forward` has no parameter for."""
    parameters = inspect.signature(model.forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return batch
    return {key: value for key, value in batch.items() if key in parameters or key in keep}


def language_model_in(model: Any) -> Any:
    """The outermost module that says which is its table of token embeddings, or None."""
    for module in model.modules():
        with suppress(AttributeError, NotImplementedError):
            if hasattr(module.get_input_embeddings(), "num_embeddings"):
                return module
    return None
