"""DeepSpeed's ZeRO on two CPU ranks. It compiles a kernel on its first run, and so needs a C++ compiler.

pip install --no-deps --target build/deepspeed deepspeed einops hjson msgpack ninja psutil py-cpuinfo
PATH=$PWD/build/deepspeed/bin:$PATH PYTHONPATH=build/deepspeed pytest tests/integrations/test_deepspeed.py
"""

import pytest
import torch

from tests.integrations import sharded
from tests.integrations.torchrun import torchrun


@pytest.fixture(scope="module")
def ranks(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        torchrun("tests.integrations.zero", store, folder)
    return [torch.load(folder / f"rank{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("driver", ["trainer", "lightning-None", "lightning-tokens"])
def test_zero_learns_evaluates_and_resumes_as_one_process_does(store, ranks, driver, stage):
    for results in ranks:
        sharded.assert_as_in_one_process(results[f"{driver}-{stage}"], store, "packed")
