"""`Records.compute`: a function's results for every sample, as a store.

Each rank has a share of the samples, and holds that share's lock while it saves their results. It then takes each other
share's lock in turn, and computes whatever is still missing there. So ranks wait for each other without talking, and
none waits for one that has died. Whoever first finds nothing missing publishes the store.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from snugbatch.building import account, changes, folder
from snugbatch.building.build import BuildSummary, Recipe, build
from snugbatch.building.locks import lock_folder
from snugbatch.building.options import BuildOptions
from snugbatch.building.results import Results
from snugbatch.building.returned import FIELDS, by_sample
from snugbatch.core.digests import digest_bytes, digest_json
from snugbatch.core.files import write_whole
from snugbatch.core.problems import DataError, Problems, count, quote, warn
from snugbatch.core.types import Array, Batch
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.epochs import epoch_sizes, groups_of
from snugbatch.datasets.mix import Mix
from snugbatch.datasets.protocol import Dataset
from snugbatch.datasets.stored import StoredDataset
from snugbatch.engines.progress import Progress
from snugbatch.fields.registry import chosen_fields
from snugbatch.inputs.blocks import REPEATS, SUBJECT, Block, Values
from snugbatch.planning import planner
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy, strategy_from_json, strategy_to_json
from snugbatch.storage.manifest import MANIFEST, read_manifest
from snugbatch.storage.store import find_damage

Function = Callable[[Batch], Mapping[str, Any]]

_SCRATCH = ".snugbatch-computing-"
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
    def __init__(self, loader: BatchSource, out: Path, function: Function, version: str, *, overwrite: bool) -> None:
        if not isinstance(loader, BatchSource):
            raise TypeError(f"compute needs a Loader, as in sb.Loader(data, strategy), not {quote(loader)}")
        if not callable(function):
            raise TypeError(f"function must take a batch and return a dict, not be {quote(function)}")
        if not isinstance(version, str) or not version:
            raise TypeError(f"version must be a name for the function, such as 'sdxl-vae', not {quote(version)}")
        self._loader, self._out, self._function, self._overwrite = loader, out, function, overwrite
        self._data = loader.data
        self._draws: dict[str, Any] = {"seed": loader._seed, "epoch": loader.epoch}
        self._sizes = epoch_sizes(self._data, loader.strategy, **self._draws)
        self._whole = self._plan(loader.strategy, np.ones(len(self._data), bool))
        _refuse_losses(self._data, self._whole)
        self._options = json.loads(json.dumps({"version": version, **_recipe(self._data, self._whole)}))
        self._results = Results(out / f"{_SCRATCH}{digest_json(self._options)}", len(self._data))
        self._shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)

    def run(self) -> BuildSummary:
        if self._is_published() and not (self._overwrite and self._drop_if_damaged()):
            account.warn_if_older(read_manifest(self._out), self._out)
            return BuildSummary(unchanged=True)
        rank, ranks = self._loader.rank, self._loader.world_size
        for share in ((rank + step) % ranks for step in range(ranks)):
            with lock_folder(self._out, f"share-{share}-of-{ranks}"):
                missing = self._results.missing()
                if self._is_published() or not missing.any():  # In this order: publishing removes the results.
                    break
                self._compute(missing & (np.arange(len(missing)) % ranks == share))
        with lock_folder(self._out, "publishing"):
            return BuildSummary(unchanged=True) if self._is_published() else self._publish()

    def _is_published(self) -> bool:
        """Refuses a store that is in the way, before any work is done."""
        old = folder.earlier_manifest(self._out, overwrite=self._overwrite) if self._out.is_dir() else None
        if old is None:
            return False
        options = {"the kind of data": old.kind, **old.options}
        changed = changes.changed_options(self._out, options, {**options, "the kind of data": _KIND, **self._options})
        if changed and not self._overwrite:
            raise DataError(f"{self._out} holds an earlier store; pass overwrite=True to replace it.", changed)
        return not changed

    def _drop_if_damaged(self) -> bool:
        with lock_folder(self._out, "publishing"):
            if self._is_published() and not find_damage(self._out):
                warn(f"{self._out} is kept, since its data and version are the same; change version to redo it")
                return False
            (self._out / MANIFEST).unlink(missing_ok=True)
            return True

    def _plan(self, strategy: Strategy, wanted: Array) -> Plan:
        repeats = wanted.astype(np.float64)
        return planner.plan(self._sizes, strategy, repeats=repeats, groups=groups_of(self._data), **self._draws)

    def _strategy(self) -> Strategy:
        """Photos keep the shapes that the first run gave them, though a later one may have another batch size."""
        if not (strategy := self._loader.strategy).resizes:
            return strategy
        saved = self._results.folder / "shapes.json"
        if not saved.exists():
            write_whole(saved, json.dumps(strategy_to_json(self._whole.pinned_strategy)).encode())
        first: Any = strategy_from_json(json.loads(saved.read_bytes()))
        return replace(strategy, shapes=first.shapes, ratio_bounds=first.ratio_bounds)

    def _compute(self, wanted: Array) -> None:
        if not wanted.any():
            return
        self._results.folder.mkdir(exist_ok=True)
        plan = self._plan(self._strategy(), wanted)
        try:
            with closing(self._loader._load(plan)) as batches, Progress("computing", len(plan), "batches") as progress:
                for entries, batch in zip(plan.batches(), batches, strict=True):
                    self._keep(entries, self._function(batch))
                    progress.advance()
        finally:
            self._results.save()

    def _keep(self, entries: BatchPlan, returned: Any) -> None:
        forms, columns = by_sample(returned, len(entries))
        self._results.expect(forms)
        if entries.strategy.pads and (entries.lengths != entries.lengths[0]).any():
            self._warn_of_padding({name: columns[name] for name, form in forms.items() if form == "array"})
        problems = Problems()
        for entry in np.flatnonzero(~entries.filler).tolist():
            sample, values = int(entries.indices[entry]), {}
            try:
                for name, form in forms.items():
                    values[name] = FIELDS[form].encode(columns[name][entry])
                self._results.add(sample, values)
            except ValueError as error:
                reason = str(error).partition(";")[0]
                problems.error(*_place(self._data, sample), f"{name} of sample {sample} cannot be stored: {reason}")
        if problems:
            raise DataError("Mend the function, or select the other samples. What is done so far is kept.", problems)

    def _warn_of_padding(self, arrays: Mapping[str, list[Any]]) -> None:
        """For a batch of unequal samples. Results that are alike within batches, and not between them, are padded."""
        for name, values in arrays.items():
            if len(self._shapes[name]) < 2 and len(shapes := set(map(np.shape, values))) == 1:
                self._shapes[name] |= shapes
                if len(self._shapes[name]) == 2:
                    warn(
                        f"the shape of {name} follows the batch and not the sample, so padding is stored as if it were"
                        f" data; also return {name}_lengths, or a list of trimmed arrays, under a new version"
                    )

    def _publish(self) -> BuildSummary:
        if self._results.missing().any():
            raise DataError.at(self._results.folder, None, "lost results while they were computed; run again")
        chosen = {name: FIELDS[form] for name, form in (self._results.forms or {}).items()}
        fields = chosen_fields("what the function returns", chosen, taken=())
        inherited = {
            REPEATS: self._data.repeats(),
            SUBJECT: self._data._subjects() if isinstance(self._data, BaseDataset) else None,
        }
        recipe = Recipe(_KIND, self._results.as_inputs(), {}, fields, partial(_inherit, inherited), self._options)
        summary = build(self._out, recipe, BuildOptions(overwrite=self._overwrite, jobs=1))
        for scratch in self._out.glob(f"{_SCRATCH}*"):
            shutil.rmtree(scratch, ignore_errors=True)
        return summary


def _inherit(columns: Mapping[str, Array | None], block: Block) -> dict[str, Values]:
    """Give each result the repeats and the subject of the sample that it came from."""
    samples = np.asarray(block.column("__sample"))
    return {name: column[samples].tolist() for name, column in columns.items() if column is not None}


def _recipe(data: Dataset, plan: Plan) -> dict[str, Any]:
    """All that decides what the function is given for a sample. How samples are grouped into batches does not."""
    parts = list(_parts(data))
    opened_with = [part._opened_with if isinstance(part, StoredDataset) else {} for part in parts]
    may_draw = any(opened_with) or not all(isinstance(part, StoredDataset) for part in parts)
    strategy, repeats = strategy_to_json(plan.strategy), data.repeats()
    if plan.strategy.resizes:
        sizing = {name: option for name, option in strategy.items() if name not in ("batch_size", "tail")}
    else:
        cuts = digest_bytes(plan.truncated.astype("<i8"), plan.truncated_lengths.astype("<i8"))
        sizing = {"type": strategy["type"], "truncation": cuts if len(plan.truncated) else None}
    return {
        "data": data.fingerprint,
        "data_options": opened_with[0] if len(parts) == 1 else opened_with,
        "repeats": None if repeats is None else digest_bytes(repeats.astype("<f8")),
        "seed_and_epoch": [plan.seed, plan.epoch] if may_draw else None,
        **{"strategy" if name == "type" else name: option for name, option in sizing.items()},
    }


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
