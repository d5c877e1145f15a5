"""What every `build` command prints when it is done."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from snugbatch.cli.output import note, print_json, say
from snugbatch.core.problems import count, quote

if TYPE_CHECKING:
    from snugbatch.datasets.stored import StoredDataset

_SHOWN_FIELDS = 20


def print_built(data: "StoredDataset", *, as_json: bool) -> None:
    summary, built = data.summary(), data.built
    if built is None or built.unchanged:
        note(f"{data.path} is up to date: nothing has changed since it was built.")
    elif built.kept_shards:
        note(f"Kept {count(built.kept_shards, 'finished shard')} and made {built.new_shards:,}.")
    for advice in _advice(data, summary):
        note(advice)
    if as_json:
        print_json({**summary, **(asdict(built) if built else {})})
        return
    amounts = [count(len(data), "sample")]
    if "tokens" in summary:
        amounts.append(count(summary["tokens"], "token"))
    amounts.append(count(summary["shards"], "shard"))
    if summary["errors"]:
        amounts.append(f"{count(summary['errors'], 'bad record')} skipped")
    if summary["warnings"]:
        amounts.append(count(summary["warnings"], "warning"))
    for line in account_lines(summary):
        note(line)
    say(f"{data.path}: {', '.join(amounts)}")


def _advice(data: Any, summary: dict[str, Any]) -> Iterator[str]:
    if summary.get("squeezed"):
        lines, width = count(summary["squeezed"], "line"), summary["options"]["images_scale"]["max_width"]
        yield f"Squeezed {lines} to a width of {width:,}; raise --max-width to keep their ratio."
    if data.kind == "pairs" and data.eos_ids[1] is None:
        yield (
            "The target's tokenizer has no EOS, so a model cannot learn where a translation ends."
            " Train it with --special '<eos>', or give codes a --target-vocab."
        )


def account_lines(summary: dict[str, Any]) -> list[str]:
    """Takes the build's account out of a summary, and words it."""
    lines = []
    for key, label in (("read_fields", "Read"), ("unused_fields", "Not read")):
        if fields := [f"{quote(name)} in {count(own, 'record')}" for name, own in summary.pop(key, {}).items()]:
            more = f" and {len(fields) - _SHOWN_FIELDS:,} more" * (len(fields) > _SHOWN_FIELDS)
            lines.append(f"{label}: {', '.join(fields[:_SHOWN_FIELDS])}{more}.")
    for key, label in (
        ("guesses", "Guessed"),
        ("lost", "Dropped by the chat template"),
        ("passed_over", "Passed over"),
    ):
        lines += [f"{label}: {name} ({count(times, 'time')})." for name, times in summary.pop(key, {}).items()]
    return lines
