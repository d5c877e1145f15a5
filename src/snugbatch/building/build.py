"""The one build driver: a shard for each job, problems collected, finished shards kept, publishing by rename.

with Build(out, "kind", options, files, skip_bad=..., overwrite=..., jobs=..., engine=...) as build:
    if not build.up_to_date:
        build.run(jobs, fields)
        build.publish()
"""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import astuple, dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn, Self

from snugbatch.building import changes, folder
from snugbatch.building.account import settle_account, warn_of_empty
from snugbatch.building.released import is_released
from snugbatch.building.remarks import unremarked_info, unremarked_problems
from snugbatch.building.shards import Receipt, Schema, ShardMaker, refuse_changed
from snugbatch.core.digests import digest_bytes, digest_json
from snugbatch.core.files import local_path, stamp, sync_folder, write_whole
from snugbatch.core.problems import SHOWN_PROBLEMS, DataError, Problem, Problems, count, listing, warn
from snugbatch.core.types import StrPath
from snugbatch.engines.progress import Progress
from snugbatch.engines.tasks import run_tasks, worker_count
from snugbatch.fields.base import Field
from snugbatch.fields.chosen import field_to_json
from snugbatch.fields.findings import Findings, ShardNotes
from snugbatch.inputs.files import InputFile, stored_path
from snugbatch.inputs.jobs import Dialect, PartsJob, Task, tasks_of, total_size
from snugbatch.inputs.opening import FoundSources
from snugbatch.inputs.sources import Source
from snugbatch.inputs.weighing import WeighedSource
from snugbatch.storage.listed import ListedFiles
from snugbatch.storage.manifest import (
    DATA_FINGERPRINT,
    FORMAT_VERSION,
    MANIFEST,
    FileEntry,
    Manifest,
    ShardEntry,
)
from snugbatch.storage.sources import SOURCES, SourcesFile, read_sources
from snugbatch.storage.store import Store, with_paths

_INPUTS_IN_MANIFEST = 1000
# Where records name files to be copied, a small input may be long work.
_BYTES_NAMED_BY_ONE = 100
# Stands, among the inputs' stamps, for all the files that their records name.
_LINKS = "<linked files>"
_log = logging.getLogger("snugbatch")


@dataclass
class BuildSummary:
    """What a call to `build` did."""

    unchanged: bool = False
    kept_shards: int = 0
    new_shards: int = 0


