import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch import fields
from tests.records.inputs import FORMS, as_csv, as_jsonl, saved

RECORDS = [
    {"body": "word " * n + "é", "label": n % 3, "score": n / 4 + 0.25, "ok": n % 2 == 0, "id": f"00{n}", "url": "u"}
    | {"frames": [[n, 0.5]] * (n + 1)}
    for n in range(9)
]


def all_fields():
    values = {name: fields.Value() for name in ("label", "score", "ok", "id")}
    return {"ids": fields.Text("body", tokenizer="bytes", eos=True), "frames": fields.Array(dtype="float32"), **values}


def one(tmp_path, field, values, name="x", **options):
    return sb.Records.build([{name: value} for value in values], tmp_path / "store", fields={name: field}, **options)


def whole_batch(data, **options):
    batch = sb.Loader(data, sb.Padded(batch_size=len(data), **options), shuffle=False)[0]
    order = np.argsort(batch["indices"])
    return {key: [value[i] for i in order] if isinstance(value, list) else value[order] for key, value in batch.items()}


@pytest.mark.parametrize("form", FORMS)
def test_every_input_gives_the_same_samples_and_an_account_of_what_was_not_read(form, tmp_path):
    data = sb.Records.build(saved(form, tmp_path, RECORDS), tmp_path / "store", fields=all_fields())
    assert data.size_columns == ("ids", "frames") and data.summary()["unused_fields"] == {"url": 9}
    for sample, record in zip(data, RECORDS, strict=True):
        assert sample.pop("ids").tolist() == [*record["body"].encode(), 256]
        assert sample.pop("frames").tolist() == record["frames"]
        assert repr(sample) == repr({name: record[name] for name in sample})
    assert data.place(4)[1] == 5 + (form == "csv")


def test_a_batch_has_each_field_with_lengths_and_keeps_each_budget(tmp_path):
    data = pickle.loads(pickle.dumps(sb.Records.build(RECORDS, tmp_path, fields=all_fields())))
    seen = []
    for batch in sb.Loader(data, sb.Padded({"ids": 100, "frames": 12}, tail="fill")):
        assert list(batch) == "ids ids_lengths frames frames_lengths label score ok id indices loss_weights".split()  # noqa: SIM905
        types = [batch[name].dtype for name in ("ids", "frames", "label", "score", "ok")]
        assert types == [np.int64, np.float32, np.int64, np.float64, bool]
        assert batch["ids"].size <= 100 and batch["frames"][..., 0].size <= 12
        for row, index in enumerate(batch["indices"]):
            for name, pad in [("ids", 256), ("frames", 0)]:
                length = batch[f"{name}_lengths"][row]
                assert (batch[name][row, :length] == data[index][name]).all() and (
                    batch[name][row, length:] == pad
                ).all()
            assert batch["id"][row] == f"00{index}"
        seen += batch["indices"][batch["loss_weights"] > 0].tolist()
    assert sorted(seen) == list(range(9))


def test_every_bad_record_is_named_in_one_pass_with_all_its_faults(tmp_path):
    good = RECORDS[0]
    bad = [
        good | {"label": [1]},
        good | {"frames": [[1], [1, 2]], "score": float("nan")},
        "text",
        good | {"body": None},
    ]
    path = as_jsonl(tmp_path / "a.jsonl", [good, *bad, good])
    with path.open("a") as file:
        file.write("{broken\n")
    with pytest.raises(sb.DataError) as caught:
        sb.Records.build(path, tmp_path / "store", fields=all_fields())
    messages = {problem.line: problem.message for problem in caught.value.problems}
    assert list(messages) == [2, 3, 4, 5, 7] and len(caught.value.problems) == 5
    assert "'label': [1] is not a number, a boolean or a string; for a list, use fields.Array" in messages[2]
    assert "rows of unequal length" in messages[3] and "; also, 'score': nan is not a finite number" in messages[3]
    assert "the record has no fields" in messages[4] and "the field 'body' is missing (found: 'label'," in messages[5]
    with pytest.warns(sb.DataWarning, match="Skipped 5 bad records"):
        data = sb.Records.build(path, tmp_path / "store", fields=all_fields(), skip_bad=True)
    assert [data.place(index)[1] for index in range(len(data))] == [1, 6]


