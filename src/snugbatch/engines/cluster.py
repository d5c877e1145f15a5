"""The Ray engine: tasks on a cluster that the user has started, over a file system that its nodes share."""

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, chdir, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from snugbatch.core.extras import require
from snugbatch.engines.outcomes import ONE_THREAD, Outcome, outcome_of, pack, unpack

_RETRIES = 3
_HOW_TO_START = (
    "start one with `ray start --head` and join other machines with `ray start --address HOST:6379`,"
    ' set RAY_ADDRESS to one that is running, or use engine="local" (--engine local)'
)


def connect() -> Any:
    """Join the running cluster, unless the user has done so, and return the `ray` module."""
    # Read when Ray is imported. Under `uv run` it would otherwise upload the current folder, corpus and all.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    ray = require("ray", extra="ray", purpose="The Ray engine")
    if not ray.is_initialized():
        address = os.environ.get("RAY_ADDRESS") or "auto"
        where = "" if address == "auto" else f" at RAY_ADDRESS={address}"
        missing = ConnectionError(f"no Ray cluster is running{where}, and snugbatch starts none; {_HOW_TO_START}")
        if address == "local":  # Ray's word for "start one".
            raise missing
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except ConnectionError as error:
            if isinstance(error, ray.exceptions.RayError):  # There is a cluster, and it has said why it refuses us.
                raise
            raise missing from error
    return ray


def cores() -> int:
    """Count the cluster's CPUs."""
    return int(connect().cluster_resources().get("CPU", 0))


class ClusterPool:
    """Runs each task on one CPU of the cluster. Ray runs it again elsewhere if its worker or its node is lost."""

    def __init__(self, work: Callable[[Any], Any]) -> None:
        self._ray = connect()
        self._remote = self._ray.remote(num_cpus=1, max_retries=_RETRIES)(_run_task)
        self._work = self._ray.put(pack(work))
        self._folder = Path.cwd()
        self._running: set[Any] = set()

    def submit(self, task: object) -> Future[Outcome]:
        outcome: Future[Outcome] = Future()
        reference = self._remote.remote(self._work, pack(task), self._folder)
        self._running.add(reference)
        reference.future().add_done_callback(partial(self._set_outcome, reference, outcome))
        return outcome

    def close(self) -> None:
        if self._ray.is_initialized():
            for reference in self._running.copy():
                self._ray.cancel(reference, force=True)

    def _set_outcome(self, reference: Any, outcome: Future[Outcome], answer: Future[Outcome]) -> None:
        self._running.discard(reference)
        if (error := answer.exception()) is None:
            outcome.set_result(answer.result())
        else:  # What a task itself raises is within its outcome.
            lost = ChildProcessError(f"Ray could not finish a task in {_RETRIES + 1} tries: {error}")
            lost.__cause__ = error
            outcome.set_exception(lost)


def _run_task(work: bytes, task: bytes, folder: Path) -> Outcome:
    with _driver_environment(folder):
        return outcome_of(lambda: _unpack_once(work)(unpack(task)))


_unpack_once = lru_cache(maxsize=1)(unpack)


@contextmanager
def _driver_environment(folder: Path) -> Iterator[None]:
    """Enter the driver's folder and limit threads. Undo both afterwards: the worker may run the user's tasks too."""
    added = {name: value for name, value in ONE_THREAD.items() if name not in os.environ}
    with ExitStack() as undo:
        with suppress(OSError):  # Then no input is below it, or the nodes would have been refused.
            undo.enter_context(chdir(folder))
        for name, value in added.items():
            os.environ[name] = value
            undo.callback(os.environ.pop, name, None)
        yield
