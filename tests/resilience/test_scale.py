"""Stores of thousands of shards."""

import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import snugbatch as sb
from snugbatch.storage.store import find_damage
from tests.resilience.damage import forge_manifest
from tests.resilience.mounts import small_disk

SHARDS = 2000


@contextmanager
def limited(what, limit):
    before = resource.getrlimit(what)
    resource.setrlimit(what, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(what, before)


def test_thousands_of_shards_need_few_open_files_and_no_writing(tmp_path):
    (tmp_path / "ids.jsonl").write_text("".join(f"[{10_000 + n}, 1]\n" for n in range(SHARDS)))
    with small_disk(tmp_path / "disk") as disk, limited(resource.RLIMIT_NOFILE, 256):
        out = disk.path / "store"
        assert sb.Tokens.build(tmp_path / "ids.jsonl", out, shard_bytes=16).built.new_shards == SHARDS
        disk.make_read_only()
        batches = sb.Loader(sb.open_store(out), sb.Padded(batch_size=100))
        firsts = np.concatenate([batch["input_ids"][:, 0] for batch in batches])
        assert not find_damage(out)
    assert sorted(firsts - 10_000) == list(range(SHARDS))


def test_ranks_share_the_data_because_it_is_mapped_and_not_copied(tokens, tmp_path):
    out = Path(shutil.copytree(tokens.new.store, tmp_path / "store"))
    data = sb.open_store(out)
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if str(out) in line]
    spans = [range(*(int(edge, 16) for edge in addresses.split("-"))) for addresses, *_ in maps]
    assert not any("w" in permissions for _, permissions, *_ in maps)
    for shard in data._store.table.shards:
        assert any(shard.lists("tokens.tokens").values.ctypes.data in span for span in spans)


def test_a_store_that_cannot_be_mapped_says_which_limit_to_raise(tokens, tmp_path):
    out = tokens.old_store(tmp_path / "store")
    with forge_manifest(out) as manifest:
        entry = manifest["shards"][0]
        entry["bytes"] = 1 << 40
        os.truncate(out / entry["file"], entry["bytes"])
    with limited(resource.RLIMIT_AS, 1 << 39), pytest.raises(OSError, match=r"sysctl vm\.max_map_count"):
        sb.open_store(out)
    shutil.rmtree(out)
