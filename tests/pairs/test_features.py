import json
from collections import Counter

import h5py
import numpy as np
import pytest

import snugbatch as sb
from tests.pairs.corpus import batches, build, frames, rows_by_index, write

WIDE = sb.Padded((999, 999, 9999))


def saved(folder, form, features):
    if form == "mapping":
        return features
    if form == "folder":
        (folder / "npy").mkdir()
        write(folder / "npy/notes.txt", ["a stray file"])
        for key, values in features.items():
            np.save(folder / f"npy/{key}.npy", values)
        return folder / "npy"
    with h5py.File(folder / "features.h5", "w") as file:
        file.update({str(key): values for key, values in features.items()})
    return str(folder / "features.h5")


def keyed(folder, keys, features, **options):
    return build(
        folder, [f"{key} a" for key in keys], ["b"] * len(keys), features=features, dialect="sltunet", **options
    )


@pytest.mark.parametrize("form", ["mapping", "folder", "hdf5"])
def test_features_are_copied_in(tmp_path, form):
    features = {7: frames(400, 7), 8: np.asfortranarray(frames(3, 8)).astype(">f4"), 9: frames(4000, 9)}
    data = keyed(tmp_path, [7, -1, 8, 7, 7, 7], saved(tmp_path, form, features))
    for path in [*tmp_path.glob("npy/*"), *tmp_path.glob("*.h5")]:
        path.unlink()
    collated = batches(sb.Pairs(data.path), WIDE)
    expected = [features[key].tolist() if key > 0 else [] for key in [7, -1, 8, 7, 7, 7]]
    assert rows_by_index(collated, "features") == dict(enumerate(expected))
    assert [pair["features"].tolist() for pair in data] == expected


def test_an_open_hdf5_file_a_list_and_tensors_serve_too(tmp_path):
    import torch

    with h5py.File(tmp_path / "open.h5", "w") as file:
        file["0"] = frames(4)
        for number, features in enumerate([file, [frames(4).tolist()], {0: torch.from_numpy(frames(4))}]):
            data = build(tmp_path, ["a"], ["b"], features=features, out=f"store{number}")
            assert np.array_equal(data[0]["features"], frames(4))


@pytest.mark.parametrize(
    ("own", "asked", "stored"),
    [
        (["f2", "f2"], None, "f2"),
        (["f8", "f8"], None, "f8"),
        (["u1", "u1"], None, "u1"),
        (["f2", "f4"], None, "f4"),
        (["f8", "f4"], "float16", "f2"),
        (["f4", "f4"], np.float16, "f2"),
    ],
)
def test_features_keep_their_type_unless_another_is_asked_for(tmp_path, own, asked, stored):
    features = {key: frames(4, 3, dtype=dtype) for key, dtype in enumerate(own)}
    batch = batches(keyed(tmp_path, [0, 1], features, feature_dtype=asked), WIDE, shuffle=False)[0]
    assert batch["features"].dtype == stored
    assert np.array_equal(batch["features"], [features[index].astype(stored) for index in batch["indices"]])


def test_without_an_index_the_key_is_the_position_and_bad_pairs_do_not_shift_it(tmp_path, small_parts):
    source, target = [f"w{i}" for i in range(200)], ["x"] * 200
    target[5] = ""
    with pytest.warns(UserWarning, match="Skipped 1 bad record"):
        data = build(tmp_path, ["", *source], ["", *target], features=[frames(2, i) for i in range(200)], skip_bad=True)
    assert data.summary()["shards"] > 8
    assert [f"w{pair['features'][0, 0]:.0f}" for pair in data] == [data.describe(i)["source"] for i in range(199)]


def test_a_table_names_each_pairs_features(tmp_path):
    features = {"clip_1": frames(5, 1), "7": frames(5, 7)}
    keys = ["clip_1", None, 7, "", -1, "-1", 7.0, "7.0", float("nan")]
    path = write(tmp_path / "a.jsonl", [json.dumps({"source": "a", "target": "b", "Video": key}) for key in keys])
    data = sb.Pairs.build(path, None, tmp_path / "store", features=features)
    assert [pair["feature_key"] for pair in data] == ["clip_1", -1, 7, -1, -1, -1, 7, 7, -1]
    assert [pair["features"][:1, 0].tolist() for pair in data] == [[1], [], [7], [], [], [], [7], [7], []]


def test_a_record_without_a_key_among_those_with_one_is_text_alone(tmp_path):
    records = iter([{"source": "a", "target": "b"}, {"source": "c", "target": "d", "video": 0}])
    data = sb.Pairs.build(records, None, tmp_path / "store", features=[frames(5)])
    assert [len(pair["features"]) for pair in data] == [0, 5]


def test_a_line_that_cannot_be_read_keeps_its_position(tmp_path):
    with pytest.warns(UserWarning, match="Skipped 1 bad record"):
        data = build(tmp_path, b"a\n\xff\nc\n", "xyz", features=[frames(4, i) for i in range(3)], skip_bad=True)
    assert [pair["features"][0, 0] for pair in data] == [0, 2]


def holding(value):
    values = frames(5)
    values[3, 1] = value
    return values


