"""What a plan comes to, in figures and in words. The command line and the page both show it."""

from dataclasses import asdict, fields
from typing import Any

from snugbatch.core.problems import count
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.mix import Mix
from snugbatch.datasets.protocol import Dataset
from snugbatch.planning.baseline import random_batch_fill
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import AspectBuckets, Strategy

_NAMED_SAMPLES = 5


def figures(data: Dataset, plan: Plan) -> dict[str, Any]:
    """The plan's stats, with what only the dataset knows, as plain JSON."""
    found = {**plan.stats.as_dict(), "random_fill": random_batch_fill(plan)}
    if isinstance(data, BaseDataset):
        found |= data._plan_figures(plan)
        if len(data.size_columns) > 1 and not isinstance(plan.strategy, AspectBuckets):
            found["columns"] = list(data.size_columns)
    if isinstance(data, Mix):
        found["parts"] = [asdict(share) for share in data.shares]
    return found


def in_words(found: dict[str, Any], plan: Plan) -> list[tuple[str, str]]:
    """The figures as (what, how much) lines. Skips are always stated; other losses only if there are any."""
    steps = f"{found['steps']:,}" + (f" on each of {plan.world_size:,} ranks" if plan.world_size > 1 else "")
    if plan.accumulation > 1:
        steps += f", in {count(found['steps'] // plan.accumulation, 'update')}"
    lines = [("strategy", as_python(plan.strategy)), ("steps", steps), ("samples", f"{found['samples']:,}")]
    random_waste = f"plain random batches: {percent(1 - found['random_fill'])}"
    if isinstance(plan.strategy, AspectBuckets):
        lines.append(("crop", f"{percent(found['crop'])} of an image on average"))
        lines.append(("waste", f"{percent(1 - found['fill'])} ({random_waste})"))
    else:
        lines.append(("waste", f"{percent(1 - found['fill'])} is padding ({random_waste})"))
    for column, padding in zip(found.get("columns", ()), found["padding"], strict=False):
        lines.append((f"  {column}", f"{percent(padding)} is padding"))
    if plan.world_size > 1:
        lines.append(("idle", f"{percent(found['idle'])} of the ranks' time"))
    lines.append(("skipped", _named(plan.skipped)))
    losses = {
        "truncated": f"{_named(plan.truncated)}, losing {found['tokens_cut']:,} of their length",
        "no_target": f"{found.get('no_target', 0):,} of those keep nothing to train on",
        "split": _named(plan.split),
        "repeated": _named(plan.repeated),
        "fillers": f"{found['fillers']:,}, which carry no loss",
        "over_max_crop": count(found["over_max_crop"], "image"),
        "enlarged": count(found["enlarged"], "image"),
        "squeezed": f"{count(found.get('squeezed', 0), 'line')} wider than max_width",
    }
    return lines + [(name.replace("_", " "), words) for name, words in losses.items() if found.get(name)]


def as_python(strategy: Strategy) -> str:
    """The call that makes the strategy, without the options that have their default."""
    given = [(field, getattr(strategy, field.name)) for field in fields(strategy)]
    words = [f"{field.name}={value!r}" for field, value in given if value != field.default]
    return f"{type(strategy).__name__}({', '.join(words)})"


def percent(share: float) -> str:
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:.1%}"


def _named(samples: Any) -> str:
    if not len(samples):
        return "none"
    first = ", ".join(map(str, samples[:_NAMED_SAMPLES].tolist()))
    return f"{count(len(samples), 'sample')} ({first}{', ...' if len(samples) > _NAMED_SAMPLES else ''})"