def test_labels_are_padded_and_filled_with_what_a_loss_passes_over(tmp_path):
    data = one(tmp_path, fields.Text(), [[5, -100, 0], [7]], name="labels")
    assert data[0]["labels"].tolist() == [5, -100, 0]
    batch = sb.Loader(data, sb.Padded(batch_size=3, tail="fill"))[0]
    assert sorted(batch["labels"].tolist()) == [[-100] * 3, [5, -100, 0], [7, -100, -100]]


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        (fields.Text(), [1, -100], "only a field named 'labels' may hold -100"),
        (fields.Text(), "text", "needs a tokenizer"),
        (fields.Text(), [1.5], "token ids must be integers"),
        (fields.Array(dtype="float16"), [1.0, 1e9], r"the value at \[1\] is 1000000000.0, which float16 cannot hold"),
        (fields.Array(dtype="uint8"), [[0.5]], "uint8 cannot hold"),
        (fields.Array(), [float("inf")], "is inf"),
        (fields.Array(axis=1), [1, 2], r"the shape \(2,\) has no axis 1"),
        (fields.Array(), ["a"], "not an array of numbers"),
        (fields.Array(), "absent.npy", "the file 'absent.npy' is missing"),
        (fields.Value(), 2**70, "does not fit 64 bits"),
        (fields.Image(), b"GIF", "not an image"),
        (fields.Image(), "https://example.org/a.png", "a build fetches nothing"),
    ],
)
def test_bad_values(field, value, words, tmp_path):
    with pytest.raises(sb.DataError, match=f"<records>:1: 'x': .*{words}"):
        one(tmp_path, field, [value])


@pytest.mark.parametrize(
    ("given_fields", "words"),
    [
        ({}, "fields is empty"),
        ({"indices": fields.Value()}, "'indices' in fields is taken"),
        ({"a": fields.Text(), "a_lengths": fields.Value()}, "'a_lengths' in fields is taken"),
        ({"a b": fields.Value()}, r"is not one word.*fields.Value\('a b'\)"),
        ({"a": fields.Value}, "must be a field such as"),
    ],
)
def test_bad_fields(given_fields, words, tmp_path):
    with pytest.raises((ValueError, TypeError), match=words):
        sb.Records.build(RECORDS, tmp_path, fields=given_fields)


def test_a_truncated_text_keeps_its_eos_and_an_empty_one_is_counted(tmp_path):
    with pytest.warns(sb.DataWarning, match="<records>:2: warning: 'x' is empty in 1 record"):
        data = one(tmp_path, fields.Text(tokenizer="bytes", eos=True, pad="_"), ["abcdef", "", "a"])
    assert whole_batch(data, max_length=3, overlong="truncate")["x"].tolist() == [
        [97, 98, 256],
        [256, 95, 95],
        [97, 256, 95],
    ]


def test_a_lone_field_takes_the_lines_of_a_text_file(tmp_path):
    (tmp_path / "a.txt").write_text("one\nthree\n")
    data = sb.Records.build(tmp_path / "a.txt", tmp_path / "store", fields={"ids": fields.Text(tokenizer="bytes")})
    assert data.sizes().tolist() == [3, 5]


def test_values_get_the_one_type_that_holds_them_in_all_shards(tmp_path):
    def built(values):
        path = as_jsonl(tmp_path / "a.jsonl", [{"x": value} for value in values])
        data = sb.Records.build(path, tmp_path / "store", fields={"x": fields.Value()}, shard_bytes=1, overwrite=True)
        assert data.summary()["shards"] > 1
        return whole_batch(data)["x"]

    assert repr(built([1, 2, 2.5])) == repr(np.array([1, 2, 2.5]))
    with pytest.warns(sb.DataWarning, match=r"a.jsonl:3: .*a string in 1 record, the first 'cat', and not in 2 others"):
        assert built([1, 2, "cat"]) == ["1", "2", "cat"]


def test_a_gap_among_the_numbers_of_a_table_is_a_bad_record(tmp_path):
    path = as_csv(tmp_path / "a.csv", [{"x": value, "y": "a"} for value in (1, "", 3)])
    with pytest.raises(sb.DataError, match=r"a\.csv:3: 'x': it is empty, among numbers"):
        sb.Records.build(path, tmp_path / "store", fields={"x": fields.Value()})


