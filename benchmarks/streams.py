"""Streams: their speed, shares, start-up, token files in place, a bucket behind a small cache, and mixing."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa

import snugbatch as sb
from benchmarks.harness import Table, agree, race, run, scratch
from benchmarks.offline_s3 import refuse_unless_sealed, run_sealed
from snugbatch.core.ragged import offsets_of
from snugbatch.dialects import megatron
from snugbatch.storage.manifest import MANIFEST

SCALE = float(os.environ.get("BENCHMARK_SCALE", "1"))
PACKED = sb.Packed(2048, rows=8)
CELLS = 2048 * 8
WEIGHTS = {"web": 0.7, "code": 0.3}


def lengths_of(samples: int, mu: float, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).lognormal(mu, 1, samples).astype(np.int64).clip(2, 2048)


def store_of(folder: Path, shards: Iterable[np.ndarray], *, repeated: int = 1) -> sb.Tokens:
    """A store with these lengths in each shard, each built alone. With `repeated`, each is linked under more names."""
    folder.mkdir()
    entries, manifests, rng = [], [], np.random.default_rng(0)
    for number, lengths in enumerate(shards):
        ids = pa.LargeListArray.from_arrays(offsets_of(lengths), rng.integers(1, 50_000, lengths.sum(), np.uint16))
        with tempfile.TemporaryDirectory(dir=folder) as alone:
            built = sb.Tokens.build(pa.table({"tokens": ids}), alone, shard_bytes=1 << 40, jobs=1)
            manifests.append(built._store.manifest)
            [entry] = manifests[-1].shards
            for copy in range(repeated):
                entries.append(replace(entry, file=f"{number:016x}{copy:016x}{entry.file[32:]}"))
                (folder / entries[-1].file).hardlink_to(Path(alone, entry.file))
    longest = max(manifests, key=lambda manifest: manifest.fields[0].info["largest"])
    (folder / MANIFEST).write_bytes(replace(longest, warnings=0, assets={}, shards=entries).to_bytes())
    return sb.Tokens(folder)


def two_stores(folder: Path) -> dict[str, sb.Tokens]:
    sizes = {"web": lengths_of(int(100_000 * SCALE), 6), "code": lengths_of(int(50_000 * SCALE), 6.3, seed=1)}
    return {name: store_of(folder / name, np.array_split(own, 1 + len(own) // 5000)) for name, own in sizes.items()}


def tokens_in(batches: Iterable[dict]) -> int:
    return sum(int(np.count_nonzero(batch["input_ids"])) for batch in batches)


def drain(batches: Iterable[object]) -> None:
    for _ in batches:
        pass


def stream_speed() -> Table:
    table = Table(["`Packed(2048, rows=8)`, one thread", "M tokens/s", "of the `Loader`'s", "fill"])
    with scratch(1) as folder:
        sources = two_stores(folder)
        updates = len(sb.plan(sources["web"], PACKED))
        makers = {
            "`Loader`, one store": lambda: sb.Loader(sources["web"], PACKED, workers=0),
            "`Stream`, two stores": lambda: sb.Stream(sources, [sb.Phase(updates, PACKED, weights=WEIGHTS)], workers=0),
        }
        tokens = {name: tokens_in(make()) for name, make in makers.items()}
        seconds = race({name: lambda make=make: drain(make()) for name, make in makers.items()}, rounds=5)
        speeds = {name: (tokens[name] / seconds[name], tokens[name] / updates / CELLS) for name in makers}
        for name, data in sources.items():
            _write_parquet(data, folder / f"{name}-parquet")
        found = json.loads(run_sealed("-m", __spec__.name, "zephon", folder).splitlines()[-1])
        setting, (speed, fill) = max(found.items(), key=lambda item: item[1])
        speeds[f"Zephon, the same two, at the best of {len(found)} settings: {setting}"] = speed, fill
    for name, (speed, fill) in speeds.items():
        table.add(name, f"{speed / 1e6:.3g}", f"{speed / next(iter(speeds.values()))[0]:.3g}", f"{fill:.2%}")
    return table


def _write_parquet(data: sb.Tokens, folder: Path) -> None:
    import pyarrow.parquet as pq

    folder.mkdir()
    for number, shard in enumerate(data._table.shards):
        pq.write_table(pa.table({"input_ids": shard.column("tokens.tokens")}), folder / f"{number:03}.parquet")


def _zephon(folder: str) -> None:
    """Zephon can reach clouds, so it runs sealed."""
    refuse_unless_sealed()
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    found, batches = {}, 600
    for runner, bins, block in [
        ("inline", 16, None),
        ("inline", 256, None),
        ("inline", 64, 5000),
        ("threads", 16, None),
    ]:
        datasets = [Dataset.from_path(name, f"{folder}/{name}-parquet") for name in WEIGHTS]
        work = StaticMixtureWorkSource(datasets, MixtureSpec(WEIGHTS), shuffle_block_size=block)
        packing = {"num_bins": bins, "algorithm": "best_fit", "tokens_field": "input_ids", "pad_token_id": 0}
        pipeline = Pipeline(work).pack_flat(2048, **packing).batch(8).options(runner=runner)
        with closing(iter(pipeline)) as made:
            drain(islice(made, 5))  # Its start is left out.
            begun = time.process_time()
            tokens = tokens_in(batch.to_training(tokens_field="input_ids") for batch in islice(made, batches))
            speed = tokens / (time.process_time() - begun)
        found[f"{runner}, {bins} bins"] = speed, tokens / (batches * CELLS)
    print(json.dumps(found))


def stream_shares() -> Table:
    table = Table(["1,000 updates of three sources at 80, 15 and 5%", "largest miss, in points"])
    with scratch(1) as folder:
        weights, mus = {"web": 0.8, "books": 0.15, "chat": 0.05}, {"web": 6, "books": 7.5, "chat": 4}
        sources = {name: store_of(folder / name, [lengths_of(30_000, mu)]) for name, mu in mus.items()}
        sources = {name: sb.Tokens(data.path, extras="source_ids") for name, data in sources.items()}
        strategies = {
            "`Packed(2048)`": sb.Packed(2048),
            "`Packed(2048, rows=8)`": PACKED,
            '`Packed(1024, rows=8, overlong="truncate")`': sb.Packed(1024, rows=8, overlong="truncate"),
            "`Padded(16384)`": sb.Padded(16384),
        }
        for name, strategy in strategies.items():
            misses = []
            for seed in range(3):
                stream = sb.Stream(sources, [sb.Phase(1000, strategy, weights=weights)], seed=seed, workers=0)
                counts = sum(np.bincount(batch["source_ids"].ravel() + 1, minlength=4)[1:] for batch in stream)
                misses += list(abs(counts / counts.sum() - list(weights.values())))
            table.add(name, f"{100 * max(misses):.3f}")
    return table


def stream_start() -> Table:
    table = Table(["to the first batch", "1M samples", "100M samples", "ratio"])
    with scratch(3) as folder:
        shards = [lengths_of(50_000, 2.5, seed) for seed in range(20)]
        for name, repeated in {"1": 1, "100": 100}.items():
            store_of(folder / name, shards, repeated=repeated)
            _sparse_pair(folder / f"{name}-pair", np.concatenate(shards), repeated)
        for kind, suffix in {"a store": "", "Megatron's files": "-pair.idx"}.items():
            rounds = [[_fresh_start(folder / f"{name}{suffix}") for name in ("1", "100")] for _ in range(5)]
            small, large = np.median(rounds, axis=0)
            table.add(f"{kind}, seconds", f"{small[0]:.2f}", f"{large[0]:.2f}", f"{large[0] / small[0]:.2f}")
            table.add(f"{kind}, peak MB", f"{small[1]:.0f}", f"{large[1]:.0f}", f"{large[1] / small[1]:.2f}")
        data = sb.Tokens(folder / "100")
        stream = sb.Stream({"data": data}, [sb.Phase(10**6, sb.Packed(2048, rows=8, overlong="split"))], workers=0)
        _skip_to_near_the_end(stream, int(0.9 * len(data)))
        drain(islice(stream, 10))
        (folder / "state.json").write_text(json.dumps(stream.state_dict()))
        pairs = [(_fresh_start(folder / "100"), _fresh_start(folder / "100", folder / "state.json")) for _ in range(5)]
        start, resume = np.median(pairs, axis=0)[:, 0]
        table.add("a resume after 90M samples, seconds", "", f"{resume:.2f}", f"{resume / start:.2f} of a start")
    return table


def _sparse_pair(prefix: Path, lengths: np.ndarray, repeated: int) -> None:
    """The ids are zeros that take no room."""
    total, starts = len(lengths) * repeated, 2 * (lengths.cumsum() - lengths)
    with prefix.with_suffix(".idx").open("wb") as index, prefix.with_suffix(".bin").open("wb") as ids:
        index.write(megatron._HEADER.pack(megatron.MAGIC, 1, 8, total, total + 1))
        index.writelines(lengths.astype(np.int32).data for _ in range(repeated))
        index.writelines((starts + 2 * lengths.sum() * copy).data for copy in range(repeated))
        index.writelines(np.arange(first, min(first + 10**6, total + 1)).data for first in range(0, total + 1, 10**6))
        ids.truncate(2 * lengths.sum() * repeated)


def _skip_to_near_the_end(stream: sb.Stream, place: int) -> None:
    """Puts the cursor where a long run would have it."""
    cursors = {name: replace(cursor, place=place) for name, cursor in stream._origin.cursors.items()}
    stream._seek(replace(stream._origin, update=10**5, cursors=cursors), None, 10**5)


def _fresh_start(*paths: Path) -> tuple[float, float]:
    """CPU seconds and peak resident megabytes of a new process, imports included."""
    script = (
        "import json, sys, time, snugbatch as sb\n"
        "phase = sb.Phase(10**6, sb.Packed(2048, rows=8, overlong='split'))\n"
        "stream = sb.Stream({'data': sb.open_store(sys.argv[1])}, [phase], workers=0)\n"
        "for path in sys.argv[2:]: stream.load_state_dict(json.load(open(path)))\n"
        "next(iter(stream))\n"
        "print(time.process_time(), open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    seconds, peak = subprocess.check_output([sys.executable, "-c", script, *paths], text=True).split()
    return float(seconds), int(peak) / 1e3


def token_files() -> Table:
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    table = Table(["an epoch, one thread", "M tokens/s", "of the store's"])
    with scratch(1) as folder:
        store = two_stores(folder)["web"]
        store.export(folder / "pair", format="megatron")
        pair, theirs = sb.Tokens.from_megatron(folder / "pair"), IndexedDataset(str(folder / "pair"))
        agree(all((theirs[n] == store[n]["tokens"]).all() for n in range(0, len(store), 97)), "megatron-core's ids")
        both = zip(*(sb.Loader(data, PACKED, workers=0) for data in (store, pair)), strict=True)
        agree(all((one["input_ids"] == other["input_ids"]).all() for one, other in both), "the batches")
        order = np.random.default_rng(0).permutation(len(store)).tolist()
        seconds = race(
            {
                "a store, as packed batches": lambda: drain(sb.Loader(sb.Tokens(store.path), PACKED, workers=0)),
                "Megatron's files in place, likewise": lambda: drain(
                    sb.Loader(sb.open_store(pair.path), PACKED, workers=0)
                ),
                "`IndexedDataset`, each document as int64, not packed": lambda: drain(
                    theirs[n].astype(np.int64) for n in order
                ),
            },
            rounds=5,
        )
        tokens = int(store.sizes().sum())
    for name, own in seconds.items():
        table.add(name, f"{tokens / own / 1e6:.0f}", f"{next(iter(seconds.values())) / own:.2f}")
    return table


LATENCY, BANDWIDTH, SHUFFLE_SHARDS = 0.05, 8e6, 8


def stream_bucket() -> Table:
    table = Table(["one pass over a store four times the cache", ""])
    with scratch(1) as folder:
        data = store_of(folder / "store", np.array_split(lengths_of(100_000, 6), 104))
        data.upload(f"file://{folder}/bucket")
        size = data.summary()["bytes"]
        updates = int(data.sizes().sum()) // (2 * 2048 * 32) - 1
        context, limit = get_context("fork"), size // 4
        link, results, barrier = context.Value("d", 0.0), context.SimpleQueue(), context.Barrier(2)
        pace = 2 * size / BANDWIDTH / updates
        drain(islice(sb.Stream({"data": data}, [sb.Phase(updates, PACKED)], rank=0, world_size=2, workers=0), 2))
        arguments = (folder, limit, updates, pace, link, barrier, results)
        ranks = [context.Process(target=_paced_rank, args=(rank, *arguments)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        peak = 0
        while any(rank.is_alive() for rank in ranks):
            peak = max(peak, _bytes_in(folder / "cache"))
            time.sleep(0.05)
        agree(not any(rank.exitcode for rank in ranks), "a rank failed")
        fetched, first, waited = zip(*(results.get() for _ in ranks), strict=True)
    table.add("fetches of each shard", f"{sum(fetched) / 104:.3f}")
    table.add("waiting after the first batch, on the rank that waits more", f"{max(waited):.2%}")
    table.add("seconds to the first batch", f"{max(first):.1f}")
    table.add("the most in the cache, of its limit", f"{peak / limit:.0%}")
    return table


def _bytes_in(cache: Path) -> int:
    try:
        return sum({path.stem: path.stat().st_size for path in cache.iterdir()}.values())
    except FileNotFoundError:
        return 0


def _paced_rank(rank: int, folder: Path, limit: int, updates: int, pace: float, link, barrier, results) -> None:
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    fetched = []

    class Slow(LocalFileSystem):
        """Each request waits, and all of the machine's share one link."""

        protocol = "slow"

        def cat_file(self, path, **options):
            content = Path(path.partition("slow://")[2] or path).read_bytes()
            fetched.append(path.endswith(".arrow"))
            with link.get_lock():
                link.value = done = max(link.value, time.monotonic() + LATENCY) + len(content) / BANDWIDTH
            threading.Event().wait(done - time.monotonic())
            return content

    fsspec.register_implementation("slow", Slow)
    begun = time.monotonic()
    data = sb.Tokens(f"slow://{folder}/bucket", cache=folder / "cache", cache_limit=limit)
    phases = [sb.Phase(updates, sb.Packed(2048, rows=32, overlong="split"))]
    batches = iter(sb.Stream({"data": data}, phases, shuffle_shards=SHUFFLE_SHARDS, rank=rank, world_size=2))
    next(batches)
    first, waited, begun = time.monotonic() - begun, 0.0, time.monotonic()
    for _ in range(updates - 1):
        time.sleep(pace)
        barrier.wait(60)
        asked = time.monotonic()
        next(batches)
        waited += time.monotonic() - asked
    results.put((sum(fetched), first, waited / (time.monotonic() - begun)))


