import errno
import fcntl
import gc
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

import snugbatch as sb
from snugbatch.core import retries
from snugbatch.storage import cache, store
from tests.records import graphs  # noqa: F401  (a field of the stored records)
from tests.storage.buckets import Watched, bytes_in, numbered
from tests.tokens.twins import ids_of

FIXTURES = Path(__file__).parent.parent / "fixtures"
PHOTOS = FIXTURES / "stores/format-1/photos"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch, tmp_path):
    monkeypatch.setattr(retries, "_PAUSES", (0, 0))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("local") / "store", np.random.default_rng(0).integers(1, 30, 400).tolist())


@pytest.fixture
def url(local, tmp_path):
    return local.upload(f"watched://{tmp_path}/bucket").url


def shards(names):
    return [name for name in names if name.endswith(".arrow")]


def same_batches(ours, theirs, strategy, **options):
    pairs = list(zip(sb.Loader(ours, strategy, **options), sb.Loader(theirs, strategy), strict=True))
    assert pairs
    np.testing.assert_equal(*zip(*pairs, strict=True))


def test_opening_and_planning_fetch_no_shard_and_loading_fetches_each_once(local, url):
    asked = []
    data = sb.Tokens(url, storage_options={"before": lambda _, name: asked.append(name)})
    assert asked == ["manifest.json", f"index-{local._store.manifest.checksum}.json"]
    assert sb.plan(data, sb.Packed(64)).stats == sb.plan(local, sb.Packed(64)).stats
    assert (data.fingerprint, data.path, shards(asked)) == (local.fingerprint, url, [])
    assert (data[7]["tokens"].tolist(), len(shards(asked))) == (local[7]["tokens"].tolist(), 1)
    same_batches(data, local, sb.Packed(64))
    assert sorted(shards(asked)) == sorted(path.name for path in local.path.glob("*.arrow"))


@pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")
@pytest.mark.parametrize(
    "folder", sorted(path.parent for path in FIXTURES.glob("stores/**/manifest.json")), ids=lambda path: path.name
)
def test_every_kind_opens_by_url(folder, tmp_path):
    local = sb.open_store(folder, **({"root": PHOTOS} if folder.name == "images" else {}))
    data = sb.open_store(local.upload(f"memory://{tmp_path}").url, cache=tmp_path)
    assert (type(data), data.fingerprint, len(data.problems)) == (type(local), local.fingerprint, len(local.problems))
    np.testing.assert_equal([data.sizes(), data.repeats(), list(data)], [local.sizes(), local.repeats(), list(local)])


def test_keys_and_subjects_come_from_the_index_and_only_when_asked_for(local, url):
    asked = []
    data = sb.Tokens(url, storage_options={"before": lambda _, name: asked.append(name)})
    sb.plan(data, sb.Packed(64))
    assert {name.partition("-")[0] for name in asked} == {"manifest.json", "index", "sizes"}
    (train, held_out), expected = data.split(0.2), local.split(0.2)[1]
    assert (held_out.fingerprint, len(held_out.overlap(train))) == (expected.fingerprint, 0)
    assert (len(held_out.overlap(local)), data.summary()["duplicates"], shards(asked)) == (len(expected), 0, [])


def test_an_index_of_version_1_is_read(tmp_path):
    folder = shutil.copytree(FIXTURES / "uploaded/format-1", tmp_path / "bucket")
    for shard in folder.glob("*.arrow"):
        shard.unlink()
    data = sb.Tokens(f"file://{folder}")
    assert (data.sizes().tolist(), data.place(2)) == ([3, 2, 4], ("ids.jsonl", 3))


def test_process_workers_open_the_store_again(local, url, tmp_path):
    data = sb.Tokens(url.replace("watched", "file"), cache=tmp_path / "cache")
    assert ids_of(pickle.loads(pickle.dumps(data))) == ids_of(local)
    same_batches(data, local, sb.Packed(512), worker_type="process", start_method="fork")


