import multiprocessing
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from torch.nn.functional import cross_entropy

import snugbatch as sb
from snugbatch.integrations.transformers import Trainer, TrainerMixin
from tests.integrations.tiny import (
    RECORDS,
    VOCABULARY,
    Wrapper,
    arguments,
    assert_close,
    logged,
    one_at_a_time,
    tiny_model,
    train_one_at_a_time,
    updates_of,
    weights,
)
from tests.loading.toys import workers_alive

PACKED, PADDED = sb.Packed(32, rows=2), sb.Padded(48)


def uneven(store):
    """Data whose epochs differ in length."""
    data = sb.Tokens(store)
    return sb.Mix([data], weights=[1], by="samples", total=len(data) // 4)


def epochs_of(data, strategy, epochs, **options):
    return [list(updates_of(sb.plan(data, strategy, epoch=epoch, **options))) for epoch in range(epochs)]


def evaluation_loss(model):
    with torch.no_grad():
        return one_at_a_time(model, range(len(RECORDS))).item()


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.epoch_ends = []

    def on_epoch_end(self, args, state, control, **kwargs):
        self.epoch_ends.append((state.epoch, state.global_step))


def test_epochs_of_unequal_length_are_trained_evaluated_and_saved(store, tmp_path):
    data, strategy, events = uneven(store), sb.Packed(24), Events()
    epochs = epochs_of(data, strategy, 4, accumulation=2)
    assert len({len(updates) for updates in epochs}) > 1
    args = arguments(
        tmp_path, num_train_epochs=4, gradient_accumulation_steps=2, eval_strategy="epoch", save_strategy="epoch"
    )
    loader, held_out = sb.Loader(data, strategy, accumulation=2), sb.Loader(sb.Tokens(store), PADDED, shuffle=False)
    trainer = Trainer(tiny_model(), args, train_loader=loader, eval_loader=held_out, callbacks=[events])
    trainer.train()

    reference, losses, evaluations = tiny_model(), [], []
    for updates in epochs:
        losses += train_one_at_a_time(reference, updates)
        evaluations.append(evaluation_loss(reference))
    ends = np.cumsum([len(updates) for updates in epochs]).tolist()
    assert_close(logged(trainer), losses)
    assert_close(logged(trainer, "eval_loss"), evaluations)
    assert_close(weights(trainer.model), weights(reference))
    assert events.epoch_ends == list(enumerate(ends, 1))
    assert logged(trainer, "epoch")[0] == 1 / ends[0]
    assert {path.name for path in tmp_path.iterdir()} == {f"checkpoint-{end}" for end in ends}
    assert (args.max_steps, args.ignore_data_skip, workers_alive()) == (-1, False, [])


class TakesNoCount(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels=None):
        return super().forward(input_ids, attention_mask, labels=labels)


class IgnoresTheCount(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        return super().forward(input_ids, attention_mask, labels=labels)


@pytest.mark.parametrize("kind", [transformers.LlamaForCausalLM, TakesNoCount, IgnoresTheCount])
def test_the_loss_is_the_mean_over_targets_whatever_the_model_does(store, tmp_path, kind):
    model, reference = kind(tiny_model().config), tiny_model()
    model.load_state_dict(reference.state_dict())
    loader = sb.Loader(sb.Tokens(store, extras=["indices"]).select(range(3)), PADDED, accumulation=4, workers=0)
    assert any(batch.filler.all() for batch in loader.plan.batch(0).update)
    trainer = Trainer(model, arguments(tmp_path, gradient_accumulation_steps=4), train_loader=loader)
    trainer.train()
    assert_close(logged(trainer), train_one_at_a_time(reference, [range(3)]))
    assert_close(weights(model), weights(reference))


def test_a_loss_function_is_told_the_number_of_targets(store, tmp_path):
    def summed_loss(outputs, labels, num_items_in_batch):
        return cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch

    data, reference = sb.Tokens(store), tiny_model()
    loaders = {"train_loader": sb.Loader(data, PACKED, accumulation=2), "eval_loader": sb.Loader(data, PADDED)}
    args = arguments(tmp_path, gradient_accumulation_steps=2, eval_strategy="epoch")
    trainer = Trainer(tiny_model(), args, compute_loss_func=summed_loss, **loaders)
    trainer.train()
    assert_close(logged(trainer), train_one_at_a_time(reference, *epochs_of(data, PACKED, 1, accumulation=2)))
    assert_close(logged(trainer, "eval_loss"), [evaluation_loss(reference)])


@pytest.mark.parametrize(("changes", "epochs"), [({"num_train_epochs": 1.5}, 1.5), ({"max_steps": 5}, 1.25)])
def test_the_length_of_a_run(store, tmp_path, changes, epochs):
    loader = sb.Loader(sb.Tokens(store), sb.Padded(batch_size=10))
    trainer = Trainer(tiny_model(), arguments(tmp_path, **changes), train_loader=loader)
    for _ in range(2):  # A second run starts afresh.
        assert trainer.train().global_step == 4 * epochs
        assert (trainer.state.epoch, workers_alive()) == (epochs, [])


class Kill(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            signal.raise_signal(signal.SIGKILL)


def test_a_killed_run_resumes_with_the_same_losses(store, tmp_path):
    def run(folder, checkpoint=None, callbacks=()):
        options = {"optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear", "num_train_epochs": 2}
        args = arguments(tmp_path / folder, save_strategy="steps", save_steps=1, **options)
        loader = sb.Loader(uneven(store), sb.Packed(32))
        trainer = Trainer(tiny_model("gpt2", resid_pdrop=0.2), args, train_loader=loader, callbacks=list(callbacks))
        trainer.train(resume_from_checkpoint=checkpoint)
        return logged(trainer)

    unbroken = run("unbroken")
    killed = multiprocessing.get_context("fork").Process(target=run, args=("killed", None, [Kill(2)]))
    killed.start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    assert run("killed", True) == unbroken

    first_epoch = len(sb.plan(uneven(store), sb.Packed(32)))
    for step in (first_epoch, first_epoch + 1, len(unbroken)):
        assert run("again", str(tmp_path / f"unbroken/checkpoint-{step}")) == unbroken

    (tmp_path / "unbroken/checkpoint-1/loader_state.json").unlink()
    with pytest.raises(sb.DataError, match=r"loader_state\.json: missing, so the position in the data is unknown"):
        run("again", str(tmp_path / "unbroken/checkpoint-1"))


def test_evaluation_is_weighted_by_targets_under_any_strategy(store, tmp_path):
    def count_targets(prediction):
        return {"targets": int((prediction.label_ids[:, 1:] != -100).sum())}

    data, model = sb.Tokens(store), tiny_model()
    loaders = {
        "packed": sb.Loader(data, PACKED, shuffle=False),
        "filled": sb.Loader(data, sb.Padded(batch_size=8, tail="fill"), accumulation=3),
    }
    trainer = Trainer(model, arguments(tmp_path), eval_loader=loaders, compute_metrics=count_targets)
    metrics = trainer.evaluate() | trainer.evaluate(sb.Loader(data, PADDED), metric_key_prefix="eval_given")
    targets = sum(label != -100 for record in RECORDS for label in record["labels"][1:])
    for name in ("packed", "filled", "given"):
        assert_close(metrics[f"eval_{name}_loss"], evaluation_loss(model))
        assert metrics[f"eval_{name}_targets"] == targets


def test_the_mixin_with_trl(store, tmp_path):
    import trl

    class PlannedSFT(TrainerMixin, trl.SFTTrainer):
        pass

    words = tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="2")
    data, reference = sb.Tokens(store), tiny_model()
    args = arguments(tmp_path, trl.SFTConfig, gradient_accumulation_steps=2, eval_strategy="epoch", bf16=False)
    trainer = PlannedSFT(
        model=tiny_model(),
        args=args,
        processing_class=tokenizer,
        train_loader=sb.Loader(data, PACKED, accumulation=2),
        eval_loader=sb.Loader(data, PADDED, shuffle=False),
    )
    trainer.train()
    assert_close(logged(trainer), train_one_at_a_time(reference, *epochs_of(data, PACKED, 1, accumulation=2)))
    assert_close(logged(trainer, "eval_loss"), [evaluation_loss(reference)])


def test_a_leaking_model_is_refused_only_on_packed_batches(store, tmp_path):
    def train(strategy, **options):
        loader = sb.Loader(sb.Tokens(store), strategy)
        return Trainer(tiny_model("bloom"), arguments(tmp_path, max_steps=1), train_loader=loader, **options).train()

    with pytest.raises(ValueError, match=r"BloomForCausalLM does not keep packed documents apart.*sb\.Padded"):
        train(PACKED)
    assert train(PADDED).global_step == train(PACKED, verify_packing=False).global_step == 1


@pytest.mark.parametrize("mixed", [False, True])
def test_an_id_outside_the_vocabulary_is_named_before_the_first_step(store, tmp_path, mixed):
    (tmp_path / "ids.jsonl").write_text('{"tokens": [1, 2]}\n{"tokens": [3, 700, 4]}\n')
    data = sb.Tokens.build(tmp_path / "ids.jsonl", tmp_path / "store", jobs=1)
    loader = sb.Loader(sb.Mix([sb.Tokens(store), data], weights=[1, 1]) if mixed else data, PADDED)
    trainer = Trainer(tiny_model(), arguments(tmp_path), train_loader=loader)
    with pytest.raises(sb.DataError, match=r"ids\.jsonl:2: .*token id 700, but the model's vocabulary has 64 ids"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"accumulation": 2}, {"gradient_accumulation_steps": 3}, "accumulation=2, but .*_steps=3; set only one"),
        ({"world_size": 2}, {}, "train_loader has world_size=2, but Trainer runs on 1"),
        ({"strategy": sb.Padded(48, min_length=40)}, {}, "train_loader has no batch"),
        ({}, {"auto_find_batch_size": True}, "auto_find_batch_size cannot change planned batches"),
    ],
)
def test_arguments_that_disagree_with_the_loader(store, tmp_path, options, changes, message):
    loader = sb.Loader(sb.Tokens(store), **{"strategy": PADDED} | options)
    with pytest.raises(ValueError, match=message):
        Trainer(tiny_model(), arguments(tmp_path, **changes), train_loader=loader).train()


