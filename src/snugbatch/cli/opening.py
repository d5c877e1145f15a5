"""Opening the store that a command names."""

from inspect import signature
from pathlib import Path

from snugbatch.datasets.kinds import open_store
from snugbatch.datasets.stored import StoredDataset


def open_with_root(store: str, root: Path | None) -> StoredDataset:
    data = open_store(store)
    if root is None:
        return data
    has_images = "processor" in data._options or any(reader.resizable for reader in data._readers.values())
    if not has_images or "root" not in signature(type(data)).parameters:
        raise ValueError(f"--root is for a store of images, but {data.path} holds {data.kind}")
    return open_store(store, root=root)
