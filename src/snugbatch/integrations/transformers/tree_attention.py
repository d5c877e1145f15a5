"""Causal attention within the trees of packed rows, at the cost of what each token may see.

Rows are flattened, and hold trees of nodes depth first. A token sees its node up to itself, and its node's ancestors.
A sample that shares nothing is a tree of one node. This file alone calls PyTorch's private kernels: the public
function neither takes the bounds of samples nor gives the log-sum-exp by which partial results are merged.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_WINDOWED_QUERIES = 256  # in one call on the CPU, where a window takes a mask
_CAUSAL_FROM_BOTTOM_RIGHT = 2


class Node(NamedTuple):
    start: int
    end: int
    subtree_end: int
    depth: int  # of its first token


class Tile(NamedTuple):
    """One call of the CPU's kernel. It is causal from the first query and key on, unless it has a window."""

    queries: slice
    keys: slice
    window: int | None = None


class Branches(NamedTuple):
    """A sequence for each leaf. Its keys are the path from the root; its queries, those that no earlier leaf took."""

    key_places: Tensor | None  # None if nothing is shared, so that the keys are in place
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int


class Forest:
    """The trees of one batch, and what every layer needs to know of them."""

    def __init__(self, bounds: Sequence[int], subtree_ends: Sequence[int]) -> None:
        self._nodes: list[Node] = []
        self._paths: list[list[Node]] = []  # from the root to each leaf
        self._tiles: dict[int | None, list[Tile]] = {}
        self._branches: dict[Any, Branches] = {}
        path: list[Node] = []
        for start, end, subtree_end in zip(bounds[:-1], bounds[1:], subtree_ends, strict=True):
            if start == end:
                continue
            path = [node for node in path if node.subtree_end > start]
            if not start < end <= subtree_end <= (path[-1].subtree_end if path else bounds[-1]):
                raise ValueError(f"the node from {start} to {end}, whose subtree ends at {subtree_end}, fits no tree")
            path.append(Node(start, end, subtree_end, sum(node.end - node.start for node in path)))
            self._nodes.append(path[-1])
            if end == subtree_end:
                self._paths.append(path)

    def branches(self, device: Any) -> Branches:
        if device not in self._branches:
            self._branches[device] = self._branches_on(device)
        return self._branches[device]

    def tiles(self, window: int | None) -> list[Tile]:
        if window not in self._tiles:
            self._tiles[window] = [tile for node in self._nodes for tile in self._tiles_of(node, window)]
        return self._tiles[window]

    def mask(self, tile: Tile, dtype: Any) -> Tensor | None:
        """What to add to the tile's scores. It is finite, since a query may see none of the tile's keys."""
        if tile.window is None:
            return None
        distances = self._depths[tile.queries, None] - self._depths[tile.keys]
        return ((distances < 0) | (distances >= tile.window)).to(dtype) * torch.finfo(dtype).min

    @cached_property
    def _depths(self) -> Tensor:
        return torch.cat([torch.arange(node.end - node.start) + node.depth for node in self._nodes])

    def _branches_on(self, device: Any) -> Branches:
        leaves = [path[-1] for path in self._paths]
        query_bounds = torch.tensor([0, *(leaf.end for leaf in leaves)], dtype=torch.int32)
        lengths = [leaf.depth + leaf.end - leaf.start for leaf in leaves]
        key_bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        places = None
        if len(leaves) < len(self._nodes):
            places = torch.cat([torch.arange(node.start, node.end) for path in self._paths for node in path]).to(device)
        return Branches(places, query_bounds.to(device), key_bounds, int(query_bounds.diff().max()), max(lengths))

    def _tiles_of(self, node: Node, window: int | None) -> Iterator[Tile]:
        """A node's keys meet the queries of its subtree, which are one stretch."""
        if window is None or self._depths[node.start : node.subtree_end].max() - node.depth < window:
            yield Tile(slice(node.start, node.subtree_end), slice(node.start, node.end))
            return
        for start in range(node.start, node.subtree_end, _WINDOWED_QUERIES):
            queries = slice(start, min(start + _WINDOWED_QUERIES, node.subtree_end))
            out_of_sight = max(int(self._depths[queries].min()) - window + 1 - node.depth, 0)
            keys = slice(node.start + out_of_sight, min(node.end, queries.stop))
            if keys.start < keys.stop:
                yield Tile(queries, keys, window)


