"""One line of progress on standard error, for a person who is watching."""

import sys
from typing import Any, Self

_QUIET_SECONDS = 0.25


class Progress:
    """A progress bar that is erased when the work ends. It is silent in a pipe or a log, and for short work."""

    def __init__(self, label: str, total: int | None = None, unit: str = "bytes") -> None:
        self._bar: Any = None
        if "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()):
            from tqdm import tqdm  # Even a disabled bar would start a thread, and make a lock between processes.

            shown = "B" if unit == "bytes" else f" {unit}"
            self._bar = tqdm(
                desc=label, total=total, unit=shown, unit_scale=True, miniters=1, delay=_QUIET_SECONDS, leave=False
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, amount: int = 1) -> None:
        if self._bar is not None:
            self._bar.update(amount)
