"""Whatever the loss, an update's gradient and an evaluation's loss are those of the samples in one batch."""

import numpy as np
import pytest
import torch
import transformers

import snugbatch as sb
from snugbatch.integrations.torch import updates
from snugbatch.integrations.transformers import Seq2SeqTrainer, Trainer, check_packing
from tests.integrations.losses import (
    CUTS,
    LOSSES,
    MASK,
    SAMPLES,
    OwnLoss,
    assert_same_outcome,
    bert,
    planned_outcome,
    relative_error,
    stock_outcome,
    t5,
    tokenizer,
    wav2vec2,
)
from tests.integrations.tiny import arguments, tiny_model

PADDED = sb.Padded(batch_size=4)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", LOSSES)
def test_under_trainer(stores, tmp_path, name, cut):
    assert_same_outcome(planned_outcome(name, cut, stores, tmp_path), stock_outcome(name, stores))


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize(
    ("name", "reduction"),
    [("causal", "tokens"), ("masked", "tokens"), ("encoder-decoder", "tokens"), ("regression", "samples")],
)
def test_in_a_plain_loop(stores, name, reduction, cut):
    (options, batches), model = CUTS[cut], LOSSES[name].model()
    loader = sb.Loader(LOSSES[name].data(stores), sb.Padded(**options), accumulation=batches, tensors="torch")
    [update] = updates(loader, loss_reduction=reduction)
    for batch, weight in update:
        (model(**batch).loss * weight).backward()
    gradient = torch.cat(
        [torch.zeros(one.numel()) if one.grad is None else one.grad.ravel() for one in model.parameters()]
    )
    assert relative_error(1e3 * gradient.numpy(), stock_outcome(name, stores)["gradient"]) < 1e-4


@pytest.mark.parametrize(("reduction", "expected"), [("samples", np.mean), ("sum", np.sum)])
def test_weights_for_any_data_on_ranks_that_never_talk(reduction, expected):
    values = np.arange(1.0, 12)
    data = sb.wrap(values, values.astype(int), lambda samples, plan: {"values": samples})
    loaders = [
        sb.Loader(data, sb.Padded(40, tail="fill"), rank=rank, world_size=3, accumulation=2) for rank in range(3)
    ]
    assert loaders[0].plan.stats.fillers
    weighed = [one for loader in loaders for [*update] in updates(loader, loss_reduction=reduction) for one in update]
    assert sum(expected(batch["values"]) * weight for batch, weight in weighed) / 3 == pytest.approx(expected(values))
    with pytest.raises(ValueError, match='counts the labels other than -100, but a batch has only values; give it "l'):
        next(updates(loaders[0], loss_reduction="tokens"))


def test_a_regression_has_no_filler_beside_a_sample(stores):
    loader = sb.Loader(LOSSES["regression"].data(stores), sb.Padded(batch_size=7, tail="fill"))
    assert sum(len(batch["labels"]) for batch in loader) == SAMPLES


def test_an_unknown_loss_runs_with_a_warning(stores, tmp_path):
    class Mine(OwnLoss, Trainer):
        pass

    loader = sb.Loader(LOSSES["own"].data(stores), PADDED)
    with pytest.warns(
        sb.DataWarning, match=r'how the loss of OwnLoss\.compute_loss reduces .* loss_reduction="tokens"'
    ):
        assert Mine(LOSSES["own"].model(), arguments(tmp_path), train_loader=loader).train().global_step == 3
    with pytest.raises(ValueError, match="loss_reduction must be one of 'tokens', 'samples', 'sum', not 'mean'"):
        Mine(LOSSES["own"].model(), arguments(tmp_path), train_loader=loader, loss_reduction="mean")


