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
    """What a task returned or raised, and the warnings that it gave, each with its file and line."""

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
    """Make the call, and record its result or error and its warnings."""
    value, error, trace = None, None, ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")  # The caller's filters decide.
        try:
            value = call()
        except Exception as raised:  # noqa: BLE001
            error, trace = _picklable(raised, RuntimeError), traceback.format_exc()
    warned = [(_picklable(warning.message, UserWarning), warning.filename, warning.lineno) for warning in caught]
    return Outcome(value, error, trace, warned)


def pack(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def unpack(message: bytes) -> Any:
    """Unpickle what `pack` made in a process of the same job. Never use this on what a file holds."""
    return pickle.loads(message)  # noqa: S301


def _picklable(error: Any, fallback: type[Exception]) -> Any:
    """Return the exception if it survives pickling, or else a `fallback` with its name and text."""
    try:
        unpack(pack(error))
    except Exception:  # noqa: BLE001
        return fallback(f"{type(error).__name__}: {error}")
    return error
