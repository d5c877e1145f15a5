"""Checking features and copying them into the store's table "features", once a key, with a row for each form."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from snugbatch.core.digests import Hasher
from snugbatch.core.problems import count, quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.dialects.parallel.feature_sources import UNREADABLE, FeatureSource, Reader
from snugbatch.fields.frames import PLAIN
from snugbatch.inputs.block_records import BlockRecords
from snugbatch.inputs.bundles import bundles
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.jobs import Job, ShardDraft

SHARD_BYTES = 32 << 20
_KEYS_A_SHARD = 1024
_VARIANT = re.compile(r"(?s)(?P<key>.+)_(?P<number>0|[1-9][0-9]{0,8})")


class Form(NamedTuple):
    name: str
    variant: int
    frames: int
    width: int
    dtype: np.dtype[Any]


@dataclass
class Catalog:
    """What became of each key that the pairs use."""

    label: str
    width: int = 0
    dtype: str = "float32"
    #: By key: its first row, and the fewest frames that any of its forms has.
    stored: dict[str, tuple[int, int]] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)

    def only(self, keys: Collection[str]) -> "Catalog":
        stored = {key: self.stored[key] for key in keys if key in self.stored}
        return replace(self, stored=stored, faults={key: self.faults[key] for key in keys if key in self.faults})

    def fault(self, key: str, *, is_position: bool) -> str:
        fix = (
            "or if the pair's position is not its key, use dialect='sltunet' or a table with a column of keys"
            if is_position
            else "or give the pair the key -1 to use its text alone"
        )
        return self.faults.get(key) or (
            f"the feature key {quote(key)} is missing: {self.label} has neither it nor a variant such as"
            f" {quote(key + '_0')}; add its features, {fix}"
        )


class FeatureCopy:
    """The features of `keys`, as jobs for a build."""

    def __init__(self, source: FeatureSource, keys: Iterable[str], dtype: str | None) -> None:
        self._source, self.catalog = source, Catalog(source.label)
        self._forms = _sound_forms(source, keys, self.catalog)
        own_types = {form.dtype for group in self._forms.values() for form in group}
        self.catalog.dtype = dtype or (np.result_type(*own_types).name if own_types else self.catalog.dtype)
        self.size = sum(map(self._bytes, self._forms))

    def jobs(self) -> Iterator[Job]:
        for keys in bundles(self._forms, str, mean=_KEYS_A_SHARD, size=self._bytes, most_bytes=SHARD_BYTES):
            source = self._source.only([form.name for key in keys for form in self._forms[key]])
            yield _CopyJob(
                source, {key: self._forms[key] for key in keys}, sum(map(self._bytes, keys)), self.catalog.dtype
            )

    def completed(self, infos: Iterable[Mapping[str, Any]]) -> Catalog:
        """The catalog, given the notes of the jobs' shards."""
        row = 0
        for info in infos:
            self.catalog.faults.update(info.get("faults", {}))
            for key in info.get("keys", ()):
                self.catalog.stored[key] = row, min(form.frames for form in self._forms[key])
                row += len(self._forms[key])
        return self.catalog

    def _bytes(self, key: str) -> int:
        return sum(form.frames * form.width * form.dtype.itemsize for form in self._forms[key])


def _sound_forms(source: FeatureSource, keys: Iterable[str], catalog: Catalog) -> dict[str, list[Form]]:
    """Judges all that can be told without reading a value. The width is the one that most forms have."""
    names = _names_by_key(source.keys())
    forms: dict[str, list[Form]] = defaultdict(list)
    faults: dict[str, list[str]] = defaultdict(list)
    with source.opened() as read:
        for key in keys:
            for variant, name in sorted(names.get(key, ())):
                if isinstance(form := _form(read, name, variant), Form):
                    forms[key].append(form)
                else:
                    faults[key].append(_fault(source, name, form))
    widths = Counter(form.width for group in forms.values() for form in group)
    catalog.width = max(widths, key=widths.__getitem__, default=0)
    for key, group in forms.items():
        for form in group:
            if form.width != catalog.width:
                flaw = f"have a width of {form.width}, but most have {catalog.width}; give all the same width"
                faults[key].append(_fault(source, form.name, flaw))
    catalog.faults.update({key: "; and ".join(found) for key, found in faults.items()})
    return {key: group for key, group in forms.items() if key not in faults}


