"""Each usual loss with a tiny model and data, under our Trainer and under the stock one with all samples in a batch."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl

import snugbatch as sb
from snugbatch import fields
from snugbatch.integrations.transformers import Seq2SeqTrainer, Trainer, TrainerMixin
from tests.integrations.tiny import RECORDS, VOCABULARY, arguments, logged, tiny_model, weights

SAMPLES = 9
MASK = 3
_SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_IDS = [record["input_ids"] for record in RECORDS[:SAMPLES]]
_WORDS = [" ".join(str(4 + token % 60) for token in record["input_ids"]) for record in RECORDS]
PREFERENCES = [
    {"prompt": f"{_WORDS[i]} ", "chosen": f"{_WORDS[i + 10]} ", "rejected": f"{_WORDS[i + 20]} ", "margin": i / 10}
    for i in range(SAMPLES)
]

datasets.disable_progress_bars()


@cache
def tokenizer():
    """Each number is the word for its own id."""
    ids = {word: i for i, word in enumerate(["<pad>", "<unk>", "</s>", *map(str, range(3, VOCABULARY))])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", pad_token="<pad>")


def bert(head, **changes):
    torch.manual_seed(0)
    options = {"vocab_size": VOCABULARY, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return getattr(transformers, f"BertFor{head}")(transformers.BertConfig(**_SMALL, **options, **changes))


def t5():
    torch.manual_seed(0)
    size = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **size)
    return transformers.T5ForConditionalGeneration(config)


def wav2vec2(reduction):
    torch.manual_seed(0)
    options = {name: 0 for name in vars(transformers.Wav2Vec2Config()) if name.endswith(("dropout", "layerdrop"))}
    options |= {"conv_dim": [8], "conv_stride": [20], "conv_kernel": [20], "feat_extract_norm": "layer"}
    options |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0}
    config = transformers.Wav2Vec2Config(vocab_size=8, ctc_loss_reduction=reduction, **_SMALL, **options)
    return transformers.Wav2Vec2ForCTC(config)


def build_stores(folder):
    rng = np.random.default_rng(0)
    sb.Tokens.build(RECORDS[:SAMPLES], folder / "causal", jobs=1)
    labelled = [{"tokens": ids, "class": len(ids) % 3, "score": len(ids) / 10 + 0.01} for ids in _IDS]
    sb.Tokens.build(labelled, folder / "labelled", keep=["class", "score"], jobs=1)
    (folder / "source.txt").write_text("\n".join(_WORDS[:SAMPLES]))
    (folder / "target.txt").write_text("\n".join(_WORDS[SAMPLES : 2 * SAMPLES]))
    sb.Pairs.build(folder / "source.txt", folder / "target.txt", folder / "pairs", jobs=1)
    clips = [{"array": rng.uniform(-0.5, 0.5, 40 * len(ids)), "sampling_rate": 16_000} for ids in _IDS]
    speech = [
        {"audio": clip, "labels": [1 + token % 7 for token in ids]} for clip, ids in zip(clips, _IDS, strict=True)
    ]
    sb.Records.build(speech, folder / "speech", fields={"audio": fields.Audio(), "labels": fields.Text()}, jobs=1)
    sb.Preferences.build(PREFERENCES, folder / "preferences", tokenizer=tokenizer(), keep=["margin"], jobs=1)
    return folder


def as_loaded(data):
    """The stock trainer's one batch, as one batch of the loader has it."""
    [batch] = sb.Loader(data, sb.Padded(batch_size=len(data)), shuffle=False, world_size=1, tensors="torch")
    batch.pop("num_items_in_batch", None)
    return batch


def with_decoder_inputs(data):
    batch = as_loaded(data)
    return batch | {"decoder_input_ids": t5().prepare_decoder_input_ids_from_labels(batch["labels"])}


def extracted(data):
    clips = [sample["audio"] for sample in data]
    options = {"sampling_rate": 16_000, "padding": True, "return_attention_mask": True, "return_tensors": "pt"}
    labels = [torch.tensor(sample["labels"]) for sample in data]
    labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
    return {**transformers.Wav2Vec2FeatureExtractor()(clips, **options), "labels": labels}


