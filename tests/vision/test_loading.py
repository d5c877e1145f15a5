"""Cuts, subsets, mixes, workers and ranks."""

import numpy as np
import pytest
import torch

import snugbatch as sb
from tests.integrations.torchrun import torchrun
from tests.vision import two_ranks
from tests.vision.tiny import RECORDS, differences, model, processor


def assert_same(batches, others):
    for batch, other in zip(batches, others, strict=True):
        assert batch.keys() == other.keys()
        assert all(np.array_equal(batch[key], other[key]) for key in batch)


@pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")
@pytest.mark.parametrize("family", ["idefics3", "llava", "qwen2_vl"])
@pytest.mark.parametrize("packs", [True, False])
def test_wherever_a_dialogue_is_cut_its_images_are_whole_or_absent(family, packs, store):
    data, token = store(family).select([2]), processor(family).image_token_id
    [sample], images, net = data, data.describe(0)["images"], model(family)
    with torch.no_grad():
        whole = net(**sb.Loader(data, sb.Padded(batch_size=1), tensors="torch")[0]).logits[0]
    for length in sorted(
        {image[edge] + shift for image in images for edge in ("start", "end") for shift in (-1, 0, 1)}
    ):
        options = {"max_length": length, "overlong": "truncate"}
        strategy = sb.Packed(512, **options) if packs else sb.Padded(512, **options)
        batch = sb.Loader(data, strategy, tensors="torch")[0]
        kept = min([length - 1, *(image["start"] for image in images if image["end"] >= length)])
        assert batch["input_ids"][0, :kept].tolist() == sample["tokens"][:kept].tolist()
        assert token not in batch["labels"]
        assert token not in batch["input_ids"][0, kept:length]
        assert (batch["labels"][0] != -100).sum() == sample["loss_mask"][:length].sum()
        with torch.no_grad():
            assert torch.allclose(net(**batch).logits[0, :kept], whole[:kept], atol=1e-5)


@pytest.mark.parametrize("options", [{"overlong": "split"}, {"method": "concat"}])
def test_a_dialogue_is_never_split(store, options):
    with pytest.raises(ValueError, match="a dialogue cannot be split"):
        sb.Loader(store("llava"), sb.Packed(64, **options))


@pytest.mark.parametrize("strategy", [sb.Packed(320, rows=2, multiple_of=8, tail="fill"), sb.Padded(batch_size=2)])
def test_a_mix_of_text_and_subsets(store, folder, tmp_path, strategy):
    own, data = processor("qwen2_vl"), store("qwen2_vl")
    text = sb.Tokens.build([RECORDS[1], RECORDS[5]], tmp_path, tokenizer=own.tokenizer, chat_template=own.chat_template)
    mix = sb.Mix([sb.Mix([text, data.select([4, 0])]), data]).select([0, 1, 2, 3, 6, 7])
    records = [RECORDS[index] for index in (1, 5, 4, 0, 2, 3)]
    assert max(differences("qwen2_vl", mix, sb.Loader(mix, strategy, tensors="torch"), records, folder)) <= 1e-5
    assert "pixel_values" in sb.Loader(mix.select([0]), strategy)[0]
    with pytest.raises(ValueError, match="must have the same processor"):
        sb.Mix([sb.Mix([text, data]), store("idefics3")])


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3"])
def test_threads_and_processes_give_the_same_batches(store, family):
    data, strategy = store(family).select([0, 1, 2, 5]), sb.Padded(batch_size=2)
    expected = list(sb.Loader(data, strategy, workers=0))
    assert_same(sb.Loader(data, strategy, workers=2), expected)
    assert_same(sb.Loader(data, strategy, workers=1, worker_type="process"), expected)


def test_under_ddp_a_rank_without_an_image_neither_hangs_nor_fails(store, tmp_path):
    paths = {family: store(family).path for family in two_ranks.FAMILIES}
    torchrun("tests.vision.two_ranks", tmp_path, *paths.values())
    for family, path in paths.items():
        expected = two_ranks.trained(model(family), path, world_size=1, accumulation=2)
        for rank in range(2):
            assert torch.allclose(torch.load(tmp_path / f"{family}-{rank}.pt"), expected, atol=1e-5)
