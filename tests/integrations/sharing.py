"""Samples that start alike, under our trainers in packed rows and under the stock ones in one padded batch."""

from functools import cache

import datasets
import torch
import transformers
import trl

import snugbatch as sb
from snugbatch.integrations.transformers import Trainer, TrainerMixin
from tests.integrations.losses import DPO, PREFERENCES, Reward, outcome, relative_error, tokenizer
from tests.integrations.tiny import CONFIGS, VOCABULARY, arguments, weights

FAMILIES = {"llama": {}, "qwen3": {}, "mistral": {"sliding_window": 3}}
PAIRS = [pair | {"prompt": "7 8 9 10 " + PREFERENCES[number % 3]["prompt"]} for number, pair in enumerate(PREFERENCES)]


class SFT(TrainerMixin, trl.SFTTrainer):
    pass


TRAINERS = {
    "supervised": (Trainer, transformers.TrainingArguments),
    "sft": (SFT, trl.SFTConfig),
    "dpo": (DPO, trl.DPOConfig),
    "reward": (Reward, trl.RewardConfig),
}
STRATEGIES = {
    "shared": sb.Packed(128, share=True),
    "packed": sb.Packed(128, rows=2),
    "one row": sb.Packed(1024, share=True),  # The update's other batches hold only a filler.
    "precomputed": sb.Packed(128, share=True),
}
CASES = [
    *((loss, family, "shared") for loss in ("supervised", "dpo") for family in FAMILIES),
    *((loss, "llama", rows) for loss in ("sft", "dpo", "reward") for rows in ("packed", "one row")),
    ("supervised", "llama", "one row"),
    ("reward", "llama", "shared"),
    ("dpo", "llama", "precomputed"),
]


def _supervised():
    for pair in PAIRS:
        prompt, answer = ([int(word) for word in pair[part].split()] for part in ("prompt", "chosen"))
        yield {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def build_stores(folder):
    sb.Tokens.build(list(_supervised()), folder / "alike", jobs=1)
    sb.Preferences.build(PAIRS, folder / "alike pairs", tokenizer=tokenizer(), keep=["margin"], jobs=1)
    return folder


def model_of(family, head=transformers.AutoModelForCausalLM, seed=0, **changes):
    torch.manual_seed(seed)
    options = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "head_dim": 8}
    options |= CONFIGS["llama"] | FAMILIES.get(family, {}) | {"initializer_range": 0.1, "num_labels": 1} | changes
    return head.from_config(transformers.AutoConfig.for_model(family, **options))


def trainer_of(kind, loss, family, folder, changes=(), **data):
    head = transformers.AutoModelForSequenceClassification if loss == "reward" else transformers.AutoModelForCausalLM
    changes = dict(changes)
    if loss != "supervised":
        changes |= {"bf16": False, "activation_checkpointing": False}
        data["processing_class"] = tokenizer()
    if loss == "dpo":
        data.setdefault("ref_model", model_of(family, seed=1))
    args = arguments(folder, TRAINERS[loss][1], **{"learning_rate": 1e3} | changes)
    return kind(model_of(family, head), args=args, **data)


def _outcome(trainer):
    return outcome(trainer, weights(trainer.model))


def planned(loss, family, rows, stores, folder, ranks=1):
    data = sb.open_store(stores / ("alike pairs" if loss in ("dpo", "reward") else "alike"))
    strategy = STRATEGIES[rows]
    batches = 2 * -(-len(sb.plan(data, strategy)) // 2)
    loaders = {
        "train_loader": sb.Loader(data, strategy, accumulation=max(batches // ranks, 1), workers=0),
        "eval_loader": sb.Loader(data, strategy, workers=0, shuffle=False),
    }
    assert len(loaders["train_loader"]) == loaders["train_loader"].accumulation
    assert (loaders["train_loader"].plan.stats.reuse > 1) == strategy.shares
    changes = {"precompute_ref_log_probs": True} if rows == "precomputed" else {}
    return _outcome(trainer_of(TRAINERS[loss][0], loss, family, folder, changes, **loaders))


@cache
def _stock(loss, family, stores):
    on_pairs = loss in ("dpo", "reward")
    records = datasets.Dataset.from_list(PAIRS if on_pairs else list(_supervised()))
    data = {"train_dataset": records, "eval_dataset": records}
    if loss == "supervised":
        data["data_collator"] = transformers.DataCollatorForSeq2Seq(tokenizer())
    sizes = {"per_device_train_batch_size": len(PAIRS), "per_device_eval_batch_size": len(PAIRS)}
    return _outcome(trainer_of(TRAINERS[loss][0].__bases__[1], loss, family, stores / "output", sizes, **data))


def assert_as_stock(actual, loss, family, stores):
    expected = _stock(loss, family, stores)
    for key in {"gradient", "loss", "eval_loss", "eval_logps/chosen", "eval_logps/rejected"} & expected.keys():
        assert relative_error(actual[key], expected[key]) <= 1e-5, key
    for key in {"eval_rewards/margins", "eval_rewards/accuracies", "eval_margin", "eval_accuracy"} & expected.keys():
        assert abs(actual[key] - expected[key]) <= 1e-5, key
