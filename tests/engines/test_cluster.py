"""The Ray engine, on a real cluster of two nodes. One file, so that it starts once."""

import sys
from itertools import pairwise

import pytest

from benchmarks import offline_ray
from snugbatch.core.extras import MissingExtraError
from snugbatch.core.problems import DataError, DataWarning
from snugbatch.engines.tasks import run_tasks
from tests.engines import remote, work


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


def test_without_the_extra_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MissingExtraError, match=r'pip install "snugbatch\[ray\]"'):
        run_tasks(work.add, 0, [1], engine="ray")


def test_without_a_cluster_it_says_how_to_start_one_and_starts_none(without_ray):
    for environment in ({}, {"RAY_ADDRESS": "local"}):
        with pytest.raises(ConnectionError, match=r"no Ray cluster is running.*`ray start --head`"):
            without_ray(remote.results, work.add, 0, [1], environment=environment)
    assert not without_ray(remote.ray_is_running)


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


def test_closing_stops_busy_workers(on_ray, tmp_path):
    assert on_ray(remote.busy_workers_stop_on_closing, tmp_path)


def test_a_task_that_kills_every_worker_ends_in_an_error(on_ray):
    with pytest.raises(ChildProcessError, match="Ray could not finish a task in 4 tries"):
        on_ray(remote.results, work.misbehave, None, ["die"])
