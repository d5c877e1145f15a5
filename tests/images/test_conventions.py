"""The other ways in which people lay out a folder of photos."""

import io
import json
import re
import shutil
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import snugbatch as sb
from snugbatch import fields
from tests.images.pictures import encoded, halves, scene, write_files
from tests.images.test_build import PNG, captions, jsonl, said

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")

FROM_NAME = "a caption from the file's name"
COCO = {
    "info": {},
    "images": [{"id": 7, "file_name": "a.jpg", "width": 16}, {"id": 9, "file_name": "b.jpg", "width": 16}],
    "annotations": [
        {"id": 1, "image_id": 9, "caption": "a boat\n"},
        {"id": 2, "image_id": 7, "caption": "a cat"},
        {"id": 3, "image_id": 7, "caption": "the cat"},
    ],
}


def messages(data):
    return [problem.message for problem in data.problems]


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def test_missing_captions_among_others_are_one_warning_with_the_count_and_the_first_names(build):
    data = build({f"IMG_{n}.jpg": PNG for n in range(1, 6)} | {"IMG_1.txt": "a fox"})
    assert list(captions(data).values()) == ["a fox", "", "", "", ""]
    (warning,) = [problem.message for problem in data.problems if problem.severity == "warning"]
    assert "no caption for 4 photos of 5" in warning and "'IMG_2.jpg' gets '', 'IMG_3.jpg'" in warning
    assert (data.summary()["guesses"], data.summary()["read_fields"]) == ({FROM_NAME: 4}, {"*.txt": 1})


@pytest.mark.parametrize("name", ["IMG_0001", "DSC01234", "000000005802", "Screenshot 2024-05-01 at 9", "3fa9c0de1b"])
def test_a_cameras_name_is_a_warning_even_if_no_photo_has_a_caption(build, name):
    assert "no caption for 1 photo of 1" in messages(build({f"{name}.jpg": PNG}))[0]


def test_names_that_describe_are_only_counted_unless_captions_may_lie_unread(build):
    data = build({"a red fox_001.png": PNG, "two cats.png": PNG, "README.txt": "hello"})
    assert (data.problems, data.summary()["guesses"]) == ([], {FROM_NAME: 2})
    data = build({"notes.csv": "a red fox_001.png,a fox in snow"}, out="other")
    assert "No caption was taken from 1 other file, such as 'notes.csv'" in messages(data)[0]


@pytest.mark.parametrize(
    "files",
    [
        {"in/a.jpg.txt": "a cat", "in/B.PNG.caption": "a boat"},
        {"in/metadata.parquet": parquet(file_name=["a.jpg", "B.PNG"], text=["a cat", "a boat"])},
        {"metadata.tsv": "file_name\ttext\nin/a.jpg\ta cat\nin/B.PNG\ta boat\n"},
        {"in/a.json": '{"url": "u", "caption": "a cat"}', "in/B.PNG.json": '{"Text": ["a boat"]}'.encode("utf-16")},
        {"in/a.json": '{"caption": "no"}', "in/a.txt": "a cat", "in/B.json": '\ufeff"a boat"\r\n'},
        {"captions.json": json.dumps({"in\\a.jpg": "a cat", "b.png": ["a boat"]})},
        {"meta_cap.json": json.dumps({"/elsewhere/in/a": {"caption": "a cat"}, "B": {"caption": "a boat"}})},
        {"all.json": json.dumps([{"image": "a.jpg", "text": "a cat"}, {"image": "B.PNG", "text": "a boat"}])},
    ],
    ids=["whole name", "parquet", "tsv", "json beside", "text first", "mapping", "kohya's metadata", "list"],
)
def test_the_other_places_of_captions(build, files):
    data = build({"in/a.jpg": PNG, "in/B.PNG": PNG, "in/stats.json": '{"count": 2, "by": "me"}', **files})
    assert captions(data) == {"in/B.PNG": "a boat", "in/a.jpg": "a cat"}
    assert (data.problems, data.summary()["guesses"]) == ([], {})


