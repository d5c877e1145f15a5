import os
import subprocess
import sys

import numpy as np
import pytest

from snugbatch.core.jit import kernel
from snugbatch.core.jit.compiler import CAN_SHORTEN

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


def test_a_cached_kernel_does_not_wait_for_numbas_extensions(run, tmp_path):
    (tmp_path / "extension.py").write_text("def init():\n    print('extended')")
    (installed := tmp_path / "extension-1.dist-info").mkdir()
    (installed / "entry_points.txt").write_text("[numba_extensions]\ninit = extension:init")
    (tmp_path / "main.py").write_text(KERNEL + "import numba\nnumba.njit(lambda: 0)()")
    run(1)
    assert run(1) == ["4", "1", "extended"]


WITHOUT_HOOKS = """
import numba.core.caching, numba.core.codegen, numba.core.compiler_lock, numba.core.cpu, numba.core.runtime

moved = [
    (numba.core.caching.Cache, "_index_key"),
    (numba.core.codegen.CPUCodeLibrary, "_optimize_final_module"),
    (numba.core.compiler_lock, "global_compiler_lock"),
    (numba.core.cpu, "CPUTargetOptions"),
    (numba.core.runtime, "rtsys"),
]
before = [getattr(*place) for place in moved]
for place in moved:
    delattr(*place)
import snugbatch.core.jit
for place, value in zip(moved, before):  # Numba itself would know where they went.
    setattr(*place, value)

import snugbatch as sb

@snugbatch.core.jit.kernel
def first(values):
    return values[0]

data = sb.wrap(range(4), [1] * 4, lambda samples, plan: {"sum": sum(samples)})
loader = sb.Loader(data, sb.Padded(batch_size=2), workers=1, worker_type="process", start_method="fork")
print(sum(batch["sum"] for batch in loader), first(data.sizes().ravel()))
"""


def test_the_library_works_without_numbas_private_parts(run, tmp_path):
    (tmp_path / "main.py").write_text(WITHOUT_HOOKS)
    assert run(1) == ["6", "1"]
    assert not list(tmp_path.rglob("*.nbi"))


def test_this_numba_has_all_that_the_short_compiler_needs():
    assert CAN_SHORTEN


def _move(source, target, signed, unsigned):
    for i in range(len(signed)):
        target[signed[i], unsigned[i], -1] = source[unsigned[i], signed[i]]
        target[0][1][signed[i]] = source[-2][unsigned[i]]


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        (np.arange(-9, 11, dtype=np.int8).reshape(4, 5), np.int64),
        (np.arange(236, 256, dtype=np.uint8).reshape(4, 5), np.float32),
        (np.arange(20).reshape(4, 5) % 3 == 0, np.int32),
        (np.arange(20).reshape(5, 4).T % 3, np.bool_),
    ],
)
def test_items_are_read_and_written_as_numpy_does(source, dtype):
    signed, unsigned = np.array([0, -1, 2, -5, 3], np.int8), np.array([3, 0, 1, 2, 2], np.uint64)
    found, wanted = np.zeros((2, 5, 4, 6), dtype)
    kernel(_move)(source, found, signed, unsigned)
    _move(source, wanted, signed, unsigned)
    assert wanted.any()
    assert (found == wanted).all()


def test_bounds_are_checked_when_numba_is_asked_to(run, tmp_path):
    (tmp_path / "main.py").write_text(
        "import numpy as np\nfrom snugbatch.core.jit import kernel\n"
        "@kernel\ndef third(values):\n    return values[2]\n"
        "try:\n    print(third(np.arange(3)[:2]))\nexcept IndexError:\n    print('refused')"
    )
    assert run(1, NUMBA_BOUNDSCHECK="1") == ["refused"]
