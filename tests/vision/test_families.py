"""Each family against its real processor and a tiny model."""

import json
import warnings

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import snugbatch as sb
from snugbatch.integrations.transformers import check_packing
from snugbatch.vision.processors import family_of
from tests.hub import processor_folder
from tests.vision.tiny import FAMILIES, OTHERS, RECORDS, by_the_processor, differences, model, new_processor, processor

STRATEGIES = {"packed": sb.Packed(512, rows=2), "padded": sb.Padded(batch_size=3, slack=1)}


@pytest.mark.parametrize("family", FAMILIES + OTHERS)
def test_ids_are_the_processors_and_only_answers_carry_loss(family, store, folder):
    data = store(family)
    assert data.problems == []
    for sample, record in zip(data, RECORDS, strict=True):
        assert sample["tokens"].tolist() == by_the_processor(processor(family), record, folder)["input_ids"][0].tolist()
        trained = processor(family).tokenizer.decode(sample["tokens"][sample["loss_mask"]], skip_special_tokens=True)
        assert trained.replace(" ", "") == "".join(turn["content"] for turn in record["messages"][1::2]).replace(
            " ", ""
        )
    assert [image.size for image in data[4]["images"]] == [(20, 50), (17, 40)]
    assert data.summary()["images"] == 7
    assert any("no known family" in guess for guess in data.summary().get("guesses", ())) == (family in OTHERS)


@pytest.mark.parametrize(
    ("family", "strategy"),
    [(family, how) for family in FAMILIES for how in STRATEGIES] + [(o, "padded") for o in OTHERS],
)
def test_a_batch_gives_the_logits_and_gradients_of_its_dialogues_one_by_one(family, strategy, store, folder):
    loader = sb.Loader(store(family), STRATEGIES[strategy], accumulation=2, tensors="torch")
    assert max(differences(family, store(family), loader, RECORDS, folder)) <= 1e-5


@pytest.mark.parametrize("family", FAMILIES + OTHERS)
@pytest.mark.parametrize("room", [0, 40])
def test_a_batch_without_an_image_trains_every_weight_that_others_do_and_learns_the_same(family, room, store, folder):
    def with_gradients(data, strategy):
        net = model(family)
        net(**next(iter(sb.Loader(data, strategy, tensors="torch")))).loss.backward()
        return {name for name, weight in net.named_parameters() if weight.grad is not None}

    text = store(family).select([1, 5])
    packed = sb.Packed(int(text.sizes().sum()) + room)
    strategy = packed if family in FAMILIES else sb.Padded(batch_size=2, multiple_of=1 + room)
    assert with_gradients(text, strategy) == with_gradients(store(family), STRATEGIES["padded"])
    loader = sb.Loader(text, strategy, tensors="torch")
    assert max(differences(family, text, loader, [RECORDS[1], RECORDS[5]], folder)) <= 1e-5
    if family in FAMILIES:
        blank = {"llava": 16, "smolvlm": 4, "idefics3": 4}.get(family, 1)
        assert loader[0]["input_ids"].shape == (1, packed.capacity + max(blank - room, 0))


def test_a_blank_image_that_passes_the_budget_is_one_warning(store):
    text = sb.Tokens(store("llava").path).select([1, 1])
    length = int(text.sizes()[0])
    with warnings.catch_warnings(record=True, action="always") as caught:
        for roomy in (sb.Packed(length + 16), sb.Padded(2 * length + 16), sb.Padded(batch_size=2)):
            list(sb.Loader(text, roomy, workers=0))
        assert not caught
        for tight in (sb.Packed(length + 15), sb.Padded(2 * length + 15), sb.Padded(batch_size=2, max_length=length)):
            list(sb.Loader(sb.Tokens(text.path).select([1, 1]), tight, workers=0))
    assert ["for its 16 tokens, a batch has grown past" in str(each.message) for each in caught] == [True] * 3


SIDES = st.integers(1, 300)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {}),
        ("idefics3", {"size": {"longest_edge": 41}}),
        ("idefics3", {"do_resize": False, "max_image_size": {"longest_edge": 100}}),
        ("smolvlm", {"do_image_splitting": False}),
        ("qwen2_vl", {}),
        ("qwen2_vl", {"min_pixels": 30_000, "max_pixels": 90_000, "patch_size": 14}),
    ],
)
def test_an_images_tokens_follow_from_its_size(family, settings):
    real = new_processor(family, **settings)
    own = family_of(real)

    @given(st.tuples(SIDES, SIDES).filter(lambda size: max(size) <= 200 * min(size)))
    def check(size):
        text, run = own.expansion(size)
        [expected] = real(text=[own.token], images=[[Image.new("RGB", size)]])["input_ids"]
        assert real.tokenizer.encode(text.replace(own.token, own.token * run)) == list(expected)

    check()


