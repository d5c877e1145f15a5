"""The real processors and models of each family, made tiny, and what they make of one dialogue at a time."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image, ImageOps
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.utils.chat_template_utils import render_jinja_template

from tests.dialogues.templates import source

FAMILIES = ["smolvlm", "idefics3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
OTHERS = ["llava_next", "gemma3"]

_TOKENS = """<pad> <s> </s> <image> <|im_start|> <|im_end|> <end_of_utterance> <fake_token_around_image> <global-img>
<|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|> <start_of_turn> <end_of_turn> <start_of_image>
<end_of_image>""".split()  # noqa: SIM905
_TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT |= {"num_key_value_heads": 2, "vocab_size": 320, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 16, "patch_size": 4}


def tokenizer(*, adds_bos=False, **named):
    """A token for each byte, and one for two line ends, which an image's text may make with its neighbours."""
    vocabulary = [*_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_TOKENS)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": named}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def without_video(cls):
    """That part needs torchvision."""
    return type(cls.__name__, (cls,), {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])})


def new_processor(family, **settings):
    square = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    if family in ("smolvlm", "idefics3"):
        settings = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}, **settings}
        options = {"tokenizer": tokenizer(), "image_seq_len": 4, "chat_template": source(family)}
        if family == "idefics3":
            return hf.Idefics3Processor(hf.Idefics3ImageProcessorPil(**settings), **options)
        cls = without_video(hf.SmolVLMProcessor)
        return cls(hf.SmolVLMImageProcessorPil(**settings), video_processor=None, **options)
    if family.startswith("llava"):
        options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        options |= {"tokenizer": tokenizer(adds_bos=True), "chat_template": source("llava_next")}
        if family == "llava":
            return hf.LlavaProcessor(hf.CLIPImageProcessorPil(**square | settings), **options)
        images = hf.LlavaNextImageProcessorPil(**square, image_grid_pinpoints=[[16, 32], [32, 16]])
        return hf.LlavaNextProcessor(images, **options)
    if family == "gemma3":
        named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<|image_pad|>"}
        images = hf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return hf.Gemma3Processor(images, tokenizer(adds_bos=True, **named), source("gemma3"), image_seq_length=4)
    cls = {"qwen2_vl": hf.Qwen2VLProcessor, "qwen2_5_vl": hf.Qwen2_5_VLProcessor, "qwen3_vl": hf.Qwen3VLProcessor}
    images = hf.Qwen2VLImageProcessorPil(**{"patch_size": 4, "min_pixels": 128, "max_pixels": 1600, **settings})
    template = source("qwen3_vl" if family == "qwen3_vl" else "qwen2_5_vl")
    return without_video(cls[family])(images, tokenizer(), chat_template=template)


processor = cache(new_processor)


def model(family, attention="sdpa"):
    torch.manual_seed(0)
    token = _TOKENS.index
    llama = {**_TEXT, "model_type": "llama", "pad_token_id": 0}
    if family in ("smolvlm", "idefics3"):
        options = {"text_config": llama, "vision_config": _VISION, "scale_factor": 2, "pad_token_id": 0}
        options["image_token_id"] = token("<image>")
    elif family.startswith("llava"):
        vision = {**_VISION, "model_type": "clip_vision_model"}
        options = {"text_config": llama, "vision_config": vision, "vision_feature_layer": -1}
        options |= {"image_token_index": token("<image>"), "image_grid_pinpoints": [[16, 32], [32, 16]]}
    elif family == "gemma3":
        options = {"text_config": {**_TEXT, "head_dim": 16}, "vision_config": _VISION, "mm_tokens_per_image": 4}
        options["image_token_index"] = token("<|image_pad|>")
    else:
        rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
        vision = {"depth": 1, "num_heads": 2, "patch_size": 4, "hidden_size": 32, "embed_dim": 16}
        vision |= {"out_hidden_size": 32, "intermediate_size": 16, "window_size": 16, "fullatt_block_indexes": []}
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        options = {"text_config": {**_TEXT, "head_dim": 16, "rope_parameters": rope}, "vision_config": vision}
        options |= {"image_token_id": token("<|image_pad|>"), "video_token_id": token("<|video_pad|>")}
    config = hf.AutoConfig.for_model(family, **json.loads(json.dumps(options)))
    made = hf.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    if family == "gemma3":  # It starts with zeros there, and so would not see its images.
        torch.nn.init.normal_(made.model.multi_modal_projector.mm_input_projection_weight)
    return made


