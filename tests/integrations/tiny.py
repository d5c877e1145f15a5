"""Tiny random models and data, and the plain ways of computing what the batches must reproduce."""

import gc

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy

import snugbatch as sb

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)

VOCABULARY = 64

_DECODER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": _DECODER | {"num_key_value_heads": 1},
    "qwen2": _DECODER | {"num_key_value_heads": 1},
    "mixtral": _DECODER | {"num_key_value_heads": 1, "num_local_experts": 4},
    "lfm2": _DECODER | {"num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 2},
    "mpt": {"d_model": 16, "n_layers": 2, "n_heads": 2},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2},
}


def tiny_model(family="llama", attention=None, **changes):
    torch.manual_seed(0)
    options = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2} | CONFIGS[family] | changes
    config = transformers.AutoConfig.for_model(family, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


class Wrapper(torch.nn.Module):
    """Hides the model's methods, as DistributedDataParallel does."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **inputs):
        return self.inner(**inputs)


def _records():
    rng = np.random.default_rng(0)
    for length in rng.integers(3, 24, 37):
        ids, prompt = rng.integers(0, VOCABULARY, length).tolist(), int(rng.integers(0, length - 1))
        yield {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


RECORDS = list(_records())


def build_store(path):
    sb.Tokens.build(RECORDS, path, jobs=1)
    return path


def one_at_a_time(model, samples):
    """The mean loss over the targets of these samples, each run through the model alone."""
    loss = targets = 0
    for sample in samples:
        ids, labels = (torch.tensor(RECORDS[sample][key]) for key in ("input_ids", "labels"))
        loss += cross_entropy(model(input_ids=ids[None]).logits[0, :-1], labels[1:], reduction="sum")
        targets += labels[1:].ne(-100).sum()
    return loss / targets


def updates_of(plan):
    """The samples of each update, over all ranks, without fillers."""
    for step in range(0, len(plan), plan.accumulation):
        yield [int(sample) for batch in plan.batch(step).update for sample in batch.indices[~batch.filler]]


def train_one_at_a_time(model, updates):
    """Plain SGD, as `arguments` sets it up. Gives each update's loss."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for samples in updates:
        loss = one_at_a_time(model, samples)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    gc.freeze()  # Each run of Trainer collects garbage, which takes longer than the run with torch's objects to visit.
    options = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
    options |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    return kind(str(folder), **options | {"num_train_epochs": 1} | changes)


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)
