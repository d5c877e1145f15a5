"""What the tests of the Ray engine run inside the sealed process."""

import os
import signal
import subprocess
import sys
from contextlib import chdir
from itertools import count, islice
from unittest import mock

from snugbatch.engines.tasks import run_tasks
from tests.engines import work


def results(*arguments, folder=".", environment=(), **options):
    with chdir(folder), mock.patch.dict(os.environ, environment):
        return list(run_tasks(*arguments, engine="ray", **options))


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


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "snugbatch", *arguments], capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def node_id(*_):
    import ray

    return ray.get_runtime_context().get_node_id()


def kill_own_node():
    """A worker's parent is its node's raylet."""
    os.kill(os.getppid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)
