"""One epoch of a loader, which may have been begun under other settings."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from snugbatch.core.digests import Hasher
from snugbatch.core.problems import DataError
from snugbatch.core.types import Array
from snugbatch.datasets.epochs import draws_sizes, epoch_repeats, epoch_sizes, passes_an_epoch, plan_epoch, sequences_of
from snugbatch.datasets.protocol import Dataset
from snugbatch.loading.state import PartialEpoch, Passes, Settings, Stretch
from snugbatch.planning import planner
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy

_HASHED_AT_ONCE = 1 << 20


class _Planned(NamedTuple):
    plan: Plan
    first_sizes: Array


@dataclass
class Epoch:
    """The batches of one epoch, planned on first use. Two epochs are equal if they give the same batches.

    Steps are numbered through the whole epoch. Each update of an `earlier` stretch counts as one of the present
    accumulation, so that an update still ends wherever the number of steps is a multiple of it.
    """

    data: Dataset = field(compare=False)
    number: int
    seed: int
    shuffle: bool
    settings: Settings
    earlier: tuple[Stretch, ...] = ()
    planner_version: int = planner.PLANNER_VERSION
    head_starts: tuple[float, ...] = ()
    _result: _Planned | None = field(default=None, init=False, compare=False)
    _sizes_digest: str | None = field(default=None, init=False, compare=False)

    @property
    def first_step(self) -> int:
        """The number of the first step under the present settings."""
        return sum(map(_updates, self.earlier)) * self.settings.accumulation

    @property
    def plan(self) -> Plan:
        """The plan of what the earlier stretches left, under the present settings."""
        return self._planned().plan

    @property
    def length(self) -> int:
        return self.first_step + len(self.plan)

    def batch(self, step: int, rank: int) -> BatchPlan:
        if step >= (first_step := self.first_step):
            return self.plan.batch(step - first_step, rank=rank)
        update, part = divmod(step, self.settings.accumulation)
        for stretch, plan in zip(self.earlier, self._replay(), strict=False):
            then = stretch.settings
            if update < _updates(stretch):
                return plan.batch(update * then.accumulation + part % then.accumulation, rank=rank % then.world_size)
            update -= _updates(stretch)
        raise AssertionError("the earlier stretches cover all steps before the first")

    def progress_at(self, step: int) -> PartialEpoch | None:
        """What a state holds of this epoch once `step` steps are done. None if it has not begun."""
        own_steps = step - self.first_step
        stretches = (*self.earlier, Stretch(self.settings, own_steps)) if own_steps else self.earlier
        if not stretches:
            return None
        return PartialEpoch(self.planner_version, self.seed, self.shuffle, self.sizes_digest, stretches)

    @property
    def passes(self) -> Passes | None:
        if not (rates := passes_an_epoch(self.data, self._first.strategy)):
            return None
        return Passes(rates, self.head_starts) if self.planner_version > 1 else Passes((), ())

    @property
    def sizes_digest(self) -> str:
        """The hash of the sizes and repeats that the epoch was first planned from."""
        if self._sizes_digest is None:
            self._sizes_digest = _digest(self._planned().first_sizes, self._repeats())
        return self._sizes_digest

    @property
    def _first(self) -> Settings:
        return self.earlier[0].settings if self.earlier else self.settings

    def _planned(self) -> _Planned:
        # Not a cached_property: in Python 3.11 its lock would make other epochs wait for this one's planning.
        if self._result is None:
            plans = self._replay()
            plan = next(plans)
            first_sizes = plan.sizes
            for _ in self.earlier:
                plan = next(plans)
            self._result = _Planned(plan, first_sizes)
        return self._result

    def _replay(self) -> Iterator[Plan]:
        """The plan of each stretch in turn, and last the present one."""
        first, *later = *(stretch.settings for stretch in self.earlier), self.settings
        plan = plan_epoch(
            self.data,
            first.strategy,
            world_size=first.world_size,
            accumulation=first.accumulation,
            seed=self.seed,
            epoch=self.number,
            shuffle=self.shuffle,
            head_starts=self.head_starts,
            version=self.planner_version,
        )
        yield plan
        for stretch, settings in zip(self.earlier, later, strict=True):
            if stretch.steps >= len(plan):
                raise changed_sizes_error(self.number)
            plan = planner.plan_rest(
                plan,
                stretch.steps,
                settings.strategy,
                world_size=settings.world_size,
                accumulation=settings.accumulation,
                sizes=self._sizes_under(settings.strategy),
                sequences=sequences_of(self.data, settings.strategy),
            )
            yield plan

    def _repeats(self) -> Array | None:
        return epoch_repeats(self.data, self._first.strategy, self.planner_version) if self.shuffle else None

    def _sizes_under(self, strategy: Strategy) -> Array | None:
        """The epoch's random sizes, if it has any, as they would have been drawn under this strategy's limits."""
        if not draws_sizes(self.data):
            return None
        return epoch_sizes(self.data, strategy, seed=self.seed, epoch=self.number)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_result": None}


def changed_sizes_error(epoch: int) -> DataError:
    return DataError(
        f"the state was saved within epoch {epoch} under other sizes or repeats, such as another dropout rate or mix "
        "weight; finish that epoch with the old ones, or resume from a state saved between epochs"
    )


def _updates(stretch: Stretch) -> int:
    return stretch.steps // stretch.settings.accumulation


def _digest(sizes: Array, repeats: Array | None) -> str:
    """Hash an epoch's sizes and repeats. Saved states hold the result, so the method must never change."""
    state = Hasher()
    for chunk in _chunks(sizes):
        width = np.min_scalar_type(chunk.max()).itemsize  # the same for any dtype, and less to hash
        state.update(bytes([width]) + chunk.astype(f"<u{width}").tobytes())
    for chunk in () if repeats is None else _chunks(np.asarray(repeats)):
        state.update(chunk.astype("<f8").tobytes())
    return state.hexdigest()


def _chunks(values: Array) -> Iterator[Array]:
    return (values[start : start + _HASHED_AT_ONCE] for start in range(0, len(values), _HASHED_AT_ONCE))