class OwnLoss:
    """A mean over samples, of which no trainer could know."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"], inputs["attention_mask"])
        loss = (outputs.logits[:, 0] - inputs["labels"]).abs().mean()
        return (loss, outputs) if return_outputs else loss


@dataclass
class Loss:
    model: Callable
    data: Callable
    one_batch: Callable = as_loaded
    ours: type = Trainer
    stock: type = transformers.Trainer
    config: type = transformers.TrainingArguments
    changes: dict = field(default_factory=dict)
    options: Callable = dict
    own_options: dict = field(default_factory=dict)


def _speech(reduction):
    return Loss(
        lambda: wav2vec2(reduction),
        lambda folder: sb.Records(folder / "speech"),
        extracted,
        options=lambda: {"processing_class": transformers.Wav2Vec2FeatureExtractor()},
    )


class DPO(TrainerMixin, trl.DPOTrainer):
    pass


class Reward(TrainerMixin, trl.RewardTrainer):
    pass


def reward_model():
    torch.manual_seed(0)
    return transformers.LlamaForSequenceClassification(tiny_model(num_labels=1, pad_token_id=0).config)


def _preferences(model, ours, config, **options):
    return Loss(
        model,
        lambda folder: sb.Preferences(folder / "preferences"),
        lambda data: datasets.Dataset.from_list(PREFERENCES),
        ours,
        ours.__bases__[1],
        config,
        {"bf16": False, "activation_checkpointing": False},
        lambda: {"processing_class": tokenizer(), **{name: make() for name, make in options.items()}},
    )


def _pairs(folder):
    return sb.Pairs(folder / "pairs", layout="transformers")


def _scores(folder):
    return sb.Tokens(folder / "labelled", labels="score")


LOSSES = {
    "causal": Loss(tiny_model, lambda folder: sb.Tokens(folder / "causal")),
    "masked": Loss(lambda: bert("MaskedLM"), lambda folder: sb.Tokens(folder / "labelled", masking=0.2, mask_id=MASK)),
    "encoder-decoder": Loss(t5, _pairs),
    "smoothed": Loss(
        t5,
        _pairs,
        with_decoder_inputs,
        Seq2SeqTrainer,
        transformers.Seq2SeqTrainer,
        transformers.Seq2SeqTrainingArguments,
        {"label_smoothing_factor": 0.1},
    ),
    "classes": Loss(
        lambda: bert("SequenceClassification", num_labels=3),
        lambda folder: sb.Tokens(folder / "labelled", labels="class"),
    ),
    "regression": Loss(lambda: bert("SequenceClassification", num_labels=1), _scores),
    "ctc-sum": _speech("sum"),
    "ctc-mean": _speech("mean"),
    "dpo": _preferences(tiny_model, DPO, trl.DPOConfig, ref_model=lambda: tiny_model(initializer_range=0.2)),
    "reward": _preferences(reward_model, Reward, trl.RewardConfig),
    "own": Loss(
        lambda: bert("SequenceClassification", num_labels=1),
        _scores,
        ours=type("Ours", (OwnLoss, Trainer), {}),
        stock=type("Stock", (OwnLoss, transformers.Trainer), {}),
        own_options={"loss_reduction": "samples"},
    ),
}

# Two batches that differ in size and hold fillers, and more batches than samples.
CUTS = {"uneven": ({"batch_size": 7, "tail": "fill"}, 2), "many": ({"batch_size": 1}, 10)}


def outcome(trainer, before):
    """The gradient of one update of SGD, its loss, and the evaluation before it."""
    evaluation = trainer.evaluate()
    trainer.train()
    return {"gradient": (before - weights(trainer.model)).tolist(), "loss": logged(trainer)[0], **evaluation}


def _arguments(loss, folder, **changes):
    # Weights of 1 are rounded at 1e-7, and a high rate keeps that out of the gradient that is read from them.
    return arguments(folder, loss.config, learning_rate=1e3, **loss.changes, **changes)


def planned_outcome(name, cut, stores, folder, ranks=1):
    loss, (options, batches) = LOSSES[name], CUTS[cut]
    data, strategy, model = loss.data(stores), sb.Padded(**options), loss.model()
    loaders = {
        "train_loader": sb.Loader(data, strategy, accumulation=batches // ranks, workers=0),
        "eval_loader": sb.Loader(data, strategy, accumulation=batches // ranks, workers=0, shuffle=False),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error", sb.DataWarning)
        warnings.filterwarnings("ignore", ".*whose subject is also trained on")
        trainer = loss.ours(model, args=_arguments(loss, folder), **loaders, **loss.options(), **loss.own_options)
        return outcome(trainer, weights(model))


@cache
def stock_outcome(name, stores):
    loss, sizes = LOSSES[name], {"per_device_train_batch_size": SAMPLES, "per_device_eval_batch_size": SAMPLES}
    model, args = loss.model(), _arguments(loss, stores / "output", **sizes)
    batch = loss.one_batch(loss.data(stores))
    given = batch if isinstance(batch, datasets.Dataset) else [{}] * SAMPLES
    collator = {} if given is batch else {"data_collator": lambda samples: dict(batch)}
    trainer = loss.stock(model, args=args, train_dataset=given, eval_dataset=given, **collator, **loss.options())
    return outcome(trainer, weights(model))


def relative_error(actual, expected):
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


def assert_same_outcome(actual, expected):
    for key in {"gradient", "loss", "eval_loss", "eval_rewards/margins", "eval_margin"} & expected.keys():
        assert relative_error(actual[key], expected[key]) < 1e-4, key
