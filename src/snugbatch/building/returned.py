"""What a user's function returns for a batch: checked, on the host, and without its padding."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from snugbatch.core.problems import quote, warn
from snugbatch.inputs.iterables import is_a
from snugbatch.planning.batch import BatchPlan

VALUE = "value"
#: For each result by its name: `VALUE`; the axis along which an array is padded; or `None` for one that never is.
Forms = dict[str, Any]

_NOT_IN_NUMPY = ("bfloat", "float8")


def unpadded(returned: Any, samples: int, axes: Mapping[str, int], earlier: Forms) -> tuple[Forms, dict[str, Any]]:
    """Each result's form, and its values: one array for the whole batch where it came as such, or else a list."""
    if not isinstance(returned, Mapping) or not returned:
        raise TypeError(f"the function must return a dict such as {{'latents': array}}, not {quote(returned)}")
    given = {name: _column(name, values, samples) for name, values in returned.items()}
    columns = {name: given[name] for name in given if name not in {f"{other}_lengths" for other in given}}
    forms: Forms = {}
    for name, values in columns.items():
        if (lengths := given.get(f"{name}_lengths")) is not None:
            forms[name] = axis = _padded_axis(name, values, np.asarray(lengths), axes.get(name), earlier.get(name))
            columns[name] = [
                np.take(own, range(length), axis) if axis else own[:length]
                for own, length in zip(values, lengths, strict=True)
            ]
        else:
            forms[name] = axes.get(name) if isinstance(values[0], np.ndarray | list | tuple) else VALUE
    if strangers := [name for name in axes if forms.get(name, VALUE) == VALUE]:
        raise ValueError(f"axes names {quote(strangers[0])}, but the function returns no such array; leave it out")
    return forms, columns


class PaddingWatch:
    """Warns once of each result whose shape is the same within a padded batch, and follows that batch's."""

    def __init__(self) -> None:
        self._seen: dict[str, set[tuple[tuple[int, ...], bool]]] = defaultdict(set)
        self._warned: set[str] = set()

    def note(self, entries: BatchPlan, arrays: Mapping[str, Any], *, is_last: bool) -> None:
        padded_to = {size for size, own in zip(entries.shape, entries.lengths.T, strict=True) if own.min() < size}
        for name, values in arrays.items():
            seen = self._seen[name]
            if padded_to and len(shapes := _shapes(values)) == 1:
                seen |= {(shape, not padded_to.isdisjoint(shape)) for shape in shapes}
            varies = len({shape for shape, _ in seen}) > 1
            always_matches = {matches for _, matches in seen} == {True}
            if (varies or (is_last and always_matches)) and name not in self._warned:
                self._warned.add(name)
                warn(
                    f"the shape of {name} follows the batch and not the sample, so padding is stored as if it were"
                    f" data; also return {name}_lengths, or a list of trimmed arrays, under a new version"
                )


def _column(name: Any, given: Any, samples: int) -> Any:
    if not isinstance(name, str) or not name.isidentifier() or name in ("indices", "loss_weights"):
        fault = "which every batch has of its own" if name in ("indices", "loss_weights") else "which is not one word"
        raise ValueError(f"the function may not return {quote(name)}, {fault}; leave it out, or rename it")
    values = _on_host(given)
    is_listed = isinstance(values, np.ndarray | list | tuple)
    if not is_listed or len(values) != samples:
        found = f"has {len(values):,}" if is_listed else "is no list"
        raise ValueError(f"{quote(name)} must have one value for each of the batch's {samples:,} samples, but {found}")
    if not isinstance(values, np.ndarray) or values.dtype == object:
        return list(map(_on_host, values))
    return values if values.ndim > 1 else values.tolist()


def _padded_axis(name: str, values: Any, lengths: Any, given: int | None, earlier: Any) -> int:
    """The axis of the earlier batches, or else the only one that the lengths fit, or the only one that they fill."""
    shapes = _shapes(values)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or lengths.min() < 0 or len(set(map(len, shapes))) > 1:
        raise ValueError(f"{name}_lengths must be a whole number for each array of {name}, not {quote(lengths)}")
    sizes = np.array(list(shapes if len(shapes) == 1 else map(np.shape, values)))
    room = {
        axis: int((own - lengths).min())
        for axis, own in enumerate(sizes.T)
        if (own >= lengths).all() and given in (None, axis, axis - len(sizes.T))
    }
    if earlier in room:
        return int(earlier)
    best = [axis for axis in room if room[axis] == min(room.values())]
    if len(best) == 1 and (len(room) == 1 or room[best[0]] == 0):
        return best[0]
    facts = f"{name}_lengths, up to {lengths.max()}, fit {{}} of a sample's {name}, of the shape {sizes[0].tolist()}"
    if not room:
        raise ValueError(facts.format("no axis" if given is None else f"no axis {given}") + "; count in its own steps")
    choices = " or ".join(f"axes={{{name!r}: {axis}}}" for axis in room)
    raise ValueError(facts.format("several axes") + f"; name the padded one: {choices}")


def _shapes(values: Any) -> set[tuple[int, ...]]:
    return {values.shape[1:]} if isinstance(values, np.ndarray) else set(map(np.shape, values))


def _on_host(value: Any) -> Any:
    """Any library's array as NumPy's, and a lone number as Python's. float32 holds the types that NumPy lacks."""
    if is_a(value, "torch", "Tensor"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype).removeprefix("torch.").startswith(_NOT_IN_NUMPY) else value
    if not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    array = array.astype(np.float32) if array.dtype.name.startswith(_NOT_IN_NUMPY) else array
    return array if array.ndim else array.item()
