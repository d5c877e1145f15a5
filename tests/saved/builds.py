"""The calls that made the saved stores. Each takes the store's folder, and runs with the inputs in the current one."""

from functools import partial
from pathlib import Path

import numpy as np

import snugbatch as sb

TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)
#: One family of processors for each way in which images are stored or batched, with its text for an image.
IMAGE_MARKS = {
    "qwen2_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "idefics3": "<image>",
    "llava": "<image>",
    "gemma3": "<start_of_image>",
}


def builder(kind, *inputs, **options):
    return partial(kind.build, *inputs, jobs=1, **options)


ids = partial(builder, sb.Tokens)
text = partial(ids, tokenizer="tokenizer.json", eos=True)
pairs = partial(builder, sb.Pairs)
subword_pairs = partial(pairs, source_tokenizer="tokenizer.json", target_tokenizer="tokenizer.json")
lines = partial(builder, sb.Lines, height=4, min_width=8, max_width=24, multiple_of=4)
photos = partial(builder, sb.Images)


def from_small_files(out, **options):
    """More files than a manifest lists. They are written here, since they would take up much of an archive."""
    Path("small").mkdir(exist_ok=True)
    for number in range(1010):
        Path(f"small/{number}.jsonl").write_bytes(b"[%d, 1]\n" % number)
    return sb.Tokens.build("small", out, jobs=1, **options)


def from_list(out, **options):
    records = [{"text": line} for line in Path("train.src").read_text("utf-8").splitlines()]
    return text(records)(out, **options)


def with_images(family, out, **options):
    from tests.vision.tiny import new_processor

    processor = new_processor(family)
    processor.chat_template = TEMPLATE.replace("IMAGE", IMAGE_MARKS[family])
    return sb.Tokens.build("seen.jsonl", out, processor=processor, jobs=1, **options)


def captioned_records(out, **options):
    fields = {"image": sb.fields.Image(), "text": sb.fields.Text(tokenizer="tokenizer.json", eos=True, pad=5)}
    return sb.Records.build("records.jsonl", out, fields=fields, jobs=1, **options)


def builds_of_both_releases():
    return {
        "ids": ids("ids.jsonl", eos=299, shard_bytes=400),
        "ids-wide": ids("wide.jsonl"),
        "ids-masked": ids("masked.jsonl", dtype="uint32"),
        "ids-grouped": ids("masked.jsonl", group=2, eos=7),
        "ids-bad": ids("bad.jsonl", skip_bad=True),
        "ids-small-files": from_small_files,
        "text": text("text.txt", shard_bytes=128),
        "text-files": text(["text.txt.gz", "text.csv", "text.parquet"]),
        "text-list": from_list,
        "text-bytes": text("text.txt", tokenizer="bytes"),
        "text-wordpiece": ids("text.txt", tokenizer="wordpiece.json"),
        "prompts": text("prompts.jsonl"),
        "chats": text("chats.jsonl", chat_template=TEMPLATE, eos=None),
        "pairs": pairs("train.src", "train.tgt"),
        "pairs-vocab": pairs("train.src", "train.tgt", source_vocab="vocab.txt", target_vocab=["low", "sun"]),
        "pairs-bpe": subword_pairs("train.src", "train.tgt"),
        "pairs-mixed": pairs("train.src", "train.tgt", source_tokenizer="bytes", target_tokenizer="wordpiece.json"),
        "pairs-npy": subword_pairs("train.src", "train.tgt", features="frames", feature_dtype="float16"),
        "pairs-keyed": subword_pairs("keyed.tsv", None, features="frames.h5"),
        "pairs-sltunet": pairs(
            "slt.src",
            "slt.tgt",
            dialect="sltunet",
            features="frames.h5",
            source_tokenizer="codes.bpe",
            target_tokenizer="codes.bpe",
            source_vocab="slt.vocab",
            target_vocab="slt.vocab",
        ),
        "lines": lines("ocr/train.txt"),
        "lines-lmdb": lines("ocr.lmdb"),
        "photos": photos("photos"),
        "photos-quick": photos("photos", quick=True),
    }