def test_a_decimal_comma_is_not_guessed_at(tmp_path):
    (tmp_path / "a.csv").write_text("x;y\n0,5;a\n1,250;b\n")
    with pytest.warns(sb.DataWarning, match=r"a\.csv:2: warning: 'x' is kept as strings, since a comma, as in '0,5'"):
        assert sb.Records.build(tmp_path / "a.csv", tmp_path / "store", fields={"x": fields.Value()})[1]["x"] == "1,250"


@pytest.mark.parametrize("space", " \u00a0\u202f")
def test_a_decimal_comma_after_spaced_thousands_is_named_too(tmp_path, space):
    (tmp_path / "a.csv").write_text(f"x;y\n1{space}234,5;a\n2{space}000{space}000,25;b\n", "utf-8")
    with pytest.warns(sb.DataWarning, match=r"a\.csv:2: warning: 'x' is kept as strings, since a comma"):
        sb.Records.build(tmp_path / "a.csv", tmp_path / "store", fields={"x": fields.Value()})


shapes = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4)), min_size=1, max_size=8)


@given(shapes, st.sampled_from([0, 1, -1, None]), st.integers(1, 3))
def test_only_arrays_that_agree_in_the_other_axes_share_a_batch(tmp_path_factory, shapes, axis, ranks):
    arrays = [
        np.arange(rows * columns, dtype=np.int16).reshape(rows, columns) + n for n, (rows, columns) in enumerate(shapes)
    ]
    data, seen = one(tmp_path_factory.mktemp("arrays"), fields.Array(axis=axis), arrays, jobs=1), []
    assert data.sizes().tolist() == [array.size if axis is None else array.shape[axis] for array in arrays]
    for rank in range(ranks):
        for batch in sb.Loader(data, sb.Padded(24), rank=rank, world_size=ranks, workers=0):
            assert ("x_lengths" in batch) == (axis is not None) and batch["x"].dtype == np.int16
            for row, index in zip(batch["x"], batch["indices"], strict=True):
                lacking = np.subtract(row.shape, arrays[index].shape)
                assert not (lacking if axis is None else np.delete(lacking, axis)).any()
                assert (row == np.pad(arrays[index], [(0, more) for more in lacking])).all()
            seen += batch["indices"][batch["loss_weights"] > 0].tolist()
    assert sorted(seen) == list(range(len(arrays)))


def test_an_array_is_cut_along_its_axis_and_never_without_one(tmp_path):
    square = np.arange(9).reshape(3, 3)
    assert whole_batch(one(tmp_path / "a", fields.Array(axis=1), [square]), max_length=2, overlong="truncate")[
        "x"
    ].tolist() == [square[:, :2].tolist()]
    with pytest.raises(ValueError, match="x has no axis to truncate along"):
        sb.plan(one(tmp_path / "b", fields.Array(axis=None), [square]), sb.Padded(8, overlong="truncate"))


def test_an_arrow_column_keeps_its_type(tmp_path):
    table = pa.table({"x": pa.array([[[1, 2]], [[3, 4]]], pa.list_(pa.list_(pa.float32())))})
    assert sb.Records.build(table, tmp_path, fields={"x": fields.Array()})[1]["x"].dtype == np.float32


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("bad", [None, [1, None]])
def test_a_skipped_null_does_not_change_a_columns_type(tmp_path, dtype, bad):
    table = pa.table({"x": pa.array([[1, 2], bad, [3, 4]], pa.list_(pa.type_for_alias(dtype)))})
    with pytest.warns(sb.DataWarning, match="Skipped 1 bad record"):
        data = sb.Records.build(table, tmp_path, fields={"x": fields.Array()}, skip_bad=True)
    assert [(sample["x"].tolist(), sample["x"].dtype) for sample in data] == [([1, 2], dtype), ([3, 4], dtype)]


def test_a_file_that_a_record_names_is_an_input_too(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "x.npy", np.full(2, ord(folder)))
    paths = [as_jsonl(tmp_path / folder / "list.jsonl", [{"x": "x.npy"}]) for folder in "ab"]

    def build(**options):
        return sb.Records.build(paths, tmp_path / "store", fields={"x": fields.Array()}, **options)

    assert [sample["x"][0] for sample in build()] == [97, 98] and build().built.unchanged
    np.save(tmp_path / "b/x.npy", np.full(2, 98))
    assert build().built.unchanged
    np.save(tmp_path / "b/x.npy", np.full(2, 5))
    with pytest.raises(sb.DataError, match=r"b/x\.npy: this input changed"):
        build()
    data = build(overwrite=True)
    assert (data.built.new_shards, data[1]["x"][0]) == (1, 5)
    assert [sample["x"][0] for sample in build(overwrite=True, root=tmp_path / "a")] == [97, 97]


