"""The saved position of a loader. This is a stored format, so old states must load.

A run's states have the same keys at every step, at every depth, since `torch.distributed.checkpoint` loads only the
keys that a fresh loader's state has. So what varies in shape is held as JSON text.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from snugbatch.core.checks import one_of, real_number, whole_number
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import DataError, quote
from snugbatch.planning.planner import PLANNER_VERSION
from snugbatch.planning.strategies import Strategy, strategy_from_json, strategy_to_json

T = TypeVar("T")

FORMAT_VERSION = 3

_FIELDS_OF_FORMAT_1 = ("format", "planner", "fingerprint", "strategy_type", "epoch", "begun")
_MOST_PASSES = 2.0**80


@dataclass(frozen=True)
class Settings:
    """The options that a resume may change within an epoch."""

    strategy: Strategy
    world_size: int
    accumulation: int

    def same_updates(self, other: "Settings") -> bool:
        per_update = self.world_size * self.accumulation
        return self.strategy == other.strategy and per_update == other.world_size * other.accumulation


@dataclass(frozen=True)
class Stretch:
    """Steps that were taken under one set of settings."""

    settings: Settings
    steps: int


@dataclass(frozen=True)
class PartialEpoch:
    """All that it takes to replay the first part of an epoch."""

    planner: int
    seed: int
    shuffle: bool
    sizes_digest: str
    stretches: tuple[Stretch, ...]


@dataclass(frozen=True)
class Passes:
    """How far a mix has gone through each source: before epoch `e`, `head_start + e × rate` times."""

    rates: tuple[float, ...]
    head_starts: tuple[float, ...]

    def head_starts_for(self, rates: tuple[float, ...], epoch: int) -> tuple[float, ...]:
        """The head starts with which new `rates` go on from where the old ones are at the start of `epoch`."""
        each = zip(self.head_starts, self.rates, rates, strict=True)
        return tuple(ahead + (before - after) * epoch for ahead, before, after in each)


@dataclass(frozen=True)
class State:
    fingerprint: str
    strategy_type: str
    epoch: int
    begun: PartialEpoch | None  # None between epochs
    passes: Passes | None  # None unless the data is a mix, and empty while planner 1 finishes an epoch of one


def state_to_json(state: State) -> dict[str, Any]:
    content = {
        "format": FORMAT_VERSION,
        "planner": PLANNER_VERSION if state.begun is None else state.begun.planner,
        "fingerprint": state.fingerprint,
        "strategy_type": state.strategy_type,
        "epoch": state.epoch,
        "begun": None if state.begun is None else json.dumps(_begun_to_json(state.begun)),
        "passes": state.passes and {name: list(numbers) for name, numbers in vars(state.passes).items()},
    }
    return {**content, "checksum": _checksum(content)}


def state_from_json(value: Any) -> State:
    return read_state(value, _parse, owner="loader", newest={"format": FORMAT_VERSION, "planner": PLANNER_VERSION})


def read_state(value: Any, parse: Callable[[Mapping[str, Any]], T], *, owner: str, newest: Mapping[str, int]) -> T:
    """Parse a loader's or a stream's state, or raise a DataError. `newest` has the known versions, by their keys."""
    if not isinstance(value, Mapping) or not newest.keys() <= value.keys():
        raise DataError(f"not a {owner}'s state: {quote(value)}; pass the dict that state_dict() returned")
    for name, known in newest.items():
        if type(version := value[name]) is int and version > known:
            raise DataError(
                f"the {owner}'s state has {name.removesuffix('_version')} version {version}, but this snugbatch knows "
                f"versions up to {known}; upgrade snugbatch"
            )
    try:
        return parse(value)
    except (zlib.error, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DataError(f"the {owner}'s state is damaged: {cause}; resume from another checkpoint") from None


def _begun_to_json(begun: PartialEpoch) -> dict[str, Any]:
    stretches = [
        {
            "strategy": strategy_to_json(stretch.settings.strategy),
            "world_size": stretch.settings.world_size,
            "accumulation": stretch.settings.accumulation,
            "steps": stretch.steps,
        }
        for stretch in begun.stretches
    ]
    return {"seed": begun.seed, "shuffle": begun.shuffle, "sizes": begun.sizes_digest, "stretches": stretches}


def _parse(value: Mapping[str, Any]) -> State:
    names = _FIELDS_OF_FORMAT_1 + (("passes",) if whole_number("format", value["format"]) > 1 else ())
    content = {name: value[name] for name in names}
    if value["checksum"] != _checksum(content):
        raise ValueError("it does not match its checksum")
    planner, begun, passes = whole_number("planner", content["planner"]), content["begun"], content.get("passes")
    if begun is not None and content["format"] > 2:
        begun = json.loads(begun)
    return State(
        fingerprint=content["fingerprint"],
        strategy_type=content["strategy_type"],
        epoch=whole_number("epoch", content["epoch"], minimum=0),
        begun=None if begun is None else _parse_begun(begun, planner, content["strategy_type"]),
        passes=None if passes is None else _parse_passes(passes),
    )


def _parse_begun(value: Any, planner: int, strategy_type: str) -> PartialEpoch:
    stretches = tuple(map(_parse_stretch, value["stretches"]))
    if {stretch.settings.strategy.name for stretch in stretches} != {strategy_type}:
        raise ValueError(f"it needs one or more stretches, all under the strategy {quote(strategy_type)}")
    if any(stretch.steps % stretch.settings.accumulation for stretch in stretches[:-1]):
        raise ValueError("an earlier stretch ends in the middle of an update")
    seed = whole_number("seed", value["seed"], minimum=None)
    shuffle = bool(one_of("shuffle", value["shuffle"], (False, True)))
    return PartialEpoch(planner, seed, shuffle, value["sizes"], stretches)


def _parse_passes(value: Any) -> Passes:
    rates, head_starts = (
        tuple(real_number(name, number, minimum=-_MOST_PASSES, maximum=_MOST_PASSES) for number in value[name])
        for name in ("rates", "head_starts")
    )
    if len(rates) != len(head_starts):
        raise ValueError(f"passes has {len(rates)} rates and {len(head_starts)} head starts")
    return Passes(rates, head_starts)


def _parse_stretch(value: Any) -> Stretch:
    ranks, accumulation, steps = (whole_number(name, value[name]) for name in ("world_size", "accumulation", "steps"))
    return Stretch(Settings(strategy_from_json(value["strategy"]), ranks, accumulation), steps)


def _checksum(content: Mapping[str, Any]) -> str:
    """Hash a state. Without this, a changed digit would give a valid state that repeats or skips data."""

    def canonical(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: canonical(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [canonical(item) for item in value]
        # Some JSON writers turn 0.0 into 0.
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return digest_json(canonical(content))
