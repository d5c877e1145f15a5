"""Two updates of a model whose weights are sharded over two CPU ranks, and what one process makes of them.

Accelerate allows FSDP only on GPUs, so its state is told otherwise. The weights are then really sharded.
"""

import os
from contextlib import contextmanager
from itertools import islice
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch import distributed
from torch.distributed.fsdp import fully_shard

import snugbatch as sb
from snugbatch.integrations.torch import updates
from snugbatch.integrations.transformers import Trainer, check_packing, use_packed_attention
from tests.integrations.losses import relative_error
from tests.integrations.tiny import arguments, one_at_a_time, tiny_model, train_one_at_a_time, updates_of, weights

#: For each case, the options of the data, its strategy, and the model's attention.
CASES = {
    "packed": ({}, sb.Packed(32), None),
    "padded": ({}, sb.Padded(40), None),
    "shared": ({}, sb.Packed(32, share=True), None),
}
UPDATES, ACCUMULATION, HELD_OUT = 2, 4, range(7)


def model_for(case):
    return tiny_model(attention=CASES[case][2])


def loaders_for(store, case, **options):
    data, strategy = sb.Tokens(store, **CASES[case][0]), CASES[case][1]
    return (
        sb.Loader(data, strategy, accumulation=ACCUMULATION, tensors="torch", **options),
        sb.Loader(data.select(HELD_OUT), strategy, shuffle=False, tensors="torch", **options),
    )


def assert_as_in_one_process(outcome, store, case):
    """The error is relative to how far the weights have moved, which is far less than their size."""
    model, plan = model_for(case), loaders_for(store, case, world_size=2)[0].plan
    before = weights(model)
    train_one_at_a_time(model, islice(updates_of(plan), UPDATES))
    errors = {"eval_loss": abs(outcome["eval_loss"] / one_at_a_time(model, HELD_OUT).item() - 1)}
    for run in ("unbroken", "resumed"):
        errors[run] = relative_error((outcome[run] - before).numpy(), (weights(model) - before).numpy())
    assert max(errors.values()) <= 1e-5, errors


def _gathered(model):
    return torch.cat([weight.full_tensor().detach().flatten() for weight in model.parameters()])


def _sharded(model, layers):
    for module in (*layers, model):
        fully_shard(module)
    return model


def _plain_loop(store, case, folder):
    def run(*, resumes):
        model, (loader, held_out) = model_for(case), loaders_for(store, case)
        if loader.strategy.shares:
            use_packed_attention(model)
        assert check_packing(_sharded(model, model.model.layers), loader)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if resumes:
            dcp.load({"model": model, "loader": loader}, checkpoint_id=folder)
        for update in islice(updates(loader, loss_reduction="tokens"), UPDATES - resumes):
            for batch, weight in update:
                (model(**batch).loss * weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            if loader.step == ACCUMULATION:
                dcp.save({"model": model, "loader": loader}, checkpoint_id=folder)
        return _gathered(model), model, held_out

    unbroken, model, held_out = run(resumes=False)
    sums = torch.zeros(2)
    with torch.no_grad():
        for batch in held_out:
            sums += torch.stack([model(**batch).loss * batch["num_items_in_batch"], batch["labels"].ne(-100).sum()])
    distributed.all_reduce(sums)
    return {"unbroken": unbroken, "resumed": run(resumes=True)[0], "eval_loss": float(sums[0] / sums[1])}


def under_trainer(store, case, folder, gathered, **changes):
    models = [model_for(case) for _ in range(2)]  # Made after ZeRO-3's arguments, they would get other weights.

    def run(checkpoint):
        AcceleratorState._reset_state(reset_partial_state=True)
        options = {"max_steps": UPDATES, "gradient_accumulation_steps": ACCUMULATION}
        args = arguments(folder, **options, save_strategy="steps", save_steps=1, **changes)
        train_loader, eval_loader = loaders_for(store, case)
        trainer = Trainer(models.pop(), args, train_loader=train_loader, eval_loader=eval_loader)
        trainer.train(checkpoint)
        return gathered(trainer.model), trainer

    unbroken, trainer = run(None)
    eval_loss = trainer.evaluate()["eval_loss"]
    return {"unbroken": unbroken, "eval_loss": eval_loss, "resumed": run(str(folder / "checkpoint-1"))[0]}


@contextmanager
def _fsdp_on_the_cpu():
    initialise = AcceleratorState.__init__

    def with_plugin(state, *args, fsdp_plugin=None, **options):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    with patch.object(AcceleratorState, "__init__", with_plugin), patch.dict(os.environ):
        yield
    AcceleratorState._reset_state()


def _after_a_failing_check():
    """Gives whether each weight has a gradient, after a check in which a forward pass has raised."""
    model = tiny_model("bloom")
    _sharded(model, model.transformer.h)
    with pytest.warns(UserWarning, match="does not keep packed documents apart"):
        check_packing(model)
    parameters, ids = list(model.parameters()), torch.arange(8)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    return [weight.grad is not None for weight in parameters]


def with_fsdp(store, folder):
    results = {("loop", case): _plain_loop(store, case, folder / f"loop-{case}") for case in CASES}
    results["failing check"] = _after_a_failing_check()
    with _fsdp_on_the_cpu():
        for case in CASES:
            options = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
            results["trainer", case] = under_trainer(store, case, folder / case, _gathered, **options)
    return results
