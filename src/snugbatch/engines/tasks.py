"""Running a function over tasks, side by side, with the results in order."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from snugbatch.core.checks import one_of, whole_number
from snugbatch.engines import cluster
from snugbatch.engines.local import ProcessPool, ThreadPool, usable_cores
from snugbatch.engines.nodes import check_nodes
from snugbatch.engines.outcomes import Outcome

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

ENGINES = ("local", "ray")
# Less input than this is done before a worker would have started.
SMALL_INPUT_BYTES = 8 << 20
# More threads would queue for the interpreter. More processes make up for their slow start only on a long input.
_MAX_THREADS = 8
_LONG_INPUT_BYTES = 2 << 30
# A task may carry its input, so few are unfinished for each worker. Results are small, so for each of those tasks
# several may wait behind a slow one before the other workers have to.
_UNFINISHED_TASKS = 2
_UNDELIVERED_RESULTS = 8


def worker_count(engine: str, jobs: int | None) -> int:
    """Return how many tasks run at once: `jobs`, or else one for each core of this machine or of the cluster."""
    one_of("engine", engine, ENGINES)
    if jobs is not None:
        return whole_number("jobs", jobs)
    if engine == "local":
        return usable_cores()
    if cores := cluster.cores():
        return cores
    raise ValueError("the Ray cluster has no CPU; add a node, or set jobs (--jobs) for an autoscaler to supply")


def run_tasks(
    function: Callable[[S, T], R],
    shared: S,
    tasks: Iterable[T],
    *,
    engine: str = "local",
    jobs: int | None = None,
    paths: Iterable[Path] = (),
    input_bytes: int | None = None,
    compiled: bool = False,
) -> Generator[R, None, None]:
    """Yield `function(shared, task)` for each task, in order, raising and warning as those calls would.

    `tasks` is read on the calling thread, a little ahead of the results. `shared` travels once to each worker. A task
    whose worker dies runs again, so running twice must do no harm. Each of `paths` must be visible to every worker.
    Close the generator to stop the workers early.

    `compiled` promises that tasks are short, safe to run on threads, and mostly without the interpreter's lock.
    """
    workers = worker_count(engine, jobs)
    work = partial(function, shared)
    if engine == "ray":
        return _on_cluster(work, tasks, workers, paths)
    size = math.inf if input_bytes is None else input_bytes
    if workers == 1 or size < SMALL_INPUT_BYTES:
        return (work(task) for task in tasks)
    if compiled and (workers <= _MAX_THREADS or size < _LONG_INPUT_BYTES):
        return _on_this_machine(ThreadPool, work, iter(tasks), min(workers, _MAX_THREADS))
    return _on_this_machine(ProcessPool, work, iter(tasks), workers)


def _on_cluster(
    work: Callable[[T], R], tasks: Iterable[T], workers: int, paths: Iterable[Path]
) -> Generator[R, None, None]:
    check_nodes(list(paths))
    # Ray runs whatever it is given if it has the room, so a queue forms only once the cluster is full.
    unfinished = workers if workers < cluster.cores() else _UNFINISHED_TASKS * workers
    with closing(cluster.ClusterPool(work)) as pool:
        yield from _in_order(pool.submit, tasks, unfinished)


def _on_this_machine(
    pool_type: type[ThreadPool | ProcessPool], work: Callable[[T], R], tasks: Iterator[T], workers: int
) -> Generator[R, None, None]:
    first = deque(islice(tasks, 2))
    if len(first) < 2:
        yield from map(work, first)
        return
    with closing(pool_type(work, workers)) as pool:
        yield from _in_order(pool.submit, _put_back(first, tasks), _UNFINISHED_TASKS * workers)


def _put_back(first: deque[T], rest: Iterator[T]) -> Iterator[T]:
    """Chain the two without keeping the first tasks, which may carry their input, in memory."""
    while first:
        yield first.popleft()
    yield from rest


def _in_order(submit: Callable[[T], Future[Outcome]], tasks: Iterable[T], max_unfinished: int) -> Iterator[Any]:
    """Submit the tasks and yield their results in order, with a bounded number unfinished or undelivered."""
    undelivered: deque[Future[Outcome]] = deque()
    unfinished: set[Future[Outcome]] = set()
    for future in map(submit, tasks):
        undelivered.append(future)
        unfinished.add(future)
        if len(unfinished) >= max_unfinished:
            unfinished = wait(unfinished, return_when=FIRST_COMPLETED).not_done
        while undelivered and (undelivered[0].done() or len(undelivered) >= _UNDELIVERED_RESULTS * max_unfinished):
            yield undelivered.popleft().result().unwrap()
    while undelivered:
        yield undelivered.popleft().result().unwrap()
