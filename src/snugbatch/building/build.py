"""The one build driver: a shard for each chunk, problems collected, finished shards kept, publishing by rename."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from snugbatch.building import account, changes, folder, tasks, unread
from snugbatch.building.like import refuse_other_ids
from snugbatch.building.locks import LOCK, locked
from snugbatch.building.options import BuildOptions
from snugbatch.building.schema import Check, Schema
from snugbatch.building.shards import Receipt, ShardMaker, chunks_of, is_whole, links_now, refuse_changed
from snugbatch.core.credentials import without_credentials
from snugbatch.core.digests import digest_bytes, digest_json
from snugbatch.core.files import local_path, stamp, write_whole
from snugbatch.core.findings import Findings
from snugbatch.core.problems import DataError, Problem, renamed, warn
from snugbatch.core.remote_files import RemoteFile, forget_blocks
from snugbatch.core.types import StrPath
from snugbatch.engines.progress import Progress
from snugbatch.engines.tasks import run_tasks, worker_count
from snugbatch.fields.base import Field
from snugbatch.fields.registry import described
from snugbatch.inputs.blocks import Dialect
from snugbatch.inputs.sources import Chunk, Inputs, Source
from snugbatch.storage.format1 import Format1Manifest
from snugbatch.storage.manifest import FORMAT_VERSION, FieldEntry, FileEntry, Manifest, ShardEntry
from snugbatch.storage.sources import LINKS, SourcesFile, read_sources
from snugbatch.storage.store import Store, find_damage

R = TypeVar("R")

_log = logging.getLogger("snugbatch")


@dataclass(frozen=True)
class Recipe:
    """What a kind chooses for a build."""

    kind: str
    inputs: Inputs
    #: The kind's own fields by name, and those that the user keeps.
    fields: Mapping[str, Field]
    kept: Mapping[str, Field]
    dialect: Dialect | None = None
    #: As JSON, the kind's options that decide how the input is read.
    options: Mapping[str, Any] = field(default_factory=dict)
    check: Check | None = None
    #: What is doubtful about the options or the files as a whole. It is looked at only if there is work to do.
    warnings: Iterable[Problem] = ()


@dataclass
class BuildSummary:
    """What a call to `build` did."""

    unchanged: bool = False
    kept_shards: int = 0
    new_shards: int = 0


def build(out: StrPath, recipe: Recipe, options: BuildOptions) -> BuildSummary:
    """Make the store in `out` that of the recipe, with as little work as that takes."""
    if options.like is not None:
        refuse_other_ids(options.like, {**recipe.fields, **recipe.kept})
    own = _Build(local_path(out), recipe, options)
    if options.remote.failure is not None:
        return own.open_unchecked(options.remote.failure)
    options.splits.refuse_if_unused()
    # Looking comes before locking, so that ranks may all call `build`, even on a read-only folder.
    if not own.is_up_to_date():
        with locked(own.folder):
            if not own.is_up_to_date():  # The lock's last holder may have done it.
                own.run()
    forget_blocks()
    return own.summary


class _Build:
    def __init__(self, out: Path, recipe: Recipe, options: BuildOptions) -> None:
        self.folder, self.summary = out, BuildSummary()
        self._recipe, self._options, self._workers = recipe, options, worker_count(options.engine, options.jobs)
        self._paths = {file.name: file.location for file in recipe.inputs.files if file.location is not None}
        self._remote = {name: path for name, path in self._paths.items() if isinstance(path, RemoteFile)}
        self._local = [path for name, path in self._paths.items() if name not in self._remote]
        self._stamps = {name: stamp(path) for name, path in self._paths.items()}
        fields = {name: own.bound_to(name) for name, own in {**recipe.fields, **recipe.kept}.items()}
        self._root = self._root_for(fields.values())
        group, beside = recipe.options.get("group", 1), recipe.inputs.root is None and self._root is not None
        self._schema = Schema(
            fields,
            frozenset(recipe.kept),
            recipe.dialect,
            recipe.check,
            group,
            self._root or ".",
            beside,
            options.edits,
        )
        #: A manifest of no samples, which says what is asked for.
        self._asked = Manifest(
            recipe.kind, _plain({**options.stored(), **recipe.options}), list(self._entries()), {}, 0, 0, {}, []
        )
        urls = [[without_credentials(host.url), options.split] for host in options.remote.hosts]
        self._digest = digest_json([self._asked.checksum, beside, *urls])
        self._found = Findings()
        self._existing: dict[str, list[str]] = {}
        self._receipts: list[Receipt] = []
        self._shards: list[ShardEntry] = []

    def is_up_to_date(self) -> bool:
        """Tell by the files' stamps alone. With `overwrite`, only a store of an older format is left at that."""
        if len(self._paths) < len(self._recipe.inputs.files):  # Records from Python have no stamp.
            return False
        if not all(file.version for file in self._remote.values()):
            return False
        with suppress(DataError):
            store = Store(self.folder)
            if self._options.overwrite and (store.manifest.version == FORMAT_VERSION or find_damage(self.folder)):
                return False
            self.summary.unchanged = changes.is_as_asked(store, self._asked, self._digest, self._root, self._stamps)
        if self.summary.unchanged:
            self._leave(store)
        return self.summary.unchanged

    def open_unchecked(self, failure: OSError) -> BuildSummary:
        """With a host out of reach, accept the store that this call has made, if all else is unchanged."""
        with suppress(DataError):
            store = Store(self.folder)
            was = {name: own for name, own in store.sources.stamps.items() if name != LINKS}
            stamps = was | {name: own for name, own in self._stamps.items() if name not in self._remote}
            self.summary.unchanged = changes.is_as_asked(store, self._asked, self._digest, self._root, stamps)
        if not self.summary.unchanged:
            raise failure
        warn(f"{failure.filename}: {failure.strerror}; {self.folder} is opened as it is, and may be out of date")
        self._leave(store)
        return self.summary

    def run(self) -> None:
        old = folder.earlier_manifest(self.folder, overwrite=self._options.overwrite)
        is_guarded = old is not None and not self._options.overwrite
        if old is not None and is_guarded:
            changes.refuse_other_recipe(self.folder, old, self._asked)
        self._existing = folder.shards_by_origin(self.folder)
        self._schema = replace(self._schema, is_lenient=isinstance(old, Format1Manifest))
        try:
            differing = self._make_shards(old if old and is_guarded and old.version == FORMAT_VERSION else None)
        except Exception:  # A file that changes under its reader can make it fail in any way.
            self._refuse_changed_inputs()
            raise
        self._refuse_changed_inputs()
        now = self._options.remote.stamps_now()
        refuse_changed(file for file in self._remote.values() if now.get(file) != file.stamp)
        if old is not None and differing is not None:
            raise self._needs_overwrite(self._suspects(old, differing))
        self._found.problems += [*self._options.splits.warnings(), *self._recipe.warnings]
        if not self._schema.is_lenient:
            self._found.refusal = self._found.refusal or self._options.splits.merged_by_records(self._found)
        manifest, assets = self._finish()
        problems = renamed(self._found.problems, self._paths)
        if self._found.refusal or (manifest.errors and not self._options.skip_bad):
            listed = self.folder / (folder.UNPUBLISHED_PROBLEMS if old else folder.PROBLEMS)
            write_whole(listed, folder.problem_lines(problems))
            raise account.refusal(problems, listed, self._found.refusal)
        folder.write_assets(self.folder, assets)
        self._refuse_changed_links(manifest)
        if isinstance(old, Format1Manifest) and old.was_read_as(manifest) and self._keeps_older_store(old, manifest):
            return
        if old is not None and is_guarded and old.fingerprint != manifest.fingerprint:
            raise self._needs_overwrite(())
        if self._schema.is_lenient:  # The old store is not kept, so today's rules apply.
            unread.settle_refused(self._found, 0, skip_bad=False)
            if self._found.refusal:
                raise DataError(f"Nothing was published: {self._found.refusal}.")
        links = [receipt.links_stamp for receipt in self._receipts if receipt.links_stamp]
        are_inputs = all(receipt.links_are_inputs for receipt in self._receipts)
        folder.publish(
            self.folder, manifest, self._sources(manifest, None if are_inputs else digest_json(links)), problems, old
        )
        self.summary.unchanged = not self.summary.new_shards if old == manifest else is_guarded
        _log.info("%s: kept %d finished shards, made %d", self.folder, *astuple(self.summary)[1:])
        account.warn_of(problems, self.folder / folder.PROBLEMS)

    def _make_shards(self, guarded: Manifest | None) -> Receipt | None:
        """Make or keep a shard for each chunk. Stop at the first that differs from a `guarded` store's, and give it."""
        sources = tasks.weighed(self._recipe.inputs.open(), self._schema)
        learners = [name for name, own in self._schema.fields.items() if own.needs_learning]
        if learners:
            self._learn(sources := tasks.repeatable(sources), learners)
        asked = replace(self._asked, fields=list(self._entries()))
        recipe = digest_json([FORMAT_VERSION, asked.checksum, self._schema.is_lenient])
        maker = ShardMaker(self.folder.absolute(), self._schema, recipe, self._existing)
        lines: Counter[str] = Counter()
        for receipt in self._results(f"building {self._recipe.kind}", maker.run, sources, lambda own: own.input_bytes):
            lines_before = lines[receipt.inputs[0]] if receipt.lines_before is None else receipt.lines_before
            lines[receipt.inputs[0]] = lines_before + receipt.line_count
            self._found.absorb(receipt.found, lines_before)
            self._receipts.append(replace(receipt, found=Findings()))
            self._shards.append(ShardEntry(receipt.file, receipt.bytes, receipt.rows, lines_before, receipt.order))
            self.summary.kept_shards += receipt.is_kept
            self.summary.new_shards += not receipt.is_kept
            if guarded is not None and changes.differs_at(guarded, len(self._shards) - 1, self._shards[-1]):
                return receipt
        for source in sources:
            self._found.absorb(source.found)
        return None

    def _learn(self, sources: Sequence[Source], learners: Sequence[str]) -> None:
        """Go through the input once for the fields that must know all of it, as for a vocabulary."""
        totals: dict[str, Counter[str]] = {name: Counter() for name in learners}
        for _, counts in self._results("reading", partial(_counts, self._schema), sources, lambda own: own[0]):
            for name in learners:
                totals[name].update(counts[name])
        learnt = {name: self._schema.fields[name].after_learning(totals[name]) for name in learners}
        self._schema = replace(self._schema, fields={**self._schema.fields, **learnt})

    def _results(
        self, label: str, work: Callable[[Any], list[R]], sources: Sequence[Source], size_of: Callable[[R], int]
    ) -> Iterator[R]:
        """Have the workers do the work on each chunk, and show the progress."""
        size, lock = tasks.total_size(sources), self.folder.absolute() / LOCK  # No other folder of that name holds it.
        results = run_tasks(
            _call,
            work,
            tasks.tasks_of(sources, self._workers),
            engine=self._options.engine,
            jobs=self._workers,
            paths=[lock, *map(Path, filter(None, [self._root, *self._local]))] if self._options.engine == "ray" else (),
            input_bytes=size,
            compiled=tasks.suits_threads(sources, self._schema, self._workers),
        )
        with closing(results), Progress(label, size) as progress:
            for result in (result for of_task in results for result in of_task):
                progress.advance(size_of(result))
                yield result

    def _finish(self) -> tuple[Manifest, dict[str, bytes]]:
        """Have the fields and the account give their warnings. Gives the manifest, and its assets by their files."""
        found, order = self._found, {name: place for place, name in enumerate(self._paths)}
        names = {path: name for name, path in self._paths.items()}
        found.problems[:] = renamed(found.problems, names)
        found.problems.sort(key=lambda problem: (order.get(problem.file, -1), problem.line or 0))
        learnt = {name: own.finish_build(found) for name, own in self._schema.fields.items()}
        if not self._schema.is_lenient:
            unread.settle_refused(found, sum(own.rows for own in self._shards), skip_bad=self._options.skip_bad)
        notes = account.settle(found, [source for own in self._receipts for source in own.sources], self._options)
        found.problems[:] = renamed(found.problems, names)
        values = {f"field {name}": own.asset for name, own in learnt.items()}
        values["problems"] = list(map(astuple, found.problems))
        contents = {name: json.dumps(value).encode() for name, value in values.items() if value}
        assets = {
            name: FileEntry(f"{name.split()[0]}-{digest_bytes(own)}.json", len(own)) for name, own in contents.items()
        }
        errors = len(found.problems.errors)
        manifest = replace(
            self._asked,
            fields=[replace(entry, info=_plain(learnt[entry.name].info)) for entry in self._asked.fields],
            notes=notes,
            errors=errors,
            warnings=len(found.problems) - errors,
            assets=assets,
            shards=self._shards,
        )
        return manifest, {assets[name].file: content for name, content in contents.items()}

    def _keeps_older_store(self, old: Manifest, new: Manifest) -> bool:
        """Leave a store of an older format as it is if it has the samples just made. Its runs can then go on."""
        with suppress(DataError):
            store = Store(self.folder)
            if not find_damage(self.folder) and changes.have_same_samples(store, Store(self.folder, new), self._root):
                folder.publish(self.folder, old, self._sources(old, changes.links_stamp(store, self._root)), None, new)
                self.summary = BuildSummary(unchanged=True)
        if self.summary.unchanged:
            self._leave(Store(self.folder))
        return self.summary.unchanged

    def _leave(self, store: Store) -> None:
        """Say again what the store's own build said."""
        listed = self.folder / folder.PROBLEMS
        if store.manifest.errors and not self._options.skip_bad:
            raise account.refusal(store.problems, listed, is_published=True)
        account.warn_of(store.problems, listed)
        account.warn_if_older(store.manifest, self.folder)

    def _suspects(self, old: Manifest, differing: Receipt) -> Iterator[str]:
        """What may have made the last shard differ, though no stamp shows it: linked files, and unstamped inputs."""
        stamped = read_sources(self.folder).stamps
        yield from (self._paths.get(name, name) for name in differing.inputs if name not in stamped)
        for entry in old.shards[len(self._shards) - 1 :][:1]:
            if is_whole(shard := self.folder / entry.file):
                yield from links_now(shard, self._schema.root)[1]

    def _needs_overwrite(self, suspects: Iterable[str]) -> DataError:
        changed = changes.changed_inputs(read_sources(self.folder), self._paths, self._stamps, suspects)
        folder.remove_new_shards(self.folder, self._existing)
        return changes.needs_overwrite(self.folder, changed)

    def _sources(self, manifest: Manifest, links_stamp: str | None) -> SourcesFile:
        stamps = self._stamps if links_stamp is None else {**self._stamps, LINKS: links_stamp}
        has_root = self._recipe.inputs.root is not None or any(receipt.links_stamp for receipt in self._receipts)
        return SourcesFile(manifest.checksum, self._root if has_root else None, self._paths, stamps, self._digest)

    def _entries(self) -> Iterator[FieldEntry]:
        for name, own in self._schema.fields.items():
            type_name, options = described(own)
            yield FieldEntry(name, type_name, str(own.key), name in self._schema.kept, options, {})

    def _root_for(self, fields: Iterable[Field]) -> str | None:
        """The folder that stored paths start at, if there may be any."""
        root = self._recipe.inputs.root
        if root is None and any(own.takes_paths for own in fields):
            root = os.path.commonpath({os.path.dirname(path) for path in self._local} or ["."])  # noqa: PTH120
        return None if root is None else str(Path(root).expanduser().absolute())

    def _refuse_changed_inputs(self) -> None:
        refuse_changed(path for name, path in self._paths.items() if stamp(path) != self._stamps[name])

    def _refuse_changed_links(self, manifest: Manifest) -> None:
        if not all(receipt.links_are_inputs for receipt in self._receipts):
            for receipt, shard in zip(self._receipts, Store(self.folder, manifest).table.shards, strict=True):
                if receipt.links_stamp != changes.shard_links_stamp(shard, self._schema.root):
                    refuse_changed(links_now(self.folder / receipt.file, self._schema.root)[1])


def _call(work: Callable[[Any], R], task: Any) -> R:
    return work(task)


def _counts(schema: Schema, task: Chunk | Source) -> list[tuple[int, dict[str, Any]]]:
    return [(chunk.size, schema.learn(chunk.read())) for chunk in chunks_of(task)]


def _plain(value: Mapping[str, Any]) -> dict[str, Any]:
    """As it will be read back from JSON."""
    plain: dict[str, Any] = json.loads(json.dumps(value, sort_keys=True))
    return plain
