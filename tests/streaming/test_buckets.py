"""Streams from object storage."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import snugbatch as sb
from benchmarks.offline_ray import NoNamespaceError
from benchmarks.offline_s3 import ROOT, run_sealed
from snugbatch.storage import store
from tests.storage.buckets import numbered
from tests.streaming.tokens import PAD, contents, run

# Two ranks in step, as under DDP. Each notes what it fetches, and the size of the cache whenever it does.
RANK = """
import json, sys, snugbatch as sb
from tests.storage.buckets import bytes_in
from tests.streaming.tokens import PAD, rows_of
url, cache, limit, rank = sys.argv[1:]
fetched = []
options = {"before": lambda _, name: fetched.append((name, bytes_in(cache)))}
data = sb.Tokens(url, cache=cache, cache_limit=int(limit), storage_options=options, pad_id=PAD)
phases = [sb.Phase(440, sb.Packed(32, overlong="split"))]
for batch in sb.Stream({"a": data}, phases, shuffle_shards=3, rank=int(rank), world_size=2, workers=1):
    print(json.dumps(rows_of(batch)), flush=True)
    input()
print(json.dumps(fetched))
"""
PHASES = [sb.Phase(440, sb.Packed(32, overlong="split"))]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(1, 20, 3000).tolist()
    return sb.Tokens(numbered(tmp_path_factory.mktemp("local") / "store", lengths, shard_bytes=4500).path, pad_id=PAD)


def shard_count(data):
    return len(list(data.path.glob("*.arrow")))


def test_two_processes_share_a_cache_of_just_the_room_that_was_asked_for(local, tmp_path):
    url, cache = local.upload(f"watched://{tmp_path}/bucket").url, tmp_path / "cache"
    data = sb.Tokens(url, cache=cache, cache_limit=20_000)
    with pytest.raises(ValueError, match=r"needs room for .* raise the limit, or lower shuffle_shards") as refused:
        sb.Stream({"a": data}, PHASES, shuffle_shards=3, rank=0, world_size=2, workers=1)
    limit = int(re.search(r"room for ([\d,]+)", str(refused.value))[1].replace(",", ""))
    assert limit < local.summary()["bytes"] / 4

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1, "cwd": ROOT}
    commands = [[sys.executable, "-c", RANK, url, cache, str(limit), str(rank)] for rank in range(2)]
    with subprocess.Popen(commands[0], **pipes) as first, subprocess.Popen(commands[1], **pipes) as second:
        updates = []
        for _ in range(440):
            updates.append(sorted(json.loads(rank.stdout.readline()) for rank in (first, second)))
            for rank in (first, second):
                rank.stdin.write("\n")
        fetched = [entry for rank in (first, second) for entry in json.loads(rank.stdout.readline())]
    assert updates == contents(run({"a": local}, PHASES, shuffle_shards=3, world_size=2)[0])
    shards = Counter(name for name, _ in fetched if name.endswith(".arrow"))
    assert (set(shards.values()), len(shards) > 0.9 * shard_count(local)) == ({1}, True)
    assert limit / 2 < max(size for _, size in fetched) <= limit


def test_planning_a_stream_fetches_no_shard(local, tmp_path):
    asked, url = [], local.upload(f"watched://{tmp_path}/bucket").url
    data = sb.Tokens(url, cache=tmp_path / "cache", storage_options={"before": lambda _, name: asked.append(name)})
    remote, here = (sb.Stream({"a": one}, PHASES) for one in (data, local))
    assert (remote.stats, remote.samples_at(300)) == (here.stats, here.samples_at(300))
    assert not [name for name in asked if name.endswith(".arrow")]


def test_a_stream_maps_a_few_groups_of_shards_at_a_time(local, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_MOST_MAPPED_ON_OPENING", 0)
    for file in local.path.iterdir():
        (tmp_path / file.name).hardlink_to(file)
    stream = sb.Stream({"a": sb.Tokens(tmp_path)}, [sb.Phase(100, sb.Packed(256, overlong="split"))], shuffle_shards=2)
    assert (
        0 < max(Path("/proc/self/maps").read_text().count(str(tmp_path)) for _ in stream) <= 12 < shard_count(local) / 3
    )


def on_s3(function, folder):
    try:
        return run_sealed("-m", "tests.streaming.on_s3", function, folder)
    except NoNamespaceError as error:
        pytest.skip(str(error))


def test_faults_of_a_real_s3_server(tmp_path):
    assert json.loads(on_s3("faults", tmp_path)) == {
        "mended": True,
        "unmet": 0,
        "served": [1],
        "garbled": "[Errno 5] cannot fetch it (OSError: its content does not match its hash; tried 3 times);"
        " if it is damaged there, upload again with overwrite=True: 's3://bucket/store/SHARD'",
        "denied": "[Errno 13] cannot fetch it (PermissionError: *** may not); this takes the permissions"
        " s3:GetObject and s3:ListBucket: 's3://bucket/store/SHARD'",
        "resumed after garbled": True,
        "resumed after denied": True,
    }


def test_the_example_is_killed_and_goes_on_with_other_ranks_and_weights(tmp_path):
    output = on_s3("example", tmp_path)
    updates, ranks, losses = zip(*re.findall(r"update (\d+) on (\d): loss (\S+)", output), strict=True)
    assert list(updates) == sorted(set(updates), key=int)
    assert (ranks[0], ranks[-1], updates[-1], float(losses[-1]) < 0.8 * float(losses[0])) == ("2", "1", "60", True)
    assert 20 < int(re.search(r"german: (\d+)%", output)[1]) < 60
