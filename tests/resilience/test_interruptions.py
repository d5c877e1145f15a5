"""Builds that are killed, interrupted, or not alone."""

import json
import os
import pickle
import signal
from unittest import mock

import numpy as np
import pytest

import snugbatch as sb
from snugbatch.engines import tasks
from snugbatch.storage import store as store_module
from tests.engines import work
from tests.resilience.corpora import shards, stored_bytes
from tests.resilience.stalling import stalled_build


def test_a_killed_build_keeps_others_out_until_it_dies_and_its_work_is_kept(kind, tmp_path):
    out = kind.old_store(tmp_path / "store")
    with stalled_build(kind, out, jobs=1) as process:
        with pytest.raises(BlockingIOError, match="another build is writing into this folder"):
            kind.build_new(out, overwrite=True)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert kind.found_in(out) == "old"
    finished = {shard.name for shard in shards(out)} & kind.new.files.keys()
    assert finished - kind.old.files.keys()
    assert kind.build_new(out, overwrite=True).built.kept_shards == len(finished)
    assert stored_bytes(out) == kind.new.files


def test_the_workers_of_a_killed_build_die_and_its_remains_are_no_store(tokens, tmp_path, cli):
    out = tmp_path / "store"
    with stalled_build(tokens, out, jobs=2) as process:
        process.kill()
    assert work.eventually(lambda: not any(map(work.running, work.signed_in(tmp_path))), 30)
    with pytest.raises(sb.DataError, match="its build did not finish; run the build again"):
        sb.open_store(out)
    finished = len(shards(out))
    rerun = cli("build", "tokens", tokens.new.inputs, "-o", out, "--tokenizer", "bytes", "--shard-bytes", 300)
    assert f"Kept {finished} finished shard" in rerun.err
    assert stored_bytes(out) == tokens.new.files


@pytest.mark.parametrize("jobs", [1, 2])
def test_ctrl_c_does_not_wait_for_the_work_in_hand(tokens, jobs, tmp_path):
    out = tmp_path / "store"
    with stalled_build(tokens, out, jobs) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == 130
    assert not any(map(work.running, work.signed_in(tmp_path)))
    assert set(out.iterdir()) == set(shards(out)) != set()


def test_a_reader_keeps_its_store_through_an_overwrite(kind, tmp_path):
    out = kind.old_store(tmp_path / "store")
    untouched, pickled = sb.open_store(out), pickle.dumps(sb.open_store(out))
    kind.build_new(out, overwrite=True)
    assert stored_bytes(out) == kind.new.files
    assert kind.corpus.epoch(untouched) == kind.old.epoch
    with pytest.raises(sb.DataError, match="built anew after this dataset was opened; open it again"):
        pickle.loads(pickled)


def test_a_store_that_is_replaced_while_it_opens_is_opened_as_the_new_one(tokens, tmp_path, monkeypatch):
    out = tokens.old_store(tmp_path / "store")

    def overwrite_first(path):
        monkeypatch.undo()
        tokens.build_new(out, overwrite=True)
        return store_module.map_file(path)

    monkeypatch.setattr(store_module, "map_file", overwrite_first)
    assert sb.open_store(out).fingerprint == tokens.new.fingerprint


def test_two_jobs_give_the_same_bytes_as_one(kind, tmp_path):
    assert kind.build_new(tmp_path, jobs=2).built.new_shards > 2
    assert stored_bytes(tmp_path) == kind.new.files


@pytest.mark.parametrize(
    ("fields", "pool"), [(["text"], "ThreadPool"), (["prompt", "completion"], "ProcessPool")], ids=["text", "prompts"]
)
def test_only_records_that_kernels_read_go_to_threads_and_the_bytes_are_the_same(fields, pool, tmp_path, monkeypatch):
    texts = [" ".join(f"word{number * step % 977}" for step in range(60)) for number in range(700)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(dict.fromkeys(fields, text)) + "\n" for text in texts))
    options = {"tokenizer": sb.Tokenizer.train(texts=texts, vocab_size=400), "shard_bytes": 1 << 14}
    expected = stored_bytes(sb.Tokens.build(tmp_path / "in.jsonl", tmp_path / "one", jobs=1, **options).path)
    monkeypatch.setattr(tasks, "SMALL_INPUT_BYTES", 0)
    monkeypatch.setattr("snugbatch.building.tasks.SMALL_INPUT_BYTES", 0)
    with mock.patch.object(tasks, pool, wraps=tasks.ThreadPool) as used:
        data = sb.Tokens.build(tmp_path / "in.jsonl", tmp_path / "four", jobs=4, **options)
    assert used.call_count == 1
    assert stored_bytes(data.path) == expected


def test_ctrl_c_while_sound_is_decoded_never_blames_the_clip(tmp_path):
    """The clip is decoded again and again until a real signal comes, so that it comes within the decoder."""
    soundfile = pytest.importorskip("soundfile")
    soundfile.write(tmp_path / "a.flac", np.random.default_rng(0).uniform(-1, 1, 160_000), 16_000)
    options = {"fields": {"audio": sb.fields.Audio(sample_rate=16_000)}, "root": tmp_path, "jobs": 1}
    records = [{"audio": "a.flac"}, {"audio": {"bytes": (tmp_path / "a.flac").read_bytes()}}]
    real_read = soundfile.SoundFile.read

    def read_until_interrupted(*arguments, **named):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
        for _ in range(200):
            arguments[0].seek(0)
            frames = real_read(*arguments, **named)
        return frames

    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for record in records * 5:
            with (
                mock.patch.object(soundfile.SoundFile, "read", read_until_interrupted),
                pytest.raises(KeyboardInterrupt),
            ):
                sb.Records.build([record], tmp_path / "store", **options)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    data = sb.Records.build(records[:1], tmp_path / "store", **options)
    assert (len(data), data.problems) == (1, [])
