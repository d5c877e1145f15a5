"""Full disks, read-only folders, and where compiled kernels go."""

import errno
import mmap
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import snugbatch as sb
from snugbatch.core.randomness import permutation, stream_key
from tests.resilience.corpora import stored_bytes
from tests.resilience.mounts import small_disk

SHUFFLE = "from snugbatch.core.randomness import *; print(permutation(stream_key(0, 0, ''), 9).tolist())"
SHUFFLED = f"{permutation(stream_key(0, 0, ''), 9).tolist()}\n"


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as mounted:
        yield mounted


@pytest.mark.parametrize("pages_left", [0, 1])
def test_a_full_disk_is_named_and_spares_the_old_store(kind, disk, pages_left):
    out = kind.old_store(disk.path / "store")
    disk.fill(leave=pages_left * mmap.PAGESIZE)
    with pytest.raises(OSError, match=f"No space left on device: '{out}") as caught:
        kind.build_new(out, overwrite=True)
    assert caught.value.errno == errno.ENOSPC
    assert kind.found_in(out) == "old"
    disk.free()
    kind.build_new(out, overwrite=True)
    assert stored_bytes(out) == kind.new.files


def test_a_full_disk_in_a_worker_is_one_line_on_the_command_line(tokens, disk, cli, monkeypatch):
    monkeypatch.setattr("snugbatch.engines.tasks.SMALL_INPUT_BYTES", 0)
    disk.fill(leave=0)
    ran = cli("build", "tokens", tokens.new.inputs, "-o", disk.path / "store", "--tokenizer", "bytes", "--jobs", 2)
    assert (ran.status, ran.err) == (1, f"error: {disk.path / 'store'}: No space left on device\n")


def test_a_read_only_folder_can_be_read_and_found_up_to_date_but_not_built_into(kind, disk):
    out = kind.old_store(disk.path / "store")
    disk.make_read_only()
    with pytest.raises(OSError, match=r"cannot write a store here \(Read-only file system\)"):
        kind.build_new(out, overwrite=True)
    with pytest.raises(OSError, match=f"Read-only file system.*{disk.path / 'other'}"):
        kind.build_new(disk.path / "other")
    assert kind.corpus.build(kind.old.inputs, out).built.unchanged
    assert kind.found_in(out) == "old"


def test_a_read_only_install_with_no_home_still_compiles(disk):
    package = Path(sb.__file__).parent
    shutil.copytree(package, disk.path / "snugbatch", ignore=shutil.ignore_patterns("__pycache__"))
    disk.make_read_only()
    script = f"from snugbatch import *; import snugbatch; print(snugbatch.__file__); {SHUFFLE}"
    environment = {"PYTHONPATH": disk.path, "HOME": disk.path}
    printed = subprocess.check_output([sys.executable, "-P", "-c", script], env=environment, text=True)
    assert printed == f"{disk.path}/snugbatch/__init__.py\n{SHUFFLED}"


def test_many_processes_may_compile_into_one_cache_at_once(tmp_path):
    ranks = f"""
import multiprocessing, snugbatch.core.randomness
barrier = multiprocessing.Barrier(4)
def rank():
    barrier.wait()
    exec({SHUFFLE!r})
ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(4)]
[rank.start() for rank in ranks], [rank.join() for rank in ranks]
{SHUFFLE}
print(sum(snugbatch.core.randomness._shuffle.stats.cache_hits.values()))
"""
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), "PYTHONUNBUFFERED": ""}
    assert subprocess.check_output([sys.executable, "-c", ranks], env=environment, text=True) == SHUFFLED * 5 + "1\n"
