import json
import re
import struct

import lmdb
import numpy as np
import pytest

import snugbatch as sb
from snugbatch.fields.line_reader import LineScale
from tests.images.pictures import encoded, scene, write_files

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")

PNG = encoded(scene(64, 32))


def write_lmdb(folder, items):
    with lmdb.open(str(folder)) as database, database.begin(write=True) as transaction:
        for key, value in items.items():
            transaction.put(key.encode(), value)
    return folder


def read_lmdb(folder):
    with lmdb.open(str(folder), readonly=True, lock=False) as database, database.begin() as transaction:
        return {key.decode(): value for key, value in transaction.cursor()}


def numbered(numbers):
    return {f"{key}-{n:09}": value for n in numbers for key, value in [("image", PNG), ("label", b"%d" % n)]}


def test_an_export_has_every_key_and_the_true_count(build, tmp_path):
    data = build("a.png\tHà\nc.png\tleft out\nb.png\tNội").select([0, 2])
    data.export(tmp_path / "lmdb", format="vietocr")
    assert read_lmdb(tmp_path / "lmdb") == {
        "image-000000000": (tmp_path / "a.png").read_bytes(),
        "image-000000001": (tmp_path / "b.png").read_bytes(),
        "label-000000000": "Hà".encode(),
        "label-000000001": "Nội".encode(),
        "path-000000000": b"a.png",
        "path-000000001": b"b.png",
        "dim-000000000": struct.pack("<2i", 32, 40),
        "dim-000000001": struct.pack("<2i", 48, 150),
        "num-samples": b"2",
    }
    with pytest.raises(FileExistsError, match="overwrite"):
        data.export(tmp_path / "lmdb", format="vietocr")
    data.select([]).export(tmp_path / "lmdb", format="vietocr", overwrite=True)
    assert read_lmdb(tmp_path / "lmdb") == {"num-samples": b"0"}
    assert [path.name for path in (tmp_path / "lmdb").iterdir()] == ["data.mdb"]


@pytest.mark.parametrize(("numbers", "claimed"), [(range(30), b"29"), (range(1, 31), b"30"), (range(0, 60, 2), b"?")])
def test_the_keys_say_what_a_database_holds(tmp_path, numbers, claimed):
    database = write_lmdb(tmp_path / "lmdb", {**numbered(numbers), "num-samples": claimed})
    data = sb.Lines.build(database, tmp_path / "store", shard_bytes=50_000)
    assert [line["label"] for line in data] == list(map(str, numbers))
    assert data.built.new_shards > 2
    assert not data.problems
    assert sb.Lines.build(database / "data.mdb", tmp_path / "other").fingerprint == data.fingerprint


def test_bad_records_are_named_by_key(tmp_path):
    items = numbered(range(5)) | {"image-000000001": PNG[:99], "label-000000002": b"\xff", "num-samples": b"9"}
    del items["label-000000003"], items["image-000000004"]
    with pytest.raises(sb.DataError) as caught:
        sb.Lines.build(write_lmdb(tmp_path / "lmdb", items | {"path-000000001": b"img/1.png"}), tmp_path / "store")
    for message in [
        r":2: .*img/1.png.*the image is cut off",
        r":3: image-000000002: the label b'\\xff' is not valid utf-8",
        ":4: .*the label is missing",
        ": label-000000004 has no image-000000004",
        ": warning: num-samples is 9, but there are 4 images",
    ]:
        assert re.search(f"data.mdb{message}", str(caught.value))
    assert len(sb.Lines.build(tmp_path / "lmdb", tmp_path / "store", skip_bad=True)) == 1


def test_a_changed_database_is_noticed(tmp_path):
    sb.Lines.build(write_lmdb(tmp_path / "lmdb", numbered([0])), tmp_path / "store")
    with pytest.raises(sb.DataError, match=r"data.mdb: this input changed"):
        sb.Lines.build(write_lmdb(tmp_path / "lmdb", {"image-000000000": encoded(scene(9, 9))}), tmp_path / "store")


def test_a_damaged_database_is_an_error_not_a_crash(tmp_path):
    whole = (write_lmdb(tmp_path / "whole", numbered(range(50))) / "data.mdb").read_bytes()
    other = (write_lmdb(tmp_path / "other", {"key": b"value"}) / "data.mdb").read_bytes()
    cases = [
        (whole[: len(whole) // 2], "is cut off"),
        (b"junk" * 5000, "as an LMDB"),
        (b"", "as an LMDB"),
        (other, "no keys"),
    ]
    for content, message in cases:
        with pytest.raises(sb.DataError, match=message):
            sb.Lines.build(write_files(tmp_path / "lmdb", {"data.mdb": content}), tmp_path / "store")


@pytest.fixture(scope="module")
def reference(outside_data):
    return outside_data / "legacy/vietocr"


@pytest.mark.parametrize("source", ["annotation.txt", "lmdb"])
def test_the_reference_samples_database_and_batch(reference, tmp_path, monkeypatch, source):
    monkeypatch.chdir(reference)
    expected = json.loads((reference / "expected.json").read_text("utf-8"))
    limit = {} if source == "lmdb" else {"max_width": 512}
    data = sb.Lines.build(source, tmp_path / "store", alphabet=reference / "vocab.json", skip_bad=True, **limit)
    assert [{**line, "ids": line["ids"].tolist()} for line in data] == [
        {"path": sample["path"], "label": sample["label"], "ids": sample["ids"], "width": sample["bucket_width"]}
        for sample in expected["samples"]
    ]
    assert data.vocab_size == expected["vocab_size"]
    skipped = [] if source == "lmdb" else expected["skipped"]
    assert all(path in problem.message for path, problem in zip(skipped, data.problems, strict=True))
    for width, height, result in expected["width_cases_w_h_result"]:
        assert LineScale(32, 32, 512, 10).width(width, height) == result

    data.export(tmp_path / "lmdb", format="vietocr")
    assert read_lmdb(tmp_path / "lmdb") == read_lmdb(reference / "lmdb") | {"num-samples": b"12"}

    strategy = sb.Padded(batch_size=3, same_size=True)
    batches = list(sb.Loader(data, strategy, workers=0))
    assert sorted(index for batch in batches for index in batch["indices"]) == list(range(12))
    assert all((batch["widths"] == batch["images"].shape[3]).all() for batch in batches)

    original = dict(np.load(reference / "batch.npz"))
    chosen = sb.Lines(data.path, layout="vietocr").select(original.pop("sample_index"))
    (batch,) = sb.Loader(chosen, strategy, shuffle=False, workers=0)
    folder = "" if source == "lmdb" else f"{reference.resolve()}/"
    assert batch["filenames"] == [folder + name for name in original.pop("filenames")]
    for key, value in original.items():
        assert (batch[key].dtype, batch[key].shape) == (value.dtype, value.shape)
        assert np.allclose(batch[key], value, rtol=0, atol=1.001 / 255)


@pytest.mark.parametrize("source", ["annotation_edge.txt", "lmdb_edge"])
def test_the_reference_edge_cases(reference, tmp_path, source):
    expected = json.loads((reference / "expected_edge.json").read_text("utf-8"))
    data = sb.Lines.build(reference / source, tmp_path, alphabet=reference / "vocab.json", skip_bad=True)
    assert data.image(0).size == (expected["exif"]["tensor_width"], 32)
    assert data[1]["ids"].tolist() == expected["nfd"]["ids"]
    (problem,) = data.problems
    assert problem.line == 3
    assert "'€' (U+20AC)" in problem.message
