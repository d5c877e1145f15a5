"""How well plans are mixed, and how level their ranks are. Each measure is one that planner 1 fails."""

import numpy as np
import pytest

from benchmarks.planning import (
    chat_and_web,
    long_tailed,
    rows_recurring,
    twins_meeting,
    updates_from_one_source,
    updates_in,
)
from snugbatch.planning.planner import plan
from snugbatch.planning.strategies import AspectBuckets, Packed, Padded

RANDOM = np.random.default_rng(0)
SHORT = RANDOM.lognormal(5.5, 1, 2000).clip(1, 2048).astype(int)
PHOTOS = RANDOM.integers(400, 700, (100, 2))


def mended(measure, limit):
    assert measure(version=2) <= limit < measure(version=1)


def test_concat_shuffles_the_rows_of_a_book():
    lengths = np.append(np.tile(SHORT, 10), [200_000] * 10)

    def updates_of_one_document(**version):
        planned = plan(lengths, Packed(2048, method="concat"), world_size=8, **version)
        return np.mean([len(set(update)) == 1 for update in updates_in(planned)])

    mended(updates_of_one_document, 0.01)


def test_updates_mix_short_chat_and_long_web_text():
    lengths, is_web = chat_and_web(100_000)
    mended(lambda **v: updates_from_one_source(plan(lengths, Padded(16384), world_size=64, **v), is_web), 0.02)


@pytest.mark.parametrize(
    "lengths",
    [long_tailed(7.6, 1.8, 131_072, 5000), long_tailed(10, 1, 131_072, 3000), RANDOM.integers(1, 2**17, 8000)],
)
def test_rows_are_new_in_each_epoch_and_hardly_more(lengths):
    mended(lambda **v: rows_recurring(*(plan(lengths, Packed(131_072), epoch=e, **v) for e in (0, 1))), 0.05)
    assert len(plan(lengths, Packed(131_072))) <= 1.01 * len(plan(lengths, Packed(131_072), version=1))


@pytest.mark.parametrize("repeats", [2.5, 4, 10])
@pytest.mark.parametrize(
    ("sizes", "strategy"),
    [
        (SHORT, Packed(8192)),
        (SHORT, Padded(16384)),
        (SHORT.reshape(-1, 2), Padded(8192)),
        (SHORT[:200], Padded(batch_size=8)),
        (PHOTOS, AspectBuckets(512, 4)),
    ],
)
def test_copies_seldom_meet(sizes, strategy, repeats):
    mended(lambda **v: twins_meeting(plan(sizes, strategy, repeats=np.full(len(sizes), repeats), **v)), 0.05)


@pytest.mark.parametrize("strategy", [Packed(4096), Padded(4096)])
def test_the_copies_of_a_few_samples_seldom_meet(strategy):
    repeats = np.where(np.arange(len(SHORT)) % 20, 1, 8)
    mended(lambda **v: twins_meeting(plan(SHORT, strategy, repeats=repeats, **v)), 0.05)


@pytest.mark.parametrize(
    ("sizes", "strategy"),
    [
        (SHORT, Packed(8192)),
        (SHORT, Packed(8192, method="concat")),
        (SHORT, Padded(8192)),
        (PHOTOS, AspectBuckets(512, 2)),
    ],
)
def test_each_quarter_of_an_epoch_has_one_of_four_copies(sizes, strategy):
    def missing_from_a_quarter(**version):
        batches = updates_in(plan(sizes, strategy, repeats=np.full(len(sizes), 4), **version))
        quarters = np.array_split(np.concatenate(batches), 4)
        return 1 - min(len(set(quarter)) for quarter in quarters) / len(sizes)

    mended(missing_from_a_quarter, 0.1)


@pytest.mark.parametrize("ranks", [8, 64])
def test_ranks_are_level_under_attention(ranks):
    lengths = long_tailed(7.2, 1.5, 32_768, 100_000)

    def idle(strategy, **options):
        return plan(lengths, strategy, world_size=ranks, **options).stats.idle_at(24_576)

    assert idle(Packed(32_768)) > 0.25
    assert idle(Packed(32_768, balance=True)) <= 0.01
    mended(lambda **v: idle(Packed(32_768), accumulation=4, **v), 0.03)
    mended(lambda **v: idle(Packed(32_768, rows=4), **v), 0.03)


@pytest.mark.parametrize(
    ("strategy", "accumulation"), [(Packed(8192, balance=True), 1), (Packed(8192, rows=2), 1), (Packed(8192), 2)]
)
def test_no_rank_gets_the_longest_documents_and_no_stretch_of_the_epoch(strategy, accumulation):
    planned = plan(long_tailed(7.2, 1, 8192, 20_000), strategy, world_size=4, accumulation=accumulation)
    longest = np.array([[batch.lengths.max() for batch in planned.batches(rank)] for rank in range(4)])
    by_update = longest.reshape(4, -1, accumulation).max(axis=2)
    assert np.ptp(by_update.mean(axis=1)) < 0.08 * by_update.mean()
    assert abs(np.corrcoef(by_update[0, 1:], by_update[0, :-1])[0, 1]) < 0.2
