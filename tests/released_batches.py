"""What the first release built and batched, through public names only.

The fixture holds the inputs, the stores that release made of them, and all that it read from those. Batch plans are
kept field by field, so the order of an epoch is free to change while the same batch plan must give the same batch.

To add a case, run `python -m tests.released_batches` with `src` of commit 4d40fcf first on `PYTHONPATH`.
"""

import contextlib
import hashlib
import json
import tempfile
import warnings
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import ImageEnhance

import snugbatch as sb

FIXTURE = Path(__file__).parent / "fixtures/released_batches.zip"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"


def builder(kind, *inputs, **options):
    return partial(kind.build, *inputs, jobs=1, **options)


def from_generator(name, out, **options):
    records = map(json.loads, Path(name).read_text("utf-8").splitlines())
    return sb.Tokens.build(records, out, jobs=1, **options)


def from_small_files(out):
    """More than a store lists in its manifest, so they also share shards."""
    if not Path("small").exists():
        Path("small").mkdir()
        for number in range(1010):
            Path(f"small/{number}.jsonl").write_bytes(b"[%d, 1]\n" % number * (1 + number % 2))
    return sb.Tokens.build("small", out, jobs=1)


def with_mapping(out):
    features = {path.stem: np.load(path) for path in sorted(Path("frames").iterdir())}
    return sb.Pairs.build("train.src", "train.tgt", out, features=features, jobs=1)


ids = partial(builder, sb.Tokens)
text = partial(builder, sb.Tokens, tokenizer="tokenizer.json")
pairs = partial(builder, sb.Pairs)
subword_pairs = partial(pairs, source_tokenizer="tokenizer.json", target_tokenizer="tokenizer.json")
lines = partial(builder, sb.Lines, height=8, min_width=8, max_width=64, multiple_of=4)

#: Each takes the store's path, with the inputs in the current folder.
BUILDS = {
    "text": text("text.txt", eos=True),
    "text-bytes": ids("text.txt.gz", tokenizer="bytes", eos=True),
    "text-wordpiece": ids("text.txt", tokenizer="wordpiece.json"),
    "text-wordpiece-bare": ids("text.txt", tokenizer="wordpiece.json", add_special_tokens=False, eos="[SEP]"),
    "text-utf16": text("utf16.txt"),
    "text-latin": text("latin.txt", encoding="cp1252"),
    "text-paragraphs": text("paragraphs.txt", document="paragraph"),
    "text-shards": text("text.txt", shard_bytes=128),
    "text-grouped": text(["text.txt", "text.jsonl"], eos=True, group=3),
    "text-jsonl": text("text.jsonl", eos="</s>", shard_bytes=400),
    "text-json": text("text.json", field="body"),
    "text-csv": text("text.csv"),
    "text-csv-shards": text("text.csv", shard_bytes=300),
    "text-semicolons": text("semicolons.csv"),
    "text-tsv": text("text.tsv"),
    "text-parquet": text("text.parquet", shard_bytes=200),
    "text-many": text("many", eos=True),
    "text-files": text("many", document="file", shard_bytes=512),
    "text-list": text([{"text": "low lower"}, {"prompt": "the", "completion": " river"}], eos=True),
    "text-strings": text(["the low river", "über the bank"], eos=True),
    "text-generator": partial(from_generator, "text.jsonl", tokenizer="tokenizer.json", shard_bytes=300),
    "prompts": text("prompts.jsonl", eos=True),
    "prompts-csv": text("prompts.csv", eos=True),
    "prompts-templated": text("prompts.jsonl", chat_template=TEMPLATE),
    "chats": text("chats.jsonl", chat_template=TEMPLATE, eos=True),
    "ids": ids("ids.jsonl", eos=299),
    "ids-shards": ids("ids.jsonl", shard_bytes=400, dtype="uint32"),
    "ids-wide": ids("wide.jsonl"),
    "ids-masked": ids("masked.jsonl", shard_bytes=800),
    "ids-grouped": ids("masked.jsonl", group=4, eos=7, shard_bytes=500),
    "ids-bad": ids("bad.jsonl", skip_bad=True),
    "ids-parquet": ids("ids.parquet"),
    "ids-arrow": ids("ids.arrow"),
    "ids-internlm": ids("internlm", group=2),
    "ids-small-files": from_small_files,
    "ids-list": ids([[5, 0, 300], (-7, 8), {"input_ids": [1, 2], "labels": [-100, 2]}]),
    "ids-numpy": ids([np.arange(9), {"tokens": np.array([3, -4], np.int16)}]),
    "ids-objects": ids([OrderedDict(tokens=[1, 2]), {"tokens": [np.int32(3), 4]}]),
    "ids-table": ids(pa.table({"tokens": [[1, 2, 3], [-4, 5]]})),
    "ids-generator": partial(from_generator, "masked.jsonl"),
    "pairs": pairs("train.src", "train.tgt"),
    "pairs-subwords": subword_pairs("train.src", "train.tgt.gz"),
    "pairs-wordpiece": pairs("train.src", "train.tgt", source_tokenizer="bytes", target_tokenizer="wordpiece.json"),
    "pairs-vocab": pairs("train.src", "train.tgt", source_vocab="vocab.txt", target_vocab=["low"], strip_number=True),
    "pairs-bad": pairs("train.src", "bad.tgt", skip_bad=True, features="frames"),
    "pairs-tsv": pairs("pairs.tsv", None),
    "pairs-csv": subword_pairs("pairs.csv", None, fields=("de", "en")),
    "pairs-jsonl": subword_pairs("pairs.jsonl", None),
    "pairs-translation": pairs("translation.jsonl", None, fields=("en", "de")),
    "pairs-parquet": pairs("pairs.parquet", None),
    "pairs-npy": subword_pairs("train.src", "train.tgt", features="frames", feature_dtype="float16"),
    "pairs-keyed": subword_pairs("keyed.tsv", None, features="frames.h5"),
    "pairs-feature-shards": pairs("far.tsv", None, features="far"),
    "pairs-mapping": with_mapping,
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
    "lines-csv": lines("ocr/table.csv"),
    "lines-long": lines("ocr/long.txt", alphabet="9876543210"),
    "lines-bad": builder(sb.Lines, "ocr/bad.txt", skip_bad=True),
    "lines-lmdb": lines("ocr.lmdb"),
    "photos": builder(sb.Images, "photos"),
    "photos-quick": builder(sb.Images, "photos", quick=True),
    "photos-album": builder(sb.Images, "album", skip_bad=True),
}


