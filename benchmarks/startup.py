"""How long whole commands take, against importing the three libraries that snugbatch stands on."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import snugbatch as sb
from benchmarks.harness import Table, agree, race, run, scratch
from benchmarks.released import RELEASE, ROOT, unpacked_release
from snugbatch.core.ragged import offsets_of

SNUGBATCH = Path(sys.executable).with_name("snugbatch")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASELINE = "import numpy, numba, pyarrow"
FOUR_KINDS = """
import sys
from snugbatch.cli.demo import steps
from snugbatch.cli.main import main
steps.ALL = (steps.tokens, steps.pairs, steps.photos, steps.lines)
sys.exit(main())
"""


def commands() -> Table:
    with scratch(2) as folder:
        runner = partial(_runner, folder)
        _write_large_store(folder)
        runner(SNUGBATCH, "demo", "--out", "small")()
        report = runner(SNUGBATCH, "plan", "large", "--pack", 2048, "--rows", 8, "--world-size", 8, "--html", "a.html")
        runners = {
            f"`{BASELINE}`": runner(sys.executable, "-c", BASELINE),
            "`snugbatch --help`": runner(SNUGBATCH, "--help"),
            "`snugbatch plan` on a small store": runner(SNUGBATCH, "plan", "small/stores/tokens", "--pack", 512),
            "`snugbatch demo`": lambda: runner(SNUGBATCH, "demo", "--out", tempfile.mkdtemp(dir=folder))(),
            "`snugbatch plan --html` on 1M samples": report,
        }
        seconds = race(runners, rounds=5, clock=time.perf_counter)
        agree("1,000,000 samples" in (folder / "a.html").read_text("utf-8"), "the report is not of 1M samples")

    table = Table(["command", "seconds", "times the imports"])
    for name, timing in seconds.items():
        table.add(name, timing.shown(".2f"), f"{timing / seconds[f'`{BASELINE}`']:.2f}")
    return table


def unchanged_build() -> Table:
    """What each rank pays for calling `build` by a model's name, when the store is up to date."""
    build = f"sb.Tokens.build('texts.txt', 'store', tokenizer={MODEL!r})"
    programs = {"`sb.Tokens(path)`": "sb.Tokens('store')", "an unchanged `build`": f"assert {build}.built.unchanged"}
    with scratch(0.1) as folder:
        (folder / "texts.txt").write_text("".join(f"This is text {number}.\n" for number in range(50_000)), "utf-8")
        python = partial(_runner, folder, sys.executable, "-c")
        python(f"import snugbatch as sb; {build}; {build}")()  # The first may have had to download the tokenizer.
        runners = {name: python(f"import snugbatch as sb; {program}") for name, program in programs.items()}
        seconds = race(runners, rounds=5, clock=lambda: sum(os.times()[2:4]))
    table = Table(["in a new process", "CPU seconds", "times opening"])
    for name, timing in seconds.items():
        table.add(name, timing.shown(".2f"), f"{timing / seconds['`sb.Tokens(path)`']:.2f}")
    return table


def first_run() -> Table:
    """The release's demo, which has four kinds of data, with no kernel compiled yet."""
    release = unpacked_release()
    with scratch(0.1) as folder:

        def demo(source: Path) -> None:
            out, kernels = (tempfile.mkdtemp(dir=folder) for _ in range(2))
            variables = {"PYTHONPATH": str(source), "NUMBA_CACHE_DIR": kernels}
            _runner(folder, sys.executable, "-c", FOUR_KINDS, "demo", "--out", out, **variables)()

        runners = {RELEASE: partial(demo, release), "now": partial(demo, ROOT / "src")}
        seconds = race(runners, clock=lambda: sum(os.times()[2:4]))
    table = Table(["work", f"{RELEASE}, seconds", "now", "share"])
    share = f"{seconds['now'] / seconds[RELEASE]:.2f}"
    table.add("the first `snugbatch demo`, of four kinds", *(each.shown(".1f") for each in seconds.values()), share)
    return table


def _runner(folder: Path, *words: object, **variables: str) -> Callable[[], object]:
    # Python's own cache is warm in any install, even where this shell has switched it off.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [str(word) for word in words]
    return partial(subprocess.run, command, cwd=folder, env=environment | variables, capture_output=True, check=True)


def _write_large_store(folder: Path) -> None:
    """Log-normal lengths with a median of 150, cut at 2,048. A report reads only the ids that it draws."""
    lengths = np.random.default_rng(0).lognormal(5, 0.9, 1_000_000).astype(np.int64).clip(1, 2048)
    with pq.ParquetWriter(folder / "large.parquet", pa.schema({"tokens": pa.large_list(pa.uint8())})) as writer:
        for offsets in map(offsets_of, np.split(lengths, 100)):
            writer.write(pa.table({"tokens": pa.LargeListArray.from_arrays(offsets, np.ones(offsets[-1], np.uint8))}))
    sb.Tokens.build(folder / "large.parquet", folder / "large")


if __name__ == "__main__":
    run({"startup": commands, "unchanged-build": unchanged_build, "first-run": first_run})
