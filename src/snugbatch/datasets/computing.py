"""`Records.compute`: a function's results for every sample, as a store.

A result is filed under its *input key*, a hash of what the function was given. So an update computes only the keys that
neither the earlier store nor an unfinished run has.

Each rank has a share of the samples, and holds that share's lock while it saves their results. It then takes each other
share's lock in turn, and computes whatever is still missing there. So ranks wait for each other without talking, and
none waits for one that has died. Whoever first finds nothing missing publishes the store.
"""

import json
import shutil
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from snugbatch.building import account, changes, folder
from snugbatch.building.build import BuildSummary, build
from snugbatch.building.locks import lock_folder
from snugbatch.building.options import BuildOptions
from snugbatch.building.results import Results
from snugbatch.building.returned import VALUE, PaddingWatch, unpadded
from snugbatch.core.checks import whole_number
from snugbatch.core.columns import taken
from snugbatch.core.digests import digest_bytes, digest_json
from snugbatch.core.files import write_whole
from snugbatch.core.functions import source_text
from snugbatch.core.hashing import hash_columns
from snugbatch.core.problems import DataError, Problems, count, quote, warn
from snugbatch.core.types import Array, Batch
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.epochs import epoch_sizes, groups_of
from snugbatch.datasets.measures import counts_samples
from snugbatch.datasets.mix import Mix
from snugbatch.datasets.protocol import Dataset
from snugbatch.datasets.stored import StoredDataset
from snugbatch.engines.progress import Progress
from snugbatch.inputs.blocks import INPUT_KEY, REPEATS, SUBJECT
from snugbatch.planning import planner
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy, strategy_to_json
from snugbatch.storage import shards
from snugbatch.storage.manifest import Manifest
from snugbatch.storage.store import Store, find_damage

Function = Callable[[Batch], Mapping[str, Any]]

_SCRATCH = ".snugbatch-computing"
_KIND = "records"


@runtime_checkable
class BatchSource(Protocol):
    """What is needed of a `Loader`."""

    _seed: int

    @property
    def data(self) -> Dataset: ...
    @property
    def strategy(self) -> Strategy: ...
    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    @property
    def epoch(self) -> int: ...

    def _load(self, plan: Plan) -> Generator[Batch]:
        """The batches of any plan of its data for one rank."""


