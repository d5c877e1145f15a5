"""What the tests of the Ray engine run inside the sealed process, and in its workers."""

import os
import signal
import subprocess
import sys
from contextlib import chdir
from functools import partial
from itertools import count, islice
from unittest import mock

import snugbatch as sb
from snugbatch.engines.tasks import run_tasks
from tests.engines import work
from tests.resilience.corpora import CORPORA
from tests.resilience.stalling import around_each_job


def results(*arguments, folder=".", environment=(), **options):
    with chdir(folder), mock.patch.dict(os.environ, environment):
        return list(run_tasks(*arguments, engine="ray", **options))


def refused(reason):
    import ray

    with mock.patch.object(ray, "init", side_effect=ray.exceptions.AuthenticationError(reason)):
        results(work.add, 0, [1])


def ray_is_running():
    import ray

    return ray.is_initialized() or "gcs_server" in subprocess.check_output(["sh", "-c", "cat /proc/*/comm"], text=True)


def tasks_taken_for(wanted):
    taken = count()
    list(islice(run_tasks(work.add, 0, taken, engine="ray"), wanted))
    return next(taken)


def busy_workers_stop_on_closing(folder):
    hanging = run_tasks(work.sign_in_and_hang, folder, range(2), engine="ray")
    next(hanging)
    work.eventually(lambda: work.signed_in(folder))
    hanging.close()
    return work.eventually(lambda: not any(map(work.running, work.signed_in(folder))), 30)


def as_release(release):
    with mock.patch("snugbatch.__version__", release):
        results(work.add, 0, [1])


def shell(script):
    """`snugbatch` in the script is a process that has not joined the cluster."""
    done = subprocess.run(
        ["sh", "-c", script.replace("snugbatch", f"{sys.executable} -m snugbatch")], capture_output=True
    )
    return done.returncode, done.stderr.decode()


def build(kind, inputs, out, meddler=None):
    with around_each_job(partial(meddler or on_both_nodes, _node())):
        CORPORA[kind].build(inputs, out, engine="ray", jobs=None)


def build_tokens(file, out, **options):
    with around_each_job(partial(on_both_nodes, _node())):
        sb.Tokens.build(file, out, engine="ray", **options)


def train(file, **options):
    return sb.Tokenizer.train(file, engine="ray", **options).to_json()


def on_both_nodes(head, run, maker, task):
    """Each node leaves a note, and holds its task until the other has one too."""
    notes = maker.folder.parent
    (notes / f"{_node()}.node").touch()
    work.eventually(lambda: len(list(notes.glob("*.node"))) > 1)
    return run(maker, task)


def kill_a_worker(head, run, maker, task):
    """After its shard is written, so that the task runs twice."""
    finished = run(maker, task)
    if work.first_time(maker.folder.with_name("killed")):
        os.kill(os.getpid(), signal.SIGKILL)
    return finished


def kill_a_node(head, run, maker, task):
    killed = maker.folder.with_name("killed")
    if _node() != head and work.first_time(killed):
        os.kill(os.getppid(), signal.SIGKILL)  # A worker's parent is its node's raylet.
        os.kill(os.getpid(), signal.SIGKILL)
    work.eventually(killed.exists)
    return run(maker, task)


def _node():
    import ray

    return ray.get_runtime_context().get_node_id()