def stream_mixing() -> Table:
    table = Table(
        ["an update of 512 rows, from 256 shards", "shards drawn on", "entropy, bits", "shards in 100 updates"]
    )
    with scratch(1) as folder:
        data = store_of(folder / "store", [lengths_of(4000, 6)], repeated=256)
        strategy = sb.Packed(2048, rows=512)

        def add(name: str, updates: list[np.ndarray]) -> None:
            counts = np.array([np.bincount(samples // 4000, minlength=256) for samples in updates])
            shares = counts / counts.sum(axis=1, keepdims=True)
            entropy = -(shares * np.log2(np.where(counts, shares, 1))).sum(axis=1).mean()
            table.add(name, f"{(counts > 0).sum(axis=1).mean():.1f}", f"{entropy:.2f}", str(counts.any(axis=0).sum()))

        for shards in (4, 16, 64, 256):
            stream = sb.Stream({"data": data}, [sb.Phase(100, strategy)], shuffle_shards=shards)
            updates = [np.array([piece.sample for piece in stream.samples_at(update)]) for update in range(100)]
            add(f"`shuffle_shards={shards}`", updates)
        add("a `Loader`'s full shuffle", [batch.indices for batch in islice(sb.plan(data, strategy).batches(), 100)])
    return table


if __name__ == "__main__":
    if sys.argv[1:2] == ["zephon"]:
        _zephon(sys.argv[2])
    else:
        benchmarks = [stream_speed, stream_shares, stream_start, token_files, stream_bucket, stream_mixing]
        run({benchmark.__name__.replace("_", "-"): benchmark for benchmark in benchmarks})
