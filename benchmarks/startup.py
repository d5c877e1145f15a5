"""How long whole commands take, against importing the three libraries that snugbatch stands on."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import snugbatch as sb
from benchmarks.harness import Table, agree, race, run, scratch
from snugbatch.core.ragged import offsets_of

SNUGBATCH = Path(sys.executable).with_name("snugbatch")
BASELINE = "import numpy, numba, pyarrow"


def commands() -> Table:
    with scratch(2) as folder:
        # Python's own cache is warm in any install, even where this shell has switched it off.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

        def runner(*words: object, **variables: str) -> Callable[[], object]:
            command = [str(word) for word in words]
            return lambda: subprocess.run(
                command, cwd=folder, env=environment | variables, capture_output=True, check=True
            )

        def demo(**variables: str) -> None:
            runner(SNUGBATCH, "demo", "--out", f"demo-{time.monotonic_ns()}", **variables)()

        _write_large_store(folder)
        runner(SNUGBATCH, "demo", "--out", "small")()
        cold = partial(demo, NUMBA_CACHE_DIR=str(folder / "no-kernels"))
        first = race({"demo": cold}, rounds=1, clock=time.perf_counter)["demo"]

        report = runner(SNUGBATCH, "plan", "large", "--pack", 2048, "--rows", 8, "--world-size", 8, "--html", "a.html")
        runners = {
            BASELINE: runner(sys.executable, "-c", BASELINE),
            "`snugbatch --help`": runner(SNUGBATCH, "--help"),
            "`snugbatch plan` on a small store": runner(SNUGBATCH, "plan", "small/stores/tokens", "--pack", 512),
            "`snugbatch demo`": demo,
            "`snugbatch plan --html` on 1M samples": report,
        }
        seconds = race(runners, rounds=6, clock=time.perf_counter)
        agree("1,000,000 samples" in (folder / "a.html").read_text("utf-8"), "the report is not of 1M samples")

    table = Table(["command", "seconds", "times the imports"])
    table.add(f"`{BASELINE}`", f"{seconds[BASELINE]:.2f}", "1")
    for name in list(runners)[1:]:
        table.add(name, f"{seconds[name]:.2f}", f"{seconds[name] / seconds[BASELINE]:.2f}")
    table.add("`snugbatch demo`, first run", f"{first:.1f}", f"{first / seconds[BASELINE]:.0f}")
    return table


def _write_large_store(folder: Path) -> None:
    """Log-normal lengths with a median of 150, cut at 2,048. A report reads only the ids that it draws."""
    lengths = np.random.default_rng(0).lognormal(5, 0.9, 1_000_000).astype(np.int64).clip(1, 2048)
    with pq.ParquetWriter(folder / "large.parquet", pa.schema({"tokens": pa.large_list(pa.uint8())})) as writer:
        for offsets in map(offsets_of, np.split(lengths, 100)):
            writer.write(pa.table({"tokens": pa.LargeListArray.from_arrays(offsets, np.ones(offsets[-1], np.uint8))}))
    sb.Tokens.build(folder / "large.parquet", folder / "large")


if __name__ == "__main__":
    run({"startup": commands})