@pytest.mark.parametrize("limit", [{"max_pixels": 256}, {"min_pixels": 6400, "max_pixels": 12_800}], ids=str)
def test_limits_set_on_qwens_image_processor_hold_for_tokens_and_pixels_alike(build, limit):
    limited = new_processor("qwen2_vl")
    vars(limited.image_processor).update(limit)
    for batch in sb.Loader(build(RECORDS, processor=limited), sb.Packed(4096)):
        assert (batch["input_ids"] == limited.image_token_id).sum() * 4 == len(batch["pixel_values"])


def test_a_known_processor_with_settings_of_its_own_is_run_on_each_sample(build, folder):
    uncropped = new_processor("llava", do_center_crop=False)
    data = build(RECORDS[:1], processor=uncropped)
    assert data.sizes().tolist() == [by_the_processor(uncropped, RECORDS[0], folder)["input_ids"].numel()]
    for strategy in (sb.Packed(512), sb.Padded(512, overlong="truncate")):
        with pytest.raises(ValueError, match="no known family, so its samples can be neither packed nor truncated"):
            sb.Loader(data, strategy)


@pytest.mark.parametrize("family", ["qwen2_vl", "smolvlm"])
def test_a_processor_is_found_by_its_folder_without_torchvision(family, store, build, folder, tmp_path):
    processor(family).save_pretrained(tmp_path / "model")
    data = build(folder / "train.jsonl", processor=tmp_path / "model")
    assert [sample["tokens"].tolist() for sample in data] == [sample["tokens"].tolist() for sample in store(family)]
    assert len(sb.Loader(data, sb.Packed(512))[0]["pixel_values"])


def test_smolvlms_published_processor_on_real_dialogues(outside_data, tmp_path):
    path, name = outside_data / "dialogues/mllm_demo.json", processor_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
    data, real = sb.Tokens.build(path, tmp_path, processor=name), hf.AutoProcessor.from_pretrained(name)
    records = json.loads(path.read_text("utf-8"))
    assert len(data) == 6
    for index in (0, 2, 4):
        expected = by_the_processor(real, records[index], path.parent)
        assert data[index]["tokens"].tolist() == expected["input_ids"][0].tolist()
    batch = sb.Loader(data.select([4]), sb.Padded(batch_size=1))[0]
    for key in ("pixel_values", "pixel_attention_mask"):
        assert np.array_equal(batch[key], expected[key])


@pytest.mark.parametrize("family", FAMILIES)
def test_check_packing_passes_each_family_and_sees_a_leak(family):
    net = model(family)
    assert check_packing(net)
    net.register_forward_pre_hook(lambda _, args, keys: (args, {**keys, "position_ids": None}), with_kwargs=True)
    with pytest.warns(UserWarning, match="leak from the one before it"):
        assert not check_packing(net)


def test_check_packing_knows_that_qwen_leaks_on_a_store_of_text():
    with pytest.warns(UserWarning, match="leak .* build the store with processor= in place of tokenizer="):
        assert not check_packing(model("qwen2_vl"), images=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_vision_tower_is_given_the_bounds_of_the_text(family, store):
    """FlashAttention would take them for those of the images."""
    seen = []

    def attention(module, *args, **keys):
        seen.append("cu_seq_lens_q" in keys and "Vision" in type(module.config).__name__)
        return sdpa_attention_forward(module, *args, **keys)

    hf.AttentionInterface.register("watched", attention)
    with torch.no_grad():
        model(family, "watched")(**sb.Loader(store(family), sb.Packed(512), tensors="torch")[0])
    assert seen
    assert not any(seen)


@pytest.mark.parametrize("family", FAMILIES + OTHERS)
def test_a_batch_of_prompts_generates_as_each_does_alone(family, build, store):
    def generated(data):
        [batch] = sb.Loader(data, sb.Padded(batch_size=len(data), sort=False), shuffle=False, tensors="torch")
        options = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return net.generate(**batch, **options).logits[0]

    data, net = build(RECORDS[:3], family, prompts=True), model(family).eval()
    assert [sample["reference"] for sample in data] == ["Noise.", "Four.", "Yes!"]
    for prompt, whole in zip(data, store(family), strict=False):
        assert prompt["tokens"][:-1].tolist() == whole["tokens"][: len(prompt["tokens"]) - 1].tolist()
    alone = torch.cat([generated(data.select([index])) for index in range(3)])
    torch.testing.assert_close(generated(data), alone, atol=1e-4, rtol=0)
