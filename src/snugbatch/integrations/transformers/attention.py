"""Giving a transformers model attention that costs only what the samples of a packed batch cost.

A hook turns the batch's bounds into a `_TreeMask`. That travels through the model as its attention mask, takes on
each layer's window in our mask function, and is read by our attention function. Any other mask passes through both.
"""

import inspect
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from snugbatch.integrations.transformers.tree_attention import Forest, attend

_PREFIX = "snugbatch_over_"  # and the name of the model's earlier attention
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_SCORE_CHANGES = {"softcap": "caps its scores", "s_aux": "has sinks", "position_bias": "adds a bias to its scores"}


class UnsupportedAttentionError(ValueError):
    def __init__(self, config: Any, reason: str, fix: str = "use sb.Padded, or sb.Packed without share") -> None:
        super().__init__(f"packed attention cannot be exact for this {config.model_type} model: {reason}; {fix}")


@dataclass(frozen=True)
class _TreeMask:
    """Stands for a 4-D mask that is never built."""

    forest: Forest
    shape: tuple[int, int, int, int]
    window: int | None = None
    ndim = 4


def use_packed_attention(model: Any) -> None:
    """Make `model` attend within each sample of a packed batch, with no dense mask, on a CPU or with CUDA.

    Batches of `Packed(share=True)` need this. Batches that are not packed, as in `generate`, and those that bring a
    mask keep the attention that the model had, and so does a model that is saved. What cannot be computed exactly
    is a `ValueError`: here if the model's layers show it, and otherwise at the first packed batch.
    """
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"use_packed_attention takes a model of transformers, but {type(model).__name__} holds none")
    decoder = inner.get_decoder()
    if not isinstance(decoder, PreTrainedModel):
        decoder = inner.base_model
    if reason := _unfit_layers(inner, decoder):
        raise UnsupportedAttentionError(inner.config, reason)
    earlier = decoder.config._attn_implementation.removeprefix(_PREFIX)
    AttentionInterface.register(_PREFIX + earlier, partial(_attention, earlier))
    AttentionMaskInterface.register(_PREFIX + earlier, partial(_mask, earlier))
    _name_attention(decoder.config, _PREFIX + earlier)
    if _bounds_to_mask not in decoder._forward_pre_hooks.values():
        decoder.register_forward_pre_hook(_bounds_to_mask, with_kwargs=True)


def has_packed_attention(model: Any) -> bool:
    return any(name.startswith(_PREFIX) for _, name in _attentions_in(model))


def restore_attention(model: Any) -> None:
    """Undo `use_packed_attention`."""
    for config, name in _attentions_in(model):
        if name.startswith(_PREFIX):
            _name_attention(config, name.removeprefix(_PREFIX))


def _attentions_in(model: Any) -> list[tuple[Any, str]]:
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    return [(config, str(config._attn_implementation)) for config in configs]


def _unfit_layers(model: Any, decoder: Any) -> str | None:
    if model.config.is_encoder_decoder:
        return "it has an encoder and a decoder"
    if others := set(getattr(decoder.config, "layer_types", None) or ()) - _LAYER_TYPES:
        return f"it has layers of the type {min(others)}"
    if any(isinstance(module, torch.nn.Conv1d) for module in decoder.modules()):
        return "its recurrent or convolution layers would carry one sample into the next"
    if not decoder.is_backend_compatible():
        return "its attention cannot be replaced"
    return None


def _name_attention(config: Any, name: str) -> None:
    # set_attn_implementation would take a name with "flash" in it for a kernel to load. The key "" spares sub-models.
    config._attn_implementation = {"": name}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _bounds_to_mask(decoder: Any, arguments: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    mask, is_shared = inputs.get("attention_mask"), "node_bounds" in inputs
    bounds = inputs.get("node_bounds", inputs.get("cu_seq_lens_q"))
    if bounds is None or not decoder.config._attn_implementation.startswith(_PREFIX):
        if is_shared:
            raise ValueError("the model's attention was replaced, so call use_packed_attention(model) again")
        return None
    if torch.is_tensor(mask) or isinstance(mask, dict):
        if is_shared:
            raise ValueError("a batch whose samples share tokens takes no other attention_mask than its own")
        return None
    given = (*arguments, inputs.get("input_ids"), inputs.get("inputs_embeds"))
    tokens = next(each for each in given if each is not None)
    (rows, width), bounds = tokens.shape[:2], bounds.tolist()
    if (bounds[0], bounds[-1]) != (0, rows * width):
        raise ValueError(
            f"the batch's bounds run from {bounds[0]} to {bounds[-1]}, but the model got {rows} x {width} tokens; "
            "give it the batch whole"
        )
    forest = Forest(bounds, inputs["subtree_ends"].tolist() if is_shared else bounds[1:])
    return arguments, inputs | {"attention_mask": _TreeMask(forest, (rows, 1, width, width))}


def _mask(earlier: str, *, attention_mask: Any = None, **options: Any) -> Any:
    if not isinstance(attention_mask, _TreeMask):
        make = AttentionMaskInterface().get(earlier)
        return None if make is None else make(attention_mask=attention_mask, **options)
    config, window, (rows, _, width, _) = options["config"], options.get("local_size"), attention_mask.shape
    if options["kv_length"] != width:
        raise UnsupportedAttentionError(config, "it has cached keys", "give a packed batch no cache")
    if options.get("use_vmap") or not _is_causal(options["mask_function"], rows, width, window, options["device"]):
        raise UnsupportedAttentionError(config, "its mask is not causal, with or without a sliding window")
    return replace(attention_mask, window=window)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _is_causal(sees: Any, rows: int, width: int, window: int | None, device: Any) -> bool:
    """Whether, by the model's own rule, each token sees the first of its window and not the token after itself."""
    row, places = torch.arange(rows, device=device)[:, None], torch.arange(width, device=device)
    first = (places - (window or width) + 1).clamp(min=0)
    return bool(sees(row, 0, places, first).all() & ~sees(row, 0, places[:-1], places[1:]).any())


def _attention(earlier: str, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    config = module.config
    if not isinstance(attention_mask, _TreeMask):
        if "node_bounds" in options:
            raise UnsupportedAttentionError(config, "its layers do not get the mask that it is given")
        return _earlier_attention(earlier, module, query, key, value, attention_mask, **options)
    if dropout := options.get("dropout"):
        raise UnsupportedAttentionError(config, f"its attention has a dropout of {dropout}", "load it with that at 0")
    for name, change in _SCORE_CHANGES.items():
        if options.get(name) is not None:
            raise UnsupportedAttentionError(config, f"its attention {change}")
    rows, _, width, size = query.shape
    flat = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    output = _attend(*flat, attention_mask.forest, options.get("scaling") or size**-0.5, attention_mask.window)
    return output.unflatten(0, (rows, width)), None


def _earlier_attention(earlier: str, module: Any, *inputs: Any, **options: Any) -> Any:
    # Eager attention is not registered: each model's file has its own.
    function = AttentionInterface().get(earlier) or vars(inspect.getmodule(type(module)))["eager_attention_forward"]
    _name_attention(module.config, earlier)  # FlashAttention finds its kernel by this name.
    try:
        return function(module, *inputs, **options)
    finally:
        _name_attention(module.config, _PREFIX + earlier)


_attend = torch.compiler.disable(attend)  # Its calls differ from batch to batch.
