"""Optional dependencies."""

from importlib import import_module
from types import ModuleType


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra brings it. `purpose` starts the sentence, as in "Reading HDF5"."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{purpose} needs {error.name or module}, which is not installed; run: pip install "snugbatch[{extra}]"'
            f' (in a clone of the project: pip install ".[{extra}]")'
        ) from error