def dialogue(*texts, images=()):
    turns = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return {"messages": turns, **({"images": list(images)} if images else {})}


def picture(width, height):
    return Image.fromarray(np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), np.uint8))


SIZES = {"wide.png": (60, 25), "tall.jpg": (17, 40), "square.png": (33, 33), "tiny.png": (5, 3), "turned.jpg": (50, 20)}
RECORDS = [
    dialogue("<image>What is it?", "Noise.", images=["wide.png"]),
    dialogue("Two and two?", "Four."),
    dialogue(
        "Is <image> like <image>?", "No.", "And now?\n<image>", "Yes!", images=["tall.jpg", "tiny.png", "wide.png"]
    ),
    dialogue("<image>", "A square.", images=["square.png"]),
    dialogue("<image><image>\nWhich way up?", "This way.", images=["turned.jpg", "tall.jpg"]),
    dialogue("Hi", "Hello.", "Bye", "Goodbye."),
]


def write_dialogues(folder, records=RECORDS):
    folder.mkdir(exist_ok=True)
    for name, size in SIZES.items():
        exif = Image.Exif()
        exif[0x0112] = 6 if name == "turned.jpg" else 1
        picture(*size).save(folder / name, exif=exif)
    (folder / "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return folder / "train.jsonl"


def by_the_processor(processor, record, folder):
    """One dialogue as transformers' own tools make it, with no help from snugbatch."""
    messages = [
        {
            "role": turn["role"],
            "content": [
                {"type": "image"} if piece == "<image>" else {"type": "text", "text": piece}
                for piece in filter(None, re.split("(<image>)", turn["content"]))
            ],
        }
        for turn in record["messages"]
    ]
    named = processor.tokenizer.special_tokens_map
    [text], _ = render_jinja_template([messages], chat_template=processor.chat_template, **named)
    images = []
    for name in record.get("images", ()):
        with Image.open(Path(folder, name)) as image:
            images.append(ImageOps.exif_transpose(image).convert("RGB"))
    adds = not text.startswith(processor.tokenizer.bos_token)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=adds, return_tensors="pt")


def differences(family, data, loader, records, folder):
    """The most that a logit and a gradient differ between the loader's batches and their dialogues one by one."""
    net, worst_logit, worst_gradient = model(family), 0.0, 0.0

    def gradients():
        found = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in net.parameters()]
        net.zero_grad()
        return torch.cat([gradient.flatten() for gradient in found])

    plans = [loader.plan.batch(step, 0) for step in range(len(loader))]
    for plan, batch in zip(plans, loader, strict=True):
        output = net(**batch)
        output.loss.backward()
        together = gradients()
        rows = (
            range(len(plan))
            if plan.row_offsets is None
            else plan.row_offsets.searchsorted(range(len(plan)), "right") - 1
        )
        starts = [0] * len(plan) if plan.row_offsets is None else plan.row_positions
        for index, row, start in zip(plan.indices, rows, starts, strict=True):
            alone = by_the_processor(processor(family), records[index], folder)
            labels = alone["input_ids"].masked_fill(~torch.tensor(data[index]["loss_mask"]), -100)
            own = net(**alone).logits[0]
            loss = torch.nn.functional.cross_entropy(own[:-1], labels[0, 1:], reduction="sum")
            (loss / batch["num_items_in_batch"]).backward()
            worst_logit = max(worst_logit, (output.logits[row, start : start + len(own)] - own).abs().max().item())
        worst_gradient = max(worst_gradient, (together - gradients()).abs().max().item())
    return worst_logit, worst_gradient
