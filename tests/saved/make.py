"""Writes a release's archive: `PYTHONPATH=CHECKOUT/src python -m tests.saved.make COMMIT`.

CHECKOUT must be at that release's commit. To add a store or a run, name it in `builds.py` or `runs.py` and do this for
each release.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import warnings
from functools import partial
from itertools import islice
from pathlib import Path

import fsspec

import snugbatch as sb
from tests.saved import archives, digests, inputs
from tests.saved.builds import BUILDS, IS_FIRST_RELEASE, build_anew
from tests.saved.runs import HAS_SUBJECTS, RUNS, STORES, UPLOADED, UPLOADS, StreamRun, store


def interrupted(run):
    """A run's state after its first update, and the batches that follow. A loader is in its second epoch."""
    loader = run.start()
    if not isinstance(run, StreamRun):
        loader.set_epoch(1)
    assert len(loader) > loader.accumulation
    running = iter(loader)
    list(islice(running, loader.accumulation))
    return {"state": loader.state_dict(), "batches": digests.batches(running)}


def record(run):
    if isinstance(run, StreamRun):
        return interrupted(run)
    data = run.data()
    found = {"facts": digests.facts(data), "samples": digests.samples(data)}
    return found | interrupted(run) if len(data) else found


def write_stores():
    inputs.write_all()
    for name, build in BUILDS.items():
        (partial(build_anew, name) if HAS_SUBJECTS else build)(STORES / name)
    shutil.rmtree("small")
    if not IS_FIRST_RELEASE:
        inputs.write_token_file()
        store("text").export("megatron", format="megatron")
        for name in UPLOADED:
            url = store(name).upload(f"memory://uploads/{name}").url
            fsspec.filesystem("memory").get(url, str(UPLOADS / name), recursive=True)


def make(release):
    warnings.simplefilter("ignore", sb.DataWarning)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        (folder / "inputs").mkdir()
        with contextlib.chdir(folder / "inputs"):
            write_stores()
            (folder / "runs.json").write_text(json.dumps({name: record(run) for name, run in RUNS.items()}), "utf-8")
        shutil.rmtree(folder / "cache", ignore_errors=True)
        archives.replace_paths(folder, str(folder), archives.ORIGIN)
        archives.pack(folder, release)


if __name__ == "__main__":
    make(sys.argv[1])
