"""Dialogues with images, made from the COCO photos and their captions."""

import json
import random
import shutil
from pathlib import Path
from typing import Any

import transformers
from PIL import Image

import snugbatch as sb
from benchmarks.harness import Table, agree, data, race, run, scratch
from tests.dialogues.templates import source
from tests.vision import tiny

QUESTIONS = ["<image>Describe this photo.", "<image>\nWhat do you see?", "And in a sentence, this one: <image>"]


def dialogues(count: int, most_images: int) -> list[dict[str, Any]]:
    """Each turn asks about a photo, and gets its caption. One dialogue in ten is text alone if several are allowed."""
    chance, photos = random.Random(0), sorted(data("photos").glob("*.jpg"))
    captions = {photo: photo.with_suffix(".txt").read_text("utf-8").strip() for photo in photos}
    records = []
    for _ in range(count):
        chosen = chance.choices(photos, k=chance.randint(1, most_images))
        if most_images > 1 and chance.random() < 0.1:
            records.append(tiny.dialogue(f"Say this again: {captions[chosen[0]]}", captions[chosen[0]]))
            continue
        texts = [text for photo in chosen for text in (chance.choice(QUESTIONS), captions[photo])]
        records.append(tiny.dialogue(*texts, images=[photo.name for photo in chosen]))
    return records


def qwen_processor() -> Any:
    """Qwen2-VL's image processor and chat template, with SmolLM2's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"], special_tokens=True)
    cls = tiny.without_video(transformers.Qwen2VLProcessor)
    return cls(transformers.Qwen2VLImageProcessorPil(), tokenizer, chat_template=source("qwen2_5_vl"))


def written(records: list[dict[str, Any]], path: Path) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def vision_build() -> Table:
    processor, records = qwen_processor(), dialogues(3000, most_images=1)
    counts: dict[str, list[int]] = {}
    with scratch(1) as folder:
        for number, record in enumerate(records):  # A file each, so that no work can be shared.
            record["images"] = [shutil.copy(data("photos") / record["images"][0], folder / f"{number}.jpg").name]
        path = written(records, folder / "train.jsonl")

        def build(quick: bool) -> sb.Tokens:
            shutil.rmtree(folder / f"store{quick}", ignore_errors=True)
            return sb.Tokens.build(path, folder / f"store{quick}", processor=processor, quick=quick, jobs=1)

        def process() -> None:
            counts["processor"] = []
            for record in records:
                with Image.open(folder / record["images"][0]) as image:
                    counts["processor"].append(processor.image_processor(image)["image_grid_thw"].prod() // 4)

        build(quick=True)
        runners = {
            "Qwen2-VL's image processor on each": process,
            "build, every image checked": lambda: build(quick=False),
            "build with `quick`": lambda: build(quick=True),
        }
        seconds = race(runners)
        for quick in (False, True):
            built = sb.Tokens(folder / f"store{quick}")
            images = [built.describe(index)["images"][0] for index in range(len(built))]
            agree([image["end"] - image["start"] for image in images] == counts["processor"], "the images' tokens")
    table = Table(["3,000 dialogues", "ms a dialogue", "times as fast"])
    for name, own in seconds.items():
        table.add(name, f"{1000 * own / len(records):.2f}", f"{next(iter(seconds.values())) / own:.1f}")
    return table


def vision_fill() -> Table:
    table = Table(["10,000 dialogues in rows of 8,192", "rows", "fill", "delivered"])
    with scratch(1) as folder:
        path = written(dialogues(10_000, most_images=4), folder / "train.jsonl")
        built = sb.Tokens.build(path, folder / "store", processor=qwen_processor(), root=data("photos"), quick=True)
        plan = sb.plan(built, sb.Packed(8192))
        batches = [plan.batch(step, 0) for step in range(len(plan))]
        delivered = sorted(index for batch in batches for index in batch.indices.tolist())
        tokens = sum(int(batch.lengths.sum()) for batch in batches)
        agree(delivered == list(range(len(built))) and tokens == built.sizes().sum(), "what an epoch delivers")
    table.add("0 to 4 images each", f"{len(plan):,}", f"{tokens / len(plan) / 8192:.2%}", f"{len(delivered):,}")
    return table


def vision_equality() -> Table:
    table, records = Table(["tiny model", "logits differ by at most", "gradients"]), dialogues(24, most_images=3)
    with scratch(1) as folder:
        for family in tiny.FAMILIES:
            built = sb.Tokens.build(records, folder / family, processor=tiny.processor(family), root=data("photos"))
            loader = sb.Loader(built, sb.Packed(1024, rows=2), accumulation=2, tensors="torch")
            table.add(
                family, *(f"{each:.0e}" for each in tiny.differences(family, built, loader, records, data("photos")))
            )
    return table


if __name__ == "__main__":
    run({"vision_build": vision_build, "vision_fill": vision_fill, "vision_equality": vision_equality})
