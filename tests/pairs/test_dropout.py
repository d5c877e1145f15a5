import json
import pickle
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snugbatch as sb
from tests.pairs.corpus import (
    WORDS,
    batches,
    build,
    every_piece,
    plain,
    rows_by_index,
    segmenter,
    sentences,
    with_codes,
)

TRAINING = {"dropout": (0.3, 0.2), "dropout_rate": 0.6, "variants": 3}
STRATEGY = sb.Padded((96, 160, 400))
ROOMY = sb.Padded(4096)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("many"), sentences(2500)
    return lines, build(folder, lines, lines, **with_codes(folder, every_piece()))


@pytest.mark.parametrize("rate", [0.1, 0.5, 1.0])
def test_dropout_gives_as_many_pieces_as_subword_nmt(many, rate):
    lines, stored = many
    random.seed(0)
    theirs = sum(len(each.segment(line, dropout=rate).split()) for each in [segmenter()] for line in lines)
    source, target = (sb.Pairs(stored.path, dropout=(rate, 0)).sizes() - 1).sum(axis=0)
    assert source == pytest.approx(theirs, rel=0.015)
    assert target == (stored.sizes()[:, 1] - 1).sum()


def test_one_draw_decides_for_both_sides_whether_a_pair_is_segmented_anew(many):
    _, stored = many
    full, some = (sb.Pairs(stored.path, dropout=1.0, dropout_rate=rate).sizes() for rate in (1.0, 0.6))
    can_change = (full != stored.sizes()).all(axis=1)
    changed = (some != stored.sizes())[can_change]
    assert np.array_equal(changed[:, 0], changed[:, 1])
    assert changed.mean() == pytest.approx(0.6, abs=0.03)
    assert np.array_equal(sb.Pairs(stored.path, dropout=1.0, dropout_rate=0).sizes(), stored.sizes())


def test_draws_differ_between_samples_sides_epochs_and_seeds_and_leave_the_stored_form_alone(tmp_path):
    lines = [" ".join(WORDS)] * 16
    stored = build(tmp_path, lines, lines, **with_codes(tmp_path, every_piece()))
    data, before, seen = sb.Pairs(stored.path, dropout=0.3), stored[0]["source"], set()
    for seed, epoch in [(0, 0), (0, 1), (1, 0)]:
        collated = batches(data, ROOMY, seed=seed, epoch=epoch)
        seen |= {tuple(ids) for side in ("source", "target") for ids in rows_by_index(collated, side).values()}
    assert len(seen) == 16 * 2 * 3
    assert {data.decode(ids) for ids in seen} == {lines[0]}
    assert np.array_equal(data[0]["source"], before)


@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_dropout_never_adds_an_unknown_token(tmp_path, rate):
    # The vocabulary has only the file's pieces, and the last word in a form that the codes do not give.
    lines = [*map(segmenter().process_line, sentences(60)), "regen qq"]
    vocab = [piece for line in lines for piece in line.split()]
    stored = build(tmp_path, [f"-1 {line}" for line in lines], lines, dialect="sltunet", **with_codes(tmp_path, vocab))
    drawn = rows_by_index(batches(sb.Pairs(stored.path, dropout=rate), ROOMY), "target")
    assert not any(1 in ids for ids in drawn.values())
    assert [stored.decode(drawn[i]) for i in range(len(lines))] == [line.replace("@@ ", "") for line in lines]
    assert any(ids != stored[i]["target"].tolist() for i, ids in drawn.items())


def test_the_tag_stays_whole(signs):
    data = sb.Pairs(signs, dropout=1.0)
    ids = rows_by_index(batches(data, ROOMY), "source")[0]
    tag, *pieces, eos = (data.source_vocab[i].removesuffix("@@") for i in ids)
    assert (tag, eos, {len(piece) for piece in pieces}) == ("<aug>", "<eos>", {1})


def test_a_draw_that_would_be_overlong_falls_back_to_the_stored_form(signs):
    stored, data = sb.Pairs(signs), sb.Pairs(signs, dropout=1.0)
    longest = int(stored.sizes()[:, 1].max())
    too_long = data.sizes()[:, 1] > longest
    assert 0 < too_long.mean() < 1
    drawn = rows_by_index(batches(data, sb.Padded(4096, max_length={"target": longest})), "target")
    for i, ids in drawn.items():
        assert ids == stored[i]["target"].tolist() if too_long[i] else len(ids) == data.sizes()[i, 1]


