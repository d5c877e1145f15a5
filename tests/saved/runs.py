"""The runs whose states were saved: each store as it opens by default, and then under each option."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
from PIL import ImageEnhance

import snugbatch as sb
from tests.saved.builds import BUILDS, IS_FIRST_RELEASE

STORES, UPLOADS = Path("../stores"), Path("../uploads")
# The releases left a held-out part augmented. They run this file too, to save their data.
HAS_SUBJECTS = hasattr(sb.Tokens, "overlap")
AS_RELEASED = {"augment": True} if HAS_SUBJECTS else {}
UPLOADED = ["text", "pairs-keyed", "photos-embedded", "records-speech"]

PADDED = sb.Padded(batch_size=2)
CUT = sb.Padded(48, max_length=12, overlong="truncate", multiple_of=4)
PACKED = sb.Packed(24, rows=2, overlong="split")
CONCAT = sb.Packed(24, rows=2, method="concat", max_length=16, min_length=3)
CUT_PAIRS = sb.Padded(batch_size=3, max_length=(6, 8, 30), overlong="truncate")
FILLED = sb.Padded(batch_size=3, tail="fill")
BUCKETS = sb.AspectBuckets(16, 2, multiple_of=4, tail="fill")


def store(name, **options):
    return sb.open_store(STORES / name, **options)


def uploaded(name, **options):
    url = f"memory://{Path.cwd().as_posix()}/{name}"
    for file in (UPLOADS / name).iterdir():
        fsspec.filesystem("memory").pipe_file(f"{url}/{file.name}", file.read_bytes())
    return sb.open_store(url, cache="../cache", **options)


def usual_strategy(name):
    return BUCKETS if name.startswith("photos") else PADDED


@dataclass
class Run:
    """A `Loader` on the last rank, over what `data()` opens."""

    data: object
    strategy: object
    world_size: int = 1
    accumulation: int = 1

    def start(self):
        ranks = {"world_size": self.world_size, "rank": self.world_size - 1, "accumulation": self.accumulation}
        return sb.Loader(self.data(), self.strategy, seed=5, workers=0, **ranks)


@dataclass
class StreamRun:
    """A `Stream` of two phases, over the named sources that `data()` opens."""

    data: object

    def start(self):
        sources = self.data()
        weights = {name: 1 + place for place, name in enumerate(sources)}
        phases = [sb.Phase(3, PACKED, weights=weights), sb.Phase(9, CUT, weights=dict.fromkeys(sources, 1))]
        return sb.Stream(sources, phases, seed=5, shuffle_shards=1, world_size=2, rank=1, workers=0)


def run(name, strategy=None, **options):
    return Run(partial(store, name, **options), strategy or usual_strategy(name))


def mix(*names, by="size", **options):
    return sb.Mix([store(name, **options) for name in names], range(1, len(names) + 1), by=by)


def derived_runs(first, second, strategy, **options):
    """Subsets and mixes of two stores, whose fingerprints and draws follow from those of the stores."""
    one, other = partial(store, first, **options), partial(store, second, **options)
    datasets = {
        "subset": lambda: one().select([5, 1, 4, 2, 0]),
        "split": lambda: one().split(0.3, seed=1)[0],
        "held-out": lambda: one().split(5, seed=2, **AS_RELEASED)[1],
        "mix": lambda: mix(first, second, **options),
        "split-mix": lambda: mix(first, second, by="samples", **options).split(0.3, seed=2)[0],
        "nested-mix": lambda: sb.Mix(
            [other().select([3, 0, 5]), mix(first, second, **options)], [1, 4], total=20, by="samples"
        ),
    }
    return {f"{first}-{name}": Run(data, strategy) for name, data in datasets.items()}


def vary_light(image, seed):
    return ImageEnhance.Brightness(image).enhance(0.5 + seed % 101 / 100)


def collate_clips(samples, plan):
    return {"clips": [clip[:length] for clip, length in zip(samples, plan.lengths[:, 0], strict=True)]}


def clips(**options):
    samples = [np.arange(3 + 7 * row % 20) for row in range(12)]
    return sb.wrap(samples, [len(sample) for sample in samples], collate_clips, **options)


def bare(**options):
    return sb.Tokens.from_bin("bare.bin", dtype="uint16", eos=0, **options)


def megatron(**options):
    return sb.Tokens.from_megatron("megatron", **options)


def runs_of_both_releases():
    dropout = {"dropout": (0.3, 0.5), "dropout_rate": 0.6}
    masks, flips = {"mask_prob": 0.3, "transform": vary_light}, {"flip": 0.5, "crop": "random"}
    return {
        "text-packed": run("text", PACKED, pad_id=9, extras=("indices", "segment_ids")),
        "text-cut": run("text", CUT),
        "text-wordpiece-cut": run("text-wordpiece", sb.Padded(batch_size=3, max_length=5, overlong="truncate")),
        "text-attention-mask": run("text-wordpiece", PACKED, extras=("attention_mask",)),
        "text-ranks": Run(partial(store, "text-files"), FILLED, world_size=2, accumulation=2),
        "chats-concat": run("chats", CONCAT),
        "ids-internlm": run("ids-masked", CONCAT, layout="internlm"),
        "ids-mix": Run(partial(mix, "ids", "ids-wide", "ids-masked"), PACKED),
        **derived_runs("text", "prompts", PACKED, extras=("indices",)),
        "pairs-dropout": run("pairs-bpe", dropout=0.3),
        "pairs-transformers": run("pairs-mixed", FILLED, layout="transformers"),
        "pairs-variants": run("pairs-keyed", CUT_PAIRS, variants=True, **dropout),
        "pairs-sltunet-layout": run("pairs-sltunet", CUT_PAIRS, layout="sltunet", variants=3, **dropout),
        "pairs-sltunet-text": run("pairs", layout="sltunet"),
        **derived_runs("pairs-keyed", "pairs-bpe", PADDED, **dropout),
        "lines-masks": run("lines", FILLED, **masks),
        "lines-vietocr": run("lines", sb.Padded(batch_size=2, same_size=True), layout="vietocr", mask_prob=0.3),
        **derived_runs("lines", "lines-lmdb", PADDED, **masks),
        "photos-flips": run("photos", background="#204060", **flips),
        "photos-transform": run("photos", transform=vary_light, **flips),
        **derived_runs("photos", "photos-quick", BUCKETS, **flips),
        "wrapped": Run(clips, CUT),
        "wrapped-named": Run(partial(clips, repeats=[1, 2, 0.5] * 4, fingerprint="v2"), CUT),
    }


def runs_of_the_second_release():
    def named_mix():
        return sb.Mix({name: store(name, extras=["source_ids"]) for name in ("text", "chats")}, [2, 1])

    def stream_of_stores():
        return {name: store(name, extras=["source_ids"]) for name in ("text", "prompts", "chats")}

    def stream_of_files():
        return {"megatron": megatron(tokenizer="tokenizer.json"), "bare": bare(tokenizer="tokenizer.json")}

    return {
        "text-masking": run("text-wordpiece", masking=0.4, mask_id=4),
        "text-masking-packed": run("text", PACKED, masking=0.4, mask_id=4),
        "text-fixed-shapes": run("text", PACKED, fixed_shapes=True),
        "text-classes": run("text-kept", FILLED, labels="label", extras=["name", "score"]),
        "text-regression": run("text-kept", labels="score"),
        "text-named-mix": Run(named_mix, PACKED),
        "ids-tags": run("ids-tagged", CUT, labels="tags"),
        "vision-qwen2_vl-packed": run("vision-qwen2_vl", sb.Packed(128)),
        "vision-idefics3-packed": run("vision-idefics3", sb.Packed(400)),
        "vision-llava-packed": run("vision-llava", sb.Packed(128)),
        "vision-cut": run("vision-llava", sb.Padded(batch_size=2, max_length=30, overlong="truncate")),
        "preferences-cut": run("preferences", sb.Padded(96, max_length=16, overlong="truncate"), pad_id=9),
        **derived_runs("preferences", "preferences", FILLED),
        "lines-grey": run("lines", channels=1),
        "lines-transformers": run("lines-tokenizer", layout="transformers"),
        "photos-captions": run("photos", caption_dropout=0.3, shuffle_tags=True, keep_tags=1),
        "photos-masked-flips": run("photos-masked", flip=0.5, crop="random"),
        "records-seconds": run("records-speech", sb.Padded("0.03s")),
        "records-cut": run("records-arrays", sb.Padded(batch_size=2, max_length=3, overlong="truncate")),
        "records-buckets": run("records-images", BUCKETS),
        "records-collate": run("records-speech", collate=lambda samples, plan: {"samples": samples}),
        **derived_runs("records-speech", "records-speech", PADDED),
        "cache-mix": Run(partial(mix, "cache-latents", "cache-latents", by="samples"), PADDED),
        **{f"uploaded-{name}": Run(partial(uploaded, name), usual_strategy(name)) for name in UPLOADED},
        "megatron": Run(megatron, PACKED),
        "megatron-tokenizer": Run(lambda: sb.Mix([megatron(tokenizer="tokenizer.json"), store("text")]), PACKED),
        "bare": Run(bare, PACKED),
        "stream": StreamRun(stream_of_stores),
        "stream-files": StreamRun(stream_of_files),
        "stream-uploaded": StreamRun(lambda: {"far": uploaded("text"), "near": store("text-list")}),
    }


RUNS = {name: run(name) for name in BUILDS} | runs_of_both_releases()
if not IS_FIRST_RELEASE:
    RUNS |= runs_of_the_second_release()
if HAS_SUBJECTS:
    RUNS |= {
        "chats-shared": run("chats", sb.Packed(96, share=True, overlong="truncate"), extras=["indices"]),
        "preferences-shared": run("preferences", sb.Packed(96, share=True, overlong="truncate")),
        "text-unsorted": run("text", sb.Padded(batch_size=3, sort=False, distinct=True)),
        "records-speed": run("records-speech", speed=(0.9, 1.1)),
    }
