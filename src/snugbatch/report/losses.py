"""All that does not reach the model as it is and exactly once, with the worst cases of each kind."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from snugbatch.core.findings import LEFT_OUT
from snugbatch.core.types import Array
from snugbatch.planning.plan import Plan
from snugbatch.planning.shapes import crop_fractions
from snugbatch.planning.strategies import AspectBuckets, Strategy
from snugbatch.report.account import stores_in
from snugbatch.report.contents import read_thumbnail
from snugbatch.report.deliveries import alone, entries_of
from snugbatch.report.samples import place_of, true_widths
from snugbatch.report.seconds import loss_in_words, sound_rates, total_loss_in_words
from snugbatch.report.verdict import COSTS_OF_TRUNCATION, not_drawn

LISTED_SAMPLES = 10
MEANINGS = {
    "too short": "under min_length, and left out",
    "too long": "over the limit, and left out",
    "truncated": "cut off at the limit",
    "split": "delivered in pieces; no token is lost, but a piece does not see those before it",
}


@dataclass(frozen=True)
class Example:
    sample: int
    size: list[int]
    place: str
    effect: str = ""
    picture: str | None = None


@dataclass(frozen=True)
class Loss:
    name: str
    count: int
    meaning: str
    alters: bool = False
    """Does the model get these samples changed, or not at all?"""
    examples: list[Example] = field(default_factory=list)
    samples: Array | None = None
    """All of them, where they are known."""


def losses(data: object, plan: Plan, found: dict[str, Any]) -> list[Loss]:
    """Each way that this plan could lose, alter or repeat something, with its count even where that is 0."""
    strategy, lister = plan.strategy, _Lister(data, plan)
    if strategy.resizes:
        always, rarer = _of_images(lister, strategy)
    else:
        always, rarer = _of_lengths(lister, found)
    always.append(lister.loss("repeated", "come more than once in this epoch", plan.repeated, alters=False))
    always.append(lister.loss("fillers", "repeats that only fill a slot and carry no loss", plan.fillers, alters=False))
    rarer.append(
        lister.loss("not drawn", "have repeats below 1, and sit this epoch out", not_drawn(plan), alters=False)
    )
    return always + [each for each in [*rarer, *build_losses(data)] if each.count]


def build_losses(data: object) -> list[Loss]:
    """Records that never became samples."""
    manifests = [store._store.manifest for store in stores_in(data)]
    left_out, bad = (
        sum(sum(each.notes.get(LEFT_OUT, {}).values()) for each in manifests if each.kind == "images"),
        sum(each.errors for each in manifests),
    )
    return [
        Loss("left out", left_out, "such as masks, or photos whose multiply.txt says 0"),
        Loss("bad records", bad, "skipped by the build; see its problems below", alters=True),
    ]


def altered(listed: Iterable[Loss]) -> int:
    """How many samples are lost or changed. One that suffers in two ways counts once."""
    altering = [loss for loss in listed if loss.alters]
    known = [loss.samples for loss in altering if loss.samples is not None]
    return len(np.unique(np.concatenate([[], *known]))) + sum(loss.count for loss in altering if loss.samples is None)


def too_short(sizes: Array, strategy: Strategy) -> Array:
    """For each of these sizes, `[n, k]`, whether it is skipped for that."""
    short: Array = sizes.max(axis=1) < (0 if strategy.resizes else strategy.min_length)
    return short


@dataclass(frozen=True)
class _Lister:
    data: object
    plan: Plan

    def loss(
        self,
        name: str,
        meaning: str,
        samples: Array,
        harm: Array | None = None,
        effect: Callable[[int], str] | None = None,
        *,
        alters: bool = True,
        sizes: Array | None = None,
    ) -> Loss:
        """The samples with the most `harm` are listed first. `effect` words it for the one at a place in `samples`."""
        harm = np.zeros(len(samples)) if harm is None else harm
        worst = np.argsort(-harm, kind="stable")[:LISTED_SAMPLES]
        entries = entries_of(self.plan, samples[worst]) if effect and len(worst) else {}
        examples = [
            Example(
                sample,
                (self.plan.sizes if sizes is None else sizes)[sample].reshape(-1).tolist(),
                place_of(self.data, sample),
                effect(at) if effect else "",
                read_thumbnail(self.data, entries[sample]) if sample in entries else None,
            )
            for sample, at in zip(samples[worst].tolist(), worst.tolist(), strict=True)
        ]
        return Loss(name, len(samples), meaning, alters, examples, samples)


def _of_lengths(lister: _Lister, found: dict[str, Any]) -> tuple[list[Loss], list[Loss]]:
    """Those that are always stated, and the rarer ones."""
    plan, sizes = lister.plan, lister.plan._sizes
    is_short = too_short(sizes[plan.skipped], plan.strategy)
    short, long, cut, split = plan.skipped[is_short], plan.skipped[~is_short], plan.truncated, plan.split
    lost, rates = sizes[cut] - plan.truncated_lengths.reshape(-1, sizes.shape[1]), sound_rates(lister.data)
    truncated = f"{MEANINGS['truncated']}, losing {total_loss_in_words(plan, rates)} of their length"
    always = [
        lister.loss("too short", MEANINGS["too short"], short),
        lister.loss("too long", MEANINGS["too long"], long, sizes[long].sum(axis=1)),
        lister.loss(
            "truncated", truncated, cut, lost.sum(axis=1), lambda at: f"loses {loss_in_words(lost[at], rates)}"
        ),
    ]
    rarer = [
        *(Loss(name.replace("_", " "), found.get(name, 0), words) for name, words in COSTS_OF_TRUNCATION.items()),
        lister.loss("split", MEANINGS["split"], split, sizes[split].sum(axis=1)),
    ]
    if (lines := true_widths(lister.data)) is not None:
        widths, squeezed = lines[0], np.flatnonzero(lines[0] > lines[1])
        meaning, times = "wider than max_width, and narrowed to fit", widths[squeezed] / lines[1][squeezed]
        always.append(
            lister.loss(
                "squeezed", meaning, squeezed, times, lambda at: f"{times[at]:.2f} times too wide", sizes=widths
            )
        )
    return always, rarer


def _of_images(lister: _Lister, strategy: AspectBuckets) -> tuple[list[Loss], list[Loss]]:
    plan, shapes = lister.plan, lister.plan.sample_shapes
    assert shapes is not None
    crops, scales = crop_fractions(plan._sizes, shapes), (shapes / plan._sizes).max(axis=1)
    absent = not_drawn(plan)
    crops[absent] = scales[absent] = 0
    over, enlarged = np.flatnonzero(crops > strategy.max_crop + 1e-9), np.flatnonzero(scales > 1)
    meaning = f"kept, though their bucket cuts away over {strategy.max_crop:.0%}"
    always = [
        lister.loss("over max_crop", meaning, over, crops[over], lambda at: f"{crops[over[at]]:.0%} cropped"),
        lister.loss(
            "enlarged",
            "smaller than their bucket",
            enlarged,
            scales[enlarged],
            lambda at: f"{scales[enlarged[at]]:.2f} times as large",
        ),
    ]
    return always, [lister.loss("alone", "each make a batch of one image", alone(plan), alters=False)]