def builds_of_the_second_release():
    from snugbatch import fields
    from tests.saved.spans import Spans

    preferences = partial(builder, sb.Preferences, "preferences.jsonl", tokenizer="tokenizer.json")
    records = partial(builder, sb.Records, "records.jsonl")
    values = {name: fields.Value() for name in ("speaker", "name", "clean", "weight")}
    return {
        "text-kept": text("labelled.jsonl", keep=["label", "score", "name"]),
        "ids-tagged": ids("tagged.jsonl", keep={"tags": fields.Text()}),
        **{f"vision-{family}": partial(with_images, family) for family in IMAGE_MARKS},
        "preferences": preferences(chat_template=False, keep=["margin"]),
        "preferences-chats": preferences(chat_template=TEMPLATE),
        "pairs-kept": pairs("pairs.jsonl", None, keep=["domain"], source_prefix="the "),
        "lines-tokenizer": lines("ocr/train.txt", tokenizer="wordpiece.json", min_width=24),
        "lines-unlabelled": lines("ocr/img", labels=False, alphabet="abc"),
        "lines-kept": lines("ocr/writers.csv", keep=["writer"]),
        "photos-embedded": photos("photos.parquet", keep=["score"]),
        "photos-kohya": photos("kohya", folders="kohya"),
        "photos-masked": photos("masked", keep={"mask": fields.Image("{stem}-masklabel.png")}),
        "records-speech": records(
            fields={"audio": fields.Audio(sample_rate=8000), "labels": fields.Text("text", tokenizer="bytes"), **values}
        ),
        "records-arrays": records(
            fields={"frames": fields.Array(dtype="float16"), "codes": fields.Array(axis=1), "spans": Spans(shift=1)},
            shard_bytes=600,
        ),
        "records-images": captioned_records,
        "cache-latents": partial(cache, "photos", sb.AspectBuckets(16, 3, multiple_of=4), latents, flip=0.5),
        "cache-padded": partial(cache, "text", sb.Padded(64, max_length=12, overlong="truncate"), embeddings),
    }


def latents(batch):
    return {"latents": batch["pixel_values"][:, :, ::4, ::4].astype("float16"), "captions": batch["captions"]}


def embeddings(batch):
    lengths = batch["attention_mask"].sum(axis=1)
    embedded = np.stack([batch["input_ids"], -batch["input_ids"]], axis=-1).astype(np.float32)
    return {"embedded": embedded, "embedded_lengths": lengths, "first": batch["input_ids"][:, 0]}


def cache(source, strategy, function, out, *, version="1", overwrite=False, samples=None, **opening):
    """Computes from a saved store, or from some of its `samples`."""
    data = sb.open_store(Path("../stores", source), **opening, **({"root": "photos"} if source == "photos" else {}))
    loader = sb.Loader(data if samples is None else data.select(samples), strategy, workers=0)
    return sb.Records.compute(loader, out, function, version=version, overwrite=overwrite)


def from_nothing(out, **options):
    Path("empty.txt").touch()
    return text("empty.txt")(out, **options)


#: The first release has no `Records`, and none of what came with it.
IS_FIRST_RELEASE = not hasattr(sb, "Records")
BUILDS = builds_of_both_releases() | {"empty": from_nothing}
if not IS_FIRST_RELEASE:
    BUILDS |= builds_of_the_second_release()

#: The keys that these calls leave unread, which today's builds refuse.
UNREAD = {
    "preferences-chats": ["margin"],
    "records-speech": ["image", "spans"],
    "records-arrays": ["audio", "image", "weight"],
    "records-images": ["audio", "weight"],
}


def build_anew(name, out, **options):
    return BUILDS[name](out, **({"ignore": UNREAD[name]} if name in UNREAD else {}) | options)
