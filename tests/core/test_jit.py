import os
import subprocess
import sys

import pytest

KERNEL = """
from parts import FACTOR, offset
from snugbatch.core.jit import kernel

@kernel
def compute(x):
    return FACTOR * offset(x)

print(compute(1), len(compute.stats.cache_hits))
"""
PARTS = "from snugbatch.core.jit import subroutine\nFACTOR = 2\n@subroutine\ndef offset(x):\n    return x + {}\n"


@pytest.fixture
def run(tmp_path):
    def run(added, **variables):
        (tmp_path / "parts.py").write_text(PARTS.format(added))
        environment = {**os.environ, **variables, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-B", tmp_path / "main.py"], env=environment, text=True).split()

    (tmp_path / "main.py").write_text(KERNEL)
    return run


def test_a_cached_kernel_is_not_used_once_its_subroutine_in_another_file_has_changed(run):
    assert [run(1), run(1), run(2)] == [["4", "0"], ["4", "1"], ["6", "0"]]


@pytest.mark.parametrize(("suffix", "kept"), [("nbc", 0), ("nbi", 100)])
def test_a_damaged_cache_is_made_anew(run, suffix, kept, tmp_path):
    run(1)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:kept])
    assert [run(1), run(1)] == [["4", "0"], ["4", "1"]]


def test_a_full_cache_is_done_without_and_leaves_no_index_to_older_code(run, tmp_path):
    run(1)
    room_for_the_index_alone = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"
    switchable = f"import os\nif 'FULL' in os.environ:\n    {room_for_the_index_alone}\n"
    # The kernel keeps its line, and so the names of its files.
    edited = f"exec({switchable!r})" + KERNEL.replace("FACTOR * ", "10 * FACTOR * ")
    (tmp_path / "main.py").write_text(edited)
    assert [run(1, FULL="1"), run(1), run(1)] == [["40", "0"], ["40", "0"], ["40", "1"]]


FORK_WHILE_COMPILING = """
import os, signal, threading, time
from numba.core.compiler_lock import global_compiler_lock
from snugbatch.core.jit import kernel

def compile_slowly():
    with global_compiler_lock:
        compiling.set()
        time.sleep(0.5)

@kernel
def double(x):
    return 2 * x

compiling = threading.Event()
threading.Thread(target=compile_slowly).start()
compiling.wait()
if os.fork():
    os.wait()
else:
    signal.alarm(60)
    print(double(2))
"""


def test_a_child_that_is_forked_while_a_thread_compiles_can_compile(run, tmp_path):
    (tmp_path / "main.py").write_text(FORK_WHILE_COMPILING)
    assert run(1) == ["4"]


def test_bounds_are_checked_when_numba_is_asked_to(run, tmp_path):
    (tmp_path / "main.py").write_text(
        "import numpy as np\nfrom snugbatch.core.jit import kernel\n"
        "@kernel\ndef third(values):\n    return values[2]\n"
        "try:\n    print(third(np.arange(3)[:2]))\nexcept IndexError:\n    print('refused')"
    )
    assert run(1, NUMBA_BOUNDSCHECK="1") == ["refused"]
