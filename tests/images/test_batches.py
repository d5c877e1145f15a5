import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps

import snugbatch as sb
from tests.images.pictures import difference, encoded, halves, scene, write_files

SQUARES = sb.AspectBuckets(32, 16, shapes=[(32, 32)])


def store_of(folder, files):
    return sb.Images.build(write_files(folder / "photos", files), folder / "store").path


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    """Sixteen copies of one picture, twice as wide as high."""
    return store_of(tmp_path_factory.mktemp("alike"), {f"fox {number:02}.png": halves(64, 32) for number in range(16)})


def only_batch(data, strategy=SQUARES, epoch=0, **options):
    loader = sb.Loader(data, strategy, workers=0, **options)
    loader.set_epoch(epoch)
    (batch,) = loader
    return batch


def picture(planes):
    return (planes.transpose(1, 2, 0) + 1) * 127.5


def test_by_default_the_crop_is_central_and_nothing_is_flipped(alike):
    batch = only_batch(sb.Images(alike))
    assert not batch.pop("flipped").any()
    assert set(batch) == {"pixel_values", "captions", "original_sizes", "crop_offsets", "indices", "loss_weights"}
    pixels = batch["pixel_values"]
    assert (pixels.shape, pixels.dtype) == ((16, 3, 32, 32), np.float32)
    assert (pixels[..., :16] == -1).all()
    assert (pixels[..., 16:] == 1).all()
    assert batch["captions"] == [f"fox {index:02}" for index in batch["indices"]]
    assert batch["original_sizes"].tolist() == [[64, 32]] * 16
    assert batch["crop_offsets"].tolist() == [[16, 0]] * 16


def test_a_rotated_photo_goes_in_a_tall_bucket_and_arrives_upright(tmp_path):
    data = sb.Images(store_of(tmp_path, {"a.jpg": encoded(halves(80, 40), "JPEG", 6)}))
    (pixels,) = only_batch(data, sb.AspectBuckets(64, 1, multiple_of=8))["pixel_values"]
    assert data.sizes().tolist() == [[40, 80]]
    assert pixels.shape[1] > 1.8 * pixels.shape[2]
    assert pixels[:, :20].max() < -0.95
    assert pixels[:, -20:].min() > 0.95


@pytest.mark.parametrize("size", [(400, 160), (160, 400)])
@pytest.mark.parametrize("transform", [None, lambda image, seed: image])
def test_offsets_say_which_part_of_the_mirrored_photo_was_kept(tmp_path, size, transform):
    store = store_of(tmp_path, {"a.jpg": scene(*size), "multiply.txt": "8"})
    data = sb.Images(store, flip=1.0, crop="random", transform=transform)
    batch, mirrored = only_batch(data), ImageOps.mirror(data.image(0))
    assert len({tuple(offset) for offset in batch["crop_offsets"]}) > 5
    for planes, (left, top) in zip(batch["pixel_values"], batch["crop_offsets"].tolist(), strict=True):
        assert difference(picture(planes), mirrored.resize((32, 32), box=(left, top, left + 160, top + 160))) < 2


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 1)])
def test_extreme_sizes_load(tmp_path, size):
    data = sb.Images(store_of(tmp_path, {"a.png": Image.new("RGB", size, "red")}), crop="random")
    for strategy in (SQUARES, sb.AspectBuckets(128, 1), sb.AspectBuckets(64, 1, shapes=[(4096, 1)])):
        assert np.allclose(picture(only_batch(data, strategy)["pixel_values"][0]), (255, 0, 0))


def test_the_background_shows_through(tmp_path):
    store = store_of(tmp_path, {"a.png": Image.new("RGBA", (8, 8))})
    assert (only_batch(sb.Images(store))["pixel_values"] == 1).all()
    assert np.allclose(picture(only_batch(sb.Images(store, background="blue"))["pixel_values"][0]), (0, 0, 255))


def flipped(batch):
    return (batch["pixel_values"][np.argsort(batch["indices"]), 0, 0, 0] > 0).tolist()


