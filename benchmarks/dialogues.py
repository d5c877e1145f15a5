"""Building dialogues, beside transformers' `apply_chat_template` and TRL's `SFTTrainer`.

Libraries are imported where they are used, so that a timed process pays only for its own.
"""

import datetime
import json
import operator
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Table, agree, data, race, run, scratch, take_turns

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MEGABYTES = 10
_ROUNDS = 3
_ROW = 2048
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def _read(name: str) -> list[dict]:
    return json.loads(data(f"dialogues/{name}").read_text("utf-8"))


def _from_alpaca(record: dict) -> dict:
    prompt = "\n".join(filter(None, (record["instruction"], record["input"])))
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": record["output"]}]}


def _from_sharegpt(record: dict) -> dict:
    messages = [
        {"role": _ROLES[turn["from"]], "content": turn["value"]}
        if turn["from"] in _ROLES
        else {"role": "assistant", "tool_calls": [{"type": "function", "function": json.loads(turn["value"])}]}
        for turn in record["conversations"]
    ]
    tools = [{"type": "function", "function": tool} for tool in json.loads(record["tools"])]
    return {"messages": messages, "tools": tools or None}


def _shortened(record: dict) -> dict:
    return {"messages": [{**turn, "content": turn["content"][:110]} for turn in record["messages"]]}


def _compare(records: list[dict], template: str | None) -> list[str]:
    from transformers import AutoTokenizer

    import snugbatch as sb

    tokenizer = AutoTokenizer.from_pretrained(_MODEL)
    if template:
        tokenizer.chat_template = (
            Path(find_spec("trl").origin).parent / f"chat_templates/{template}.jinja"
        ).read_text()
    lines = "".join(json.dumps(record) + "\n" for record in records)
    copies = round(_MEGABYTES * 1e6 / len(lines))
    results, today = {}, datetime.date.today()  # transformers gives a template the present date.

    def theirs() -> None:
        results["theirs"] = [
            tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), return_dict=False)
            for record in records * copies
        ]

    with scratch(0.1) as folder, warnings.catch_warnings(action="ignore", category=sb.DataWarning):
        (file := folder / "dialogues.jsonl").write_text(lines * copies, "utf-8")

        def ours() -> None:
            shutil.rmtree(folder / "store", ignore_errors=True)  # A build would keep its shards.
            results["ours"] = sb.Tokens.build(file, folder / "store", tokenizer=tokenizer, date=today, jobs=1)

        seconds = race({"ours": ours, "theirs": theirs})
        built, ids = results["ours"], results["theirs"]
        agree(all(np.array_equal(built[i]["tokens"], row) for i, row in enumerate(ids)), "the ids")
    return [f"{seconds['ours']:.2f} s", f"{seconds['theirs']:.2f} s", f"{seconds['theirs'] / seconds['ours']:.1f}"]


def dialogue_build() -> Table:
    table = Table(["dialogues", "template", "snugbatch", "`apply_chat_template`", "ratio"])
    instructions = [_from_alpaca(record) for record in _read("alpaca_en_demo.json")]
    calls = [_from_sharegpt(record) for record in _read("glaive_toolcall_en_demo.json")]
    table.add("instructions", "SmolLM2", *_compare(instructions, None))
    short = list(map(_shortened, instructions))
    for name, template in {"Qwen3": "qwen3", "gpt-oss": "gptoss"}.items():
        table.add("instructions", name, *_compare(instructions, template))
        table.add("the same, cut to 110 characters a turn", name, *_compare(short, template))
    table.add("with tool calls", "Qwen3", *_compare(calls, "qwen3"))
    return table


def _first_batch_of_ours(file: str, folder: str) -> Iterable[Any]:
    import snugbatch as sb

    store = sb.Tokens.build(file, folder, tokenizer=_MODEL, jobs=1)
    next(iter(sb.Loader(store, sb.Packed(_ROW), workers=0)))
    return (sample["tokens"] for sample in store)


def _first_batch_of_trl(file: str, folder: str) -> Iterable[Any]:
    import datasets
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    tiny = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **tiny))
    config = trl.SFTConfig(folder, packing=True, max_length=_ROW, bf16=False, use_cpu=True, report_to=[])
    records = datasets.Dataset.from_parquet(file, cache_dir=folder)
    trainer = trl.SFTTrainer(model, config, train_dataset=records, processing_class=tokenizer)
    next(iter(trainer.get_train_dataloader()))
    return (row["input_ids"] for row in trainer.train_dataset)


_FIRST_BATCH = {"snugbatch": _first_batch_of_ours, "`SFTTrainer`": _first_batch_of_trl}


def _time_this_process(name: str, file: str, folder: str) -> None:
    """Prints its CPU time up to the first batch, and then how often each id occurs in the whole epoch."""
    rows = _FIRST_BATCH[name](file, folder)
    print(json.dumps([time.process_time(), np.bincount(np.concatenate(list(rows))).tolist()]))


def first_batch() -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    records, counts = _read("alpaca_en_demo.json"), {}
    numbered = ({**own, "input": f"{own['input']} ({n})"} for n, own in zip(range(50_000), cycle(records)))
    with scratch(1) as folder:
        pq.write_table(pa.Table.from_pylist(list(map(_from_alpaca, numbered))), file := folder / "dialogues.parquet")

        def new_process(name: str) -> float:
            program = f"import sys; from {__spec__.name} import _time_this_process; _time_this_process(*sys.argv[1:])"
            command = [sys.executable, "-c", program, name, file, tempfile.mkdtemp(dir=folder)]
            printed = subprocess.run(command, capture_output=True, check=True).stdout
            seconds, counts[name] = json.loads(printed.splitlines()[-1])
            return seconds

        ours, theirs = take_turns({name: partial(new_process, name) for name in _FIRST_BATCH}, _ROUNDS).values()
    agree(operator.eq(*counts.values()), "the ids")
    table = Table(["a new process, to its first packed batch", *_FIRST_BATCH, "ratio"])
    table.add("50,000 dialogues in Parquet", f"{ours:.1f} s", f"{theirs:.1f} s", f"{theirs / ours:.1f}")
    return table


if __name__ == "__main__":
    run({"dialogue_build": dialogue_build, "first-batch": first_batch})
