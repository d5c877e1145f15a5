"""One line of progress on standard error, for a person who is watching."""

import shutil
import sys
import time
from datetime import timedelta
from typing import Self

_REDRAW_SECONDS = 0.25
_BAR_CELLS = 20


class Progress:
    """Silent in a pipe or a log and for short work, and wiped when the work ends.

    The line is redrawn by a carriage return alone: terminals and notebooks both understand that, with no widgets.
    """

    def __init__(self, label: str, total: int | None = None, unit: str = "bytes") -> None:
        self._label, self._total, self._unit = label, total, unit
        self._watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._started = self._drawn = time.monotonic()
        self._done = 0
        self._width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            print(f"\r{'':{self._width}}", end="\r", file=sys.stderr, flush=True)

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if self._watched and (now := time.monotonic()) - self._drawn >= _REDRAW_SECONDS:
            line = self._line(now - self._started)[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
            self._drawn, self._width = now, len(line)

    def _line(self, seconds: float) -> str:
        done, speed = self._amount(self._done), f"{self._amount(self._done / seconds)}/s"
        if not self._total or not 0 < self._done <= self._total:
            return f"{self._label}  {done}  {speed}"
        share = self._done / self._total
        left = timedelta(seconds=round(seconds * (1 - share) / share))
        return f"{self._label} [{'#' * int(share * _BAR_CELLS):{_BAR_CELLS}}] {share:.0%}  {done}  {speed}  {left} left"

    def _amount(self, number: float) -> str:
        if self._unit != "bytes":
            return f"{number:,.0f} {self._unit}"
        return f"{number / 1e9:,.1f} GB" if number >= 1e9 else f"{number / 1e6:.1f} MB"
