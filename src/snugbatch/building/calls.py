"""What comes before any kind's `build`, while its options are still as the user gave them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from snugbatch.building import reruns
from snugbatch.building.build import BuildSummary
from snugbatch.building.like import with_lent_options
from snugbatch.core.files import local_path
from snugbatch.core.problems import DataError, quote
from snugbatch.inputs.splits import ALL, SplitChoice
from snugbatch.storage.manifest import FORMAT_VERSION
from snugbatch.storage.remote import store_at
from snugbatch.storage.store import Store, find_damage


def call_build(build: Callable[..., Any], cls: Any, given: dict[str, Any]) -> Any:
    """Call a kind's `build` with these arguments, and those that `like` adds, unless it has nothing to do."""
    known, folder = inspect.signature(cls.build).parameters, local_path(given["out"])
    if given.get("like") is not None:
        given["like"] = _as_store(given["like"])
    inputs = [name for name in given if known[name].kind is not known[name].KEYWORD_ONLY]
    call = reruns.digest_call(cls.kind, given, inputs)
    if call and reruns.is_repeated(folder, call):
        data = cls(folder)
        data.built = BuildSummary(unchanged=True)
        return data
    if given.get("like") is not None:
        given = with_lent_options(given["like"], cls.kind, given, known)
    data = _built(build, cls, given)
    if call:
        reruns.remember(folder, data._store, call)
    return data


def _built(build: Callable[..., Any], cls: Any, given: dict[str, Any]) -> Any:
    if _may_have_made_merged_store(given):
        with suppress(DataError):
            return build(cls, **given | {"split": ALL, "overwrite": False})
    return build(cls, **given)


def _as_store(like: Any) -> Store:
    if not isinstance(store := getattr(like, "_store", like), Store | str) and not hasattr(store, "__fspath__"):
        raise TypeError(f"like must be a store or its path, not {quote(like)}")
    return store_at(store)


def _may_have_made_merged_store(given: dict[str, Any]) -> bool:
    """Format 1 merged a folder's splits. The call that made such a store must still just open it."""
    if "split" in given or any(isinstance(value, Iterator) for value in given.values()):
        return False
    with suppress(DataError):
        store = Store(folder := local_path(given["out"]))
        if store.manifest.version < FORMAT_VERSION:
            names = list(store.sources.stamps)
            return SplitChoice().among("", names) != names and not (given.get("overwrite") and find_damage(folder))
    return False
