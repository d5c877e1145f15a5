"""The Ray engine: tasks on a cluster that the user has started, over a file system that its nodes share."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from snugbatch.engines.outcomes import Outcome


def cores() -> int:
    raise NotImplementedError


def check_visible(paths: Sequence[Path]) -> None:
    raise NotImplementedError


class ClusterPool:
    def __init__(self, work: Callable[[Any], Any], size: int) -> None:
        raise NotImplementedError

    def submit(self, task: object) -> Future[Outcome]:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError
