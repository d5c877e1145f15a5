"""The other ways in which lines are labelled."""

import json
import re

import pytest

import snugbatch as sb
from tests.images.pictures import encoded, scene, write_files

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")

PNG = encoded(scene(40, 32))
LABELS = {"a.png": "one, two  three", "my scans/b.tif": 'see "c.png" now'}
IMAGES = dict.fromkeys(LABELS, PNG)


def labels(data):
    return {line["path"]: line["label"] for line in data}


def records(path, label):
    return "".join(json.dumps({path: name, label: text}) + "\n" for name, text in LABELS.items())


def rows(separator):
    return "".join(f"{name}{separator}{text}\r\n" for name, text in LABELS.items())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.jsonl", records("file_name", "text")),
        ("train.jsonl", records("filename", "Label")),
        ("train.txt", records("filename", "text")),
        ("train.txt", json.dumps([{"path": name, "text": text} for name, text in LABELS.items()], indent=1)),
        ("train.json", json.dumps(LABELS, indent=1).encode("utf-16")),
        ("train.txt", rows(" ")),
        ("train.txt", "path label\n" + rows("   ")),
        ("train.txt", rows("|")),
        ("train.jsonl", records("image_name", "transcriptions")),
        ("train.csv", "image_name;transcriptions\n" + rows(";")),
        ("train.txt", "label\tpath\n" + "".join(f"{text}\t{name}\n" for name, text in LABELS.items())),
    ],
)
def test_other_annotation_files(tmp_path, name, content):
    data = sb.Lines.build(write_files(tmp_path, {**IMAGES, name: content}) / name, tmp_path / "store")
    assert (labels(data), data.problems) == (LABELS, [])


@pytest.mark.parametrize(
    "files",
    [
        {"a.gt.txt": f"\ufeff{LABELS['a.png']}\r\n", "a.txt": "no", "my scans/b.txt": LABELS["my scans/b.tif"]},
        {"metadata.jsonl": records("file_name", "text")},
        {"labels.txt": rows("\t")},
    ],
    ids=["beside", "metadata", "annotations"],
)
def test_a_folder(tmp_path, files):
    folder = write_files(tmp_path / "lines", IMAGES | files)
    data = sb.Lines.build(folder, folder / "store")
    assert (labels(data), data.problems) == (LABELS, [])
    assert sb.Lines.build(folder, folder / "store").built.unchanged


def test_a_folders_faults_are_named_and_an_edit_is_noticed(tmp_path):
    files = {"0.bin.png": PNG, "0.gt.txt": "ok", "1.png": PNG, "2.png": PNG, "2.gt.txt": "a\nb", "3.gt.txt": "spare"}
    folder = write_files(tmp_path / "gt", files | {"4.png": b"", "4.gt.txt": "x", "5.png": PNG, "5.gt.txt": b"\xe9"})
    data = sb.Lines.build(folder, tmp_path / "store", skip_bad=True)
    assert (labels(data), data.place(0)) == ({"0.bin.png": "ok"}, (str(folder / "0.bin.png"), None))
    for cause in [
        "1.png: this image has no NAME.gt.txt",
        "2.png: .*the label .* has a line break",
        "3.gt.txt: warning: no image for 1 label",
        "4.png: .*not an image",
        "5.gt.txt:1: byte 0xE9",
    ]:
        assert sum(bool(re.search(cause, str(problem))) for problem in data.problems) == 1
    write_files(folder, {"0.gt.txt": "OK"})
    with pytest.raises(sb.DataError, match=r"0.gt.txt: this input changed"):
        sb.Lines.build(folder, tmp_path / "store", skip_bad=True)


@pytest.mark.parametrize("row", ["Hello world\ta.png", "Hello world,a.png"])
def test_swapped_columns_are_named(build, row):
    with pytest.raises(sb.DataError, match=r"labels.txt:1: .*Hello world.* the columns seem swapped"):
        build(row)


@pytest.mark.parametrize("header", ["", "path\tlabel\n"])
def test_quotes_taken_off_a_label_are_a_warning_with_or_without_a_header(build, header):
    data = build(f'{header}a.png\t"Tea?" she asked\nb.png\t"Yes."\nc.png\t"""No."""\n')
    assert labels(data) == {"a.png": '"Tea?" she asked', "b.png": "Yes.", "c.png": '"No."'}
    (warning,) = data.problems
    assert f"labels.txt:{2 + bool(header)}: warning: took the quotes off" in str(warning)
    assert not build('"path"\t"label"\n"a.png"\t"Yes."\n', out="saved").problems


@pytest.mark.parametrize("separator", "\t;| ")
def test_labels_that_look_like_a_table_or_a_header_are_labels(build, separator):
    data = build(f"a.png{separator}name,text\nb.png{separator}yes,no\n")
    assert labels(data) == {"a.png": "name,text", "b.png": "yes,no"}


def test_a_tables_columns_are_accounted_for(build):
    with pytest.raises(sb.DataError, match="nothing reads 'weight' in 1 record"):
        build(table := "id,path,text,weight\n1,a.png,x,0\n2,b.png,y,1\n")
    data = build(table, ignore=["weight"])
    assert data.summary()["read_fields"] == {"path": 2, "text": 2}
    assert data.summary()["unused_fields"] == {"id": 2, "weight": 2}
    assert not build("id,path,text,weight\n1,a.png,x,0\n", out="kept", keep=["weight"]).problems