def test_generated_text_comes_in_the_order_of_the_data(stores, tmp_path):
    data, model = LOSSES["encoder-decoder"].data(stores), t5()
    options = {"predict_with_generate": True, "generation_max_length": 6, "label_smoothing_factor": 0.1}
    args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, **options)
    loader = sb.Loader(data, sb.Padded(batch_size=4, tail="fill"), shuffle=False)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))  # or it repeats its first token
    generated, labels, _ = Seq2SeqTrainer(model, args).predict(loader)
    alone = [model.generate(torch.tensor(sample["source"])[None].long(), max_length=6)[0].tolist() for sample in data]
    assert len(set(map(tuple, alone))) > 2
    assert [row[: len(own)].tolist() for row, own in zip(generated, alone, strict=True)] == alone
    assert [row[row > 0].tolist() for row in labels] == [sample["target"].tolist() for sample in data]
    with pytest.warns(sb.DataWarning, match="predict_with_generate has no effect here; use Seq2SeqTrainer"):
        Trainer(model, args).predict(loader)
    with pytest.raises(ValueError, match="predict_with_generate needs an encoder-decoder"):
        Seq2SeqTrainer(tiny_model(), args).predict(sb.Loader(sb.Tokens(stores / "causal"), PADDED))


def test_a_data_collator_is_never_passed_over_in_silence(stores, tmp_path):
    def make(collator):
        return Trainer(bert("MaskedLM"), arguments(tmp_path), collator, train_loader=loader)

    loader, masker = sb.Loader(sb.Tokens(stores / "causal"), PADDED), transformers.DataCollatorForLanguageModeling
    with_mask = type(tokenizer())(tokenizer_object=tokenizer().backend_tokenizer, mask_token=str(MASK))
    with pytest.raises(ValueError, match=r"DataCollatorForLanguageModeling cannot be applied .* masking=0\.15"):
        make(masker(with_mask))
    with pytest.raises(ValueError, match=r"data_collator=sorted cannot be applied .* sb\.wrap"):
        make(sorted)
    with pytest.warns(sb.DataWarning, match="DataCollatorWithPadding cannot be applied .* leave it out"):
        make(transformers.DataCollatorWithPadding(with_mask))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: bert("MaskedLM"), {}, "would only learn to copy its input; open the data as"),
        (lambda: bert("MaskedLM"), {"masking": 0.1, "mask_id": 64}, "masking draws from 65 ids, but .* has 64"),
        (tiny_model, {"masking": 0.1, "mask_id": MASK}, "predicts the next token, not masked ones"),
        (
            lambda: transformers.LlamaForSequenceClassification(tiny_model(pad_token_id=5).config),
            {"labels": "class"},
            "would score the padding; open the data with pad_id=5",
        ),
    ],
)
def test_data_that_the_model_would_misread_is_refused(stores, tmp_path, model, options, message):
    loader = sb.Loader(sb.Tokens(stores / "labelled", **options), PADDED)
    with pytest.raises(ValueError, match=message):
        Trainer(model(), arguments(tmp_path), train_loader=loader).train()


def test_sound_goes_to_the_model_as_it_is_without_an_extractor_and_never_at_another_rate(stores, tmp_path):
    data, model = sb.Records(stores / "speech"), wav2vec2("sum").eval()
    alone = [model(torch.tensor(one["audio"])[None], labels=torch.tensor(one["labels"])[None]).loss for one in data]
    with pytest.warns(sb.DataWarning, match="Wav2Vec2ForCTC gets the audio as it is stored, .* processing_class="):
        metrics = Trainer(model, arguments(tmp_path)).evaluate(sb.Loader(data, PADDED))
    assert metrics["eval_loss"] == pytest.approx(sum(alone).item(), rel=1e-5)
    extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000)
    with pytest.raises(ValueError, match="audio has 16,000 samples a second, but the feature extractor takes 8,000"):
        Trainer(model, arguments(tmp_path), processing_class=extractor).evaluate(sb.Loader(data, PADDED))


