"""`snugbatch plan --updates`: what a stream of one phase would deliver."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from snugbatch.cli.output import note, print_json, print_table, say
from snugbatch.cli.strategy_flags import numbers, strategy_from_flags
from snugbatch.core.problems import count
from snugbatch.datasets.epochs import usual_strategies
from snugbatch.datasets.stored import StoredDataset
from snugbatch.loading.streaming.phases import Phase
from snugbatch.loading.streaming.sources import Sources
from snugbatch.loading.streaming.stream import Stream
from snugbatch.planning.strategies import strategy_to_json


def print_run(
    parts: Sequence[StoredDataset],
    updates: int,
    weights: str | None,
    flags: dict[str, Any],
    options: dict[str, Any],
    *,
    as_json: bool,
    html: Path | None,
) -> None:
    """Without `weights`, each source has its natural share."""
    if len(named := {str(part.path): part for part in parts}) < len(parts):
        raise ValueError("a store is given twice; give it once, with the sum of its weights")
    sources = Sources(named)
    strategy: Any = strategy_from_flags(usual_strategies(sources.kind), flags)
    if weights is None:
        shares = [float(sources.survey(name, sources.fitted(Phase(updates, strategy)))[0]) for name in named]
    elif len(shares := numbers("--weights", weights)) != len(parts):
        raise ValueError(f"there are {len(shares)} weights for {count(len(parts), 'store')}; give one for each")
    phase = Phase(updates, strategy, weights=dict(zip(named, shares, strict=True)))
    stream = Stream(named, [phase], rank=0, workers=0, **options)
    stats = stream.stats
    tokens = sum(one.tokens[0] for one in stats.values())
    if as_json:
        listed = [{"name": name, **asdict(one)} for name, one in stats.items()]
        run = {"strategy": strategy_to_json(strategy), **options, "updates": updates, "steps": len(stream)}
        print_json({**run, "tokens": tokens, "sources": listed})
    else:
        steps = f"{len(stream):,} on each of {count(stream.world_size, 'rank')}"
        print_table([("updates", f"{updates:,}"), ("steps", steps), ("tokens", f"about {tokens:,}")])
        say()
        rows = [(name, f"{one.samples:,}", f"{one.shares[0]:.1%}", f"{one.passes:.3g}") for name, one in stats.items()]
        print_table(rows, ["source", "samples", "share", "passes"])
    if html is not None:
        from snugbatch.report.page import Report

        Report.from_stream(stream).save(html)
        note(f"Wrote {html}")
