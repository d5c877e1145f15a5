import json

import numpy as np
import pytest

import snugbatch as sb
from snugbatch import fields
from tests.records.inputs import FORMS, as_jsonl, picture, saved

TEXTS = [{"text": "ab" * (n + 1), "label": n % 2, "id": f"r{n}", "score": n + 0.5} for n in range(5)]
PAIRS = [{"source": f"a {n}", "target": "b " * n + "c", "id": n} for n in range(5)]


@pytest.mark.parametrize("form", FORMS)
def test_tokens_keep_fields_out_of_batches_unless_asked(form, tmp_path):
    data = sb.Tokens.build(saved(form, tmp_path, TEXTS), tmp_path / "store", tokenizer="bytes", keep=["id", "label"])
    assert [(sample["id"], sample["label"]) for sample in data] == [(f"r{n}", n % 2) for n in range(5)]
    assert not {"id", "label"} & sb.Loader(data, sb.Packed(8, overlong="split"))[0].keys()
    for batch in sb.Loader(sb.Tokens(data.path, extras=["id", "indices"]), sb.Packed(8, overlong="split")):
        assert batch["id"] == [f"r{index}" for index in batch["indices"]]


def test_kept_fields_stay_with_their_samples_past_bad_records_and_into_exports(tmp_path, cli):
    records = [{"tokens": [1], "id": 1}, {"tokens": [2]}, {"tokens": [], "id": 3}, {"tokens": [4], "id": 4}]
    ran = cli(
        "build", "tokens", as_jsonl(tmp_path / "a.jsonl", records), "-o", tmp_path / "s", "--keep", "id", "--skip-bad"
    )
    assert "a.jsonl:2: the field 'id' is missing" in ran.err and "a.jsonl:3: 'tokens' is empty" in ran.err
    data = sb.Tokens(tmp_path / "s")
    data.export(tmp_path / "out.jsonl")
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == [records[0], records[3]]
    with pytest.warns(sb.DataWarning, match="the internlm format has no place for id"):
        data.export(tmp_path / "out", format="internlm")
    assert len(sb.Loader(sb.Mix([data, sb.Tokens.build([[5]], tmp_path / "bare")]), sb.Packed(3))) == 1


def test_labels_for_a_classifier(tmp_path):
    path = sb.Tokens.build(TEXTS, tmp_path, tokenizer="bytes", keep=["label", "id", "score"]).path
    data = sb.Tokens(path, labels="label", extras="indices")
    batch = sb.Loader(sb.Mix([data, data.select([1])]), sb.Padded(batch_size=7, tail="fill"))[0]
    assert list(batch) == ["input_ids", "labels", "attention_mask", "indices"]
    assert batch["labels"].tolist() == [*((0, 1, 0, 1, 0, 1)[index] for index in batch["indices"][:6]), -100]
    assert sb.Loader(sb.Tokens(path, labels="score"), sb.Padded(99))[0]["labels"].dtype == np.float32

    with pytest.raises(ValueError, match="each sample needs a row of its own"):
        sb.plan(data, sb.Packed(99))
    assert "r0" in sb.Tokens(path, labels="id").classes
    with pytest.raises(ValueError, match=r"build the store with keep=\['class'\]"):
        sb.Tokens(path, labels="class")


def test_a_label_for_each_token_is_cut_with_the_tokens(tmp_path):
    records = [{"tokens": [1, 2, 3, 4], "tags": [-100, 0, 1, 2]}, {"tokens": [5], "tags": [3]}]
    path = sb.Tokens.build(records, tmp_path / "a", keep={"labels": fields.Text("tags")}).path
    batch = sb.Loader(sb.Tokens(path, labels="labels"), sb.Padded(99, max_length=3, overlong="truncate"))[0]
    assert sorted(batch["labels"].tolist()) == [[-100, 0, 1], [3, -100, -100]]
    path = sb.Tokens.build(records, tmp_path / "b", keep={"labels": fields.Text("tags")}, eos=9).path
    with pytest.raises(ValueError, match="<records>:1: 'labels' must have a label for each token"):
        sb.Tokens(path, labels="labels")


