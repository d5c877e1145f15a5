from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.core.digests import digest_bytes
from snugbatch.core.randomness import draws
from snugbatch.planning.shapes import _candidates, assign_shapes, crop_fractions
from tests.images import twins

usual_sizes = st.tuples(st.integers(200, 900), st.integers(200, 900))
any_sizes = usual_sizes | st.tuples(st.integers(1, 10**6), st.integers(1, 10**6)) | st.just((640, 480))
strategies = st.builds(
    sb.AspectBuckets,
    st.sampled_from([64, 100, 224, 256, 512, 1024, 4096]),
    st.integers(1, 40),
    multiple_of=st.sampled_from([1, 14, 32, 64]),
    max_crop=st.sampled_from([0, 0.05, 0.2, 1]),
)


def shape_of_each(sizes, strategy):
    shapes, choices = assign_shapes(np.array(sizes), strategy)
    return shapes[choices]


@given(st.lists(any_sizes, min_size=1, max_size=60), strategies)
def test_shapes_lie_on_the_grid_and_near_the_limit(sizes, strategy):
    shapes = shape_of_each(sizes, strategy)
    assert (shapes > 0).all()
    assert not (shapes % strategy.multiple_of).any()
    assert (shapes.prod(axis=1) <= strategy.resolution**2).all()
    if strategy.resolution >= 4 * strategy.multiple_of:
        assert (shapes.prod(axis=1) >= 0.7 * strategy.resolution**2).all()


@given(st.lists(any_sizes, min_size=1, max_size=60), strategies)
def test_an_image_passes_max_crop_only_if_no_shape_fits(sizes, strategy):
    sizes = np.array(sizes)
    ratios = sizes[:, 0] / sizes[:, 1]
    candidates = _candidates(strategy, ratios.min(), ratios.max())
    for size, crop in zip(sizes, crop_fractions(sizes, shape_of_each(sizes, strategy)), strict=True):
        assert crop <= max(strategy.max_crop, crop_fractions(size[None], candidates).min()) + 1e-9


@given(st.lists(any_sizes, min_size=1, max_size=60), strategies, st.randoms())
def test_the_order_of_the_images_moves_none(sizes, strategy, random):
    order = random.sample(range(len(sizes)), len(sizes))
    assert np.array_equal(shape_of_each(sizes, strategy)[order], shape_of_each(np.array(sizes)[order], strategy))


@given(st.lists(usual_sizes, min_size=1, max_size=7), st.integers(1, 4))
def test_no_other_buckets_cost_less(sizes, batch_size):
    strategy = sb.AspectBuckets(512, batch_size, max_crop=1)
    buckets = defaultdict(list)
    for size, shape in zip(sizes, shape_of_each(sizes, strategy).tolist(), strict=True):
        buckets[tuple(shape)].append(size)
    cost = sum(twins.bucket_cost(members, shape, strategy) for shape, members in buckets.items())
    ratios = [width / height for width, height in sizes]
    candidates = _candidates(strategy, min(ratios), max(ratios)).tolist()
    assert cost == pytest.approx(twins.least_cost(sizes, candidates, strategy))


small_sizes = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=12)


@given(small_sizes, small_sizes)
def test_a_users_shapes_go_by_the_nearest_ratio_and_the_earlier_wins_a_tie(sizes, shapes):
    chosen = shape_of_each(sizes, sb.AspectBuckets(64, 2, shapes=shapes))
    assert [tuple(shape) for shape in chosen] == [twins.nearest_shape(size, shapes) for size in sizes]


@given(st.lists(any_sizes, max_size=60), strategies, st.integers(1, 5), st.integers(0, 3))
def test_each_image_comes_once_in_one_shape_whatever_the_seed_and_ranks(sizes, strategy, ranks, seed):
    sizes = np.array(sizes, np.int64).reshape(-1, 2)
    plan = sb.plan(sizes, strategy, world_size=ranks, seed=seed, epoch=seed)
    expected, seen = shape_of_each(sizes, strategy), []
    for batch in (plan.batch(step, rank=rank) for step in range(len(plan)) for rank in range(ranks)):
        assert 1 <= len(batch) <= strategy.batch_size
        assert (expected[batch.indices] == batch.shape).all()
        seen.extend(batch.indices[~batch.filler])
    assert sorted(seen) == list(range(len(sizes)))


def test_a_small_bucket_is_trained_on():
    sizes = [(100, 100)] * 8 + [(50, 100)] * 3
    plan = sb.plan(sizes, sb.AspectBuckets(512, 4))
    assert sorted(len(plan.batch(step)) for step in range(len(plan))) == [3, 4, 4]
    assert (plan.stats.enlarged, plan.stats.over_max_crop) == (11, 0)
    full = sb.plan(sizes, sb.AspectBuckets(512, 4, tail="fill"))
    assert full.stats.fillers == 1
    assert full.fillers[0] >= 8


def test_extreme_ratios_are_kept_and_counted():
    plan = sb.plan([(1, 100_000), (100_000, 1), (5, 5)], sb.AspectBuckets(512, 4))
    assert plan.sample_shapes.tolist() == [[64, 4096], [4096, 64], [512, 512]]
    assert plan.stats.over_max_crop == 2


def test_a_coarse_grid_gives_up_some_area_rather_than_crop_much():
    assert shape_of_each([(640, 480)], sb.AspectBuckets(256, 1)).tolist() == [[256, 192]]


def generated_sizes(name):
    random = np.random.default_rng(1)
    if name == "cameras":
        formats = np.array([(4032, 3024), (3024, 4032), (1920, 1080), (1080, 1920), (1080, 1080), (6000, 4000)])
        return formats[random.choice(6, 2000, p=[0.4, 0.2, 0.15, 0.1, 0.05, 0.1])]
    if name == "uniform":
        return random.integers(400, 1600, (2000, 2))
    centre, spread = {"web": (0.1, 0.35), "banners": (1.0, 0.3)}[name]
    return np.column_stack([800 * np.exp(random.normal(centre, spread, 2000)), np.full(2000, 800)]).astype(int)


@pytest.mark.parametrize("name", ["cameras", "uniform", "web", "banners", "imagenet"])
def test_little_crop_and_few_short_batches(name, request):
    if name == "imagenet":
        sizes = np.load(request.getfixturevalue("outside_data") / "lengths/imagenet_val_sizes.npy")[:2000]
    else:
        sizes = generated_sizes(name)
    plan = sb.plan(sizes, sb.AspectBuckets(1024, 32))
    assert len(plan) <= 66
    assert plan.stats.crop <= 0.025
    assert plan.sample_shapes.prod(axis=1).mean() >= 0.8 * 1024**2


def test_the_choice_is_pinned_because_saved_loader_states_replay_it():
    sizes = (draws(np.uint64(1), np.arange(6000)) % 1500 + 200).astype(np.int64).reshape(-1, 2)
    chosen = [
        shape_of_each(sizes, sb.AspectBuckets(side, 32, multiple_of=step)) for side, step in [(256, 64), (1024, 8)]
    ]
    assert digest_bytes(np.array(chosen, "<i8")) == "b480e137e567756dc5073ebc78cd2500"
