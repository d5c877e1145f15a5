"""Speech and cached latents."""

import json
from collections.abc import Iterator

import numpy as np
import soundfile

import snugbatch as sb
from benchmarks.harness import Table, agree, data, race, run, scratch
from benchmarks.planning import lhotse_epochs, our_epochs, padding_of


def padded(clips: list[np.ndarray]) -> np.ndarray:
    block = np.zeros((len(clips), max(map(len, clips))), np.float32)
    for row, clip in zip(block, clips, strict=True):
        row[: len(clip)] = clip
    return block


def speech_epoch() -> Table:
    import torch
    from lhotse import CutSet, Recording
    from lhotse.dataset.collation import collate_audio

    torch.set_num_threads(1)
    manifest = data("speech/manifest.jsonl")
    paths = [manifest.parent / json.loads(line)["audio_filepath"] for line in manifest.read_text().splitlines()]
    cuts = [Recording.from_file(path).to_cut() for path in paths]
    with scratch(0.1) as folder:
        store = sb.Records.build(manifest, folder, fields={"audio": sb.fields.Audio()})

        def ours() -> Iterator[np.ndarray]:
            return (batch["audio"] for batch in sb.Loader(sb.Records(folder), sb.Padded("60s"), workers=0))

        batches = [batch.indices for batch in sb.plan(store, sb.Padded("60s")).batches()]
        runners = {
            "snugbatch": ours,
            "soundfile": lambda: (padded([soundfile.read(paths[i], dtype="float32")[0] for i in b]) for b in batches),
            "lhotse": lambda: (collate_audio(CutSet.from_cuts(cuts[i] for i in b))[0].numpy() for b in batches),
        }
        for name, epoch in runners.items():
            agree(all(np.array_equal(*pair) for pair in zip(epoch(), ours(), strict=True)), name)
        seconds = race({name: lambda epoch=epoch: sum(map(len, epoch())) for name, epoch in runners.items()}, rounds=7)
        sound = store.summary()["audio_seconds"]
    table = Table(["", "ms an epoch", "times real time", "times as long as snugbatch"])
    for name, own in seconds.items():
        table.add(name, f"{own * 1000:.0f}", f"{sound / own:,.0f}", f"{own / seconds['snugbatch']:.1f}")
    return table


def speech_padding() -> Table:
    frames, budget, ranks = np.load(data("lengths/librispeech_train100_frames.npy")).astype(np.int64), 20_000, 8
    table = Table(["", "steps", "padding", "largest batch, s", "clips repeated", "clips dropped"])
    for name, (batches, *_) in {
        "snugbatch": our_epochs(frames, sb.Padded(budget), ranks),
        "with `slack=0`": our_epochs(frames, sb.Padded(budget, slack=0), ranks),
        "lhotse, 30 buckets": lhotse_epochs(frames, budget, ranks),
    }.items():
        counts = np.bincount(np.concatenate(batches), minlength=len(frames))
        largest = max(len(batch) * frames[batch].max() for batch in batches) / 100
        cells = (
            f"{padding_of(batches, frames):.2%}",
            f"{largest:.1f}",
            str((counts > 1).sum()),
            str((counts == 0).sum()),
        )
        table.add(name, str(len(batches) // ranks), *cells)
    return table


def latents_epoch() -> Table:
    """Noise stands for the latents, in the shapes that ImageNet's photos get, an eighth on each side."""
    sizes, chance = np.load(data("lengths/imagenet_val_sizes.npy")), np.random.default_rng(0)
    table = Table(["latents", "KB each", "batch", "GB/s", "memory copy, GB/s", "ratio"])
    for name, resolution, channels, batch_size in [
        ("SD 1.5", 512, 4, 32),
        ("SDXL", 1024, 4, 16),
        ("FLUX", 1024, 16, 8),
    ]:

        def noise(_: list, batch: sb.BatchPlan, channels: int = channels) -> dict:
            shape = (len(batch), channels, batch.shape[1] // 8, batch.shape[0] // 8)
            return {"latents": chance.random(shape, np.float32).astype(np.float16)}

        count = (400 << 20) // (channels * (resolution // 8) ** 2 * 2)
        photos = sb.Loader(sb.wrap(range(count), sizes[:count], noise), sb.AspectBuckets(resolution, batch_size))
        with scratch(1) as folder:
            cache = sb.Records.compute(photos, folder, lambda batch: batch, version="noise")
            memory = np.concatenate([sample["latents"].ravel() for sample in cache])
            loader = sb.Loader(cache, sb.Padded(batch_size=batch_size), workers=0)
            lengths = [batch["latents"].size for batch in loader]
            stretches = np.split(memory, np.cumsum(lengths)[:-1])
            totals = [
                sum(int(each.view(np.uint16).sum()) for each in epoch)
                for epoch in (stretches, (batch["latents"] for batch in loader))
            ]
            agree(totals[0] == totals[1], name)
            seconds = race(
                {
                    "ours": lambda loader=loader: sum(len(batch["latents"]) for batch in loader),
                    "copy": lambda stretches=stretches: sum(len(stretch.copy()) for stretch in stretches),
                },
                rounds=7,
            )
        speeds = (f"{memory.nbytes / 1e9 / own:.1f}" for own in seconds.values())
        ratio = f"{seconds['copy'] / seconds['ours']:.2f}"
        table.add(name, f"{memory.nbytes / count / 1000:.0f}", str(batch_size), *speeds, ratio)
    return table


if __name__ == "__main__":
    run({"speech_epoch": speech_epoch, "speech_padding": speech_padding, "latents_epoch": latents_epoch})
