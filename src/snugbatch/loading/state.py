"""The saved position of a loader. This is a stored format, so old states must load."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snugbatch.core.checks import real_number, whole_number
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import DataError, quote
from snugbatch.planning.planner import PLANNER_VERSION
from snugbatch.planning.strategies import Strategy, strategy_from_json, strategy_to_json

FORMAT_VERSION = 2

_FIELDS_OF_FORMAT_1 = ("format", "planner", "fingerprint", "strategy_type", "epoch", "begun")
_MOST_PASSES = 2.0**80


@dataclass(frozen=True)
class Settings:
    """What may change within an epoch."""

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
        """Those with which other rates take over, from that epoch on, just where these have come to."""
        each = zip(self.head_starts, self.rates, rates, strict=True)
        return tuple(ahead + (before - after) * epoch for ahead, before, after in each)


@dataclass(frozen=True)
class State:
    fingerprint: str
    strategy_type: str
    epoch: int
    begun: PartialEpoch | None  # None between epochs
    passes: Passes | None  # None unless planner 2 is drawing from a mix


def state_to_json(state: State) -> dict[str, Any]:
    content = {
        "format": FORMAT_VERSION,
        "planner": PLANNER_VERSION if state.begun is None else state.begun.planner,
        "fingerprint": state.fingerprint,
        "strategy_type": state.strategy_type,
        "epoch": state.epoch,
        "begun": None if state.begun is None else _begun_to_json(state.begun),
        "passes": state.passes and {name: list(numbers) for name, numbers in vars(state.passes).items()},
    }
    return {**content, "checksum": _checksum(content)}


def state_from_json(value: Any) -> State:
    """Undoes `state_to_json`, and leaves `value` alone. Anything else is a DataError."""
    if not isinstance(value, Mapping) or "format" not in value:
        raise DataError(f"not a loader's state: {quote(value)}; pass the dict that state_dict() returned")
    for name, newest in (("format", FORMAT_VERSION), ("planner", PLANNER_VERSION)):
        if type(version := value.get(name)) is int and version > newest:
            raise DataError(
                f"the loader's state has {name} version {version}, but this snugbatch knows versions up to {newest}; "
                "upgrade snugbatch"
            )
    try:
        return _parse(value)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"the loader's state is damaged: {error}; resume from another checkpoint") from None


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
    checksum, _, planner, fingerprint, strategy_type, epoch, begun, *passes = _fields("it", value, "checksum", *names)
    planner = whole_number("planner", planner)
    state = State(
        fingerprint=_of_type("fingerprint", fingerprint, str),
        strategy_type=_of_type("strategy_type", strategy_type, str),
        epoch=whole_number("epoch", epoch, minimum=0),
        begun=None if begun is None else _parse_begun(begun, planner, strategy_type),
        passes=None if passes in ([], [None]) else _parse_passes(*passes),
    )
    if checksum != _checksum({name: value[name] for name in names}):
        raise ValueError("it does not match its checksum")
    return state


def _parse_begun(value: Any, planner: int, strategy_type: str) -> PartialEpoch:
    seed, shuffle, sizes, listed = _fields("begun", value, "seed", "shuffle", "sizes", "stretches")
    if not isinstance(listed, list | tuple) or not listed:
        raise ValueError(f"stretches must be a list of one or more, not {quote(listed)}")
    stretches = tuple(map(_parse_stretch, listed))
    if any(stretch.settings.strategy.name != strategy_type for stretch in stretches):
        raise ValueError(f"a stretch's strategy is not {quote(strategy_type)}")
    if any(stretch.steps % stretch.settings.accumulation for stretch in stretches[:-1]):
        raise ValueError("an earlier stretch ends in the middle of an update")
    return PartialEpoch(
        planner=planner,
        seed=whole_number("seed", seed, minimum=None),
        shuffle=_of_type("shuffle", shuffle, bool),
        sizes_digest=_of_type("sizes", sizes, str),
        stretches=stretches,
    )


def _parse_passes(value: Any) -> Passes:
    rates, head_starts = (
        tuple(real_number("each of passes", number, minimum=-_MOST_PASSES, maximum=_MOST_PASSES) for number in numbers)
        for numbers in _fields("passes", value, "rates", "head_starts")
    )
    if len(rates) != len(head_starts):
        raise ValueError(f"passes has {len(rates)} rates and {len(head_starts)} head starts")
    return Passes(rates, head_starts)


def _parse_stretch(value: Any) -> Stretch:
    strategy, ranks, accumulation, steps = _fields(
        "a stretch", value, "strategy", "world_size", "accumulation", "steps"
    )
    settings = Settings(
        strategy_from_json(strategy), whole_number("world_size", ranks), whole_number("accumulation", accumulation)
    )
    return Stretch(settings, whole_number("steps", steps))


def _fields(what: str, value: Any, *names: str) -> list[Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict, not {quote(value)}")
    if missing := [name for name in names if name not in value]:
        raise ValueError(f"{what} lacks {', '.join(missing)}")
    return [value[name] for name in names]


def _of_type(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {quote(value)}")
    return value


def _checksum(content: Mapping[str, Any]) -> str:
    """A changed digit would give a valid state that repeats or skips data, so the state vouches for itself."""

    def canonical(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: canonical(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [canonical(item) for item in value]
        # Some JSON writers turn 0.0 into 0.
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return digest_json(canonical(content))
