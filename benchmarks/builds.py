"""Builds at scale: ten times the input, two cores, Ray, the peers, and many shards.

These are timed by the wall clock, so they need a quiet machine. `BENCHMARK_SCALE=0.1` shrinks every input.
"""

import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil

import snugbatch as sb
from benchmarks import offline_ray
from benchmarks.harness import Table, Timing, agree, race, run, scratch, take_turns
from benchmarks.large_inputs import WORKLOADS, gpt2_beside
from snugbatch.core.digests import digest_bytes
from snugbatch.loading.prefetch import Prefetcher

SCALE = float(os.environ.get("BENCHMARK_SCALE", 1))
MB = 1e6 * SCALE
TOKENS = WORKLOADS["tokens"]


def growth(kind: str) -> Table:
    sizes = [200 * MB, 2000 * MB]
    _, small, large = (_build_and_epoch(kind, size) for size in [4e6, *sizes])  # The first compiles the kernels.
    table = Table([kind, *map(_megabytes, sizes), "ratio"])
    names = [
        "build, seconds",
        "build, peak MB",
        "epoch, seconds",
        "epoch, peak MB, the plan aside",
        "epoch, peak MB, with planning",
    ]
    for name, before, after in zip(names, small, large, strict=True):
        digits = 1 if "seconds" in name else 0
        table.add(name, f"{before:,.{digits}f}", f"{after:,.{digits}f}", f"{after / before:.2f}")
    return table


def _build_and_epoch(kind: str, size: float) -> list[float]:
    with scratch(3 * size / 1e9) as folder:
        WORKLOADS[kind].write(folder / "inputs", size)
        os.sync()
        return [*_in_fresh_process(_build, kind, folder), *_in_fresh_process(_epoch, kind, folder)]


def _in_fresh_process(function: Callable[..., list[float]], *arguments: Any) -> list[float]:
    """What the function reports, and then the peak memory of its process and its workers together."""
    peak = 0.0
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        root = psutil.Process(pool.submit(os.getpid).result())
        result = pool.submit(function, *arguments)
        while wait([result], timeout=0.03).not_done:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(map(_own_megabytes, [root, *root.children(recursive=True)])))
    return [*result.result(), peak]


def _own_megabytes(process: psutil.Process) -> float:
    """Resident memory without mapped files."""
    usage = process.memory_info()
    return (usage.rss - usage.shared) / 1e6


def _build(kind: str, folder: Path) -> list[float]:
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    WORKLOADS[kind].build(folder / "inputs", folder / "store", jobs=2)
    return [time.perf_counter() - start]


def _epoch(kind: str, folder: Path) -> list[float]:
    """Seconds, and the peak memory over all the steps, less what planning left behind. No next epoch is planned."""
    start, process = time.perf_counter(), psutil.Process()
    loader = sb.Loader(sb.open_store(folder / "store"), WORKLOADS[kind].strategy)
    sb.plan([1, 2], sb.Padded(8))  # Numba's own memory is not the plan's.
    unplanned, steps, planned = _own_megabytes(process), len(loader), _own_megabytes(process)
    peak, loaded = planned, 0
    with mock.patch("snugbatch.loading.base.Prefetcher", _prefetcher_that_plans_nothing):
        for _ in loader:
            loaded, peak = loaded + 1, max(peak, _own_megabytes(process))
    agree(loaded == steps, "the batches planned and those loaded")
    return [time.perf_counter() - start, peak - (planned - unplanned)]


def _prefetcher_that_plans_nothing(*arguments: Any, **options: Any) -> Prefetcher:
    return Prefetcher(*arguments, **{**options, "halfway": lambda: None})


def cores() -> Table:
    size, rounds = 1000 * MB, range(3)
    with scratch(3 * size / 1e9) as folder:
        inputs, warm_up = TOKENS.write(folder / "inputs", size), TOKENS.write(folder / "warm-up", 40e6)
        os.sync()
        timed_build(warm_up, jobs=1)
        local = [(timed_build(inputs, jobs=1), timed_build(inputs, jobs=2)) for _ in rounds]
        with offline_ray.sealed_process() as call:  # Only now, so that Ray's idle processes do not slow the others.
            call(offline_ray.start_head)
            call(offline_ray.add_node)
            from benchmarks.builds import timed_build as importable

            call(importable, warm_up, engine="ray")
            on_ray = [call(importable, inputs, engine="ray") for _ in rounds]
    ways = [*zip(*local, strict=True), on_ray]
    agree(len({fingerprint for way in ways for _, fingerprint in way}) == 1, "the stores of one job, two jobs and Ray")
    one, two, ray = (Timing([seconds for seconds, _ in way]) for way in ways)
    table = Table([f"tokenizing {_megabytes(size)}", "seconds", "MB/s", "ratio"])
    for name, seconds, ratio in [
        ("1 job", one, ""),
        ("2 jobs", two, f"{one / two:.2f} times as fast as 1 job"),
        ("Ray, two nodes of 1 CPU", ray, f"{ray / two:.2f} times the time of 2 jobs"),
    ]:
        table.add(name, f"{seconds:.1f}", f"{size / 1e6 / seconds:.0f}", ratio)
    return table


