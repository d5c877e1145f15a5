"""What to change, in the plan or in the build. Each is a sentence in which `backticks` mark a flag."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from snugbatch.core.limits import MAX_LINE_WIDTH
from snugbatch.core.problems import count
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy
from snugbatch.report.account import Account
from snugbatch.report.losses import Loss
from snugbatch.report.samples import true_widths
from snugbatch.report.seconds import Rates, as_times, sound_rates

# If one line in a hundred is so many times as wide as all the others, it should not set the width for them.
_OUTLYING = 2


def plan_advice(data: object, plan: Plan, losses: list[Loss]) -> Iterator[str]:
    counts = {loss.name: loss.count for loss in losses}
    if plan.strategy.resizes:
        yield from _for_images(plan, counts)
        return
    yield from length_advice(plan.strategy, counts, plan._sizes.max(axis=0, initial=0).tolist(), sound_rates(data))
    if counts.get("squeezed"):
        yield _for_squeezed(data, plan, counts["squeezed"])


def sharing_advice(found: dict[str, Any]) -> Iterator[str]:
    if "share_with" in found:
        yield (
            f"Many samples start alike. With `{found['share_with']}`, each token that is computed would serve"
            f" {found['reuse_if_shared']:.2f} of theirs, if the model can take snugbatch's attention."
        )


def length_advice(strategy: Strategy, counts: dict[str, int], longest: list[int], rates: Rates) -> Iterator[str]:
    """`counts` are those of the losses by name, and `longest` has a length for each column."""
    assert not strategy.resizes
    if counts.get("too short") and strategy.min_length > 1:
        yield f"To keep the {count(counts['too short'], 'sample')} under {strategy.min_length:,}, lower `--min-length`."
    elif counts.get("too short"):
        yield f"Check the input of the {count(counts['too short'], 'empty sample')}."
    if strategy.packs and strategy.method == "concat" and counts.get("split"):
        yield (
            "Rows are filled by cutting through samples. That is usual in pre-training; for fine-tuning,"
            " `--method fit` keeps whole each one that fits a row."
        )
    elif overlong := sum(counts.get(name, 0) for name in ("too long", "truncated", "split")):
        flags = " and ".join(f"`{flag}`" for flag in _flags_that_fit(strategy, longest, rates))
        yield f"To keep the {count(overlong, 'overlong sample')} whole, give {flags}, if model and memory allow it."


def build_advice(account: Account | None, kind: str | None) -> Iterator[str]:
    if account is None:
        return
    if account.errors:
        yield f"Mend the {count(account.errors, 'bad record')} that the build skipped, and build again."
    if account.unread:
        flag = "--field" if kind == "records" else "--keep"
        fields = count(len(account.unread), "field")
        yield f"Check the {fields} that the build did not read. To store one, build again with `{flag} NAME`."
    if account.guesses:
        yield f"Check the build's {count(len(account.guesses), 'guess', 'guesses')}."
    if account.dropped:
        yield "The chat template drops parts of the dialogues. Build with a `--chat-template` that renders them."
    if account.unknown_tokens:
        unknown = count(account.unknown_tokens, "unknown token")
        yield f"To be rid of the {unknown}, build again with a tokenizer or vocabulary that covers the text."
    if account.warnings:
        yield f"Read the build's {count(account.warnings, 'warning')}, at the end of this page."


def _flags_that_fit(strategy: Strategy, longest: list[int], rates: Rates) -> Iterator[str]:
    """The caps that are too low, each raised to what the longest sample needs."""
    if strategy.packs:
        needed = -(-longest[0] // strategy.multiple_of) * strategy.multiple_of
        caps = [("--pack", strategy.capacity, strategy.sides * needed), ("--max-length", strategy.max_length, needed)]
        yield from (f"{flag} {need}" for flag, cap, need in caps if cap and cap < need)
    elif strategy.pads:
        rows = strategy.sides
        for flag, given, needs in (
            ("--budget", strategy.caps("budget", len(longest)), (rows * strategy.padded(np.array(longest))).tolist()),
            ("--max-length", strategy.caps("max_length", len(longest)), longest),
        ):
            raised = [
                cap if cap is None or cap >= need else need + -need % rates.get(column, 1)  # Sound gets whole seconds.
                for column, (cap, need) in enumerate(zip(given, needs, strict=True))
            ]
            if raised != given:
                yield f"{flag} {','.join(map(str, as_times(raised, rates))).lower()}"


def _for_squeezed(data: object, plan: Plan, squeezed: int) -> str:
    lines = true_widths(data)
    assert lines is not None
    widest, most = min(int(lines[0].max()), MAX_LINE_WIDTH), int(np.percentile(lines[0], 99, method="lower"))
    advice = f"To keep the ratio of the {count(squeezed, 'squeezed line')}, build again with"
    advice += f" `--max-width {widest} --overwrite`"
    if flags := " and ".join(f"`{flag}`" for flag in _flags_that_fit(plan.strategy, [widest], {})):
        advice += f", and plan with {flags}"
    if widest > _OUTLYING * most:
        advice += f". Look at the widest first: 99% of the lines need no more than {most:,}"
    return advice + "."


def _for_images(plan: Plan, counts: dict[str, int]) -> Iterator[str]:
    if over := counts["over max_crop"]:
        yield f"No bucket suits {count(over, 'image')}. Crop them yourself, or give `--shapes` that have their ratios."
    if enlarged := counts["enlarged"]:
        smallest, median = np.percentile(np.sqrt(plan.sizes.prod(axis=1, dtype=np.float64)), [0, 50])
        yield (
            f"Replace the {count(enlarged, 'enlarged image')}, or lower `--resolution`: the smallest image has the"
            f" pixels of a square of {smallest:,.0f}, and the median one of {median:,.0f}."
        )
    if lone := counts.get("alone"):
        yield (
            f"{count(lone, 'batch', 'batches')} of {len(plan) * plan.world_size:,} would hold one image."
            " Fewer buckets (a higher `--max-crop`, or fewer `--shapes`) or `--accumulation` make updates more even."
        )
