import copy
import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.loading import state as state_format
from snugbatch.planning import planner
from tests.loading.toys import LENGTHS, Toy, plain, saved, tokens_in, toy_loader


def after(steps, *arguments, **options):
    """The state of a toy loader after that many batches."""
    loader = toy_loader(*arguments, **options)
    assert len(list(islice(loader, steps))) == steps
    return saved(loader)


def resumed(state, *arguments, **options):
    loader = toy_loader(*arguments, **options)
    loader.load_state_dict(state)
    return loader


def signed(state):
    """With a checksum that matches."""
    return state | {"checksum": state_format._checksum({key: state[key] for key in state if key != "checksum"})}


def test_the_state_counts_batches_handed_over_not_those_read_ahead():
    strategy = sb.Padded(batch_size=5)
    whole = plain(toy_loader(strategy))
    loader = resumed(after(5, strategy, workers=2), strategy, workers=2)
    assert (len(loader), loader.step, loader.remaining) == (20, 5, 15)
    assert plain([loader[0]]) == whole[:1]
    assert plain(loader) == whole[5:]


def test_a_state_saved_after_the_last_batch_goes_on_with_the_next_epoch():
    unbroken = toy_loader()
    for _ in unbroken:
        state = saved(unbroken)
    loader = resumed(state)
    assert (loader.epoch, loader.step) == (1, 0)
    assert plain(loader) == plain(unbroken)


def test_every_position_resumes_exactly_even_within_an_update():
    options = {"data": Toy(jitter=4, repeats=np.full(100, 0.6)), "rank": 1, "world_size": 2, "accumulation": 3}
    unbroken = toy_loader(**options)
    states, batches = zip(*((saved(unbroken), batch) for _ in range(2) for batch in unbroken), strict=True)
    for done, state in enumerate(states, 1):
        loader = resumed(state, **options)
        assert saved(loader) == state
        assert plain(batch for _ in range(loader.epoch, 2) for batch in loader) == plain(batches[done:])


def test_the_state_is_small_and_the_same_on_every_rank():
    first, second = (after(3, rank=rank, world_size=2) for rank in range(2))
    assert first == second
    assert len(json.dumps(first)) < 600


def test_set_epoch_after_a_load():
    loader = toy_loader()
    loader.set_epoch(2)
    next(iter(loader))
    loader = resumed(saved(loader))
    with pytest.raises(ValueError, match=r"set_epoch\(1\) would repeat data, since the loaded state is in epoch 2"):
        loader.set_epoch(1)
    loader.set_epoch(2)
    iter(loader)
    assert loader.step == 1
    assert len(loader) - 1 == len(list(copy.deepcopy(loader)))
    loader.set_epoch(3)
    assert (loader.epoch, loader.step) == (3, 0)


packed = st.builds(
    sb.Packed,
    st.integers(4, 40),
    rows=st.integers(1, 3),
    method=st.sampled_from(["fit", "concat"]),
    overlong=st.just("split"),
    tail=st.sampled_from(["short", "fill"]),
)
padded = st.builds(
    sb.Padded, st.integers(33, 100), batch_size=st.none() | st.integers(1, 5), tail=st.sampled_from(["short", "fill"])
)