@pytest.mark.parametrize(("of_loader", "of_arguments"), [(1, 3), (3, 1)])
def test_either_the_loader_or_the_arguments_may_set_the_accumulation(store, tmp_path, of_loader, of_arguments):
    data = sb.Tokens(store).select(range(12))
    loader = sb.Loader(data, PADDED, accumulation=of_loader)
    trainer = Trainer(tiny_model(), arguments(tmp_path, gradient_accumulation_steps=of_arguments), train_loader=loader)
    trainer.train()
    assert_close(logged(trainer), train_one_at_a_time(tiny_model(), *epochs_of(data, PADDED, 1, accumulation=3)))


def test_what_cannot_work_on_a_cluster_is_refused_by_name(store, tmp_path, monkeypatch):
    def make(model, args):
        Trainer(model, args, train_loader=sb.Loader(sb.Tokens(store), PADDED, accumulation=4))

    (args := arguments(tmp_path)).hf_deepspeed_config = {"gradient_accumulation_steps": 1}
    with pytest.raises(ValueError, match=r"DeepSpeed's config was filled in .* gradient_accumulation_steps=4"):
        make(tiny_model(), args)
    (model := tiny_model()).config.distributed_config = SimpleNamespace(pp_size=2)
    with pytest.raises(ValueError, match="under pipeline parallelism"):
        make(model, arguments(tmp_path))
    monkeypatch.setattr(transformers.Trainer, "get_sp_size", lambda self: 2)
    with pytest.raises(ValueError, match="DeepSpeed's sequence parallelism"):
        make(tiny_model(), arguments(tmp_path))


