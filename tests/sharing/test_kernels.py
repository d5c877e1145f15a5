import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.core.ragged import Ragged
from snugbatch.fields.prefixes import prefix_columns
from snugbatch.fields.trees import check_shared, cut_into_nodes
from snugbatch.planning.ordering import Shuffler
from snugbatch.planning.packing.trees import depth_first, shared_rows
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.sequences import Prefixes, Sequences
from tests.sharing import twins

ADDED = [2]
RUNS = st.lists(st.sampled_from([[~0] * 9, [~1] * 20, [~2], [~2, ~0] * 12, [1]]), min_size=1, max_size=6)
SAMPLES = st.lists(RUNS.map(lambda runs: [token for run in runs for token in run]), min_size=1, max_size=90)


def chains_of(samples):
    hashes, depths = prefix_columns(Ragged.from_rows(samples, np.int64), ADDED).values()
    return [list(zip(own.tolist(), deep.tolist(), strict=True)) for own, deep in zip(hashes, depths, strict=True)]


def pieces_of(samples):
    hashes, depths = prefix_columns(Ragged.from_rows(samples, np.int64), ADDED).values()
    bounds = np.column_stack([hashes.offsets[:-1], hashes.offsets[1:]])
    prefixes = Prefixes(bounds, hashes.values, depths.values.astype(np.int32))
    return Pieces(np.array([[len(sample)] for sample in samples], np.int32), sequences=Sequences(prefixes))


@given(SAMPLES)
def test_starts_have_equal_hashes_just_if_they_are_equal(samples):
    named = set()
    for sample, chain in zip(samples, chains_of(samples), strict=True):
        assert [depth for _, depth in chain] == twins.prefix_depths(sample, ADDED)
        named |= {(own, tuple(sample[:depth])) for own, depth in chain}
    assert len(named) == len({own for own, _ in named}) == len({start for _, start in named})


@given(SAMPLES, st.integers(0, 3))
def test_the_order_is_depth_first(samples, seed):
    chains = chains_of(samples)
    order, common = depth_first(pieces_of(samples), None, Shuffler(seed, 0, shuffle=True))
    assert sorted(order) == list(range(len(samples)))
    for first, one in enumerate(order):
        expected = [twins.common_depth(chains[one], chains[other]) for other in order[first + 1 :]]
        assert np.minimum.accumulate(common[first + 1 :]).tolist() == expected


@given(SAMPLES, st.integers(150, 700))
def test_rows_are_filled_as_by_the_twin(samples, capacity):
    pieces, shuffler = pieces_of(samples), Shuffler(0, 0, shuffle=True)
    order, common = depth_first(pieces, None, shuffler)
    rows, shared = shared_rows(pieces, None, capacity, shuffler)
    found = [[(piece, shared[piece]) for piece in row] for row in np.split(rows.entries, rows.offsets[1:-1])]
    expected = twins.fill_rows([len(samples[piece]) for piece in order], common.tolist(), capacity)
    assert found == [[(order[place], depth) for place, depth in row] for row in expected]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 4)), min_size=1, max_size=20))
def test_each_token_sees_its_own_sequence(stretches):
    paths, depths, bounds = [[]], [], [0]
    for depth, length in stretches:
        depths.append(min(depth, len(paths[-1])))
        bounds.append(bounds[-1] + length)
        paths.append(paths[-1][: depths[-1]] + list(range(*bounds[-2:])))
    positions = np.concatenate([np.arange(length) for _, length in stretches])
    nodes, ends = cut_into_nodes(np.array(bounds, np.int32), np.array(depths), positions)
    batch = {"input_ids": positions, "node_bounds": nodes, "subtree_ends": ends}
    for path in paths:
        assert positions[path].tolist() == list(range(len(path)))
        assert all(twins.seen_by(batch, place).tolist() == path[: depth + 1] for depth, place in enumerate(path))


@given(st.lists(st.lists(st.sampled_from([~0, ~0, ~0, ~1, 0]), max_size=4), min_size=2, max_size=2), st.integers(1, 3))
def test_only_equal_tokens_without_loss_pass_for_shared(two, depth):
    pieces, shared = Ragged.from_rows(two, np.int64), np.array([0, depth])
    if two[0][:depth] == two[1][:depth] and all(len(one) > depth and max(one[: depth + 1]) < 0 for one in two):
        check_shared(pieces, shared)
    else:
        with pytest.raises(sb.DataError, match=f"entry 1 of this batch was planned to share {depth} tokens"):
            check_shared(pieces, shared)
