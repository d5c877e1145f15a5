"""What Trainer does for packed and shared rows."""

import pytest
import torch

import snugbatch as sb
from snugbatch.integrations.transformers import Trainer, attention, check_packing, use_packed_attention
from tests.integrations import sharing
from tests.integrations.losses import DPO, relative_error, tokenizer
from tests.integrations.sharing import model_of, trainer_of
from tests.integrations.tiny import arguments, assert_close, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*whose subject is also trained on")

SHARED = sb.Packed(128, share=True)


def train(model, stores, folder, strategy=SHARED, kind=Trainer, **options):
    loader = sb.Loader(sb.Tokens(stores / "alike"), strategy)
    kind(model, arguments(folder, include_num_input_tokens_seen="non_padding"), train_loader=loader, **options).train()
    return model


@pytest.mark.parametrize("case", sharing.CASES, ids="-".join)
def test_gradients_losses_and_metrics_are_the_stock_trainers(stores, tmp_path, case):
    sharing.assert_as_stock(sharing.planned(*case, stores, tmp_path), *case[:2], stores)


@pytest.mark.parametrize("has_own_loss", [False, True])
def test_logits_are_computed_only_at_targets_unless_the_loss_may_read_others(stores, tmp_path, has_own_loss):
    model, logits = model_of("llama"), []
    model.lm_head.register_forward_hook(lambda head, _, output: logits.append(head.training * output.shape[1]))
    own = {"compute_loss_func": lambda output, labels, **_: output.logits.mean(), "loss_reduction": "tokens"}
    train(model, stores, tmp_path, sb.Packed(512), **own if has_own_loss else {})
    [batch] = sb.Loader(sb.Tokens(stores / "alike"), sb.Packed(512))
    assert attention.has_packed_attention(model)
    assert sum(logits) == (batch["labels"].size if has_own_loss else (batch["labels"] != -100).sum())


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [("gemma2", {}, "caps its scores"), ("llama", {"attention_dropout": 0.1}, "dropout")],
)
def test_an_unfit_model_packs_with_its_own_attention_and_cannot_share(stores, tmp_path, family, changes, reason):
    model = model_of(family, **changes)
    before, own = weights(model), model.config._attn_implementation
    with pytest.raises(ValueError, match=f"is not exact with packed attention: .*{reason}"):
        train(model, stores, tmp_path)
    assert torch.equal(weights(model), before)
    assert train(model, stores, tmp_path, sb.Packed(128)).config._attn_implementation == own
    assert not torch.equal(weights(model), before)


def test_the_check_leaves_no_gradient_and_asks_for_the_attention(stores):
    model, loader = model_of("llama"), sb.Loader(sb.Tokens(stores / "alike"), SHARED)
    with pytest.warns(UserWarning, match=r"call use_packed_attention\(model\)"):
        assert not check_packing(model, loader)
    use_packed_attention(model)
    assert check_packing(model, loader)
    assert all(weight.grad is None for weight in model.parameters())
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda output: output + 1e-3 * output.roll(1, 0), "depends on another's tokens"),
        (lambda output: 2 * output, "logits in a tree differ"),
        (lambda output: 2 * output - output.detach(), "gradients in a tree differ"),
    ],
)
def test_the_check_finds_a_faulty_kernel(monkeypatch, spoil, fault):
    model, attend = model_of("llama"), attention._attend
    monkeypatch.setattr(attention, "_attend", lambda *inputs: spoil(attend(*inputs)))
    use_packed_attention(model)
    with pytest.warns(UserWarning, match=fault):
        assert not check_packing(model)


def test_setting_another_attention_undoes_ours_and_shared_rows_then_raise(stores):
    model = model_of("llama")
    use_packed_attention(model)
    model.set_attn_implementation("eager")
    assert not attention.has_packed_attention(model)
    with pytest.raises(ValueError, match=r"call use_packed_attention\(model\) again"):
        model(**sb.Loader(sb.Tokens(stores / "alike"), SHARED, tensors="torch")[0])


