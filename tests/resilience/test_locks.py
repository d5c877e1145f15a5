"""Ranks that all call `build`, under each launcher and on file systems whose locks differ."""

import errno
import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import snugbatch as sb
from snugbatch.building import locks

FLOCK = fcntl.flock


def flock_on_nfs(descriptor, operation):
    FLOCK(descriptor, operation)
    if os.fstat(descriptor).st_nlink == 0:
        raise OSError(errno.ESTALE, "Stale file handle")


def no_flock(number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    return flock


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1)
    (tmp_path / "ids.jsonl").write_text("[1, 2]\n[3]\n")
    return lambda: sb.Tokens.build(tmp_path / "ids.jsonl", tmp_path / "store", jobs=1)


@pytest.mark.parametrize(
    ("variable", "flock"),
    [
        ("SLURM_STEP_NUM_TASKS", FLOCK),
        ("OMPI_COMM_WORLD_SIZE", flock_on_nfs),
        ("PMI_SIZE", no_flock(errno.ENOSYS)),
        ("WORLD_SIZE", no_flock(errno.ENOLCK)),
    ],
)
def test_one_rank_builds_and_all_open_the_store(variable, flock, build, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, "3")
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 10)
    with ThreadPoolExecutor() as pool:
        with locks.locked(tmp_path / "store"):
            ranks = [pool.submit(build) for _ in range(3)]
            assert not wait(ranks, timeout=0.3).done
        assert sorted(rank.result().built.unchanged for rank in ranks) == [False, True, True]
    assert not list((tmp_path / "store").glob(".*"))


@pytest.mark.parametrize("flock", [FLOCK, no_flock(errno.ENOSYS)])
def test_a_batch_script_is_not_a_rank_and_is_told_of_another_build(flock, build, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "3")
    monkeypatch.setattr(fcntl, "flock", flock)
    with locks.locked(tmp_path / "store"), pytest.raises(BlockingIOError, match="another build is writing"):
        build()


DIES_ON_ANOTHER_MACHINE = """
import errno, fcntl, os, pathlib, socket, sys
from snugbatch.building import locks

def flock(*_):
    raise OSError(errno.ENOSYS, "")

fcntl.flock, socket.gethostname, locks._LEASE_SECONDS = flock, lambda: "elsewhere", 1
with locks.locked(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""


def test_without_flock_the_lease_of_a_dead_build_lapses(build, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-c", DIES_ON_ANOTHER_MACHINE, tmp_path / "store"], check=True)
    assert b"elsewhere" in (tmp_path / "store/.snugbatch.lease").read_bytes()
    monkeypatch.setattr(fcntl, "flock", no_flock(errno.ENOSYS))
    assert len(build()) == 2
