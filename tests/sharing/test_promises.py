"""Sharing changes nothing that a model learns, and breaks no promise of a plan."""

import json
import pickle
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.fields import prefixes
from tests.sharing import twins
from tests.sharing.conftest import dialogues
from tests.storage import buckets  # noqa: F401  (It registers watched://.)

pytestmark = pytest.mark.filterwarnings("ignore:truncation leaves")
FIXTURES = Path(__file__).parent.parent / "fixtures"
FEW = settings(max_examples=settings().max_examples // 4)
PACKED = st.builds(
    sb.Packed,
    st.sampled_from([150, 400]),
    rows=st.integers(1, 3),
    max_length=st.sampled_from([None, None, 33, 45]),
    overlong=st.just("truncate"),
    tail=st.sampled_from(["short", "fill"]),
    balance=st.booleans(),
    share=st.just(True),
)
RANKS = st.fixed_dictionaries({"world_size": st.sampled_from([1, 2, 3, 70]), "accumulation": st.integers(1, 2)})


def every_batch(plan):
    return [plan.batch(step, rank) for step in range(len(plan)) for rank in range(plan.world_size)]


def learnt(batches):
    return Counter(target for batch in batches for target in twins.predictions(batch))


@FEW
@given(PACKED, RANKS, st.booleans(), st.booleans())
def test_a_model_meets_the_same_targets_as_without_sharing(tokens, closed, strategy, ranks, mixed, shuffle):
    data = sb.Mix([tokens.select(range(5, 45)), closed], [3, 1]) if mixed else closed
    plans = [sb.plan(data, replace(strategy, share=share), shuffle=shuffle, **ranks) for share in (True, False)]
    ours, plain = ([data.collate(batch) for batch in every_batch(plan)] for plan in plans)
    assert learnt(ours) == learnt(plain)
    assert {batch["input_ids"].shape[1] for batch in ours} == {strategy.capacity}
    assert max(len(batch["input_ids"]) for batch in ours) <= strategy.rows
    update = ours[: ranks["world_size"] * ranks["accumulation"]]
    assert ours[0]["num_items_in_batch"] == max(learnt(update).total(), 1) / ranks["world_size"]

    stats, planned = plans[0].stats, every_batch(plans[0])
    assert all(len(batch) for batch in planned) and not len(plans[0]) % ranks["accumulation"]
    computed = sum(batch.own_lengths[~batch.filler].sum() for batch in planned)
    assert (stats.tokens, stats.reuse) == (plans[1].stats.tokens, stats.tokens / computed)
    assert stats.fill == pytest.approx(computed / sum(batch["input_ids"].size for batch in ours))


@FEW
@given(PACKED, RANKS, st.booleans(), st.sampled_from([1, 1, 5]))
def test_each_side_of_a_packed_pair_can_be_told(pairs, strategy, ranks, share, multiple_of):
    unit = 1 if share or strategy.max_length else multiple_of
    data = sb.Mix([pairs.select(range(20)), pairs.select(range(20, 60))])
    plan = sb.plan(data, replace(strategy, share=share, multiple_of=unit), **ranks)
    delivered, computed, kept = [], 0, strategy.max_length
    for batch in map(data.collate, every_batch(plan)):
        samples, weights = [pairs[index] for index in batch["indices"]], batch["loss_weights"].tolist()
        sides = [(sample[side][:kept].tolist(), sample) for side in ("chosen", "rejected") for sample in samples]
        targets = list(zip(batch["side_ids"][batch["labels"] >= 0], twins.predictions(batch), strict=True))
        for number, (ids, sample) in enumerate(sides):
            assert batch["input_ids"].ravel()[twins.seen_by(batch, batch["last_tokens"][number])].tolist() == ids
            assert batch["side_lengths"][number] == len(ids)
            trained = (np.arange(len(ids)) >= sample["prompt_length"]) * weights[number % len(samples)]
            assert [own for side, own in targets if side == number] == twins.predictions_alone(ids, trained)
        delivered += batch["indices"][batch["loss_weights"] > 0].tolist()
        computed += np.count_nonzero(batch["side_ids"] >= 0) * all(weights)
    assert sorted(delivered) == list(range(len(pairs)))
    assert computed == round(plan.stats.tokens / plan.stats.reuse)
    assert (plan.stats.reuse > 1) == share


@FEW
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([150, 400]), st.integers(1, 2)), min_size=2, max_size=4))
def test_an_epoch_resumes_exactly_though_share_changes(tokens, pairs, legs):
    for data in tokens, pairs:
        state, batches = None, []
        for number, (share, capacity, steps) in enumerate(legs, 1):
            loader = sb.Loader(data, sb.Packed(capacity, share=share), workers=0)
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            steps = loader.remaining if number == len(legs) else min(steps, loader.remaining - 1)
            batches += [batch for _, batch in zip(range(steps), loader, strict=False)]
            state = loader.state_dict()
        assert learnt(batches) == learnt(sb.Loader(data, sb.Packed(400), workers=0))


