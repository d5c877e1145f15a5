import os
import subprocess
import sys

KERNEL = """
from parts import FACTOR, offset
from snugbatch.core.jit import kernel

@kernel
def compute(x):
    return FACTOR * offset(x)

print(compute(1), len(compute.stats.cache_hits))
"""
PARTS = "from snugbatch.core.jit import subroutine\nFACTOR = 2\n@subroutine\ndef offset(x):\n    return x + {}\n"


def test_a_cached_kernel_is_not_used_once_its_subroutine_in_another_file_has_changed(tmp_path):
    def run(added):
        (tmp_path / "parts.py").write_text(PARTS.format(added))
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-B", tmp_path / "main.py"], env=environment, text=True).split()

    (tmp_path / "main.py").write_text(KERNEL)
    assert [run(1), run(1), run(2)] == [["4", "0"], ["4", "1"], ["6", "0"]]
