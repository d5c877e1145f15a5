"""Opening a store of any kind."""

from importlib import import_module
from typing import Any

from snugbatch.core.problems import DataError, quote
from snugbatch.core.types import StrPath
from snugbatch.datasets.stored import StoredDataset
from snugbatch.storage.store import Store

# By name, so that opening tokens does not import what images need.
_CLASSES = {"records": "Records", "tokens": "Tokens", "pairs": "Pairs", "lines": "Lines", "images": "Images"}


def open_store(path: StrPath, **options: Any) -> StoredDataset:
    """Open a store as `Records`, `Tokens`, `Pairs`, `Lines` or `Images`, as it was built, with those options."""
    store = Store(path)
    kind = store.manifest.kind
    if kind not in _CLASSES:
        raise DataError.at(store.path, None, f"this release knows no kind of data {quote(kind)}; upgrade snugbatch")
    opener = getattr(import_module(f"snugbatch.datasets.{kind}"), _CLASSES[kind])
    data: StoredDataset = opener(store, **options)
    return data
