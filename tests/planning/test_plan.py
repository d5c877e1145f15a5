import json
import pickle
from dataclasses import fields, replace

import numpy as np
import pytest

from snugbatch.planning.baseline import random_batch_fill
from snugbatch.planning.planner import plan, plan_rest
from snugbatch.planning.strategies import AspectBuckets, Packed, Padded
from tests.planning.promises import batches_of, check_batches, contents

LENGTHS = np.random.default_rng(0).integers(1, 60, 400)
IMAGES = np.random.default_rng(0).integers(200, 600, (100, 2))
EACH_STRATEGY = pytest.mark.parametrize(
    ("sizes", "strategy"),
    [
        (LENGTHS, Packed(64, rows=2)),
        (LENGTHS, Packed(64, method="concat")),
        (LENGTHS, Padded(256)),
        (LENGTHS.reshape(-1, 2), Padded((256, 300))),
        (IMAGES, AspectBuckets(256, 4)),
    ],
)


def members(planned):
    return sorted(sorted(batch.indices.tolist()) for batch in batches_of(planned))


@EACH_STRATEGY
def test_a_plan_depends_on_seed_and_epoch_and_keeps_them_apart(sizes, strategy):
    first = contents(plan(sizes, strategy, seed=1))
    assert first == contents(plan(sizes.tolist(), strategy, seed=1))
    assert first == contents(plan(np.asfortranarray(sizes, ">u2"), strategy, seed=1))
    assert first == contents(plan(sizes.astype(np.float32), strategy, seed=1))
    for seed, epoch in (0, 0), (0, 1), (1, 1):
        assert first != contents(plan(sizes, strategy, seed=seed, epoch=epoch))


@EACH_STRATEGY
def test_without_shuffle_there_is_one_plan_with_each_sample_once(sizes, strategy):
    repeats = np.arange(len(sizes)) % 3
    other = plan(sizes, strategy, shuffle=False, seed=5, epoch=2, repeats=repeats, world_size=2)
    assert contents(other) == contents(plan(sizes, strategy, shuffle=False, world_size=2))
    assert other.stats.samples == len(sizes)
    assert (other.batch(0).seed, other.batch(0).epoch) == (5, 2)


@EACH_STRATEGY
def test_an_update_is_the_same_from_each_of_its_batches(sizes, strategy):
    planned = plan(sizes, strategy, world_size=2, accumulation=3)
    expected = batches_of(planned)[6:12]
    for batch in expected:
        assert [(other.step, other.rank) for other in batch.update] == [(b.step, b.rank) for b in expected]
        for name in "indices", "copies", "filler", "truncated", "lengths", "sizes":
            joined = np.concatenate([getattr(other, name) for other in expected])
            assert np.array_equal(getattr(batch.whole_update(), name), joined)


@EACH_STRATEGY
def test_batches_in_order_are_those_of_each_step(sizes, strategy):
    planned = plan(sizes, strategy, world_size=2, repeats=np.full(len(sizes), 3.5))
    assert len(planned) > 40
    for step, batch in zip(range(3, len(planned)), planned.batches(1, start=3), strict=True):
        for field in fields(batch)[:-1]:
            assert np.array_equal(getattr(batch, field.name), getattr(planned.batch(step, 1), field.name))


@EACH_STRATEGY
def test_a_plan_pickles_and_nothing_that_it_was_given_or_gave_can_change_it(sizes, strategy):
    sizes = sizes.astype(np.int32)
    planned = plan(sizes, strategy, world_size=2)
    before = contents(pickle.loads(pickle.dumps(planned)))
    sizes[:] = 1
    for batch in batches_of(planned):
        batch.indices[:] = batch.lengths[:] = batch.filler[:] = 1
    assert contents(planned) == before
    assert not planned.sizes.flags.writeable


@EACH_STRATEGY
def test_no_samples_give_no_steps(sizes, strategy):
    for planned in plan([], strategy, world_size=3), plan(sizes, strategy, repeats=np.zeros(len(sizes))):
        assert len(planned) == planned.stats.samples == planned.stats.shapes == 0
        assert json.loads(json.dumps(planned.stats.as_dict(), allow_nan=False))["steps"] == 0
        assert len(plan_rest(planned, 0, strategy)) == 0


