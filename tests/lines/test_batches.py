import numpy as np
import pytest
from PIL import Image, ImageOps

import snugbatch as sb

THREE = "a.png\tab\nb.png\tcabca\nc.png\tc\n"


def epoch(data, strategy, **options):
    return list(sb.Loader(data, strategy, workers=0, **options))


def only_batch(data, **options):
    (batch,) = epoch(data, sb.Padded(batch_size=100), **options)
    return batch


def test_narrower_lines_are_padded_white(build, tmp_path):
    data = build(THREE)
    batch = only_batch(data)
    assert list(batch) == ["images", "widths", "labels", "label_lengths", "indices", "loss_weights"]
    images, widths, labels, lengths, *_ = (value[np.argsort(batch["indices"])] for value in batch.values())
    assert (images.shape, images.dtype, labels.dtype) == ((3, 3, 32, 100), np.float32, np.int64)
    assert (widths.tolist(), lengths.tolist()) == ([40, 100, 100], [4, 7, 3])
    assert labels.tolist() == [[1, 4, 5, 2, 0, 0, 0], [1, 6, 4, 5, 6, 4, 2], [1, 6, 2, 0, 0, 0, 0]]
    for index, (planes, width) in enumerate(zip(images, widths.tolist(), strict=True)):
        expected = (
            Image.open(tmp_path / data[index]["path"]).convert("RGB").resize((width, 32), Image.Resampling.LANCZOS)
        )
        assert np.array_equal(planes[:, :, :width].transpose(1, 2, 0), np.asarray(expected, np.float32) / 255)
        assert np.array_equal(data.image(index), expected)
        assert (planes[:, :, width:] == 1).all()


@pytest.mark.parametrize(
    ("strategy", "shapes"),
    [
        (sb.Padded(batch_size=3, same_size=True), [(1, 40), (2, 100)]),
        (sb.Padded(199), [(1, 40), (1, 100), (1, 100)]),
        (sb.Padded({"width": 384}, multiple_of=64), [(3, 128)]),
        (sb.Padded(batch_size=3, max_length=50, overlong="skip"), [(1, 40)]),
    ],
)
def test_batches_by_width_count_or_budget(build, strategy, shapes):
    assert sorted(batch["images"].shape[::3] for batch in epoch(build(THREE), strategy)) == shapes


def test_fillers_weigh_nothing(build):
    (batch,) = epoch(build(THREE), sb.Padded(batch_size=4, tail="fill"))
    assert sorted(batch["loss_weights"].tolist()) == [0, 1, 1, 1]


def test_lines_are_never_truncated_or_packed(build):
    data = build(THREE)
    with pytest.raises(sb.DataError, match=r"labels.txt:2"):
        sb.Loader(data, sb.Padded(50))
    with pytest.raises(ValueError, match="lines are never truncated"):
        sb.Loader(data, sb.Padded(50, overlong="truncate"))
    with pytest.raises(ValueError, match="lines need Padded"):
        sb.Loader(data, sb.Packed(512))


def test_masking_is_seeded_and_touches_characters_only(build):
    store = build(f"a.png\t{'abcd' * 25}\n" * 16 + "a.png\ta").path
    batch = only_batch(sb.Lines(store, mask_prob=0.25))
    labels, targets = batch["labels"], batch["targets"]
    assert np.array_equal(targets, only_batch(sb.Lines(store))["labels"])
    assert set(labels[labels != targets]) == {3}
    assert 0.2 < (labels[targets > 3] == 3).mean() < 0.3
    assert len(np.unique(labels, axis=0)) == 17
    assert np.array_equal(labels, only_batch(sb.Lines(store, mask_prob=0.25))["labels"])
    assert np.array_equal(only_batch(sb.Lines(store, mask_prob=1))["labels"], np.minimum(targets, 3))


def test_a_transform_runs_before_the_resize_and_cannot_change_the_width(build):
    store, sizes = build("b.png\tx").path, []

    def framed(image, seed):
        sizes.append(image.size)
        return ImageOps.expand(image, 60)

    images = only_batch(sb.Lines(store, transform=framed))["images"]
    assert (sizes, images.shape) == ([(150, 48)], (1, 3, 32, 100))
    assert images[..., :10].max() == 0 < images.max()
    untouched = only_batch(sb.Lines(store, transform=lambda image, seed: image))["images"]
    assert np.array_equal(untouched, only_batch(sb.Lines(store))["images"])


def test_the_vietocr_layout(build, tmp_path):
    batch = only_batch(sb.Lines(build("a.png\tab\nb.png\tb").path, layout="vietocr", mask_prob=1))
    order = np.argsort(batch["filenames"])
    assert list(batch) == ["img", "tgt_input", "tgt_output", "tgt_padding_mask", "filenames", "loss_weights"]
    assert batch["tgt_input"][:, order].tolist() == [[1, 1], [3, 3], [3, 2], [2, 0]]
    assert batch["tgt_output"][order].tolist() == [[4, 5, 2, 0], [5, 2, 0, 0]]
    assert batch["tgt_padding_mask"][order].tolist() == [[False, False, False, True], [False, False, True, True]]
    assert sorted(batch["filenames"]) == [str(tmp_path / "a.png"), str(tmp_path / "b.png")]


def test_a_mix_needs_one_alphabet(build):
    first = build(THREE)
    with pytest.raises(ValueError, match="must have the same alphabet"):
        sb.Mix([first, build("a.png\tb", out="own")], weights=[1, 1])
    mix = sb.Mix([first, build("a.png\tb", out="shared", alphabet=first)], weights=[3, 1], by="samples")
    assert sorted(first.decode(only_batch(mix)["labels"])) == ["ab", "b", "c", "cabca"]


def test_real_lines_make_a_full_epoch(outside_data, tmp_path):
    annotations = outside_data / "ocr/labels.txt"
    data = sb.Lines.build(annotations, tmp_path, jobs=1, normalize=None)
    labels = [label for batch in epoch(data, sb.Padded(batch_size=32)) for label in data.decode(batch["labels"])]
    assert sorted(labels) == sorted(line.split("\t")[1] for line in annotations.read_text("utf-8").splitlines())


def test_masked_labels_in_an_evaluation_are_a_warning(build):
    with pytest.warns(sb.DataWarning, match="shuffle=False is for evaluation, but this data has augmentation"):
        sb.Loader(sb.Lines(build("a.png\tx").path, mask_prob=0.1), sb.Padded(batch_size=1), shuffle=False)
