"""The error for samples that are too long."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from snugbatch.core.problems import DataError, Problem, count
from snugbatch.core.types import Array
from snugbatch.planning.strategies import Packed, Padded, PaddedPairs

# A wrong limit can make a hundred million samples overlong. All are in `samples`; so many get a Problem each.
_MOST_PROBLEMS = 100_000

Place = Callable[[int], tuple[str, int | None]]


class OverlongError(DataError):
    """`samples` has the number of every overlong sample, in the order of `problems`. Their `sizes` are `[m, k]`."""

    def __init__(self, samples: Array, sizes: Array, strategy: Packed | Padded) -> None:
        self.samples, self._sizes, self._strategy = samples.astype(np.int64), sizes, strategy
        self.reword()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.samples, self._sizes, self._strategy), {**self.__dict__, "args": self.args}

    def reword(
        self,
        place: Place | None = None,
        columns: Sequence[str] = (),
        rates: Mapping[str, int] = {},
        *,
        truncatable: bool = True,
    ) -> None:
        """Put it in a dataset's terms: each sample at its (file, line), each column by name, and sound in seconds."""
        limits = self._strategy.length_limits(self._sizes.shape[1]).tolist()
        own_rates = [rates.get(name) for name in columns] if rates else [None] * len(limits)
        rules = _rules(self._strategy, limits, columns, own_rates)
        problems = []
        for sample, row in zip(self.samples[:_MOST_PROBLEMS].tolist(), self._sizes, strict=False):
            cells = zip(row.tolist(), limits, rules, strict=True)
            fault = "; ".join(rule(size) for size, limit, rule in cells if size > limit)
            name = f"sample {sample}"
            file, line = (name, None) if place is None else place(sample)
            problems.append(Problem(file, line, fault if file == name else f"{name} has {fault}"))
        longest = ", ".join(map(_amount, self._sizes.max(axis=0).tolist(), own_rates))
        split = "'split' (keeps every token), " if self._strategy.packs and self._strategy.sides == 1 else ""
        truncate = "'truncate' (keeps the head) or " if truncatable else ""
        summary = (
            f"{count(len(self.samples), 'sample is', 'samples are')} too long (up to {longest}). Raise the limit, or"
            f" set overlong (--overlong) to {split}{truncate}'skip'."
        )
        super().__init__(summary, problems)


def _amount(size: int, rate: int | None) -> str:
    return f"{size / rate:.7g} s" if rate else str(size)


def _rules(
    strategy: Packed | Padded, limits: Sequence[int], names: Sequence[str], rates: Sequence[int | None]
) -> list[Callable[[int], str]]:
    """For each column, what to say of a size that breaks its limit."""
    if strategy.packs:
        row = "a row holds" if strategy.sides == 1 else "a row holds two sequences of"
        rule = "max_length is" if limits[0] == strategy.max_length != strategy.capacity else row
        return [lambda size: f"{size} tokens, but {rule} {limits[0]}"]

    def padded_rule(column: int) -> Callable[[int], str]:
        limit, amount = limits[column], partial(_amount, rate=rates[column])
        budget, max_length = (strategy.caps(option, len(limits))[column] for option in ("budget", "max_length"))
        rule = f"max_length is {amount(limit)}" if limit == max_length else f"the budget is {amount(budget or limit)}"
        if limit not in (max_length, budget):
            rule += f", which holds {'two rows of ' * isinstance(strategy, PaddedPairs)}{amount(limit)}"
            rule += f" with multiple_of={strategy.multiple_of}" * (strategy.multiple_of > 1)
        where = f" in column {names[column] if names else column}" if len(limits) > 1 else ""
        return lambda size: f"length {amount(size)}{where}, but {rule}"

    return [padded_rule(column) for column in range(len(limits))]