def opened(stores, name, **options):
    root = {"root": "album" if name == "photos-album" else "photos"} if name.startswith("photos") else {}
    return sb.open_store(stores / name, **root, **options)


def vary_light(image, seed):
    return ImageEnhance.Brightness(image).enhance(0.5 + seed % 101 / 100)


def collate_clips(samples, plan):
    return {"clips": [clip[:length] for clip, length in zip(samples, plan.lengths[:, 0], strict=True)]}


def clips(count, **options):
    samples = [np.arange(3 + 7 * row % 20) + count for row in range(count)]
    return sb.wrap(samples, [len(sample) for sample in samples], collate_clips, **options)


def stored(name, **options):
    return lambda store: store(name, **options)


def mixed(names, weights=None, by="size", total=None, **options):
    return lambda store: sb.Mix([store(name, **options) for name in names], weights, by=by, total=total)


def mix_of_subsets(first, second, **options):
    def mix(store):
        parts = [store(first, **options).select([7, 1, 4, 2]), store(second, **options).split(0.3, seed=1)[0]]
        return sb.Mix(parts, [2, 1])

    return mix


def subset_of_mix(*names, **options):
    return lambda store: mixed(names, [1, 3], **options)(store).split(0.4, seed=2)[0].select([9, 0, 5, 3, 8, 1])


def nested_mix(first, second, **options):
    def mix(store):
        inner = mixed([first, second], [1, 2], **options)(store)
        return sb.Mix([store(second, **options).select([3, 0, 5]), inner], [1, 4], by="samples")

    return mix


