"""Frames of features under keys, from HDF5, a folder of `.npy` files or a mapping, joined to the records that use them.

The records are read twice. The first pass finds their keys, so that the features' shapes can be judged together.
"""

import errno
import os
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snugbatch.core.extras import require
from snugbatch.core.findings import Findings
from snugbatch.core.problems import BadRecordError, DataError, quote
from snugbatch.inputs.files import InputFile, locate, portable_name
from snugbatch.inputs.folders import relative_paths
from snugbatch.inputs.listing import Entry, ListedSource, entries_of
from snugbatch.inputs.sources import Source

#: What a record gains: its key, and its arrays by variant or a `BadRecordError`. One that had no keys is `RECORD`.
KEY, FEATURES, RECORD = "__feature_key", "__features", "__record"
#: The variant that the key itself names.
PLAIN = -1

#: Whether a record takes up a position, which a blank one does not; and its key, if it names one. "" is no features.
KeyOf = Callable[[Entry], tuple[bool, str | None]]

_VARIANT = re.compile(r"(?s)(?P<key>.+)_(?P<number>0|[1-9][0-9]{0,8})")
# What reading raises for features that are damaged or are no array.
_UNREADABLE = (OSError, ValueError, TypeError, KeyError, RuntimeError, EOFError, AttributeError)
_RECORD_BYTES = 256


@dataclass(frozen=True)
class Features:
    #: For messages, which stores keep: so no path.
    label: str
    files: Sequence[InputFile]
    #: Gives a mapping to arrays, or to things that have their `shape` and `dtype`. For files, it pickles.
    open: Callable[[], AbstractContextManager[Any]]
    #: Each key, with what that mapping calls it. With `None`, the mapping lists its own.
    names: Mapping[str, Any] | None = None


def find_features(given: Any) -> Features:
    if isinstance(given, list | tuple):
        given = dict(enumerate(given))
    if isinstance(given, Mapping):
        return Features("the mapping of features", [InputFile(None, "<features>")], partial(nullcontext, given))
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"features must be an HDF5 file, a folder of .npy files or a mapping, not {quote(given)}")
    path = locate("", os.path.expanduser(given)).absolute()
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(given))
    if not path.is_dir():
        return Features(name := portable_name(path.name), [InputFile(path, name)], partial(_open_hdf5, path))
    names = {portable_name(name): name for name in relative_paths(path) if name.lower().endswith(".npy")}
    if not names:
        raise DataError.at(path, None, "this folder has no .npy file; save the features of key 7 as 7.npy in it")
    files = [InputFile(path / own, f"features/{name}") for name, own in names.items()]
    by_key = {name[: -len(".npy")]: own for name, own in names.items()}
    return Features("the folder of features", files, partial(nullcontext, _Folder(path)), by_key)


def _open_hdf5(path: Path) -> Any:
    h5py = require("h5py", extra="hdf5", purpose="Reading features from HDF5")
    try:
        return h5py.File(path, "r")
    except OSError as error:
        fix = "give a whole HDF5 file that nothing is writing, or a folder of .npy files"
        raise DataError.at(path, None, f"cannot be read as HDF5 ({error}); {fix}") from None


@dataclass(frozen=True)
class _Folder:
    path: Path

    def __getitem__(self, name: str) -> Any:
        return np.lib.format.open_memmap(self.path / name, mode="r")


class _Variant(NamedTuple):
    number: int
    key: str
    #: As in `Features.names`.
    name: Any


def with_features(sources: Sequence[Source], features: Features, key_of: KeyOf) -> Source:
    """One source of all the records, each with its `KEY` and `FEATURES`, cut by the features' size."""
    join = _Join(sources, features, key_of)
    fetch = partial(_fetch, features.open, features.label) if join.is_in_files else None
    return ListedSource(sources[0].file, sources[0].reading, join.entries, join.weigh, fetch=fetch)


class _Survey(NamedTuple):
    #: One for each record.
    keys: list[str]
    #: For each key in use, its variants in rising order or what is wrong with them, and their size.
    variants: dict[str, list[_Variant] | str]
    sizes: Counter[str]
    #: No frames, of the usual width, in a type that holds all the features.
    empty: Any


