"""The three ways of grouping samples into batches: their options, their limits, and what their batches cost.

The options are public. The methods are for snugbatch's own code, which asks them and never a strategy's class.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np

from snugbatch.core.checks import fraction, one_of, real_number, whole_number
from snugbatch.core.problems import quote
from snugbatch.core.types import Array

# Sizes and limits stay below this, so that no sum or product in a plan overflows.
LARGEST_SIZE = 2**40
NO_CAP = 2**62

_TIME = re.compile(r"([0-9]{1,7}(?:\.[0-9]+)?) ?(ms|s|min)")
_SECONDS_IN = {"ms": 0.001, "s": 1, "min": 60}

Cap: TypeAlias = int | str | None
Caps: TypeAlias = Cap | Sequence[Cap] | Mapping[str, Cap]
Tail: TypeAlias = Literal["short", "fill"]


class _Strategy:
    """What every strategy answers. Exactly one of `packs`, `pads` and `resizes` is true."""

    #: How many sequences a sample has. A size is that of the longest.
    sides: ClassVar[int] = 1

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def shares(self) -> bool:
        """Whether samples that start alike hold that start once."""
        return False

    @property
    def splits(self) -> bool:
        """Whether a sample that is too long is delivered in pieces."""
        return False

    @property
    def longest_piece(self) -> int | None:
        """The `max_length` of a packed row's pieces, if there is one."""
        return None

    @classmethod
    def of(cls, strategy: "Strategy") -> Self:
        """A strategy of this class with the options of another."""
        return cls(**{option.name: getattr(strategy, option.name) for option in fields(strategy)})

    def for_columns(self, names: Sequence[str], text_names: Collection[str], rates: Mapping[str, int] = {}) -> Self:
        """The strategy with a tuple of numbers for each cap, one entry a column.

        A single number covers `text_names` only, and a single time the columns that have `rates`, in units a second.
        """
        return self

    def length_limits(self, columns: int) -> Array:
        """For each column, the longest that a piece may be."""
        return np.full(columns, LARGEST_SIZE, np.int64)

    def overlong_cells(self, sizes: Array) -> Array:
        """Which of the sizes, `[n]` or `[n, k]`, are too long to be delivered whole."""
        cells: Array = sizes > self.length_limits(1 if sizes.ndim == 1 else sizes.shape[1])
        return cells

    def areas(self, shapes: Array) -> Array:
        """The area of one row or sample of each shape `[n, k]`: its cells over all the columns, or its pixels."""
        areas: Array = shapes.sum(axis=1).astype(np.float64)
        return areas


@dataclass(frozen=True)
class Packed(_Strategy):
    """Several samples share each row of `capacity` tokens, and a batch has `rows` rows.

    With a capacity of 8, lengths 5, 6 and 3 give the rows `5 3` and `6` under `"fit"`, which keeps samples whole in
    as few rows as it can, and `5 3` and `3 3` under `"concat"`, which joins them and cuts every 8 tokens.

    No piece is longer than `max_length`. Under `"fit"`, `overlong` says what becomes of a longer sample; `"concat"`
    always splits. Samples under `min_length` are skipped. `tail="fill"` completes short batches with empty rows.

    Each piece is padded to a multiple of `multiple_of`, so that the next starts on one, as context parallelism needs.
    `balance=True` puts rows of like cost into one update: ranks wait less, and updates are less mixed.

    With `share=True`, samples of a row that start with the same tokens, without loss, hold them once, and the capacity
    counts what is left. The model then needs snugbatch's attention. With `sort=False`, samples are taken as they come,
    and a row closes when the next does not fit.
    """

    packs: ClassVar[Literal[True]] = True
    pads: ClassVar[Literal[False]] = False
    resizes: ClassVar[Literal[False]] = False

    capacity: int
    _: KW_ONLY
    rows: int = 1
    method: Literal["fit", "concat"] = "fit"
    max_length: int | None = None
    multiple_of: int = 1
    min_length: int = 1
    overlong: Literal["error", "truncate", "skip", "split"] = "error"
    tail: Tail = "short"
    balance: bool = False
    share: bool = False
    sort: bool = True

    def __post_init__(self) -> None:
        one_of("method", self.method, ("fit", "concat"))
        one_of("overlong", self.overlong, ("error", "truncate", "skip", "split"))
        _settle(
            self,
            capacity=_size("capacity", self.capacity),
            rows=_size("rows", self.rows),
            max_length=_cap("max_length", self.max_length),
            multiple_of=_size("multiple_of", self.multiple_of),
            min_length=_size("min_length", self.min_length, minimum=0),
            balance=_flag("balance", self.balance),
            share=_flag("share", self.share),
            sort=_flag("sort", self.sort),
        )
        if not self.sort and (self.share or self.balance):
            raise ValueError("share and balance reorder the samples, which sort=False forbids; drop one")
        if self.share and (self.splits or self.multiple_of > 1):
            raise ValueError(
                "share keeps each sample whole and in one row; drop method='concat', overlong='split' and multiple_of"
            )
        for name, limit in ("capacity", self.capacity), ("max_length", self.max_length):
            if limit and limit % self.multiple_of:
                raise ValueError(f"{name} must be a multiple of multiple_of={self.multiple_of:,}, not {limit}")

    @property
    def splits(self) -> bool:
        return self.overlong == "split" or self.method == "concat"

    @property
    def longest_piece(self) -> int | None:
        return self.max_length

    @property
    def shares(self) -> bool:
        return self.share

    def length_limits(self, columns: int) -> Array:
        return np.array([min(self.capacity, self.max_length or LARGEST_SIZE)], np.int64)


