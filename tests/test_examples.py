"""Each example runs as a user would run it, and its model learns."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
import torch

from tests.integrations.torchrun import torchrun

EXAMPLES = Path(__file__).parents[1] / "examples"
ON_ONE_PROCESS = sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"toy_data", "torchrun_loop", "jax_loop"})


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    def run(name):
        monkeypatch.setattr(sys, "argv", [name])
        torch.manual_seed(0)
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    return run


def assert_learns(output):
    losses = [float(loss) for loss in re.findall(r"^epoch .*: loss (\S+)$", output, re.MULTILINE)]
    third = len(losses) // 3
    assert third, output
    assert mean(losses[-third:]) < 0.9 * mean(losses[:third]), output


@pytest.mark.parametrize("name", ON_ONE_PROCESS)
def test_on_one_process(run, name):
    assert_learns(run(name))


def test_jax_compiles_its_step_once():
    # In a process of its own, since JAX's threads would make later forks unsafe. On the CPU it looks for no cloud TPU.
    command, environment = [sys.executable, EXAMPLES / "jax_loop.py"], os.environ | {"JAX_PLATFORMS": "cpu"}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert_learns(output)
    assert output.count("compiling for") == 1


def test_under_torchrun():
    assert_learns(torchrun(EXAMPLES / "torchrun_loop.py"))
