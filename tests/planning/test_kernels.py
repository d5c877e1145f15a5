from itertools import cycle, islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugbatch.planning import copies, padding, strips
from snugbatch.planning.bins import Bins
from snugbatch.planning.levelling import deal
from snugbatch.planning.loads import row_loads
from snugbatch.planning.ordering import Shuffler, gathered, offsets32, sort_by_columns
from snugbatch.planning.packing.best_fit import best_fit
from snugbatch.planning.packing.placements import Histogram, collect, fewest_rows
from snugbatch.planning.packing.programme import solve_patterns
from snugbatch.planning.packing.row_search import Guides, search_rows
from snugbatch.planning.packing.rows import tightest_packing
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.planner import plan
from snugbatch.planning.strategies import Packed
from snugbatch.planning.tightening import tightened
from tests.planning import twins
from tests.planning.promises import batches_of

SHUFFLER = Shuffler(seed=3, epoch=1, shuffle=True)
seeds = st.integers(0, 2**16)


def lengths_up_to(longest, most=40):
    return st.lists(st.integers(1, longest), min_size=1, max_size=most)


def histogram_of(lengths, capacity):
    return Histogram.of(np.array(lengths), capacity)


def rows_of(packing, histogram):
    """The lengths in each row, once it is certain that they are the histogram's and fit."""
    rows = [[] for _ in range(packing.rows)]
    for first, height, bar, each in packing.placements:
        for row in range(first, first + height):
            rows[row] += [histogram.lengths[bar]] * each
    assert sorted(length for row in rows for length in row) == np.repeat(histogram.lengths, histogram.counts).tolist()
    assert all(0 < sum(row) <= histogram.capacity for row in rows)
    return rows


@given(st.lists(st.integers(0, 9), max_size=6))
def test_shuffle_matches_its_twin(counts):
    offsets, items = offsets32(np.array(counts, int)), np.arange(sum(counts), dtype=np.int32)
    expected = twins.shuffle_runs(SHUFFLER.key("test"), items, offsets)
    SHUFFLER.shuffle_runs("test", items, offsets)
    assert items.tolist() == expected


@given(seeds, st.integers(1, 3), st.sampled_from([1, 10**6]))
def test_sorting_is_stable_and_finds_the_runs(seed, columns, scale):
    keys = np.random.default_rng(seed).integers(0, 3, (30, columns), np.int32) * scale
    order, runs = sort_by_columns(keys)
    assert order.tolist() == sorted(range(30), key=lambda i: keys[i].tolist())
    assert np.diff(runs).tolist() == np.unique(keys, axis=0, return_counts=True)[1].tolist()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 4), st.integers(0, 9)), min_size=1, max_size=5))
def test_resized_groups_go_round_their_own_entries(groups):
    source = np.arange(100, 110, dtype=np.int32)
    resized = Bins(source, np.array([0, 10], np.int32)).resized(*np.array(groups, np.int32).T.copy())
    expected = [entry for start, count, wanted in groups for entry in islice(cycle(source[start:][:count]), wanted)]
    assert resized.entries.tolist() == expected


@given(lengths_up_to(30), st.integers(1, 25), st.integers(1, 25))
def test_concat_matches_its_twin(lengths, capacity, longest):
    planned = plan(lengths, Packed(capacity, method="concat", max_length=longest), shuffle=False)
    rows = [list(zip(row.indices, row.starts, row.lengths, strict=True)) for row in batches_of(planned)]
    assert rows == twins.concat(lengths, capacity, longest)


@given(lengths_up_to(50, most=80), st.integers(50, 130))
def test_best_fit_matches_its_twin(lengths, capacity):
    histogram = histogram_of(lengths, capacity)
    rows = rows_of(best_fit(histogram), histogram)
    assert sorted(map(sum, rows)) == sorted(map(sum, twins.best_fit(lengths, capacity)))


@given(lengths_up_to(50, most=9), st.integers(50, 130))
def test_the_search_finds_the_fullest_first_row(lengths, capacity):
    histogram = histogram_of(lengths, capacity)
    assert sum(rows_of(search_rows(histogram, Guides()), histogram)[0]) == twins.fullest_row(lengths, capacity)


@given(seeds)
def test_the_programme_reaches_the_optimum_that_scipy_finds(seed):
    random = np.random.default_rng(seed)
    lengths, counts = np.sort(random.choice(np.arange(12, 45), 4, replace=False)), random.integers(1, 10**5, 4)
    histogram = Histogram(np.append(0, lengths), np.append(0, counts), 60)
    guides, optimum = solve_patterns(histogram, 60, round_up=True), twins.programme_rows(lengths, counts, 60)
    assert abs(guides.rows.sum() - optimum) <= 1
    assert optimum - 1e-6 <= search_rows(histogram, guides).rows <= optimum + len(lengths)


@given(seeds, st.integers(1, 40), st.booleans())
def test_guides_from_any_grid_give_a_sound_packing(seed, grid, round_up):
    histogram = histogram_of(np.random.default_rng(seed).integers(1, 700, 200), 1000)
    rows = rows_of(search_rows(histogram, solve_patterns(histogram, grid, round_up=round_up)), histogram)
    assert len(rows) >= fewest_rows(histogram)


