"""Which samples are held out, and which subjects two datasets share.

Under a seed, each subject has a *place*: a number of 64 bits that depends on nothing else. A split holds out the lowest
places of the range that the data covers, so a subject is on the same side wherever it is stored.
"""

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from snugbatch.core.checks import fraction, whole_number
from snugbatch.core.hashing import hash_columns
from snugbatch.core.jit import kernel
from snugbatch.core.problems import count, quote, warn
from snugbatch.core.randomness import mix, permutation, stream_key
from snugbatch.core.types import Array

#: Ranges of places, each from its first to past its last. Only a mix of parts of unlike splits has several.
Ranges = Collection[tuple[int, int]]

ALL_PLACES: Ranges = frozenset({(0, 2**64)})
_BY = "to hold out by something else, pass by= with a kept field's name or one value a sample"


class Sides(NamedTuple):
    is_held_out: Array
    train_ranges: Ranges
    held_out_ranges: Ranges


def checked_amount(held_out: float, samples: int) -> float:
    """A number of samples as an `int`, or a share as a `float`."""
    if isinstance(held_out, numbers.Integral):
        return whole_number("held_out", held_out, minimum=0, maximum=samples)
    return float(fraction("held_out", held_out))


def by_position(samples: int, amount: float, seed: int) -> Array:
    """The mask of the held-out samples, for data without subjects. Saved runs depend on it."""
    number = amount if isinstance(amount, int) else round(amount * samples)
    if isinstance(amount, float) and 0 < amount < 1:
        number = max(min(max(number, 1), samples - 1), 0)
    is_held_out = np.zeros(samples, bool)
    is_held_out[permutation(stream_key(seed, 0, "split"), samples)[:number]] = True
    return is_held_out


def by_subject(subjects: Array, amount: float, seed: int, ranges: Ranges, cite: Callable[[int], str]) -> Sides:
    """Hold out whole subjects. `cite` names a sample for a warning."""
    places = np.empty_like(subjects)
    _place_each(stream_key(seed, 0, "split"), subjects, places)
    if ranges != ALL_PLACES and not _within(places, ranges).all():  # They were those of another `by`.
        ranges = ALL_PLACES
    if isinstance(amount, int):
        sides = _cut_at(places, ranges, int(np.partition(places, amount - 1)[amount - 1]) + 1 if amount else 0)
    else:
        cuts = [(low, low + math.floor(amount * 2**53) * (high - low) // 2**53, high) for low, high in ranges]
        sides = _sides(places, cuts)
    wanted, held = amount if isinstance(amount, int) else amount * len(places), np.count_nonzero(sides.is_held_out)
    if not 0 < wanted < len(places):
        return sides
    if held in (0, len(places)):
        return _with_nearest_moved(places, ranges, to_held_out=not held, cite=cite)
    if abs(held - wanted) > wanted / 2 + 3 * math.sqrt(wanted):
        _warn_of_large_subject(places, sides.is_held_out, wanted, cite)
    return sides


def hash_values(values: Any, samples: int) -> Array:
    """Subjects for `by`. A number has that of the text that spells it, so 7, 7.0 and "7" are one."""
    values = np.asarray(values)
    if values.shape != (samples,):
        raise ValueError(f"by must be a kept field's name, or one value for each of {samples:,}, not {quote(values)}")
    own = values.tolist()
    texts = {value: str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in own}
    hashes = dict(zip(texts, hash_columns([list(texts.values())], len(texts)).tolist(), strict=True))
    return np.fromiter(map(hashes.__getitem__, own), np.uint64, samples)


def shared(subjects: Array, others: Array) -> Array:
    """The indices of the `subjects` that are among the `others`."""
    fewer, more = sorted(map(np.sort, (subjects, others)), key=len)
    common = fewer[_are_among(fewer, more)]  # A search is many times faster for values that come in order.
    return np.flatnonzero(_are_among(subjects, common))


def count_duplicates(keys: Array) -> int:
    ordered = np.sort(keys)
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def _are_among(values: Array, ordered: Array) -> Array:
    if not len(ordered):
        return np.zeros(len(values), bool)
    found: Array = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return found


def _within(places: Array, ranges: Ranges) -> Array:
    is_within = np.zeros(len(places), bool)
    for low, high in ranges:
        is_within |= (places >= low) & (places < high)
    return is_within


def _sides(places: Array, cuts: Collection[tuple[int, int, int]]) -> Sides:
    """What any of the ranges holds out is held out, or a subject in two parts of a mix could be on both sides."""
    held_out = {(low, cut) for low, cut, _ in cuts}
    return Sides(_within(places, held_out), {(cut, high) for _, cut, high in cuts}, held_out)


def _cut_at(places: Array, ranges: Ranges, cut: int) -> Sides:
    return _sides(places, [(low, min(max(low, cut), high), high) for low, high in ranges])


def _with_nearest_moved(places: Array, ranges: Ranges, *, to_held_out: bool, cite: Callable[[int], str]) -> Sides:
    if places.min() == places.max():
        raise ValueError(f"all samples have the subject of {cite(0)}, so no split keeps it on one side; {_BY}")
    nearest = int(places.argmin() if to_held_out else places.argmax())
    warn(
        f"the {'held-out' if to_held_out else 'training'} part would be empty, so it gets the subject of"
        f" {cite(nearest)}, which may change sides when the data does; with more data, the split is stable"
    )
    return _cut_at(places, ranges, int(places[nearest]) + to_held_out)


def _warn_of_large_subject(places: Array, is_held_out: Array, wanted: float, cite: Callable[[int], str]) -> None:
    held = int(is_held_out.sum())
    too_many = np.flatnonzero(is_held_out == (held > wanted))
    _, firsts, sizes = np.unique(places[too_many], return_index=True, return_counts=True)
    if sizes.max() > wanted / 2:
        warn(
            f"the held-out part has {count(held, 'sample')}, not about {wanted:,.0f}, since {sizes.max():,} have the"
            f" subject of {cite(int(too_many[firsts[sizes.argmax()]]))}; {_BY}"
        )


@kernel
def _place_each(key: np.uint64, subjects: Array, places: Array) -> None:
    for index in range(len(places)):
        places[index] = mix(subjects[index] ^ key)
