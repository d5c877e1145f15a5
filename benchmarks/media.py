"""Speech and cached latents."""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

import snugbatch as sb
from benchmarks.harness import Table, agree, data, race, run, scratch, take_turns, timed
from benchmarks.planning import lhotse_epochs, mates_meeting_again, our_epochs, padding_of


def padded(clips: list[np.ndarray]) -> np.ndarray:
    block = np.zeros((len(clips), max(map(len, clips))), np.float32)
    for row, clip in zip(block, clips, strict=True):
        row[: len(clip)] = clip
    return block


def clip_paths(manifest: Path) -> list[Path]:
    return [manifest.parent / json.loads(line)["audio_filepath"] for line in manifest.read_text().splitlines()]


def epoch_table(seconds: Mapping[str, float], sound: float) -> Table:
    table = Table(["", "ms an epoch", "times real time", "times as long as snugbatch"])
    for name, own in seconds.items():
        table.add(name, f"{own * 1000:.0f}", f"{sound / own:,.0f}", f"{own / seconds['snugbatch']:.1f}")
    return table


def speech_epoch() -> Table:
    import torch
    from lhotse import CutSet, Recording
    from lhotse.dataset.collation import collate_audio

    torch.set_num_threads(1)
    manifest = data("speech/manifest.jsonl")
    paths = clip_paths(manifest)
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
    return epoch_table(seconds, sound)


def speech_speed() -> Table:
    import torch
    from lhotse import CutSet, Recording
    from lhotse.dataset.collation import collate_audio

    torch.set_num_threads(1)
    manifest, speeds = data("speech/manifest.jsonl"), np.array([0.9, 1.0, 1.1])
    cuts = [Recording.from_file(path).to_cut() for path in clip_paths(manifest)]
    with scratch(0.1) as folder:
        stored = sb.Records.build(manifest, folder, fields={"audio": sb.fields.Audio()}).sizes()

        def ours() -> Iterator[np.ndarray]:
            loader = sb.Loader(sb.Records(folder, speed=speeds), sb.Padded("60s"), workers=0)
            return (batch["audio"] for batch in loader)

        # lhotse gets the same batches at the same speeds, with its cuts made beforehand.
        plan = sb.plan(sb.Records(folder, speed=speeds), sb.Padded("60s"))
        drawn = speeds[abs(stored[:, None] / speeds - plan.sizes.reshape(-1, 1)).argmin(axis=1)].tolist()
        cuts = [cut if speed == 1 else cut.perturb_speed(speed) for cut, speed in zip(cuts, drawn, strict=True)]
        batches = [CutSet.from_cuts(cuts[i] for i in batch.indices) for batch in plan.batches()]
        runners = {"snugbatch": ours, "lhotse": lambda: (collate_audio(batch)[0].numpy() for batch in batches)}
        for first, second in zip(*(epoch() for epoch in runners.values()), strict=True):
            width = min(first.shape[1], second.shape[1])
            agree(np.corrcoef(first[:, :width].ravel(), second[:, :width].ravel())[0, 1] > 0.99, "the resampled clips")
        seconds = race({name: lambda epoch=epoch: sum(map(len, epoch())) for name, epoch in runners.items()}, rounds=7)
    return epoch_table(seconds, stored.sum() / 16_000)


def speech_segments() -> Table:
    """One MP3 of all the clips, cut into equal segments."""
    sound = np.concatenate([soundfile.read(path)[0] for path in clip_paths(data("speech/manifest.jsonl"))])
    count = 239
    length = len(sound) // count
    with scratch(0.5) as folder:
        soundfile.write(path := folder / "long.mp3", sound, 16_000)
        cuts = [{"audio": str(path), "offset": n * length / 16_000, "duration": length / 16_000} for n in range(count)]
        stores = (folder / str(number) for number in itertools.count())

        def build(records: list[dict]) -> sb.Records:
            return sb.Records.build(records, next(stores), fields={"audio": sb.fields.Audio()}, jobs=1)

        def by_hand() -> sb.Records:
            clips = soundfile.read(path, dtype="float32")[0][: count * length].reshape(count, length)
            return build([{"audio": {"array": clip, "sampling_rate": 16_000}} for clip in clips])

        runners = {
            "239 segments": lambda: build(cuts),
            "decoding once, and building from the arrays": by_hand,
            "the recording as one sample": lambda: build([{"audio": str(path)}]),
        }
        pairs = zip(build(cuts), by_hand(), strict=True)
        agree(all(np.allclose(ours["audio"], theirs["audio"], atol=1e-6) for ours, theirs in pairs), "the segments")
        seconds = race(runners, rounds=7)
    table = Table(["", "ms", "the segments take"])
    for name, own in seconds.items():
        table.add(name, f"{own * 1000:.0f}", f"{seconds['239 segments'] / own:.2f} times as long")
    return table