@given(st.data(), st.lists(st.integers(1, 30), min_size=1, max_size=50), st.sampled_from([packed, padded]))
def test_any_chain_of_resumes_delivers_exactly_what_was_left(drawing, lengths, strategies):
    draw = drawing.draw
    repeats = draw(
        st.none() | st.lists(st.sampled_from([0, 0.5, 1, 2.5]), min_size=len(lengths), max_size=len(lengths))
    )
    data = Toy(lengths, repeats=repeats, jitter=3)
    delivered, expected, state = Counter(), None, None
    for stretch in range(4, 0, -1):
        strategy, ranks, accumulation = draw(strategies), draw(st.integers(1, 4)), draw(st.integers(1, 3))
        options = {"world_size": ranks, "accumulation": accumulation, "seed": draw(st.integers(0, 3)) if state else 0}
        loaders = [toy_loader(strategy, data, rank=rank, **options) for rank in range(ranks)]
        expected = expected or tokens_in(toy_loader(strategy, data))
        for loader in loaders if state else []:
            loader.load_state_dict(state)
        (remaining,) = {loader.remaining for loader in loaders}
        assert remaining % accumulation == 0
        updates = remaining // accumulation
        steps = remaining if stretch == 1 or not updates else draw(st.integers(1, updates)) * accumulation
        batches = [batch for loader in loaders for batch in (islice(loader, steps) if steps < remaining else loader)]
        assert len(batches) == steps * ranks
        assert all(len(batch["indices"]) for batch in batches)
        delivered += tokens_in(batches)
        state = saved(loaders[0])
        assert all(saved(loader) == state for loader in loaders)
        if loaders[0].epoch == 1:
            break
    assert state["epoch"] == 1
    assert delivered == expected


def test_steps_are_numbered_through_an_epoch_that_changed_its_settings():
    whole = plain(toy_loader(accumulation=3))
    loader = resumed(after(3, accumulation=3), sb.Padded(40), accumulation=2)
    assert (loader.step, len(loader)) == (2, 2 + len(loader.plan))
    assert loader.total_updates(1) == 1 + loader.remaining // 2
    by_step = plain(loader[step] for step in range(len(loader)))
    assert by_step[:2] == whole[:2]
    assert by_step[2:] == plain(loader)
    fresh = toy_loader(sb.Padded(40), accumulation=2)
    fresh.set_epoch(1)
    assert plain(loader) == plain(fresh)


def test_settings_that_were_loaded_but_never_used_leave_no_trace():
    state = after(4)
    assert saved(resumed(state, world_size=3)) == state


def test_a_new_seed_applies_from_the_next_epoch():
    old, new = toy_loader(seed=1), toy_loader(seed=2)
    new.set_epoch(1)
    loader = resumed(after(4, seed=1), seed=2)
    assert plain(loader) == plain(old)[4:]
    assert plain(loader) == plain(new)


@pytest.mark.parametrize("changed", [Toy(jitter=1), Toy(repeats=np.full(100, 2.0))])
def test_other_sizes_or_repeats_are_accepted_only_between_epochs(changed):
    with pytest.raises(sb.DataError, match="saved within epoch 0 under other sizes or repeats"):
        resumed(after(4), data=changed)
    loader, fresh = resumed(after(len(toy_loader())), data=changed), toy_loader(data=changed)
    fresh.set_epoch(1)
    assert plain(loader) == plain(fresh)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"data": Toy(fingerprint="other")},
            "saved on other data: its fingerprint is 'toy', and this data's is 'other'",
        ),
        ({"strategy": sb.Packed(64)}, "saved under the strategy 'Padded' and cannot go on under 'Packed'"),
        ({"world_size": 2}, "in the middle of an update, after 1 of its 2 batches.*world_size=1, accumulation=2"),
        ({"accumulation": 1}, "in the middle of an update"),
        ({"strategy": sb.Padded(32)}, "in the middle of an update"),
    ],
)
def test_a_refused_state_changes_nothing(options, message):
    state = after(3, accumulation=2)
    untouched, loader = copy.deepcopy(state), toy_loader(**{"accumulation": 2, **options})
    before = saved(loader)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    assert (saved(loader), state) == (before, untouched)


def test_the_callers_dict_is_neither_changed_nor_kept():
    state = after(3)
    untouched = copy.deepcopy(state)
    loader = resumed(state)
    assert state == untouched
    state.clear()
    assert saved(loader) == untouched