class PackedPairs(Packed):
    """What `Packed` becomes for samples of two sequences. They stay in one row, so each may take half of it."""

    sides = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.capacity < 2 * self.multiple_of:
            raise ValueError(f"capacity must be at least {2 * self.multiple_of:,} to hold a pair, not {self.capacity}")

    @property
    def name(self) -> str:
        return Packed.__name__

    def length_limits(self, columns: int) -> Array:
        half = self.capacity // (2 * self.multiple_of) * self.multiple_of
        limits: Array = np.minimum(super().length_limits(columns), half)
        return limits


@dataclass(frozen=True)
class Padded(_Strategy):
    """Samples of similar size share a batch, and each column is padded to its longest.

    For each column, samples × padded length ≤ `budget`: under a budget of 40, lengths 3, 3, 3, 3 and 18 make two
    batches. `batch_size` caps the count. `budget` and `max_length` are one number, a tuple with one a column (`None`:
    no cap), or with a dataset a mapping by column name. A cap on sound may be a time: "120s", "500ms" or "2min".
    Padded lengths are multiples of `multiple_of`.

    `slack` is the share of padding that may be spent to mix batches anew each epoch; 0 is tightest. With `same_size`
    only equal sizes share a batch. Samples under `min_length` in every column are skipped, and `overlong` says what
    becomes of those over a limit. `tail="fill"` adds fillers to a batch until one more would not fit.

    `balance=True` puts batches of like cost into one update: ranks wait less, and updates are less mixed.

    With `sort=False`, samples are taken as they come: at random, or in the data's order if nothing is shuffled. With
    `distinct=True` as well, no two samples of one subject share a batch.
    """

    packs: ClassVar[Literal[False]] = False
    pads: ClassVar[Literal[True]] = True
    resizes: ClassVar[Literal[False]] = False

    budget: Caps = field(default=None, hash=False)
    _: KW_ONLY
    batch_size: int | None = None
    max_length: Caps = field(default=None, hash=False)
    multiple_of: int = 1
    slack: float = 0.05
    same_size: bool = False
    min_length: int = 1
    overlong: Literal["error", "truncate", "skip"] = "error"
    tail: Tail = "short"
    balance: bool = False
    sort: bool = True
    distinct: bool = False

    def __post_init__(self) -> None:
        if self.overlong == "split":  # type: ignore[comparison-overlap]
            raise ValueError("overlong='split' needs Packed; Padded takes 'error', 'truncate' or 'skip'")
        one_of("overlong", self.overlong, ("error", "truncate", "skip"))
        _settle(
            self,
            budget=_caps("budget", self.budget),
            batch_size=_cap("batch_size", self.batch_size),
            max_length=_caps("max_length", self.max_length),
            multiple_of=_size("multiple_of", self.multiple_of),
            slack=fraction("slack", self.slack),
            same_size=_flag("same_size", self.same_size),
            min_length=_size("min_length", self.min_length, minimum=0),
            balance=_flag("balance", self.balance),
            sort=_flag("sort", self.sort),
            distinct=_flag("distinct", self.distinct),
        )
        if not self.sort and (self.same_size or self.balance):
            raise ValueError("same_size and balance reorder the samples, which sort=False forbids; drop one")
        if self.distinct and (self.sort or self.tail == "fill"):
            raise ValueError("distinct needs sort=False (--no-sort), and no tail='fill', which repeats samples")
        budgets = _given(self.budget)
        if not budgets and self.batch_size is None:
            raise ValueError("Padded needs a budget, a batch_size, or both")
        if (least := min((cap for cap in budgets if isinstance(cap, int)), default=NO_CAP)) < self.multiple_of:
            raise ValueError(f"a budget of {least:,} holds no sample padded to multiple_of={self.multiple_of:,}")

    def for_columns(self, names: Sequence[str], text_names: Collection[str], rates: Mapping[str, int] = {}) -> Self:
        def spread(option: str, caps: Caps) -> tuple[int | None, ...] | None:
            if caps is None:
                return None
            if isinstance(caps, int | str):
                covered = rates if isinstance(caps, str) and rates else text_names
                caps = [caps if name in covered else None for name in names]
            if isinstance(caps, Mapping):
                for name in caps:
                    one_of(f"a column named in {option}", name, names)
                caps = [caps.get(name) for name in names]
            if len(caps) != len(names):
                raise ValueError(f"{option} {caps} must have one entry for each of the columns {', '.join(names)}")
            return tuple(_counted(option, cap, name, rates.get(name)) for cap, name in zip(caps, names, strict=True))

        return replace(self, budget=spread("budget", self.budget), max_length=spread("max_length", self.max_length))

    def caps(self, option: Literal["budget", "max_length"], columns: int) -> list[int | None]:
        """One of the two options with an entry for each column."""
        caps: Caps = getattr(self, option)
        if isinstance(caps, Mapping):
            raise ValueError(f"{option} {caps} names columns, but these sizes have no names; give a number or a tuple")
        if caps is None or isinstance(caps, int | str):
            caps = [caps] * columns
        if len(caps) != columns:
            raise ValueError(f"{option} {caps} must have one entry a column, and the sizes have {columns}")
        return [_counted(option, cap, f"column {column}", None) for column, cap in enumerate(caps)]

    def budgets(self, columns: int) -> Array:
        return np.array([budget or NO_CAP for budget in self.caps("budget", columns)], np.int64)

    def length_limits(self, columns: int) -> Array:
        padded = self.budgets(columns) // self.multiple_of * self.multiple_of
        limits: Array = np.minimum(padded, [most or LARGEST_SIZE for most in self.caps("max_length", columns)])
        return limits

    def padded(self, lengths: Array) -> Array:
        """The int64 lengths that these are padded to."""
        padded: Array = (lengths.astype(np.int64) + (self.multiple_of - 1)) // self.multiple_of * self.multiple_of
        return padded

    def most_samples(self, shapes: Array) -> Array:
        """How many samples a batch of each shape holds. A length of 0 is charged as 1."""
        most = np.full(len(shapes), self.batch_size or NO_CAP, np.int64)
        for budget, lengths in zip(self.budgets(shapes.shape[1]), shapes.T, strict=True):
            if budget != NO_CAP:
                np.minimum(most, budget // np.maximum(lengths, 1), out=most)
        return most


class PaddedPairs(Padded):
    """What `Padded` becomes for samples that take two rows each: the budget covers both."""

    sides = 2

    @property
    def name(self) -> str:
        return Padded.__name__

    def budgets(self, columns: int) -> Array:
        budgets = super().budgets(columns)
        return np.where(budgets == NO_CAP, NO_CAP, budgets // 2)


@dataclass(frozen=True)
class AspectBuckets(_Strategy):
    """Images of similar ratio share a batch of one shape, whose area is at most `resolution`² and near it.

    Given `shapes` as (width, height), an image takes the nearest in ratio, unless `ratio_bounds` says at which
    width ÷ height each shape after the first begins. Otherwise shapes are chosen to suit the data, with sides that are
    multiples of `multiple_of`. An image that no shape fits within `max_crop` is kept and counted. `tail="fill"`
    completes short batches with fillers.
    """

    packs: ClassVar[Literal[False]] = False
    pads: ClassVar[Literal[False]] = False
    resizes: ClassVar[Literal[True]] = True
    balance: ClassVar[bool] = False  # Full batches of images cost alike as they are.
    sort: ClassVar[bool] = True

    resolution: int
    batch_size: int
    _: KW_ONLY
    multiple_of: int = 64
    max_crop: float = 0.2
    shapes: Sequence[tuple[int, int]] | None = None
    ratio_bounds: Sequence[float] | None = None
    tail: Tail = "short"

    def __post_init__(self) -> None:
        _settle(
            self,
            resolution=whole_number("resolution", self.resolution, maximum=2**16),
            batch_size=_size("batch_size", self.batch_size),
            multiple_of=_size("multiple_of", self.multiple_of),
            max_crop=fraction("max_crop", self.max_crop),
            shapes=None if self.shapes is None else _shapes(self.shapes),
        )
        if self.ratio_bounds is not None:
            _settle(self, ratio_bounds=_ratio_bounds(self.ratio_bounds, len(self.shapes or ())))
        if self.shapes is None and self.resolution < self.multiple_of:
            raise ValueError(
                f"no shape with sides that are multiples of {self.multiple_of} fits resolution {self.resolution}; "
                "raise resolution or lower multiple_of"
            )

    def areas(self, shapes: Array) -> Array:
        areas: Array = shapes.prod(axis=1, dtype=np.int64).astype(np.float64)
        return areas

    def padded(self, lengths: Array) -> Array:
        return lengths.astype(np.int64)

    def most_samples(self, shapes: Array) -> Array:
        return np.full(len(shapes), self.batch_size, np.int64)


Strategy: TypeAlias = Packed | Padded | AspectBuckets

_BY_NAME = {kind.__name__: kind for kind in (Packed, PackedPairs, Padded, PaddedPairs, AspectBuckets)}
# Saved only where they are set, so that other states and the keys of caches stay as they were.
_LATER_OPTIONS = ("share", "sort", "distinct")


def check_strategy(strategy: object) -> Strategy:
    if not isinstance(strategy, Strategy):
        raise TypeError(f"strategy must be a Packed(...), Padded(...) or AspectBuckets(...), not {quote(strategy)}")
    return strategy


def is_time(cap: str) -> bool:
    return _TIME.fullmatch(cap) is not None


def strategy_to_json(strategy: Strategy) -> dict[str, Any]:
    """The strategy's class under "type", and each of its options, as JSON would give them back."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        return dict(value) if isinstance(value, dict) else value

    options = {
        option.name: plain(getattr(strategy, option.name))
        for option in fields(strategy)
        if option.name not in _LATER_OPTIONS or getattr(strategy, option.name) != option.default
    }
    return {"type": type(strategy).__name__, **options}


def strategy_from_json(value: Any) -> Strategy:
    """Undoes `strategy_to_json`. Anything else is a ValueError."""
    if not isinstance(value, Mapping):
        raise ValueError(f"not a saved strategy: {quote(value)}")
    options = dict(value)
    kind = _BY_NAME[one_of("a saved strategy's type", options.pop("type", None), _BY_NAME)]
    try:
        strategy: Strategy = kind(**options)
    except TypeError as error:
        raise ValueError(f"not a saved {kind.__name__}: {error}") from None
    return strategy


def _settle(strategy: Strategy, **checked: object) -> None:
    """Replace the options by their checked, plain values."""
    one_of("tail", strategy.tail, ("short", "fill"))
    for name, value in checked.items():
        object.__setattr__(strategy, name, value)


def _size(name: str, value: Any, *, minimum: int = 1) -> int:
    return whole_number(name, value, minimum=minimum, maximum=LARGEST_SIZE)


def _flag(name: str, value: Any) -> bool:
    return bool(one_of(name, value, (False, True)))


def _cap(name: str, value: Any) -> int | None:
    return None if value is None else _size(name, value)


def _cap_or_time(name: str, value: Any) -> Cap:
    return value if isinstance(value, str) and is_time(value) else _cap(name, value)


def _counted(option: str, cap: Cap, column: str, rate: int | None) -> int | None:
    """A cap in its column's own units."""
    if not isinstance(cap, str):
        return cap
    if rate is None:
        raise ValueError(f"{option} {quote(cap)} is a time, but {column} is not an Audio field; give a whole number")
    [(amount, unit)] = _TIME.findall(cap)
    return round(float(amount) * _SECONDS_IN[unit] * rate)


def _caps(name: str, value: Any) -> Caps:
    if isinstance(value, Mapping):
        return {str(column): _cap_or_time(f"{name}[{quote(column)}]", cap) for column, cap in value.items()}
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_cap_or_time(f"{name}[{column}]", cap) for column, cap in enumerate(value))
    return _cap_or_time(name, value)


def _given(caps: Any) -> list[int | str]:
    values = caps.values() if isinstance(caps, Mapping) else caps if isinstance(caps, tuple) else [caps]
    return [cap for cap in values if cap is not None]


def _shapes(value: Any) -> tuple[tuple[int, int], ...]:
    try:
        pairs = [(width, height) for width, height in value]
    except (TypeError, ValueError):
        raise TypeError(f"shapes must be a list of (width, height), not {quote(value)}") from None
    if not pairs:
        raise ValueError("shapes is empty; give at least one (width, height), or None to have them chosen")

    def side(length: Any) -> int:
        return whole_number("each side in shapes", length, maximum=2**20)

    return tuple((side(width), side(height)) for width, height in pairs)


def _ratio_bounds(value: Any, shapes: int) -> tuple[float, ...]:
    listed = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(listed, list | tuple):
        raise TypeError(f"ratio_bounds must be a list of numbers, not {quote(value)}")
    bounds = tuple(real_number("each of ratio_bounds", bound) for bound in listed)
    if len(bounds) != shapes - 1 or list(bounds) != sorted(set(bounds)):
        raise ValueError(
            f"ratio_bounds must rise, with one between each two of the {shapes} shapes given, not {quote(value)}; "
            "plan.pinned_strategy has both"
        )
    return bounds
