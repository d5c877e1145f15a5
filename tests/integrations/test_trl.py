"""TRL's trainers on preferences. test_losses.py compares their gradients with TRL's own."""

import numpy as np
import pytest
import torch
import trl

import snugbatch as sb
from snugbatch.integrations.transformers import TrainerMixin
from tests.integrations.losses import DPO, LOSSES, reward_model, tokenizer
from tests.integrations.tiny import arguments, assert_close, logged, tiny_model, weights

PADDED = sb.Padded(200)


def make(name, folder, changes=(), **loaders):
    loss = LOSSES[name]
    args = arguments(folder, loss.config, **loss.changes, **dict(changes))
    return loss.ours(loss.model(), args=args, **loss.options(), **loaders)


@pytest.mark.parametrize("name", ["dpo", "reward"])
def test_a_run_evaluates_and_resumes(stores, tmp_path, name):
    def run(checkpoint=None):
        data, changes = sb.Preferences(stores / "preferences"), {"save_strategy": "steps", "save_steps": 2}
        loaders = {"train_loader": sb.Loader(data, PADDED), "eval_loader": sb.Loader(data, PADDED, shuffle=False)}
        trainer = make(name, tmp_path, changes | {"eval_strategy": "epoch"}, **loaders)
        trainer.train(checkpoint)
        return trainer

    unbroken, resumed = run(), run(str(tmp_path / "checkpoint-2"))
    assert unbroken.state.global_step > 2
    assert torch.equal(weights(resumed.model), weights(unbroken.model))
    assert logged(resumed, "eval_loss") == logged(unbroken, "eval_loss") != []


def test_rewards_come_as_from_one_batch(stores, tmp_path):
    data, model = sb.Preferences(stores / "preferences"), reward_model()
    loader = sb.Loader(data, sb.Padded(batch_size=4, tail="fill"), shuffle=False)
    rewards = make("reward", tmp_path, eval_loader=loader).predict(loader).predictions
    alone = [model(torch.tensor(pair[side])[None]).logits.item() for side in ("chosen", "rejected") for pair in data]
    assert_close(np.ravel(rewards), alone)


def test_what_cannot_work_is_refused_by_name(stores, tmp_path):
    pairs, tokens = (sb.Loader(sb.open_store(stores / name), PADDED) for name in ("preferences", "causal"))
    for name in ("GRPOTrainer", "KTOTrainer"):
        with pytest.raises(TypeError, match=f"TRL's {name} makes batches of its own kind"):
            type("Mine", (TrainerMixin, getattr(trl, name)), {})(tiny_model(), train_loader=pairs)
    with pytest.raises(ValueError, match=r"RewardTrainer compares pairs of answers; give it sb\.Preferences"):
        make("reward", tmp_path, train_loader=tokens).train()
    sft, args = type("Mine", (TrainerMixin, trl.SFTTrainer), {}), arguments(tmp_path, trl.SFTConfig, bf16=False)
    with pytest.raises(ValueError, match="SFTTrainer would learn the rejected answers too"):
        sft(tiny_model(), args, processing_class=tokenizer(), train_loader=pairs).train()
    with pytest.warns(sb.DataWarning, match="does not know how the loss of loss_type='aot' reduces a batch"):
        make("dpo", tmp_path, {"loss_type": ["aot"], "max_steps": 1}, train_loader=pairs).train()


def test_an_id_outside_the_vocabulary_is_named(stores, tmp_path):
    args, loader = (
        arguments(tmp_path, trl.DPOConfig, bf16=False),
        sb.Loader(sb.open_store(stores / "preferences"), PADDED),
    )
    trainer = DPO(tiny_model(vocab_size=9), tiny_model(), args, processing_class=tokenizer(), train_loader=loader)
    with pytest.raises(sb.DataError, match="but the model's vocabulary has 9 ids"):
        trainer.train()
