"""Whether a store is what a build would make, and if not, how the two differ."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.core.digests import digest_json
from snugbatch.core.files import stamp
from snugbatch.core.problems import DataError, Problems, quote
from snugbatch.fields.registry import open_field
from snugbatch.inputs.files import stored_path
from snugbatch.storage.format1 import Format1Manifest
from snugbatch.storage.manifest import FORMAT_VERSION, Manifest, ShardEntry
from snugbatch.storage.shards import Shard, repeats_in
from snugbatch.storage.sources import LINKS, SourcesFile
from snugbatch.storage.store import Store


def is_as_asked(store: Store, asked: Manifest, recipe: str, root: str | None, stamps: Mapping[str, str]) -> bool:
    """Whether a store has the options that `recipe` hashes, the root asked for, and untouched inputs."""
    manifest, sources = store.manifest, store.sources
    inputs = [(name, own) for name, own in sources.stamps.items() if name != LINKS]
    if isinstance(manifest, Format1Manifest) and not sources.recipe:
        is_same = manifest.was_built_as(store, asked, stamps)
    else:
        is_same = (sources.recipe, inputs) == (recipe, list(stamps.items()))
    has_other_root = root is not None and sources.root not in (None, root)
    return is_same and not has_other_root and has_current_sources(store)


def has_current_sources(store: Store) -> bool:
    """Whether its `sources.json` describes this store, and the files that its records name as they are now."""
    if (sources := store.sources).fingerprint != store.manifest.checksum:
        return False
    return LINKS not in sources.stamps or sources.stamps[LINKS] == links_stamp(store, sources.root)


def links_stamp(store: Store, root: str | None) -> str | None:
    """Hash the present stamps of the files that the store's records name, if they name any."""
    stamps = list(filter(None, (shard_links_stamp(shard, root) for shard in store.table.shards)))
    return digest_json(stamps) if stamps else None


def shard_links_stamp(shard: Shard, root: str | None) -> str | None:
    links, start = shard.info.get("links"), Path(root or "")
    return digest_json([stamp(stored_path(start, name)) for name in links]) if links else None


def differs_at(old: Manifest, number: int, shard: ShardEntry) -> bool:
    """Whether a shard has other samples than the old store's of that number."""
    return [(own.rows, own.order) for own in old.shards[number : number + 1]] != [(shard.rows, shard.order)]


def have_same_samples(old: Store, new: Store, root: str | None) -> bool:
    """Compare two stores sample by sample, for want of keys."""
    names = [[(field.name, field.type) for field in store.fields] for store in (old, new)]
    if old.manifest.kind != new.manifest.kind or names[0] != names[1] or len(old.table) != len(new.table):
        return False
    for fields in zip(old.fields, new.fields, strict=True):
        first, second = (open_field(field, field.store.table, root and Path(root)) for field in fields)  # type: ignore[arg-type]
        if first.traits() != second.traits() or fields[0].info.get("pad_id") != fields[1].info.get("pad_id"):
            return False
        eos = fields[1].info.get("default_eos")
        if not all(_are_equal(first.stored(row), second.stored(row), eos) for row in range(len(old.table))):
            return False
    return np.array_equal(old.table.per_row(repeats_in, np.float64), new.table.per_row(repeats_in, np.float64))


def refuse_other_recipe(folder: Path, old: Manifest, asked: Manifest) -> None:
    """Raise if a store has another kind or other options. Those of an older format show only in its samples."""
    changes = Problems()
    if old.kind != asked.kind:
        changes.error(folder, None, f"the kind of data changed from {quote(old.kind)} to {quote(asked.kind)}")
    elif old.version == FORMAT_VERSION:
        changes = changed_options(folder, _all_options(old), _all_options(asked))
    if changes:
        raise needs_overwrite(folder, changes)


def changed_options(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> Problems:
    changes = Problems()
    for name in sorted({*old, *new}):
        if (was := old.get(name)) != (now := new.get(name)):
            changes.error(folder, None, f"{name} changed from {quote(was)} to {quote(now)}")
    return changes


def changed_inputs(
    old: SourcesFile, paths: Mapping[str, str], stamps: Mapping[str, str], suspects: Iterable[str]
) -> Problems:
    """Name the `suspects` and the inputs that are new, gone or of another size; then those that were written to."""
    states, touched = dict.fromkeys(suspects, "changed"), []
    for name in dict.fromkeys([*paths, *old.paths]) if old.paths else ():
        was, now = old.stamps.get(name), stamps.get(name)
        if was is None or now is None:
            states[paths.get(name) or old.paths[name]] = "was added" if was is None else "was removed"
        elif was.partition("/")[0] != now.partition("/")[0]:
            states[paths[name]] = "changed"
        elif was != now:
            touched.append(paths[name])
    states |= {path: "changed, or was saved again," for path in touched if path not in states}
    changes = Problems()
    for path, state in states.items():
        changes.error(path, None, f"this input {state} since the store was built")
    return changes


def needs_overwrite(folder: Path, changes: Problems) -> DataError:
    if not changes:
        changes.error(folder, None, "the inputs, their order or the options give other samples than the store has")
    fix = "pass overwrite=True (--overwrite) to replace it, which keeps the shards that still fit"
    return DataError(f"{folder} holds an earlier store; {fix}.", changes)


def _all_options(manifest: Manifest) -> dict[str, Any]:
    options = {**manifest.options, "the list of fields": [field.name for field in manifest.fields]}
    for field in manifest.fields:
        own = {"type": field.type, "key": field.key, **field.options}
        is_alone = not field.kept and sum(not other.kept for other in manifest.fields) == 1
        options |= {name if is_alone else f"{name} of {field.name}": value for name, value in own.items()}
    return options


def _are_equal(first: Any, second: Any, eos: int | None) -> bool:
    """The second may end in an `eos` that the first lacks, since a build of format 1 added none by default."""
    if isinstance(first, dict):
        return _are_equal(list(first.values()), list(second.values()), eos)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(_are_equal(*pair, eos) for pair in zip(first, second, strict=True))
    if not isinstance(first, np.ndarray):
        return bool(first == second)
    return np.array_equal(first, second) or (eos is not None and np.array_equal(np.append(first, eos), second))
