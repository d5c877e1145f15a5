"""`sort=False` and `distinct=True`."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.planning import planner
from snugbatch.planning.sequences import Sequences

LENGTHS = st.lists(st.integers(1, 20), min_size=1, max_size=60)
RANKS = st.fixed_dictionaries({"world_size": st.integers(1, 3), "accumulation": st.integers(1, 2)})


def next_fit(subjects, fits):
    """The plain twin: each sample joins the first open bin after those with its subject, closing any that it passes."""
    bins, closed = [], set()
    for sample, subject in enumerate(subjects):
        at = max((number + 1 for number, own in enumerate(bins) if subject in [subjects[i] for i in own]), default=0)
        while at < len(bins) and (at in closed or not fits([*bins[at], sample])):
            closed.add(at)
            at += 1
        bins += [[]] * (at == len(bins))
        bins[at] = [*bins[at], sample]
    return bins


def batches_of(plan):
    batches = (plan.batch(step, rank) for step in range(len(plan)) for rank in range(plan.world_size))
    return [batch.indices[~batch.filler].tolist() for batch in batches]


@given(LENGTHS, st.sampled_from([1, 4]), RANKS)
def test_without_shuffling_samples_keep_their_order(lengths, unit, ranks):
    sizes = np.array(lengths) + -np.array(lengths) % unit
    for strategy, fits in [
        (sb.Packed(40, multiple_of=unit, sort=False), lambda own: sizes[own].sum() <= 40),
        (
            sb.Padded(60, batch_size=5, multiple_of=unit, sort=False),
            lambda own: len(own) <= min(5, 60 / max(sizes[own])),
        ),
    ]:
        assert batches_of(sb.plan(lengths, strategy, shuffle=False)) == next_fit(range(len(lengths)), fits)
        batches = batches_of(sb.plan(lengths, strategy, shuffle=False, **ranks))
        assert [sample for batch in batches for sample in batch] == list(range(len(lengths)))


@given(st.lists(st.tuples(*[st.integers(0, 6)] * 3), min_size=1, max_size=60), RANKS, st.integers(0, 9))
def test_distinct_batches_keep_the_promises(samples, ranks, steps):
    sizes, subjects = np.array(samples)[:, :2] + [1, 0], np.array(samples)[:, 2]
    strategy, known = sb.Padded(24, sort=False, distinct=True), Sequences(subjects=subjects)
    in_order = planner.plan(sizes[:, 0], strategy, shuffle=False, sequences=known)
    assert batches_of(in_order) == next_fit(subjects, lambda own: len(own) * sizes[own, 0].max() <= 24)

    first = planner.plan(sizes, strategy, repeats=np.full(len(sizes), 2), sequences=known, **ranks)
    steps = min(steps, len(first))
    batches = batches_of(first)[: steps * first.world_size] + batches_of(planner.plan_rest(first, steps, strategy))
    assert sorted(sample for batch in batches for sample in batch) == sorted([*range(len(sizes))] * 2)
    for batch in filter(None, batches):
        assert len(set(subjects[batch])) == len(batch) <= 24 / sizes[batch].max()
        assert len(set(sizes[batch, 1] > 0)) == 1


def test_shuffled_batches_are_random_whatever_the_lengths():
    lengths = np.arange(1, 4001)
    plans = [sb.plan(lengths, sb.Padded(batch_size=16, sort=False), epoch=epoch) for epoch in (0, 1)]
    assert [len(plan) for plan in plans] == [250, 250] and batches_of(plans[0]) != batches_of(plans[1])
    assert np.std([lengths[batch].mean() for batch in batches_of(plans[0])]) == pytest.approx(
        lengths.std() / 4, rel=0.2
    )


def test_a_store_gives_its_subjects_to_loaders_streams_and_the_command(tmp_path, cli):
    records = [{"prompt": f"question {number % 10}", "completion": "a" * number} for number in range(1, 61)]
    built = sb.Tokens.build(records, tmp_path / "store", tokenizer="bytes", eos=0)
    data, strategy = sb.Tokens(built.path, extras="indices"), sb.Padded(batch_size=6, sort=False, distinct=True)
    loader, resumed = sb.Loader(data, sb.Padded(batch_size=6), workers=0), sb.Loader(data, strategy, workers=0)
    begun = list(islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    rest, streamed = list(resumed), list(sb.Stream({"only": data}, [sb.Phase(30, strategy)], workers=0))
    assert sorted(np.concatenate([batch["indices"] for batch in begun + rest])) == list(range(60))
    assert all(len(set(batch["indices"] % 10)) == len(batch["indices"]) for batch in rest + streamed)
    flags = "--budget", 500, "--no-sort", "--distinct", "--world-size", 4
    assert "sort=False, distinct=True" in cli("plan", data.path, *flags).out


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sb.Padded(9, distinct=True), "distinct needs sort=False"),
        (lambda: sb.Padded(9, distinct=True, sort=False, tail="fill"), "no tail='fill'"),
        (lambda: sb.Padded(9, sort=False, balance=True), "which sort=False forbids"),
        (lambda: sb.Packed(9, sort=False, share=True), "which sort=False forbids"),
        (lambda: sb.plan([1], sb.Padded(9, distinct=True, sort=False)), "plan a store, and not its sizes"),
        (
            lambda: sb.plan(sb.wrap([[1]], [1], dict), sb.Padded(9, distinct=True, sort=False)),
            "distinct needs subjects",
        ),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()
