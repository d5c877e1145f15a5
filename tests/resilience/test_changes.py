"""Inputs that change between builds, or during one."""

import json
import os
import re
import shutil
from functools import partial

import pytest
from PIL import Image

import snugbatch as sb
from snugbatch.inputs.text_files import TextChunk
from tests.resilience import disk
from tests.resilience.corpora import NEW, OLD, shards, stored_bytes
from tests.resilience.stalling import around_each_job


@pytest.fixture
def built(kind, tmp_path):
    """The old edition, in a folder that the test may edit, and its store."""
    inputs = kind.corpus.write(tmp_path / "inputs", OLD)
    return inputs, kind.corpus.build(inputs, tmp_path / "store").path


def test_a_rerun_writes_nothing(kind, built):
    steps = []
    with disk.watched(lambda *step: steps.append(step)):
        assert kind.corpus.build(*built).built.unchanged
    assert not steps


def test_the_same_content_at_another_time_is_no_change(kind, built):
    inputs, out = built
    kind.corpus.write(inputs, OLD)
    assert kind.corpus.build(inputs, out).built.unchanged
    assert stored_bytes(out) == kind.old.files


def test_a_change_is_named_and_overwrite_makes_only_the_shards_that_it_touches(kind, built):
    inputs, out = built
    kind.corpus.write(inputs, NEW)
    with pytest.raises(sb.DataError, match=f"(?s){kind.corpus.changing_input}: this input changed.*overwrite=True"):
        kind.corpus.build(inputs, out)
    assert stored_bytes(out) == kind.old.files

    before = {shard.name: shard.stat().st_ino for shard in shards(out)}
    summary = kind.corpus.build(inputs, out, overwrite=True).built
    untouched = [shard for shard in shards(out) if before.get(shard.name) == shard.stat().st_ino]
    assert summary.kept_shards == len(untouched) > 0
    assert stored_bytes(out) == kind.new.files


def test_only_an_added_or_changed_file_is_read_again(tmp_path):
    def build():
        options = {"tokenizer": "bytes", "shard_bytes": 20, "overwrite": True}  # Smaller files would share a shard.
        summary = sb.Tokens.build(tmp_path / "in", tmp_path / "store", **options).built
        return summary.kept_shards, summary.new_shards

    (tmp_path / "in").mkdir()
    for name in "bcd":
        (tmp_path / "in" / f"{name}.txt").write_text(name * 15)
    assert build() == (0, 3)
    (tmp_path / "in/a.txt").write_text("first in order")
    assert build() == (3, 1)
    (tmp_path / "in/c.txt").write_text("changed in place")
    assert build() == (3, 1)
    (tmp_path / "in/b.txt").unlink()
    assert build() == (3, 0)
    assert len(shards(tmp_path / "store")) == 3


def test_an_edit_that_keeps_size_and_time_is_noticed(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("one")
    was = path.stat()
    sb.Tokens.build(path, tmp_path / "store", tokenizer="bytes")
    path.write_text("two")
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))
    with pytest.raises(sb.DataError, match=r"a\.txt: this input changed"):
        sb.Tokens.build(path, tmp_path / "store", tokenizer="bytes")


