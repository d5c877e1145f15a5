from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from snugbatch.planning.planner import plan, plan_rest
from tests.planning import promises, twins
from tests.planning.promises import batches_of, check_batches, delivered


@given(st.data(), promises.sizes(), promises.packed())
def test_packed_delivers_each_token_once(data, sizes, strategy):
    options = data.draw(promises.options(len(sizes)))
    planned = plan(sizes, strategy, **options)
    check_batches(planned)

    splits = strategy.overlong == "split" or strategy.method == "concat"
    limit = np.inf if splits else min(strategy.capacity, strategy.max_length or np.inf)
    expected, skipped, cut = Counter(), [], []
    for sample, (size, copies) in enumerate(zip(sizes, twins.copies(len(sizes), **options), strict=True)):
        if size < strategy.min_length or (size > limit and strategy.overlong == "skip"):
            skipped.append(sample)
            continue
        cut += [size - limit] * copies * int(size > limit)
        tokens = range(int(min(size, limit))) or [None]
        expected.update((sample, copy, token) for copy in range(copies) for token in tokens)
    assert delivered(batches_of(planned)) == expected
    assert planned.skipped.tolist() == drawable(skipped, **options)
    assert planned.stats.samples == len({token[:2] for token in expected})
    assert planned.stats.tokens_cut == sum(cut)


@given(st.data(), st.integers(1, 3))
def test_padded_delivers_each_sample_once(data, columns):
    sizes, strategy = data.draw(promises.sizes(columns)), data.draw(promises.padded(columns))
    options = data.draw(promises.options(len(sizes)))
    planned = plan(sizes, strategy, **options)
    check_batches(planned)

    step = strategy.multiple_of
    caps = zip(*(promises.per_column(caps, columns) for caps in (strategy.budget, strategy.max_length)), strict=True)
    limits = [min((budget or 1000) // step * step, longest or 1000) for budget, longest in caps]
    expected, skipped = Counter(), []
    for sample, (size, copies) in enumerate(zip(sizes, twins.copies(len(sizes), **options), strict=True)):
        if size.max() < strategy.min_length or ((size > limits).any() and strategy.overlong == "skip"):
            skipped.append(sample)
        else:
            expected.update((sample, copy, tuple(np.minimum(size, limits))) for copy in range(copies))
    assert delivered(batches_of(planned)) == expected
    assert planned.skipped.tolist() == drawable(skipped, **options)


@given(st.data(), promises.sizes(2, smallest=1), promises.buckets)
def test_buckets_deliver_each_image_once_in_a_shape_that_never_moves(data, sizes, strategy):
    options = data.draw(promises.options(len(sizes)))
    planned = plan(sizes, strategy, **options)
    check_batches(planned)

    shapes = plan(sizes, strategy).sample_shapes
    copies = enumerate(twins.copies(len(sizes), **options))
    expected = Counter((image, copy, tuple(shapes[image])) for image, count in copies for copy in range(count))
    assert delivered(batches_of(planned)) == expected


def drawable(samples, *, repeats, shuffle, **_):
    return [sample for sample in samples if repeats is None or not shuffle or repeats[sample] > 0]


def check_chain(data, sizes, first, later):
    current = plan(sizes, first, **data.draw(promises.options(len(sizes))))
    whole, seen = batches_of(current), []
    for strategy in later:
        steps_done = data.draw(st.integers(0, len(current)))
        seen += batches_of(current, steps_done)
        current = plan_rest(current, steps_done, strategy, **data.draw(promises.ranks))
        check_batches(current)
    seen += batches_of(current)
    assert delivered(seen) == delivered(whole)
    return whole, seen


@given(st.data(), promises.sizes(), promises.packed(), st.lists(promises.packed(["split"], st.just(0)), max_size=3))
def test_a_chain_of_packed_resumes_delivers_what_was_left(data, sizes, first, later):
    def cuts(batches):
        flagged = [batch.take(batch.truncated & ~batch.filler) for batch in batches]
        return Counter(cut for b in flagged for cut in zip(b.indices, b.copies, b.starts + b.lengths, strict=True))

    whole, seen = check_chain(data, sizes, first, later)
    assert cuts(seen) == cuts(whole)


@given(st.data(), st.integers(1, 3))
def test_a_chain_of_padded_resumes_delivers_what_was_left(data, columns):
    later = data.draw(st.lists(promises.padded(columns, least=40, min_length=st.just(0)), max_size=3))
    check_chain(data, data.draw(promises.sizes(columns)), data.draw(promises.padded(columns)), later)


@given(st.data(), promises.sizes(2, smallest=1), promises.buckets, st.integers(1, 2))
def test_a_chain_of_bucket_resumes_delivers_what_was_left(data, sizes, strategy, resumes):
    check_chain(data, sizes, strategy, [strategy] * resumes)


@given(st.data(), st.integers(1, 3))
def test_only_samples_of_one_group_share_a_batch_also_after_a_resume(data, columns):
    sizes, strategy = data.draw(promises.sizes(columns)), data.draw(promises.padded(columns))
    groups, options = np.arange(len(sizes)) % 3 * -(10**12), data.draw(promises.options(len(sizes)))
    planned = plan(sizes, strategy, groups=groups, **options)
    assert delivered(batches_of(planned)) == delivered(batches_of(plan(sizes, strategy, **options)))
    for each in planned, plan_rest(planned, len(planned) // 2, strategy, world_size=4):
        check_batches(each)
        assert all(len(set(groups[batch.indices])) == 1 for batch in batches_of(each))


@given(st.data(), st.sampled_from([2, 4, 6, 12]), st.sampled_from(["packed", "padded", "buckets"]))
def test_every_way_of_factoring_a_product_gives_the_same_updates(data, product, kind):
    columns, strategies = {"packed": (None, promises.packed()), "padded": (2, promises.padded(2))}.get(
        kind, (2, promises.buckets)
    )
    sizes, strategy = data.draw(promises.sizes(columns, smallest=1)), data.draw(strategies)
    options = data.draw(promises.options(len(sizes))) | {"version": 2}

    def updates(ranks):
        batches = promises.contents(
            plan(sizes, strategy, **options | {"world_size": ranks, "accumulation": product // ranks})
        )
        return [sorted(batches[first : first + product], key=repr) for first in range(0, len(batches), product)]

    first, *others = (updates(ranks) for ranks in range(1, product + 1) if product % ranks == 0)
    assert all(other == first for other in others)
