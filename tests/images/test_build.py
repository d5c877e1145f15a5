import json
import os
import re
import shutil
import unicodedata

import numpy as np
import pytest

import snugbatch as sb
from tests.images.pictures import encoded, raw_png, scene, write_files

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")

PNG = encoded(scene(16, 12))
JPEG = encoded(scene(400, 300), "JPEG", quality=95)


def captions(data):
    return {sample["path"]: sample["caption"] for sample in data}


def said(data):
    return "\n".join(map(str, data.problems))


def load_all(data):
    return list(sb.Loader(data, sb.AspectBuckets(64, 4, multiple_of=8), workers=0))


def test_a_caption_comes_from_txt_then_caption_then_the_name(build):
    images = dict.fromkeys(["a.png", "b.png", "c_1.png", "sub/v1.2 red fox_1_2.JPG", "_d.webp"], PNG)
    data = build(
        {**images, "a.txt": "txt", "a.caption": "no", "b.caption": "caption", "c_1.txt": "", "c_1.caption": "no"}
    )
    assert list(captions(data).items()) == [
        ("_d.webp", ""),
        ("a.png", "txt"),
        ("b.png", "caption"),
        ("c_1.png", ""),
        ("sub/v1.2 red fox_1_2.JPG", "v1.2 red fox"),
    ]


def test_captions_as_people_save_them(build):
    text = "một con mèo\nsitting"
    saved = [text.encode("utf-8-sig"), text.encode("utf-16"), f" {text}\n\n".replace("\n", "\r\n").encode()]
    clean = build({"a.png": PNG, "a.txt": text})
    for number, content in enumerate(saved):
        data = build({"a.txt": content}, out=f"store{number}")
        assert data[0]["caption"] == text
        assert data.fingerprint == clean.fingerprint


def test_names_in_another_case_or_unicode_form(build):
    decomposed = unicodedata.normalize("NFD", "mèo")
    data = build({f"{decomposed}.PNG": PNG, "mèo.TXT": "a cat", f"{decomposed}/{decomposed}_1.png": PNG, "mèo.x": ""})
    assert captions(data) == {"mèo.PNG": "a cat", "mèo/mèo_1.png": "mèo"}
    assert len(load_all(data)[0]["captions"]) == 2


def test_names_that_have_no_portable_spelling_still_load(build):
    twins = {"é.png": PNG, "e\u0301.png": JPEG, os.fsdecode(b"caf\xe9.png"): PNG}
    data = build(twins)
    assert sorted(captions(data).values()) == ["caf\\xe9", "é", "é"]
    assert len(load_all(data)[0]["captions"]) == 3


def test_an_undecodable_caption_is_a_warning_and_the_next_source_applies(build, tmp_path):
    files = {"a_1.png": PNG, "a_1.txt": b"caf\xe9", "a_1.caption": "next", "b.png": PNG, "b.txt": "thé\nvert"}
    with pytest.warns(sb.DataWarning, match=r"a_1.txt:1: warning: byte 0xE9 .* --encoding cp1252"):
        data = build(files)
    assert captions(data) == {"a_1.png": "next", "b.png": "thé\nvert"}
    assert [(problem.file, problem.severity) for problem in data.problems] == [
        (f"{tmp_path}/photos/a_1.txt", "warning")
    ]
    assert captions(build({}, out="other", encoding="cp1252")) == {"a_1.png": "café", "b.png": "thé\nvert"}