class Build:
    """`options` is JSON, and holds all that shapes the shards; a tokenizer or an alphabet goes in by its hash.

    `files` are all the inputs, those that are missing too. One without a path, such as an iterable, can only be
    compared by its content. `listed` are further files, too many to name in the store. `keep` are the fields that the
    user chose, which the store describes.

    `root` is where the records' paths start. Without one, they start at each input's own folder, which matters if a
    kept field takes paths or if the kind says that its own does, with `links_files`.

    A store of the first release stays as it is until it is overwritten, and then keeps no shard. `may_change` says of
    such a store whether today's build might make other samples of its input, which is then a warning. `newer_options`
    are those of the `options` that such a store lacks, though the same call gives them today.
    """

    def __init__(
        self,
        out: StrPath,
        kind: str,
        options: Mapping[str, Any],
        files: Sequence[InputFile],
        *,
        skip_bad: bool,
        overwrite: bool,
        jobs: int | None,
        engine: str,
        keep: Sequence[Field] = (),
        root: StrPath | None = None,
        links_files: bool = False,
        listed: ListedFiles | None = None,
        may_change: Callable[[Store], bool] | None = None,
        newer_options: Iterable[str] = (),
    ) -> None:
        self.folder = local_path(out)
        #: For what the driver finds itself. `run` adds what the jobs and the fields find.
        self.found = Findings()
        self.summary = BuildSummary()
        described = {"stored_fields": list(map(field_to_json, keep))} if keep else {}
        self._kind, self._options = kind, json.loads(json.dumps({**options, **described}, sort_keys=True))
        self._may_change, self._newer_options = may_change, set(newer_options)
        self._skip_bad, self._overwrite = skip_bad, overwrite
        self._engine, self.workers = engine, worker_count(engine, jobs)
        self._keep, self._root_is_given = keep, root is not None
        self._copying = [field for field in keep if field._copies_files]
        self._paths = {file.name: file.location for file in files if file.location is not None}
        if root is None and (links_files or any(field._links_files for field in keep)):
            root = os.path.commonpath({os.path.dirname(path) for path in self._paths.values()} or ["."])  # noqa: PTH120
        self._root = None if root is None else str(Path(root).expanduser().absolute())
        self._stamps = {name: stamp(path) for name, path in self._paths.items()}
        self._listed = listed
        if listed is not None:
            self._stamps[listed.name] = listed.stamp
        self._only_files = all(file.location is not None for file in files)
        self._links_stamps: list[str] = []
        self._changed_links: list[Path] = []
        self._old: Manifest | None = None
        self._digests: dict[str, list[str]] = defaultdict(list)
        self._shards: list[ShardEntry] = []
        self._unremarked_shards: list[ShardEntry] = []
        self._held_back = False
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        # Looking comes before locking, so that ranks may all call `build`, even on a read-only folder.
        if self._nothing_to_do():
            return self
        with ExitStack() as lock:
            lock.enter_context(folder.locked(self.folder))
            if not self._nothing_to_do():  # The lock's last holder may have done it.
                self._old = self._earlier_manifest()
                folder.begin(self.folder, self._old)
                self._lock = lock.pop_all()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._lock.close()
        if isinstance(error, Exception):  # A file that changes under its reader can make it fail in any way.
            self._refuse_changed_inputs()

    @property
    def up_to_date(self) -> bool:
        return self.summary.unchanged

    def note_input(self, name: str, digest: str) -> None:
        """Record the content of an input that no job's `digests` covers."""
        self._digests[name].append(digest)

    def run(
        self,
        tasks: Iterable[Task],
        fields: Sequence[Field] | None,
        *,
        group: int = 1,
        counts_unread: bool = False,
        depends_on: object = None,
        total_bytes: int | None = None,
        compiled: bool = False,
    ) -> list[Receipt]:
        """Make or keep one shard for each job, in order, of the kind's own `fields` and those that are kept.

        Jobs of another table than the samples' come first, in a call without `fields`. If something beyond the options
        shapes the shards, such as a vocabulary learnt from the data, give that as JSON in `depends_on`. `total_bytes`
        is the jobs' sizes in sum, and `compiled` is as for `run_tasks`.

        Jobs that would need `overwrite` are not run. Only the samples' call raises for them, so that it can name all
        the inputs that changed; until then their results are empty.
        """
        guarded = self._old is not None and not self._overwrite
        is_stale = self._old is not None and self._overwrite and is_released(self.folder, self._old)
        # The kept fields come first, so that the kind's own need not work on the records that those reject.
        all_fields = [] if fields is None else [*self._keep, *fields]
        maker = ShardMaker(
            self.folder.absolute(),
            digest_json([FORMAT_VERSION, self._kind, self._options, depends_on]),
            Schema(all_fields, Path(self._root or "."), self._root_is_given, group, counts_unread),
            {} if is_stale else folder.shards_by_key(self.folder),
            frozenset(entry.key for entry in self._old.shards) if self._old and guarded else None,
        )
        lock = maker.folder / folder.LOCK  # No other folder of that name holds it.
        listed = [self._listed.first_present] if self._listed and self._listed.first_present else []
        results = run_tasks(
            ShardMaker.run,
            maker,
            tasks,
            engine=self._engine,
            jobs=self.workers,
            paths=chain([lock], listed, map(Path, self._paths.values())),
            input_bytes=total_bytes and total_bytes * (_BYTES_NAMED_BY_ONE if self._copying else 1),
            compiled=compiled,
        )
        finished: list[Receipt] = []
        lines_before: Counter[str] = Counter()
        with closing(results), Progress(f"building {self._kind}", total_bytes) as progress:
            for result in (result for task_results in results for result in task_results):
                self._record(result, lines_before)
                finished.append(result)
                progress.advance(result.input_bytes)
        self._held_back = self._held_back or any(result.file is None for result in finished)
        if self._held_back and fields is not None:
            raise self._needs_overwrite(complete=False)
        for field in all_fields:
            field._finish(self.found)
        return finished

    def run_sources(self, inputs: FoundSources, fields: Sequence[Field], dialect: Dialect | None = None) -> None:
        """`run` on files of records, or records from Python, with an account of the fields that nobody takes."""
        sources = self.weighed(inputs.open())
        tasks = tasks_of(sources, self.workers, partial(PartsJob, dialect=dialect))
        self.run(tasks, fields, counts_unread=True, total_bytes=total_size(sources))

    def weighed(self, sources: Sequence[Source]) -> Sequence[Source]:
        """Cut further by the files that the kept fields copy, since a shard is made in memory."""
        weighers = [field._weight for field in self._copying]
        return [WeighedSource(source, weighers) for source in sources] if weighers else sources

    def publish(self) -> None:
        """Make the store appear, with what was `found`, unless there are errors."""
        self._refuse_changed_inputs()
        if self._is_released_and_unchanged():
            return
        warn_of_empty(self.found, sum(entry.rows for entry in self._shards if entry.table == "samples"), self._paths)
        read_fields = settle_account(self.found)
        named = with_paths(self.found.problems, {path: name for name, path in self._paths.items()})
        shown = with_paths(named, self._paths)
        if self.found.problems.errors and not self._skip_bad:
            self._settle(shown, self._list_unpublished(shown))

        info, counted = self.found.info, unremarked_problems(named)
        if (unremarked := (unremarked_info(info), counted, self._unremarked_shards)) != (info, named, self._shards):
            info = {**info, DATA_FINGERPRINT: self._manifest(*unremarked)[0].fingerprint}
        manifest, contents = self._manifest(info, named, self._shards)
        if self._old is not None and self._old.data_fingerprint != manifest.data_fingerprint and not self._overwrite:
            raise self._needs_overwrite(complete=True)
        self._write(manifest, contents, shown, {manifest.fingerprint: read_fields})
        self.summary.unchanged = self._old == manifest and not self.summary.new_shards
        _log.info("%s: kept %d finished shards, made %d", self.folder, *astuple(self.summary)[1:])
        self._settle(shown, self.folder / folder.PROBLEMS)

    def refuse(self, problem: Problem, reason: str) -> NoReturn:
        """End the build on an error that `skip_bad` cannot skip, with all else that was found."""
        shown = with_paths([problem, *self.found.problems], self._paths)
        raise DataError(f"Nothing was published: {reason}. All is listed in {self._list_unpublished(shown)}.", shown)

    def _manifest(
        self, info: Mapping[str, Any], problems: Sequence[Problem], shards: list[ShardEntry]
    ) -> tuple[Manifest, dict[str, bytes]]:
        """With the content of its assets."""
        errors = sum(problem.severity == "error" for problem in problems)
        inputs = self._inputs()
        listed_apart = len(inputs) > _INPUTS_IN_MANIFEST
        values = {
            **self.found.assets,
            "problems": [astuple(problem) for problem in problems] or None,
            "inputs": inputs if listed_apart else None,
        }
        contents = {name: json.dumps(value).encode() for name, value in values.items() if value is not None}
        manifest = Manifest(
            self._kind,
            self._options,
            {} if listed_apart else inputs,
            json.loads(json.dumps(info)),
            errors,
            len(problems) - errors,
            {name: FileEntry(f"{name}-{digest_bytes(data)}.json", len(data)) for name, data in contents.items()},
            shards,
        )
        return manifest, contents

    def _list_unpublished(self, problems: Sequence[Problem]) -> Path:
        listed = self.folder / (folder.UNPUBLISHED_PROBLEMS if self._old else folder.PROBLEMS)
        write_whole(listed, folder.problem_lines(problems))
        return listed

    def _refuse_changed_inputs(self) -> None:
        refuse_changed(path for name, path in self._paths.items() if stamp(path) != self._stamps[name])
        if self._listed is not None:
            refuse_changed(self._listed.changed())

    def _nothing_to_do(self) -> bool:
        if not self._overwrite and (store := self._unchanged_store()):
            self._leave_as_it_is(store)
        return self.summary.unchanged

    def _is_released_and_unchanged(self) -> bool:
        """Whether the input, compared by its content, is that of a store of the first release."""
        if (
            self._overwrite
            or self._old is None
            or not is_released(self.folder, self._old)
            or self._shards != self._old.shards
        ):
            return False
        if (store := Store(self.folder)).inputs != self._inputs():
            return False
        self._write(self._old, {}, store.problems, {})
        self._leave_as_it_is(store)
        return True

    def _leave_as_it_is(self, store: Store) -> None:
        self.summary.unchanged = not self.summary.new_shards
        self._settle(store.problems, self.folder / folder.PROBLEMS)
        if self._may_change is not None and is_released(self.folder, store.manifest) and self._may_change(store):
            warn(
                f"{self.folder} has lost its {SOURCES}, or was built by an earlier release, which read some inputs of"
                " this kind wrongly; pass overwrite=True (--overwrite) to remake it, which may change its samples and"
                " its fingerprint"
            )

    def _changed_recipe(self, old: Manifest) -> Problems:
        if (lacking := self._newer_options - old.options.keys()) and is_released(self.folder, old):
            self._options = {name: value for name, value in self._options.items() if name not in lacking}
        return changes.changed_recipe(self.folder, old, self._kind, self._options)

    def _unchanged_store(self) -> Store | None:
        sources = read_sources(self.folder)
        stamps = dict(sources.stamps)
        links_stamp = stamps.pop(_LINKS, None)
        if not self._only_files or (stamps, sources.root) != (self._stamps, self._root):
            return None
        with suppress(DataError):
            store = Store(self.folder)
            same_recipe = not self._changed_recipe(store.manifest)
            is_same = (
                same_recipe and list(stamps) == list(self._stamps) and sources.fingerprint == store.manifest.fingerprint
            )
            if is_same and (links_stamp is None or links_stamp == _links_stamp(store, Path(self._root or "."))):
                return store
        return None

    def _earlier_manifest(self) -> Manifest | None:
        if (old := folder.earlier_manifest(self.folder, overwrite=self._overwrite)) is None:
            return None
        if not self._overwrite and (changed := self._changed_recipe(old)):
            raise changes.needs_overwrite(self.folder, changed)
        return old

    def _record(self, result: Receipt, lines_before: Counter[str]) -> None:
        for name, digest in result.digests.items():
            self.note_input(name, digest)
        self._changed_links += result.changed_links
        if result.file is None:
            return
        name = next(iter(result.digests), "")
        offset = lines_before[name]
        lines_before[name] += result.line_count
        self.found.problems += (problem.shifted(offset) for problem in with_paths(result.problems, self._paths))
        self._shards.append(ShardEntry(result.file, result.bytes, result.table, result.rows, offset))
        file, size = result.unremarked or (result.file, result.bytes)
        self._unremarked_shards.append(ShardEntry(file, size, result.table, result.rows, offset))
        if result.table == "samples":
            self.found.shards.append(ShardNotes(result.info, name, offset))
        if result.links_stamp is not None:
            self._links_stamps.append(result.links_stamp)
        self.summary.kept_shards += result.kept
        self.summary.new_shards += not result.kept

    def _inputs(self) -> dict[str, str]:
        return {name: parts[0] if len(parts) == 1 else digest_json(parts) for name, parts in self._digests.items()}

    def _needs_overwrite(self, *, complete: bool) -> DataError:
        store = Store(self.folder)
        new, old = self._inputs(), store.inputs
        if not complete:  # A later `run` might have read the inputs that no job has met yet.
            old = {name: digest for name, digest in old.items() if name in new or name not in self._paths}
        paths = {**read_sources(self.folder).paths, **self._paths}
        changed = changes.changed_inputs(old, new, paths)
        if (listed := self._listed) is not None and old.get(listed.name) != new.get(listed.name):
            self._changed_links += listed.differing_from(store)
        for path in self._changed_links:
            changed.error(path, None, "this input changed since the store was built")
        return changes.needs_overwrite(self.folder, changed)

    def _write(
        self,
        manifest: Manifest,
        assets: Mapping[str, bytes],
        problems: Sequence[Problem],
        read_fields: Mapping[str, Any],
    ) -> None:
        """Only the last rename changes what a reader sees: all that it needs has a name of its own until then."""
        for name, content in assets.items():
            self._write_if_new(manifest.assets[name].file, content)
        self._write_if_new(folder.PROBLEMS, folder.problem_lines(problems))
        links = {_LINKS: digest_json(self._links_stamps)} if self._links_stamps else {}
        sources = SourcesFile(
            manifest.fingerprint, self._root, self._paths, self._stamps | links, read_fields=read_fields
        )
        if self._old is not None:
            sources = sources.succeeding(read_sources(self.folder), self._old.fingerprint)
        self._write_if_new(SOURCES, sources.to_bytes())
        sync_folder(self.folder)
        self._write_if_new(MANIFEST, manifest.to_bytes())
        sync_folder(self.folder)
        folder.sweep(self.folder, {entry.file for entry in manifest.files})

    def _write_if_new(self, name: str, content: bytes) -> None:
        path = self.folder / name
        if not path.is_file() or path.read_bytes() != content:
            write_whole(path, content)

    def _settle(self, problems: Sequence[Problem], listed: Path) -> None:
        """Raise if there are errors that the user has not chosen to skip; else warn of whatever there is."""
        errors = sum(problem.severity == "error" for problem in problems)
        where = f"All are listed in {listed}."
        if errors and not self._skip_bad:
            outcome = "the store was built without them" if self.up_to_date else "nothing was published"
            fix = "Mend the input, or pass skip_bad=True (--skip-bad) to go on without the bad records."
            raise DataError(f"{count(errors, 'error')}; {outcome}. {where} {fix}", problems)
        if problems:
            skipped = f"Skipped {count(errors, 'bad record')}. " if errors else ""
            closing_line = f"{skipped}{where if errors or len(problems) > SHOWN_PROBLEMS else ''}"
            warn(f"{listing(problems)}\n{closing_line}".strip())


def refuse_changed_since(stamps: Mapping[str, str]) -> None:
    """For files that the driver has read to learn what the inputs are. Call it once the `Build` is made."""
    refuse_changed(path for path, was in stamps.items() if stamp(path) != was)


def _links_stamp(store: Store, root: Path) -> str:
    by_shard = (shard.info.get("links") for shard in store.table().shards)
    return digest_json([digest_json([stamp(stored_path(root, name)) for name in links]) for links in by_shard if links])
