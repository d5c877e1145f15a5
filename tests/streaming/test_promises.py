"""What holds for any sources, phases and resumes."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.loading.streaming import window
from snugbatch.loading.streaming.position import state_from_json
from snugbatch.loading.streaming.sources import Sources
from tests.storage.test_token_files import write_pair
from tests.streaming.tokens import NAMES, SPAN, contents, ids_in, opened, rows_of, run

# With a source of three samples, each update is a window of its own.
FEW = settings(max_examples=settings().max_examples // 4)
LOSSLESS = st.one_of(
    st.builds(
        sb.Packed,
        st.sampled_from([16, 64, 256]),
        rows=st.integers(1, 3),
        method=st.sampled_from(["fit", "concat"]),
        max_length=st.sampled_from([None, 8]),
        multiple_of=st.sampled_from([1, 4]),
        overlong=st.just("split"),
        balance=st.booleans(),
    ),
    st.builds(sb.Padded, st.sampled_from([256, 999]), same_size=st.booleans(), balance=st.booleans()),
    st.builds(sb.Padded, batch_size=st.integers(1, 9)),
)
WEIGHTS = st.dictionaries(st.sampled_from(NAMES), st.sampled_from([0.01, 0.3, 1, 2]), min_size=1)
PHASES = st.lists(st.builds(sb.Phase, st.integers(1, 12), LOSSLESS, weights=WEIGHTS), min_size=1, max_size=3)
OPTIONS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 1),
        "shuffle_shards": st.sampled_from([1, 4, 100]),
        "world_size": st.integers(1, 2),
        "accumulation": st.integers(1, 2),
    }
)


def used_by(phases, sources):
    return {name: data for name, data in sources.items() if any(name in phase.weights for phase in phases)}


def taken_and_not_due(name, data, state):
    """How often each token must have come, from the source's order and the state alone."""
    cursor = state_from_json(state).position.cursors[name]
    order, starts = Sources({name: data}).orders[name], np.append(0, data.sizes().cumsum())
    counts = np.zeros(starts[-1], int)
    passes = int(cursor.open_places.min(initial=cursor.place)) // len(data)
    for index in order.indices(cursor, np.setdiff1d(np.arange(passes * len(data), cursor.place), cursor.due)):
        counts[starts[index] : starts[index + 1]] += 1
    for index, (_, start, length) in zip(order.indices(cursor, cursor.rests[:, 0]), cursor.rests, strict=True):
        counts[starts[index] + start : starts[index] + start + length] -= 1
    return counts + passes


