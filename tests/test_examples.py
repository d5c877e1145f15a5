"""Each example runs as a user would run it, and its model learns."""

import os
import runpy
import subprocess
import sys

import pytest
import torch

from tests.integrations.examples import EXAMPLES, assert_learns

# test_two_ranks.py runs torchrun_loop.py, so that one launch serves both. tests/streaming runs pretraining.py.
ON_ONE_PROCESS = sorted(
    {path.stem for path in EXAMPLES.glob("*.py")} - {"toy_data", "torchrun_loop", "jax_loop", "pretraining", "encoders"}
)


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


@pytest.mark.parametrize("name", ON_ONE_PROCESS)
def test_on_one_process(run, name):
    assert_learns(run(name))


def test_each_encoder_learns_and_goes_on_where_it_stopped(run):
    lines = run("encoders").splitlines()
    assert [line.split()[1] for line in lines] == ["0", "1", "2"] * 3
    for start in (0, 3, 6):
        assert_learns("\n".join(lines[start : start + 3]))


def test_jax_compiles_its_step_once():
    # In a process of its own, since JAX's threads would make later forks unsafe. On the CPU it looks for no cloud TPU.
    command = [sys.executable, EXAMPLES / "jax_loop.py"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert_learns(output)
    assert output.count("compiling for") == 1
