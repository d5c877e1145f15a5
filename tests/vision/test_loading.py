"""Cuts, subsets, mixes, workers and ranks."""

import numpy as np
import pytest
import torch
from transformers import TrainingArguments

import snugbatch as sb
from snugbatch.integrations.transformers import Trainer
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


def test_a_lost_image_is_a_warning(store):
    data = store("qwen2_vl")
    last = data.describe(2)["images"][-1]
    with pytest.warns(sb.DataWarning, match=r"leaves 1 sample short of a whole image, the first at .*train.jsonl:3"):
        sb.plan(data, sb.Packed(last["end"] - 1, overlong="truncate"))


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


def test_a_stream_of_images_and_then_of_text(store, tmp_path):
    data, net = store("llava"), model("llava")
    text = sb.Tokens.build([{"text": "Plain words."}] * 9, tmp_path, tokenizer=processor("llava").tokenizer)
    phases = [sb.Phase(2, sb.Packed(256), weights={"text": 1 - share, "seen": share}) for share in (0.9, 0)]
    stream, images = sb.Stream({"text": text, "seen": data}, phases, tensors="torch"), []
    for update, batch in enumerate(stream):
        assert net(**batch).loss.isfinite()
        samples = [sample for source, sample, _, _ in stream.samples_at(update) if source == "seen"]
        images.append(sum(len(RECORDS[sample].get("images", ())) for sample in samples))
        assert len(batch["pixel_values"]) == max(images[-1], 1)
    assert images[0] > images[-1] == 0


@pytest.mark.parametrize("family", two_ranks.FAMILIES)
def test_trainer_learns_what_a_plain_loop_does(store, family, tmp_path):
    net, data = model(family), store(family).select([0, 5])
    options = {"learning_rate": 0.1, "lr_scheduler_type": "constant", "optim": "sgd", "max_grad_norm": 0}
    arguments = TrainingArguments(tmp_path, num_train_epochs=2, use_cpu=True, save_strategy="no", **options)
    loaders = [sb.Loader(data, sb.Packed(int(data.sizes().max())), accumulation=steps) for steps in (2, 1)]
    trainer = Trainer(model=net, args=arguments, train_loader=loaders[0], eval_loader=loaders[1])
    trainer.train()
    expected = two_ranks.trained(model(family), data.path, accumulation=2)
    assert torch.allclose(torch.nn.utils.parameters_to_vector(net.parameters()), expected, atol=1e-5)
    assert trainer.evaluate()["eval_loss"] > 0


def test_under_ddp_a_rank_without_an_image_neither_hangs_nor_fails(store, tmp_path):
    paths = {family: store(family).path for family in two_ranks.FAMILIES}
    torchrun("tests.vision.two_ranks", tmp_path, *paths.values())
    for family, path in paths.items():
        expected = two_ranks.trained(model(family), path, world_size=1, accumulation=2)
        for rank in range(2):
            assert torch.allclose(torch.load(tmp_path / f"{family}-{rank}.pt"), expected, atol=1e-5)