def test_a_state_survives_json_writers_that_drop_a_decimal_point():
    mix = sb.Mix([sb.wrap(range(200), [3] * 200, lambda samples, plan: {})], [1])
    text = json.dumps(after(3, sb.Padded(64), mix))
    assert "[0.0]" in text
    assert resumed(json.loads(text.replace("[0.0]", "[0]")), sb.Padded(64), mix).step == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: json.dumps(state), r"not a loader's state: .*pass the dict that state_dict\(\) returned"),
        (lambda state: {"loader": state}, "not a loader's state"),
        (lambda state: state | {"format": 99}, "format version 99, but this snugbatch knows versions up to 3; upgrade"),
        (lambda state: state | {"planner": 99}, "planner version 99"),
        (lambda state: state | {"epoch": 1}, "damaged: it does not match its checksum"),
        (lambda state: signed(state | {"epoch": -1}), "damaged: epoch must be at least 0, not -1"),
        (lambda state: signed(state | {"begun": "{}"}), "damaged: it lacks 'stretches'"),
    ],
)
def test_a_bad_state_is_explained(change, message):
    with pytest.raises(sb.DataError, match=message):
        resumed(change(after(3)))


def places(value):
    """Each (container, key) in a JSON value."""
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


def test_no_damage_to_a_state_crashes_or_goes_unnoticed():
    loader = resumed(after(2), world_size=2)
    next(iter(loader))
    state = saved(loader)
    expected = plain(resumed(state, world_size=2))
    junk = [None, True, -1, 0, 2, 7, 2**31, 2**63, 10**400, 0.5, float("nan"), "", "x", [], [[]], {}, {"a": 1}, b"1"]
    for place in range(len(list(places(state)))):
        for value in [*junk, KeyError]:
            damaged = copy.deepcopy(state)
            container, key = list(places(damaged))[place]
            if value is KeyError:
                del container[key]
            else:
                container[key] = value
            loader = toy_loader(world_size=2)
            try:
                loader.load_state_dict(damaged)
            except sb.DataError:
                pass
            else:
                assert plain(loader) == expected

            # Whoever writes a matching checksum may get another position, but no crash.
            try:
                loader.load_state_dict(signed(damaged))
            except (ValueError, TypeError):
                continue
            assert loader.remaining == len(list(loader)) <= len(LENGTHS)


def test_a_resume_in_a_later_epoch_plans_that_epoch_alone(monkeypatch):
    loader = toy_loader()
    loader.set_epoch(3)
    next(iter(loader))
    planned, plan = [], planner.plan
    monkeypatch.setattr(planner, "plan", lambda *given, **options: planned.append(options) or plan(*given, **options))
    assert len(list(resumed(saved(loader)))) == loader.remaining
    assert [options["epoch"] for options in planned] == [3]


def test_total_updates_counts_a_resumed_epoch_as_it_was_run():
    loader, whole = resumed(after(20), sb.Padded(256)), toy_loader(sb.Padded(256)).total_updates(1)
    as_run = 20 + len(list(loader))
    assert loader.total_updates(1) == as_run != whole
    loader.set_epoch(0)
    list(loader)
    assert loader.total_updates(1) == whole


@pytest.mark.parametrize(
    "strategy", [sb.Packed(32, rows=2), sb.Packed(16, method="concat"), sb.Padded(40, balance=True)]
)
@pytest.mark.parametrize("resumed_before", [False, True])
def test_a_resume_under_an_equal_product_goes_on_with_the_same_updates(strategy, resumed_before):
    def updates(state, ranks, most=None):
        loaders = [toy_loader(strategy, rank=n, world_size=ranks, accumulation=4 // ranks) for n in range(ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        steps = list(islice(zip(*loaders, strict=True), most and most * 4 // ranks))
        batches = [repr(batch) for step in steps for batch in plain(step)]
        return [sorted(batches[first : first + 4]) for first in range(0, len(batches), 4)], saved(loaders[0])

    start = after(1, strategy) if resumed_before else None
    first, state = updates(start, 2, most=1)
    second, state = updates(state, 4, most=2)
    assert first + second + updates(state, 1)[0] == updates(start, 2)[0]
