from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import snugbatch as sb
from snugbatch.integrations.lightning import DataModule
from tests.integrations import lit
from tests.integrations.losses import CUTS, LOSSES, relative_error, stock_outcome
from tests.integrations.tiny import weights

# These validate on their training data, to compare one number with another.
pytestmark = pytest.mark.filterwarnings("ignore", "error::snugbatch.DataWarning", "ignore:.*is also trained on")


def planned(store, epochs, **options):
    plans = [sb.plan(lit.uneven(store), lit.STRATEGY, epoch=epoch, **options) for epoch in range(epochs)]
    assert len({len(plan) for plan in plans}) > 1
    return [(plan.epoch, batch.indices[~batch.filler].tolist()) for plan in plans for batch in plan.batches()]


def test_epochs_have_their_true_lengths(store, tmp_path):
    assert lit.fit(store, tmp_path, max_epochs=4, accumulation=1).seen == planned(store, 4)


def test_a_bare_loader_names_the_stale_length_that_cuts_its_epochs_short(store, tmp_path):
    loader = sb.Loader(lit.uneven(store), lit.STRATEGY, tensors="torch")
    with pytest.warns(sb.DataWarning, match=r"epoch \d was left after \d of its \d steps, .* a stale length"):
        lit.trainer(tmp_path, max_epochs=6).fit(lit.Module(), loader)


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({"every_n_train_steps": 1}, {}),
        ({"every_n_train_steps": 1}, {"max_steps": 10, "limit_val_batches": 0}),
        ({"save_on_train_epoch_end": True}, {"max_steps": 10}),
        ({"save_on_train_epoch_end": False}, {}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 3}),  # in the middle of an update
        ({"save_on_train_epoch_end": True}, {"limit_train_batches": 3, "limit_val_batches": 0}),
    ],
    ids=str,
)
def test_every_checkpoint_resumes_to_the_same_weights(store, tmp_path, saving, options):
    planned(store, 3, accumulation=2)
    unbroken = lit.fit(store, tmp_path, callbacks=[lit.saver(tmp_path, **saving)], **options)
    checkpoints = list(tmp_path.glob("*.ckpt"))
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        resumed = lit.fit(store, tmp_path, checkpoint=checkpoint, **options)
        assert resumed.seen == unbroken.seen[len(unbroken.seen) - len(resumed.seen) :], checkpoint.name
        assert torch.equal(weights(resumed), weights(unbroken)), checkpoint.name


def test_resumed_under_another_accumulation_each_sample_comes_once(store, tmp_path):
    begun = lit.fit(store, tmp_path, callbacks=[lit.saver(tmp_path, every_n_train_steps=1)], max_steps=1)
    resumed = lit.fit(store, tmp_path, checkpoint=tmp_path / "step=1.ckpt", accumulation=3)
    delivered = [(epoch, sample) for epoch, batch in begun.seen + resumed.seen for sample in batch]
    assert sorted(delivered) == sorted((epoch, sample) for epoch, batch in planned(store, 3) for sample in batch)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize(("name", "reduction"), [("causal", None), ("masked", "tokens"), ("regression", "samples")])
def test_gradient_and_validation_are_those_of_one_batch(stores, tmp_path, name, reduction, cut):
    (options, batches), module = CUTS[cut], lit.Module(LOSSES[name].model(), rate=1e3)
    loaders = (sb.Loader(LOSSES[name].data(stores), sb.Padded(**options), workers=0) for _ in range(2))
    data, before = DataModule(*loaders, loss_reduction=reduction), weights(module)
    trainer = lit.trainer(tmp_path, max_epochs=1, accumulate_grad_batches=batches)
    [metrics] = trainer.validate(module, data, verbose=False)
    trainer.fit(module, data)
    expected = stock_outcome(name, stores)
    assert relative_error((before - weights(module)).numpy(), expected["gradient"]) < 1e-4
    assert relative_error(metrics["val_loss"], expected["eval_loss"]) < 1e-4


def test_what_would_go_wrong_is_named(stores, store, tmp_path):
    def fit(checkpoint=None, **options):
        loader = sb.Loader(LOSSES["regression"].data(stores), sb.Padded(batch_size=5), accumulation=2)
        module = lit.Module(LOSSES["regression"].model())
        (trainer := lit.trainer(tmp_path, max_epochs=1, **options)).fit(
            module, DataModule(loader), ckpt_path=checkpoint
        )
        return trainer

    with pytest.warns(sb.DataWarning, match="batches of unequal size get the same weight; give DataModule a loss_red"):
        fit().save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(ValueError, match="accumulation=2, but the trainer has accumulate_grad_batches=3"):
        fit(accumulate_grad_batches=3)
    saved = torch.load(tmp_path / "last.ckpt", weights_only=True)
    del saved["DataModule"]
    torch.save(saved, tmp_path / "last.ckpt")
    with pytest.raises(ValueError, match="not saved with snugbatch's DataModule, so the position in the data is unk"):
        fit(tmp_path / "last.ckpt")
    with pytest.raises(TypeError, match="train_loader must be a snugbatch Loader"):
        DataModule([])


HOOKS = [
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
]


@pytest.mark.parametrize("reduction", [None, "tokens"])
def test_saved_at_any_hook_and_resumed_each_sample_is_trained_exactly_once(store, tmp_path, reduction):
    checkpoints = []

    def save(hook, trainer, *rest):
        checkpoints.append(tmp_path / f"{len(checkpoints)}-{hook}.ckpt")
        trainer.save_checkpoint(checkpoints[-1])

    class Counting(lightning.LightningModule):
        """Each sample lowers a weight of its own, by its share of the update."""

        def __init__(self):
            super().__init__()
            self.counts = torch.nn.Parameter(torch.zeros(5))

        def training_step(self, batch):
            return (self.counts[batch["indices"]] * batch["labels"].ne(-100).any(1)).sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    def fit(checkpoint=None, callbacks=()):
        data, module = sb.Tokens(store, extras=["indices"]).select(range(5)), Counting()
        loaders = (sb.Loader(data, lit.STRATEGY, accumulation=2, workers=0) for _ in range(2))
        trainer = lit.trainer(tmp_path, callbacks, max_epochs=2, limit_val_batches=1, num_sanity_val_steps=0)
        trainer.fit(module, DataModule(*loaders, loss_reduction=reduction), ckpt_path=checkpoint)
        return module.counts.tolist(), trainer.global_step

    unbroken = fit(callbacks=[LambdaCallback(**{hook: partial(save, hook) for hook in HOOKS})])
    assert {checkpoint.stem.partition("-")[2] for checkpoint in checkpoints} == set(HOOKS)
    assert max(unbroken[0]) < 0
    for checkpoint in checkpoints:
        assert fit(checkpoint) == unbroken, checkpoint.name


def test_in_16_bits_the_number_of_targets_is_not_rounded(tmp_path):
    sb.Tokens.build([{"input_ids": [1] * length} for length in (302, 334)], tmp_path / "s", jobs=1)
    loader = sb.Loader(sb.Tokens(tmp_path / "s", fixed_shapes=True), sb.Packed(400, tail="fill"), accumulation=2)
    module, counts = lit.Module(), []
    module.model.register_forward_pre_hook(
        lambda _, args, inputs: counts.append(inputs["num_items_in_batch"].item()), with_kwargs=True
    )
    lit.trainer(tmp_path, max_epochs=1, precision="bf16-true").fit(module, DataModule(loader))
    assert sorted(counts) == [301, 333]
