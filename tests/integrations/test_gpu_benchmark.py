import math

import pytest

from benchmarks import gpu


@pytest.mark.parametrize(("measure", "runs"), [(gpu.measure, 6), (gpu.measure_sharing, 5)])
def test_it_runs_on_the_cpu_and_its_losses_agree(measure, runs):
    sizes = ["--tokens", "64", "--width", "16", "--layers", "1", "--steps", "3"]
    table = measure(gpu.options_from([*sizes, "--device", "cpu", "--attention", "sdpa"]))
    assert [float(row[-1]) for row in table.rows] == pytest.approx([math.log(gpu.VOCABULARY)] * runs, rel=0.01)
