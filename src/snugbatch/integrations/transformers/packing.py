"""Finding out whether a model keeps packed documents apart, and giving it our attention where that is exact."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from snugbatch.core.types import Array, Batch
from snugbatch.integrations.transformers.attention import has_packed_attention, restore_attention, use_packed_attention
from snugbatch.integrations.transformers.logits import logits_at_targets
from snugbatch.integrations.transformers.models import (
    attention_of,
    key_filter,
    language_model_in,
    scores_by_token,
    takes_4d_mask,
    token_table_of,
)
from snugbatch.integrations.transformers.runs import run_of
from snugbatch.loading.loader import Loader
from snugbatch.loading.streaming.stream import Stream
from snugbatch.tokenizing.marks import IGNORED
from snugbatch.vision.family import KnownFamily, Shown
from snugbatch.vision.processors import KNOWN_FAMILIES

# Two rows of two documents each. The one that is watched comes second in the first row.
_LENGTHS = (5, 4, 3, 6)
_IMAGE = Image.linear_gradient("L").resize((192, 128)).convert("RGB")

# A shift within the row changes only the rounding, far less than this share of a logit even in half precision.
_SHIFT_TOLERANCE = 0.1

# A tree of three samples: the bounds of its nodes, the ends of their subtrees, and the places of each sample's tokens.
_NODE_BOUNDS, _SUBTREE_ENDS = (0, 4, 7, 9, 12, 16), (16, 7, 16, 12, 16)
_PATHS = (np.r_[0:7], np.r_[0:4, 7:12], np.r_[0:4, 7:9, 12:16])
# Rounding moves a trained model's gradients by less than this, in float32 (with TF32) and in half precision.
_FULL_TOLERANCE, _HALF_TOLERANCE = 0.03, 0.3
_FAILURES = (TypeError, ValueError, LookupError, RuntimeError)

NO_4D_MASK = 'FlashAttention cannot take a 4-D mask, and needs none; open the data without extras=["attention_mask"]'


class UncheckableError(TypeError):
    def __init__(self, model: Any, reason: str) -> None:
        super().__init__(f"cannot check whether {type(model).__name__} keeps packed documents apart: {reason}")


@dataclass(frozen=True)
class _Layout:
    """How the batches are made. With a `family` of vision-language models, each document has an image."""

    attention_mask: bool
    family: KnownFamily | None
    rows: int = 2
    seq_idx: bool = False
    shares: bool = False
    pairs: bool = False


def check_packing(
    model: Any, loader: Loader | Stream | None = None, *, attention_mask: bool = False, images: bool = True
) -> bool:
    """Whether `model` treats each document of a packed row as if it were alone. If not, a warning says what to do.

    It runs a few tiny batches with the keys and rows of the `loader`'s, and leaves the model as it was. If the model
    is sharded, all ranks must call this. After `use_packed_attention`, it also compares the logits and gradients of a
    small tree of samples with those of each sample alone.

    Without a loader, `attention_mask` adds the 4-D mask that `Tokens(path, extras=["attention_mask"])` gives. A
    vision-language model then gets the batches of a store that was built with `processor=`, or with `images=False`
    those of one built with `tokenizer=`.
    """
    own = _Layout(attention_mask, _family_of(model) if images else None)
    layouts = [own] if loader is None else _layouts_of(loader, model)
    if advice := _first_advice(model, layouts):
        warnings.warn(advice, stacklevel=2)
    elif any(one.attention_mask for one in layouts) and (dtype := _token_table(model).weight.dtype) != torch.float32:
        message = f"a batch's 4-D mask is float32, which CUDA's attention refuses for a model of {dtype}"
        warnings.warn(f"{message}; outside Trainer, give the model attention_mask.to(model.dtype)", stacklevel=2)
    return advice is None


def prepare_for_packing(model: Any, loaders: Iterable[Loader | Stream], *, also_unshared: bool) -> str | None:
    """Give the model packed attention for shared rows and, if that is faster and proves exact, `also_unshared` ones.

    Returns what is wrong with the loaders' packed batches for this model and what to do, or None if nothing is.
    """
    layouts = [layout for loader in loaders for layout in _layouts_of(loader, model)]
    if any(layout.shares for layout in layouts):
        use_packed_attention(model)
        if advice := _first_advice(model, layouts):
            restore_attention(model)
        return advice
    if also_unshared and attention_of(model) in ("sdpa", "eager") and not all(one.attention_mask for one in layouts):
        with suppress(TypeError, ValueError):
            use_packed_attention(model)
            if _first_advice(model, layouts) is None:
                return None
        restore_attention(model)
    return _first_advice(model, layouts)


def takes_logits_at_targets(model: Any) -> bool:
    """Whether the model gives the same loss from the logits at its targets alone. Some ignore `shift_labels`."""
    table = _token_table(model)
    ids = _distinct_ids(table.num_embeddings, 8, but=None)[None]
    batch = _tensors({"input_ids": ids, "labels": np.where(np.arange(8) % 3, IGNORED, ids)}, table.weight)
    with suppress(*_FAILURES, AttributeError), _leaving_no_trace(model):
        whole, spared = model(**batch), model(**logits_at_targets(batch))
        return bool(spared.logits.shape[1] == 2 and torch.isclose(spared.loss, whole.loss, rtol=0.01))
    return False


def _layouts_of(loader: Loader | Stream, model: Any) -> list[_Layout]:
    rows = 1 if all(strategy.rows == 1 for strategy in loader._strategies if strategy.packs) else 2
    return [
        _Layout(
            attention_mask="attention_mask" in batch and "node_bounds" not in batch,
            family=_family_of(model) if "pixel_values" in batch else None,
            rows=rows,
            seq_idx="seq_idx" in batch,
            shares=any(strategy.shares for strategy in loader._strategies),
            pairs="last_tokens" in batch,
        )
        for batch in run_of(loader).packed_examples()
        if "position_ids" in batch
    ]


def _first_advice(model: Any, layouts: Sequence[_Layout]) -> str | None:
    distinct = (layout for number, layout in enumerate(layouts) if layout not in layouts[:number])
    with scores_by_token(model) if any(layout.pairs for layout in layouts) else nullcontext():
        return next(filter(None, (_advice(model, layout) for layout in distinct)), None)


def _advice(model: Any, layout: _Layout) -> str | None:
    if layout.attention_mask and not takes_4d_mask(model):
        return NO_4D_MASK
    if has_packed_attention(model) and not layout.attention_mask:
        if fault := _tree_fault(model):
            return f"{type(model).__name__} is not exact with packed attention: {fault}"
    elif layout.shares:
        return "the samples of these batches share tokens; call use_packed_attention(model), or leave share=True out"
    masked = replace(layout, attention_mask=takes_4d_mask(model))
    remedies = {
        'open the data with extras=["attention_mask"], which this model heeds': masked,
        "build the store with processor= in place of tokenizer=": replace(layout, family=_family_of(model)),
        "give sb.Packed rows=1": replace(layout, rows=1),
    }
    if (fault := _fault(model, layout)) is None:
        return None
    fixes = [fix for fix, other in remedies.items() if other != layout and _fault(model, other) is None]
    if not fixes and _fault(model, replace(layout, seq_idx=True, rows=1)) is None:
        fixes = ['open the data with extras=["seq_idx"], under sb.Packed with rows=1']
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
    except _FAILURES as error:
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


def _tree_fault(model: Any) -> str | None:
    ids = _distinct_ids(_token_table(model).num_embeddings, _NODE_BOUNDS[-1], but=None)
    depths = np.zeros_like(ids)
    for path in _PATHS:
        depths[path] = np.arange(len(path))
    tree = {"input_ids": ids[None], "position_ids": depths[None]}
    tree |= {"node_bounds": np.array(_NODE_BOUNDS), "subtree_ends": np.array(_SUBTREE_ENDS)}
    fix = "use sb.Padded, or sb.Packed without share"
    for path in _PATHS:
        try:
            logits, gradient, tolerance = _logits_and_gradient(model, tree, path)
            *alone, _ = _logits_and_gradient(model, {"input_ids": ids[None, path]}, np.arange(len(path)))
        except _FAILURES as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return f"it fails on a tree of samples ({type(error).__name__}: {error})"
        if gradient.count_nonzero() > gradient[path].count_nonzero():
            return f"a sample's loss depends on another's tokens; {fix}"
        for name, actual, expected in zip(("logits", "gradients"), (logits, gradient[path]), alone, strict=True):
            if not (off := float((actual - expected).norm() / expected.norm().clamp(min=1e-30))) <= tolerance:
                return f"a sample's {name} in a tree differ by {off:.0%} from its own; {fix}"
    return None


def _logits_and_gradient(model: Any, batch: Batch, places: Array) -> tuple[Any, Any, float]:
    """The logits at these places, the gradient of a loss on them, and how far rounding may move either.

    The gradient is that of the row's embeddings. It passes through every layer, and leaves the weights' own alone.
    """
    table, probes, is_full = _token_table(model), [], all(one.dtype.itemsize >= 4 for one in model.parameters())

    def add_probe(module: Any, inputs: Any, embeddings: Any) -> Any:
        nonlocal is_full
        is_full &= not torch.is_autocast_enabled(embeddings.device.type)
        probes.append(torch.zeros_like(embeddings, requires_grad=True))
        return embeddings + probes[-1]

    with _leaving_no_trace(model), torch.enable_grad(), table.register_forward_hook(add_probe):
        for module in model.modules():
            module.training = hasattr(module, "is_causal")  # Attention then shows any dropout that it has.
        logits = model(**key_filter(model)(_tensors(batch, table.weight)), use_cache=False)["logits"][0, places].float()
        (gradient,) = torch.autograd.grad(logits.norm(), probes[0])
    return logits.detach(), gradient[0].float(), _FULL_TOLERANCE if is_full else _HALF_TOLERANCE


def _token_table(model: Any) -> Any:
    if (language_model := language_model_in(model)) is not None:
        return token_table_of(language_model)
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
    segments = (position_ids == 0).cumsum(1, dtype=np.int32) - 1
    if layout.seq_idx:
        batch["seq_idx"] = segments
    if layout.attention_mask:
        batch["attention_mask"] = np.tril(segments[:, None, :, None] == segments[:, None, None, :])
    return batch


def _tensors(batch: Batch, weight: Any) -> Batch:
    """On the weight's device. A mask of what is visible becomes one to add to the scores, in the weight's type."""
    device = "cpu" if weight.is_meta else weight.device  # The hooks of an offloaded model move its inputs.
    batch = {
        key: torch.from_numpy(value).to(device) if isinstance(value, np.ndarray) else value
        for key, value in batch.items()
    }
    if (visible := batch.get("attention_mask")) is not None:
        batch["attention_mask"] = torch.where(visible, 0.0, torch.finfo(weight.dtype).min).to(weight.dtype)
    return batch


def _logits(model: Any, batch: Batch) -> Any:
    with _leaving_no_trace(model):
        output = model(**key_filter(model)(batch))
    if isinstance(output, tuple):
        output = output[0]
    return (output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)).float()


@contextmanager
def _leaving_no_trace(model: Any) -> Iterator[None]:
    """For passes without dropout or gradients, which compile nothing and leave the weights sharded."""
    modes = {module: module.training for module in model.modules()}
    uncompiled = getattr(torch.compiler, "set_stance", nullcontext)  # since torch 2.6
    try:
        for module in modes:
            module.training = False  # `eval` may do more, such as swap kernels or merge adapters.
        with torch.no_grad(), uncompiled("force_eager"):
            yield
    except Exception:
        if hasattr(model, "reset_iter_state"):  # FSDP2 would take the next pass for a part of this one.
            model.reset_iter_state()
        raise
    finally:
        for module, training in modes.items():
            module.training = training
            if hasattr(module, "reshard"):  # An optimizer would otherwise be given FSDP2's gathered copies.
                module.reshard()