UPDATES = {"world_size": 2, "accumulation": 2, "seed": 5, "epoch": 3}
#: Strategies, each with the options of `sb.plan`. A store as it opens by default gets the first of its kind alone.
PLANS = {
    "tokens": [
        (sb.Padded(96, max_length=24, overlong="truncate", multiple_of=4), {"seed": 1}),
        (sb.Padded(batch_size=5, tail="fill"), UPDATES),
        (sb.Packed(32, rows=2, overlong="split"), {"shuffle": False}),
        (sb.Packed(32, rows=3, max_length=10, overlong="truncate", tail="fill"), UPDATES),
        (sb.Packed(48, rows=2, method="concat", max_length=16, min_length=3), {"epoch": 1}),
    ],
    "pairs": [
        (sb.Padded(batch_size=4, max_length=(6, 8, 30), overlong="truncate"), {"seed": 1}),
        (sb.Padded(batch_size=3, tail="fill", multiple_of=4), UPDATES),
        (sb.Padded((64, 64, 120), max_length=(16, 20, 45), overlong="skip"), {"epoch": 1}),
    ],
    "lines": [
        (sb.Padded(batch_size=5, tail="fill"), UPDATES),
        (sb.Padded(128, same_size=True), {"shuffle": False}),
    ],
    "photos": [
        (sb.AspectBuckets(16, 3, multiple_of=4, tail="fill"), UPDATES),
        (sb.AspectBuckets(12, 4, shapes=[(12, 12), (16, 8)]), {"seed": 1}),
    ],
    "clips": [(sb.Padded(48, max_length=16, overlong="truncate"), UPDATES)],
}

DROPOUT = {"dropout": (0.3, 0.5), "dropout_rate": 0.6}
MASKS = {"mask_prob": 0.3, "transform": vary_light}
FLIPS = {"flip": 0.5, "crop": "random"}
#: Each takes a function that opens a store by its name.
VIEWS = {
    "text-padded": stored("text", pad_id=9, extras=("indices", "segment_ids")),
    "text-masks": stored("text-wordpiece", extras=("attention_mask",)),
    "text-dialogues": stored("chats"),
    "text-subset": lambda store: store("prompts").split(3, seed=4)[0],
    "text-mix": mixed(["text", "prompts", "chats"], [5, 2, 1], extras=("indices",)),
    "text-mix-total": mixed(["text-many", "text-jsonl"], [0, 1], by="samples", total=15),
    "text-mix-of-subsets": mix_of_subsets("text", "chats", extras=("indices",)),
    "text-subset-of-mix": subset_of_mix("text", "prompts", extras=("indices",)),
    "text-nested-mix": nested_mix("prompts", "text", extras=("indices",)),
    "ids-layout": stored("ids-masked", layout="internlm"),
    "ids-mix": mixed(["ids-shards", "ids-wide", "ids-masked"]),
    "ids-mix-layout": mixed(["ids-parquet", "ids-arrow"], [1, 2], layout="internlm"),
    "pairs-dropout": stored("pairs-subwords", dropout=0.3),
    "pairs-transformers": stored("pairs-wordpiece", layout="transformers"),
    "pairs-variants": stored("pairs-keyed", variants=True, **DROPOUT),
    "pairs-sltunet-layout": stored("pairs-sltunet", layout="sltunet", variants=3, **DROPOUT),
    "pairs-sltunet-text": stored("pairs", layout="sltunet"),
    "pairs-subset": lambda store: store("pairs-keyed", variants=True, **DROPOUT).select([12, 3, 5, 0, 8, 2]),
    "pairs-mix": mixed(["pairs-subwords", "pairs-keyed"], [1, 3], **DROPOUT),
    "pairs-mix-sltunet": mixed(["pairs-keyed", "pairs-jsonl"], layout="sltunet"),
    "pairs-mix-of-subsets": mix_of_subsets("pairs-keyed", "pairs-csv", **DROPOUT),
    "pairs-subset-of-mix": subset_of_mix("pairs-jsonl", "pairs-keyed", **DROPOUT),
    "pairs-nested-mix": nested_mix("pairs-keyed", "pairs-subwords", **DROPOUT),
    "lines-masks": stored("lines", **MASKS),
    "lines-vietocr": stored("lines", layout="vietocr", mask_prob=0.3),
    "lines-subset": lambda store: store("lines-lmdb", layout="vietocr", **MASKS).select([9, 2, 4, 11]),
    "lines-mix": mixed(["lines", "lines-lmdb"], [3, 1], **MASKS),
    "lines-mix-of-subsets": mix_of_subsets("lines-csv", "lines", layout="vietocr", **MASKS),
    "lines-subset-of-mix": subset_of_mix("lines", "lines-csv", **MASKS),
    "photos-flips": stored("photos", background="#204060", **FLIPS),
    "photos-transform": stored("photos", transform=vary_light, **FLIPS),
    "photos-subset": lambda store: store("photos", **FLIPS).split(4, seed=1)[0],
    "photos-mix-of-subsets": mix_of_subsets("photos-album", "photos", **FLIPS),
    "photos-subset-of-mix": subset_of_mix("photos", "photos-quick", **FLIPS),
    "clips": lambda store: clips(9, repeats=[1, 2, 0.5] * 3, fingerprint="v2"),
    "clips-mix": lambda store: sb.Mix([clips(9).select([8, 2, 3]), clips(12)], [1, 1]),
}
CASES = [*BUILDS, *VIEWS]
assert len(set(CASES)) == len(CASES)