@pytest.mark.parametrize("form", ["mapping", "folder", "hdf5"])
def test_each_fault_is_reported_at_the_line_that_uses_it(tmp_path, form):
    faulty = [
        ("0", frames(5, width=4), "have a width of 4, but most have 3"),
        ("1", np.zeros(5), "of rank 1"),
        ("2", np.zeros((5, 3, 1)), "of rank 3"),
        ("3", frames(0), "no frames"),
        ("4", holding(np.nan), "the value at [3, 1] is nan"),
        ("5_2", holding(-np.inf), "variant 2: the value at [3, 1] is -inf"),
        ("6", holding(70_000), "the value at [3, 1] is 70000"),
        ("7", np.array([[b"a"]]), "not real numbers"),
    ]
    unused = {"99": holding(np.nan), "5": frames(5), "9": frames(5, 9)}
    features = saved(tmp_path, form, {**{key: values for key, values, _ in faulty}, **unused})
    with pytest.raises(sb.DataError) as caught:
        keyed(tmp_path, range(10), features, feature_dtype="float16")
    problems = caught.value.problems
    assert [(problem.file, problem.line) for problem in problems] == [
        (str(tmp_path / "train.src"), i + 1) for i in range(9)
    ]
    for (_, _, words), problem in zip(faulty, problems, strict=False):
        assert words in problem.message
    assert "the feature key '8' is missing" in problems[8].message

    with pytest.warns(UserWarning, match="Skipped 9 bad records"):
        (pair,) = keyed(tmp_path, range(10), features, feature_dtype="float16", skip_bad=True)
    assert pair["features"][0, 0] == 9


def test_damaged_and_pickled_arrays_are_faults(tmp_path):
    folder = saved(tmp_path, "folder", {0: frames(500), 1: frames(5), 2: np.array([[{}]]), 3: frames(5)})
    write(folder / "0.npy", (folder / "0.npy").read_bytes()[:300])
    write(folder / "1.npy", b"")
    with pytest.raises(sb.DataError) as caught:
        keyed(tmp_path, range(4), folder)
    assert [problem.line for problem in caught.value.problems if "cannot be read" in problem.message] == [1, 2, 3]


def test_what_is_no_source_of_features_is_named(tmp_path):
    with pytest.raises(sb.DataError, match=r"a\.h5: cannot be read as HDF5"):
        keyed(tmp_path, [0], write(tmp_path / "a.h5", ["text"]))
    with pytest.raises(sb.DataError, match=r"has no \.npy file"):
        keyed(tmp_path, [0], tmp_path)


def test_a_source_longer_than_its_frames_is_a_warning(tmp_path):
    features = {"0": frames(4), "1": frames(4), "1_0": frames(3)}
    with pytest.warns(UserWarning, match="src:2: warning: the source has 4 tokens.* only 3 frames, so CTC cannot"):
        data = build(tmp_path, ["a b c"] * 2, ["x"] * 2, features=features)
    assert (len(data), [problem.severity for problem in data.problems]) == (2, ["warning"])


@pytest.mark.parametrize(
    ("variants", "expected"),
    [
        (False, [{0: 1}, {11: 1}, {20: 1}]),
        (True, [{1: 1 / 2, 2: 1 / 2}, {11: 1 / 2, 12: 1 / 2}, {20: 1}]),
        (1, [{1: 1}, {11: 1}, {20: 1}]),
        (4, [{0: 1 / 2, 1: 1 / 4, 2: 1 / 4}, {11: 1}, {20: 1}]),
    ],
)
def test_training_draws_a_variant_and_evaluation_takes_the_first_form(tmp_path, variants, expected):
    marks = {"0": 0, "0_0": 1, "0_3": 2, "1_10": 12, "1_2": 11, "2": 20}
    store = keyed(tmp_path, [0, 1, 2, -1] * 400, {name: frames(2 + mark % 10, mark) for name, mark in marks.items()})
    data = sb.Pairs(store.path, variants=variants)
    drawn = rows_by_index(batches(data, WIDE, epoch=1), "features")
    for key, shares in enumerate(expected):
        seen = Counter(int(drawn[index][0][0]) for index in range(key, len(data), 4))
        assert {mark: count / 400 for mark, count in seen.items()} == pytest.approx(shares, abs=0.08)
    assert all(len(values) == (2 + values[0][0] % 10 if index % 4 < 3 else 0) for index, values in drawn.items())
    assert np.array_equal(data.sizes(epoch=1), data.sizes(epoch=2)) == (max(map(len, expected)) == 1)


def test_a_variant_that_would_be_overlong_falls_back_and_a_long_video_keeps_its_first_frames(tmp_path):
    features = {"0": frames(4, 0), "0_0": frames(9, 1), "1": frames(9, 2), "2": frames(4, 3), "2_0": frames(5, 4)}
    data = sb.Pairs(keyed(tmp_path, [0, 1, 2], features).path, variants=True)
    drawn = rows_by_index(batches(data, sb.Padded(99, max_length={"frames": 6}, overlong="truncate")), "features")
    assert drawn == {0: frames(4, 0).tolist(), 1: frames(6, 2).tolist(), 2: frames(5, 4).tolist()}
    with pytest.raises(sb.DataError, match=r"train\.src:2") as caught:
        sb.plan(data, sb.Padded(99, max_length={"frames": 6}))
    assert len(caught.value.problems) == 1


@pytest.mark.parametrize("form", ["files", "table"])
def test_features_by_position_are_refused_if_they_count_a_blank_line(tmp_path, form):
    def built(features):
        if form == "files":
            return build(tmp_path, ["a", "", "c"], ["x", "", "z"], features=features)
        table = write(tmp_path / "pairs.tsv", ["source\ttarget", "a\tx", "\t", "c\tz"])
        return sb.Pairs.build(table, None, tmp_path / "store", features=features)

    videos = [frames(5, first) for first in (10, 20, 30)]
    with pytest.raises(sb.DataError, match=r"blank lines have no position.*number the features by the pairs alone"):
        built(dict(enumerate(videos)))
    assert np.array_equal(built(dict(enumerate(videos[::2])))[1]["features"], videos[2])
