"""Worker processes, for both builds and the loader.

Each worker has a pipe of its own, which closes when it dies. The workers of `ProcessPoolExecutor` and of loky share
one, so their parent waits for ever for the rest of a result if a worker is killed while sending it.
"""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn, TypeAlias

from snugbatch.engines.outcomes import ONE_THREAD, Outcome, outcome_of, pack, unpack

Work: TypeAlias = Callable[[Any], Any]

_POLL_SECONDS = 0.5
_EXIT_SECONDS = 5


class WorkerDiedError(ChildProcessError):
    """A worker ended before it answered. The text says how."""


class Workers:
    """Processes that call `work` on the tasks that they are given. They end with their parent.

    `start_method` is one of multiprocessing's, or None for fresh interpreters that do not import the user's script.
    `work` must be pickled already, unless the workers are forked.
    """

    def __init__(self, work: Work | bytes, start_method: str | None = None) -> None:
        self._work, self._start_method = work, start_method
        self._all: list[_Worker] = []
        self._idle: list[_Worker] = []
        self._lock = threading.Lock()
        self._killed = False

    def start(self, count: int) -> None:
        """Start workers ahead of need."""
        self._idle += [self._take(new=True) for _ in range(count)]

    def run(self, task: bytes, *, on_new_worker: bool = False) -> Outcome:
        """Run a pickled task on an idle worker, or else on a new one. Any number of threads may call this at once."""
        worker = self._take(new=on_new_worker)
        outcome = worker.run(task)
        self._idle.append(worker)
        return outcome

    def kill(self) -> None:
        """Kill the workers, which ends the calls of `run` that are under way."""
        with self._lock:
            self._killed = True
            for worker in self._all:
                worker.process.kill()

    def close(self) -> None:
        """Kill the workers and release them. Call this once no thread is in `run`."""
        self.kill()
        for worker in self._all:
            worker.process.join()
            worker.connection.close()

    def _take(self, *, new: bool) -> "_Worker":
        with self._lock:
            if self._killed:
                raise ChildProcessError("the workers were stopped")
            if self._idle and not new:
                return self._idle.pop()
            self._all.append(_Worker(self._work, self._start_method))
            return self._all[-1]


class _Worker:
    def __init__(self, work: Work | bytes, start_method: str | None) -> None:
        # Pickled work goes through our own pipe: `start` would wait for ever to send it to a child that has died.
        self._unsent = work if isinstance(work, bytes) else None
        inherited = None if self._unsent else work
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            if start_method is None:
                self.process: Any = _Interpreter(theirs)
            else:
                context: Any = multiprocessing.get_context(start_method)
                self.process = context.Process(
                    target=_serve, args=(theirs, inherited), name="snugbatch-worker", daemon=True
                )
                self.process.start()

    def run(self, task: bytes) -> Outcome:
        try:
            if self._unsent:
                self.connection.send_bytes(self._unsent)
                self._unsent = None
            self.connection.send_bytes(task)
            # The pipe does not close with the worker if a child of the worker's still holds it.
            while not self.connection.poll(_POLL_SECONDS):
                if self.process.exitcode is not None:
                    raise EOFError
            answer = self.connection.recv_bytes()
        except (EOFError, OSError):
            self.process.join(_EXIT_SECONDS)
            raise WorkerDiedError(_cause_of_death(self.process.exitcode)) from None
        outcome: Outcome = unpack(answer)
        return outcome


class _Interpreter(subprocess.Popen[bytes]):
    """A worker in a fresh interpreter, with the methods that we use of a `multiprocessing.Process`."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(
            [sys.executable, "-P", "-m", __name__, str(connection.fileno())],
            stdin=subprocess.PIPE,  # Never written to: it closes when the parent ends.
            stdout=subprocess.DEVNULL,
            pass_fds=[connection.fileno()],
            process_group=0,  # Out of the reach of Ctrl-C, even while it starts.
            env={**os.environ, **ONE_THREAD, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )

    @property
    def exitcode(self) -> int | None:
        return self.poll()

    def join(self, timeout: float | None = None) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(timeout)
        if self.stdin:
            self.stdin.close()


def _cause_of_death(status: int | None) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, most often for want of memory"
    return str(signal.strsignal(-status)) if status and status < 0 else f"exit status {status}"


def _serve(connection: Connection, inherited: Work | None) -> None:
    """Answer each task with its outcome. Unless the work is inherited, it comes in the first message."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    @cache
    def work() -> Work:  # Unpickled within a task, so that a failure reaches the caller.
        return inherited or unpack(pickled_work)

    def answer(task: bytes) -> bytes:
        outcome = outcome_of(lambda: work()(unpack(task)))
        try:
            return pack(outcome)
        except Exception as error:  # noqa: BLE001 - Pickling can fail in any way.
            return pack(Outcome(None, pickle.PicklingError(str(error)), "", outcome.warnings))

    with suppress(EOFError, OSError):
        pickled_work = b"" if inherited else connection.recv_bytes()
        while True:
            connection.send_bytes(answer(connection.recv_bytes()))


def _exit_with_parent() -> NoReturn:
    parent = multiprocessing.parent_process()
    wait([parent.sentinel if parent else sys.stdin.fileno()])
    os._exit(1)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), None)
