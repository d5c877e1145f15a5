"""A store takes its linked images along: into a bucket, and when the folder that holds both is renamed."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import snugbatch as sb
import tests.storage.buckets  # noqa: F401  (registers watched://)
from snugbatch import fields
from snugbatch.core import retries
from snugbatch.storage import index
from tests.vision.released_store import FIXTURE


def build(home, **options):
    keep = {"mask": fields.Image()}
    return sb.Images.build(home / "photos/list.jsonl", home / "store", keep=keep, shard_bytes=70_000, **options)


@pytest.fixture
def home(tmp_path):
    (photos := tmp_path / "project/photos").mkdir(parents=True)
    for number, levels in enumerate(np.random.default_rng(0).integers(0, 256, (9, 16, 16, 3), np.uint8)):
        Image.fromarray(levels).save(photos / f"é{number}.png")
    rows = ({"image": f"é{7 - number}.png", "text": "a photo", "mask": "é8.png"} for number in range(8))
    (photos / "list.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return photos.parent


def pixels(data):
    return [(data.image(number).tobytes(), data[number]["mask"].tobytes()) for number in range(len(data))]


def test_photos_and_kept_images_are_uploaded_fetched_once_and_verified(home, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(index, "_BYTES_A_PACK", 1000)
    monkeypatch.setattr(retries, "_PAUSES", ())
    local, asked = build(home), []
    expected, url = pixels(local), local.upload(f"watched://{tmp_path}/bucket").url
    assert local.upload(url).sent_files == 0
    shutil.rmtree(home)
    data = sb.Images(url, cache=tmp_path / "cache", storage_options={"before": lambda _, name: asked.append(name)})
    assert pixels(data) == expected
    packs = sorted((tmp_path / "bucket").glob("images-*"))
    assert sorted(name for name in asked if name.startswith("images-")) == [pack.name for pack in packs]
    assert len(packs) > data.summary()["shards"] > 1
    assert pixels(sb.Images(data.upload(f"{url}2").url, cache=tmp_path / "cache")) == expected

    needed = sum(path.stat().st_size for path in [*packs, *(tmp_path / "bucket").glob("*.arrow")])
    with pytest.raises(ValueError, match="needs room for"):
        sb.Loader(sb.Images(url, cache=tmp_path / "cache", cache_limit=needed - 1), sb.AspectBuckets(64, 2))
    packs[0].write_bytes(packs[0].read_bytes()[::-1])
    with pytest.raises(OSError, match=rf"does not match its hash.*{packs[0].name}"):
        pixels(sb.Images(url, cache=tmp_path / "other"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (packs[0].name in cli("check", url).err, cli("check", f"{url}2").status) == (True, 0)


def test_the_images_of_dialogues_are_uploaded(tmp_path):
    local = sb.Tokens(FIXTURE / "store", root=FIXTURE)
    data = sb.Tokens(local.upload(f"file://{tmp_path}/bucket").url, cache=tmp_path / "cache")
    ours, theirs = ([image.tobytes() for sample in one for image in sample["images"]] for one in (data, local))
    assert ours == theirs
    assert list((tmp_path / "bucket").glob("images-*"))


def test_a_changed_image_is_not_uploaded(home, tmp_path):
    local = build(home)
    shutil.copy(home / "photos/é1.png", home / "photos/é2.png")
    with pytest.raises(sb.DataError, match=r"é2\.png: this image changed"):
        local.upload(f"file://{tmp_path}/bucket")
    assert not (tmp_path / "bucket/manifest.json").exists()


def test_a_store_is_whole_and_up_to_date_after_its_parent_is_renamed(home, tmp_path):
    expected, renamed = pixels(build(home)), home.rename(tmp_path / "renamed")
    (home / "photos").mkdir(parents=True)  # The old name is in use again.
    data = sb.Images(renamed / "store")
    assert (pixels(data), data.root) == (expected, renamed / "photos")
    built = build(renamed).built
    assert (built.unchanged, built.kept_shards) == (True, 0)  # No shard was even looked at.
    shutil.copy(renamed / "photos/é1.png", renamed / "photos/é2.png")
    with pytest.raises(sb.DataError, match=r"renamed/photos/é2\.png: this input changed"):
        build(renamed)


def test_a_store_finds_its_images_in_a_copy_and_when_it_moves_alone(home, tmp_path):
    expected, copy = pixels(build(home)), shutil.copytree(home, tmp_path / "copy")
    (tmp_path / "photos").mkdir()  # These are not its photos.
    assert pixels(sb.Images((home / "store").rename(tmp_path / "alone"))) == expected
    shutil.rmtree(home)
    assert (pixels(sb.Images(copy / "store")), build(copy).built.unchanged) == (expected, True)