def test_multiply_covers_its_own_folder_only(build):
    folders = {"half": "0,5", "three": "\ufeff3\r\n", "off": "0", "words": "twice", "minus": "-2", "endless": "1e12"}
    files = {f"{name}/a.png": PNG for name in [*folders, "three/child"]} | {"three/z.png": PNG}
    data = build(files | {f"{name}/multiply.txt": text for name, text in folders.items()})
    assert dict(zip(captions(data), data.repeats().tolist(), strict=True)) == {
        "endless/a.png": 1,
        "half/a.png": 0.5,
        "minus/a.png": 1,
        "three/a.png": 3,
        "three/child/a.png": 1,
        "three/z.png": 3,
        "words/a.png": 1,
    }
    assert data.summary()["left_out"] == 1
    assert [problem.severity for problem in data.problems] == ["warning"] * 3
    assert "'1e12' is above the limit of 1,000,000" in str(data.problems[0])
    assert "'twice' is not a number" in str(data.problems[-1])
    assert data.select([3, 1]).repeats().tolist() == [3, 0.5]


@pytest.mark.parametrize(("text", "times"), [("2,5", 2.5), (".5", 0.5), ("0,125", 0.125), ("1e2", 100), ('"3"', 3)])
def test_a_multiply_as_people_write_it(build, text, times):
    assert build({"a fox.png": PNG, "multiply.txt": text})[0]["repeats"] == times


@pytest.mark.parametrize("text", ["", "nan", "1e999", "1_0", "2 3", "1,250"])
def test_a_doubtful_multiply_is_a_warning_and_counts_as_one(build, text):
    data = build({"a fox.png": PNG, "multiply.txt": text})
    assert (data[0]["repeats"], "until then it counts as 1" in said(data)) == (1, True)


def test_a_fraction_is_an_expected_count(build):
    data = build({"a.png": PNG, "multiply.txt": "2.5"})
    counts = [len(sb.plan(data, sb.AspectBuckets(64, 1), epoch=epoch)) for epoch in range(10)]
    assert set(counts) == {2, 3}
    assert sum(counts) == 25


def test_hidden_files_are_passed_over_and_links_cannot_loop(build, tmp_path):
    write_files(tmp_path / "photos", {"sub/a.png": PNG, "._a.png": b"fork", ".cache/b.png": PNG, "__MACOSX/c.png": b""})
    (tmp_path / "photos/sub/loop").symlink_to(tmp_path / "photos")
    with pytest.warns(sb.DataWarning, match="passed over 1 image with another extension, such as 'd.HEIC'"):
        assert list(captions(build({"d.HEIC": b""}))) == ["sub/a.png"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.jsonl", '{"file_name": "in/a.png", "text": "one, two"}\n{"file_name": "b.gif", "text": "b"}\n'),
        (
            "metadata.jsonl",
            '[{"File_Name": "in\\\\a.png", "Prompt": "one, two"}, {"File_Name": "./b.gif", "Prompt": ["b"]}]',
        ),
        ("metadata.csv", 'file_name,id,caption\nin/a.png,1,"one, two"\nb.gif,2,b\n'),
        ("METADATA.CSV", "\ufeffMy photos\r\n\r\nFILE_NAME;Description\r\nin/a.png;one, two\r\nb.gif;b"),
    ],
)
def test_hugging_face_metadata(build, name, content):
    data = build({"train/in/a.png": PNG, "train/in/a.txt": "no", "train/b.gif": PNG, f"train/{name}": content})
    assert captions(data) == {"train/b.gif": "b", "train/in/a.png": "one, two"}
    assert not data.problems


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_metadata_may_give_an_image_several_rows_or_none(build):
    rows = jsonl({"file_name": "a.png", "text": "first"}, {"file_name": "a.png", "text": "second"})
    data = build({"a.png": PNG, "b_1.png": PNG, "metadata.jsonl": rows})
    assert [sample["caption"] for sample in data] == ["first", "second", "b"]
    assert "has no row for 1 image, such as 'b_1.png'" in said(data)


def test_two_metadata_files_do_not_double_an_image(build):
    table, rows = "file_name,text\na.png,csv\nb.png,csv", jsonl({"file_name": "a.png", "text": "jsonl"})
    data = build({"a.png": PNG, "b.png": PNG, "metadata.csv": table, "metadata.jsonl": rows})
    assert [sample["caption"] for sample in data] == ["jsonl", "csv"]
    assert "metadata.csv: warning: another metadata file lists 1 image, such as 'a.png'" in str(data.problems[0])


