"""Token data: building from JSON Lines, and loading packed batches."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import snugbatch as sb
from benchmarks.harness import Table, agree, data, race, run, scratch


def instruction_ids(copies: int) -> sb.Ragged:
    """Real lengths, cut at 2048, filled with ids of GPT-2's range that fall off in frequency as words do."""
    lengths = np.tile(np.minimum(np.load(data("lengths/sft_gpt2.npy")), 2048), copies)
    ids = 50257 ** np.random.default_rng(0).random(lengths.sum())
    return sb.Ragged.from_lengths(ids.astype(np.int32), lengths)


def write_ids(path: Path, samples: sb.Ragged, copies: int = 1) -> Path:
    content = "".join(json.dumps({"tokens": row.tolist()}) + "\n" for row in samples).encode()
    with path.open("wb") as file:
        for _ in range(copies):
            file.write(content)
    return path


def peak_megabytes(source: Path, out: Path, **options: object) -> float:
    build = f"import sys, snugbatch; snugbatch.Tokens.build(*sys.argv[1:], jobs=1, **{options!r})"
    build += "; print(open('/proc/self/status').read())"
    status = subprocess.run([sys.executable, "-c", build, source, out], capture_output=True, text=True, check=True)
    return int(status.stdout.partition("VmHWM:")[2].split()[0]) / 1000


def token_build() -> Table:
    import orjson

    samples = instruction_ids(2)
    with scratch(2) as folder:
        source = write_ids(folder / "tokens.jsonl", samples)

        def ours() -> sb.Tokens:
            return sb.Tokens.build(source, tempfile.mkdtemp(dir=folder), jobs=1)

        def parse() -> None:
            with source.open("rb") as file:
                for line in file:
                    orjson.loads(line)

        with source.open("rb") as file:
            parsed = (orjson.loads(line)["tokens"] for line in file)
            agree(all(a["tokens"].tolist() == b for a, b in zip(ours(), parsed, strict=True)), "ids")
        seconds = race({"ours": ours, "orjson": parse}, rounds=5)
        large = write_ids(folder / "large.jsonl", samples, copies=8)
        megabytes = [path.stat().st_size / 1e6 for path in (source, large)]
        peaks = [peak_megabytes(path, folder / path.stem) for path in (source, large)]

    table = Table(["work", "snugbatch", "beside it", "ratio"])
    speeds = {name: f"{megabytes[0] / time:.0f} MB/s" for name, time in seconds.items()}
    ratio = f"{seconds['orjson'] / seconds['ours']:.1f}"
    table.add("build from token JSON Lines", speeds["ours"], f"orjson, parsing alone: {speeds['orjson']}", ratio)
    small, big = (f"{peak:.0f} MB for {size:.0f} MB of input" for peak, size in zip(peaks, megabytes, strict=True))
    table.add("its peak memory", big, small, f"{peaks[1] / peaks[0]:.2f}")
    return table


def token_loader() -> Table:
    import datasets
    import pyarrow as pa
    from transformers import DataCollatorWithFlattening

    samples, strategy = instruction_ids(1), sb.Packed(2048, rows=8)
    column = pa.ListArray.from_arrays(samples.offsets.astype(np.int32), samples.values)
    theirs = datasets.Dataset(pa.table({"input_ids": column}))
    collator = DataCollatorWithFlattening(return_tensors="np", return_flash_attn_kwargs=True)
    with scratch(0.1) as folder:
        ours = sb.Tokens.build(theirs, folder / "store")
        plan = sb.plan(samples.lengths, strategy)
        # The peer is handed our batches for free: it has no planner of its own.
        batches = [plan.batch(step).indices.tolist() for step in range(len(plan))]

        def load(tokens: sb.Tokens) -> None:
            for _ in sb.Loader(tokens, strategy, workers=0):
                pass

        def collate() -> None:
            for indices in batches:
                collator(theirs.__getitems__(indices))

        loader = sb.Loader(sb.Tokens(ours.path, extras="segment_ids"), strategy, workers=0)
        for batch, indices in zip(loader, batches, strict=True):
            flattened, real = collator(theirs.__getitems__(indices)), batch["segment_ids"] > 0
            for key in ("input_ids", "labels", "position_ids"):
                agree(np.array_equal(batch[key][real], flattened[key][0]), key)
        runners = {"open": lambda: load(ours), "opening": lambda: load(sb.Tokens(ours.path)), "theirs": collate}
        seconds = race(runners, rounds=7)

    speeds = {name: f"{len(samples.values) / time / 1e6:,.1f} M tokens/s" for name, time in seconds.items()}
    table = Table(["work", "snugbatch", "datasets with `DataCollatorWithFlattening`", "ratio"])
    for work, name in [
        ("an epoch of `Packed(2048, rows=8)`, planning included", "open"),
        ("the same, with opening and checking the store too", "opening"),
    ]:
        table.add(work, speeds[name], speeds["theirs"], f"{seconds['theirs'] / seconds[name]:.0f}")
    return table


if __name__ == "__main__":
    run({"token_build": token_build, "token_loader": token_loader})
