"""What a plan comes to, in figures and in words. The command line and the page both show it."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from snugbatch.core.problems import count
from snugbatch.core.types import Array
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.mix import Mix
from snugbatch.planning.baseline import random_batch_fill
from snugbatch.planning.plan import Plan
from snugbatch.planning.planner import plan_rest
from snugbatch.planning.shapes import crop_fractions
from snugbatch.report.commands import as_python
from snugbatch.report.deliveries import alone
from snugbatch.report.nearby import idle_of, replanned, with_sharing
from snugbatch.report.samples import pair_sizes, sound_column
from snugbatch.report.seconds import sound_rates, total_loss_in_words, with_times

COSTS_OF_TRUNCATION = {
    "no_target": "of those keep nothing to train on",
    "no_difference": "of those keep no difference between their answers",
    "lost_image": "of those lose a whole image",
}
_NAMED_SAMPLES = 5
# A smaller share of the ranks' time is not worth less mixed updates.
_WORTH_BALANCING = 0.03
# A smaller reuse is not worth less mixed rows.
_WORTH_SHARING = 1.1


def figures(data: object, plan: Plan) -> dict[str, Any]:
    """The plan's stats, with what only the dataset knows, as plain JSON."""
    found = {**plan.stats.as_dict(), "random_fill": random_batch_fill(plan), "not_drawn": len(not_drawn(plan))}
    found["idle_with_attention"] = idle = idle_of(data, plan.stats)
    found["counts_attention"] = not plan.strategy.resizes and sound_column(data) is None
    if idle > _WORTH_BALANCING and idle - (balanced := _idle_if_balanced(data, plan)) > _WORTH_BALANCING:
        found["idle_if_balanced"] = balanced
    if shared := with_sharing(data, plan):
        found["reuse_if_shared"] = shared[1].reuse
        if shared[1].reuse >= _WORTH_SHARING:
            found["share_with"] = f"--pack {shared[0].capacity} --share"
    if plan.strategy.resizes:
        found["square_crop"] = _square_crop(plan)
        found["one_image_batches"] = len(alone(plan))
    if (both := _share_of_both_rows(data, plan)) is not None:
        found["fill_of_both_rows"] = both * found["fill"]
    if isinstance(data, BaseDataset):
        found |= {cost.name: cost.samples for cost in data._lead._costs(data, plan)}
        if len(data.size_columns) > 1 and not plan.strategy.resizes:
            found["columns"] = list(data.size_columns)
    if isinstance(data, Mix):
        shares = zip(data._shares_under(plan.strategy), data._delivered_by(plan), strict=True)
        found["parts"] = [{**asdict(share), "delivered": delivered} for share, delivered in shares]
    return found


def not_drawn(plan: Plan) -> Array:
    """The samples that sit this epoch out because their repeats are below 1."""
    drawn = plan._pieces.samples
    if drawn is None or plan._stretch:  # What the rest of a resumed epoch lacks has been delivered.
        return np.empty(0, np.int64)
    absent = np.ones(len(plan.sizes), bool)
    absent[drawn] = absent[plan.skipped] = False
    return np.flatnonzero(absent)


