"""Finding out whether a model keeps packed documents apart."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from snugbatch.core.types import Array, Batch
from snugbatch.integrations.transformers.models import key_filter, language_model_in
from snugbatch.vision.family import KnownFamily, Shown
from snugbatch.vision.processors import KNOWN_FAMILIES

# Two rows of two documents each. The one that is watched comes second in the first row.
_LENGTHS = (5, 4, 3, 6)
_IMAGE = Image.linear_gradient("L").resize((192, 128)).convert("RGB")

# A shift within the row changes only the rounding, far less than this share of a logit even in half precision.
_SHIFT_TOLERANCE = 0.1


class UncheckableError(TypeError):
    def __init__(self, model: Any, reason: str) -> None:
        super().__init__(f"cannot check whether {type(model).__name__} keeps packed documents apart: {reason}")


@dataclass(frozen=True)
class _Layout:
    """How the batches are made. With a `family` of vision-language models, each document has an image."""

    attention_mask: bool
    family: KnownFamily | None
    rows: int


def check_packing(model: Any, *, attention_mask: bool = False, images: bool = True) -> bool:
    """Whether `model` treats each document of a packed row as if it were alone. If not, a warning says what to do.

    It runs a few tiny batches and leaves the model as it was. `attention_mask` adds the 4-D mask that
    `Tokens(path, extras=["attention_mask"])` gives. A vision-language model gets the batches of a store that was built
    with `processor=`, or with `images=False` those of one built with `tokenizer=`.
    """
    advice = packing_advice(model, attention_mask=attention_mask, images=images)
    if advice:
        warnings.warn(advice, stacklevel=2)
    elif attention_mask and (dtype := _token_table(model).weight.dtype) != torch.float32:
        message = f"a batch's 4-D mask is float32, which CUDA's attention refuses for a model of {dtype}"
        warnings.warn(f"{message}; outside Trainer, give the model attention_mask.to(model.dtype)", stacklevel=2)
    return advice is None


def packing_advice(model: Any, *, attention_mask: bool, images: bool = False, one_row: bool = False) -> str | None:
    """What is wrong with packed batches for this model and what to do, or None if nothing is."""
    family = _family_of(model)
    layout = _Layout(attention_mask, family if images else None, rows=1 if one_row else 2)
    remedies = {
        'open the data with extras=["attention_mask"], which this model heeds': replace(layout, attention_mask=True),
        "build the store with processor= in place of tokenizer=": replace(layout, family=family),
        "give sb.Packed rows=1": replace(layout, rows=1) if layout.family else layout,
    }
    with _evaluating(model):
        if (fault := _fault(model, layout)) is None:
            return None
        fixes = [fix for fix, other in remedies.items() if other != layout and _fault(model, other) is None]
    fix = ", or ".join(["use sb.Padded in place of sb.Packed", *fixes])
    return f"{type(model).__name__} does not keep packed documents apart: {fault}; {fix}"


def _fault(model: Any, layout: _Layout) -> str | None:
    embeddings, family = _token_table(model), layout.family
    ids = _distinct_ids(embeddings.num_embeddings, 2 * sum(_LENGTHS), but=family.token_id if family else None)
    plain, others = (np.split(half, np.cumsum(_LENGTHS[:-1])) for half in np.split(ids, 2))
    if family is not None:
        image = [family.token_id] * family.expansion(_IMAGE.size)[1]
        plain, others = ([np.insert(document, 2, image) for document in each] for each in (plain, others))

    def logits(batch: Batch, documents_in_a_row: int) -> Any:
        if family is not None:
            family.add_images(batch, [Shown([_IMAGE] * documents_in_a_row)] * len(batch["input_ids"]))
        return _logits(model, _tensors(batch, embeddings.weight))[0]

    def watched(changed: int | None) -> Any:
        documents = [others[i] if i == changed else document for i, document in enumerate(plain)]
        return logits(_packed(documents, layout), len(plain) // layout.rows)[len(plain[0]) :][: len(plain[1])]

    try:
        alone = logits({"input_ids": plain[1][None], "use_cache": False}, 1)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise UncheckableError(model, f"it gives no logits for input_ids alone ({error!r})") from error
    try:
        packed, after_another, beside_another = watched(None), watched(0), watched(2)
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return f"it fails on a packed batch ({type(error).__name__}: {error})"

    # What comes later cannot leak, so its effect is the rounding noise, as when experts are routed other tokens.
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


def _family_of(model: Any) -> KnownFamily | None:
    config = getattr(language_model_in(model), "config", None)
    if getattr(config, "vision_config", None) is None:
        return None
    return next(filter(None, (known.of_config(config) for known in KNOWN_FAMILIES)), None)


def _distinct_ids(vocabulary: int, number: int, *, but: int | None) -> Array:
    """From the middle of the vocabulary, since special tokens lie at its ends."""
    ids = np.roll(np.arange(vocabulary), -(vocabulary // 3))
    return np.resize(ids[ids != but], number)


def _packed(documents: Sequence[Array], layout: _Layout) -> Batch:
    """The keys that `Tokens` gives."""
    lengths = [len(document) for document in documents]
    position_ids = np.concatenate([np.arange(length) for length in lengths]).reshape(layout.rows, -1)
    boundaries = np.cumsum([0, *lengths], dtype=np.int32)
    batch: Batch = {"input_ids": np.concatenate(documents).reshape(layout.rows, -1), "position_ids": position_ids}
    batch |= {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries, "use_cache": False}
    batch |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    if layout.attention_mask:
        segments = (position_ids == 0).cumsum(1)
        batch["attention_mask"] = np.tril(segments[:, None, :, None] == segments[:, None, None, :])
    return batch


def _tensors(batch: Batch, weight: Any) -> Batch:
    """On the weight's device. A mask of what is visible becomes one to add to the scores, in the weight's type."""
    batch = {
        key: torch.from_numpy(value).to(weight.device) if isinstance(value, np.ndarray) else value
        for key, value in batch.items()
    }
    if (visible := batch.get("attention_mask")) is not None:
        batch["attention_mask"] = torch.where(visible, 0.0, torch.finfo(weight.dtype).min).to(weight.dtype)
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