@EACH_STRATEGY
def test_stats_agree_with_the_batches(sizes, strategy):
    planned = plan(sizes, replace(strategy, tail="fill"), world_size=3)
    batches, stats = batches_of(planned), planned.stats
    if isinstance(strategy, AspectBuckets):
        areas = [len(batch) * np.prod(batch.shape) for batch in batches]
        real = sum(batch.lengths[~batch.filler].prod(axis=1).sum() for batch in batches)
    else:
        areas = [np.prod(b.shape) if isinstance(strategy, Packed) else len(b) * sum(b.shape) for b in batches]
        real = sum(batch.lengths[~batch.filler].sum() for batch in batches)
    steps = np.reshape(areas, (-1, 3))
    assert (stats.samples, stats.steps, stats.tokens) == (len(sizes), len(planned), real)
    assert stats.fill == pytest.approx(real / sum(areas))
    assert stats.idle == pytest.approx(1 - steps.mean(axis=1).sum() / steps.max(axis=1).sum())
    assert stats.shapes == len({batch.shape for batch in batches})
    assert planned.fillers.tolist() == sorted(np.concatenate([batch.indices[batch.filler] for batch in batches]))
    assert json.loads(json.dumps(stats.as_dict())) == stats.as_dict()


def test_padding_counts_against_the_budget():
    planned = plan([3, 3, 3, 3, 18], Padded(40))
    assert members(planned) == [[0, 1, 2, 3], [4]]
    assert planned.stats.fill == 1


def test_a_batch_may_reach_its_budget_exactly():
    assert members(plan([10] * 4, Padded(40))) == [[0, 1, 2, 3]]


def test_padding_is_given_for_each_column():
    assert plan([[2, 10], [4, 10]], Padded(100)).stats.padding == (0.25, 0)


def test_a_document_longer_than_a_row_is_split_cut_or_skipped_as_the_user_says():
    split, cut, skipped = (plan([2, 11], Packed(8, overlong=way)) for way in ("split", "truncate", "skip"))
    assert (split.stats.tokens, split.stats.split, split.split.tolist(), split.stats.tokens_cut) == (13, 1, [1], 0)
    assert (cut.stats.tokens, cut.stats.truncated, cut.truncated.tolist(), cut.stats.tokens_cut) == (10, 1, [1], 3)
    assert cut.truncated_lengths.tolist() == [8]
    assert (skipped.stats.tokens, skipped.stats.skipped, skipped.skipped.tolist()) == (2, 1, [1])


def test_a_sample_is_too_short_only_if_it_is_in_every_column():
    assert plan([[0, 0], [0, 5], [2, 1], [3, 0]], Padded(20, min_length=3)).skipped.tolist() == [0, 2]


@pytest.mark.parametrize("strategy", [Packed(8), Padded(8), Padded(batch_size=2)])
@pytest.mark.parametrize(("samples", "world_size", "steps", "fillers"), [(14, 3, 3, 0), (4, 4, 1, 0), (3, 4, 1, 1)])
def test_ranks_get_equal_steps_and_fillers_are_reported(strategy, samples, world_size, steps, fillers):
    planned = plan([4] * samples, strategy, world_size=world_size)
    check_batches(planned)
    assert (len(planned), planned.stats.samples, planned.stats.fillers) == (steps, samples, fillers)


def test_ranks_share_out_whole_rows_before_any_row_is_split():
    planned = plan([4] * 18, Packed(8, rows=4), world_size=2)
    assert [batch.shape[0] for batch in batches_of(planned)] == [3, 2, 2, 2]
    assert planned.stats.fill == 1


def test_a_small_bucket_is_kept_and_what_fills_it_is_named():
    sizes = [[512, 512]] * 8 + [[256, 1024]] * 3
    short = plan(sizes, AspectBuckets(512, 4))
    assert [8, 9, 10] in members(short)
    assert short.stats.as_dict()["buckets"] == [
        {"width": 256, "height": 1024, "samples": 3},
        {"width": 512, "height": 512, "samples": 8},
    ]
    (filler,) = plan(sizes, AspectBuckets(512, 4, tail="fill")).fillers
    assert filler in (8, 9, 10)


def test_crops_and_enlargements_are_counted():
    stats = plan([[64, 64], [128, 64], [32, 32], [72, 64]], AspectBuckets(64, 2, shapes=[(64, 64)])).stats
    assert (stats.over_max_crop, stats.enlarged) == (1, 1)
    assert stats.crop == pytest.approx((1 / 2 + 1 / 9) / 4)


def test_fractional_repeats_come_out_right_over_the_epochs():
    repeats, totals = np.tile([2.5, 0.1, 1, 0, 1 / 3], 20), np.zeros(100)
    for epoch in range(12):
        planned = plan(LENGTHS[:100], Padded(512), repeats=repeats, epoch=epoch)
        counts = np.bincount(np.concatenate([batch.indices for batch in batches_of(planned)]), minlength=100)
        totals += counts
        assert (abs(counts - repeats) < 1).all()
        assert (abs(totals - repeats * (epoch + 1)) < 1).all()
        assert planned.repeated.tolist() == np.flatnonzero(counts > 1).tolist()


