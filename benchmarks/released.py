"""Building and loading, beside the last release in the same run.

Each release has an interpreter of its own, and they take turns. `BENCHMARK_SCALE=0.1` shrinks the larger inputs.
"""

import gc
import io
import multiprocessing
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import snugbatch as sb
from benchmarks import released_work as work
from benchmarks.harness import Table, Timing, agree, run, scratch
from snugbatch.engines.outcomes import ONE_THREAD

ROOT = Path(__file__).parent.parent
RELEASE = "405a657"


@dataclass(frozen=True)
class Row:
    """A piece of work, which is set against the release's, and against any other work that it is `beside`."""

    title: str
    work: Callable[[], work.Work]
    beside: Callable[[], work.Work] | None = None
    rounds: int = 5
    tolerance: float = 0
    #: The work gives its own cost in megabytes, in place of an output.
    memory: bool = False


ROWS = {
    "build-ids": Row("build tokens from ids in JSON Lines", work.build_ids),
    "build-memory": Row("its peak memory", work.build_memory, rounds=2, memory=True),
    "build-text": Row("build tokens from text", partial(work.build_english, "txt")),
    "build-documents": Row("build tokens from JSON Lines", partial(work.build_workload, "tokens")),
    "build-csv": Row("build tokens from CSV", partial(work.build_english, "csv")),
    "build-pairs": Row("build pairs from two files", partial(work.build_workload, "pairs")),
    "build-pairs-jobs": Row("the same, with two jobs", partial(work.build_workload, "pairs", 2), rounds=3),
    "build-pairs-tsv": Row("build pairs from TSV", partial(work.build_pairs, "tsv"), rounds=3),
    "build-pairs-jsonl": Row("build pairs from JSON Lines", partial(work.build_pairs, "jsonl"), rounds=3),
    "build-features": Row("build pairs with features", partial(work.build_workload, "features")),
    "build-lines": Row("build lines", partial(work.build_workload, "lines"), rounds=3),
    "build-photos": Row("build photos", partial(work.build_workload, "images")),
    "build-photos-quick": Row("build photos with `quick`", work.build_photos_quickly),
    "unchanged": Row(
        f"`build` on {work.scaled(100_000):,} unchanged files, beside a walk that stats each",
        work.build_unchanged,
        work.walk_unchanged,
        rounds=2,
    ),
    "load-packed": Row("load tokens, packed", work.load_packed, rounds=15),
    "load-opening": Row("the same, with opening the store", partial(work.load_packed, opening=True), rounds=15),
    "load-padded": Row("load tokens, padded", work.load_padded, rounds=15),
    "load-mix-2": Row("load a `Mix` of 2, beside one store", partial(work.load_mix, 2), work.load_packed, 9),
    "load-mix-200": Row("load a `Mix` of 200, beside one store", partial(work.load_mix, 200), work.load_packed),
    "load-records": Row(
        "load `Records` with one `Text`, beside `Tokens`",
        work.load_records,
        work.load_padded,
        15,
    ),
    "load-pairs": Row("load pairs", partial(work.load_workload, "pairs"), rounds=9),
    "load-dropout": Row("load pairs with BPE dropout", work.load_with_dropout),
    "load-features": Row("load pairs with features", partial(work.load_workload, "features"), rounds=15),
    "load-lines": Row("load lines", partial(work.load_workload, "lines"), rounds=15),
    "load-photos": Row("load small photos at 256", partial(work.load_workload, "images"), rounds=3, tolerance=1),
    "load-photos-512": Row("load large photos at 512", partial(work.load_large_photos, 512), tolerance=1),
    "load-photos-1024": Row("load large photos at 1024", partial(work.load_large_photos, 1024), tolerance=1),
    "open-shards": Row(f"open {work.scaled(2000):,} shards, up to the first batch", work.open_many_shards),
    "plan-command": Row("`snugbatch plan`, from start to exit", work.plan_command),
}


def released(names: Iterable[str] = ROWS) -> Table:
    table = Table(["work", RELEASE, "now", f"times as good as {RELEASE}"])
    with scratch(3) as folder, ExitStack() as interpreters:
        (folder / "inputs").mkdir()
        sources = {RELEASE: unpacked_release(), "now": ROOT / "src"}
        sides = {side: interpreters.enter_context(_interpreter(source)) for side, source in sources.items()}
        for name in names:
            row = ROWS[name]
            table.add(*_cells(row, _costs(name, sides, folder)))
            print(*table.rows[-1], sep=" | ", file=sys.stderr)  # The whole takes minutes.
    return table


def _cells(row: Row, costs: Mapping[str, list[float]]) -> list[str]:
    def figure(side: str) -> str:
        cost = costs[side][0]
        shown = f"{cost:.0f} MB" if row.memory else f"{cost * 1000:,.0f} ms"
        return f"{shown}: {costs[side][1] / cost:.2g} of its speed" if row.beside else shown

    ratio = f"{costs[RELEASE][0] / costs['now'][0]:.2f}"
    return [row.title, figure(RELEASE), figure("now"), ratio]


def _costs(name: str, sides: Mapping[str, ProcessPoolExecutor], folder: Path) -> dict[str, list[float]]:
    """By side, the median round of the row's work, and of any that it is beside."""
    row, costs, outputs = ROWS[name], {side: [] for side in sides}, []
    with ExitStack() as cleaning:
        for interpreter in sides.values():
            own = cleaning.enter_context(tempfile.TemporaryDirectory(dir=folder))
            interpreter.submit(_set_up, name, own).result()
            interpreter.submit(_one_round).result()  # Untimed, since it may compile.
        for _ in range(row.rounds):
            for side, interpreter in sides.items():
                seconds, found = interpreter.submit(_one_round).result()
                costs[side].append(found if row.memory else seconds)
                outputs += [] if row.memory else found
    agree(all(_same(outputs[0], output, row.tolerance) for output in outputs), row.title)
    return {side: list(map(Timing, zip(*rounds, strict=True))) for side, rounds in costs.items()}


def _same(first: Any, second: Any, tolerance: float) -> bool:
    return first == second if isinstance(first, str) else np.allclose(first, second, rtol=1e-10, atol=tolerance)


def unpacked_release() -> Path:
    """It stays in `build/`, so that its kernels are compiled only once."""
    if not (folder := ROOT / "build" / RELEASE).exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    return folder / "src"


@contextmanager
def _interpreter(source: Path) -> Iterator[ProcessPoolExecutor]:
    """A process of one thread, which imports snugbatch from `source`, as do the commands that it runs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        environment = {**ONE_THREAD, "PYTHONPATH": str(source), "PYTHONDONTWRITEBYTECODE": ""}
        with mock.patch.object(sys, "path", [str(source), *sys.path]), mock.patch.dict(os.environ, environment):
            agree(pool.submit(_package).result().is_relative_to(source), f"snugbatch is not the one in {source}")
        yield pool


# In the interpreters

_works: list[work.Work] = []


def _package() -> Path:
    return Path(sb.__file__)


def _set_up(name: str, folder: str) -> None:
    warnings.simplefilter("ignore", sb.DataWarning)
    os.chdir(folder)
    _works[:] = [make() for make in (ROWS[name].work, ROWS[name].beside) if make]


def _one_round() -> tuple[list[float], list[Any]]:
    seconds, outputs = [], []
    for each in _works:
        gc.collect()
        start = _cpu_seconds()
        result = each.run()
        seconds.append(_cpu_seconds() - start)
        outputs.append(each.output(result))
    return seconds, outputs


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


if __name__ == "__main__":
    run({"released": released}, rows=ROWS)
