"""What each of two ranks does for test_deepspeed.py."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import deepspeed
import torch
from accelerate import DistributedType, PartialState
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import distributed

from snugbatch.integrations.lightning import DataModule
from tests.integrations import lit, sharded
from tests.integrations.tiny import weights

STAGES = (2, 3)


def gathered(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return weights(model).clone()


def config(stage):
    return {"zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True, "gradient_clipping": 0}


def under_trainer(store, folder, stage):
    filled_in = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    options = {"use_cpu": False, "deepspeed": config(stage) | filled_in}
    # Accelerate leaves DeepSpeed out under `use_cpu`, and without it finds no ranks but those of GPUs.
    with patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU)):
        return sharded.under_trainer(store, "packed", folder, gathered, **options)


class OnTheCpu(DeepSpeedStrategy):
    """Without Lightning's demand for a GPU."""

    setup_environment = DDPStrategy.setup_environment

    @property
    def root_device(self):
        return torch.device("cpu", self.local_rank)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def under_lightning(store, folder, stage, reduction):
    def run(checkpoint):
        module = lit.Module(sharded.model_for("packed"))
        data = DataModule(*sharded.loaders_for(store, "packed"), loss_reduction=reduction)
        strategy = OnTheCpu(config=config(stage) | {"train_micro_batch_size_per_gpu": 1})
        savers = [] if checkpoint else [lit.saver(folder, every_n_train_steps=1)]
        trainer = lit.trainer(folder, savers, max_steps=sharded.UPDATES, devices=2, strategy=strategy)
        trainer.fit(module, data, ckpt_path=checkpoint, weights_only=False)
        return gathered(module), trainer, module, data

    unbroken, trainer, module, data = run(None)
    [metrics] = trainer.validate(module, data, verbose=False)
    return {"unbroken": unbroken, "eval_loss": metrics["val_loss"], "resumed": run(folder / "step=1.ckpt")[0]}


def main(store, folder):
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"  # as `accelerate launch` sets it
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    results = {}
    for stage in STAGES:
        for reduction in (None, "tokens"):
            name = f"lightning-{reduction}-{stage}"
            results[name] = under_lightning(store, folder / name, stage, reduction)
    for stage in STAGES:
        results[f"trainer-{stage}"] = under_trainer(store, folder / f"trainer-{stage}", stage)
    torch.save(results, folder / f"rank{distributed.get_rank()}.pt")
    distributed.barrier()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
