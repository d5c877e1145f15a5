"""A small GPT on one CPU core under transformers' Trainer: its speed, and what it learns, for each way of batching."""

import lzma
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import numpy as np
import torch
import transformers
import trl
from transformers.trainer_pt_utils import get_length_grouped_indices

import snugbatch as sb
from benchmarks.harness import DOCS, Table, Timing, agree, data, run, scratch
from snugbatch.integrations.transformers import Trainer

VOCABULARY = 1024
BATCH_SIZE = 8  # Trainer's default
GROUPED_BATCHES = 50  # how many Trainer sorts at a time when it groups by length
DEFAULT, GROUPED, TRL = "Trainer, default batches of 8", "Trainer, grouped by length", "TRL, packing"
# By the number of batches that it sorts the 8 samples of an update into.
REBALANCED = {f"Trainer, `batch_rebalance` into {parts}": parts for parts in (2, 4)}
PADDED, PACKED = "snugbatch `Padded`", "snugbatch `Packed`"


@dataclass
class Corpus:
    """Samples of real text with the real lengths, and strategies that give updates as large as the default's."""

    folder: Path
    tokenizer: transformers.PreTrainedTokenizerFast
    train: sb.Tokens

    def __post_init__(self) -> None:
        lengths = self.train.sizes()
        updates, self.update_tokens = len(lengths) / BATCH_SIZE, round(BATCH_SIZE * lengths.mean())
        budgets = range(self.update_tokens, 2 * self.update_tokens, 4)
        padded = next(sb.Padded(budget) for budget in budgets if len(sb.plan(lengths, sb.Padded(budget))) <= updates)
        self.strategies = {PADDED: padded, PACKED: sb.Packed(self.update_tokens)}
        self.records = datasets.Dataset.from_dict({"input_ids": [sample["tokens"].tolist() for sample in self.train]})