def test_a_store_that_was_copied_by_other_means_opens_with_a_warning(local, tmp_path):
    with pytest.warns(sb.DataWarning, match="has no index of sizes"):
        data = sb.Tokens(f"file://{shutil.copytree(local.path, tmp_path / 'copy')}")
    same_batches(data, local, sb.Packed(64))
    assert local.upload(data.path).kept_files == len(list(local.path.glob("*.arrow")))


def test_a_broken_upload_is_no_store_and_goes_on_where_it_stopped(local, tmp_path):
    url, written = f"watched://{tmp_path}/bucket", []

    def before(verb, name):
        if verb == "write":
            written.append(name)
            if len(written) > 5:
                raise ConnectionError("gone")

    with pytest.raises(OSError, match=r"cannot write it \(ConnectionError: gone; tried 3 times\)"):
        local.upload(url, storage_options={"before": before})
    with pytest.raises(sb.DataError, match="if an upload was cut short, run it again"):
        sb.Tokens(url)
    os.truncate(tmp_path / "bucket" / written[0], 10)
    written.clear()
    done = local.upload(url, storage_options={"before": lambda verb, name: written.append(name)})
    assert (done.kept_files, written[-1], ids_of(sb.Tokens(url))) == (4, "manifest.json", ids_of(local))


def test_what_upload_refuses(local, url, tmp_path):
    other = numbered(tmp_path / "other", [3, 4])
    with pytest.raises(sb.DataError, match="holds another store; pass overwrite=True"):
        other.upload(url)
    with pytest.raises(ValueError, match="this is a subset"):
        local.select([1]).upload(url)
    with pytest.raises(ValueError, match="is not a URL"):
        local.upload(str(tmp_path))
    earlier = sb.Tokens(url)
    assert len(sb.Tokens(other.upload(url, overwrite=True).url)) == 2
    assert ids_of(earlier) == ids_of(local)
    [shard] = other.path.glob("*.arrow")
    shard.write_bytes(shard.read_bytes().replace(b"ARROW1\0", b"ARROW1x"))
    with pytest.raises(sb.DataError, match="does not match its hash"):
        sb.Tokens(other.path).upload(f"{url}2")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda content: content[:100], "100 bytes came"), (lambda content: content[::-1], "does not match its hash")],
)
def test_a_bad_download_is_tried_again_and_then_names_the_shard(local, url, tmp_path, damage, cause):
    bad = [True] * 5

    def after(name, content):
        return damage(content) if name.endswith(".arrow") and bad and bad.pop() else content

    data = sb.Tokens(url, cache=tmp_path / "cache", storage_options={"after": after})
    with pytest.raises(OSError, match=rf"{cause}.*tried 3 times.*{url}/[^/]+\.arrow"):
        data[0]
    assert not list((tmp_path / "cache").glob("*.partial"))
    assert (data[0]["tokens"].tolist(), bad) == (local[0]["tokens"].tolist(), [])


@pytest.mark.parametrize("damage", [lambda content: bytes(len(content)), lambda content: content.replace(b"\1", b"\2")])
def test_a_damaged_file_in_the_cache_is_fetched_again(local, url, tmp_path, damage):
    ids_of(sb.Tokens(url, cache=tmp_path / "cache"))
    for path in (tmp_path / "cache").glob("*.whole"):
        path.write_bytes(damage(path.read_bytes()))
    assert ids_of(sb.Tokens(url, cache=tmp_path / "cache")) == ids_of(local)


def test_overwrite_mends_just_what_is_damaged(local, url, tmp_path):
    for pattern in ("*.arrow", "sizes-*", "manifest.json"):
        path = next((tmp_path / "bucket").glob(pattern))
        path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(OSError, match="if it is damaged there, upload again with overwrite=True"):
        sb.Tokens(url)
    assert (local.upload(url, overwrite=True).sent_files, ids_of(sb.Tokens(url))) == (2, ids_of(local))