def dataset(case, stores):
    return VIEWS.get(case, stored(case))(partial(opened, stores))


def plans(case):
    kind = case.partition("-")[0]
    found = PLANS.get(kind, PLANS["tokens"])
    if case in BUILDS:
        return found[:1]
    return found[2:] if case.endswith("layout") and kind == "ids" else found  # InternLM's layout is for packing.


def plain(value):
    """As JSON. An array keeps its type and shape, and a large one only a hash of its values."""
    if isinstance(value, np.ndarray):
        shown = value.tolist() if value.size <= 256 else hashlib.sha256(value.tobytes()).hexdigest()[:16]
        return f"{value.dtype}{list(value.shape)} {shown}"
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str | Path):
        return str(value).replace(str(Path.cwd()), ".")
    return value.item() if isinstance(value, np.generic) else value


def contents(data):
    """All that a dataset says of itself, with some 20 of its samples."""
    chosen = range(0, len(data), 1 + len(data) // 20)
    repeats = data.repeats()
    found = {
        "fingerprint": data.fingerprint,
        "sizes": [data.sizes().tolist(), data.sizes(seed=5, epoch=3).tolist()],
        "repeats": None if repeats is None else np.round(repeats, 12).tolist(),
        "samples": [data[index] for index in chosen],
        "places": [data.place(index) for index in chosen],
    }
    if isinstance(data, sb.Mix):
        found["shares"] = [(round(part.share, 12), round(part.repeats, 12)) for part in data.shares]
    elif hasattr(data, "describe"):
        found["described"] = [data.describe(index) for index in chosen]
        found["problems"] = [(problem.line, problem.severity) for problem in data.problems]
    return plain(found)


ARRAYS = ("indices", "copies", "filler", "truncated", "lengths", "sizes", "starts", "row_offsets")
NUMBERS = ("seed", "epoch", "step", "rank", "world_size")


def plan_fields(batch):
    arrays = {name: getattr(batch, name).tolist() for name in ARRAYS if getattr(batch, name) is not None}
    return {**arrays, **{name: int(getattr(batch, name)) for name in NUMBERS}, "shape": list(map(int, batch.shape))}


def batch_plan(fields, strategy):
    arrays = {name: np.array(fields[name]) for name in ARRAYS if name in fields}
    return sb.BatchPlan(**{**fields, **arrays, "shape": tuple(fields["shape"])}, strategy=strategy)


def collated(data, fields, strategy):
    """The batch as JSON, and apart from it any photos, in levels of 255."""
    batch = dict(data.collate(batch_plan(fields, strategy)))
    if (pixels := batch.get("pixel_values")) is None:
        return plain(batch), None
    batch["pixel_values"] = f"{pixels.dtype}{list(pixels.shape)}"
    return plain(batch), np.rint((pixels + 1) * 127.5).astype(int)


def record(case):
    data = dataset(case, Path("../stores"))
    batches = []
    for number, (strategy, options) in enumerate(plans(case)):
        plan = sb.plan(data, strategy, **options)
        for step in sorted({*range(len(plan))[:3], *range(len(plan))[-2:]}):
            for rank in range(plan.world_size):
                fields = plan_fields(plan.batch(step, rank))
                batch, levels = collated(data, fields, strategy)
                levels = None if levels is None else levels.astype(np.uint8).tobytes().hex()
                batches.append({"strategy": number, "plan": fields, "batch": batch, "levels": levels})
    return {"contents": contents(data), "batches": batches}


def make():
    from tests.released_inputs import write_all

    warnings.simplefilter("ignore", sb.DataWarning)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "inputs").mkdir()
        with contextlib.chdir(root / "inputs"):
            write_all()
            for name, build in BUILDS.items():
                build(root / "stores" / name)
                for local in ("sources.json", "problems.jsonl"):  # which hold this machine's paths
                    (root / "stores" / name / local).unlink()
            (root / "expected.json").write_text(json.dumps({case: record(case) for case in CASES}), "utf-8")
        with zipfile.ZipFile(FIXTURE, "w") as archive:
            for path in sorted(path for path in root.rglob("*") if path.is_file()):
                entry = zipfile.ZipInfo(path.relative_to(root).as_posix())
                archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    make()
