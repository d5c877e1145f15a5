"""How little plans waste. Times are for the benchmarks."""

import tracemalloc

import numpy as np
import pytest

from benchmarks.pairs import multi30k, phoenix
from benchmarks.planning import batches_in, idle, mates_meeting_again, sample_of
from snugbatch.planning.planner import plan
from snugbatch.planning.strategies import Packed, Padded
from tests.planning.promises import batches_of


def generated(distribution, *parameters, samples=20_000, longest=None):
    return getattr(np.random.default_rng(0), distribution)(*parameters, samples).clip(1, longest).astype(int)


@pytest.mark.parametrize(
    ("lengths", "capacity", "fill"),
    [
        (generated("lognormal", 5.5, 1, longest=2048), 2048, 0.9995),
        (generated("lognormal", 11, 1, longest=2**22), 2**22, 0.998),
        (generated("integers", 20, 101), 150, 0.999),
        # Best fit decreasing fills these to 90%, 96% and 98.5%.
        (generated("integers", 1024, 2049), 4096, 0.96),
        (generated("normal", 300_000, 60_000), 2**20, 0.995),
        (generated("choice", [257, 333, 513, 700, 1025, 1366]), 4096, 0.994),
    ],
)
def test_rows_are_nearly_full(lengths, capacity, fill):
    assert plan(lengths, Packed(capacity)).stats.fill >= fill


@pytest.mark.parametrize("slack", [0.02, 0.05, 0.2])
@pytest.mark.parametrize(
    "sizes",
    [
        generated("lognormal", 5.5, 1, longest=2048),
        generated("poisson", 12),
        generated("gamma", 6, 8).reshape(-1, 2).cumsum(axis=1),
    ],
)
def test_slack_buys_mixing_with_no_more_padding_than_it_says(sizes, slack):
    budget = 30 * int(sizes.mean())
    tight, loose = ([plan(sizes, Padded(budget, slack=each), epoch=epoch) for epoch in (0, 1)] for each in (0, slack))
    assert (np.array(loose[0].stats.padding) - tight[0].stats.padding <= slack).all()
    assert mates_meeting_again(*map(batches_in, loose)) < mates_meeting_again(*map(batches_in, tight))


def test_balanced_ranks_are_level_and_steps_come_in_no_order_of_length():
    planned = plan(generated("lognormal", 5.5, 0.8, longest=2048), Padded(16384, balance=True), world_size=8)
    assert planned.stats.idle < 0.015
    assert idle(batches_in(planned), planned.sizes, 8, power=2) < 0.08
    longest = [planned.batch(step).shape[0] for step in range(len(planned))]
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) < 0.4


def test_pairs_with_and_without_video_are_spread_through_the_epoch():
    sizes = generated("integers", 5, 30, samples=(4000, 3))
    sizes[:2000, 2] = 0
    with_video = [batch.shape[2] > 0 for batch in batches_of(plan(sizes, Padded(256), world_size=2))]
    assert all(0.3 < quarter.mean() < 0.7 for quarter in np.array_split(np.array(with_video), 4))


@pytest.mark.parametrize("strategy", [Packed(2048), Packed(2048, method="concat"), Padded(16384)])
def test_planning_takes_under_32_bytes_a_sample(strategy):
    lengths = generated("lognormal", 5.5, 1, samples=400_000, longest=2048)
    plan(lengths, strategy)  # Compiles.
    tracemalloc.start()
    plan(lengths, strategy, world_size=1024)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 32 * len(lengths)


@pytest.mark.parametrize(
    ("name", "capacity", "fill"),
    [("sft_gpt2", 2048, 0.9999), ("wikipedia_bert512_hist", 512, 0.9997), ("squad384_hist", 384, 0.987)],
)
def test_real_lengths_are_packed_tightly(outside_data, name, capacity, fill):
    assert plan(sample_of(name, 10**6, capacity), Packed(capacity)).stats.fill >= fill


@pytest.mark.parametrize("seed", range(3))
def test_real_lengths_are_padded_little_and_mixed(outside_data, seed):
    lengths = np.load(outside_data / "lengths/sft_gpt2.npy").clip(max=2048)
    first, second = (plan(lengths, Padded(16384), world_size=8, seed=seed, epoch=epoch) for epoch in (0, 1))
    assert first.stats.padding[0] <= 0.055
    assert first.stats.tokens >= 0.9 * 16384 * 8 * len(first)
    assert first.stats.idle <= 0.025
    assert plan(lengths, Padded(16384, balance=True), world_size=8, seed=seed).stats.idle <= 0.015
    assert mates_meeting_again(batches_in(first), batches_in(second)) <= 0.08
    assert plan(lengths, Padded(16384, slack=0), world_size=8, seed=seed).stats.padding[0] <= 0.005


def test_real_pairs_are_padded_little_in_every_column(outside_data):
    def words(*sides):
        return np.array([[len(line.split()) + 1 for line in side] for side in sides]).T

    *texts, frames = phoenix()
    signs, captions = np.column_stack([words(*texts), frames]), words(*multi30k())
    for sizes, budget, world_size, padding in [
        (signs[:, [2, 1]], (4096, 1024), 8, (0.06, 0.07)),
        (captions, 1024, 1, (0.02, 0.02)),
        (np.concatenate([signs, np.pad(captions, [(0, 0), (0, 1)])]), (1024, 1024, 4096), 1, (0.07, 0.07, 0.05)),
    ]:
        assert (np.array(plan(sizes, Padded(budget, slack=0), world_size=world_size).stats.padding) <= padding).all()


def test_real_line_widths_are_padded_little(outside_data):
    widths, heights = np.load(outside_data / "lengths/iam_line_sizes.npy").T
    assert plan((32 * widths // heights).clip(32, 2048), Padded(batch_size=32, slack=0)).stats.padding[0] <= 0.01