def test_json_beside_a_photo_serves_field_and_keep_and_an_edit_is_noticed(build):
    files = {"a.jpg": PNG, "a.txt": "alt", "a.json": '{"blip": "a cat", "score": 6.5, "url": "u"}'}
    assert build(files).summary()["unused_fields"] == {"*.json": 1}
    kept = build({}, out="kept", keep=["score"])
    assert (kept[0]["caption"], kept[0]["score"], kept.problems) == ("alt", 6.5, [])
    data = build({}, out="blip", field="blip")
    assert (data[0]["caption"], data.summary()["unused_fields"]) == ("a cat", {"score": 1, "url": 1})
    with pytest.raises(sb.DataError, match=r"a.json: this input changed"):
        build({"a.json": '{"blip": "a dog"}'}, out="blip", field="blip")


def test_json_that_gives_no_caption_is_named(build):
    data = build({"a_1.jpg": PNG, "a_1.json": '{"url": "u"}', "b_1.jpg": PNG, "b_1.json": '{\n"caption": '})
    assert list(captions(data).values()) == ["a", "b"]
    assert "a_1.json: warning: no 'text' in 1 row (found: 'url'); name the captions with" in said(data)
    assert "b_1.json:2: warning: broken JSON" in said(data)


def test_coco_in_the_folder_or_as_the_input(build, tmp_path):
    shapes = {**COCO, "annotations": [{"id": 1, "image_id": 7, "bbox": [0, 0, 1, 1]}]}
    files = {"annotations/captions_val.json": json.dumps(COCO), "annotations/instances_val.json": json.dumps(shapes)}
    data = build({"val/a.jpg": PNG, "val/b.jpg": PNG, **files})
    expected = [("val/a.jpg", "a cat"), ("val/a.jpg", "the cat"), ("val/b.jpg", "a boat")]
    assert ([(sample["path"], sample["caption"]) for sample in data], data.problems) == (expected, [])

    folder = write_files(tmp_path / "photos", {"train/a.jpg": PNG, "train/c.jpg": PNG})
    alone = sb.Images.build(folder / "annotations/captions_val.json", tmp_path / "alone", keep=["image_id"])
    assert [(sample["path"], sample["caption"]) for sample in alone] == expected
    assert [sample["image_id"] for sample in alone] == [7, 7, 9]
    with pytest.raises(sb.DataError, match=r"the image 'b.jpg' is missing; give its folder as --root"):
        sb.Images.build(folder / "annotations/captions_val.json", tmp_path / "wrong", root=folder / "train")
    with pytest.raises(sb.DataError, match="none of its annotations has a caption"):
        sb.Images.build(folder / "annotations/instances_val.json", tmp_path / "wrong")


def test_cocos_rows_without_their_photo_are_counted(build):
    data = build({"b.jpg": PNG, "coco.json": json.dumps(COCO)})
    assert "passed over 2 rows whose image is missing or in several folders, such as 'a.jpg'" in messages(data)[0]


def test_cocos_file_loses_no_image_and_no_caption_in_silence(tmp_path):
    notes = [{"image_id": 9, "caption": "a boat"}, {"image_id": 4, "caption": "lost"}]
    write_files(tmp_path, {"a.jpg": PNG, "b.jpg": PNG, "coco.json": json.dumps({**COCO, "annotations": notes})})
    data = sb.Images.build(tmp_path / "coco.json", tmp_path / "store", skip_bad=True)
    assert captions(data) == {"a.jpg": "a", "b.jpg": "a boat"}
    assert "the image 'image_id 4' is missing" in said(data)
    assert "no caption for 1 photo of 2" in said(data)