def speech_padding() -> Table:
    frames, budget, ranks = np.load(data("lengths/librispeech_train100_frames.npy")).astype(np.int64), 20_000, 8
    table = Table(["", "steps", "padding", "mates meet again", "largest batch, s", "repeated", "dropped"])
    for name, (batches, following, _) in {
        "`Padded`": our_epochs(frames, sb.Padded(budget), ranks),
        "with `slack=0.02`": our_epochs(frames, sb.Padded(budget, slack=0.02), ranks),
        "with `slack=0`": our_epochs(frames, sb.Padded(budget, slack=0), ranks),
        "lhotse, 30 buckets": lhotse_epochs(frames, budget, ranks),
    }.items():
        counts = np.bincount(np.concatenate(batches), minlength=len(frames))
        largest = max(len(batch) * frames[batch].max() for batch in batches) / 100
        shares = (f"{share:.1%}" for share in (padding_of(batches, frames), mates_meeting_again(batches, following)))
        faults = (str(np.count_nonzero(wrong)) for wrong in (counts > 1, counts == 0))
        table.add(name, str(len(batches) // ranks), *shares, f"{largest:.0f}", *faults)
    return table


def latents_row(resolution: int, channels: int, batch_size: int) -> list[str]:
    """Noise stands for the latents, in the shapes that ImageNet's photos get, an eighth on each side."""
    count, chance = (400 << 20) // (channels * (resolution // 8) ** 2 * 2), np.random.default_rng(0)
    sizes = np.load(data("lengths/imagenet_val_sizes.npy"))[:count]

    def noise(_: list, batch: sb.BatchPlan) -> dict:
        shape = (len(batch), channels, batch.shape[1] // 8, batch.shape[0] // 8)
        return {"latents": chance.random(shape, np.float32).astype(np.float16)}

    def checksum(arrays: Iterable[np.ndarray]) -> int:
        return sum(int(array.view(np.uint16).sum()) for array in arrays)

    photos = sb.Loader(sb.wrap(range(count), sizes, noise), sb.AspectBuckets(resolution, batch_size))
    with scratch(1) as folder:
        cache = sb.Records.compute(photos, folder, lambda batch: batch, version="noise")
        loader = sb.Loader(cache, sb.Padded(batch_size=batch_size), workers=0)
        memory = np.concatenate([sample["latents"].ravel() for sample in cache])
        target, stretches = memory.copy(), np.array_split(memory, len(loader))
        agree(checksum(batch["latents"] for batch in loader) == checksum(stretches), "the latents")
        runners = {
            "ours": lambda: sum(map(len, loader)),
            "whole": lambda: np.copyto(target, memory),
            "by batch": lambda: sum(map(len, map(np.copy, stretches))),
        }
        ours, *copies = race(runners, rounds=9).values()
    speed = f"{memory.nbytes / 1e9 / ours:.1f}"
    return [f"{memory.nbytes / count / 1000:.0f}", str(batch_size), speed, *(f"{own / ours:.2f}" for own in copies)]


def latents_epoch() -> Table:
    table = Table(["latents", "KB each", "batch", "GB/s", "of one copy's speed", "of a copy by batches"])
    for name, *settings in [("SD 1.5", 512, 4, 32), ("SDXL", 1024, 4, 16), ("FLUX", 1024, 16, 8)]:
        table.add(name, *latents_row(*settings))
    return table


def computing() -> Table:
    """The function only looks its vectors up, so that all the time is that of storing them."""
    count, batch_size = 200_000, 256
    vectors = np.random.default_rng(0).random((count, 768), np.float32)
    with scratch(2) as folder:

        def numbered(name: str, numbers: Iterable[int]) -> sb.Records:
            return sb.Records.build(({"n": n} for n in numbers), folder / name, fields={"n": sb.fields.Value()})

        def compute(data: sb.Records, out: Path) -> sb.Records:
            loader = sb.Loader(data, sb.Padded(batch_size=batch_size), workers=0)
            return sb.Records.compute(loader, out, lambda batch: {"vector": vectors[batch["n"]]}, version="1")

        def loop(out: Path) -> None:
            digest = hashlib.sha1()
            with (out / "vectors").open("wb") as file:
                for batch in batches:
                    digest.update(computed := vectors[batch])
                    file.write(computed)
                file.flush()
                os.fsync(file.fileno())

        def one_round(work: Callable[[Path], object]) -> float:
            # A virtual machine charges much for memory that has lain idle, so each starts with some that has not.
            np.ones(3 * vectors.nbytes, np.uint8)
            with scratch(2) as out:
                return timed(partial(work, out))

        whole, fewer = numbered("whole", range(count)), numbered("fewer", range(1, count))
        batches = [batch.indices for batch in sb.plan(whole, sb.Padded(batch_size=batch_size)).batches()]
        cache, edits = compute(whole, folder / "cache"), itertools.cycle([fewer, whole])
        agree(all(map(np.array_equal, (sample["vector"] for sample in cache), vectors)), "the vectors")
        runners = {
            "a loop that hashes and writes": loop,
            "`compute`": partial(compute, whole),
            "`compute`, after one sample is added or removed": lambda _: compute(next(edits), folder / "cache"),
        }
        seconds = take_turns({name: partial(one_round, work) for name, work in runners.items()}, rounds=5)
    table = Table(["200,000 × 768 floats", "seconds", "times the loop"])
    for name, own in seconds.items():
        table.add(name, f"{own:.2f}", f"{own / seconds['a loop that hashes and writes']:.1f}")
    return table


if __name__ == "__main__":
    speech = speech_epoch, speech_speed, speech_segments, speech_padding
    run({own.__name__: own for own in (*speech, latents_epoch, computing)})
