"""The phases of a run."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from snugbatch.core.checks import real_number, whole_number
from snugbatch.core.problems import quote
from snugbatch.planning.strategies import Packed, Padded


@dataclass(frozen=True)
class Phase:
    """A number of optimizer updates under one strategy and one mixture.

    `weights` are each source's share of the tokens that are delivered, by name. They need not add up to 1, and a source
    that is left out is not read. With a single source they are not needed.
    """

    updates: int
    strategy: Packed | Padded
    _: KW_ONLY
    weights: Mapping[str, float] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "updates", whole_number("updates", self.updates))
        if not isinstance(self.strategy, Packed | Padded):
            raise TypeError(f"a phase's strategy must be a Packed(...) or Padded(...), not {quote(self.strategy)}")
        if self.weights is None:
            return
        if not isinstance(self.weights, Mapping):
            raise TypeError(f"weights must be by name, as in {{'web': 0.8, 'code': 0.2}}, not {quote(self.weights)}")
        weights = {name: real_number(f"the weight of {quote(name)}", weight) for name, weight in self.weights.items()}
        if not any(weights.values()):
            raise ValueError("at least one weight must be above 0")
        object.__setattr__(self, "weights", weights)


@dataclass(frozen=True)
class Span:
    """A phase, placed in its run from update `first` to `stop`. Its shares are above 0, and add up to 1."""

    first: int
    stop: int
    strategy: Packed | Padded
    shares: Mapping[str, float]
