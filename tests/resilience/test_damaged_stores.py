"""Damage to a store ends in an error that names the file, never in a crash."""

import json
import re
import shutil
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import snugbatch as sb
from snugbatch.storage.store import find_damage
from tests.resilience.corpora import shards, stored_bytes
from tests.resilience.damage import edited, forge_manifest, mangled, overwritten, try_seeds


@pytest.fixture
def store(kind, tmp_path):
    return kind.old_store(tmp_path / "store")


@contextmanager
def holding(path, content):
    """Each version is a new file, since a dataset of an earlier trial may still map the old one."""
    sound = path.read_bytes()
    path.unlink()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.unlink()
        path.write_bytes(sound)


def use_in_every_way(kind, store):
    """Each use stands alone, so that one which refuses the store does not shield the next."""
    uses = [
        kind.corpus.epoch,
        list,
        lambda data: [data.describe(index) for index in range(len(data))],
        lambda data: (data.summary(), data.problems),
        lambda data: data.export(store.with_name("exported.jsonl"), overwrite=True),
    ]
    for use in uses:
        with suppress(sb.DataError):
            use(kind.corpus.open_with_draws(store))


def test_a_damaged_manifest_is_refused_or_means_the_same(kind, store):
    path = store / "manifest.json"
    sound = path.read_bytes()

    def trial(rng):
        content = rng.choice([mangled(sound, rng), json.dumps(edited(json.loads(sound), rng)).encode()])
        with holding(path, content):
            try:
                assert kind.old.is_in(store, kind.corpus)
            except sb.DataError as error:
                assert "manifest.json" in str(error)

    try_seeds(trial, quick=100)


def test_a_manifest_that_vouches_for_wrong_shards_does_no_harm(kind, store):
    path = store / "manifest.json"

    def trial(rng):
        with holding(path, path.read_bytes()):
            with forge_manifest(store) as manifest:
                manifest["shards"] = edited(manifest["shards"], rng)
            use_in_every_way(kind, store)

    try_seeds(trial, quick=30)


def test_damage_within_a_file_is_found_by_its_hash_and_does_no_harm_meanwhile(kind, store):
    sizes = sb.open_store(kind.old.store).sizes().tolist()

    def trial(rng):
        path = rng.choice(sorted(store.glob("*-*")))
        with holding(path, overwritten(path.read_bytes(), rng)):
            assert [problem.file for problem in find_damage(store)] == [str(path)]
            with suppress(sb.DataError):
                assert sb.open_store(store).sizes().tolist() == sizes
            use_in_every_way(kind, store)

    try_seeds(trial, quick=60)


def test_damaged_sources_cost_no_more_than_a_look_at_the_inputs(kind, store):
    path = store / "sources.json"
    sound = path.read_bytes()

    def trial(rng):
        with holding(path, rng.choice([mangled(sound, rng), json.dumps(edited(json.loads(sound), rng)).encode()])):
            use_in_every_way(kind, store)
            assert kind.corpus.build(kind.old.inputs, store).built.unchanged

    try_seeds(trial, quick=8)


def test_check_names_each_fault_and_overwrite_mends_just_those(kind, store, cli):
    missing, short, flipped, *sound = shards(store)
    missing.unlink()
    short.write_bytes(short.read_bytes()[:-1])
    flipped.write_bytes(flipped.read_bytes()[::-1])

    with pytest.raises(sb.DataError) as caught:
        sb.open_store(store)
    assert {problem.file for problem in caught.value.problems} == {str(missing), str(short)}
    checked = cli("check", store)
    assert checked.status == 1
    assert f"{missing}: this file of the store is missing" in checked.err
    assert f"{short}: is damaged: its size" in checked.err
    assert f"{flipped}: is damaged: its content" in checked.err
    assert not any(shard.name in checked.err for shard in sound)

    assert kind.corpus.build(kind.old.inputs, store, overwrite=True).built.new_shards == 3
    assert stored_bytes(store) == kind.old.files


@pytest.mark.parametrize("prefix", ["../", "{outside}/", "./", "..\\"])
def test_a_manifest_cannot_point_outside_its_folder(tokens, prefix, tmp_path):
    store = tokens.old_store(tmp_path / "store")
    with forge_manifest(store) as manifest:
        entry = manifest["shards"][0]
        outside = shutil.copy(store / entry["file"], tmp_path / entry["file"])
        entry["file"] = prefix.format(outside=tmp_path) + entry["file"]
    for use in (sb.open_store, find_damage):
        with pytest.raises(sb.DataError, match="is not the name of a file inside the store's folder"):
            use(store)
    tokens.build_new(store, overwrite=True)
    assert outside.exists()


def test_a_store_of_a_newer_format_is_neither_read_nor_replaced(tokens, tmp_path):
    store = tokens.old_store(tmp_path / "store")
    manifest = json.loads((store / "manifest.json").read_bytes())
    (store / "manifest.json").write_text(json.dumps({**manifest, "format_version": 99}))
    for use in (sb.open_store, lambda out: tokens.build_new(out, overwrite=True)):
        with pytest.raises(sb.DataError, match=r"format version 99.*upgrade snugbatch"):
            use(store)


@pytest.mark.parametrize(
    ("name", "text", "damaged"), [("lines", b"line 5", b"lije 5"), ("images", rb'5\.png(?!")', b"\0.png")]
)
def test_a_damaged_label_or_path_is_blamed_on_its_shard(kinds, name, text, damaged, tmp_path):
    """In its column. A line's batches hold ids, so only its samples meet the label."""
    store = kinds[name].old_store(tmp_path / "store")
    [shard] = [shard for shard in shards(store) if re.search(text, shard.read_bytes())]
    shard.write_bytes(re.sub(text, damaged, shard.read_bytes()))
    with pytest.raises(sb.DataError, match=f"{shard.name}: this shard is damaged .*does not match its checksum"):
        (list if name == "lines" else kinds[name].corpus.epoch)(sb.open_store(store))


def test_offsets_that_pass_every_checksum_are_still_not_followed_out_of_bounds(tmp_path, monkeypatch):
    columns = {"tokens": sb.Ragged(np.zeros(4, np.uint8), np.array([0, 1 << 30, 4]))}
    seal = sb.fields.Text.seal_columns
    monkeypatch.setattr(sb.fields.Text, "seal_columns", lambda *arguments: seal(*arguments) | columns)
    data = sb.Tokens.build([[1, 2], [3, 4]], tmp_path)
    for index in range(2):
        with pytest.raises(ValueError, match=f"sample {index} has no .*tokens 0 to"):
            data[index]