@FEW
@given(st.lists(st.tuples(PHASES, OPTIONS, st.integers(1, 20)), min_size=1, max_size=4))
def test_each_token_comes_once_a_pass_through_any_chain_of_resumes(stores, legs):
    sources, state, delivered, done = opened(stores), None, [], 0
    for phases, options, updates in legs:
        phases = [*phases, sb.Phase(done + updates, phases[0].strategy, weights=phases[0].weights)]
        new, state = run(used_by(phases, sources), phases, updates, state=state, **options)
        delivered, done = delivered + new, done + updates
        assert len(delivered) == done == state["update"]
    ids = ids_in(delivered)
    for number, name in enumerate(NAMES):
        counts = np.bincount(ids[ids // SPAN == number] % SPAN, minlength=sources[name].sizes().sum())
        if name in state_from_json(state).position.cursors:
            assert counts.tolist() == taken_and_not_due(name, sources[name], state).tolist()
        assert name == "tiny" or np.ptp(counts) <= 2


@pytest.mark.parametrize("strategy", [sb.Packed(32, rows=2, overlong="split"), sb.Packed(32, rows=2, method="concat")])
def test_a_source_is_used_up_before_any_of_it_comes_again(stores, strategy):
    """Judged by the batches alone, with a change at every resume."""
    sources, state, delivered = opened(stores, "web", "books"), None, []
    for leg in range(40):
        phases = [sb.Phase(10**6, strategy, weights={"web": 2 + leg % 3, "books": 1})]
        new, state = run(sources, phases, 15, state=state, seed=leg, shuffle_shards=4 + leg % 2)
        delivered += new
    ids, size = ids_in(delivered), sources["web"].sizes().sum()
    web = ids[ids < SPAN]
    for passes in (1, 2):
        assert np.bincount(web[: int((passes - 0.1) * size)]).max() == passes
        assert np.bincount(web[: int((passes + 0.1) * size)], minlength=size).min() == passes


@FEW
@given(PHASES, OPTIONS, st.floats(0, 1))
def test_a_resume_without_a_change_gives_the_very_same_batches(stores, phases, options, when):
    sources = opened(stores)
    options |= {"rank": options["world_size"] - 1}
    stream, resumed = sb.Stream(sources, phases, **options), sb.Stream(sources, phases, workers=0, **options)
    states, batches = [stream.state_dict()], []
    for batch in stream:
        batches.append(batch)
        states.append(stream.state_dict())
    step = round(when * len(stream))
    resumed.load_state_dict(json.loads(json.dumps(states[step])))
    assert (resumed.step, resumed.state_dict(), len(batches)) == (step, states[step], len(stream))
    np.testing.assert_equal(list(resumed), batches[step:])
    assert resumed.state_dict() == states[-1]


@FEW
@given(PHASES, st.integers(0, 10))
def test_updates_are_full_and_the_same_for_any_factoring_also_across_a_resume(stores, phases, stop):
    sources = opened(stores)
    whole, _ = run(sources, phases, world_size=4)
    first, state = run(sources, phases, stop, world_size=2, accumulation=2)
    rest, _ = run(sources, phases, state=state, accumulation=4)
    assert contents(first + rest) == contents(whole)
    strategies = [phase.strategy for phase in phases for _ in range(phase.updates)]
    for strategy, update in zip(strategies, whole, strict=True):
        assert len({batch["num_items_in_batch"] for batch in update}) == 1
        for batch in update:
            assert all(rows_of(batch))
            if strategy.packs:
                assert batch["input_ids"].shape == (strategy.rows, strategy.capacity)
            elif strategy.batch_size:
                assert len(batch["input_ids"]) == strategy.batch_size
            else:
                assert batch["input_ids"].size <= strategy.budget


@FEW
@given(PHASES, st.integers(0, 30), st.randoms())
def test_samples_at_names_what_an_update_holds(stores, phases, stop, chance):
    sources = opened(stores)
    updates, _ = run(sources, phases, accumulation=2)
    stream = sb.Stream(sources, phases, world_size=2, rank=1)
    stream.load_state_dict(run(sources, phases, stop, accumulation=2)[1])
    for update in chance.choices(range(len(updates)), k=4):
        pieces = stream.samples_at(update)
        named = [sources[name][sample]["tokens"][start : start + length] for name, sample, start, length in pieces]
        assert sorted(np.concatenate(named)) == sorted(ids_in([updates[update]]))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Sizes alone matter here, so the ids are a file of zeros that takes no room."""

    def pair(name, lengths):
        prefix = write_pair(tmp_path_factory.mktemp("large") / name, [])
        head = prefix.with_suffix(".idx").read_bytes()[:18] + np.array([len(lengths), len(lengths) + 1]).tobytes()
        tables = [lengths.astype(np.int32), 2 * (lengths.cumsum() - lengths), np.arange(len(lengths) + 1)]
        prefix.with_suffix(".idx").write_bytes(head + b"".join(table.tobytes() for table in tables))
        with prefix.with_suffix(".bin").open("wb") as file:
            file.truncate(2 * lengths.sum())
        return sb.Tokens.from_megatron(prefix)

    rng = np.random.default_rng(0)
    mus = {"chat": 4.5, "web": 6.3, "books": 8.5}
    return {name: pair(name, rng.lognormal(mu, 1, 100_000).astype(int) + 1) for name, mu in mus.items()}


@pytest.mark.parametrize(
    "strategy",
    [
        sb.Packed(2048, overlong="split"),
        sb.Packed(2048, rows=8, overlong="truncate"),
        sb.Packed(2048, rows=2, method="concat"),
        sb.Padded(8192, max_length=2048, overlong="skip"),
        sb.Padded(batch_size=8, max_length=2048, overlong="truncate"),
    ],
    ids=str,
)
def test_a_phase_of_a_thousand_updates_has_its_shares_to_a_tenth_of_a_point(large, strategy):
    weights = [{"chat": 0.05, "web": 0.8, "books": 0.15}, {"chat": 0.5, "web": 0.3, "books": 0.2}]
    stream = sb.Stream(large, [sb.Phase(1000, strategy, weights=own) for own in weights], workers=0)
    forecast, tokens = stream.stats, [dict.fromkeys(large, 0), dict.fromkeys(large, 0)]
    for update in range(2000):
        for piece in stream.samples_at(update):
            tokens[update // 1000][piece.source] += piece.length
    for _ in stream:
        pass
    for name, stats in stream.stats.items():
        assert stats.tokens == (tokens[0][name], tokens[1][name])
        assert stats.shares == pytest.approx([own[name] for own in weights], abs=0.001)
        assert stats.passes == pytest.approx(forecast[name].passes, rel=0.15)


@pytest.mark.parametrize("method", ["fit", "concat"])
@pytest.mark.parametrize("world_size", [1, 1024])
def test_a_state_is_small_at_any_update(large, method, world_size):
    for weights in [{"chat": 1}, {"books": 1}, {"chat": 1, "web": 2, "books": 3}]:
        phase = sb.Phase(10**6, sb.Packed(2048, rows=4, method=method, overlong="split"), weights=weights)
        stream = sb.Stream(large, [phase], rank=0, world_size=world_size, workers=0)
        stream.samples_at(0)
        own = stream._window = stream._inspected
        for update in np.linspace(0, own.stop, 5, dtype=int).tolist():
            stream._step = update
            assert len(json.dumps(stream.state_dict())) < 100_000


def test_what_is_left_over_comes_in_the_next_window(stores, monkeypatch):
    """Even a sample that fits nowhere well."""
    monkeypatch.setattr(window, "_PIECES_A_WINDOW", 40)
    stream = sb.Stream(opened(stores, "web"), [sb.Phase(400, sb.Packed(33))], workers=0)
    for _ in stream:
        cursor = state_from_json(stream.state_dict()).position.cursors["web"]
        assert cursor.place - cursor.open_places.min(initial=cursor.place) < 100
