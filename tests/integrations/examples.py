"""Where the examples are, and how to tell from its output that one learns."""

import re
from pathlib import Path
from statistics import mean

EXAMPLES = Path(__file__).parents[2] / "examples"


def assert_learns(output):
    losses = [float(loss) for loss in re.findall(r"^epoch .*: loss (\S+)$", output, re.MULTILINE)]
    third = len(losses) // 3
    assert third, output
    assert mean(losses[-third:]) < 0.9 * mean(losses[:third]), output