class _Join:
    def __init__(self, sources: Sequence[Source], features: Features, key_of: KeyOf) -> None:
        self._sources, self._features, self._key_of = sources, features, key_of
        self._held: dict[Source, tuple[list[Entry], Findings]] = {}
        self.is_in_files, self._has_blanks = features.files[0].location is not None, False

    def entries(self, found: Findings) -> Iterator[Entry]:
        survey = self._survey
        entries = (entry for source in self._sources for entry in self._read(source, found))
        for entry, key in zip(entries, survey.keys, strict=True):
            record = entry.record
            if not isinstance(record, BadRecordError):
                record = dict(record) if isinstance(record, Mapping) else {RECORD: record}
                record |= {KEY: key, FEATURES: (survey.variants[key], survey.empty)}
                if not self.is_in_files:  # A mapping may be huge, or not pickle, so it stays here.
                    (record,) = _fetch(self._features.open, self._features.label, [record])
            yield entry._replace(record=record)

    def weigh(self, entry: Entry) -> int:
        return _RECORD_BYTES + (self._survey.sizes[entry.record[KEY]] if isinstance(entry.record, dict) else 0)

    def _read(self, source: Source, found: Findings) -> Iterable[Entry]:
        if source.repeatable:
            return entries_of(source, found)
        if source not in self._held:
            self._held[source] = list(entries_of(source, own := Findings())), own
        entries, own = self._held[source]
        found.absorb(own)
        return entries

    def _keys(self) -> tuple[list[str], bool]:
        """Each record's key, and whether they are positions, as they are if no record names one.

        A line that cannot be read takes up a position too, so that it does not shift the features of the rest.
        """
        named: list[str | None] = []
        positions: list[int | None] = []
        position = 0
        for source in self._sources:
            found = Findings()
            listed = [(entry.line, *self._key_of(entry)) for entry in self._read(source, found)]
            unread = sorted({problem.line or 0 for problem in found.problems.errors} - {line for line, *_ in listed})
            for line, counts, key in listed:
                named.append(key)
                positions.append(position + bisect_left(unread, line) if counts else None)
                position += counts
            position += len(unread)
            filled = [line for line, counts, _ in listed if counts]
            self._has_blanks |= bool(filled) and filled[-1] - listed[0][0] >= len(filled) + len(unread)
        if any(key is not None for key in named):
            return [key or "" for key in named], False
        return ["" if position is None else str(position) for position in positions], True

    @cached_property
    def _survey(self) -> _Survey:
        (keys, are_positions), label = self._keys(), self._features.label
        with self._features.open() as arrays:
            known = _variants_by_key(self._features.names or {str(name): name for name in arrays})
            used = {key: known[key] for key in keys if key}
            forms = {own.key: _form(arrays, own.name) for variants in used.values() for own in variants}
        last = max((int(key) for key in known if key.isdecimal() and known[key]), default=0)
        if are_positions and self._has_blanks and last > max(map(int, used), default=last):
            fault = f"blank lines have no position, but {label} goes on to the key {last}, as if they had"
            fix = "number the features by the pairs alone, or give each pair its key in a column 'key'"
            raise DataError.at(self._sources[0].file.name, None, f"{fault}; {fix}")
        sound = [form for form in forms.values() if isinstance(form, _Form)]
        widths = Counter(form.width for form in sound)
        width = max(widths, key=widths.__getitem__, default=0)
        dtype = np.result_type(*{form.dtype for form in sound if form.width == width} or [np.float32])
        survey = _Survey(keys, {"": []}, Counter(), np.empty((0, width), np.uint8 if dtype.kind == "b" else dtype))
        for key, variants in used.items():
            faults = [] if variants else [_missing(key, label, is_position=are_positions)]
            for own in variants:
                form = forms[own.key]
                if isinstance(form, _Form) and form.width != width:
                    form = f"have a width of {form.width}, but most have {width}; give all the same width"
                if isinstance(form, _Form):
                    survey.sizes[key] += form.frames * width * dtype.itemsize
                else:
                    faults.append(_fault(own.key, label, form))
            survey.variants[key] = "; and ".join(faults) or variants
        return survey


def _variants_by_key(names: Mapping[str, Any]) -> dict[str, list[_Variant]]:
    found = defaultdict(list)
    for key, name in names.items():
        found[key].append(_Variant(PLAIN, key, name))
        if match := _VARIANT.fullmatch(key):
            found[match["key"]].append(_Variant(int(match["number"]), key, name))
    for variants in found.values():
        variants.sort()
    return found


class _Form(NamedTuple):
    frames: int
    width: int
    dtype: np.dtype[Any]


def _form(arrays: Any, name: Any) -> _Form | str:
    """What can be told without reading a value, or else what is wrong."""
    try:
        array = _array(arrays, name)
    except _UNREADABLE as error:
        return _unreadable(error)
    shape, dtype = tuple(array.shape or ()), array.dtype
    if dtype.kind not in "fiub" or dtype.itemsize > 8:
        return f"hold {dtype.name}, not real numbers; save them as float32"
    if len(shape) != 2:
        return f"have the shape {shape}, of rank {len(shape)}; reshape them to rank 2: [frames, width]"
    if not all(shape):
        return f"have the shape {shape}, so no {'values' if shape[0] else 'frames'}; extract them again"
    return _Form(shape[0], shape[1], dtype.newbyteorder("="))


def _array(arrays: Any, name: Any) -> Any:
    value = arrays[name]
    return value if isinstance(getattr(value, "dtype", None), np.dtype) else np.asarray(value)


def _fetch(open_arrays: Callable[[], AbstractContextManager[Any]], label: str, records: list[Any]) -> list[Any]:
    with open_arrays() as arrays:
        return [
            record | {FEATURES: _read(arrays, label, *record[FEATURES])} if isinstance(record, dict) else record
            for record in records
        ]


def _read(arrays: Any, label: str, variants: list[_Variant] | str, empty: Any) -> dict[int, Any] | BadRecordError:
    if isinstance(variants, str):
        return BadRecordError(variants)
    read = {}
    for variant in variants:
        try:
            read[variant.number] = np.array(np.asarray(arrays[variant.name]), empty.dtype, order="C")
        except _UNREADABLE as error:
            return BadRecordError(_fault(variant.key, label, _unreadable(error)))
    return read or {PLAIN: empty}


def _unreadable(error: Exception) -> str:
    # An error of the system names a path, which a store must not hold.
    return f"cannot be read as an array ({getattr(error, 'strerror', None) or error}); save them again"


def _fault(key: str, label: str, flaw: str) -> str:
    return f"the features {quote(key)} in {label} {flaw}"


def _missing(key: str, label: str, *, is_position: bool) -> str:
    fix = (
        "if the pair's position is not its key, use dialect='sltunet' or a table with a column of keys"
        if is_position
        else "give the pair the key -1 to use its text alone"
    )
    return (
        f"the feature key {quote(key)} is missing: {label} has neither it nor a variant such as {quote(key + '_0')};"
        f" add its features, or {fix}"
    )