def test_keep_refuses_groups_and_taken_names(tmp_path):
    with pytest.raises(ValueError, match="cannot keep their fields"):
        sb.Tokens.build(TEXTS, tmp_path, tokenizer="bytes", keep=["id"], group=2)
    with pytest.raises(ValueError, match="the name 'caption' in keep is taken"):
        sb.Images.build(tmp_path, tmp_path / "store", keep=["caption"])


@pytest.mark.parametrize("form", FORMS)
def test_pairs_from_any_records(form, tmp_path):
    features = {n: np.full((9, 2), n) for n in range(5)}
    data = sb.Pairs.build(saved(form, tmp_path, PAIRS), None, tmp_path / "store", keep=["id"], features=features)
    assert [(data.decode(sample["target"]), sample["id"]) for sample in data] == [(p["target"], p["id"]) for p in PAIRS]
    batch = sb.Loader(data, sb.Padded(99))[0]
    assert batch["id"].tolist() == batch["indices"].tolist() == batch["features"][:, 0, 0].tolist()
    data = sb.Pairs.build(PAIRS, None, tmp_path / "texts", keep=["id"])
    assert "id" not in sb.Loader(sb.Pairs(data.path, layout="transformers"), sb.Padded(99))[0]


def test_pairs_from_two_iterables_of_texts(tmp_path):
    data = sb.Pairs.build(iter(["a b", "c"]), ["x", "y z"], tmp_path / "a")
    assert data.sizes().tolist() == [[3, 2], [2, 3]] and data.place(1) == ("<records>", 2)
    assert sb.Pairs.build([("a b", "x"), ("c", "y z")], None, tmp_path / "b").sizes().tolist() == [[3, 2], [2, 3]]
    with pytest.raises(sb.DataError, match="the target ends after 1 text,"):
        sb.Pairs.build(["a", "b"], ["x"], tmp_path / "c")


def test_lines_keep_the_columns_of_an_annotation_file(tmp_path):
    picture(40, 32).save(tmp_path / "a.png")
    (tmp_path / "labels.csv").write_text("path,label,writer\na.png,one,7\n")
    assert sb.Lines.build(tmp_path / "labels.csv", tmp_path / "store", keep=["writer"])[0]["writer"] == 7
    (tmp_path / "labels.csv").write_text("path,label,writer\na.png,one,8\n")
    with pytest.raises(sb.DataError, match=r"labels\.csv: this input changed"):
        sb.Lines.build(tmp_path / "labels.csv", tmp_path / "store", keep=["writer"])


@pytest.mark.parametrize("form", FORMS)
def test_a_class_of_minus_one_is_a_warning(form, tmp_path):
    records = [{"text": "a", "label": n, "offset": n, "soft_label": n + 0.0} for n in (1, -1, 0, -1)]
    with pytest.warns(sb.DataWarning, match="'label' is -1 in 2 records, which is no class"):
        data = sb.Tokens.build(
            saved(form, tmp_path, records), tmp_path / "s", tokenizer="bytes", keep=[*records[0]][1:]
        )
    [problem] = data.problems
    assert (problem.file, problem.line) == data.place(1)


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "iterator"])
def test_tokens_are_cut_into_shards_by_the_files_that_they_keep(form, tmp_path):
    for n in range(32):
        np.save(tmp_path / f"{n}.npy", np.full(4, n))
    records = saved(form, tmp_path, [{"text": f"text {n}", "vector": f"{n}.npy"} for n in range(32)])
    options = {"keep": {"vector": fields.Array()}, "root": tmp_path, "shard_bytes": 100_000, "jobs": 1}
    data = sb.Tokens.build(records, tmp_path / "store", tokenizer="bytes", **options)
    assert data.summary()["shards"] == 4
    found = [(data.describe(n)["text"], data[n]["vector"][0], data.place(n)[1] - (form == "csv")) for n in range(32)]
    assert found == [(f"text {n}", n, n + 1) for n in range(32)]