def test_training_goes_on_from_a_state_just_loaded(store, tmp_path):
    before, loader = (sb.Loader(sb.Tokens(store), sb.Padded(batch_size=8)) for _ in range(2))
    before.set_epoch(1)
    next(iter(before))
    loader.load_state_dict(before.state_dict())
    trainer = Trainer(
        tiny_model(), arguments(tmp_path, num_train_epochs=2, gradient_accumulation_steps=2), train_loader=loader
    )
    assert (trainer.train().global_step, trainer.state.epoch) == (2, 2)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=r"nothing to train on: num_train_epochs is 2, .* at step 0 of epoch 2"):
        trainer.train()


def test_a_run_starts_afresh_after_a_resume_that_had_nothing_left(store, tmp_path):
    loader = sb.Loader(sb.Tokens(store), sb.Padded(batch_size=20))
    trainer = Trainer(tiny_model(), arguments(tmp_path, save_strategy="epoch"), train_loader=loader)
    assert [trainer.train(resume).training_loss > 0 for resume in (None, True, None)] == [True, False, True]


def test_a_loader_in_the_place_of_a_dataset_is_explained(store, tmp_path):
    with pytest.raises(TypeError, match="pass a Loader as train_loader="):
        Trainer(tiny_model(), arguments(tmp_path), train_dataset=sb.Loader(sb.Tokens(store), PADDED))


def test_one_loader_may_serve_training_and_evaluation(store, tmp_path):
    loader = sb.Loader(sb.Tokens(store), sb.Padded(batch_size=20))
    trainer = Trainer(tiny_model(), arguments(tmp_path, eval_strategy="steps"), train_loader=loader, eval_loader=loader)
    assert trainer.train().global_step == 2
    assert_close(logged(trainer, "eval_loss")[1], evaluation_loss(trainer.model))


def test_predictions_come_in_the_order_of_the_data_without_fillers(store, tmp_path):
    data, model = sb.Tokens(store), tiny_model()
    trainer = Trainer(model, arguments(tmp_path), compute_metrics=lambda given: {"rows": len(given.label_ids)})
    logits, labels, metrics = trainer.predict(sb.Loader(data, sb.Padded(batch_size=8, tail="fill")))
    assert len(logits) == metrics["test_rows"] == len(RECORDS)
    for sample, record in enumerate(RECORDS):
        assert labels[sample, 1 : len(record["labels"])].tolist() == record["labels"][1:]
    alone = model(torch.tensor([RECORDS[5]["input_ids"]])).logits[0].detach()
    assert_close(logits[5, : len(alone)], alone)
    with pytest.raises(ValueError, match=r"one row for each sample, and packed rows hold several; use sb\.Padded"):
        trainer.predict(sb.Loader(data, PACKED))
    with pytest.raises(ValueError, match="one row for each sample, and this loader skips or repeats some"):
        trainer.predict(sb.Loader(data, sb.Padded(16, overlong="skip")))


