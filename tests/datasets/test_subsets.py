import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb


def numbers(length):
    return sb.wrap(range(length), np.arange(length) + 1, lambda samples, batch: {"samples": samples})


@given(st.integers(0, 200), st.floats(0, 1), st.integers(0, 5))
def test_a_split_keeps_each_sample_on_exactly_one_side(length, share, seed):
    train, held_out = numbers(length).split(share, seed=seed)
    assert sorted([*train, *held_out]) == list(range(length))
    assert abs(len(held_out) - share * length) <= 1
    assert list(held_out) == list(numbers(length).split(share, seed=seed)[1])
    if length > 1 and 0 < share < 1:
        assert len(train)
        assert len(held_out)


def test_a_split_follows_its_seed_and_may_be_a_count():
    first, second = (numbers(100).split(10, seed=seed)[1] for seed in (0, 1))
    assert len(first) == len(second) == 10
    assert list(first) != list(second)
    assert first.fingerprint != second.fingerprint


def test_selections_compose_and_collate_their_own_samples():
    data = numbers(10).select([9, 3, -2, 3]).select(np.array([True, False, True, True]))
    assert (list(data), data.sizes().tolist()) == ([9, 8, 3], [10, 9, 4])
    assert sorted(sb.Loader(data, sb.Padded(100), workers=0)[0]["samples"]) == [3, 8, 9]


@pytest.mark.parametrize(
    ("indices", "error"), [([3], IndexError), ([0.5], TypeError), ([[0]], TypeError), ([True], TypeError)]
)
def test_bad_indices(indices, error):
    with pytest.raises(error, match=r"out of range|whole numbers"):
        numbers(3).select(indices)
