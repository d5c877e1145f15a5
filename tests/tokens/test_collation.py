import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.fields.ids import IdsReader
from tests.tokens import twins

EOS, PAD = 2, 9


def opened(tmp_path, records, eos=None, **options):
    return sb.Tokens(sb.Tokens.build(records, tmp_path / "store", eos=eos).path, **options)


def only_batch(data, strategy):
    (batch,) = sb.Loader(data, strategy, shuffle=False, workers=0)
    return batch


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Shards of several widths, with and without loss flags, and samples with and without a closing EOS."""
    rng = np.random.default_rng(0)
    samples = []
    for number in range(90):
        ids = rng.integers(0, [200, 60_000, 2**33][number // 30], rng.integers(2, 30)).tolist()
        trained = (rng.random(len(ids)) < (0.5 if number // 15 % 2 else 1)).tolist()
        samples.append([*zip(ids, trained, strict=True), (EOS if number % 2 else 1, True)])
    folder = tmp_path_factory.mktemp("varied")
    path = twins.write_jsonl(folder / "a.jsonl", twins.as_records(samples))
    tokenizer = sb.Tokenizer.train(texts=["a"], vocab_size=259, unit="byte", special=["<a>", "<b>", "</s>"])
    data = sb.Tokens.build(path, folder / "store", shard_bytes=1500, tokenizer=tokenizer)
    eos = data.summary()["eos_id"]
    samples = [[*sample[:-1], (eos if sample[-1][0] == EOS else 1, True)] for sample in samples]
    twins.write_jsonl(path, twins.as_records(samples))
    data = sb.Tokens.build(path, folder / "store", shard_bytes=1500, tokenizer=tokenizer, overwrite=True)
    return samples, sb.Tokens(data.path, pad_id=PAD, extras="segment_ids"), eos


tails = st.sampled_from(["short", "fill"])
strategies = st.builds(
    sb.Packed,
    st.integers(4, 64),
    rows=st.integers(1, 4),
    method=st.sampled_from(["fit", "concat"]),
    max_length=st.none() | st.integers(2, 40),
    overlong=st.sampled_from(["split", "truncate"]),
    tail=tails,
) | st.builds(
    sb.Padded,
    st.integers(8, 200),
    max_length=st.none() | st.integers(2, 40),
    multiple_of=st.sampled_from([1, 8]),
    overlong=st.just("truncate"),
    tail=tails,
)


@pytest.mark.filterwarnings("ignore:truncation leaves")
@given(
    strategies,
    st.lists(st.integers(0, 89), min_size=1, max_size=20),
    st.integers(1, 3),
    st.integers(1, 2),
    st.booleans(),
)
def test_batches_equal_the_plain_twin(varied, strategy, chosen, world_size, accumulation, mixed):
    samples, data, eos = varied
    samples, half = [samples[i] for i in chosen], len(chosen) // 2
    data = sb.Mix([data.select(chosen[:half]), data.select(chosen[half:])]) if mixed else data.select(chosen)
    plan = sb.plan(data, strategy, world_size=world_size, accumulation=accumulation)
    for step in range(min(len(plan), 4)):
        for rank in range(world_size):
            batch = plan.batch(step, rank)
            assert twins.plain(data.collate(batch)) == twins.collate(samples, batch, PAD, eos)


def test_padding_that_equals_eos_is_the_only_thing_masked(tmp_path):
    batch = only_batch(opened(tmp_path, [[7, 8, 9, 2], [7, 2]], pad_id=2), sb.Padded(8, slack=0))
    rows = sorted(zip(*(batch[key].tolist() for key in ("input_ids", "attention_mask", "labels")), strict=True))
    assert rows == [([7, 2, 2, 2], [1, 1, 0, 0], [-100, 2, -100, -100]), ([7, 8, 9, 2], [1, 1, 1, 1], [-100, 8, 9, 2])]
    assert batch["input_ids"].dtype == batch["labels"].dtype == np.int64


def test_packed_documents_stay_apart(tmp_path):
    data = opened(tmp_path, [[11, 12, 13], [21, 22]], extras=["attention_mask", "indices"])
    batch = only_batch(data, sb.Packed(5, method="concat"))
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
    assert (batch["cu_seq_lens_q"].tolist(), batch["cu_seq_lens_q"].dtype) == ([0, 3, 5], np.int32)
    assert batch["labels"].tolist() == [[-100, 12, 13, -100, 22]]
    assert batch["indices"].tolist() == [0, 1]
    assert batch["attention_mask"].dtype == np.float32
    seen = [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 1, 1]]
    assert (batch["attention_mask"] == 0).astype(int).tolist() == [[seen]]


def test_each_batch_knows_the_targets_of_its_whole_update(tmp_path):
    data = opened(tmp_path, [[1] * 3, [1] * 9])
    assert [batch["num_items_in_batch"] for batch in sb.Loader(data, sb.Padded(9), accumulation=2)] == [10, 10]
    assert [sb.Loader(data, sb.Padded(9), world_size=2, rank=r)[0]["num_items_in_batch"] for r in (0, 1)] == [5, 5]


def test_an_update_without_targets_divides_by_one(tmp_path):
    assert only_batch(opened(tmp_path, [[1]]), sb.Packed(4))["num_items_in_batch"] == 1


def test_a_document_longer_than_a_row_is_split_cut_or_named(tmp_path):
    data = opened(tmp_path, twins.write_jsonl(tmp_path / "a.jsonl", [[5], list(range(10, 20))]), eos=EOS).select([1])
    with pytest.raises(sb.DataError, match=r"a\.jsonl:2: sample 0 has 11 tokens, but a row holds 8"):
        sb.Loader(data, sb.Packed(8))
    split = [token for batch in sb.Loader(data, sb.Packed(8, overlong="split")) for token in batch["input_ids"][0]]
    assert sorted(token for token in split if token != EOS) == list(range(10, 20))
    cut = sb.Loader(data, sb.Packed(8, overlong="truncate"))
    assert cut[0]["input_ids"].tolist() == [[10, 11, 12, 13, 14, 15, 16, EOS]]
    assert (cut.plan.stats.truncated, cut.plan.stats.tokens_cut) == (1, 3)


def test_truncation_that_leaves_no_target_is_reported_and_trains_no_eos(tmp_path, cli):
    data = opened(tmp_path, [[-5] * 6 + [6, 7], [-5, 6, 7, 8, 9]], eos=EOS)
    with pytest.warns(sb.DataWarning, match=r"leaves 1 sample with no target, the first at <records>:1"):
        loader = sb.Loader(data, sb.Padded(8, max_length=4, overlong="truncate"))
    assert sorted(loader[0]["labels"].tolist()) == [[-100] * 4, [-100, 6, 7, -100]]
    assert (loader[0]["input_ids"][:, -1].tolist(), loader[0]["num_items_in_batch"]) == ([EOS, EOS], 2)
    assert cli("plan", data.path, "--pack", 4, "--overlong", "truncate", "--json").json["no_target"] == 1


def test_a_plan_for_other_data_is_refused_not_read_out_of_bounds(tmp_path):
    data = opened(tmp_path, [[1, 2], [3]])
    for sizes in ([2, 50], [1, 1, 1]):
        with pytest.raises(ValueError, match="planned for other data"):
            data.collate(sb.plan(sizes, sb.Packed(64)).batch(0))


def test_the_first_id_past_a_vocabulary_is_found(tmp_path):
    data = opened(tmp_path, [[1], [2, 70], [90]])
    assert [data.first_sample_with_id_from(limit) for limit in (1, 70, 71, 91)] == [0, 1, 2, None]
    assert sb.Mix([data.select([0]), data.select([0, 2])]).first_sample_with_id_from(80) == 2


@pytest.mark.parametrize("options", [{"extras": ["mask"]}, {"layout": "vietocr"}, {"pad_id": -1}])
def test_bad_opening_options(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        opened(tmp_path, [[1]], **options)


@pytest.mark.parametrize("method", ["fit", "concat"])
def test_with_multiple_of_each_piece_is_padded_within_its_segment(tmp_path, method):
    samples = [list(range(1, length + 1)) for length in (5, 3, 9, 4, 1, 20)]
    data = sb.Tokens(sb.Tokens.build(samples, tmp_path / "store").path, extras=["segment_ids"])
    loader = sb.Loader(data, sb.Packed(12, rows=2, method=method, overlong="split", multiple_of=4))
    for batch, planned in zip(loader, sb.plan(data, loader.strategy).batches(), strict=True):
        assert not (batch["cu_seq_lens_q"] % 4).any()
        assert ((batch["segment_ids"] > 0) == (batch["input_ids"] > 0)).all()
        assert ((batch["labels"] > 0) == ((batch["input_ids"] > 0) & (batch["position_ids"] > 0))).all()
        rows = np.repeat(np.arange(planned.shape[0]), np.diff(planned.row_offsets))
        for row, place, start, length in zip(rows, planned.row_positions, planned.starts, planned.lengths, strict=True):
            assert batch["input_ids"][row, place : place + length].tolist() == list(
                range(start + 1, start + length + 1)
            )
            assert (
                batch["position_ids"][row, place : place + length + -length % 4].tolist()[-1]
                == length + -length % 4 - 1
            )
    with pytest.raises(ValueError, match="capacity must be a multiple of multiple_of=4, not 10"):
        sb.Packed(10, multiple_of=4)


def test_the_targets_of_an_update_are_counted_once(tmp_path, monkeypatch):
    data, counted, targets = sb.Tokens.build([[1, 2, 3]] * 96, tmp_path / "store"), [], IdsReader.targets
    monkeypatch.setattr(IdsReader, "targets", lambda ids, update: counted.append(update) or targets(ids, update))
    loader = sb.Loader(data, sb.Packed(6), rank=1, world_size=3, accumulation=4, workers=3)
    assert [batch["num_items_in_batch"] for batch in loader] == [16] * 16
    assert len(counted) == 4


def test_a_large_update_is_counted_in_runs_to_the_same_sum(tmp_path, monkeypatch):
    data = sb.Tokens.build([[-1, -2, *range(1, n)] for n in range(2, 40)], tmp_path / "store")
    monkeypatch.setattr("snugbatch.planning.plan._ENTRIES_AT_ONCE", 7)
    for strategy in sb.Packed(64), sb.Packed(16, method="concat"), sb.Padded(64, max_length=20, overlong="truncate"):
        update = list(map(data.collate, sb.plan(data, strategy, world_size=4, accumulation=2).batch(0).update))
        targets = sum((batch["labels"] != -100).sum() for batch in update)
        assert {batch["num_items_in_batch"] for batch in update} == {targets / 4}
