"""Supervised tuning and DPO on one CPU core: packed and shared rows against the batches of transformers and TRL."""

import copy
import json
import lzma
import os
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import count, product
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import numpy as np
import torch
import transformers
import trl

import snugbatch as sb
from benchmarks.harness import Table, agree, data, run, scratch, take_turns
from snugbatch.integrations.transformers import Trainer, TrainerMixin

VOCABULARY, WIDTH, ROUNDS = 2048, 512, 2
SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


class PlannedDPO(TrainerMixin, trl.DPOTrainer):
    pass


class TokenizedDPO(trl.DPOTrainer):
    def _prepare_dataset(self, dataset, *rest):
        return dataset


def read(name: str) -> list[dict]:
    content = data(f"dialogues/{name}").read_bytes()
    text = (lzma.decompress(content) if name.endswith(".xz") else content).decode()
    return list(map(json.loads, text.strip().split("\n"))) if ".jsonl" in name else json.loads(text)


def right_against_wrong() -> list[list[dict]]:
    """For each question, every pair of a right and a wrong solution."""
    groups = []
    for record in read("gsm8k_solutions.jsonl.xz"):
        right, wrong = (
            [record[name]["solution"] for name in SOLVERS if record[name]["is_correct"] == kind] for kind in (1, 0)
        )
        pairs = [(good, bad) for good, bad in product(right, wrong) if good != bad]
        groups.append([{"prompt": record["question"], "chosen": good, "rejected": bad} for good, bad in pairs])
    return list(filter(None, groups))


def with_reasoning() -> list[list[dict]]:
    """The agent's runs in which the user speaks five times or more. A turn's reasoning is its own words once more."""
    runs = [record["traj"] for record in read("tau_airline.json.xz")]
    for turns in runs:
        while turns[-1]["role"] != "assistant":
            turns.pop()
        for turn in turns:
            if turn["role"] == "assistant":
                turn["reasoning_content"] = turn["content"] or turn["tool_calls"][0]["function"]["arguments"]
    return [[{"messages": turns}] for turns in runs if sum(turn["role"] == "user" for turn in turns) >= 5]


def singly(name: str) -> list[list[dict]]:
    return [[record] for record in read(name)]


@dataclass
class Work:
    groups: Callable[[], list[list[dict]]]  # of records that belong together
    taken: int
    kind: type
    peer_batches: tuple[int, ...]
    template: str = "qwen2_5"
    shares: tuple[bool, ...] = (True,)
    update: int = 8  # samples, as by Trainer's default


WORKS = {
    "dpo": Work(partial(singly, "dpo_en_demo.json"), 16, sb.Preferences, (1, 2)),
    "solutions": Work(right_against_wrong, 10, sb.Preferences, (1, 4)),
    "reasoning": Work(with_reasoning, 3, sb.Tokens, (1,), "qwen3", update=32),
    "instructions": Work(partial(singly, "alpaca_en_demo.json"), 64, sb.Tokens, (1, 4), shares=(False, True)),
}


def strings_in(value: object) -> list[str]:
    if isinstance(value, dict | list):
        return [text for part in (value.values() if isinstance(value, dict) else value) for text in strings_in(part)]
    return [value] if isinstance(value, str) else []


def store_of(work: Work, folder: Path) -> tuple[sb.Tokens | sb.Preferences, transformers.PreTrainedTokenizerFast]:
    """Of the groups at evenly spaced quantiles of length, under a tokenizer that is learnt from them all."""
    groups = sorted(work.groups(), key=lambda group: sum(map(len, strings_in(group))))
    special = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    options = {"vocab_size": VOCABULARY, "split": "gpt2", "unit": "byte", "special": special}
    sb.Tokenizer.train(texts=strings_in(groups), **options).save(file := folder / "tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(file), pad_token=special[0], eos_token=special[2]
    )
    records = [record for n in range(work.taken) for record in groups[int((n + 0.5) * len(groups) / work.taken)]]
    template = Path(find_spec("trl").origin).parent / "chat_templates" / f"{work.template}.jinja"
    return work.kind.build(records, folder / "store", tokenizer=tokenizer, chat_template=template, jobs=1), tokenizer


def llama() -> transformers.LlamaForCausalLM:
    """Its head, which is also its table of embeddings, is a quarter of its weights."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 1408, "num_hidden_layers": 1, "num_attention_heads": 8}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes)
    )


def as_record(sample: dict) -> dict:
    if "chosen" not in sample:
        labels = np.where(sample["loss_mask"], sample["tokens"].astype(int), -100)
        return {"input_ids": sample["tokens"].tolist(), "labels": labels.tolist()}
    prompt = sample["prompt_length"]
    answers = {f"{side}_ids": sample[side][prompt:].tolist() for side in ("chosen", "rejected")}
    return {"prompt_ids": sample["chosen"][:prompt].tolist(), **answers}


def score_every_token(model: torch.nn.Module) -> None:
    """Make TRL's head do the work that it does on a CPU when it is not given the targets alone."""
    places = []

    def before(_, arguments: tuple, inputs: dict) -> None:
        if "hidden_to_keep" in inputs:
            places.append(inputs.pop("hidden_to_keep"))
            labels = torch.full_like(inputs["input_ids"], -100)
            inputs["shift_labels"] = labels.index_copy(1, places[0], inputs["shift_labels"])

    def after(_, arguments: tuple, output: dict) -> None:
        if places:
            kept = places.pop()
            for name in [name for name, values in output.items() if values.ndim == 2]:
                output[name] = output[name][:, kept]

    model.register_forward_pre_hook(before, with_kwargs=True)
    model.register_forward_hook(after)