def test_metadatas_fields_are_accounted_for(build):
    files = {"a.png": PNG, "metadata.jsonl": jsonl({"file_name": "a.png", "text": "x", "id": 1, "weight": 0})}
    with pytest.raises(sb.DataError, match="nothing reads 'weight' in 1 record"):
        build(files)
    summary = build(files, ignore=["weight"]).summary()
    assert (summary["read_fields"], summary["unused_fields"]) == ({"file_name": 1, "text": 1}, {"id": 1, "weight": 1})


def test_quotes_taken_off_a_caption_are_a_warning(build):
    rows = 'file_name\ttext\na.png\t"Tea?" she asked\nb.png\t"Yes."\n'
    data = build({"a.png": PNG, "b.png": PNG, "metadata.tsv": rows})
    assert captions(data) == {"a.png": '"Tea?" she asked', "b.png": "Yes."}
    (warning,) = data.problems
    assert "metadata.tsv:3: warning: took the quotes off cells in 1 row" in str(warning)
    mended = build({"metadata.tsv": rows.replace('"Yes."', '"""Yes."""').replace('"Tea?" ', "")}, out="mended")
    assert (captions(mended)["b.png"], mended.problems) == ('"Yes."', [])


KOHYA = {"10_red fox/IMG_1.jpg": PNG, "10_red fox/more/IMG_2.jpg": PNG, "10_red fox/more/IMG_2.txt": "own"}


def test_kohyas_folders_are_a_warning_until_the_option_says(build):
    warning = said(build(KOHYA))
    assert "'10_red fox' is not read. Pass folders=\"kohya\" (--folders kohya) to have its photos 10 times" in warning
    assert not any("kohya" in message for message in messages(build({}, out="plain", folders="plain")))
    data = build({"0_off/a.jpg": PNG, "3_a_b/c.jpg": PNG, "3_a_b/multiply.txt": "2"}, out="kohya", folders="kohya")
    assert [(sample["caption"], sample["repeats"]) for sample in data] == [("red fox", 10), ("own", 10), ("a_b", 2)]
    assert (data.problems, data.summary()["left_out"], len(sb.plan(data, sb.AspectBuckets(64, 1)))) == ([], 1, 22)


def test_kohyas_folder_itself_may_be_the_input(tmp_path, cli):
    folder = write_files(tmp_path, KOHYA) / "10_red fox"
    assert cli("build", "images", folder, "-o", tmp_path / "s", "--folders", "kohya", "--json").json["warnings"] == 0
    renamed = shutil.move(folder, tmp_path / "5_cat")
    data = sb.Images.build(renamed, tmp_path / "s", folders="kohya", overwrite=True)
    assert (data[0]["caption"], data[0]["repeats"]) == ("cat", 5)


def test_other_numbered_folders_are_no_warning(build):
    names = ["2023_holiday", "20231225_snow", "01_cats", "12_34"]
    assert not build({f"{name}/a fox.png": PNG for name in names}).problems


def test_masks_are_left_out_and_counted(build):
    photos = ["fox.jpg", "face.jpg", "face_mask.jpg", "ski mask.png"]
    masks = ["fox-masklabel.png", "fox-condlabel.png", "fox_mask.png", "face.jpg.mask.png", "gone-masklabel.png"]
    data = build(dict.fromkeys([*photos, *masks], PNG) | {f"{name}.txt": "x" for name in photos})
    assert sorted(captions(data)) == sorted(photos)
    assert (data.summary()["left_out"], data.summary()["guesses"]) == (5, {"a mask, not a photo": 5})
    assert any("left out 2 masks" in text and "Image('{stem}-masklabel.png')" in text for text in messages(data))


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("{stem}-masklabel.png", "in/a-masklabel.png"),
        ("../depth/{name}.png", "depth/a.png.png"),
        ("{stem}.tif", "in/A.TIF"),
    ],
)
def test_a_file_beside_each_photo_is_kept_by_a_pattern_and_gets_its_crop_and_flip(build, pattern, name):
    files = {"in/a.png": scene(96, 48), "in/a.txt": "x", "in/multiply.txt": "8", name: encoded(scene(96, 48))}
    built = build(files, keep={"mask": fields.Image(pattern)})
    assert (len(built), built.problems, built.summary()["left_out"]) == (1, [], 0)
    data = sb.Images(built.path, flip=0.5, crop="random")
    (batch,) = sb.Loader(data, sb.AspectBuckets(32, 8, shapes=[(32, 32)], multiple_of=8), workers=0)
    assert np.array_equal(batch["mask"], batch["pixel_values"])
    assert len(np.unique(batch["mask"], axis=0)) == 8
    with pytest.raises(sb.DataError, match="this input changed"):
        build({name: encoded(halves(96, 48))}, keep={"mask": fields.Image(pattern)})


