"""Printing. Whatever a user's data holds is shown as text: never as markup or escape codes, never run by a shell."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence

# Control characters other than tab and line feed, those that reorder text, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: object) -> str:
    r"""`text` with anything that a terminal would act on written out, as in `\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(text: object = "") -> None:
    print(visible(text))


def note(text: object) -> None:
    """To standard error, so that standard output holds the result alone."""
    print(visible(text), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Aligned columns, never wrapped or cut, so that they survive a pipe."""
    from rich.cells import cell_len

    cells = [[visible(cell).replace("\n", r"\n") for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        line = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        print_spans([(line.rstrip(), "bold" if header and not number else "")])


def print_spans(spans: Iterable[tuple[str, str]]) -> None:
    """One line made of (text, Rich style) pieces. The styles show on a terminal only."""
    if not has_colour():
        print("".join(visible(text) for text, _ in spans))
        return
    from rich.console import Console
    from rich.text import Text

    Console(soft_wrap=True).print(Text.assemble(*((visible(text), style) for text, style in spans)))


def has_colour() -> bool:
    return not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))


def shell_command(*words: object) -> str:
    """A command that can be pasted into a shell, whatever its words hold."""
    return shlex.join(map(str, words))