@pytest.mark.parametrize("kind", ["tokens", "pairs"])
def test_a_stream_shares_and_resumes(request, kind):
    data = request.getfixturevalue(kind)

    def stream(share):
        return sb.Stream({"chat": data}, [sb.Phase(60, sb.Packed(400, share=share))], workers=0)

    whole, first = list(stream(True)), stream(True)
    begun = [batch for _, batch in zip(range(7), first, strict=False)]
    same, plain = stream(True), stream(False)
    for resumed in same, plain:
        resumed.load_state_dict(first.state_dict())
    np.testing.assert_equal([*begun, *same], whole)
    once = learnt(sb.Loader(data, sb.Packed(400), workers=0))
    for batches in whole, [*begun, *plain]:
        passes = [times / once[target] for target, times in learnt(batches).items()]
        assert len(passes) == len(once) and max(passes) - min(passes) <= 2
    assert learnt(whole).total() > 1.5 * learnt(stream(False)).total()
    assert np.mean([batch["input_ids"] > 0 for batch in whole]) > 0.8  # A window of so few samples has few rows.


def test_rows_vary_between_epochs_and_updates_are_mixed(tmp_path):
    data = sb.Mix([dialogues(tmp_path / "a", 0, 1000), dialogues(tmp_path / "b", 1, 1000)], total=200_000)
    plans = [sb.plan(data, sb.Packed(300, share=True), epoch=epoch) for epoch in (0, 1)]
    rows = [[tuple(sorted(batch.indices)) for batch in plan.batches()] for plan in plans]
    assert len(set(rows[0]) & set(rows[1])) < 0.02 * len(rows[0])
    assert sum(len(set(row)) < len(row) for row in rows[0]) < 0.05 * len(rows[0])  # Copies are kept apart.
    means = [data.sizes()[list(row)].mean() for row in rows[0]]
    assert abs(np.corrcoef(means[1:], means[:-1])[0, 1]) < 0.2
    assert plans[0].stats.fill > 0.98


def test_plans_do_not_depend_on_shards_and_need_none_fetched(tokens, tmp_path):
    asked, strategy = [], sb.Packed(400, share=True)
    url = tokens.upload(f"watched://{tmp_path}/bucket").url
    remote = sb.Tokens(url, cache=tmp_path / "cache", storage_options={"before": lambda _, name: asked.append(name)})
    rows = [
        [(batch.indices.tolist(), batch.shared.tolist()) for batch in sb.plan(data, strategy).batches()]
        for data in (tokens, remote, dialogues(tmp_path / "one shard", 0))
    ]
    assert tokens.summary()["shards"] > 1 and rows[0] == rows[1] == rows[2]
    assert not [name for name in asked if name.endswith(".arrow")]


def test_colliding_hashes_give_an_error_and_no_batch(tmp_path, monkeypatch):
    def colliding(ids, added):
        columns = prefixes.prefix_columns(ids, added)
        columns["prefix_hashes"].values[:] = 1
        return columns

    monkeypatch.setattr("snugbatch.fields.chat_text.prefix_columns", colliding)
    with pytest.raises(sb.DataError, match=r"but does not have them; .* build the store again"):
        list(sb.Loader(dialogues(tmp_path / "store", 0), sb.Packed(400, share=True), workers=0))


def test_a_shared_batch_has_a_mask_that_no_model_can_read(tokens):
    batches = list(sb.Loader(sb.Tokens(tokens.path, fixed_shapes=True), sb.Packed(400, share=True), workers=0))
    assert learnt(batches) == learnt(sb.Loader(tokens, sb.Packed(400), workers=0))
    assert len({(len(batch["node_bounds"]) - 1, len(batch["subtree_ends"])) for batch in batches}) == 1
    assert "cu_seq_lens_q" not in batches[0]
    with pytest.raises(AttributeError, match=r"use_packed_attention\(model\) first"):
        pickle.loads(pickle.dumps(batches[0]))["attention_mask"].ndim  # noqa: B018


def test_what_cannot_share_is_refused_with_the_fix(tokens, pairs):
    shared, stores = sb.Packed(400, share=True), FIXTURES / "stores/format-1"
    for options in {"method": "concat"}, {"overlong": "split"}, {"multiple_of": 8}:
        with pytest.raises(ValueError, match="share keeps each sample whole"):
            replace(shared, **options)
    for data, message in [
        ([5, 6], "plan Tokens or Preferences, and not their sizes"),
        (sb.Tokens(stores / "tokenized"), "needs hashes that .*tokenized lacks; build its input again"),
        (sb.Mix([sb.Preferences(stores / "preferences")]), "needs hashes that"),
        (sb.Tokens(FIXTURES / "vision/format-1/store"), "not for dialogues with images"),
        (sb.Tokens(tokens.path, masking=0.1, mask_id=5), "cannot be had with masking="),
        (sb.Tokens(tokens.path, extras="attention_mask"), "cannot be had with extras='attention_mask'"),
    ]:
        with pytest.raises(ValueError, match=message):
            sb.plan(data, shared)
    with pytest.raises(sb.DataError, match="but a row holds two sequences of 50"):
        sb.plan(pairs, sb.Packed(100))


@pytest.mark.parametrize("kind", ["tokens", "pairs"])
def test_the_command_advises_sharing_and_the_report_draws_a_tree(request, kind, cli, tmp_path):
    path, page = request.getfixturevalue(kind).path, tmp_path / "report.html"
    shared = cli("plan", path, "--pack", 400, "--share", "--json", "--html", page).json
    assert shared["reuse"] > 2 and "trees, first row" in page.read_text("utf-8")
    advised = cli("plan", path, "--pack", 400, "--html", page).out
    assert f"--pack 400 --share would make it {shared['reuse']:.2f}" in advised
    assert "Many samples start alike" in page.read_text("utf-8")
    assert "--share would make it" in cli("plan", path, "--budget", 400).out
    assert "share=True" in cli("plan", path, "--share").out
