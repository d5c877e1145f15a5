"""A saved store whose inputs have the very stamps that it remembers, so that a build need not read them."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from snugbatch.building.changes import links_stamp
from snugbatch.core.files import stamp
from snugbatch.storage.sources import LINKS, SOURCES
from snugbatch.storage.store import Store
from tests.saved import archives
from tests.saved.builds import BUILDS
from tests.saved.runs import STORES
from tests.saved.test_beside_new import assert_needs_overwrite, each_store, negate


@pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")
@each_store(["records-arrays"])
def test_another_root_is_a_change(release, name, moved):
    archives.replace_paths(Path.cwd().parent, archives.ORIGIN, Path.cwd().parent.as_posix())
    store = Store(STORES / name)
    stamps = {own: stamp(path) for own, path in store.sources.paths.items()}
    sources = replace(store.sources, stamps={**stamps, LINKS: links_stamp(store, store.sources.root)}).to_bytes()
    (STORES / name / SOURCES).write_bytes(sources)
    assert BUILDS[name](STORES / name).built.unchanged
    assert (STORES / name / SOURCES).read_bytes() == sources  # A build that had read the inputs would have noted that.

    shutil.copytree("frames", "../other/frames")
    negate("../other/frames/3.npy")
    assert_needs_overwrite(release, name, root="../other")