class Computation:
    def __init__(
        self, loader: BatchSource, out: Path, function: Function, version: str, axes: Mapping[str, int], overwrite: bool
    ) -> None:
        if not isinstance(loader, BatchSource):
            raise TypeError(f"compute needs a Loader, as in sb.Loader(data, strategy), not {quote(loader)}")
        if not callable(function):
            raise TypeError(f"function must take a batch and return a dict, not be {quote(function)}")
        if not isinstance(version, str) or not version:
            raise TypeError(f"version must be a name for the function, such as 'sdxl-vae', not {quote(version)}")
        if not isinstance(axes, Mapping):
            raise TypeError(f"axes must give each result's padded axis, as in {{'codes': 1}}, not {quote(axes)}")
        self._axes = {name: whole_number(f"the axis of {name}", axis, minimum=None) for name, axis in axes.items()}
        self._loader, self._data, self._function = loader, loader.data, function
        self._out, self._scratch, self._overwrite = out, out / _SCRATCH, overwrite
        self._draws: dict[str, Any] = {"seed": loader._seed, "epoch": loader.epoch}
        self._sizes = epoch_sizes(self._data, loader.strategy, **self._draws)

        whole = self._plan(loader.strategy)
        _refuse_losses(self._data, whole)
        own = self._data if isinstance(self._data, BaseDataset) else None
        keys = own._per_source(_keys_as_read) if own and own._has_hashes else None
        self._has_keys, self._sources = keys is not None, _sources(function, self._data)
        recipe = {"version": version, "axes": self._axes or None, **_recipe(self._data, whole, self._has_keys)}
        self._options = json.loads(json.dumps(recipe | self._sources))
        self._shapes_name = digest_bytes(digest_json(self._options).encode(), self._sizes.astype("<i8", "C"))
        self._shapes = self._chosen_shapes(whole)
        self._strategy = replace(loader.strategy, **self._shapes)
        planned = self._plan(self._strategy) if self._shapes else whole
        self._input_keys = _input_keys(np.arange(len(self._data)) if keys is None else keys, planned)

        repeats, subjects = self._data.repeats(), own._subjects() if own else None
        self._inherited = {REPEATS: np.ones(len(self._data)) if repeats is None else repeats.astype(np.float64)}
        self._inherited |= {} if subjects is None else {SUBJECT: subjects}
        self._results = Results(self._scratch, digest_json(self._options), self._input_keys)
        #: Outlives a run that is stopped between publishing this very store and clearing up.
        self._mark = out / f"{_SCRATCH}-{digest_bytes(digest_json(self._options).encode(), self._input_keys)}"

    def run(self) -> BuildSummary:
        if self._is_published() and not (self._overwrite and self._drop_damaged()):
            account.warn_if_older(Store(self._out).manifest, self._out)
            if self._mark.exists():
                self._clear_up()
            return BuildSummary(unchanged=True)
        if earlier := self._earlier():
            self._results.adopt(self._out, earlier)
        rank, ranks = self._loader.rank, self._loader.world_size
        for share in ((rank + step) % ranks for step in range(ranks)):
            with lock_folder(self._out, f"share-{share}-of-{ranks}"):
                missing = self._results.missing()
                if self._is_published() or not missing.any():  # In this order: publishing removes the results.
                    break
                self._compute(missing & (np.arange(len(missing)) % ranks == share))
        with lock_folder(self._out, "publishing"):
            return BuildSummary(unchanged=True) if self._is_published() else self._publish()

    def _earlier(self) -> Manifest | None:
        """That of the store in the folder, if it has the same recipe. Any other needs `overwrite`."""
        old = folder.earlier_manifest(self._out, overwrite=self._overwrite) if self._out.is_dir() else None
        if old is None:
            return None
        compared = {
            name: own for name, own in self._options.items() if name in old.options or name not in self._sources
        }
        options = {"the kind of data": old.kind, **old.options}
        changed = changes.changed_options(self._out, options, {**options, "the kind of data": _KIND, **compared})
        if changed and not self._overwrite:
            raise DataError(f"{self._out} holds an earlier store; pass overwrite=True to replace it.", changed)
        return None if changed else old

    def _is_published(self) -> bool:
        if self._earlier() is None:
            return False
        with suppress(*[DataError] if self._overwrite else []):
            table = Store(self._out).table
            return not self._has_keys or (
                np.array_equal(table.numbers(INPUT_KEY, np.uint64), self._input_keys)
                and np.array_equal(table.numbers(shards.SUBJECT, np.uint64), self._inherited[SUBJECT])
                and np.array_equal(table.per_row(shards.repeats_in, np.float64), self._inherited[REPEATS])
            )
        return False

    def _drop_damaged(self) -> bool:
        with lock_folder(self._out, "publishing"):
            for problem in (damage := find_damage(self._out)):
                Path(problem.file).unlink(missing_ok=True)
        if not damage:
            warn(f"{self._out} is kept, since its data and version are the same; change version to redo it")
        return bool(damage)

    def _plan(self, strategy: Strategy, wanted: Array | None = None) -> Plan:
        repeats = None if wanted is None else wanted.astype(np.float64)
        return planner.plan(self._sizes, strategy, repeats=repeats, groups=groups_of(self._data), **self._draws)

    def _chosen_shapes(self, whole: Plan) -> dict[str, Any]:
        """Photos of the same sizes keep the shapes that the first run chose, though another batch size has others."""
        if not whole.strategy.resizes or whole.strategy.shapes is not None:
            return {}
        with suppress(FileNotFoundError, NotADirectoryError):
            return dict(json.loads((self._scratch / self._shapes_name).read_bytes()))
        pinned, earlier = strategy_to_json(whole.pinned_strategy), self._earlier()
        remembered = earlier.options.get("chosen_shapes", {}) if earlier else {}
        return remembered.get(self._shapes_name) or {name: pinned[name] for name in ("shapes", "ratio_bounds")}

    def _compute(self, wanted: Array) -> None:
        if not wanted.any():
            return
        self._scratch.mkdir(exist_ok=True)
        write_whole(self._scratch / self._shapes_name, json.dumps(self._shapes).encode())
        plan, watch = self._plan(self._strategy, wanted), PaddingWatch()
        try:
            with closing(self._loader._load(plan)) as batches, Progress("computing", len(plan), "batches") as progress:
                for entries, batch in zip(plan.batches(), batches, strict=True):
                    returned = self._function(batch)
                    forms, columns = unpadded(returned, len(entries), self._axes, self._results.forms)
                    self._results.expect(forms)
                    if plan.strategy.pads:
                        arrays = [name for name in forms if forms[name] != VALUE and f"{name}_lengths" not in returned]
                        watch.note(entries, {n: columns[n] for n in arrays}, is_last=entries.step == len(plan) - 1)
                    self._keep(entries.indices, columns, np.flatnonzero(~entries.filler))
                    self._results.save_if_due()
                    progress.advance()
        finally:
            self._results.save()

    def _keep(self, samples: Array, columns: dict[str, Any], rows: Array) -> None:
        """Keep those rows of a batch's results. If that fails, go through them singly to name the sample at fault."""
        chosen = columns if len(rows) == len(samples) else {name: taken(own, rows) for name, own in columns.items()}
        with suppress(ValueError):
            self._results.add(samples[rows], chosen)
            return
        problems = Problems()
        for row in rows.tolist():
            try:
                self._results.add(samples[[row]], {name: [own[row]] for name, own in columns.items()})
            except ValueError as error:
                problems.error(*_place(self._data, int(samples[row])), f"sample {samples[row]}: {error}")
        if problems:
            raise DataError("Mend the function, or select the other samples, which keeps what is done.", problems)

    def _publish(self) -> BuildSummary:
        self._compute(self._results.missing(verify=True))
        facts = {
            "chosen_shapes": {self._shapes_name: self._shapes} if self._shapes else {},
            "counts_samples": isinstance(self._data, BaseDataset) and counts_samples(self._data, "size"),
        }
        self._mark.touch()
        recipe = self._results.as_recipe(_KIND, self._options | facts, self._inherited)
        summary = build(self._out, recipe, BuildOptions(overwrite=True, jobs=1))
        self._clear_up()
        return summary

    def _clear_up(self) -> None:
        for path in sorted(self._out.glob(f"{_SCRATCH}*")):  # The mark comes after the results.
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _recipe(data: Dataset, plan: Plan, has_keys: bool) -> dict[str, Any]:
    """The options that decide what the function is given. Data without keys must stay the same as a whole."""
    parts = list(_parts(data))
    opened_with = [part._opened_with if isinstance(part, StoredDataset) else {} for part in parts]
    may_draw = any(opened_with) or not all(isinstance(part, StoredDataset) for part in parts)
    strategy, repeats = strategy_to_json(plan.strategy), data.repeats()
    if plan.strategy.resizes:
        sizing = {name: option for name, option in strategy.items() if name not in ("batch_size", "tail")}
    else:
        cuts = digest_bytes(plan.truncated.astype("<i8"), plan.truncated_lengths.astype("<i8"))
        sizing = {"type": strategy["type"], "truncation": cuts if len(plan.truncated) else None}
    if has_keys:  # A mix may then gain and lose parts.
        opened_with = [json.loads(own) for own in sorted({json.dumps(own, sort_keys=True) for own in opened_with})]
    recipe = {
        "data": data.fingerprint,
        "data_options": opened_with[0] if len(opened_with) == 1 else opened_with,
        "repeats": None if repeats is None else digest_bytes(repeats.astype("<f8")),
        "seed_and_epoch": [plan.seed, plan.epoch] if may_draw else None,
        **{"strategy" if name == "type" else name: option for name, option in sizing.items()},
    }
    return recipe | dict.fromkeys(["data", "repeats", "shapes", "ratio_bounds", "truncation"] if has_keys else [])


