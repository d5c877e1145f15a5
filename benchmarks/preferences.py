"""DPO on one CPU core: TRL's own batches against planned ones, with equally many pairs in an update."""

import copy
import json
import os
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import numpy as np
import torch
import transformers
import trl

import snugbatch as sb
from benchmarks.harness import Table, agree, data, run, scratch
from snugbatch.integrations.transformers import TrainerMixin

VOCABULARY, MAX_LENGTH = 1024, 2048
BATCH_SIZE = 8  # TRL's default
TRL, OURS = "TRL, default batches of 8", "snugbatch `Padded`"
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
TEMPLATE = (
    "{% for turn in messages %}<|start|>{{ turn.role }}<|go|>{{ turn.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant<|go|>{% endif %}"
)


class PlannedDPO(TrainerMixin, trl.DPOTrainer):
    pass


@dataclass
class Meter(transformers.TrainerCallback):
    """Measures a run from its first step to its last."""

    seconds: float = 0.0
    updates: int = 0
    cells: int = 0
    tokens: int = 0
    targets: int = 0

    def measure(self, trainer: trl.DPOTrainer) -> "Meter":
        def count(model: torch.nn.Module, arguments: tuple, inputs: dict) -> None:
            self.cells += inputs["input_ids"].numel()
            self.tokens += int(inputs["attention_mask"].sum())
            self.targets += int(inputs["labels"].ne(-100).sum())

        trainer.model.register_forward_pre_hook(count, with_kwargs=True)
        trainer.add_callback(self)
        with redirect_stdout(None):
            self.updates = trainer.train().global_step
        return self

    def on_train_begin(self, *arguments: object, **keywords: object) -> None:
        self.seconds = -time.process_time()

    def on_train_end(self, *arguments: object, **keywords: object) -> None:
        self.seconds += time.process_time()


def in_trls_form(record: dict) -> dict:
    given = {"prompt": record["conversations"], "chosen": [record["chosen"]], "rejected": [record["rejected"]]}
    return {
        key: [{"role": ROLES[one["from"]], "content": one["value"]} for one in turns] for key, turns in given.items()
    }


def tokenizer_of(records: list[dict], folder: Path) -> transformers.PreTrainedTokenizerFast:
    texts = [turn["content"] for record in records for turns in record.values() for turn in turns]
    special = ["<|pad|>", "<|start|>", "<|go|>", "<|end|>"]
    learnt = sb.Tokenizer.train(texts=texts, vocab_size=VOCABULARY, split="gpt2", unit="byte", special=special)
    learnt.save(folder / "tokenizer.json")
    options = {"pad_token": "<|pad|>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **options)


def tiny_llama() -> transformers.LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes))


def dpo() -> Table:
    torch.set_num_threads(1)
    # TRL's buffer for logits is 32,768 ids wide whatever the vocabulary, which on a CPU costs more than the model.
    trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = VOCABULARY
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    file = data("dialogues/dpo_en_demo.json")
    records, runs = list(map(in_trls_form, json.loads(file.read_bytes()))), {}
    with scratch(0.1) as folder:
        tokenizer = tokenizer_of(records, folder)
        pairs = sb.Preferences.build(file, folder / "store", tokenizer=tokenizer)
        fitting = np.flatnonzero(pairs.sizes() <= MAX_LENGTH)  # TRL would drop some of the others, and cut the rest.
        pairs, records = pairs.select(fitting), [records[index] for index in fitting]
        strategies = (sb.Padded(n) for n in range(2 * MAX_LENGTH, 1 << 16, 128))
        strategy = next(one for one in strategies if len(sb.plan(pairs, one)) <= -(-len(pairs) // BATCH_SIZE))
        options = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "max_length": MAX_LENGTH}
        options |= {"num_train_epochs": 1, "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        for name in (TRL, OURS):
            model, config = tiny_llama(), trl.DPOConfig(str(folder), report_to="none", **options)
            kind, given = trl.DPOTrainer, {"train_dataset": datasets.Dataset.from_list(records)}
            if name == OURS:
                kind, given = PlannedDPO, {"train_loader": sb.Loader(pairs, strategy)}
            runs[name] = Meter().measure(kind(model, copy.deepcopy(model), config, processing_class=tokenizer, **given))
    agree(runs[TRL].targets == runs[OURS].targets, "the runs trained on different tokens")
    table = Table(["batches", "pairs an update", "padding", "pairs a second", "against TRL"])
    for name, meter in runs.items():
        figures = f"{len(pairs) / meter.updates:.1f}", f"{1 - meter.tokens / meter.cells:.0%}"
        table.add(name, *figures, f"{len(pairs) / meter.seconds:.1f}", f"{runs[TRL].seconds / meter.seconds:.2f}×")
    return table


if __name__ == "__main__":
    run({"preferences": dpo})
