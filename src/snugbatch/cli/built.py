"""What every `build` command prints when it is done."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from snugbatch.cli.output import note, print_json, say
from snugbatch.core.problems import count, quote

if TYPE_CHECKING:
    from snugbatch.datasets.stored import StoredDataset


def print_built(data: "StoredDataset", *, as_json: bool) -> None:
    summary, built = data.summary(), data.built
    if built is None or built.unchanged:
        note(f"{data.path} is up to date: nothing has changed since it was built.")
    elif built.kept_shards:
        note(f"Kept {count(built.kept_shards, 'finished shard')} and made {built.new_shards:,}.")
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
    if unused := summary.get("unused_fields"):
        listed = (f"{quote(name)} in {count(records, 'record')}" for name, records in unused.items())
        note(f"Not read: {', '.join(listed)}.")
    say(f"{data.path}: {', '.join(amounts)}")
