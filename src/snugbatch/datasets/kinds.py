"""Opening a store of any kind."""

from importlib import import_module
from pathlib import Path
from typing import Any

from snugbatch.core.credentials import is_url
from snugbatch.core.problems import DataError, quote
from snugbatch.core.types import StrPath
from snugbatch.datasets.stored import StoredDataset
from snugbatch.dialects import megatron
from snugbatch.storage.remote import RemoteOptions, store_at

# By name, so that opening tokens does not import what images need.
_CLASSES = {name.lower(): name for name in ("Records", "Tokens", "Preferences", "Pairs", "Lines", "Images")}


def open_store(path: StrPath, **options: Any) -> StoredDataset:
    """Open a store as the kind that built it, such as `Tokens` or `Records`, with those options.

    `path` is a folder or a URL. Megatron's `.idx` opens as `Tokens`.
    """
    if not is_url(path) and (Path(path).suffix == ".idx" or megatron.is_pair(path)) and not Path(path).is_dir():
        tokens: StoredDataset = import_module("snugbatch.datasets.tokens").Tokens.from_megatron(path, **options)
        return tokens
    store = store_at(path, **{name: options.pop(name) for name in RemoteOptions.__annotations__ if name in options})
    kind = store.manifest.kind
    if kind not in _CLASSES:
        raise DataError.at(store.path, None, f"this release knows no kind of data {quote(kind)}; upgrade snugbatch")
    opener = getattr(import_module(f"snugbatch.datasets.{kind}"), _CLASSES[kind])
    data: StoredDataset = opener(store, **options)
    return data
