"""Saying how a build differs from the store that is in its way."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snugbatch.core.problems import DataError, Problems, quote
from snugbatch.storage.manifest import Manifest


def changed_recipe(folder: Path, old: Manifest, kind: str, options: Mapping[str, Any]) -> Problems:
    changes = Problems()
    if old.kind != kind:
        changes.error(folder, None, f"the kind of data changed from {quote(old.kind)} to {quote(kind)}")
        return changes
    for name in sorted({*old.options, *options}):
        if (was := old.options.get(name)) != (now := options.get(name)):
            changes.error(folder, None, f"{name} changed from {quote(was)} to {quote(now)}")
    return changes


def changed_inputs(old: Mapping[str, str], new: Mapping[str, str], paths: Mapping[str, str]) -> Problems:
    changes = Problems()
    for name in sorted({*old, *new}):
        if old.get(name) != new.get(name):
            what = "was added" if name not in old else "was removed" if name not in new else "changed"
            changes.error(paths.get(name, name), None, f"this input {what} since the store was built")
    return changes


def needs_overwrite(folder: Path, changes: Problems) -> DataError:
    if not changes:
        changes.error(folder, None, "the inputs changed their order, or the store was made by another release")
    fix = "pass overwrite=True (--overwrite) to replace it, which keeps the shards that still fit"
    return DataError(f"{folder} holds an earlier store; {fix}.", changes)
