"""What the benchmarks share: their data, fair timing, and writing the results into the docs."""

import argparse
import gc
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def data(relative: str) -> Path:
    folder = os.environ.get("SNUGBATCH_DATA")
    if not folder:
        sys.exit("Set SNUGBATCH_DATA to the folder of benchmark data; docs/benchmarks.md lists what it holds.")
    return Path(folder) / relative


class Timing(float):
    """The median of some rounds' seconds, which also knows the rounds."""

    rounds: Sequence[float]

    def __new__(cls, rounds: Sequence[float]) -> "Timing":
        timing = super().__new__(cls, statistics.median(rounds))
        timing.rounds = rounds
        _timings.append(timing)
        return timing

    def shown(self, style: str, *, rate_of: float | None = None) -> str:
        """With its range: in seconds, or as that amount a second."""
        middle, *ends = (rate_of / each if rate_of else each for each in (self, min(self.rounds), max(self.rounds)))
        return f"{middle:{style}} ({min(ends):{style}}–{max(ends):{style}})"


# Those of the table that is being made.
_timings: list[Timing] = []


def race(
    runners: Mapping[str, Callable[[], object]], *, rounds: int = 3, clock: Callable[[], float] = time.process_time
) -> dict[str, Timing]:
    """Each runner's time. The default clock is this process's CPU time over all its threads.

    Work in other processes needs a wall clock.
    """
    return take_turns({name: partial(timed, run, clock) for name, run in runners.items()}, rounds)


def take_turns(rounds_of: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Timing]:
    """Each function runs one round and gives its seconds. They take turns, so that a busy moment falls on all."""
    seconds = [[one_round() for one_round in rounds_of.values()] for _ in range(rounds)]
    return {name: Timing(own) for name, own in zip(rounds_of, zip(*seconds, strict=True), strict=True)}


def timed(run: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    gc.collect()
    start = clock()
    run()
    return clock() - start


def agree(same: bool, what: str) -> None:
    """Stop unless the outputs were the same: a ratio on different work means nothing."""
    if not same:
        sys.exit(f"Outputs differ: {what}")


@contextmanager
def scratch(gigabytes: float) -> Iterator[Path]:
    """A temporary folder with that much room, removed afterwards."""
    with tempfile.TemporaryDirectory(prefix="snugbatch-benchmark-") as folder:
        free = shutil.disk_usage(folder).free / 1e9
        if free < gigabytes:
            sys.exit(f"This benchmark needs {gigabytes:g} GB in {folder}, which has {free:.1f}; set TMPDIR.")
        yield Path(folder)


@dataclass
class Table:
    columns: Sequence[str]
    rows: list[Sequence[str]] = field(default_factory=list)

    def add(self, *cells: str) -> None:
        self.rows.append(cells)

    def __str__(self) -> str:
        rule = "|" + "---|" * len(self.columns)
        header, *body = (f"| {' | '.join(row)} |" for row in [self.columns, *self.rows])
        return "\n".join([header, rule, *body])


def run(benchmarks: Mapping[str, Callable[..., Table]], *, rows: Collection[str] = ()) -> None:
    """The command line of a benchmark module: run the named benchmarks, or all, and print their tables.

    With `rows`, the module has one benchmark, which can be given the names of some of them.
    """
    parser, known = argparse.ArgumentParser(), [*benchmarks, *rows]
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; default: all")
    parser.add_argument("--write", action="store_true", help="put each table in its place in the docs")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    if chosen := [name for name in arguments.names if name in rows]:
        if arguments.write:
            parser.error("--write needs the whole table; name no rows")
        (benchmark,) = benchmarks.values()
        print(_with_range(benchmark(chosen)))
        return
    for name in arguments.names or benchmarks:
        table = _with_range(benchmarks[name]())
        print(f"\n{name}\n\n{table}", flush=True)
        if arguments.write:
            _write_into_docs(name, table)


def _with_range(table: Table) -> str:
    """The table, and how far the rounds behind it lay apart."""
    timings, _timings[:] = [timing for timing in _timings if timing and len(timing.rounds) > 1], []
    if not timings:
        return str(table)
    counts = " or ".join(map(str, sorted({len(timing.rounds) for timing in timings})))
    shares = [seconds / timing for timing in timings for seconds in timing.rounds]
    return (
        f"{table}\n\nMedians of {counts} rounds, which took {min(shares):.2f} to {max(shares):.2f} times their median."
    )


def _write_into_docs(name: str, table: str) -> None:
    opening, closing = f"<!-- benchmark: {name} -->", "<!-- end -->"
    block = re.compile(f"{re.escape(opening)}.*?{closing}", re.DOTALL)
    for page in DOCS.glob("*.md"):
        text, found = block.subn(lambda _: f"{opening}\n{table}\n{closing}", page.read_text("utf-8"))
        if found:
            page.write_text(text, "utf-8")
            return
    sys.exit(f"No page in {DOCS} has the marker {opening}")
