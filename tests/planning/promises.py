"""What every plan must satisfy, checked through its public face alone."""

from collections import Counter
from itertools import pairwise

import numpy as np
from hypothesis import strategies as st

from snugbatch.planning.strategies import AspectBuckets, Packed, Padded


def batches_of(plan, steps=None):
    steps = len(plan) if steps is None else steps
    return [plan.batch(step, rank) for step in range(steps) for rank in range(plan.world_size)]


def contents(plan):
    """Everything that the batches say, as plain values."""
    arrays = "indices", "copies", "filler", "truncated", "lengths", "starts", "row_offsets"
    return [[batch.shape, *(np.array(getattr(batch, name)).tolist() for name in arrays)] for batch in batches_of(plan)]


def delivered(batches):
    """How often each (sample, copy, token) comes under Packed, and each (sample, copy, lengths) otherwise."""
    seen = Counter()
    for batch in batches:
        for i in np.flatnonzero(~batch.filler):
            owner = int(batch.indices[i]), int(batch.copies[i])
            if isinstance(batch.strategy, Packed):
                tokens = range(batch.starts[i], batch.starts[i] + batch.lengths[i])
                seen.update((*owner, token) for token in tokens or [None])
            else:
                seen[(*owner, tuple(batch.lengths[i].tolist()))] += 1
    return seen


def per_column(caps, columns):
    return caps if isinstance(caps, tuple) else (caps,) * columns


def check_batches(plan):
    """Budgets hold, no batch is empty, and fillers come only when they must."""
    batches, strategy = batches_of(plan), plan.strategy
    assert len(plan) % plan.accumulation == 0
    for batch in batches:
        assert len(batch) > 0
        assert batch.indices.dtype == batch.copies.dtype == batch.lengths.dtype == np.int64
        assert (batch.sizes.ravel() == plan.sizes[batch.indices].ravel()).all()
        {Packed: _check_packed, Padded: _check_padded, AspectBuckets: _check_bucket}[type(strategy)](batch, strategy)
    fillers = sum(int(batch.filler.sum()) for batch in batches)
    assert plan.stats.fillers == fillers
    if strategy.tail == "short" or isinstance(strategy, Packed):
        real = sum(len(batch) for batch in batches) - fillers
        assert fillers == max(0, len(batches) - real)


def _check_packed(batch, strategy):
    rows, capacity = batch.shape
    assert capacity == strategy.capacity
    assert rows == len(batch.row_offsets) - 1 <= strategy.rows
    assert (batch.row_offsets[0], batch.row_offsets[-1]) == (0, len(batch))
    assert rows == strategy.rows if strategy.tail == "fill" else np.diff(batch.row_offsets).min() > 0
    for first, stop in pairwise(batch.row_offsets):
        taken = -(-batch.lengths[first:stop] // strategy.multiple_of) * strategy.multiple_of
        assert taken.sum() <= capacity
        assert batch.row_positions[first:stop].tolist() == (taken.cumsum() - taken).tolist()
    assert batch.lengths.max() <= (strategy.max_length or capacity)
    assert (batch.starts + batch.lengths <= batch.sizes).all()
    assert (batch.starts + batch.lengths < batch.sizes)[batch.truncated].all()


def _check_padded(batch, strategy):
    columns, step = len(batch.shape), strategy.multiple_of
    assert batch.shape == tuple(-(-batch.lengths.max(axis=0) // step) * step)
    assert (batch.truncated == (batch.lengths < batch.sizes).any(axis=1)).all()
    budgets = [
        (budget, max(length, 1))
        for budget, length in zip(per_column(strategy.budget, columns), batch.shape, strict=True)
    ]
    most = min([strategy.batch_size or np.inf] + [budget // length for budget, length in budgets if budget])
    assert len(batch) == most if strategy.tail == "fill" else len(batch) <= most
    for longest, limit in zip(batch.lengths.max(axis=0), per_column(strategy.max_length, columns), strict=True):
        assert limit is None or longest <= limit
    if strategy.same_size:
        assert (batch.lengths == batch.lengths[0]).all()
    if columns > 1:
        assert ((batch.lengths > 0) == (batch.lengths[0] > 0)).all()


def _check_bucket(batch, strategy):
    assert len(batch) == strategy.batch_size if strategy.tail == "fill" else len(batch) <= strategy.batch_size
    assert (batch.lengths == batch.shape).all()
    assert batch.shape[0] * batch.shape[1] <= strategy.resolution**2


def maybe(values):
    return st.none() | values


tails = st.sampled_from(["short", "fill"])
ranks = st.fixed_dictionaries({"world_size": st.integers(1, 5), "accumulation": st.integers(1, 3)})


@st.composite
def packed(draw, overlong=("truncate", "skip", "split"), min_length=st.integers(0, 3)):  # noqa: B008
    step = draw(st.sampled_from([1, 1, 3]))
    return Packed(
        step * draw(st.integers(1, 60 // step)),
        rows=draw(st.integers(1, 4)),
        method=draw(st.sampled_from(["fit", "fit", "concat"])),
        max_length=draw(maybe(st.integers(1, 50 // step).map(step.__mul__))),
        multiple_of=step,
        min_length=draw(min_length),
        overlong=draw(st.sampled_from(overlong)),
        tail=draw(tails),
        balance=draw(st.booleans()),
    )


@st.composite
def padded(draw, columns, least=4, min_length=st.integers(0, 3)):  # noqa: B008
    """No limit is under `least`."""

    def caps(values):
        return maybe(values) | st.tuples(*[maybe(values)] * columns)

    budget = draw(caps(st.integers(least, 200)))
    counts = st.integers(1, 9)
    return Padded(
        budget,
        batch_size=draw(maybe(counts) if any(per_column(budget, columns)) else counts),
        max_length=draw(caps(st.integers(least, 60))),
        multiple_of=draw(st.sampled_from([1, 1, 4])),
        slack=draw(st.sampled_from([0, 0.05, 1])),
        same_size=draw(st.sampled_from([False, False, True])),
        min_length=draw(min_length),
        overlong=draw(st.sampled_from(["truncate", "skip"])),
        tail=draw(tails),
        balance=draw(st.booleans()),
    )


buckets = st.builds(AspectBuckets, st.just(256), st.integers(1, 6), tail=tails)


@st.composite
def sizes(draw, columns=None, smallest=0):
    """From none to many, from all equal to all different, often with zeros."""
    count = draw(st.sampled_from([0, 1, 2, 3, 7, 20, 60, 60]))
    low = draw(st.integers(smallest, 40))
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    shape = (count,) if columns is None else (count, columns)
    values = random.integers(low, draw(st.integers(low, 40)), shape, endpoint=True)
    return np.where(random.random(shape) < draw(st.sampled_from([0, 0.3])), smallest, values)


@st.composite
def options(draw, samples):
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    return {
        **draw(ranks),
        "version": draw(st.sampled_from([2, 2, 1])),
        "seed": draw(st.integers(0, 3)),
        "epoch": draw(st.integers(0, 3)),
        "shuffle": draw(st.sampled_from([True, True, False])),
        "repeats": draw(st.sampled_from([None, random.choice([0, 0.5, 1, 2, 2.5], samples)])),
    }
