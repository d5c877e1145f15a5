"""Argument checks. Each returns the value as a plain Python one, or raises with the argument's name."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeVar

from snugbatch.core.problems import quote

T = TypeVar("T")


def whole_number(name: str, value: Any, *, minimum: int | None = 1, maximum: int | None = None) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} must be a whole number, not {quote(value)}")
    number = int(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum:,}, not {number}")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {number}")
    return number


def real_number(name: str, value: Any, *, minimum: float = 0.0, maximum: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {quote(value)}")
    number = float(value)
    if not (math.isfinite(number) and minimum <= number <= maximum):
        bounds = f"at least {minimum:g} and finite" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    return number


def fraction(name: str, value: Any) -> float:
    return real_number(name, value, maximum=1.0)


def one_of(name: str, value: T, choices: Collection[object]) -> T:
    if not any(value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {quote(value)}")
    return value


def position(name: str, value: Any, length: int) -> int:
    """A place in a sequence of `length` items, counted from the end if negative."""
    index = whole_number(name, value, minimum=None)
    if not -length <= index < length:
        raise IndexError(f"{name} {index} is out of range: there are {length:,}")
    return index % length
