"""Building dialogues, beside transformers' `apply_chat_template`."""

import json
import shutil
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import snugbatch as sb
from benchmarks.harness import Table, agree, data, race, run, scratch

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MEGABYTES = 10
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


def _compare(records: list[dict], template: str | None) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(_MODEL)
    if template:
        tokenizer.chat_template = (
            Path(find_spec("trl").origin).parent / f"chat_templates/{template}.jinja"
        ).read_text()
    lines = "".join(json.dumps(record) + "\n" for record in records)
    copies = round(_MEGABYTES * 1e6 / len(lines))
    results = {}

    def theirs() -> None:
        results["theirs"] = [
            tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), return_dict=False)
            for record in records * copies
        ]

    with scratch(0.1) as folder, warnings.catch_warnings(action="ignore", category=sb.DataWarning):
        (file := folder / "dialogues.jsonl").write_text(lines * copies, "utf-8")

        def ours() -> None:
            shutil.rmtree(folder / "store", ignore_errors=True)  # A build would keep its shards.
            results["ours"] = sb.Tokens.build(file, folder / "store", tokenizer=tokenizer, jobs=1)

        seconds = race({"ours": ours, "theirs": theirs})
        built, ids = results["ours"], results["theirs"]
        agree(all(np.array_equal(built[i]["tokens"], row) for i, row in enumerate(ids)), "the ids")
    return [f"{seconds['ours']:.2f} s", f"{seconds['theirs']:.2f} s", f"{seconds['theirs'] / seconds['ours']:.1f}"]


def dialogue_build() -> Table:
    table = Table(["dialogues", "template", "snugbatch", "`apply_chat_template`", "ratio"])
    instructions = [_from_alpaca(record) for record in _read("alpaca_en_demo.json")]
    calls = [_from_sharegpt(record) for record in _read("glaive_toolcall_en_demo.json")]
    table.add("instructions", "SmolLM2", *_compare(instructions, None))
    table.add("with tool calls", "Qwen3", *_compare(calls, "qwen3"))
    return table


if __name__ == "__main__":
    run({"dialogue_build": dialogue_build})
