"""The kernels against attention with a dense mask, on a GPU too where there is one."""

import pytest
import torch

from snugbatch.integrations.transformers.tree_attention import Forest, attend

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

# A tree is the length of its root, then its subtrees.
FORESTS = {
    "samples": [(5,), (1,), (300,), (0,), (17,), (70,), (0,)],
    "trees": [(9, (3, (1,), (4,)), (20,), (1, (2,))), (1,), (1, (1,), (1,)), (0,)],
    "long": [(290, (270, (5,), (70,)), (2,), (130,)), (3, (300,), (40,))],
}


def nodes_of(trees, start=0):
    """The start, end and subtree's end of each node, depth first."""
    nodes = []
    for length, *children in trees:
        below = nodes_of(children, start + length)
        subtree_end = below[-1][1] if below else start + length
        nodes += [(start, start + length, subtree_end), *below]
        start = subtree_end
    return nodes


def forest_of(nodes):
    return Forest([0, *(end for _, end, _ in nodes)], [subtree_end for _, _, subtree_end in nodes])


def visible(nodes, window):
    ends = torch.tensor([subtree_end for start, end, subtree_end in nodes for _ in range(start, end)])
    places = torch.arange(len(ends))
    seen = (places <= places[:, None]) & (places[:, None] < ends)
    depths = seen.sum(1)
    return seen & (depths[:, None] - depths < (window or len(ends)))


def dense_twin(query, key, value, seen, scale):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value)


def errors(nodes, window, device, dtype, sizes=(16, 16)):
    """The relative errors of the output and of the three gradients."""
    torch.manual_seed(0)
    shapes = [(4, sizes[0]), (2, sizes[0]), (2, sizes[1]), (4, sizes[1])]
    *inputs, slope = (torch.randn(nodes[-1][1], *shape).to(dtype) for shape in shapes)
    ours = [each.to(device, copy=True).requires_grad_() for each in inputs]
    exact = [each.double().requires_grad_() for each in inputs]
    output, expected = attend(*ours, forest_of(nodes), 0.3, window), dense_twin(*exact, visible(nodes, window), 0.3)
    output.backward(slope.to(device))
    expected.backward(slope.double())
    pairs = [(output, expected), *((mine.grad, twin.grad) for mine, twin in zip(ours, exact, strict=True))]
    return [((mine.cpu() - twin).norm() / twin.norm()).item() for mine, twin in pairs]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("window", [None, 2, 11, 280])
@pytest.mark.parametrize("name", FORESTS)
def test_output_and_gradients_are_those_of_a_dense_mask(name, window, dtype, tolerance, device):
    assert all(error < tolerance for error in errors(nodes_of(FORESTS[name]), window, device, dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_heads_may_have_any_size_and_values_another(device):
    assert all(error < 1e-5 for error in errors(nodes_of(FORESTS["trees"]), None, device, torch.float32, (12, 6)))


@pytest.mark.parametrize("name", FORESTS)
def test_the_branches_for_cuda_show_each_query_its_keys(name):
    nodes = nodes_of(FORESTS[name])
    places, query_bounds, key_bounds, most_queries, most_keys = forest_of(nodes).branches("cpu")
    expected = visible(nodes, None)
    assert (places is None) == (name == "samples")
    places = torch.arange(len(expected)) if places is None else places
    seen = torch.zeros_like(expected)
    for branch in range(len(query_bounds) - 1):
        keys = places[key_bounds[branch] : key_bounds[branch + 1]]
        for query in range(query_bounds[branch], query_bounds[branch + 1]):
            seen[query, keys[: len(keys) - (query_bounds[branch + 1] - 1 - query)]] = True
    assert torch.equal(seen, expected)
    assert (most_queries, most_keys) == (query_bounds.diff().max(), key_bounds.diff().max())


def test_a_window_spares_the_keys_beyond_it():
    tiles = forest_of(nodes_of([(8000, (4000,), (4000,))])).tiles(512)
    scores = sum((tile.queries.stop - tile.queries.start) * (tile.keys.stop - tile.keys.start) for tile in tiles)
    assert scores < 1.6 * 16_000 * 512


def test_a_subtree_that_outlasts_its_parent_is_refused():
    with pytest.raises(ValueError, match="from 2 to 4, whose subtree ends at 6, fits no tree"):
        Forest([0, 2, 4, 6], [4, 6, 6])