def test_field_names_the_captions(build):
    files = {"a.png": PNG, "metadata.jsonl": jsonl({"file_name": "a.png", "short": "cat", "long": "a black cat"})}
    assert "name the captions with --field" in said(build(files))
    assert build(files, out="long", field="long")[0]["caption"] == "a black cat"


def test_bad_metadata_is_named_in_one_pass(build):
    rows = jsonl(
        {"file_name": "gone.png", "text": "x"},
        {"text": "x"},
        {"file_name": "a.png", "text": ["one", {}]},
        {"file_name": "a.png", "text": "\ud800"},
    )
    with pytest.raises(sb.DataError) as caught:
        build({"a.png": PNG, "metadata.jsonl": rows + "{broken\n"})
    for message in [
        r"metadata.jsonl:1: .*'gone.png' is missing",
        r"metadata.jsonl:2: .* names no image",
        r"a.png: .*is not text",
        r"a.png: .*lone surrogate",
        r"metadata.jsonl:5: broken JSON",
    ]:
        assert re.search(message, str(caught.value))


def test_one_pass_names_every_bad_image(build, tmp_path):
    files = {f"{number:02}.jpg": JPEG for number in range(50)}
    files |= {"07.jpg": JPEG[: len(JPEG) // 2], "20.jpg": b"", "30.jpg": raw_png(10**5, 10**5, 8, 0, [])}
    (write_files(tmp_path / "photos", files) / "link.jpg").symlink_to("nowhere")
    with pytest.raises(sb.DataError) as caught:
        build({})
    expected = {"07.jpg": "cut off", "20.jpg": "not an image", "30.jpg": "too large", "link.jpg": "is missing"}
    errors = [problem for problem in caught.value.problems if problem.severity == "error"]
    for problem, (name, cause) in zip(errors, expected.items(), strict=True):
        assert problem.file == str(tmp_path / "photos" / name)
        assert cause in problem.message
    data = build({}, skip_bad=True)
    assert (len(data), data.problems) == (47, caught.value.problems)


def test_quick_gives_the_same_samples_and_finds_a_cut_off_image_later(build, cli):
    files = {"a.jpg": encoded(scene(80, 40), "JPEG", 6), "b.png": PNG}
    assert list(build(files, quick=True)) == list(build(files, out="full"))
    data = build({"c.jpg": JPEG[: len(JPEG) // 2]}, quick=True, overwrite=True)
    with pytest.raises(sb.DataError, match=r"c.jpg: the image is cut off"):
        load_all(data)
    assert "c.jpg: the image is cut off" in cli("check", data.path).err


@pytest.mark.parametrize("quick", [False, True])
def test_a_changed_file_is_named(build, tmp_path, cli, quick):
    data = build({"a.jpg": JPEG, "b.jpg": JPEG, "c.jpg": JPEG}, quick=quick)
    edited = bytearray(JPEG)
    edited[-100] ^= 1
    write_files(tmp_path / "photos", {"a.jpg": JPEG, "b.jpg": bytes(edited), "c.jpg": JPEG + b"\0"})
    assert len(load_all(data.select([0]))) == 1
    with pytest.raises(sb.DataError, match=r"b.jpg: this image changed since the store was built"):
        load_all(data.select([1]))
    checked = cli("check", data.path)
    assert (checked.status, checked.err.count("this image changed")) == (1, 2)
    with pytest.raises(sb.DataError, match=r"b.jpg: this input changed"):
        build({}, quick=quick)


def test_a_store_survives_a_moved_folder(build, tmp_path, cli):
    data = build({"a.png": PNG})
    before = load_all(data)[0]["pixel_values"]
    moved = shutil.move(tmp_path / "photos", tmp_path / "moved")
    with pytest.raises(sb.DataError, match=r"a.png: cannot be read .* root="):
        load_all(data)
    assert np.array_equal(load_all(sb.Images(data.path, root=moved))[0]["pixel_values"], before)
    assert (cli("check", data.path).status, cli("check", data.path, "--root", moved).status) == (1, 0)
    assert sb.Images.build(moved, data.path).root == moved


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("a.txt", "old", "new"),
        ("multiply.txt", "2", "3"),
        ("metadata.csv", "file_name,text\na.png,old", "file_name,text\na.png,new"),
    ],
)
def test_an_edit_beside_the_images_is_noticed(build, name, old, new):
    before = list(build({"a.png": PNG, name: old}))
    assert build({}).built.unchanged
    with pytest.raises(sb.DataError, match=f"{name}: this input changed"):
        build({name: new})
    assert list(build({}, overwrite=True)) != before


def test_growth_rebuilds_only_the_shard_that_changed(build):
    files = {f"{number:02}.png": PNG for number in range(40)}
    shards = build(files | {"multiply.txt": "2"}, shard_bytes=160_000).built.new_shards
    grown = build({"10a.png": PNG}, shard_bytes=160_000, overwrite=True)
    assert shards > 4
    assert grown.built.kept_shards >= shards - 1
    assert grown.repeats().tolist() == [2] * 41


def test_a_wrong_folder_is_refused(build, tmp_path):
    with pytest.raises(sb.DataError, match=r"this folder has no .jpg"):
        build({"notes.txt": "hello"})
    with pytest.raises(FileNotFoundError):
        sb.Images.build(tmp_path / "absent", tmp_path / "store")
    with pytest.raises(NotADirectoryError, match="give the one that holds the images"):
        sb.Images.build(write_files(tmp_path, {"a.png": PNG}) / "a.png", tmp_path / "store")


def test_commands(tmp_path, cli):
    folder = write_files(
        tmp_path / "photos", {"a.png": PNG, "a.txt": "[bold]a\x1b[0m", "b.png": scene(12, 24), "c.png": b""}
    )
    store = folder / "store"
    assert cli("build", "images", folder, "-o", store).status == 1
    assert cli("build", "images", folder, "-o", store, "--quick", "--skip-bad", "--json").json["samples"] == 2
    stats = cli("plan", store, "--resolution", 256, "--batch-size", 2, "--json").json
    assert [bucket["samples"] for bucket in stats["buckets"]] == [1, 1]
    assert cli("plan", store, "--budget", 100).status == 2
    shown = cli("show", store, "--sample", 0).out
    assert "[bold]a" in shown
    assert "\x1b" not in shown
    assert cli("export", store, "--format", "jsonl", "-o", tmp_path / "out.jsonl").status == 0
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[1]) == {"file_name": "b.png", "text": "b"}


def test_everydream_reference(outside_data, tmp_path):
    reference = outside_data / "legacy/everydream"
    expected = json.loads((reference / "expected.json").read_text("utf-8"))
    data = sb.Images.build(reference / "images", tmp_path / "store")
    shapes = sb.plan(data, sb.AspectBuckets(320, 4, shapes=expected["buckets"])).sample_shapes.tolist()
    found = {
        sample["path"]: [list(sample["size"]), sample["caption"], sample["repeats"], shape]
        for sample, shape in zip(data, shapes, strict=True)
    }
    assert found == {
        image["path"]: [image["size"], image["caption"], image["multiply"], image["bucket"]]
        for image in expected["images"]
        if image["multiply"]
    }
    with pytest.raises(sb.DataError, match=r"broken_1.png"):
        sb.Images.build(reference / "corrupt", tmp_path / "corrupt")
    assert list(captions(sb.Images.build(reference / "corrupt", tmp_path / "corrupt", skip_bad=True))) == ["good_1.png"]