EDITS = {
    "grows": lambda path: path.write_bytes(path.read_bytes() * 2),
    "shrinks": lambda path: path.write_bytes(path.read_bytes()[:5]),
    "vanishes": lambda path: path.unlink(),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("moment", ["before it is read", "after it is read"])
def test_an_input_that_changes_during_the_build_is_named(kind, edit, moment, tmp_path):
    inputs, out = kind.corpus.write(tmp_path / "inputs", NEW), tmp_path / "store"
    # A line's image is not looked at before it is read, so until then a change to it is none during the build.
    name = "labels.txt" if (kind.name, moment) == ("lines", "before it is read") else kind.corpus.changing_input
    path, pending = inputs / name, [EDITS[edit]]

    def meddle(run, maker, job):
        if pending and moment == "before it is read":
            pending.pop()(path)
        finished = run(maker, job)
        if pending and len(shards(out)) == len(shards(kind.new.store)):
            pending.pop()(path)
        return finished

    named = f"{re.escape(str(path))}: changed while the build was reading it"
    with around_each_job(meddle), pytest.raises(sb.DataError, match=named):
        kind.corpus.build(inputs, out, skip_bad=True)
    assert kind.found_in(out) == "none"
    kind.corpus.build(kind.corpus.write(inputs, NEW), out)
    assert stored_bytes(out) == kind.new.files


def test_a_shard_of_new_content_is_not_kept_under_the_key_of_the_old(tmp_path, monkeypatch):
    path, real = tmp_path / "a.txt", TextChunk.read
    path.write_text("one")
    with monkeypatch.context() as patch:
        patch.setattr(TextChunk, "read", lambda *arguments: path.write_text("three") and real(*arguments))
        with pytest.raises(sb.DataError, match="changed while"):
            sb.Tokens.build(path, tmp_path / "store", tokenizer="bytes")
    path.write_text("one")
    assert bytes(sb.Tokens.build(path, tmp_path / "store", tokenizer="bytes")[0]["tokens"].tolist()) == b"one"


def test_overwrite_leaves_the_files_of_others(tokens, tmp_path):
    out = tokens.old_store(tmp_path / "store")
    like_ours = (f"run_config-{'0a' * 16}.json", f"{'0a' * 16}-{'1b' * 16}.arrow")
    theirs = dict.fromkeys(("notes.txt", "table.arrow", "config.json", ".hidden.tmp", *like_ours), b"mine")
    for name, content in theirs.items():
        (out / name).write_bytes(content)
    tokens.build_new(out, overwrite=True)
    assert stored_bytes(out) == {**tokens.new.files, **theirs}


@pytest.mark.parametrize("name", ["manifest.json", "sources.json", "problems.jsonl"])
def test_overwrite_does_not_replace_a_stranger_that_has_one_of_our_names(tokens, name, tmp_path):
    (tmp_path / name).write_text(json.dumps({"name": "an extension"}))
    with pytest.raises(sb.DataError, match=f"{name}: .*choose another folder"):
        tokens.build_new(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_copied_store_is_up_to_date_for_copied_inputs(kind, tmp_path):
    inputs = shutil.copytree(kind.old.inputs, tmp_path / "inputs")
    assert kind.corpus.build(inputs, kind.old_store(tmp_path / "store")).built.unchanged


def test_a_store_that_has_lost_its_sources_is_up_to_date(tmp_path):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (16, 16)).save(tmp_path / "in/a.jpg")
    (tmp_path / "in/a.jpg.txt").write_text("a cat")
    sb.Images.build(tmp_path / "in", tmp_path / "store")
    (tmp_path / "store/sources.json").unlink()
    data = sb.Images.build(tmp_path / "in", tmp_path / "store")
    assert (data.built.unchanged, data[0]["caption"]) == (True, "a cat")


class Attachment(sb.Field):
    takes_paths = True

    def encode(self, value):
        return value.read_bytes()


def write_files(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def attachments(inputs, out, **options):
    return [sample["file"] for sample in sb.Records.build(inputs, out, fields={"file": Attachment()}, **options)]


NAMES_A_FILE = '{"file": "x.wav"}\n'


def test_a_change_to_a_file_that_a_users_field_reads_is_noticed(tmp_path):
    write_files(tmp_path, {"a.jsonl": NAMES_A_FILE, "files/x.wav": "one"})
    build = partial(attachments, tmp_path / "a.jsonl", tmp_path / "store", root=tmp_path / "files")
    assert build() == [b"one"]
    write_files(tmp_path, {"files/x.wav": "two"})
    with pytest.raises(sb.DataError, match=r"x\.wav: this input changed since"):
        build()
    assert build(overwrite=True) == [b"two"]


def test_a_root_is_a_change_even_where_the_stored_paths_already_start(tmp_path):
    inputs, out = [tmp_path / "a.jsonl", tmp_path / "sub/b.jsonl"], tmp_path / "store"
    write_files(tmp_path, {"a.jsonl": NAMES_A_FILE, "x.wav": "top", "sub/b.jsonl": NAMES_A_FILE, "sub/x.wav": "sub"})
    assert attachments(inputs, out) == [b"top", b"sub"]
    with pytest.raises(sb.DataError, match="overwrite=True"):
        attachments(inputs, out, root=tmp_path)
    assert attachments(inputs, out, root=tmp_path, overwrite=True) == [b"top", b"top"]


@pytest.mark.filterwarnings("ignore:.*passed over")
def test_no_shard_is_kept_whose_paths_started_at_another_folder(tmp_path):
    """A new input further up moves the start of all stored paths, and a file there has the same name and content."""
    build = partial(attachments, tmp_path / "in", tmp_path / "store", shard_bytes=1, overwrite=True)
    write_files(tmp_path / "in", {"sub/b.jsonl": NAMES_A_FILE, "sub/x.wav": "old"})
    assert build() == [b"old"]
    write_files(tmp_path / "in", {"a.jsonl": NAMES_A_FILE, "x.wav": "old", "sub/x.wav": "new"})
    assert build() == [b"old", b"new"]


def test_no_shard_is_kept_when_the_learnt_vocabulary_changes(tmp_path):
    def build(out):
        return sb.Pairs.build(tmp_path / "a.tsv", None, tmp_path / out, shard_bytes=1, overwrite=True)

    write_files(tmp_path, {"a.tsv": "source\ttarget\na b\tx\n"})
    build("store")
    write_files(tmp_path, {"a.tsv": "source\ttarget\na b\tx\nb c c c\tx\n"})
    assert stored_bytes(build("store").path) == stored_bytes(build("fresh").path)
