"""A Stream goes wherever a Loader goes."""

import pytest
import torch
from accelerate import Accelerator

import snugbatch as sb
from snugbatch.integrations.lightning import DataModule
from snugbatch.integrations.torch import updates
from snugbatch.integrations.transformers import Trainer
from tests.integrations import lit
from tests.integrations.tiny import arguments, assert_close, logged, tiny_model, train_one_at_a_time, weights

UPDATES = 5


def stream_of(store, **options):
    data, even = sb.Tokens(store), {"first": 1, "second": 1}
    phases = [sb.Phase(2, sb.Padded(48), weights=even), sb.Phase(3, sb.Packed(32, rows=2), weights=even)]
    sources = {"first": data.select(range(20)), "second": data.select(range(20, 37))}
    return sb.Stream(sources, phases, **{"accumulation": 2} | options)


@pytest.fixture(scope="module")
def expected(store):
    """The losses and the weights of a plain run on one sample at a time."""
    model, stream = tiny_model(), stream_of(store)
    pieces = map(stream.samples_at, range(UPDATES))
    samples = [[sample + 20 * (source == "second") for source, sample, *_ in update] for update in pieces]
    return train_one_at_a_time(model, samples), weights(model)


def test_under_trainer_with_a_resume(store, tmp_path, expected):
    for checkpoint in (None, "checkpoint-1", "checkpoint-3"):
        args = arguments(tmp_path, gradient_accumulation_steps=2, save_strategy="steps", save_steps=1)
        trainer = Trainer(tiny_model(), args, train_loader=stream_of(store, accumulation=1))
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        assert_close(logged(trainer), expected[0])
        assert_close(weights(trainer.model), expected[1])
        assert (trainer.state.epoch, trainer.state.max_steps) == (1, UPDATES)


def test_trainer_checks_a_stream_before_the_first_step(store, tmp_path):
    with pytest.raises(ValueError, match="BloomForCausalLM does not keep packed documents apart"):
        Trainer(tiny_model("bloom"), arguments(tmp_path), train_loader=stream_of(store)).train()
    with pytest.raises(ValueError, match="phases end after 5 updates of this run, which is too few for max_steps=6"):
        Trainer(tiny_model(), arguments(tmp_path, max_steps=6), train_loader=stream_of(store)).train()
    with pytest.raises(TypeError, match="eval_loader must be a snugbatch Loader, not"):
        Trainer(tiny_model(), arguments(tmp_path), eval_loader=stream_of(store))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("reduction", "limit"), [(None, 1.0), ("tokens", 4)])
def test_under_lightning_with_a_resume(store, tmp_path, expected, reduction, limit):
    for step in (None, 1, 2, 3, UPDATES):
        module, data = lit.Module(tiny_model()), DataModule(stream_of(store), loss_reduction=reduction)
        saver = [] if step else [lit.saver(tmp_path, every_n_train_steps=1)]
        trainer = lit.trainer(tmp_path, saver, max_epochs=-1, limit_train_batches=limit)
        trainer.fit(module, data, ckpt_path=step and tmp_path / f"step={step}.ckpt")
        assert trainer.global_step == UPDATES
        assert_close(weights(module), expected[1])


def test_under_accelerate_with_weights_and_a_checkpoint(store, tmp_path, expected):
    accelerator, model = Accelerator(cpu=True), tiny_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, stream = accelerator.prepare(model, optimizer, stream_of(store, tensors="torch"))
    accelerator.register_for_checkpointing(stream)
    for _ in range(2):
        for update in updates(stream, loss_reduction="tokens"):
            for batch, weight in update:
                accelerator.backward(model(**batch).loss * weight)
            optimizer.step()
            optimizer.zero_grad()
            if stream.step == 6:
                accelerator.save_state(tmp_path)
        assert_close(weights(model), expected[1])
        accelerator.load_state(tmp_path)
        assert stream.step == 6