def real_lengths(divisor: int) -> np.ndarray:
    lengths = np.random.default_rng(0).permutation(np.load(data("lengths/sft_gpt2.npy")))
    return np.maximum(np.minimum(lengths, 2048) // divisor, 2)


def default_padding(lengths: np.ndarray) -> float:
    """The share of padding in batches of 8, for lengths in random order."""
    batches = lengths[: len(lengths) // BATCH_SIZE * BATCH_SIZE].reshape(-1, BATCH_SIZE)
    return 1 - batches.mean() / batches.max(axis=1).mean()


@contextmanager
def text_cut_to(lengths: np.ndarray) -> Iterator[tuple[Path, transformers.PreTrainedTokenizerFast, sb.Tokens]]:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    text = lzma.decompress(data("text/en.txt.xz").read_bytes()).decode()[: 5 * int(lengths.sum())]
    tokenizer = sb.Tokenizer.train(texts=[text], vocab_size=VOCABULARY, split="gpt2", unit="byte", special=["<pad>"])
    records = np.split(tokenizer.encode(text), np.cumsum(lengths))[:-1]
    with scratch(0.1) as folder:
        tokenizer.save(folder / "tokenizer.json")
        theirs = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json"), pad_token="<pad>", eos_token="<pad>"
        )
        store = sb.Tokens.build(({"tokens": ids.tolist()} for ids in records), folder / "store")
        agree(np.array_equal(store.sizes(), lengths), "the samples do not have the real lengths")
        yield folder, theirs, store


def small_gpt(width: int, seed: int) -> transformers.GPT2LMHeadModel:
    torch.manual_seed(seed)
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=width, n_layer=2, n_head=width // 32, **no_dropout)
    return transformers.GPT2LMHeadModel(config)


def trainer_for(
    name: str, model: torch.nn.Module, corpus: Corpus, seed: int, **options: object
) -> transformers.Trainer:
    options |= {"output_dir": str(corpus.folder), "seed": seed, "use_cpu": True, "report_to": "none"}
    options |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    if name in corpus.strategies:
        loader = sb.Loader(corpus.train, corpus.strategies[name], seed=seed)
        return Trainer(model, transformers.TrainingArguments(**options), train_loader=loader)
    if name == TRL:
        options |= {"packing": True, "max_length": corpus.update_tokens, "per_device_train_batch_size": 1}
        config = trl.SFTConfig(**options, bf16=False, activation_checkpointing=False, pad_to_multiple_of=None)
        return trl.SFTTrainer(model, config, train_dataset=corpus.records, processing_class=corpus.tokenizer)
    if parts := REBALANCED.get(name):
        options |= {"per_device_train_batch_size": BATCH_SIZE // parts, "gradient_accumulation_steps": parts}
        options |= {"train_sampling_strategy": "batch_rebalance"}
    collator = transformers.DataCollatorForLanguageModeling(corpus.tokenizer, mlm=False)
    trainer = transformers.Trainer(model, transformers.TrainingArguments(**options), collator, corpus.records)
    if name == GROUPED:
        # "group_by_length" as it works on data of real size. On a set this small it would sort fewer batches at a time.
        order = get_length_grouped_indices(corpus.train.sizes().tolist(), BATCH_SIZE, mega_batch_mult=GROUPED_BATCHES)
        trainer._get_train_sampler = lambda dataset: order
    return trainer


@dataclass
class Meter(transformers.TrainerCallback):
    """Measures a run from its first step to its last, apart from the time that `evaluate` takes."""

    evaluate: Callable[[], float] | None = None
    updates: int = 0
    tokens: int = 0
    cells: int = 0
    seconds: float = 0.0
    waiting: float = 0.0
    curve: list[tuple[float, float]] = field(default_factory=list)

    @property
    def padding(self) -> float:
        return 1 - self.tokens / self.cells

    def measure(self, trainer: transformers.Trainer) -> "Meter":
        draw = trainer.get_batch_samples

        def metered(batches: Iterator[dict]) -> Iterator[dict]:
            start = time.perf_counter()
            for batch in batches:
                self.waiting += time.perf_counter() - start
                targets = batch["labels"].numpy() != -100
                targets[:, 0] = False
                self.tokens += int(targets.sum() + (targets[:, 1:] > targets[:, :-1]).sum())  # with each first token
                self.cells += targets.size
                yield batch
                start = time.perf_counter()

        trainer.get_batch_samples = lambda batches, *rest: draw(metered(batches), *rest)
        trainer.add_callback(self)
        with redirect_stdout(None):
            self.updates = trainer.train().global_step
        return self

    def on_train_begin(self, *arguments: object, **keywords: object) -> None:
        self.began, self.clock = time.perf_counter(), time.process_time()

    def on_step_end(self, args: object, state: transformers.TrainerState, *rest: object, **keywords: object) -> None:
        self.seconds += time.process_time() - self.clock
        self.wall_seconds = time.perf_counter() - self.began
        if self.evaluate and (state.max_steps - state.global_step) % (state.max_steps // 5 + 1) == 0:
            self.curve.append((self.seconds, self.evaluate()))
        self.clock = time.process_time()


def throughput(updates: int = GROUPED_BATCHES, rounds: int = 3) -> Table:
    """One epoch of evenly spaced quantiles of the lengths: a random draw this small would not pad as the whole does."""
    names, runs = [DEFAULT, GROUPED, *REBALANCED, TRL, PACKED, PADDED], []
    lengths, size = real_lengths(divisor=4), updates * BATCH_SIZE
    quantiles = np.quantile(lengths, (np.arange(size) + 0.5) / size, method="nearest")
    with text_cut_to(np.random.default_rng(0).permutation(quantiles)) as parts:
        samples = Corpus(*parts)
        for _ in range(rounds):
            for name in names:
                trainer = trainer_for(name, small_gpt(128, 0), samples, 0, num_train_epochs=1)
                runs.append((name, Meter().measure(trainer)))
    meters = {name: [run for of, run in runs if of == name] for name in names}
    agree({run.tokens for _, run in runs} == {quantiles.sum()}, "the runs saw different tokens")
    agree(abs(meters[DEFAULT][0].padding - default_padding(lengths)) < 0.01, "the default pads unlike on all lengths")
    speeds = {name: own[0].tokens / Timing([run.seconds for run in own]) for name, own in meters.items()}
    best_peer = max(speed for name, speed in speeds.items() if name not in (PADDED, PACKED))
    against = ["against default", "against the best peer"]
    table = Table(["batches", "tokens an update", "padding", "real tokens a second", *against, "waiting"])
    for name, (meter, *_) in meters.items():
        agree(abs(meter.updates / updates - 1) < 0.05, f"{name} has updates of another size")
        table.add(
            name,
            f"{meter.tokens / meter.updates:,.0f}",
            f"{meter.padding:.0%}",
            f"{speeds[name]:,.0f}",
            f"{speeds[name] / speeds[DEFAULT]:.2f}×",
            f"{speeds[name] / best_peer:.2f}×",
            f"{np.median([run.waiting / run.wall_seconds for run in meters[name]]):.2%}",
        )
    return table


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, held_out: sb.Tokens) -> float:
    loader = sb.Loader(held_out, sb.Padded(1024), shuffle=False, workers=0, tensors="torch")
    sums = [(model(**batch).loss * batch["num_items_in_batch"], batch["num_items_in_batch"]) for batch in loader]
    return float(sum(loss for loss, _ in sums) / sum(targets for _, targets in sums))


def learning(samples: int = 3400, seeds: int = 3) -> Table:
    """One epoch, so that every run sees exactly the same tokens."""
    runs: dict[str, list[Meter]] = {DEFAULT: [], PACKED: [], PADDED: []}
    options = {"num_train_epochs": 1, "learning_rate": 3e-3, "warmup_steps": 20}
    with text_cut_to(real_lengths(divisor=8)[:samples]) as (folder, tokenizer, store):
        train, held_out = store.split(200)
        texts = Corpus(folder, tokenizer, train)
        for seed in range(seeds):
            for name, meters in runs.items():
                model = small_gpt(64, seed)
                meter = Meter(lambda model=model: held_out_loss(model, held_out))
                meters.append(meter.measure(trainer_for(name, model, texts, seed, **options)))
    agree(len({meter.tokens for meters in runs.values() for meter in meters}) == 1, "the runs saw different tokens")
    if "--write" in sys.argv:
        plot(runs, DOCS / "training-loss.svg")
    losses = {name: [meter.curve[-1][1] for meter in meters] for name, meters in runs.items()}
    table = Table(["batches", "held-out loss of each seed", "mean", "against default", "seconds"])
    for name, meters in runs.items():
        table.add(
            name,
            ", ".join(f"{loss:.3f}" for loss in losses[name]),
            f"{np.mean(losses[name]):.3f}",
            f"{np.mean(losses[name]) / np.mean(losses[DEFAULT]) - 1:+.2%}",
            f"{np.mean([meter.seconds for meter in meters]):.1f}",
        )
    return table


def whisper() -> Table:
    """The wall time that the training thread takes to draw its batches, waiting included."""
    clips = np.random.default_rng(0).uniform(-0.5, 0.5, (100, 10 * 16_000))
    records = [{"audio": {"array": clip, "sampling_rate": 16_000}, "labels": [1] * 30} for clip in clips]
    fields = {"audio": sb.fields.Audio(), "labels": sb.fields.Text()}
    table = Table(["workers", "seconds a step", "on data", "share"])

    layer = {"layers": 1, "attention_heads": 2, "ffn_dim": 512}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in layer.items()}
    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(vocab_size=VOCABULARY, d_model=128, **sizes, **special)

    class Timed(Trainer):
        def get_batch_samples(self, *args):
            started = time.perf_counter()
            drawn = super().get_batch_samples(*args)
            draws.append((started, time.perf_counter()))
            return drawn

    with scratch(0.1) as folder:
        speech = sb.Records.build(records, folder / "speech", fields=fields)
        for workers in (0, 2):
            draws: list[tuple[float, float]] = []
            args = transformers.TrainingArguments(folder, num_train_epochs=1, save_strategy="no", use_cpu=True)
            loader = sb.Loader(speech, sb.Padded(batch_size=2), workers=workers)
            model = transformers.WhisperForConditionalGeneration(config)
            extractor = transformers.WhisperFeatureExtractor()
            with redirect_stdout(sys.stderr):
                Timed(model, args, train_loader=loader, processing_class=extractor).train()
            step, on_data = (time.perf_counter() - draws[0][0]) / len(draws), np.diff(draws).mean()
            table.add(str(workers), f"{step:.2f}", f"{on_data:.4f}", f"{on_data / step:.2%}")
    return table


def plot(runs: dict[str, list[Meter]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for number, (name, meters) in enumerate(runs.items()):
        lines = [axes.plot(*zip(*meter.curve, strict=True), ".-", color=f"C{number}", lw=1)[0] for meter in meters]
        lines[0].set_label(name.replace("`", ""))
    axes.set(xlabel="CPU seconds of training", ylabel="held-out loss", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    run({"training-throughput": throughput, "training-loss": learning, "training-whisper": whisper})