@pytest.mark.parametrize(
    "strategy",
    [Packed(2**32), Packed(10**9, rows=3), Packed(2**31, method="concat", rows=2), Padded(2**32, multiple_of=2**8)],
)
@pytest.mark.parametrize("length", [900_000_000, 1_400_000_000])
def test_32_bit_sizes_may_sum_past_32_bits(strategy, length):
    strategy = replace(strategy, overlong="split") if isinstance(strategy, Packed) else strategy
    planned = plan(np.full(3, length, np.int32), strategy)
    check_batches(planned)
    assert planned.stats.tokens == sum(batch.lengths.sum() for batch in batches_of(planned)) == 3 * length


def test_take_keeps_rows_and_can_renumber():
    batch = plan([3, 3, 2, 4], Packed(6, rows=2, method="concat"), shuffle=False).batch(0)
    part = batch.take(batch.indices > 0, indices=[7, 8, 9])
    assert (part.indices.tolist(), part.lengths.tolist(), part.row_offsets.tolist()) == (
        [7, 8, 9],
        [3, 2, 4],
        [0, 1, 3],
    )
    assert part.update == (part,)


def test_a_resume_joins_pieces_that_now_fit_together():
    planned = plan([20], Packed(8, method="concat"))
    batch = plan_rest(planned, 1, Packed(16)).batch(0)
    assert (batch.starts.tolist(), batch.lengths.tolist()) == ([8], [12])


def test_a_resume_under_a_lower_limit_counts_what_it_cuts_or_skips():
    planned = plan([0, 20, 4], Packed(8, method="concat"), shuffle=False)
    cut = plan_rest(planned, 1, Packed(5, overlong="truncate"))
    assert (cut.stats.samples, cut.stats.tokens_cut, cut.truncated_lengths.tolist()) == (2, 7, [13])
    assert plan_rest(planned, 1, Packed(5, overlong="skip")).skipped.tolist() == [0, 1]


def test_a_resume_may_bring_sizes_that_fit_the_new_budget():
    planned = plan([[9, 30]], Padded(20, overlong="truncate"))
    batch = plan_rest(planned, 0, Padded((8, 40)), sizes=[[6, 30]]).batch(0)
    assert (batch.lengths.tolist(), batch.sizes.tolist(), batch.truncated.tolist()) == ([[6, 20]], [[6, 30]], [True])


def test_the_baseline_pads_random_batches_to_their_longest():
    assert random_batch_fill(plan([1, 2, 9], Packed(12))) == 12 / 27
    assert random_batch_fill(plan(LENGTHS, Padded(1024))) == pytest.approx(LENGTHS.mean() / 59, abs=0.03)


@EACH_STRATEGY
def test_idle_at_agrees_with_the_batches(sizes, strategy):
    planned = plan(sizes, strategy, world_size=3, accumulation=2)

    def cost(batch):
        if isinstance(strategy, AspectBuckets):
            return len(batch) * np.prod(batch.shape)
        lengths = batch.lengths if isinstance(strategy, Packed) else np.tile(batch.shape, len(batch))
        return (lengths + lengths**2 / 10).sum()

    costs = np.reshape([cost(batch) for batch in batches_of(planned)], (-1, 2, 3)).sum(axis=1)
    assert planned.stats.idle_at(10) == pytest.approx(1 - costs.mean() / costs.max(axis=1).mean())
    with pytest.raises(ValueError, match="crossover must be at least 1 and finite, not 0"):
        planned.stats.idle_at(0)


def test_a_pinned_strategy_moves_no_image():
    sizes = np.random.default_rng(0).integers(200, 900, (2000, 2))
    planned = plan(sizes, AspectBuckets(512, 32))
    shapes, pinned = planned.sample_shapes, planned.pinned_strategy
    assert (plan(sizes, replace(pinned, ratio_bounds=None)).sample_shapes != shapes).any()
    assert (plan(sizes[::7], replace(pinned, batch_size=3)).sample_shapes == shapes[::7]).all()
    assert (plan([*sizes, [1, 900], [900, 1]], pinned).sample_shapes[:-2] == shapes).all()
    with pytest.raises(ValueError, match="ratio_bounds must rise, with one between each two of the 2 shapes"):
        AspectBuckets(512, 4, shapes=[(512, 512), (640, 384)], ratio_bounds=[1, 1.2])
