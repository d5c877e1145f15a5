"""The notice that a first run is compiling. This module does not import Numba, so the command line may import it."""

import sys

NOTICE = "snugbatch: compiling for this machine. Only a first run waits for this; the result is kept."

_always = _announced = False


def always_announce() -> None:
    """Print the notice into a pipe or a log too. By default only a terminal or a notebook gets it."""
    global _always
    _always = True


def announce() -> None:
    """Print the notice, at most once."""
    global _announced
    if not _announced and sys.stderr is not None and (_always or _is_interactive()):
        _announced = True
        print(NOTICE, file=sys.stderr, flush=True)


def _is_interactive() -> bool:
    # Worker processes share the terminal's standard error, but not its standard input.
    at_terminal = all(stream and not stream.closed and stream.isatty() for stream in (sys.stdin, sys.stderr))
    return at_terminal or "ipykernel" in sys.modules
