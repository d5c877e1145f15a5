"""Saying, once, that a pause is Numba at work. This module does not import it, so the command line may."""

import sys

NOTICE = "snugbatch: compiling for this machine. Only a first run waits for this; the result is kept."

_always = _said = False


def always_announce() -> None:
    """Even into a pipe or a log. Otherwise only a person at a terminal or in a notebook is told."""
    global _always
    _always = True


def announce() -> None:
    global _said
    if not _said and sys.stderr is not None and (_always or _is_watched()):
        _said = True
        print(NOTICE, file=sys.stderr, flush=True)


def _is_watched() -> bool:
    # Worker processes share the terminal's standard error, but not its standard input.
    at_terminal = all(stream and not stream.closed and stream.isatty() for stream in (sys.stdin, sys.stderr))
    return at_terminal or "ipykernel" in sys.modules