def test_a_loss_that_drops_the_trees_raises(stores, tmp_path):
    class Mine(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"], inputs.get("attention_mask"), labels=inputs["labels"]).loss

    loader = sb.Loader(sb.Tokens(stores / "alike"), SHARED)
    with pytest.raises(AttributeError, match="the samples of this batch share tokens"):
        Mine(model_of("llama"), arguments(tmp_path), train_loader=loader, loss_reduction="tokens").train()


def test_packed_pairs_are_not_taken_for_text(stores, tmp_path):
    loader = sb.Loader(sb.Preferences(stores / "alike pairs"), SHARED)
    with pytest.raises(ValueError, match="would learn the rejected answers too; use TRL's DPOTrainer"):
        Trainer(model_of("llama"), arguments(tmp_path), train_loader=loader).train()


def test_the_references_log_probs_are_computed_once_for_what_they_depend_on(stores, tmp_path):
    class Counting(DPO):
        passes = 0

        def compute_ref_log_probs(self, *inputs):
            self.passes += 1
            return super().compute_ref_log_probs(*inputs)

    def make(strategy=SHARED, precompute=True, **options):
        changes = {"precompute_ref_log_probs": precompute, "learning_rate": 0.1, "save_strategy": "steps"}
        loader = sb.Loader(data, strategy)
        return trainer_of(
            Counting, "dpo", "llama", tmp_path, changes | {"save_steps": 1}, train_loader=loader, **options
        )

    data = sb.Preferences(stores / "alike pairs")
    usual, first, resumed = (
        make(precompute=False, ref_model=model_of("llama")),
        make(ref_model=None),
        make(ref_model=None),
    )
    usual.train()
    first.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert_close(weights(first.model), weights(usual.model))
    assert torch.equal(weights(resumed.model), weights(first.model))
    assert first.passes > resumed.passes == make(sb.Padded(256), ref_model=None).passes == 0
    for file in (tmp_path / "reference_log_probs").iterdir():
        file.write_bytes(file.read_bytes()[:-8])
    assert make(ref_model=None).passes
    assert make().passes
    assert make(sb.Padded(256, max_length=30, overlong="truncate"), ref_model=None).passes
    with pytest.raises(ValueError, match="give each loader to the trainer as it is made"):
        first.evaluate(sb.Loader(data, SHARED, shuffle=False))


def test_a_side_without_a_prompt_learns_nothing_from_the_side_before_it(tmp_path):
    pairs = [{"prompt_ids": [], "chosen_ids": [5, 6, 7], "rejected_ids": [8, 9]}] * 2
    data = sb.Preferences.build(pairs, tmp_path / "store", tokenizer=tokenizer(), jobs=1)
    trainer = trainer_of(DPO, "dpo", "llama", tmp_path, eval_loader=sb.Loader(data, sb.Padded(64)))
    padded, shared = trainer.evaluate(), trainer.evaluate(sb.Loader(data, SHARED))
    for key in ("eval_loss", "eval_logps/chosen", "eval_logps/rejected"):
        assert shared[key] == pytest.approx(padded[key], rel=1e-5)


@pytest.mark.filterwarnings("ignore:snugbatch does not know how the loss")
def test_losses_that_read_each_token_see_shared_rows_as_padded_ones(stores, tmp_path):
    def trained(strategy):
        changes = {"loss_type": ["ipo", "sft"], "ld_alpha": 0.5, "use_weighting": True}
        loader = sb.Loader(sb.Preferences(stores / "alike pairs"), strategy)
        trainer = trainer_of(DPO, "dpo", "llama", tmp_path, changes, train_loader=loader)
        before = weights(trainer.model)
        trainer.train()
        return (weights(trainer.model) - before).numpy()

    assert relative_error(trained(sb.Packed(1024, share=True)), trained(sb.Padded(batch_size=9))) < 1e-5
