"""What a stream delivers over its whole run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from snugbatch.loading.streaming.phases import Span
from snugbatch.loading.streaming.position import Position
from snugbatch.planning.strategies import Packed, Padded


@dataclass(frozen=True)
class SourceStats:
    """One source over a whole run: counted for the updates that are delivered, and forecast for the others."""

    samples: int
    #: For each phase, the source's tokens, and their share of the phase's.
    tokens: tuple[int, ...]
    shares: tuple[float, ...]
    #: How often the run goes through the source. Above 1, samples repeat.
    passes: float
    #: These three count only the updates delivered so far.
    passes_done: float
    skipped: int
    truncated: int


def run_stats(
    names: Sequence[str],
    spans: Sequence[Span],
    now: Position,
    amount_per_update: Callable[[Span], float],
    amount_per_pass: Callable[[str, Packed | Padded], float],
) -> dict[str, SourceStats]:
    """Add the forecast for the updates after `now` to the counts of those before."""
    amounts = {name: [0.0] * len(spans) for name in now.cursors}
    passes = {name: cursor.passes for name, cursor in now.cursors.items()}
    for number, span in enumerate(spans):
        # A resume may have moved the phases' bounds into a stretch, which is then shared out by its updates.
        for stretch, (first, stop) in enumerate(pairwise([*now.stretches, now.update])):
            if (common := min(stop, span.stop) - max(first, span.first)) > 0:
                for name, cursor in now.cursors.items():
                    amounts[name][number] += cursor.amounts[stretch] * common / (stop - first)
        if (to_come := span.stop - max(now.update, span.first)) > 0:
            total = to_come * amount_per_update(span)
            for name, share in span.shares.items():
                amounts[name][number] += share * total
                passes[name] += share * total / amount_per_pass(name, span.strategy)
    totals = [sum(column) or 1 for column in zip(*amounts.values(), strict=True)]
    return {
        name: SourceStats(
            samples=now.cursors[name].samples,
            tokens=tuple(map(round, amounts[name])),
            shares=tuple(amount / total for amount, total in zip(amounts[name], totals, strict=True)),
            passes=passes[name],
            passes_done=now.cursors[name].passes,
            skipped=now.cursors[name].skipped,
            truncated=now.cursors[name].truncated,
        )
        for name in [*names, *(name for name in now.cursors if name not in names)]
    }
