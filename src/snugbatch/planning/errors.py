"""The error for samples that are too long."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from snugbatch.core.problems import DataError, Problem, count
from snugbatch.core.types import Array
from snugbatch.planning.strategies import Packed, Padded, column_caps, length_limits

# A wrong limit can make a hundred million samples overlong. All are in `samples`; so many get a Problem each.
_MOST_PROBLEMS = 100_000


class OverlongError(DataError):
    """`samples` has the number of every overlong sample, in the order of `problems`."""

    def __init__(self, summary: str = "", problems: Iterable[Problem] = (), samples: Array | None = None) -> None:
        super().__init__(summary, problems)
        self.samples = np.empty(0, np.int64) if samples is None else samples

    @classmethod
    def of(cls, samples: Array, sizes: Array, strategy: Packed | Padded) -> "OverlongError":
        """The error for these samples, whose sizes are `[m, k]`."""
        limits = length_limits(strategy, sizes.shape[1]).tolist()
        rules = _rules(strategy, limits)

        def fault(row: Sequence[int]) -> str:
            cells = zip(row, limits, rules, strict=True)
            return "; ".join(rule.format(size) for size, limit, rule in cells if size > limit)

        named = zip(samples[:_MOST_PROBLEMS].tolist(), sizes[:_MOST_PROBLEMS].tolist(), strict=True)
        problems = [Problem(f"sample {sample}", None, fault(row)) for sample, row in named]
        longest = ", ".join(f"{size}" for size in sizes.max(axis=0).tolist())
        split = "'split' (keeps every token), " if isinstance(strategy, Packed) else ""
        summary = (
            f"{count(len(samples), 'sample is', 'samples are')} too long (up to {longest}). Raise the limit, or set "
            f"overlong (--overlong) to {split}'truncate' (keeps the head) or 'skip'."
        )
        return cls(summary, problems, samples.astype(np.int64))

    def renamed(self, place: Callable[[int], tuple[str, int | None]]) -> "OverlongError":
        """The same error with each sample at the (file, line) that `place` gives for its number."""
        problems = []
        for sample, problem in zip(self.samples[: len(self.problems)].tolist(), self.problems, strict=True):
            file, line = place(sample)
            if file != problem.file:  # Data without files has no better name for it.
                problem = replace(problem, file=file, line=line, message=f"sample {sample} has {problem.message}")
            problems.append(problem)
        return OverlongError(self.summary, problems, self.samples)


def _rules(strategy: Packed | Padded, limits: Sequence[int]) -> list[str]:
    """For each column, what to say of a size that breaks its limit, with a slot for that size."""
    if isinstance(strategy, Packed):
        rule = "a row holds" if limits[0] == strategy.capacity else "max_length is"
        return [f"{{}} tokens, but {rule} {limits[0]}"]
    rules = []
    budgets, max_lengths = (column_caps(strategy, option, len(limits)) for option in ("budget", "max_length"))
    for column, (limit, budget, max_length) in enumerate(zip(limits, budgets, max_lengths, strict=True)):
        rule = f"max_length is {limit}" if limit == max_length else f"the budget is {budget}"
        if limit not in (max_length, budget):
            rule += f", which holds {limit} with multiple_of={strategy.multiple_of}"
        where = f" in column {column}" if len(limits) > 1 else ""
        rules.append(f"length {{}}{where}, but {rule}")
    return rules