def test_a_short_read_of_the_manifest_or_the_index_is_tried_again(local, url, tmp_path):
    seen = set()

    def after(name, content):
        is_first = name not in seen
        seen.add(name)
        return content[:30] if is_first else content

    assert ids_of(sb.Tokens(url, storage_options={"after": after})) == ids_of(local)
    seen.clear()
    with pytest.raises(sb.DataError, match="holds another store"):
        numbered(tmp_path / "other", [3]).upload(url, storage_options={"after": after})


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
@pytest.mark.parametrize("is_in_use", [False, True])
def test_a_cache_without_locks_is_named(url, tmp_path, monkeypatch, number, is_in_use):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    data = sb.Tokens(url, cache=tmp_path / "cache")
    if is_in_use:
        data[399]
    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(OSError, match=rf"cannot keep a cache here .* with cache=.*{tmp_path}/cache"):
        data[0]


def test_a_repository_on_the_hub_gets_three_commits(local, tmp_path, monkeypatch):
    system, commits = Watched(), []
    system.endpoint, system.token = "http://127.0.0.1:9", False
    system.resolve_path = lambda _: SimpleNamespace(repo_id="a/b", repo_type="dataset", revision="v", path_in_repo="in")
    monkeypatch.setattr(fsspec, "url_to_fs", lambda _: (system, str(tmp_path)))
    monkeypatch.setattr("huggingface_hub.HfApi.create_commit", lambda _, __, added, **___: commits.append(added))
    done = local.upload("hf://datasets/a/b@v/in")
    assert ([len(added) for added in commits], commits[-1][0].path_in_repo) == (
        [done.sent_files, 1, 1],
        "in/manifest.json",
    )


def test_credentials_reach_no_message(local, url, tmp_path, cli):
    def before(verb, name):
        if name.endswith(".arrow"):
            raise ConnectionError("refused me:in-the-url with in-the-options at https://host/a?signature=in-a-query")

    secret_url = url.replace("://", "://me:in-the-url@")
    data = sb.Tokens(secret_url, storage_options={"before": before, "client": {"secret": "in-the-options"}})
    loader = sb.Loader(data, sb.Packed(64))
    with pytest.raises(OSError, match="refused") as raised:
        next(iter(loader))
    commands = [cli(command, secret_url, "--json") for command in ("show", "check", "plan")]
    assert [ran.status for ran in commands] == [0, 0, 0]
    shown = [traceback.format_exception(raised.value), data, data.summary(), loader.state_dict(), commands]
    assert "in-the" not in str(shown)
    assert "in-a-query" not in str(shown)


def test_a_loader_needs_room_for_all_that_it_shuffles(local, url, tmp_path):
    size = sum(path.stat().st_size for path in local.path.glob("*.arrow"))
    data = sb.Tokens(url, cache=tmp_path / "cache", cache_limit=f"{size / 1000}kB")
    with pytest.raises(ValueError, match=rf"needs room for [\d,]+ bytes, but cache_limit is {size:,}; a Loader"):
        sb.Loader(data, sb.Packed(64))
    same_batches(data.select(range(100)), local.select(range(100)), sb.Packed(64))