@pytest.mark.filterwarnings("error::snugbatch.DataWarning")
@pytest.mark.parametrize(
    ("name", "extractor"), [("audio", transformers.Wav2Vec2FeatureExtractor()), ("input_values", None)]
)
def test_sound_with_an_extractor_or_under_the_models_own_name_is_no_warning(tmp_path, name, extractor):
    records = [{name: {"array": np.sin(np.arange(4000)), "sampling_rate": 16_000}, "labels": [1, 2]}]
    data = sb.Records.build(records, tmp_path / "s", fields={name: sb.fields.Audio(), "labels": sb.fields.Text()})
    trainer = Trainer(wav2vec2("sum"), arguments(tmp_path), processing_class=extractor)
    assert np.isfinite(trainer.evaluate(sb.Loader(data, PADDED))["eval_loss"])


def test_a_classifier_on_records_does_not_attend_to_padding(tmp_path):
    records = [{"input_ids": list(range(3, 3 + n)), "labels": n % 2} for n in (1, 4, 9)]
    chosen = {"input_ids": sb.fields.Text(), "labels": sb.fields.Value()}
    data = sb.Records.build(records, tmp_path / "s", fields=chosen)
    model = bert("SequenceClassification", initializer_range=1.0).eval()
    alone = [model(torch.tensor([one["input_ids"]]), labels=torch.tensor([one["labels"]])).loss for one in records]
    metrics = Trainer(model, arguments(tmp_path)).evaluate(sb.Loader(data, PADDED))
    assert metrics["eval_loss"] == pytest.approx(sum(alone).item() / 3, rel=1e-5)


def test_a_clip_beyond_whispers_window_is_refused(tmp_path):
    records = [{"audio": {"array": np.full(24_000, 0.5), "sampling_rate": 16_000}, "labels": [1, 2]}]
    data = sb.Records.build(records, tmp_path / "s", fields={"audio": sb.fields.Audio(), "labels": sb.fields.Text()})
    model, extractor = wav2vec2("sum"), transformers.WhisperFeatureExtractor(chunk_length=1)
    with pytest.raises(ValueError, match=r"would cut a clip of 1\.5 s .* max_length='1s'"):
        Trainer(model, arguments(tmp_path), processing_class=extractor).evaluate(sb.Loader(data, PADDED))


def test_a_4d_mask_has_the_type_of_the_model(stores, tmp_path):
    model, seen = tiny_model().to(torch.bfloat16), set()
    model.register_forward_pre_hook(lambda _, args, inputs: seen.add(inputs["attention_mask"].dtype), with_kwargs=True)
    loader = sb.Loader(sb.Tokens(stores / "causal", extras=["attention_mask"]), sb.Packed(64))
    loss = Trainer(model, arguments(tmp_path), train_loader=loader, verify_packing=False).train().training_loss
    assert (seen, np.isfinite(loss)) == ({torch.bfloat16}, True)
    with pytest.warns(UserWarning, match=r"4-D mask is float32, .* attention_mask\.to\(model\.dtype\)"):
        assert check_packing(tiny_model().to(torch.bfloat16), attention_mask=True)


@pytest.mark.parametrize("fixed", [False, True])
def test_with_fixed_shapes_one_graph_serves_every_batch(store, fixed):
    def step(input_ids, cu_seq_lens_q, max_length_q, num_items_in_batch, **rest):
        return (input_ids.sum() + cu_seq_lens_q.diff().square().sum()) / num_items_in_batch + 0 * max_length_q

    torch.compiler.reset()
    graphs, strategy = [], sb.Packed(64, rows=2, tail="fill")
    compiled = torch.compile(step, dynamic=False, backend=lambda graph, inputs: graphs.append(graph) or graph)
    loaders = (sb.Loader(sb.Tokens(store, fixed_shapes=own), strategy, tensors="torch") for own in (fixed, False))
    for batch, plain in zip(*loaders, strict=True):
        assert compiled(**batch) == pytest.approx(step(**plain))
    assert (len(graphs) == 1) == fixed