def _sources(function: Function, data: Dataset) -> dict[str, str]:
    """Hash the text of each function that has a part in the results, as far as there is text."""
    functions: dict[str, list[Any]] = {"function": [function]}
    for part in _parts(data):
        for options in [{"collate": getattr(part, "_function", None)}, *getattr(part, "_field_options", {}).values()]:
            for name in (name for name, option in options.items() if callable(option)):
                functions.setdefault(name, []).append(options[name])
    texts = {name: set(filter(None, map(source_text, own))) for name, own in functions.items()}
    return {f"the source of {name}": digest_json(sorted(own)) for name, own in texts.items() if own}


def _keys_as_read(data: StoredDataset) -> Array:
    """Hash each sample's key with the way that its store is read."""
    keys: Any = data._keys()
    traits = {name: repr(trait) for name, trait in data._traits().items() if not callable(trait)}
    reading = digest_json([traits, [field.options for field in data._store.fields], data._opened_with])
    return hash_columns([keys, np.full(len(keys), int(reading[:16], 16), np.uint64)], len(keys))


def _input_keys(keys: Array, plan: Plan) -> Array:
    """Join each key to the shape that its sample is resized or cut to. Copies are numbered, as each has its own draws.

    A draw goes by the sample's index, but any draw is as good as another. So a result stays when its sample moves.
    """
    if (shapes := plan.sample_shapes) is None:
        shapes = np.full(plan.sizes.shape, -1, np.int64)
        shapes[plan.truncated] = plan.truncated_lengths
    hashes = hash_columns([keys, *map(np.ascontiguousarray, shapes.reshape(len(keys), -1).T)], len(keys))
    order, copies = np.argsort(hashes, kind="stable"), np.empty(len(keys), np.int64)
    copies[order] = np.arange(len(keys)) - hashes[order].searchsorted(hashes[order])
    return hash_columns([hashes, copies], len(keys))


def _parts(data: Dataset) -> Iterator[Dataset]:
    yield from (each for part in data.parts for each in _parts(part)) if isinstance(data, Mix) else [data]


def _refuse_losses(data: Dataset, plan: Plan) -> None:
    if not len(data):
        raise ValueError("the data is empty, so there is nothing to compute")
    if len(plan.skipped):
        lost, fate, fix = plan.skipped, "skips", "raise the limit, lower min_length, or select the other samples"
    elif plan.strategy.splits and len(plan.split):
        lost, fate, fix = plan.split, "splits", "raise the limit, or truncate"
    else:
        return
    problems = Problems()
    problems.error(*_place(data, int(lost[0])), f"sample {lost[0]} is the first")
    raise DataError(
        f"A cache has one result a sample, but this plan {fate} {count(len(lost), 'sample')}; {fix}.", problems
    )


def _place(data: Dataset, sample: int) -> tuple[str, int | None]:
    return data.place(sample) if hasattr(data, "place") else (f"sample {sample}", None)