def timed_build(inputs: Path, **options: Any) -> tuple[float, str]:
    out, start = inputs.with_name("store"), time.perf_counter()
    fingerprint = TOKENS.build(inputs, out, **options).fingerprint
    seconds = time.perf_counter() - start
    shutil.rmtree(out)
    return seconds, fingerprint


def peers() -> Table:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Two processes of one thread each, as ours are.
    size, outputs = 50 * MB, set()
    ways = {"datasets `map`": _datasets, "datatrove": _datatrove, "snugbatch": _snugbatch}
    with scratch(8 * size / 1e9) as folder:
        inputs, warm_up = TOKENS.write(folder / "inputs", size), TOKENS.write(folder / "warm-up", 1e6)

        def one_round(tokenize: Callable[[Path, Path], Callable[[], Any]]) -> float:
            start = time.perf_counter()
            read_ids = tokenize(inputs, folder / "out")
            seconds = time.perf_counter() - start
            outputs.add(digest_bytes(*(np.asarray(ids, np.uint16) for ids in read_ids())))
            shutil.rmtree(folder / "out")
            return seconds

        for name, tokenize in ways.items():
            tokenize(warm_up, folder / f"{name} warm-up")
        seconds = take_turns({name: partial(one_round, tokenize) for name, tokenize in ways.items()}, 3)
    agree(len(outputs) == 1, "the token ids")
    ours = seconds["snugbatch"]
    table = Table([f"tokenizing {_megabytes(size)}", "seconds", "MB/s", "snugbatch is faster by"])
    for name, taken in seconds.items():
        ratio = "" if name == "snugbatch" else f"{taken / ours:.1f}"
        table.add(name, f"{taken:.1f}", f"{size / 1e6 / taken:.1f}", ratio)
    return table


def _snugbatch(inputs: Path, out: Path) -> Callable[[], Any]:
    data = TOKENS.build(inputs, out, jobs=2)
    return lambda: (sample["tokens"] for sample in data)


def _datasets(inputs: Path, out: Path) -> Callable[[], Any]:
    import datasets
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(gpt2_beside(inputs))
    eos = [tokenizer.token_to_id("<|endoftext|>")]

    def encode(batch: dict[str, list[str]]) -> dict[str, Any]:
        return {"ids": [np.array(each.ids + eos, np.uint16) for each in tokenizer.encode_batch_fast(batch["text"])]}

    datasets.disable_progress_bars()
    texts = datasets.Dataset.from_json(sorted(map(str, inputs.iterdir())), cache_dir=str(out), num_proc=2)
    encoded = texts.map(encode, batched=True, num_proc=2, remove_columns=["text"])
    return lambda: (chunk.flatten().to_numpy() for chunk in encoded.data["ids"].chunks)


def _datatrove(inputs: Path, out: Path) -> Callable[[], Any]:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer
    from loguru import logger

    logger.disable("datatrove")
    encode = DocumentTokenizer(str(out), gpt2_beside(inputs), eos_token="<|endoftext|>", shuffle_documents=False)
    pipeline = [JsonlReader(str(inputs)), encode]
    LocalPipelineExecutor(pipeline, tasks=2, logging_dir=str(out / "logs"), start_method="fork").run()
    return lambda: (np.fromfile(path, np.uint16) for path in sorted(out.glob("*.ds")))


def waits() -> Table:
    table, shards = Table(["", "seconds"]), round(10_000 * SCALE)
    with scratch(2) as folder:
        inputs = TOKENS.write(folder / "inputs", max(400 * MB, 100e6))
        for jobs in (1, 2):
            seconds = max(_ctrl_c(inputs, folder / f"{jobs} {delay}", jobs, delay) for delay in (0, 0.1, 0.2))
            table.add(f"from Ctrl-C to the exit of a build, `--jobs {jobs}`", f"{seconds:.2f}")

        ids, store = folder / "ids.jsonl", folder / "store"
        ids.write_text("".join(f"[{100_000 + number}, 1]\n" for number in range(shards)))
        agree(sb.Tokens.build(ids, store, shard_bytes=16).summary()["shards"] == shards, "the number of shards")
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, open_files[1]))
        steps = {
            f"opening {shards:,} shards with at most 256 open files": lambda: sb.open_store(store),
            "the same, and planning, up to the first batch": lambda: next(
                iter(sb.Loader(sb.open_store(store), sb.Padded(64)))
            ),
        }
        for name, seconds in race(steps, clock=time.perf_counter).items():
            table.add(name, f"{seconds:.2f}")
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    return table


def _ctrl_c(inputs: Path, out: Path, jobs: int, delay: float) -> float:
    """The signal comes `delay` seconds after the first shard."""
    arguments = ["build", "tokens", inputs, "-o", out, "--tokenizer", gpt2_beside(inputs), "--jobs", str(jobs)]
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job would ignore it.
    with subprocess.Popen([sys.executable, "-m", "snugbatch", *arguments], preexec_fn=listen) as process:
        while process.poll() is None and not any(out.glob("*.arrow")):
            time.sleep(0.01)
        time.sleep(delay)
        start = time.perf_counter()
        process.send_signal(signal.SIGINT)
        agree(process.wait() == 130, "the build ended otherwise than by the interrupt")
        return time.perf_counter() - start


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


if __name__ == "__main__":
    growths = {f"growth-{kind}": partial(growth, kind) for kind in WORKLOADS}
    run({"cores": cores, "build-peers": peers, "waits": waits, **growths})
