import subprocess
import sys

PROGRAM = """
import sys
import numpy as np
from numba.core.dispatcher import Dispatcher
import snugbatch as sb

def kernels_ready():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("snugbatch.")]
    kernels = (value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher))
    return {(kernel.__name__, str(types)) for kernel in kernels for types in kernel.signatures}

random = np.random.default_rng(0)
for first, later in (
    (sb.Padded(4096), [sb.Padded(4096), sb.Padded(batch_size=7, tail="fill", multiple_of=8, balance=True)]),
    (sb.Packed(4096), [sb.Packed(4096), sb.Packed(1024, rows=2, overlong="split", multiple_of=8, balance=True)]),
):
    sb.plan([5, 5], first)
    ready = kernels_ready()
    for step in range(40):
        lengths = random.integers(*np.sort(random.integers(1, 4096, 2)), random.integers(1, 600), endpoint=True)
        ranks = {"world_size": int(random.integers(1, 9)), "accumulation": int(random.integers(1, 4))}
        sb.plan(lengths, later[step % 2], seed=step, shuffle=step % 3 > 0, **ranks).stats.idle_at(24_576)
    assert kernels_ready() == ready, kernels_ready() - ready
assert "_simplex" in dict(ready)
"""


def test_after_a_first_small_plan_no_other_needs_a_new_kernel():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