@settings(max_examples=20)
@given(
    lines=st.lists(st.lists(st.sampled_from([*WORDS, "ß", "నమ"]), min_size=1, max_size=6), min_size=1, max_size=25),
    dropout=st.tuples(st.floats(0, 1), st.floats(0, 1)),
    rate=st.sampled_from([0.5, 1.0]),
    budgets=st.tuples(st.integers(2, 80), st.integers(2, 80)),
    ranks=st.integers(1, 5),
    epoch=st.integers(0, 9),
)
@pytest.mark.filterwarnings("ignore:.*unknown")
def test_each_pair_comes_once_at_its_planned_length_within_every_budget(
    tmp_path_factory, lines, dropout, rate, budgets, ranks, epoch
):
    folder, source = tmp_path_factory.mktemp("generated"), [" ".join(words) for words in lines]
    stored = build(folder, source, source[::-1], **with_codes(folder, every_piece()))
    data = sb.Pairs(stored.path, dropout=dropout, dropout_rate=rate)
    plan, seen = sb.plan(data, sb.Padded(budgets, overlong="truncate"), world_size=ranks, epoch=epoch), []
    elsewhere = pickle.loads(pickle.dumps(data))  # has not planned, so it makes the draws again
    for planned in (plan.batch(step, rank) for step in range(len(plan)) for rank in range(ranks)):
        batch = data.collate(planned)
        assert plain(batch) == plain(elsewhere.collate(planned))
        seen += batch["indices"][batch["loss_weights"] == 1].tolist()
        for column, side in enumerate(("source", "target")):
            ids = batch[side]
            assert ids.size <= budgets[column]
            assert (ids != 0).sum(axis=1).tolist() == planned.lengths[:, column].tolist()
            assert (ids[np.arange(len(ids)), batch[f"{side}_lengths"] - 1] == 2).all()
            assert all(
                (row == 1).sum() <= (stored[i][side] == 1).sum() for i, row in zip(batch["indices"], ids, strict=True)
            )
    assert sorted(seen) == list(range(len(lines)))


@pytest.mark.filterwarnings("error")
def test_a_loader_for_evaluation_warns_of_draws(signs):
    stored, drawn = sb.Pairs(signs), sb.Pairs(signs, variants=True)
    sb.Loader(stored, STRATEGY, shuffle=False)
    sb.Loader(drawn, STRATEGY)
    for data in (drawn.split(0.1, augment=True)[1], sb.Mix([stored, drawn])):
        with pytest.warns(UserWarning, match="shuffle=False is for evaluation, but this data has augmentation"):
            sb.Loader(data, STRATEGY, shuffle=False)


def test_an_epoch_too_large_to_keep_its_draws_gives_the_same_batches(signs, monkeypatch):
    kept = plain(batches(sb.Pairs(signs, **TRAINING), STRATEGY))
    monkeypatch.setattr("snugbatch.fields.drawn_ids.KEPT_IDS", 0)
    monkeypatch.setattr("snugbatch.fields.drawn_ids._ROWS_AT_ONCE", 7)
    assert plain(batches(sb.Pairs(signs, **TRAINING), STRATEGY)) == kept


def test_a_batch_planned_for_another_epochs_sizes_is_refused(signs):
    data = sb.Pairs(signs, **TRAINING)
    plan = sb.plan(data.sizes(epoch=3), STRATEGY, epoch=4)
    with pytest.raises(ValueError, match="with the seed and epoch that its sizes were drawn for"):
        [data.collate(plan.batch(step)) for step in range(len(plan))]


def test_a_resume_under_dropout_is_exact(signs):
    def loader():
        return sb.Loader(sb.Pairs(signs, **TRAINING), STRATEGY, seed=3, workers=2)

    whole, stopped, resumed = loader(), loader(), loader()
    expected = plain([*whole, *whole])
    done = [batch for _, batch in zip(range(5), stopped, strict=False)]
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert plain([*done, *resumed, *resumed]) == expected


def test_a_resume_under_a_smaller_budget_lets_draws_fall_back(signs):
    data, seen = sb.Pairs(signs, dropout=1.0), []
    tight = int(sb.Pairs(signs).sizes()[:, :2].max())
    stopped, resumed = (sb.Loader(data, sb.Padded(budget), workers=0) for budget in (400, tight))
    seen += next(iter(stopped))["indices"].tolist()
    resumed.load_state_dict(stopped.state_dict())
    for batch in resumed:
        seen += batch["indices"].tolist()
        assert max(batch["source"].size, batch["target"].size) <= tight
    assert sorted(seen) == list(range(len(data)))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dropout": (0.1,)}, TypeError, "one for each side"),
        ({"dropout": (0.1, 2)}, ValueError, "dropout on the target must be from 0 to 1"),
        ({"dropout_rate": -1}, ValueError, "dropout_rate must be from 0 to 1"),
        ({"variants": 2.5}, TypeError, "variants must be a whole number"),
        ({"layout": "vietocr"}, ValueError, "layout must be one of"),
    ],
)
def test_bad_options_are_refused_on_opening(signs, options, error, words):
    with pytest.raises(error, match=words):
        sb.Pairs(signs, **options)