def attend(query: Tensor, key: Tensor, value: Tensor, forest: Forest, scale: float, window: int | None) -> Tensor:
    """Attention over tensors of `[tokens, heads, size]`. With a `window`, a token sees so many, itself included."""
    device, value_size = query.device.type, value.shape[-1]
    if device not in ("cpu", "cuda"):
        raise ValueError(f"packed attention runs on a CPU or with CUDA, but the model is on {query.device}")
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    size = -(-max(query.shape[-1], value_size) // 8) * 8  # The kernels want one size of head, a multiple of 8.
    query, key, value = (_widened(each.to(dtype), size) for each in (query, key, value))
    if device == "cuda":
        output = _by_branches(query, key, value, forest.branches(query.device), scale, window)
    else:
        key, value = (_for_each_head(each, query) for each in (key, value))
        output = _ByTiles.apply(query, key, value, forest, scale, window)
    return output[..., :value_size]


def _widened(heads: Tensor, size: int) -> Tensor:
    return heads if heads.shape[-1] == size and heads.stride(-1) == 1 else pad(heads, (0, size - heads.shape[-1]))


def _for_each_head(grouped: Tensor, query: Tensor) -> Tensor:
    return grouped[:, :, None].expand(-1, -1, query.shape[1] // grouped.shape[1], -1).flatten(1, 2)


def _by_branches(
    query: Tensor, key: Tensor, value: Tensor, branches: Branches, scale: float, window: int | None
) -> Tensor:
    """One call of a variable-length CUDA kernel, with shared keys and values copied for each branch."""
    places, *bounds = branches
    if places is not None:
        # By way of float32, in which the gradients of a key's many copies are then summed.
        key, value = (each.float().index_select(0, places).to(each.dtype) for each in (key, value))
    query, key, value = (each.contiguous() for each in (query, key, value))
    if query.dtype.itemsize == 2 and query.shape[-1] <= 256 and torch.cuda.get_device_capability(query.device)[0] >= 8:
        sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        return torch.ops.aten._flash_attention_forward(
            query, key, value, *bounds, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scale, **sides
        )[0]
    inputs = (query[None], _for_each_head(key, query)[None], _for_each_head(value, query)[None])
    options = {"dropout_p": 0.0, "custom_mask_type": _CAUSAL_FROM_BOTTOM_RIGHT, "scale": scale, "window_size": window}
    return _Efficient.apply(*inputs, bounds, options)[0]


class _Efficient(torch.autograd.Function):  # type: ignore[misc]
    """The kernel for float32 and older GPUs. PyTorch's own derivative of it leaves out the window."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, bounds: Any, options: Any) -> Tensor:
        output, log_sum, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
            query, key, value, None, *bounds, compute_log_sumexp=True, **options
        )
        context.save_for_backward(query, key, value, output, log_sum)
        context.settings = bounds, options | {"philox_seed": seed, "philox_offset": offset, "bias_requires_grad": False}
        return output

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, output, log_sum), (bounds, options) = context.saved_tensors, context.settings
        gradients = torch.ops.aten._efficient_attention_backward(
            output_gradient.contiguous(), *inputs, None, output, *bounds, log_sum, **options
        )
        return *gradients[:3], None, None


class _ByTiles(torch.autograd.Function):  # type: ignore[misc]
    """A call of the CPU's kernel for each tile, with the results merged by their log-sum-exp.

    Given the merged output and log-sum-exp, the kernel's own backward pass yields a tile's part of each gradient.
    """

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, forest: Forest, scale: float, window: int | None
    ) -> Tensor:
        output = _accumulator(query)
        log_sum = output.new_full(query.shape[:2], -torch.inf)
        for tile in forest.tiles(window):
            part, part_log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *_stretches(tile.queries, query),
                *_stretches(tile.keys, key, value),
                is_causal=tile.window is None,
                attn_mask=forest.mask(tile, query.dtype),
                scale=scale,
            )
            merged, merged_log_sum = _stretches(tile.queries, output, log_sum)
            merged_log_sum.copy_(torch.logaddexp(merged_log_sum, part_log_sum))
            merged.lerp_(part.to(merged.dtype), (part_log_sum - merged_log_sum).exp()[..., None])
        output = output.to(query.dtype)
        context.save_for_backward(query, key, value, output, log_sum)
        context.settings = forest, scale, window
        return output

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sum = context.saved_tensors
        forest, scale, window = context.settings
        gradients = [_accumulator(each) for each in (query, key, value)]
        for tile in forest.tiles(window):
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *_stretches(tile.queries, output_gradient, query),
                *_stretches(tile.keys, key, value),
                *_stretches(tile.queries, output, log_sum),
                dropout_p=0.0,
                is_causal=tile.window is None,
                attn_mask=forest.mask(tile, query.dtype),
                scale=scale,
            )
            for gradient, tokens, part in zip(gradients, (tile.queries, tile.keys, tile.keys), parts, strict=True):
                gradient[tokens].add_(part[0].transpose(0, 1))
        return *(gradient.to(query.dtype) for gradient in gradients), None, None, None


def _accumulator(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _stretches(tokens: slice, *tensors: Tensor) -> list[Tensor]:
    """Views of these tokens, as `[1, heads, tokens, ...]`."""
    return [tensor[None, tokens].transpose(1, 2) for tensor in tensors]
