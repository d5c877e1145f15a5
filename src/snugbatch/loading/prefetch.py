"""Making batches ahead of the training loop, in threads."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")

_AHEAD_PER_WORKER = 2


def batches_ahead(workers: int) -> int:
    return workers * _AHEAD_PER_WORKER


class Prefetcher(Generic[T]):
    """Gives `make(step)` for each step, in order.

    `halfway` runs in a thread of its own once half the steps are taken. It only prepares, so its errors are left for
    whoever needs its result to meet again.
    """

    def __init__(self, make: Callable[[int], T], steps: range, *, workers: int, halfway: Callable[[], object]) -> None:
        self._make, self._steps, self._halfway = make, steps, halfway
        self._ahead = batches_ahead(workers)
        self._workers = ThreadPoolExecutor(workers, "snugbatch-loader")
        self._background = ThreadPoolExecutor(1, "snugbatch-planner")

    def __iter__(self) -> Iterator[T]:
        orders = (self._workers.submit(self._make, step) for step in self._steps)
        under_way = deque(islice(orders, self._ahead))
        # With one or two steps it would overlap nothing, and the last would only have to wait for it.
        half = len(self._steps) // 2 if len(self._steps) > 2 else None
        for taken in range(len(self._steps)):
            if taken == half:
                self._background.submit(self._halfway)
            made = under_way.popleft().result()
            under_way.extend(islice(orders, 1))
            yield made

    def close(self) -> None:
        """Drop the work that has not begun, and wait for the rest."""
        self._workers.shutdown(wait=False, cancel_futures=True)
        for threads in (self._workers, self._background):
            # The garbage collector may close an abandoned iterator from one of its own threads, which can't be joined.
            with suppress(RuntimeError):
                threads.shutdown()