@given(lengths_up_to(20, most=8), st.integers(20, 30))
def test_the_bound_holds_and_packing_never_loses_to_best_fit(lengths, capacity):
    histogram = histogram_of(lengths, capacity)
    rows = len(rows_of(tightest_packing(histogram), histogram))
    assert -(-sum(lengths) // capacity) <= fewest_rows(histogram) <= twins.fewest_rows(lengths, capacity)
    assert rows <= len(twins.best_fit(lengths, capacity))


def test_a_packer_that_outgrows_its_table_is_run_again():
    histogram = histogram_of([1, 2, 3], 10)
    sizes = []

    def pack(placements):
        sizes.append(len(placements))
        return 1, 10**4

    assert len(collect(histogram, pack).placements) == 10**4
    assert sizes[0] < sizes[1] == 10**4


@given(seeds, st.integers(1, 3), st.integers(1, 12))
def test_greedy_cuts_match_their_twin(seed, columns, most):
    random = np.random.default_rng(seed)
    ordered, budgets = random.integers(1, 20, (40, columns), np.int32), random.integers(20, 150, columns)
    offsets = padding._cut(ordered, np.array([0, 40], np.int32), budgets, most, per_update=1)
    assert np.diff(offsets).tolist() == twins.cut_greedily(ordered, budgets, most)


@given(st.lists(st.integers(0, 300), min_size=1, max_size=20), st.floats(0.01, 1))
def test_blur_matches_its_twin(lengths, slack):
    blurred = padding._blurred(np.array(lengths, np.int32)[:, None], slack, SHUFFLER)
    assert blurred[:, 0].tolist() == twins.blur(SHUFFLER.key("blur"), lengths, slack)


@given(seeds, st.integers(2, 3))
def test_strips_match_their_twin(seed, columns):
    keys = np.random.default_rng(seed).integers(1, 30, (60, columns), np.int32)
    keys = keys[np.argsort(keys[:, 0])]
    weights, budgets, opens = 1 / keys.sum(axis=0), np.full(columns, 97), np.arange(61) == 0
    strips._open_strips(keys, 0, weights, 1 / budgets, 0.0, 3.0, np.empty((2, columns)), opens)
    assert np.flatnonzero(opens).tolist() == twins.strip_starts(keys, weights, budgets, 3.0)


@given(seeds)
def test_tightening_takes_padding_out_within_the_budgets(seed):
    lengths = np.random.default_rng(seed).integers(1, 20, (40, 2), np.int32)
    before = Bins(np.arange(40, dtype=np.int32), np.arange(0, 41, 5, dtype=np.int32))
    after = tightened(before, lengths, np.ones(2), np.array([100, 120]), 7)

    def areas(groups):
        return np.array([(b - a) * lengths[groups.entries[a:b]].max(axis=0) for a, b in pairwise(groups.offsets)])

    assert sorted(after.entries) == list(range(40))
    assert len(after) == len(before)
    assert after.counts.max() <= 7
    assert (areas(after) <= [100, 120]).all()
    assert areas(after).sum() < areas(before).sum()


@given(st.lists(st.integers(0, 30), min_size=1, max_size=60))
def test_a_histogram_counts_each_length(lengths):
    histogram = histogram_of(lengths, 30)
    assert histogram.lengths.tolist() == sorted({0, *lengths})
    assert np.repeat(histogram.lengths, histogram.counts).tolist() == sorted(lengths)


@given(st.lists(st.lists(st.integers(0, 2**20), max_size=5), min_size=1, max_size=5))
def test_loads_are_the_sums_of_lengths_and_of_squares(rows):
    lengths = np.array([length for row in rows for length in row], np.int32)
    bins = Bins(np.arange(len(lengths), dtype=np.int32)[::-1].copy(), offsets32(np.array(list(map(len, rows)))))
    assert row_loads(bins, lengths[::-1, None]).tolist() == [[sum(row), sum(s * s for s in row)] for row in rows]


@given(seeds, st.integers(1, 6), st.lists(st.integers(1, 5), min_size=1, max_size=2), st.integers(0, 3))
def test_dealing_matches_its_twin(seed, hands, last_sizes, full_deals):
    offsets = offsets32(np.repeat([5] * full_deals + last_sizes, hands))
    costs = np.random.default_rng(seed).random(offsets[-1])
    dealt = [hand.tolist() for hand in np.split(deal(costs, offsets, hands, SHUFFLER, "test"), offsets[1:-1])]
    for first in range(0, len(dealt), hands):
        cards = range(offsets[first], offsets[first + hands])
        assert sorted(dealt[first : first + hands]) == sorted(twins.deal(costs, cards, hands))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=10), st.integers(2, 9))
def test_rounds_match_their_twin(counts, count):
    rounds = np.empty(sum(counts), np.uint8)
    copies._space_evenly(SHUFFLER.key("test"), offsets32(np.array(counts)), count, rounds)
    assert rounds.tolist() == twins.rounds(SHUFFLER.key("test"), counts, count)


@given(seeds, st.integers(1, 2))
def test_parting_twins_matches_its_twin(seed, columns):
    random = np.random.default_rng(seed)
    samples, groups = random.integers(0, 9, 30, np.int32), np.arange(30, dtype=np.int32) // 20
    lengths = random.integers(1, 5, (9, columns), np.int32)[samples]
    before = Bins(np.arange(30, dtype=np.int32), np.arange(0, 31, 5, dtype=np.int32))
    after = copies.parted_from_twins(before, Pieces(lengths, samples), groups)
    assert after.entries.reshape(-1, 5).tolist() == twins.parted(
        before.entries.reshape(-1, 5), samples, lengths, groups
    )
    assert (after.longest(lengths) <= before.longest(lengths)).all()


@pytest.mark.parametrize("shape", [(500,), (500, 1), (500, 2)])
def test_gathering_matches_numpy(shape):
    random = np.random.default_rng(0)
    column, chosen = random.integers(0, 2**31, shape, np.int32), random.integers(0, 500, 10_000, np.int32)
    assert gathered(column, chosen).dtype == np.int64
    assert np.array_equal(gathered(column, chosen), column[chosen])
    with pytest.raises(IndexError):
        gathered(column, chosen + 1)