class Race:
    """Each run is one epoch of the store at a rate of 0, in equally many updates."""

    def __init__(self, work: Work, folder: Path) -> None:
        self.store, self.tokenizer = store_of(work, folder)
        self.folder, self.on_pairs = folder, work.kind is sb.Preferences
        self.update, self.updates = work.update, -(-len(self.store) // work.update)
        self.computed: dict[str, int] = {}

    def peer(self, batch_size: int) -> transformers.Trainer:
        """With the samples wholly sorted by length, which is the best that grouping can do."""
        given = {"train_dataset": datasets.Dataset.from_list(list(map(as_record, self.store)))}
        if not self.on_pairs:
            given["data_collator"] = transformers.DataCollatorForSeq2Seq(self.tokenizer)
        sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": self.update // batch_size}
        trainer = self._trainer(TokenizedDPO if self.on_pairs else transformers.Trainer, given, sizes)
        trainer._get_train_sampler = lambda dataset: np.argsort(self.store.sizes()).tolist()
        return trainer

    def ours(self, share: bool, at_targets: bool) -> transformers.Trainer:
        """With the shortest row that gives no more updates than the peers have."""
        shortest = int(self.store.sizes().max()) * (2 if self.on_pairs else 1)
        strategies = (sb.Packed(capacity, share=share) for capacity in count(shortest, 64))
        strategy = next(one for one in strategies if len(sb.plan(self.store, one)) <= self.updates)
        given = {"train_loader": sb.Loader(self.store, strategy, workers=0)}
        trainer = self._trainer(PlannedDPO if self.on_pairs else Trainer, given, {})
        if not at_targets:
            trainer._may_spare_logits = lambda: False
            if self.on_pairs:
                score_every_token(trainer.model)
                score_every_token(trainer.ref_model)
        return trainer

    def _trainer(self, kind: type, given: dict, options: dict) -> transformers.Trainer:
        options |= {"use_cpu": True, "num_train_epochs": 1, "learning_rate": 0, "report_to": "none"}
        options |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        model = llama()
        if not self.on_pairs:
            return kind(model, transformers.TrainingArguments(str(self.folder), **options), **given)
        config = trl.DPOConfig(str(self.folder), bf16=False, activation_checkpointing=False, max_length=None, **options)
        return kind(model, copy.deepcopy(model), config, processing_class=self.tokenizer, **given)

    def seconds(self, name: str, make: Callable[[], transformers.Trainer]) -> float:
        """From the first step to the last."""
        trainer, times, cells = make(), [], []

        class Clock(transformers.TrainerCallback):
            def on_train_begin(self, *arguments: object, **keywords: object) -> None:
                cells.clear()  # of the check
                times.append(time.process_time())

            def on_train_end(self, *arguments: object, **keywords: object) -> None:
                times.append(time.process_time())

        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: cells.append(ids[0].numel()))
        trainer.add_callback(Clock())
        with redirect_stdout(None):
            trainer.train()
        self.computed[name] = sum(cells)
        return times[1] - times[0]


def measure(work: Work) -> Table:
    torch.set_num_threads(1)
    # TRL's buffer for logits is 32,768 ids wide whatever the vocabulary, which on a CPU costs more than the model.
    trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = VOCABULARY
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    with scratch(0.1) as folder, warnings.catch_warnings(action="ignore", category=sb.DataWarning):
        race = Race(work, folder)
        library = "TRL" if race.on_pairs else "transformers"
        peers = {f"{library}, sorted batches of {size}": partial(race.peer, size) for size in work.peer_batches}
        ours = {
            f"`Packed{'(share=True)' if share else ''}`{'' if at_targets else ', with all logits'}": partial(
                race.ours, share, at_targets
            )
            for share, at_targets in product(work.shares, (False, True))
        }
        seconds = take_turns({name: partial(race.seconds, name, make) for name, make in (peers | ours).items()}, ROUNDS)
        tokens = race.store.summary()["tokens"]
    agree(min(race.computed[name] for name in peers) >= tokens, "a peer has left tokens out")
    best_peer = min(seconds[name] for name in peers)
    table = Table(
        [f"{len(race.store)} samples, {tokens:,} tokens", "tokens computed", "seconds", "against the best peer"]
    )
    for name, own in seconds.items():
        table.add(name, f"{race.computed[name]:,}", own.shown(".1f"), f"{best_peer / own:.2f}×")
    return table


if __name__ == "__main__":
    run({f"tuning-{name}": partial(measure, work) for name, work in WORKS.items()})
