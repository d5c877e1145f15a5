"""Carrying what a task returned, raised and warned of from another process to the caller."""

import pickle
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Tasks run side by side already, so the libraries within one must not start threads of their own.
ONE_THREAD = {
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",  # Arrow's too
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "VECLIB_MAXIMUM_THREADS": "1",
}

_shown_warnings: dict[Any, Any] = {}


class WorkerError(Exception):
    """The cause of an error that was raised in a worker. Its text is the worker's traceback."""


@dataclass(frozen=True)
class Outcome:
    value: Any
    error: Exception | None
    traceback: str
    warnings: list[tuple[Warning, str, int]]

    def unwrap(self) -> Any:
        """Warn, and then return or raise, as the task did."""
        for warning, file, line in self.warnings:
            warnings.warn_explicit(warning, type(warning), file, line, registry=_shown_warnings)
        if self.error is not None:
            raise self.error from WorkerError(f"\n{self.traceback}")
        return self.value


def outcome_of(call: Callable[[], Any]) -> Outcome:
    value, error, trace = None, None, ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")  # The caller's filters decide.
        try:
            value = call()
        except Exception as raised:  # noqa: BLE001
            error, trace = _portable(raised, RuntimeError), traceback.format_exc()
    heard = [(_portable(warning.message, UserWarning), warning.filename, warning.lineno) for warning in caught]
    return Outcome(value, error, trace, heard)


def pack(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def unpack(message: bytes) -> Any:
    """Only for what `pack` made in a process of the same job, never for what a file holds."""
    return pickle.loads(message)  # noqa: S301


def _portable(error: Any, stand_in: type[Exception]) -> Any:
    """Not every exception survives pickling. One that does not is replaced by its name and text."""
    try:
        unpack(pack(error))
    except Exception:  # noqa: BLE001
        return stand_in(f"{type(error).__name__}: {error}")
    return error
