import json

import numpy as np
import pytest

import snugbatch as sb
from tests.tokens.twins import ids_of, samples_of, write_jsonl


@pytest.fixture
def legacy(outside_data):
    return outside_data / "legacy/internlm"


def test_export_recreates_subfolders_with_true_metas(tmp_path):
    write_jsonl(tmp_path / "in/a/train.bin", [{"tokens": [5, 0, 8191], "other": 1}, {"tokens": [-10, 3]}])
    write_jsonl(tmp_path / "in/b/c/train.bin", [])
    (tmp_path / "in/README.md").write_text("a stray file")
    sb.Tokens.build(tmp_path / "in", tmp_path / "store").export(tmp_path / "out", format="internlm")
    assert (tmp_path / "out/a/train.bin").read_bytes() == b'{"tokens": [5, 0, 8191]}\n{"tokens": [-10, 3]}\n'
    assert np.load(tmp_path / "out/a/train.bin.meta").tolist() == [[0, 3], [25, 2]]
    assert np.load(tmp_path / "out/b/c/train.bin.meta").shape == (0, 2)
    [empty] = sb.Tokens.build(tmp_path / "out", tmp_path / "again", shard_bytes=30).problems
    assert "b/c/train.bin: warning: no record is in this input" in str(empty)
    with pytest.raises(FileExistsError, match="overwrite"):
        sb.Tokens(tmp_path / "store").export(tmp_path / "out", format="internlm")


@pytest.mark.parametrize(
    ("meta", "words"),
    [
        ([[0, 1], [16, 1], [0, 1]], "lists|entry"),
        ([[0, 1], [17, 1], [32, 1]], "entry 1 of the meta gives the offset 17"),
        ([[0, 1], [16, 1]], "lists 2 records, but the file has more"),
        (np.array([{}], object), "not a NumPy file of integers"),
    ],
)
def test_a_wrong_meta_is_a_warning_and_the_lines_are_read(tmp_path, meta, words):
    path = write_jsonl(tmp_path / "train.bin", [{"tokens": [i]} for i in range(3)])
    with (tmp_path / "train.bin.meta").open("wb") as file:
        np.save(file, meta)
    with pytest.warns(sb.DataWarning, match=words):
        assert ids_of(sb.Tokens.build(path, tmp_path / "store")) == [[0], [1], [2]]


def test_jsonl_keeps_a_zero_without_loss_and_internlm_says_that_it_cannot(tmp_path):
    data = sb.Tokens.build([{"input_ids": [1, 0, 2], "labels": [1, -100, 2]}, [4]], tmp_path / "store")
    data.export(tmp_path / "out.jsonl")
    assert samples_of(sb.Tokens.build(tmp_path / "out.jsonl", tmp_path / "again")) == samples_of(data)
    with pytest.warns(sb.DataWarning, match="1 token with id 0"):
        data.export(tmp_path / "out", format="internlm")


def test_labels_are_shifted_across_segments_and_packs(tmp_path):
    store = sb.Tokens.build([[1, 0, -3, 4, 5, 6], [7, 8, 9]], tmp_path / "store").path
    strategy = sb.Packed(5, rows=2, method="concat", max_length=3)
    (batch,) = sb.Loader(sb.Tokens(store, layout="internlm"), strategy, shuffle=False)
    assert batch["input_ids"].tolist() == [[1, 0, 3, 4, 5], [6, 7, 8, 9, 0]]
    assert batch["labels"].tolist() == [[0, -100, 4, 5, 6], [-100, 8, 9, -100, -100]]
    assert batch["indexes"].tolist() == [[0, 1, 2, 0, 1], [0, 0, 1, 2, 0]]
    assert [bounds.tolist() for bounds in batch["cu_seqlens"]] == [[0, 3, 5], [0, 1, 4, 5]]
    assert (batch["type_ids"].any(), batch["loss_weights"].tolist()) == (False, [1, 1])


def test_grouping_matches_delvm(legacy, tmp_path):
    data = sb.Tokens.build(legacy / "input", tmp_path / "store", group=6)
    data.export(tmp_path / "out", format="internlm")
    [empty] = data.problems
    assert "empty/train.bin: warning: no record is in this input" in str(empty)
    for shard in ("remainder", "exact", "short"):
        ours, theirs = tmp_path / "out" / shard, legacy / "grouped_6" / shard
        assert (ours / "train.bin").read_bytes() == (theirs / "train.bin").read_bytes()
        np.testing.assert_array_equal(np.load(ours / "train.bin.meta"), np.load(theirs / "train.bin.meta"), strict=True)
    assert (tmp_path / "out/empty/train.bin").read_bytes() == b""


def test_the_video_writers_offsets_are_mended(legacy, tmp_path):
    with pytest.warns(sb.DataWarning, match="entry 3 of the meta"):
        data = sb.Tokens.build(legacy / "bad_offsets", tmp_path / "store")
    data.export(tmp_path / "out", format="internlm")
    expected = json.loads((legacy / "bad_offsets/expected.json").read_text())
    assert np.load(tmp_path / "out/train.bin.meta").tolist() == expected["true_meta"]
    assert (tmp_path / "out/train.bin").read_bytes() == (legacy / "bad_offsets/train.bin").read_bytes()


def test_packs_match_internlm_and_keep_its_lost_tail(legacy, tmp_path):
    expected = json.loads((legacy / "packed/expected.json").read_text())
    store = sb.Tokens.build(legacy / "packed/train.bin", tmp_path / "store").path
    data = sb.Tokens(store, layout="internlm").select(expected["record_order"])
    strategy = sb.Packed(expected["packed_length"], method="concat", max_length=expected["max_length_per_sample"])
    *packs, last = sb.Loader(data, strategy, shuffle=False)
    for pack, theirs in zip(packs, expected["packs"], strict=True):
        for key in ("input_ids", "labels", "cu_seqlens", "indexes"):
            assert pack[key].tolist() == [theirs[key]]
    tail = np.abs(expected["tail_lost_by_original"]).tolist()
    assert last["input_ids"][0, : len(tail)].tolist() == tail
    assert (last["labels"][0, len(tail) - 1 :] == -100).all()
