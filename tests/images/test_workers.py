"""Photos and lines give the same augmented batches in any worker."""

import numpy as np
import pytest
from PIL import ImageEnhance

import snugbatch as sb
from tests.images.pictures import scene, write_files


def dimmed(image, seed):
    return ImageEnhance.Brightness(image).enhance(seed / 2**32)


class Both:
    """Two loaders as one, so that one worker, which is slow to spawn, serves both."""

    def __init__(self, loaders):
        self.loaders = loaders

    def __len__(self):
        return len(self.loaders[0])

    def __getitem__(self, step):
        return [loader[step] for loader in self.loaders]


@pytest.fixture(scope="module")
def loaders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alike")
    files = {f"{number}.png": scene(64, 32) for number in range(16)}
    write_files(folder / "in", {**files, "labels.txt": "".join(f"{name}\tthe same words\n" for name in files)})
    images = sb.Images(
        sb.Images.build(folder / "in", folder / "images").path, flip=0.5, crop="random", transform=dimmed
    )
    sb.Lines.build(folder / "in/labels.txt", folder / "lines").export(folder / "lmdb", format="vietocr")
    lines = sb.Lines(sb.Lines.build(folder / "lmdb", folder / "again").path, mask_prob=0.3, transform=dimmed)
    work = [(images, sb.AspectBuckets(16, 4, shapes=[(16, 16)])), (lines, sb.Padded(batch_size=4))]
    return lambda **options: [sb.Loader(data, strategy, seed=5, **options) for data, strategy in work]


def plain(batches):
    return [{key: np.asarray(value).tolist() for key, value in batch.items()} for batch in batches]


@pytest.mark.parametrize(
    "options",
    [{"workers": 1}, {"workers": 4}, {"workers": 4, "worker_type": "process", "start_method": "fork"}],
    ids=str,
)
def test_workers_change_nothing_in_two_epochs(loaders, options):
    for alone, helped in zip(loaders(workers=0), loaders(**options), strict=True):
        first, second = plain(alone), plain(alone)
        assert (plain(helped), plain(helped)) == (first, second)
        pixels = [str(row) for batch in first + second for row in batch.get("images") or batch["pixel_values"]]
        assert len(set(pixels)) > 28


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_in_pytorchs_data_loader(loaders, start_method):
    from torch.utils.data import DataLoader

    expected = [plain(loader) for loader in loaders(workers=0)]
    if start_method == "fork":
        options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}
        found = [DataLoader(loader, **options) for loader in loaders(workers=0)]
    else:
        steps = DataLoader(Both(loaders(workers=0)), batch_size=None, num_workers=1, multiprocessing_context="spawn")
        found = zip(*steps, strict=True)
    assert [plain(batches) for batches in found] == expected