def test_a_missing_mask_is_named_and_one_of_another_ratio_is_refused(build, cli, tmp_path):
    write_files(tmp_path / "photos", {"a fox.png": PNG, "b.png": PNG, "a fox-m.png": Image.new("L", (12, 16))})
    ran = cli("build", "images", tmp_path / "photos", "-o", tmp_path / "s", "--keep", "mask=image,key={stem}-m.png")
    assert ran.status == 1
    assert re.search(r"b.png: .*the file 'b-m.png' is missing", ran.err)
    assert "'mask' has another ratio than its photo" in ran.err and "12 x 16 beside 16 x 12" in ran.err
    mended = {"a fox-m.png": Image.new("L", (8, 6)), "b-m.png": PNG}
    assert len(build(mended, keep={"mask": fields.Image("{stem}-m.png")})) == 2


def test_records_take_a_pattern_too_and_metadatas_images_are_no_photos(build, tmp_path):
    rows = jsonl({"file_name": "a.png", "text": "x", "edges": "a-e.png"})
    data = build({"a.png": PNG, "a-e.png": halves(16, 12), "metadata.jsonl": rows}, keep={"edges": fields.Image()})
    assert (len(data), data.problems) == (1, [])
    records, keep = [{"image": "a.png", "text": "x"}], {"edges": fields.Image("{stem}-e.png")}
    listed = sb.Images.build(records, tmp_path / "listed", root=data.root, keep=keep)
    assert listed[0]["edges"].tobytes() == data[0]["edges"].tobytes() == halves(16, 12).tobytes()


def test_a_list_of_photos_gives_the_same_store_in_any_format(tmp_path):
    records = [{"image": "a.png", "caption": "a cat, black"}, {"image": "in/b.png", "caption": "12"}]
    table = 'image,caption\na.png,"a cat, black"\nin/b.png,12\n'
    files = {
        "l.csv": table,
        "l.jsonl": jsonl(*records),
        "l.parquet": parquet(**pa.Table.from_pylist(records).to_pydict()),
    }
    write_files(tmp_path, {"a.png": PNG, "in/b.png": halves(16, 12), **files})
    listed = sb.Images.build(records, tmp_path / "listed", root=tmp_path)
    assert captions(listed) == {"a.png": "a cat, black", "in/b.png": "12"}
    for name in files:
        data = sb.Images.build(tmp_path / name, tmp_path / f"{name}.store")
        assert (list(data), data.fingerprint) == (list(listed), listed.fingerprint)


def test_a_kept_path_in_metadata_starts_at_that_files_folder(build):
    rows = jsonl({"file_name": "a.png", "text": "x", "edges": "e.png"})
    files = {"in/a.png": PNG, "in/e.png": halves(16, 12), "in/metadata.jsonl": rows}
    (sample,) = build(files, keep={"edges": fields.Image()})
    assert sample["edges"].tobytes() == halves(16, 12).tobytes()


TAGS = "sks, red fox,snow , night, moon"