def test_a_pickle_in_a_npy_file_is_never_loaded(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], object), allow_pickle=True)
    with pytest.raises(sb.DataError, match=r"not a whole \.npy file of numbers"):
        one(tmp_path, fields.Array(), ["x.npy"], root=tmp_path)


def test_a_collate_function_gets_whole_samples_and_may_pack(tmp_path):
    path = one(tmp_path, fields.Text(), [[1, 2, 3], [4], [5, 6]]).path
    assert sorted(sb.Loader(sb.Records(path), sb.Packed(6))[0]["input_ids"][0]) == [1, 2, 3, 4, 5, 6]
    data = sb.Records(path, collate=lambda samples, plan: {"row": np.concatenate([each["x"] for each in samples])})
    assert sorted(sb.Loader(sb.Mix([data, data.select([1])]), sb.Packed(7))[0]["row"]) == [1, 2, 3, 4, 4, 5, 6]


def test_a_mix_of_subsets_gives_each_sample_its_own_values(tmp_path):
    first, second = (sb.Records.build(RECORDS[n::2], tmp_path / str(n), fields=all_fields()) for n in range(2))
    mix = sb.Mix([sb.Mix([second.select([3, 0]), first]).select([6, 1, 0]), second])
    batch = whole_batch(mix)
    assert batch["id"] == [sample["id"] for sample in mix] == ["008", "001", "007", "001", "003", "005", "007"]
    assert batch["frames"][:, 0, 0].tolist() == (batch["ids_lengths"] // 5).tolist() == [8, 1, 7, 1, 3, 5, 7]
    with pytest.raises(ValueError, match="must have the same fields"):
        sb.Mix([first, one(tmp_path, fields.Value(), [1])])


def test_the_commands_work_from_the_fields(tmp_path, cli):
    path, store = as_jsonl(tmp_path / "a.jsonl", RECORDS), tmp_path / "store"
    flags = ["--field", "ids=text,key=body,tokenizer=bytes,eos=auto", "--field", "frames=array,dtype=float32"]
    built = cli("build", "records", path, "-o", store, *flags, "--field", "label,score,ok,id")
    assert "9 samples" in built.out and "Not read: 'url' in 9 records" in built.err
    assert sb.Records.build(path, store, fields=all_fields()).built.unchanged

    assert cli("plan", store, "--budget", "frames=16", "--json").json["columns"] == ["ids", "frames"]
    assert cli("plan", store, "--html", tmp_path / "report.html").status == 0
    assert "label: " in (tmp_path / "report.html").read_text()
    assert "word word é" in cli("show", store).out and cli("check", store).status == 0
    assert cli("export", store, "-o", tmp_path / "out.jsonl").status == 0
    exported = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert exported == {"ids": [195, 169, 256]} | {name: RECORDS[0][name] for name in list(all_fields())[1:]}
    assert "with one of array, audio, image" in cli("build", "records", path, "-o", store, "--field", "a=film").err
    assert "array takes key=..., dtype=" in cli("build", "records", path, "-o", store, "--field", "a=array,size=2").err


@pytest.mark.parametrize("shard_bytes", [1, 1 << 20])
def test_points_among_semicolons_are_refused_until_they_can_only_be_decimals(tmp_path, shard_bytes):
    def prices(*cells, delimiter=";"):
        (table := tmp_path / "prices.csv").write_text("".join(f"x{delimiter}{cell}\n" for cell in ("price", *cells)))
        options = {"overwrite": True, "skip_bad": True, "shard_bytes": shard_bytes, "jobs": 1}
        data = sb.Records.build(table, tmp_path / "store", fields={"price": fields.Value()}, **options)
        return [sample["price"] for sample in data]

    with pytest.raises(sb.DataError, match=r"prices\.csv:3: .*write each as 1200 if it does, or else as 1\.2000"):
        prices("950", "1.200", "12.500")
    assert prices("950", "1200", "12500") == [950, 1200, 12_500]
    assert prices("950", "1.2000", "12.500") == prices("950", "1.200", "12.500", delimiter=",") == [950, 1.2, 12.5]
