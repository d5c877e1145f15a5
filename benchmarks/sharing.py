"""What `share` saves on real dialogues, and what it costs to plan and to load."""

import json
import lzma
import warnings
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
from transformers import AutoTokenizer

import snugbatch as sb
from benchmarks.harness import Table, agree, data, race, run, scratch
from snugbatch.planning.loads import row_loads

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
_MILLION = 1_000_000


def _read(name: str) -> list[dict]:
    content = data(f"dialogues/{name}").read_bytes()
    text = (lzma.decompress(content) if name.endswith(".xz") else content).decode()
    return list(map(json.loads, text.strip().split("\n"))) if ".jsonl" in name else json.loads(text)


def _turn(role: str, text: str) -> list[dict]:
    return [{"role": role, "content": text}]


def _solutions() -> Iterator[dict]:
    for record in _read("gsm8k_solutions.jsonl.xz"):
        for solver in _SOLVERS:
            yield {"messages": _turn("user", record["question"]) + _turn("assistant", record[solver]["solution"])}


def _agent_runs() -> list[dict]:
    return [{"messages": record["traj"]} for record in _read("tau_airline.json.xz")]


def _by_turn(records: list[dict]) -> Iterator[dict]:
    """A sample for each of the user's turns, in which only what follows that turn carries loss."""
    for record in records:
        turns = record["messages"]
        asked = [place for place, turn in enumerate(turns) if turn["role"] == "user"]
        for start, stop in pairwise([*asked, len(turns)]):
            if stop > start + 1:
                sample = {"prompt": turns[: start + 1], "completion": turns[start + 1 : stop]}
                yield sample | {"tools": record.get("tools")}


def _stores(folder: Path) -> Iterator[tuple[str, sb.Tokens | sb.Preferences, int]]:
    """Each with its name and the length of its rows, and without the samples that are too long for those."""
    tokenizer, templates = (
        AutoTokenizer.from_pretrained(_MODEL),
        Path(find_spec("trl").origin).parent / "chat_templates",
    )
    reasoning = _read("reason_tool_use_demo_50.jsonl")
    for number, (name, kind, records, template, capacity) in enumerate(
        [
            ("instructions", sb.Tokens, _read("alpaca_en_demo.json"), "qwen2_5", 4096),
            ("tool calls", sb.Tokens, _read("glaive_toolcall_en_demo.json"), "qwen2_5", 8192),
            ("preferences", sb.Preferences, _read("dpo_en_demo.json"), "qwen2_5", 8192),
            ("four solutions a question", sb.Tokens, list(_solutions()), "qwen2_5", 4096),
            ("an agent's runs", sb.Tokens, _agent_runs(), "qwen2_5", 32_768),
            ("an agent's runs, a sample a turn", sb.Tokens, list(_by_turn(_agent_runs())), "qwen2_5", 32_768),
            ("reasoning, a sample a turn", sb.Tokens, list(_by_turn(reasoning)), "qwen3", 16_384),
        ]
    ):
        options = {"tokenizer": tokenizer, "chat_template": templates / f"{template}.jinja", "jobs": 1}
        with warnings.catch_warnings(action="ignore", category=sb.DataWarning):
            store = kind.build(records, folder / str(number), **options)
        yield name, store.select(store.sizes() <= capacity // (2 if kind is sb.Preferences else 1)), capacity


def _reuse_by_tokens(store: sb.Tokens | sb.Preferences, capacity: int) -> float:
    """If the sequences are sorted by their very ids, share all that carries no loss, and fill rows in that order."""
    sequences = []
    for sample in store:
        if "chosen" in sample:
            sequences += [(sample[side].tolist(), sample["prompt_length"]) for side in ("chosen", "rejected")]
        else:
            sequences.append((sample["tokens"].tolist(), int(np.append(sample["loss_mask"], True).argmax())))
    computed, room, before = 0, 0, []
    for ids, prompt in sorted(sequences):
        start = ids[: max(prompt - 1, 0)]
        alike = next((at for at, (a, b) in enumerate(zip(start, before, strict=False)) if a != b), len(before))
        cost = len(ids) - min(alike, len(start))
        if cost > room:
            cost, room = len(ids), capacity
        computed, room, before = computed + cost, room - cost, start
    return sum(len(ids) for ids, _ in sequences) / computed


def _mean_of_fuller_rows(plan: sb.Plan) -> float:
    """Of all but the emptiest, which has what is left over and weighs much in a short epoch."""
    return np.sort(row_loads(plan._layout.bins, plan._pieces.computed())[:, 0])[1:].mean()


def _load(store: sb.Tokens | sb.Preferences, plan: sb.Plan) -> None:
    for _ in range(10):
        for batch in plan.batches():
            store.collate(batch)


def sharing() -> Table:
    table = Table(["data", "row", "rows", "reuse", "sorted by ids", "fill", "but for one row", "loading ÷ unshared"])
    with scratch(0.2) as folder:
        for name, store, capacity in _stores(folder):
            plans = {str(share): sb.plan(store, sb.Packed(capacity, share=share)) for share in (False, True)}
            stats = plans["True"].stats
            agree(stats.tokens == plans["False"].stats.tokens, "the plans deliver different tokens")
            seconds = race({share: partial(_load, store, plan) for share, plan in plans.items()}, rounds=5)
            reuses = f"{stats.reuse:.2f}", f"{_reuse_by_tokens(store, capacity):.2f}"
            fills = f"{stats.fill:.1%}", f"{_mean_of_fuller_rows(plans['True']) / capacity:.1%}"
            speed = f"{seconds['False'] / seconds['True']:.2f}"
            table.add(name, f"{capacity:,}", f"{stats.steps:,}", *reuses, *fills, speed)
    return table


def sharing_planning() -> Table:
    """Each sample has a system prompt of 40 tokens, a question of 30 and an answer of up to 400."""
    rng, table = np.random.default_rng(0), Table(["1M samples, 8 ranks", "ms", "÷ `np.argsort`", "reuse", "fill"])
    lengths = 70 + rng.integers(1, 401, _MILLION)
    offsets = np.append(0, lengths.cumsum())
    for name, answers in ("an answer a question", 1), ("four answers a question", 4):
        ids, questions = np.ones(offsets[-1], np.int32), rng.integers(0, _MILLION // answers, _MILLION)
        questions = questions if answers > 1 else np.arange(_MILLION)
        for place in range(70):  # A negative id carries no loss.
            ids[offsets[:-1] + place] = -1 - {40: questions % 1000, 41: questions // 1000}.get(place, place)
        with scratch(1) as folder:
            store = sb.Tokens.build(pa.table({"tokens": pa.LargeListArray.from_arrays(offsets, ids)}), folder)
            plan = partial(sb.plan, store, sb.Packed(4096, share=True), world_size=8, accumulation=4)
            stats = plan().stats
            seconds = race({"plan": plan, "sort": partial(np.argsort, lengths, kind="stable")}, rounds=5)
        times = f"{1000 * seconds['plan']:.0f}", f"{seconds['plan'] / seconds['sort']:.1f}"
        table.add(name, *times, f"{stats.reuse:.2f}", f"{stats.fill:.1%}")
    return table


if __name__ == "__main__":
    run({"sharing": sharing, "sharing_planning": sharing_planning})