def drawn(data, size=4, **options):
    loader = sb.Loader(data, sb.AspectBuckets(32, size, multiple_of=8), **{"workers": 0, **options})
    return sorted(caption for batch in loader for caption in batch["captions"])


def test_tags_are_shuffled_after_the_kept_ones(build):
    path = build({"a.png": PNG, "a.txt": TAGS, "multiply.txt": "200"}).path
    found = drawn(sb.Images(path, shuffle_tags=True, keep_tags=2))
    assert {tuple(caption.split(", ")[:2]) for caption in found} == {("sks", "red fox")}
    assert {frozenset(caption.split(", ")[2:]) for caption in found} == {frozenset(["snow", "night", "moon"])}
    assert len(set(found)) == 6
    assert set(drawn(sb.Images(path, keep_tags=2))) == {TAGS}


def test_caption_draws_depend_on_the_seed_alone(build):
    path = build({"a.png": PNG, "a.txt": TAGS, "multiply.txt": "200"}).path
    data = sb.Images(path, caption_dropout=0.25, shuffle_tags=True)
    found = drawn(data)
    assert 30 < found.count("") < 70
    assert found == drawn(data, size=7, workers=2) != drawn(data, seed=1)
    assert data[0]["caption"] == TAGS
    assert drawn(sb.Mix([sb.Images(path, caption_dropout=1), sb.Images(path)])) == [""] * 200 + [TAGS] * 200
    with pytest.raises(ValueError, match="caption_dropout"):
        sb.Images(path, caption_dropout=10)


@pytest.mark.parametrize(
    "options", [{"flip": 0.5}, {"crop": "random"}, {"caption_dropout": 0.1}, {"shuffle_tags": True}]
)
def test_augmentation_in_an_evaluation_is_a_warning(build, options):
    plain, strategy = build({"a fox.png": PNG}), sb.AspectBuckets(64, 1)
    augmented = sb.Images(plain.path, **options)
    for data in (augmented, sb.Mix([plain, augmented.select([0])])):
        with pytest.warns(sb.DataWarning, match="shuffle=False is for evaluation, but this data has augmentation"):
            sb.Loader(data, strategy, shuffle=False)
    with warnings.catch_warnings(action="error", category=sb.DataWarning):
        sb.Loader(plain, strategy, shuffle=False)
        sb.Loader(augmented, strategy)


def test_a_name_that_describes_nothing_is_no_caption(build):
    blank = ["IMG_2041.png", "0005802.jpg", "P1010001.jpg", "n01440764_18.jpg", "WhatsApp Image 2021-03-04.jpg"]
    kept = {"a red fox_001.png": "a red fox", "a 1967 mustang.png": "a 1967 mustang"}
    data = build(dict.fromkeys([*blank, *kept], PNG))
    assert captions(data) == dict.fromkeys(blank, "") | kept and len(data.problems) == 1


def test_a_column_that_is_no_caption_is_not_taken_for_one(build):
    assert captions(build({"1.png": PNG, "metadata.csv": "file_name,license\n1.png,CC-BY\n"})) == {"1.png": ""}


def test_each_epoch_takes_one_of_a_list_of_captions(build, tmp_path):
    rows = jsonl({"file_name": "a.png", "text": ["a cat", "a tabby"]}, {"file_name": "b.png", "text": '["a", "b"]'})
    data = build({"a.png": PNG, "b.png": PNG, "metadata.jsonl": rows})
    data.export(listing := tmp_path / "photos.jsonl")
    again = sb.Images.build(listing, tmp_path / "again", root=tmp_path / "photos")
    assert again.fingerprint == data.fingerprint and data[0]["caption"] == "a cat"
    loader = sb.Loader(data, sb.AspectBuckets(16, 2, multiple_of=4))
    epochs = {tuple(sorted(text for batch in loader for text in batch["captions"])) for _ in range(12)}
    assert epochs == {('["a", "b"]', "a cat"), ('["a", "b"]', "a tabby")}
