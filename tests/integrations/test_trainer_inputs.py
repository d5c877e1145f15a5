"""What Trainer makes of its arguments, its processor and the data that it is given."""

import threading
import warnings

import numpy as np
import pytest
import torch
import transformers

import snugbatch as sb
from snugbatch.integrations.lightning import DataModule
from snugbatch.integrations.transformers import Seq2SeqTrainer, Trainer
from snugbatch.integrations.transformers.model_inputs import batch_adapter
from snugbatch.loading.tensors import Tensors
from tests.hub import tokenizer_folder
from tests.images.pictures import encoded, scene, write_files
from tests.integrations.tiny import RECORDS, arguments, tiny_model
from tests.integrations.two_ranks import Recording


def test_skipped_samples_are_counted_aloud(store, tmp_path):
    loader = sb.Loader(sb.Tokens(store), sb.Padded(64, max_length=10, overlong="skip"))
    skipped = sum(len(record["input_ids"]) > 10 for record in RECORDS)
    with pytest.warns(sb.DataWarning, match=f"train_loader skips {skipped} of its 37 samples as too long or short"):
        Trainer(tiny_model(), arguments(tmp_path, max_steps=1), train_loader=loader).train()


def test_ignore_data_skip_starts_new_data_afresh(store, tmp_path):
    Recording(store, tmp_path, max_steps=3, save_strategy="steps", save_steps=3).train()
    assert not torch.load(tmp_path / "checkpoint-3/training_args.bin", weights_only=False).ignore_data_skip
    other = sb.Tokens.build(RECORDS[:9], tmp_path / "other", jobs=1).path
    with pytest.raises(sb.DataError, match="saved on other data"):
        Recording(other, tmp_path).train(resume_from_checkpoint=True)
    resumed = Recording(other, tmp_path, ignore_data_skip=True)
    resumed.train(resume_from_checkpoint=True)
    assert sorted(resumed.seen) == sorted(2 * list(range(9)))
    assert resumed.state.global_step == 3 + resumed.train_loader.total_updates(2)


@pytest.mark.parametrize("extras", [[], ["attention_mask"]])
def test_tokens_other_than_padding_are_counted_exactly(store, tmp_path, extras):
    loader = sb.Loader(sb.Tokens(store, extras=extras), sb.Packed(32, rows=2), accumulation=4)
    args = arguments(tmp_path, include_num_input_tokens_seen="non_padding")
    (trainer := Trainer(tiny_model(), args, train_loader=loader)).train()
    assert trainer.state.num_input_tokens_seen == sum(len(record["input_ids"]) for record in RECORDS)


def test_a_store_of_another_tokenizer_than_the_processing_class_is_refused(tmp_path):
    folders = [tokenizer_folder(name) for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")]
    own, other = map(transformers.AutoTokenizer.from_pretrained, folders)
    data = sb.Tokens.build([{"text": "a cat sat"}], tmp_path / "s", tokenizer=own, jobs=1)
    model, loader = tiny_model(vocab_size=len(other)), sb.Loader(data, sb.Padded(64))
    with pytest.raises(ValueError, match=r"another tokenizer than processing_class: .* is \d+ in the store, and \d+"):
        Trainer(model, arguments(tmp_path), train_loader=loader, processing_class=other).train()
    own.add_special_tokens({"pad_token": "<added later>"})
    assert Trainer(model, arguments(tmp_path), train_loader=loader, processing_class=own).train().global_step == 1


def pairs(folder, text):
    write_files(folder, {"source.txt": text.encode(), "target.txt": text.encode()})
    return sb.Pairs.build(folder / "source.txt", folder / "target.txt", folder / "store", jobs=1)


def lines(folder, text):
    write_files(folder, {"in/a.png": encoded(scene(64, 32), "PNG"), "in/a.gt.txt": text.encode()})
    return sb.Lines.build(folder / "in", folder / "store", jobs=1)


@pytest.mark.parametrize("build", [pairs, lines])
def test_loaders_whose_vocabularies_differ_are_refused(tmp_path, build):
    texts = {"train": "a b c", "same": "a b c", "other": "b c d"}
    train, same, other = (
        sb.Loader(build(tmp_path / name, text), sb.Padded(batch_size=2)) for name, text in texts.items()
    )
    DataModule(train, same)
    with pytest.raises(ValueError, match=r"val_loader has another .* than train_loader, .* like="):
        DataModule(train, other)
    with pytest.raises(ValueError, match=r"eval_loader has another .* than train_loader"):
        Trainer(tiny_model(), arguments(tmp_path), train_loader=train, eval_loader=other)


def test_evaluation_samples_that_are_trained_on_are_counted(store, tmp_path):
    data = sb.Tokens(store)
    train, leaky, clean = (sb.Loader(data.select(range(*own)), sb.Padded(64)) for own in [(20,), (17, 30), (20, 30)])
    with pytest.warns(sb.DataWarning, match="val_loader has 3 samples of 13 whose subject is also trained on"):
        DataModule(train, leaky)
    with pytest.warns(sb.DataWarning, match="eval_loader has 3 samples of 13"):
        Trainer(tiny_model(), arguments(tmp_path), train_loader=train, eval_loader=leaky)
    with warnings.catch_warnings(action="error", category=sb.DataWarning):
        DataModule(train, clean)


def whisper():
    layer = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in layer.items()}
    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    special |= {"suppress_tokens": None, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(vocab_size=8, d_model=8, max_source_positions=50, **sizes, **special)
    return transformers.WhisperForConditionalGeneration(config)


def test_whisper_has_its_features_made_in_the_workers_and_generates_beside_other_fields(tmp_path):
    threads = []

    class Extractor(transformers.WhisperFeatureExtractor):
        def __call__(self, *args, **kwargs):
            threads.append(threading.current_thread().name)
            return super().__call__(*args, **kwargs)

    clip = {"array": np.sin(np.arange(8000)) / 2, "sampling_rate": 16_000}
    records = [{"audio": clip, "labels": [1, 2], "speaker": number} for number in range(6)]
    fields = {"audio": sb.fields.Audio(), "labels": sb.fields.Text(), "speaker": sb.fields.Value()}
    data = sb.Records.build(records, tmp_path / "s", fields=fields, jobs=1)
    loader = sb.Loader(data, sb.Padded(batch_size=2))
    args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
    trainer = Seq2SeqTrainer(whisper(), args, train_loader=loader, processing_class=Extractor(chunk_length=1))
    trainer.train()
    assert len(trainer.predict(loader, max_length=4).predictions) == 6
    assert len(threads) == 6
    assert all(name.startswith("snugbatch-loader") for name in threads)
    assert "audio" in next(iter(loader))


@pytest.mark.parametrize("pins", [False, True])
def test_memory_is_pinned_as_the_arguments_say(store, tmp_path, monkeypatch, pins):
    loader = sb.Loader(sb.Tokens(store), sb.Padded(64))
    trainer = Trainer(tiny_model(), arguments(tmp_path), train_loader=loader)
    trainer.args.dataloader_pin_memory = pins
    monkeypatch.setattr(transformers.TrainingArguments, "device", torch.device("cuda:1"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(Tensors, "pin", lambda tensors, batch: {"pinned": tensors._pins})
    assert batch_adapter(trainer).ahead(loader[0]) == {"pinned": pins}
