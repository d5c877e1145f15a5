"""Telling what the first release wrote. It read some inputs wrongly, into shards with the keys that today's have."""

from contextlib import suppress
from pathlib import Path

from snugbatch.core.files import local_path
from snugbatch.core.problems import DataError
from snugbatch.core.types import StrPath
from snugbatch.storage.manifest import DATA_FINGERPRINT, Manifest, read_manifest
from snugbatch.storage.sources import SourcesFile, read_sources

#: Stands in a folder until its first store is published, and says that the shards there are a later release's.
UNFINISHED = SourcesFile(read_fields={"": {}})
_NEWER_NOTES = ("stored_fields", DATA_FINGERPRINT)


def is_released(folder: Path, published: Manifest | None) -> bool:
    """Whether the store in the folder, or without one its shards, may be the first release's.

    That release counted no fields in `sources.json`. If the file is lost, the manifest may still show a later hand.
    """
    counted = read_sources(folder).read_fields
    if published is None:
        return not counted
    return published.fingerprint not in counted and {*published.options, *published.info}.isdisjoint(_NEWER_NOTES)


def keeps_released_store(out: StrPath, overwrite: bool) -> bool:
    """Whether `out` holds a store of the first release that is to stay. The input must then be read as it was then."""
    with suppress(DataError):
        return not overwrite and is_released(local_path(out), read_manifest(local_path(out)))
    return False
