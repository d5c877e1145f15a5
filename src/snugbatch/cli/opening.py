"""Opening the store that a command names."""

from pathlib import Path

from snugbatch.datasets.kinds import open_store
from snugbatch.datasets.stored import StoredDataset
from snugbatch.storage.manifest import read_manifest


def open_with_root(store: Path, root: Path | None) -> StoredDataset:
    if root is None:
        return open_store(store)
    if (kind := read_manifest(store).kind) != "images":
        raise ValueError(f"--root is for a store of images, but {store} holds {kind}")
    return open_store(store, root=root)
