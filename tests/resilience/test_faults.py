"""A failure, and a sudden death, at each write, sync and rename of a build."""

import errno
import itertools
import os
import shutil

import pytest

from snugbatch.storage.store import find_damage
from tests.resilience import disk
from tests.resilience.corpora import shards, stored_bytes

earlier = pytest.mark.parametrize("earlier", ["none", "old"])


def start(kind, earlier, out):
    return kind.old_store(out) if earlier == "old" else out


def recover(kind, out):
    """Returns which store the fault had left."""
    found = kind.found_in(out)
    assert found == "none" or not find_damage(out)
    finished = {shard.name for shard in shards(out)} & kind.new.files.keys()
    rerun = kind.build_new(out, overwrite=found != "none")
    assert rerun.built.kept_shards == len(finished)
    assert stored_bytes(out) == kind.new.files
    return found


def runs_of(outcomes):
    return [outcome for outcome, _ in itertools.groupby(outcomes)]


@earlier
def test_a_failure_at_each_step_leaves_a_whole_store_or_none(kind, earlier, tmp_path):
    outcomes = []
    for failing in itertools.count():
        out, steps = start(kind, earlier, tmp_path / str(failing)), itertools.count()

        def fail(*_, steps=steps, failing=failing):
            if next(steps) == failing:
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        try:
            with disk.watched(fail):
                kind.build_new(out, overwrite=True)
        except OSError as error:
            assert error.errno == errno.EIO
            assert str(tmp_path) in error.filename
        else:
            assert next(steps) == failing, "the failure was swallowed"
            break
        assert not list(out.glob(".*"))
        outcomes.append(recover(kind, out))
    assert runs_of(outcomes) == [earlier, "new"]


@earlier
def test_death_at_each_step_leaves_a_whole_store_or_none(kind, earlier, tmp_path):
    """A copy of the folder at that moment is what `kill -9` leaves: nothing gets tidied."""
    out, remains = start(kind, earlier, tmp_path / "store"), []
    with disk.watched(lambda *_: remains.append(shutil.copytree(out, tmp_path / str(len(remains))))):
        kind.build_new(out, overwrite=True)
    assert runs_of(recover(kind, folder) for folder in remains) == [earlier, "new"]


def test_nothing_is_named_before_it_is_synced_so_a_power_cut_is_safe_too(kind, tmp_path):
    out, steps = tmp_path / "store", []
    with disk.watched(lambda *step: steps.append(step)):
        kind.build_new(out)
    renames = [(number, *paths) for number, (operation, *paths) in enumerate(steps) if operation == "rename"]
    assert {target for *_, target in renames} == set(out.iterdir())
    assert all(steps[number - 1] == ("sync", source) for number, source, _ in renames)
    (last_but_one, *_), (last, _, published) = renames[-2:]
    assert published.name == "manifest.json"
    assert ("sync", out) in steps[last_but_one:last]
    assert steps[last + 1 :] == [("sync", out)]
    assert ("sync", tmp_path) in steps


def test_a_file_system_that_cannot_sync_a_folder_still_takes_a_store(tokens, tmp_path):
    def refuse(operation, path, *_):
        if operation == "sync" and path.is_dir():
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    with disk.watched(refuse):
        tokens.build_new(tmp_path)
    assert stored_bytes(tmp_path) == tokens.new.files
