"""What a stream's run loses and repeats. Its sources may be of any size, so their sizes are read a run at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from snugbatch.core.problems import count
from snugbatch.loading.streaming.stats import SourceStats
from snugbatch.loading.streaming.stream import Stream
from snugbatch.planning.strategies import Packed, Padded
from snugbatch.report.advice import length_advice
from snugbatch.report.losses import LISTED_SAMPLES, MEANINGS, Example, Loss, too_short
from snugbatch.report.samples import place_of
from snugbatch.report.seconds import sound_rates

_SAMPLES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Survey:
    """Of one pass over each source, under the strategy of each phase that draws on it."""

    losses: list[Loss]
    advice: list[str]
    concatenates: bool
    """Then samples that fit a row are split too, and only the run itself will show which."""


def survey(stream: Stream) -> Survey:
    """A sample that several phases would alter counts once, under the first."""
    counts: dict[Packed | Padded, Counter[str]] = defaultdict(Counter)
    longest: dict[Packed | Padded, list[int]] = {}
    worst: dict[str, list[tuple[int, str, int, list[int]]]] = defaultdict(list)
    totals: Counter[str] = Counter()
    for source, order in stream._sources.orders.items():
        strategies = dict.fromkeys(span.strategy for span in stream._spans if source in span.shares)
        for indices in order.in_runs(_SAMPLES_AT_ONCE) if strategies else ():
            data = stream._sources.excerpt({source: indices})
            sizes, unharmed = data._sizes(data._sized).reshape(len(data), -1), np.ones(len(data), bool)
            for strategy in strategies:
                longest[strategy] = np.maximum(longest.get(strategy, 0), sizes.max(axis=0)).tolist()
                short, fate = too_short(sizes, strategy), _fate_of_overlong(strategy)
                for name, marked in (("too short", short), (fate, strategy.overlong_cells(sizes).any(axis=1) & ~short)):
                    counts[strategy][name] += int(marked.sum())
                    new, unharmed = np.flatnonzero(marked & unharmed), unharmed & ~marked
                    totals[name] += len(new)
                    for at in new[np.argsort(-sizes[new].sum(axis=1), kind="stable")[:LISTED_SAMPLES]].tolist():
                        worst[name].append((-int(sizes[at].sum()), source, int(indices[at]), sizes[at].tolist()))

    def loss(name: str) -> Loss:
        listed = sorted(worst[name])[:LISTED_SAMPLES]
        examples = [Example(index, size, place_of(stream.sources[source], index)) for _, source, index, size in listed]
        return Loss(name, totals[name], MEANINGS[name], alters=True, examples=examples)

    rates = sound_rates(stream._sources.kind)
    advice, concatenating = [], [strategy for strategy in counts if strategy.packs and strategy.method == "concat"]
    for strategy, own in counts.items():
        own["split"] += strategy in concatenating
        phases = [str(number) for number, span in enumerate(stream._spans, 1) if span.strategy == strategy]
        opening = f"Phase {', '.join(phases)}: " * (len(counts) > 1)
        advice += [opening + each for each in length_advice(strategy, own, longest[strategy], rates)]
    known = [name for name in MEANINGS if totals[name] or not (concatenating and name == "split")]
    return Survey(list(map(loss, known)), advice, bool(concatenating))


def repeat_advice(stats: Mapping[str, SourceStats]) -> Iterator[str]:
    if passes := [one.passes for one in stats.values() if one.passes > 1]:
        yield (
            f"The run goes through {count(len(passes), 'source')} more than once, up to {max(passes):.3g} times."
            " If that is not meant, lower the `--weights` of those marked below, or the `--updates`."
        )


def _fate_of_overlong(strategy: Packed | Padded) -> str:
    return "split" if strategy.splits else "truncated" if strategy.overlong == "truncate" else "too long"