def test_the_cache_makes_room_from_what_nobody_uses_and_from_nothing_else(local, url, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PATIENCE_SECONDS", 0)
    (folder := tmp_path / "cache").mkdir()
    (folder / "mine").write_text("not the cache's")
    limit = 3 * max(path.stat().st_size for path in local.path.glob("*.arrow"))
    for index in range(0, 400, 20):
        data = sb.Tokens(url, cache=folder, cache_limit=limit)
        gc.collect()
        assert data[index]["tokens"].tolist() == local[index]["tokens"].tolist()
        assert 0 < bytes_in(folder) <= limit
    with pytest.raises(OSError, match="all that is in the cache is in use; raise the limit"):
        ids_of(data)
    assert (bytes_in(folder) <= limit, (folder / "mine").exists()) == (True, True)


def test_a_killed_process_leaves_nothing_in_the_way(local, url, tmp_path):
    script = (
        "import os, sys, snugbatch as sb, tests.storage.buckets\n"
        "data = sb.Tokens(sys.argv[1], cache=sys.argv[2]); data[399]; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "data[0]"
    )
    ran = subprocess.run([sys.executable, "-c", script, url, tmp_path / "cache"], cwd=FIXTURES.parent.parent)
    [half] = (tmp_path / "cache").glob("*.partial")
    half.write_bytes(bytes(half.stat().st_size))
    data = sb.Tokens(url, cache=tmp_path / "cache", cache_limit=2 * half.stat().st_size)
    assert (ran.returncode, data[0]["tokens"].tolist()) == (-signal.SIGKILL, local[0]["tokens"].tolist())


def read_every_shard(url, folder, limit):
    """One at a time, so that each may be evicted for the next."""
    for index in range(0, 400, 20):
        sb.Tokens(url, cache=folder, cache_limit=limit)[index]
        gc.collect()


def test_another_process_keeps_its_shards_until_it_is_killed_even_if_its_child_exits(local, url, tmp_path):
    script = (
        "import os, sys, snugbatch as sb, tests.storage.buckets\n"
        "data = sb.Tokens(sys.argv[1], cache=sys.argv[2]); data[0]\n"
        "os.wait() if os.fork() else sys.exit()\n"
        "print(flush=True); input()"
    )
    folder, limit = tmp_path / "cache", 3 * max(path.stat().st_size for path in local.path.glob("*.arrow"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": FIXTURES.parent.parent}
    with subprocess.Popen([sys.executable, "-c", script, url, folder], **pipes) as other:
        assert other.stdout.readline() == b"\n"
        [held] = (path for path in folder.glob("*.whole") if any(local.path.glob(f"*{path.stem}.arrow")))
        read_every_shard(url, folder, limit)
        assert held.exists()
        other.kill()
    read_every_shard(url, folder, limit)
    assert not held.exists()


def test_a_cache_that_was_deleted_is_made_again(local, url, tmp_path):
    data = sb.Tokens(url, cache=tmp_path / "cache")
    data[0]
    shutil.rmtree(tmp_path / "cache")
    assert ids_of(data) == ids_of(local)


def test_a_folder_that_cannot_be_a_cache_is_named(url, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"cannot keep a cache here .* choose another folder with cache=.*file"):
        sb.Tokens(url, cache=tmp_path / "file")[0]


def test_the_commands_take_a_url(local, tmp_path, cli):
    url = f"file://{tmp_path}/bucket"
    sent = cli("upload", local.path, url, "--json").json
    assert f"sent 0 files of 0 bytes, kept {sent['sent_files']}" in cli("upload", local.path, url).out
    assert cli("plan", url, "--pack", 64, "--json").json["steps"] == len(sb.plan(local, sb.Packed(64)))
    assert cli("show", url, "--json").json["store"] == url
    assert "every hash matches" in cli("check", url).out
    missing = next((tmp_path / "bucket").glob("*.arrow"))
    missing.unlink()
    assert f"{missing}: this file of the store is missing" in cli("check", url).err
    index = next((tmp_path / "bucket").glob("index-*"))
    index.write_text(json.dumps({**json.loads(index.read_text()), "files": []}))
    assert "is damaged" in cli("show", url).err


def test_past_many_maps_a_shard_is_mapped_only_while_it_is_used(local, tmp_path, monkeypatch):
    def mapped():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    monkeypatch.setattr(store, "_MOST_MAPPED_ON_OPENING", 3)
    data = sb.Tokens(shutil.copytree(local.path, tmp_path / "copy"))
    excerpt = data._excerpt(np.array([399, 0, 1]))
    assert (mapped(), ids_of(excerpt), mapped()) == (0, ids_of(local.select([399, 0, 1])), 2)
    del excerpt
    assert mapped() == 0
    shutil.rmtree(data.path)
    with pytest.raises(sb.DataError, match="built anew since it was opened"):
        data[0]