def test_metrics_computed_batch_by_batch_are_told_of_the_last(store, tmp_path):
    told = []
    trainer = Trainer(
        tiny_model(),
        arguments(tmp_path, batch_eval_metrics=True),
        compute_metrics=lambda prediction, compute_result: told.append(compute_result),
    )
    trainer.evaluate(sb.Loader(sb.Tokens(store), sb.Padded(batch_size=13)))
    assert told == [False, False, True]


def test_a_wrapped_model_is_checked_like_the_one_inside(store, tmp_path):
    def train(model):
        loader = sb.Loader(sb.Tokens(store), PACKED)
        return Trainer(model, arguments(tmp_path, max_steps=1), train_loader=loader).train()

    class GivesOnlyItsLoss(Wrapper):
        def forward(self, input_ids, labels, **rest):
            return {"loss": self.inner(input_ids, labels=labels, **rest).loss}

    with pytest.raises(ValueError, match="Wrapper does not keep packed documents apart"):
        train(Wrapper(tiny_model("bloom")))
    with pytest.raises(sb.DataError, match="the model's vocabulary has 60 ids"):
        train(Wrapper(tiny_model(vocab_size=60)))
    with pytest.warns(UserWarning, match="cannot check whether GivesOnlyItsLoss keeps packed documents apart"):
        assert train(GivesOnlyItsLoss(tiny_model())).global_step == 1


def test_a_failing_step_leaves_no_worker(store, tmp_path):
    class Fail(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    trainer = Trainer(tiny_model(), arguments(tmp_path), train_loader=sb.Loader(sb.Tokens(store), PADDED))
    trainer.add_callback(Fail)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert workers_alive() == []


def test_options_of_the_data_that_the_model_cannot_take(store, tmp_path):
    def train(**options):
        Trainer(tiny_model(), arguments(tmp_path), train_loader=sb.Loader(sb.Tokens(store, **options), PACKED)).train()

    with pytest.raises(ValueError, match="pad_id is 64, but the model's vocabulary has 64 ids"):
        train(pad_id=64)
    with pytest.raises(ValueError, match="whose labels transformers would shift again"):
        train(layout="internlm")


def test_a_translation_model_on_pairs(tmp_path):
    def t5(vocabulary):
        torch.manual_seed(0)
        size = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
        config = transformers.T5Config(vocab_size=vocabulary, decoder_start_token_id=0, **size)
        return transformers.T5ForConditionalGeneration(config)

    (tmp_path / "source.txt").write_text("a\nb a\na a b\n")
    (tmp_path / "target.txt").write_text("x\nx y y x y\nx z\n")
    sb.Pairs.build(tmp_path / "source.txt", tmp_path / "target.txt", tmp_path / "store", jobs=1)
    data = sb.Pairs(tmp_path / "store", layout="transformers")
    loader, args = sb.Loader(data, PADDED, accumulation=4), arguments(tmp_path, gradient_accumulation_steps=4)
    trainer = Trainer(t5(6), args, train_loader=loader)
    trainer.train()
    (all_at_once,) = sb.Loader(data, sb.Padded(batch_size=3), tensors="torch")
    assert_close(logged(trainer), [t5(6)(**all_at_once).loss.item()])
    with pytest.raises(sb.DataError, match=r":3: sample 2 has token id 5, but the model's vocabulary has 5 ids"):
        Trainer(t5(5), args, train_loader=loader).train()


def test_a_transformers_without_a_method_that_is_overridden_is_refused(store, tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_get_num_items_in_batch")
    with pytest.raises(RuntimeError, match=r"has no _get_num_items_in_batch, .* upgrade snugbatch"):
        Trainer(tiny_model(), arguments(tmp_path), train_loader=sb.Loader(sb.Tokens(store), PADDED))


def test_model_init_makes_the_model_that_is_checked_and_trained(store, tmp_path):
    data = sb.Tokens(store)
    args, loader = arguments(tmp_path, num_train_epochs=1), sb.Loader(data, PADDED)
    trainer = Trainer(model_init=lambda: tiny_model(), args=args, train_loader=loader)
    trainer.model = None
    trainer.train()
    assert_close(logged(trainer), train_one_at_a_time(tiny_model(), *epochs_of(data, PADDED, 1)))
