"""The Ray engine, on a real cluster of two nodes. One file, so that it starts once; the last test loses a node."""

import os
import sys
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import snugbatch as sb
from benchmarks import offline_ray
from snugbatch.core.extras import MissingExtraError
from snugbatch.core.problems import DataError, DataWarning
from snugbatch.engines.cluster import connect
from snugbatch.engines.tasks import run_tasks
from tests.engines import remote, work
from tests.resilience.corpora import CORPORA, NEW, shards, stored_bytes


def sealed():
    pytest.importorskip("ray")
    try:
        with offline_ray.sealed_process() as call:
            yield call
    except offline_ray.NoNamespaceError as error:
        pytest.skip(str(error))


without_ray = pytest.fixture(sealed, name="without_ray")


@pytest.fixture(scope="module")
def on_ray():
    for call in sealed():
        call(offline_ray.start_head)
        call(offline_ray.add_node)
        yield call


def test_ray_is_told_before_its_import_not_to_upload_the_folder_of_uv_run(monkeypatch):
    def imported(*args, **options):
        raise ImportError(os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"])

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("snugbatch.engines.cluster.require", imported)
    with pytest.raises(ImportError, match=r"^0$"):
        connect()


def test_without_the_extra_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MissingExtraError, match=r'pip install "snugbatch\[ray\]"'):
        run_tasks(work.add, 0, [1], engine="ray")


def test_without_a_cluster_it_says_how_to_start_one_and_starts_none(without_ray):
    for environment in ({}, {"RAY_ADDRESS": "local"}):
        with pytest.raises(ConnectionError, match=r"no Ray cluster is running.*`ray start --head`"):
            without_ray(remote.results, work.add, 0, [1], environment=environment)
    assert not without_ray(remote.ray_is_running)
    with pytest.raises(Exception, match="the token is wrong"):
        without_ray(remote.refused, "the token is wrong")


def test_results_keep_the_order_of_the_tasks(on_ray):
    seconds = [0.3, 0, 0.1, *[0] * 40]
    assert on_ray(remote.results, work.sleep, None, seconds) == seconds


def test_workers_have_one_thread_and_our_folder(on_ray, tmp_path):
    (tmp_path / "here.txt").write_text("found")
    [(_, *seen)] = on_ray(remote.results, work.surroundings, None, ["here.txt"], folder=tmp_path)
    assert seen == ["false", "found"]


def test_jobs_bounds_the_tasks_that_run_at_once(on_ray):
    spans = on_ray(remote.results, work.span, None, [0.1] * 4, jobs=1)
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))


def test_endless_tasks_are_read_only_a_little_ahead(on_ray):
    assert on_ray(remote.tasks_taken_for, 20) <= 20 + 32


def test_warnings_and_errors_arrive_as_they_were_raised(on_ray):
    with pytest.warns(DataWarning, match="take care"), pytest.raises(DataError, match=r"corpus\.txt:7: is wrong"):
        on_ray(remote.results, work.misbehave, None, ["warn", "bad data"])


def test_a_node_with_another_release_is_refused(on_ray):
    with pytest.raises(ChildProcessError, match=r"Ray node .* has snugbatch .*; install snugbatch 0\.0\.1 on every"):
        on_ray(remote.as_release, "0.0.1")


def built_here(kind, folder):
    inputs = CORPORA[kind].write(folder / "inputs", NEW)
    return inputs, stored_bytes(CORPORA[kind].build(inputs, folder / "local").path)


@pytest.mark.parametrize("kind", CORPORA)
def test_two_nodes_give_the_same_bytes_as_one_job(on_ray, kind, tmp_path):
    inputs, expected = built_here(kind, tmp_path)
    on_ray(remote.build, kind, inputs, tmp_path / "store")
    assert stored_bytes(tmp_path / "store") == expected
    assert len(list(tmp_path.glob("*.node"))) == 2


@pytest.mark.parametrize("name", ["corpus.txt", "corpus.parquet"])
def test_one_file_is_shared_among_the_nodes(on_ray, name, tmp_path):
    lines, file = [f"this is line {number}" for number in range(400)], tmp_path / name
    if name.endswith(".txt"):
        file.write_text("\n".join(lines))
    else:
        pq.write_table(pa.table({"text": lines}), file, row_group_size=50)
    options = {"tokenizer": "bytes", "shard_bytes": 1000}
    on_ray(remote.build_tokens, file, tmp_path / "store", **options)
    assert stored_bytes(tmp_path / "store") == stored_bytes(sb.Tokens.build(file, tmp_path / "local", **options).path)
    assert len(shards(tmp_path / "store")) > 4
    assert len(list(tmp_path.glob("*.node"))) == 2


def test_words_counted_on_ray_train_the_same_tokenizer(on_ray, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(" ".join(f"{name}{number * number}" for number in range(200)))
    assert on_ray(remote.train, tmp_path, vocab_size=350) == sb.Tokenizer.train(tmp_path, vocab_size=350).to_json()


def test_the_command_joins_the_cluster_and_names_what_a_node_cannot_see(on_ray, tmp_path):
    """Input and store are on a disk that only the command has mounted, over a folder that the nodes do see."""
    script = f"mount -t tmpfs tmpfs {tmp_path}; cd {tmp_path}; echo [1] > ids.jsonl; snugbatch build tokens ids.jsonl"
    (tmp_path / "store").mkdir()
    status, message = on_ray(remote.shell, f"unshare --mount sh -c '{script} -o store --engine ray'")
    assert status == 1
    assert f"error: {tmp_path}/store/" in message
    assert "cannot see this, or has another file of that name" in message
    assert "a file system that every node mounts at the same path" in message


def test_closing_stops_busy_workers(on_ray, tmp_path):
    assert on_ray(remote.busy_workers_stop_on_closing, tmp_path)


def test_a_task_that_kills_every_worker_ends_in_an_error(on_ray):
    with pytest.raises(ChildProcessError, match="Ray could not finish a task in 4 tries"):
        on_ray(remote.results, work.misbehave, None, ["die"])


@pytest.mark.parametrize("loss", [remote.kill_a_worker, remote.kill_a_node])
def test_a_build_outlives_a_loss_with_the_same_bytes(on_ray, loss, tmp_path):
    inputs, expected = built_here("tokens", tmp_path)
    on_ray(remote.build, "tokens", inputs, tmp_path / "store", loss)
    assert (tmp_path / "killed").exists()
    assert stored_bytes(tmp_path / "store") == expected
