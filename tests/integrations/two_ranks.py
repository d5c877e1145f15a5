"""What each of two ranks does for test_two_ranks.py. One launch serves all its tests, since a launch is slow."""

import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import lightning
import torch
from accelerate import Accelerator
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import snugbatch as sb
from snugbatch.integrations.transformers import Trainer
from tests.integrations import lit, parallel, sharded, sharing
from tests.integrations.examples import EXAMPLES
from tests.integrations.losses import CUTS, LOSSES, planned_outcome
from tests.integrations.tiny import arguments, logged, tiny_model, weights

# The samples divide evenly under neither, and with three of them some batches hold nothing but a filler.
CASES = {"packed": (sb.Packed(32, rows=2), 37), "padded": (sb.Padded(48), 37), "few": (sb.Padded(48), 3)}
KILLED_AT = 3


def loader_for(store, case, **options):
    strategy, samples = CASES[case]
    return sb.Loader(sb.Tokens(store).select(range(samples)), strategy, accumulation=2, tensors="torch", **options)


class Recording(Trainer):
    """Notes which samples it trains on."""

    def __init__(self, store, folder, **changes):
        self.seen = []
        loader = sb.Loader(sb.Tokens(store, extras=["indices"]), sb.Padded(48))
        super().__init__(tiny_model(), arguments(folder, num_train_epochs=2, **changes), train_loader=loader)

    def training_step(self, model, inputs, *args, **kwargs):
        self.seen += inputs["indices"][inputs["labels"].ne(-100).any(1)].tolist()
        return super().training_step(model, inputs, *args, **kwargs)


def descend(model, optimizer, loader, backward):
    for batch in loader:
        backward(model(**batch).loss)
        if loader.step % loader.accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def plain_loop(store, case):
    model = DistributedDataParallel(tiny_model())
    return descend(model, torch.optim.SGD(model.parameters(), lr=0.1), loader_for(store, case), torch.Tensor.backward)


def with_accelerate(store, folder):
    accelerator, model = Accelerator(cpu=True), tiny_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader_for(store, "packed"))
    accelerator.register_for_checkpointing(loader)
    accelerator.save_state(folder)
    trained = descend(model, optimizer, loader, accelerator.backward)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    return trained, loader.epoch


def with_trainer(store, case, folder):
    def count_targets(prediction):
        return {"targets": int((prediction.label_ids[:, 1:] != -100).sum()), "rows": len(prediction.label_ids)}

    trainer = Trainer(
        tiny_model(),
        arguments(folder, gradient_accumulation_steps=2),
        train_loader=loader_for(store, case),
        eval_loader=loader_for(store, case, shuffle=False),
        compute_metrics=count_targets,
    )
    trainer.train()
    return weights(trainer.model), logged(trainer), trainer.evaluate()


def example():
    """Gives what it prints. The process group that it starts is kept for the rest."""
    sys.path.append(str(EXAMPLES))
    with (
        patch("sys.argv", [""]),
        patch.object(distributed, "destroy_process_group"),
        redirect_stdout(StringIO()) as out,
    ):
        runpy.run_path(str(EXAMPLES / "torchrun_loop.py"), run_name="__main__")
    return out.getvalue()


class Kill(lightning.Callback):
    def on_before_optimizer_step(self, trainer, *rest):
        if trainer.global_step == KILLED_AT:
            distributed.barrier()
            signal.raise_signal(signal.SIGKILL)


def lightning_run(store, folder, **options):
    return lit.fit(store, folder, accumulation=1, devices=2, strategy="ddp", **options)


def killed_lightning_run(store, folder):
    """In two processes of their own, with a process group of their own. Gives the exit code."""

    def run():
        ranks = {"rank": int(os.environ["RANK"]), "world_size": 2}
        distributed.init_process_group("gloo", init_method=(folder.parent / "rendezvous").as_uri(), **ranks)
        lightning_run(store, folder, callbacks=[lit.saver(folder, every_n_train_steps=1), Kill()])

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    return process.exitcode


def main(store, stores, folder):
    exit_code = killed_lightning_run(store, folder / "killed")
    results = {"example": example(), "plain": {case: plain_loop(store, case) for case in CASES}}
    results["accelerate"] = with_accelerate(store, folder / "accelerate")
    results["trainer"] = {case: with_trainer(store, case, folder / case) for case in CASES}
    resumed = Recording(store, folder / "resumed", save_strategy="steps", save_steps=3)
    resumed.train(resume_from_checkpoint=str(folder / "one-rank/checkpoint-3"))
    results["resumed"] = resumed.seen, resumed.state.epoch
    results["losses"] = {
        (name, cut): planned_outcome(name, cut, stores, folder / "losses", ranks=2) for name in LOSSES for cut in CUTS
    }
    results["sharing"] = {case: sharing.planned(*case, stores, folder / "sharing", ranks=2) for case in sharing.CASES}
    runs = [lightning_run(store, folder, checkpoint=at) for at in (None, folder / f"killed/step={KILLED_AT}.ckpt")]
    results["lightning"] = exit_code, *((run.seen, weights(run)) for run in runs)
    results["tensor"] = parallel.with_tensor_parallelism(store, folder / "tensor")
    results["context"] = parallel.with_context_parallelism(store, folder / "context")
    results["fsdp"] = sharded.with_fsdp(store, folder / "fsdp")
    torch.save(results, folder / f"rank{distributed.get_rank()}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