def in_words(found: dict[str, Any], plan: Plan, data: object = None) -> list[tuple[str, str]]:
    """The figures as (what, how much) lines. Skips are always stated; other losses only if there are any.

    With the `data`, its sound is given in seconds.
    """
    steps = f"{found['steps']:,}" + (f" on each of {plan.world_size:,} ranks" if plan.world_size > 1 else "")
    if plan.accumulation > 1:
        steps += f", in {count(found['steps'] // plan.accumulation, 'update')}"
    rates = sound_rates(data)
    lines = [
        ("strategy", as_python(with_times(plan.strategy, rates))),
        ("steps", steps),
        ("samples", f"{found['samples']:,}"),
    ]
    waste, random_waste = (percent(waste_of(found[key], found)) for key in ("fill", "random_fill"))
    if plan.strategy.resizes:
        crop, square_crop = percent(found["crop"]), percent(found["square_crop"])
        lines.append(("crop", f"{crop} of an image on average (plain random batches, cropped square: {square_crop})"))
        lines.append(("waste", f"{waste} (plain random batches, padded instead: {random_waste})"))
    else:
        made_of = "padding or fillers" if found["fillers"] else "padding"
        lines.append(("waste", f"{waste} is {made_of} (plain random batches: {random_waste})"))
    for column, padding in zip(found.get("columns", ()), found["padding"], strict=False):
        lines.append((f"  {column}", f"{percent(padding)} is padding"))
    if plan.strategy.shares:
        lines.append(("reuse", f"{found['reuse']:.2f} tokens of the samples for each that is computed"))
    elif "share_with" in found:
        lines.append(("reuse", f"none; {found['share_with']} would make it {found['reuse_if_shared']:.2f}"))
    if plan.world_size > 1:
        attention = f"; {percent(found['idle_with_attention'])} with attention counted" * found["counts_attention"]
        lines.append(("idle", f"{percent(found['idle'])} of the ranks' time{attention}"))
    if "idle_if_balanced" in found:
        lines.append(("", f"--balance would make that {percent(found['idle_if_balanced'])}, with less mixed updates"))
    lines.append(("skipped", _named(plan.skipped)))
    losses = {
        "truncated": f"{_named(plan.truncated)}, losing {total_loss_in_words(plan, rates)} of their length",
        **{name: f"{found.get(name, 0):,} {words}" for name, words in COSTS_OF_TRUNCATION.items()},
        "split": _named(plan.split),
        "repeated": _named(plan.repeated),
        "not_drawn": f"{count(found['not_drawn'], 'sample')} with repeats below 1, in this epoch",
        "fillers": f"{found['fillers']:,}, which carry no loss",
        "over_max_crop": count(found["over_max_crop"], "image"),
        "enlarged": count(found["enlarged"], "image"),
        "one_image_batches": f"{found.get('one_image_batches', 0):,}",
        "squeezed": f"{count(found.get('squeezed', 0), 'line')} wider than max_width",
    }
    return lines + [(name.replace("_", " "), words) for name, words in losses.items() if found.get(name)]


def waste_of(fill: float, found: dict[str, Any]) -> float:
    """What a `fill` of this data leaves empty. A pair's shorter answer is padded too, which no plan can help."""
    both: float = found["fill_of_both_rows"] / found["fill"] if found.get("fill_of_both_rows") else 1
    return 1 - fill * both


def percent(share: float) -> str:
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:.1%}"


def _share_of_both_rows(data: object, plan: Plan) -> float | None:
    """For preference pairs: their tokens, against what they would have if both answers were as long as the longer."""
    if getattr(data, "kind", None) != "preferences" or plan.strategy.packs or not plan.stats.tokens:
        return None
    pieces = plan._pieces
    sizes = pair_sizes(data, pieces.samples_of(np.arange(len(pieces))))
    return None if sizes is None else int(np.minimum(sizes, pieces.lengths).sum()) / (2 * plan.stats.tokens)


def _idle_if_balanced(data: object, plan: Plan) -> float:
    if plan.strategy.resizes or plan.strategy.balance or not plan.strategy.sort:
        return 1.0
    strategy = replace(plan.strategy, balance=True)
    stats = None if plan._stretch else replanned(data, plan, strategy)
    ranks: dict[str, Any] = {"world_size": plan.world_size, "accumulation": plan.accumulation}
    return idle_of(data, stats or plan_rest(plan, 0, strategy, **ranks).stats)


def _square_crop(plan: Plan) -> float:
    """The mean crop of the same images if all had to be square, as batches drawn at random need one shape."""
    drawn = plan._pieces.samples
    sizes = plan.sizes if drawn is None else plan.sizes[drawn]
    return float(crop_fractions(sizes, np.ones_like(sizes)).mean()) if len(sizes) else 0.0


def _named(samples: Array) -> str:
    if not len(samples):
        return "none"
    first = ", ".join(map(str, samples[:_NAMED_SAMPLES].tolist()))
    return f"{count(len(samples), 'sample')} ({first}{', ...' if len(samples) > _NAMED_SAMPLES else ''})"
