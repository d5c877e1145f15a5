"""Finding Numba's private parts. Only this package uses them, and none is needed to run."""

import pkgutil
from contextlib import suppress
from typing import Any


def private(name: str) -> Any:
    """A part of `numba.core`, or None in a release that has moved it."""
    with suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(f"numba.core.{name}")
    return None