def test_draws_vary_by_sample_seed_and_epoch(alike):
    data = sb.Images(alike, flip=0.5)
    first = flipped(only_batch(data))
    assert 2 < sum(first) < 14
    assert first == flipped(only_batch(sb.Images(alike, flip=True)))
    assert first != flipped(only_batch(data, seed=1)) != flipped(only_batch(data, epoch=1)) != first


def test_a_transform_gets_the_whole_photo_and_a_seed(alike):
    calls = []

    def left_half_in_grey(image, seed):
        calls.append((image.size, image.mode, seed))
        return image.crop((0, 0, 20, 32)).convert("L")

    assert (only_batch(sb.Images(alike, transform=left_half_in_grey))["pixel_values"] == -1).all()
    assert {call[:2] for call in calls} == {((64, 32), "RGB")}
    assert len({seed for *_, seed in calls if type(seed) is int and 0 <= seed < 2**32}) == 16


def test_a_faulty_transform_is_named_with_its_sample(alike):
    with pytest.raises(TypeError, match=r"must return a Pillow image, not ndarray.* sample \d+"):
        only_batch(sb.Images(alike, transform=lambda image, seed: np.asarray(image)))


def test_fillers_weigh_nothing(alike):
    batch = only_batch(sb.Images(alike).select([3, 5]), sb.AspectBuckets(64, 4, tail="fill"))
    assert sorted(batch["loss_weights"].tolist()) == [0, 0, 1, 1]
    assert set(batch["captions"]) == {"fox 03", "fox 05"}


def test_each_part_of_a_mix_keeps_its_own_augmentation(alike):
    plain, mirrored = sb.Images(alike).select(range(8)), sb.Images(alike, flip=1.0).select(range(8))
    assert flipped(only_batch(sb.Mix([plain, mirrored], weights=[1, 1]))) == [False] * 8 + [True] * 8


def test_a_thumbnail_keeps_the_ratio(alike):
    data = sb.Images(alike)
    assert [data.image(0, max_side=side).size for side in (None, 100, 16)] == [(64, 32), (64, 32), (16, 8)]


def test_a_dataset_pickles_after_use_without_its_samples(alike):
    data = sb.Images(alike, flip=0.5).select(range(15, -1, -1))
    before = flipped(only_batch(data))
    assert len(pickle.dumps(data)) < 1500
    assert flipped(only_batch(pickle.loads(pickle.dumps(data)))) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flip": 2}, "flip must be from 0 to 1"),
        ({"crop": "middle"}, "crop must be one of 'center', 'random'"),
        ({"background": 7}, "background must be a colour"),
        ({"transform": "blur"}, r"transform must be a function of \(image, seed\)"),
        ({"layout": "vietocr"}, "layout must be None, not .vietocr."),
    ],
)
def test_bad_options(alike, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sb.Images(alike, **options)


def test_another_strategy_is_refused_before_training(alike):
    with pytest.raises(ValueError, match="images need AspectBuckets"):
        sb.Loader(sb.Images(alike), sb.Padded(batch_size=4))


def test_real_photos_make_a_full_epoch(outside_data, tmp_path):
    data = sb.Images.build(outside_data / "photos", tmp_path, jobs=1)
    batches = list(sb.Loader(data, sb.AspectBuckets(128, 8, multiple_of=16)))
    assert sorted(index for batch in batches for index in batch["indices"]) == list(range(65))
    assert all(planes.std() > 0.1 for batch in batches for planes in batch["pixel_values"])


def test_a_box_follows_the_flip_and_the_crop(tmp_path):
    photo, box = Image.new("L", (96, 64)), np.array([36, 8, 52, 24])
    photo.paste(255, box.tolist())
    data = sb.Images(store_of(tmp_path, {f"fox_{n}.png": photo for n in range(16)}), flip=True, crop="random")
    batch = only_batch(data)
    assert batch["flipped"].dtype == bool and 0 < batch["flipped"].sum() < 16
    for pixels, offsets, flipped in zip(batch["pixel_values"], batch["crop_offsets"], batch["flipped"], strict=True):
        own = [96 - box[2], box[1], 96 - box[0], box[3]] if flipped else box
        drawn = Image.fromarray(pixels[0] > 0).getbbox()
        assert np.abs((own - np.tile(offsets, 2)) / 2 - drawn).max() <= 1
