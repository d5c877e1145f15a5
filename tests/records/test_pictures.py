import json
import shutil

import numpy as np
import pytest

import snugbatch as sb
from snugbatch import fields
from tests.records.inputs import as_jsonl, as_parquet, as_tar, picture, png

PICTURES = [picture(16, 16, seed) for seed in range(5)]
BUCKETS = sb.AspectBuckets(16, 2, multiple_of=8)


def in_parquet(folder):
    rows = [
        {"image": {"bytes": png(each), "path": "a.png"}, "text": f"é {n}", "cls": n} for n, each in enumerate(PICTURES)
    ]
    return as_parquet(folder / "a.parquet", rows), "image"


def in_tar(folder):
    rows = [{"png": png(each), "txt": f"é {n}".encode(), "cls": b"%d" % n} for n, each in enumerate(PICTURES)]
    return as_tar(folder / "a.tar", rows), "png"


def in_files(folder):
    for n, each in enumerate(PICTURES):
        each.save(folder / f"{n}.png")
    return as_jsonl(folder / "a.jsonl", [{"image": f"{n}.png", "text": f"é {n}", "cls": n} for n in range(5)]), "image"


def in_python(_):
    return [{"image": each, "text": f"é {n}", "cls": n} for n, each in enumerate(PICTURES)], "image"


def in_dataset(folder):
    import datasets

    return datasets.Dataset.from_list(in_python(folder)[0]), "image"


SOURCES = [in_parquet, in_tar, in_files, in_python, in_dataset]


def levels(pixels):
    return np.rint((pixels.transpose(1, 2, 0) + 1) * 127.5)


@pytest.mark.parametrize("source", SOURCES)
def test_photos_with_labels(source, tmp_path, cli):
    inputs, key = source(tmp_path)
    records = sb.Records.build(
        inputs, tmp_path / "records", fields={"pixel_values": fields.Image(key), "cls": fields.Value()}
    )
    images = sb.Images.build(inputs, tmp_path / "images", keep=["cls"])
    assert [sample["caption"] for sample in images] == [f"é {n}" for n in range(5)]
    if source in (in_parquet, in_tar):
        inputs.unlink()  # The stores hold the photos.
    for data in (records, images):
        seen = []
        for batch in sb.Loader(data, BUCKETS):
            for pixels, label in zip(batch["pixel_values"], batch["cls"], strict=True):
                assert (levels(pixels) == PICTURES[label]).all()
                seen.append(label)
        assert sorted(seen) == list(range(5))
        assert cli("check", data.path).status == cli("show", data.path).status == 0
        assert "AspectBuckets" in cli("plan", data.path).out


@pytest.mark.parametrize("source", SOURCES)
def test_lines_from_records(source, tmp_path):
    data = sb.Lines.build(source(tmp_path)[0], tmp_path / "store", height=16, min_width=16, multiple_of=8, keep=["cls"])
    assert [(sample["label"], sample["cls"]) for sample in data] == [(f"é {n}", n) for n in range(5)]
    assert data.image(3) == PICTURES[3] and data.place(3)[1] == 4
    batch = sb.Loader(sb.Lines(data.path, layout="vietocr"), sb.Padded(batch_size=5))[0]
    assert [text[-1] for text in data.decode(batch["tgt_output"])] == list(map(str, batch["cls"]))


def test_an_export_holds_the_photos_that_only_the_store_has(tmp_path):
    data = sb.Records.build(in_python(None)[0], tmp_path / "a", fields={"image": fields.Image()})
    data.export(tmp_path / "out.jsonl")
    assert (
        sb.Records.build(tmp_path / "out.jsonl", tmp_path / "b", fields={"image": fields.Image()})[2]["image"].tobytes()
        == PICTURES[2].tobytes()
    )


def test_photos_without_captions_are_counted(tmp_path):
    with pytest.warns(sb.DataWarning, match="<records>:1: warning: no caption in 5 records"):
        data = sb.Images.build([{"image": each, "other": 1} for each in PICTURES], tmp_path)
    assert data.summary()["unused_fields"] == {"other": 5}


def test_buckets_plan_by_the_image_alone_and_padding_by_every_size(tmp_path, cli):
    records = [{"image": picture(8 + 8 * n, 8), "text": "a" * (n + 1)} for n in range(3)]
    data = sb.Records.build(
        records, tmp_path / "store", fields={"ids": fields.Text("text", tokenizer="bytes"), "image": fields.Image()}
    )
    assert data.size_columns == ("ids", "image_width", "image_height")

    batch = sb.Loader(data, sb.AspectBuckets(8, 3, shapes=[(8, 8)]))[0]
    assert batch["image"].shape == (3, 3, 8, 8) and (batch["ids_lengths"] == batch["indices"] + 1).all()
    batch = sb.Loader(data, sb.Padded(batch_size=3))[0]
    for pixels, (width, _), index in zip(batch["image"], batch["image_lengths"], batch["indices"], strict=True):
        assert (levels(pixels[:, :, :width]) == records[index]["image"]).all() and not pixels[:, :, width:].any()
    for flags in ([], ["--batch-size", 2, "--max-length", 9]):
        assert cli("plan", data.path, *flags, "--html", tmp_path / "report.html").status == 0


def test_files_stay_outside_and_are_watched(tmp_path, cli):
    (tmp_path / "photos").mkdir()
    inputs, _ = in_files(tmp_path / "photos")
    data = sb.Records.build(inputs, tmp_path / "store", fields={"image": fields.Image()})
    assert data.describe(1)["image"] == "1.png" and not any(
        png(PICTURES[1]) in file.read_bytes() for file in data.path.iterdir()
    )
    moved = shutil.move(tmp_path / "photos", tmp_path / "moved")
    assert "the folder of photos is not there" in cli("check", data.path).err
    assert sb.Records(data.path, root=moved)[1]["image"].tobytes() == PICTURES[1].tobytes()
    PICTURES[0].save(moved / "1.png")
    assert "1.png: this image changed" in cli("check", data.path, "--root", moved).err


def test_a_mask_gets_its_photos_crop_and_flip(tmp_path):
    (folder := tmp_path / "photos/sub").mkdir(parents=True)
    (tmp_path / "masks").mkdir()
    photo = picture(12, 4).resize((96, 32))
    photo.save(folder / "a.png")
    photo.resize((192, 64)).save(tmp_path / "masks/a.png")
    row = {"file_name": "a.png", "text": "a", "mask": "../../masks/a.png", "weight": 2}
    as_jsonl(folder / "metadata.jsonl", [row])

    def build():
        return sb.Images.build(
            folder.parent, tmp_path / "store", keep={"mask": fields.Image(), "weight": fields.Value()}
        )

    data, crops = sb.Images(build().path, flip=0.5, crop="random"), set()
    for seed in range(6):
        batch = sb.Loader(data, sb.AspectBuckets(16, 1, shapes=[(16, 16)]), seed=seed)[0]
        assert np.abs(batch["mask"] - batch["pixel_values"]).max() < 0.05 and batch["weight"].tolist() == [2]
        crops.add(batch["pixel_values"].tobytes())
    assert len(crops) == 6
    with pytest.warns(sb.DataWarning, match="transform is not applied to mask"):
        sb.Images(data.path, transform=lambda image, seed: image)
    (folder / "metadata.jsonl").write_text(json.dumps(row | {"weight": 3}))
    with pytest.raises(sb.DataError, match=r"metadata\.jsonl: this input changed"):
        build()
