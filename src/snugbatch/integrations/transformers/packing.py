"""Finding out whether a model keeps packed documents apart."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from snugbatch.core.types import Batch
from snugbatch.integrations.transformers.models import key_filter, language_model_in

# Two rows of two documents each. The one that is watched comes second in the first row.
_LENGTHS = (5, 4, 3, 6)
_WATCHED = slice(5, 9)

# A shift within the row changes only the rounding, far less than this share of a logit even in half precision.
_SHIFT_TOLERANCE = 0.1


class UncheckableError(TypeError):
    def __init__(self, model: Any, reason: str) -> None:
        super().__init__(f"cannot check whether {type(model).__name__} keeps packed documents apart: {reason}")


def check_packing(model: Any, *, attention_mask: bool = False) -> bool:
    """Whether `model` treats each document of a packed row as if it were alone. If not, a warning says what to do.

    It runs a few tiny batches and leaves the model as it was. `attention_mask` adds the 4-D mask that
    `Tokens(path, extras=["attention_mask"])` gives.
    """
    advice = packing_advice(model, attention_mask=attention_mask)
    if advice:
        warnings.warn(advice, stacklevel=2)
    return advice is None


def packing_advice(model: Any, *, attention_mask: bool) -> str | None:
    """What is wrong with packed batches for this model and what to do, or None if nothing is."""
    with _evaluating(model):
        fault = _fault(model, attention_mask)
        if fault is None:
            return None
        fix = "use sb.Padded in place of sb.Packed"
        if not attention_mask and _fault(model, attention_mask=True) is None:
            fix += ', or open the data with extras=["attention_mask"], which this model heeds'
    return f"{type(model).__name__} does not keep packed documents apart: {fault}; {fix}"


def _fault(model: Any, attention_mask: bool) -> str | None:
    embeddings = _token_table(model)
    ids = _distinct_ids(embeddings.num_embeddings, 2 * sum(_LENGTHS)).to(embeddings.weight.device)
    plain, others = (part.split(_LENGTHS) for part in ids.chunk(2))

    def watched(changed: int | None) -> Any:
        documents = [others[i] if i == changed else document for i, document in enumerate(plain)]
        return _logits(model, _packed(documents, attention_mask, embeddings.weight.dtype))[0, _WATCHED]

    try:
        alone = _logits(model, {"input_ids": plain[1][None], "use_cache": False})[0]
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise UncheckableError(model, f"it gives no logits for input_ids alone ({error!r})") from error
    try:
        packed, after_another, beside_another = watched(None), watched(0), watched(2)
    except (TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return f"it fails on a packed batch ({type(error).__name__}: {error})"

    # Another row cannot leak, so its effect is the rounding noise, as when experts are routed other tokens.
    noise = (beside_another - packed).abs().max()
    if (after_another - packed).abs().max() > max(8 * noise, 1e-5 * packed.abs().max()):
        return "a document's logits leak from the one before it in the row"
    if (packed - alone).abs().mean() > _SHIFT_TOLERANCE * alone.abs().mean():
        return "a document's logits depend on its place in the row, so position_ids are ignored"
    return None


def _token_table(model: Any) -> Any:
    if (language_model := language_model_in(model)) is not None:
        return language_model.get_input_embeddings()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            return module
    raise UncheckableError(model, "it has no table of embeddings")


def _distinct_ids(vocabulary: int, number: int) -> Any:
    """From the middle of the vocabulary, since special tokens lie at its ends."""
    return (vocabulary // 3 + torch.arange(number)) % vocabulary


def _packed(documents: Sequence[Any], attention_mask: bool, dtype: Any) -> Batch:
    """The keys that `Tokens` gives."""
    input_ids = torch.cat(list(documents)).view(2, -1)
    position_ids = torch.cat([torch.arange(length) for length in _LENGTHS]).view(2, -1).to(input_ids.device)
    boundaries = torch.tensor([0, *_LENGTHS]).cumsum(0).to(input_ids.device, torch.int32)
    batch = {"input_ids": input_ids, "position_ids": position_ids, "use_cache": False}
    batch |= {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries}
    batch |= {"max_length_q": max(_LENGTHS), "max_length_k": max(_LENGTHS)}
    if attention_mask:
        segments = (position_ids == 0).cumsum(1)
        visible = (segments[:, None, :, None] == segments[:, None, None, :]).tril()
        batch["attention_mask"] = torch.where(visible, 0.0, torch.finfo(dtype).min).to(dtype)
    return batch


def _logits(model: Any, batch: Batch) -> Any:
    output = model(**key_filter(model)(batch))
    if isinstance(output, tuple):
        output = output[0]
    return (output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)).float()


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
