"""Keeping what is derived from a store out of copies and pickles."""

from functools import cached_property
from typing import Any


class DropsCaches:
    """A copy or a pickle leaves the `cached_property`s behind, so a subset never inherits one."""

    def __getstate__(self) -> dict[str, Any]:
        cls = type(self)
        return {key: value for key, value in vars(self).items() if type(getattr(cls, key, None)) is not cached_property}
