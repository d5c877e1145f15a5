import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from itertools import count, islice
from pathlib import Path

import pytest

from snugbatch.core.problems import DataError, DataWarning
from snugbatch.engines import local, tasks
from snugbatch.engines.outcomes import Outcome
from snugbatch.engines.tasks import run_tasks, worker_count
from tests.engines import work

ROOT = Path(__file__).parents[2]


def test_results_keep_the_order_of_the_tasks():
    seconds = [0.3, 0, 0.1, *[0] * 100]
    assert list(run_tasks(work.sleep, None, seconds, jobs=2)) == seconds


def test_workers_are_other_processes_with_one_thread_and_our_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("here.txt").write_text("found")
    pids, parallelism, texts = map(set, zip(*run_tasks(work.surroundings, None, ["here.txt"] * 9, jobs=2), strict=True))
    assert len(pids) <= 2
    assert os.getpid() not in pids
    assert not any(map(work.running, pids))
    assert (parallelism, texts) == ({"false"}, {"found"})


@pytest.mark.parametrize(
    ("number", "options"), [(3, {"jobs": 1}), (1, {"jobs": 4}), (3, {"jobs": 4, "input_bytes": 9})]
)
def test_little_work_stays_in_this_process(number, options):
    results = list(run_tasks(work.surroundings, None, [__file__] * number, **options))
    assert [pid for pid, *_ in results] == [os.getpid()] * number


@pytest.mark.parametrize(
    ("jobs", "input_bytes", "on_threads"), [(2, None, True), (64, 1 << 30, True), (9, 1 << 40, False)]
)
def test_compiled_work_runs_on_threads_unless_there_is_much_for_many(jobs, input_bytes, on_threads):
    results = run_tasks(work.surroundings, None, [__file__] * 2, jobs=jobs, input_bytes=input_bytes, compiled=True)
    assert {pid == os.getpid() for pid, *_ in results} == {on_threads}


def test_threads_work_side_by_side_and_none_outlasts_an_error():
    both, finished = threading.Barrier(2, timeout=60), []

    def meet(_, task):
        both.wait()
        finished.append(work.sleep(None, 0.1 / task))

    with pytest.raises(ZeroDivisionError):
        list(run_tasks(meet, None, [0, 1], jobs=2, compiled=True))
    assert finished == [0.1]


def test_no_tasks_give_no_results():
    assert list(run_tasks(work.add, 0, [], jobs=2)) == []


def test_endless_tasks_are_read_only_a_little_ahead():
    taken = count()
    results = run_tasks(work.add, 100, taken, jobs=2)
    assert list(islice(results, 50)) == list(range(100, 150))
    results.close()
    assert next(taken) <= 50 + 32


def test_a_slow_task_holds_back_a_bounded_number_of_results():
    class StuckOnFirst(Future):
        def result(self, timeout=None):
            return Outcome(len(submitted), None, "", [])

    def submit(task):
        submitted.append(task)
        future = Future() if task else StuckOnFirst()
        if task:
            future.set_result(Outcome(None, None, "", []))
        return future

    submitted = []
    assert next(tasks._in_order(submit, range(10_000), 4)) == 32


def test_warnings_and_errors_arrive_in_turn_and_output_does_not(capfd):
    results = run_tasks(work.misbehave, None, ["print", "warn", "bad data", "fine"], jobs=2)
    assert next(results) == "print"
    with pytest.warns(DataWarning, match="take care"):
        assert next(results) == "warn"
    with pytest.raises(DataError, match=r"corpus\.txt:7: is wrong") as caught:
        next(results)
    assert caught.value.problems[0].line == 7
    assert "in misbehave" in str(caught.value.__cause__)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("unpicklable", RuntimeError, "PickyError: 1 and 2"),
        ("die", ChildProcessError, "died twice on the same task: .* memory; try fewer jobs"),
        ("exit", ChildProcessError, "exit status 3; try fewer jobs, or one job"),
        ("die while answering", ChildProcessError, "died twice on the same task: it was killed"),
    ],
)
def test_a_task_that_cannot_answer_is_explained(how, error, message):
    with pytest.raises(error, match=message):
        list(run_tasks(work.misbehave, None, [how, "fine"], jobs=2))


def test_the_task_of_a_killed_worker_runs_again(tmp_path):
    assert list(run_tasks(work.die_once, tmp_path, range(6), jobs=2)) == list(range(6))
    assert (tmp_path / "died").exists()


def test_closing_stops_busy_workers(tmp_path):
    results = run_tasks(work.sign_in_and_hang, tmp_path, range(3), jobs=2)
    next(results)
    assert work.eventually(lambda: len(work.signed_in(tmp_path)) == 2)
    results.close()
    assert not any(map(work.running, work.signed_in(tmp_path)))


def test_a_script_needs_no_main_guard_and_its_workers_die_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from pathlib import Path\n"
        "from snugbatch.engines.tasks import run_tasks\n"
        "from tests.engines import work\n"
        "print('started', flush=True)\n"
        "list(run_tasks(work.sign_in_and_hang, Path(__file__).parent, [1, 2], jobs=2))\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env={"PYTHONPATH": ROOT}) as parent:
        both_started = work.eventually(lambda: len(work.signed_in(tmp_path)) == 2)
        parent.kill()
        assert both_started
        assert parent.stdout.read() == b"started\n"
    assert work.eventually(lambda: not any(map(work.running, work.signed_in(tmp_path))), 30)


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("250000 100000", 3), ("50000 100000", 1), (None, 8)])
def test_the_default_job_count_respects_a_container(quota, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(local, "_CPU_QUOTA", tmp_path / "cpu.max")
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    assert worker_count("local", None) == cores


@pytest.mark.parametrize(
    ("engine", "jobs", "error", "message"),
    [
        ("spark", 1, ValueError, "engine must be one of 'local', 'ray', not 'spark'"),
        ("local", 0, ValueError, "jobs must be at least 1, not 0"),
        ("local", 1.5, TypeError, "jobs must be a whole number"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(engine, jobs, error, message):
    with pytest.raises(error, match=message):
        run_tasks(work.add, 0, [], engine=engine, jobs=jobs)