def _names_by_key(names: Collection[str]) -> dict[str, list[tuple[int, str]]]:
    found = {name: [(PLAIN, name)] for name in names}
    for name in names:
        if match := _VARIANT.fullmatch(name):
            found.setdefault(match["key"], []).append((int(match["number"]), name))
    return found


def _form(read: Reader, name: str, variant: int) -> Form | str:
    try:
        array = read(name)
        shape, dtype = tuple(array.shape), array.dtype
    except UNREADABLE as error:
        return _unreadable(error)
    if dtype.kind not in "fiub" or dtype.itemsize > 8:
        return f"hold {dtype.name}, not real numbers; save them as float32"
    if len(shape) != 2:
        return f"have the shape {shape}, of rank {len(shape)}; reshape them to rank 2: [frames, width]"
    if not all(shape):
        return f"have the shape {shape}, so no {'values' if shape[0] else 'frames'}; extract them again"
    return Form(name, variant, shape[0], shape[1], np.dtype(np.uint8) if dtype.kind == "b" else dtype)


def _unreadable(error: Exception) -> str:
    # An error of the system names a path, which a store must not hold.
    return f"cannot be read as an array ({getattr(error, 'strerror', None) or error}); save them again"


def _fault(source: FeatureSource, name: str, flaw: str) -> str:
    return f"the features {quote(name)} in {source.label} {flaw}"


@dataclass
class _CopyJob(Job):
    source: FeatureSource
    forms: Mapping[str, Sequence[Form]]
    input_bytes: int
    dtype: str
    table = "features"

    @property
    def files(self) -> Sequence[InputFile]:
        return self.source.files

    @property
    def size(self) -> int:
        return self.input_bytes

    def digests(self) -> Mapping[str, str]:
        states: dict[str, Any] = defaultdict(Hasher)
        for key, group in self.forms.items():
            for form in group:
                state, values = states[self.source.file_of(form.name).name], self._values[form.name]
                state.update(repr((key, form.name, form.frames, form.width, form.dtype.str)).encode())
                state.update(values.encode() if isinstance(values, str) else values)
        return {name: state.hexdigest() for name, state in states.items()}

    def read(self) -> list[BlockRecords]:
        return []

    def complete(self, shard: ShardDraft) -> None:
        """A fault is no problem yet: it becomes one at the line of each pair that uses the key."""
        kept: list[Form] = []
        places: list[int] = []
        keys, faults = [], {}
        for key, group in self.forms.items():
            if flaws := [
                _fault(self.source, form.name, flaw) for form in group if (flaw := self._flaw(form, self.dtype))
            ]:
                faults[key] = "; and ".join(flaws)
            else:
                keys.append(key)
                kept += group
                places += range(len(group))
        flat = [np.empty(0, self.dtype), *(np.ravel(self._values.pop(form.name)) for form in kept)]
        values = np.concatenate(flat, dtype=self.dtype, casting="unsafe")
        shard.columns = {
            "name": [form.name for form in kept],
            "variant": np.array([form.variant for form in kept], np.int32),
            "place_in_key": np.array(places, np.int32),
            "frames": np.array([form.frames for form in kept], np.int64),
            "values": Ragged.from_lengths(values, [form.frames * form.width for form in kept]),
        }
        shard.info = {"keys": keys, "faults": faults}

    @cached_property
    def _values(self) -> dict[str, Array | str]:
        """By name, the array or why there is none. Read once, for the hash and for the shard."""
        values: dict[str, Array | str] = {}
        with self.source.opened() as read:
            for form in (form for group in self.forms.values() for form in group):
                try:
                    values[form.name] = np.array(read(form.name), order="C").reshape(form.frames, form.width)
                except UNREADABLE as error:
                    values[form.name] = _unreadable(error)
        return values

    def _flaw(self, form: Form, dtype: str) -> str | None:
        values = self._values[form.name]
        if isinstance(values, str):
            return values
        with np.errstate(over="ignore", invalid="ignore"):
            finite = np.isfinite(values.astype(dtype, copy=False))
        if finite.all():
            return None
        frame, column = np.unravel_index(finite.argmin(), finite.shape)
        value = values[frame, column]
        place = f"at frame {frame}, column {column} ({count(finite.size - int(finite.sum()), 'bad value')} in all)"
        if np.isfinite(value):
            return f"hold {value:g} {place}, which overflows {dtype}; scale them down, or keep their own type"
        return f"hold {'NaN' if np.isnan(value) else 'infinity'} {place}; extract them again"
