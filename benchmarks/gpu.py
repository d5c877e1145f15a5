"""What only GPUs can show: pinned memory, bfloat16, variable-length kernels, and `balance` over several ranks.

    torchrun --nproc-per-node 8 -m benchmarks.gpu --attention flash_attention_2

`use_packed_attention` is always among the runs, and needs nothing installed; without FlashAttention, give `sdpa`.
It makes up its data, and is not among those that `python -m benchmarks` runs. The first table is of documents with
long-tailed lengths; the second, of prompts with four answers each.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import transformers
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import snugbatch as sb
from benchmarks.harness import Table, agree, scratch
from snugbatch.integrations.transformers import check_packing, logits_at_targets, use_packed_attention

VOCABULARY, WARM_UP = 8192, 3
OURS, AT_TARGETS = "use_packed_attention", "`logits_at_targets`"


def options_from(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--attention", default="flash_attention_2", help="transformers' name of the kernel to compare")
    parser.add_argument("--tokens", type=int, default=16_384, help="in a batch")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=60, help="about so many in the epoch that is timed")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    return parser.parse_args(arguments)


def llama(options: argparse.Namespace, attention: str) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": options.width, "intermediate_size": 4 * options.width, "num_hidden_layers": options.layers}
    sizes |= {"num_attention_heads": max(options.width // 128, 1), "max_position_embeddings": options.tokens}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes)
    stock = "sdpa" if attention == OURS else attention
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=stock, dtype=torch.bfloat16)
    if attention == OURS:
        use_packed_attention(model)
    return model.to(options.device)


def documents(options: argparse.Namespace, ranks: int) -> list[np.ndarray]:
    rng, wanted = np.random.default_rng(0), options.tokens * options.steps * ranks
    lengths = rng.lognormal(np.log(options.tokens / 24), 1.5, wanted // 2).clip(2, options.tokens).astype(int)
    return [rng.integers(0, VOCABULARY, length) for length in lengths[: lengths.cumsum().searchsorted(wanted)]]


def answers(options: argparse.Namespace, ranks: int) -> Iterator[dict]:
    """A prompt is about twice as long as an answer."""
    rng, left = np.random.default_rng(0), options.tokens * options.steps * ranks

    def text(median: float) -> list[int]:
        length = int(np.clip(rng.lognormal(np.log(median), 0.7), 3, options.tokens // 4))
        return rng.integers(0, VOCABULARY, length).tolist()

    while left > 0:
        prompt = text(options.tokens / 32)
        for answer in [text(options.tokens / 64) for _ in range(4)]:
            yield {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
            left -= len(prompt) + len(answer)


def epoch(model: torch.nn.Module, loader: sb.Loader, device: str, at_targets: bool) -> tuple[float, float]:
    """The seconds of one epoch, after a few steps to warm up, and its summed loss over all ranks.

    The optimizer does all its work at a rate of 0, so that every run must give the same loss.
    """
    model = DistributedDataParallel(model) if distributed.is_initialized() else model
    optimizer, summed = torch.optim.AdamW(model.parameters(), lr=0), torch.zeros((), device=device)

    def step(batch: dict) -> torch.Tensor:
        batch = {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}
        (loss := model(**logits_at_targets(batch) if at_targets else batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach() * batch["num_items_in_batch"]

    float(sum(step(loader[number % len(loader)]) for number in range(WARM_UP)))  # Reading a loss waits for the device.
    start = time.perf_counter()
    for batch in loader:
        summed += step(batch)
    if distributed.is_initialized():
        distributed.all_reduce(summed)
    total = float(summed)
    return time.perf_counter() - start, total


def measure(options: argparse.Namespace) -> Table:
    packed, kernel, pinned = sb.Packed(options.tokens), options.attention, {"device": options.device}
    runs = [
        ("`Padded`", sb.Padded(options.tokens), "sdpa", pinned),
        ("`Packed`", packed, "sdpa", pinned),
        ("`Packed`", packed, OURS, pinned),
        ("`Packed`, without pinned memory", packed, kernel, {}),
        ("`Packed`", packed, kernel, pinned),
        ("`Packed(balance=True)`", sb.Packed(options.tokens, balance=True), kernel, pinned),
    ]
    return compare(options, documents, runs)


def measure_sharing(options: argparse.Namespace) -> Table:
    packed, shared, pinned = (
        sb.Packed(options.tokens),
        sb.Packed(options.tokens, share=True),
        {"device": options.device},
    )
    runs = [
        ("`Padded`", sb.Padded(options.tokens), "sdpa", pinned),
        ("`Packed`", packed, options.attention, pinned),
        ("`Packed`", packed, OURS, pinned),
        ("`Packed(share=True)`", shared, OURS, pinned),
        (f"`Packed(share=True)`, {AT_TARGETS}", shared, OURS, pinned),
    ]
    return compare(options, answers, runs)


def compare(options: argparse.Namespace, records: Callable, runs: list[tuple]) -> Table:
    ranks = distributed.get_world_size() if distributed.is_initialized() else 1
    table, losses = Table(["batches", "attention", "ms a step", "real tokens a second", "loss a token"]), []
    with scratch(1) as folder:
        data = sb.Tokens.build(list(records(options, ranks)), folder / "store")
        targets = sum(
            int(batch["num_items_in_batch"]) for batch in sb.Loader(data, sb.Packed(options.tokens), world_size=1)
        )
        for name, strategy, attention, moving in runs:
            model, loader = llama(options, attention), sb.Loader(data, strategy, tensors="torch", **moving)
            agree(strategy.pads or check_packing(model, loader), f"{attention} lets packed documents see each other")
            steps, tokens = len(loader), loader.plan.stats.tokens
            seconds, loss = epoch(model, loader, options.device, AT_TARGETS in name)
            losses.append(loss / targets)
            table.add(name, attention, f"{1000 * seconds / steps:.1f}", f"{tokens / seconds:,.0f}", f"{losses[-1]:.4f}")
    agree(max(losses) < 1.001 * min(losses), "the runs have different losses")
    return table


def main() -> None:
    options = options_from(None)
    if options.device == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("torch finds no GPU; --device cpu --attention sdpa tries the script at a small size")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        distributed.init_process_group()
    tables = measure(options), measure_sharing(options)
    if os.environ.get("RANK", "0") == "0":
        print(*tables, sep="\n\n")
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
