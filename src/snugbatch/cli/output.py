"""Printing. Whatever a user's data holds is shown as text: never as markup or escape codes, never run by a shell."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from snugbatch.core.credentials import without_secrets
from snugbatch.core.quoting import visible

if TYPE_CHECKING:
    from PIL.Image import Image


def say(text: object = "") -> None:
    print(visible(text))


def note(text: object) -> None:
    """To standard error, so that standard output holds the result alone."""
    print(visible(without_secrets(str(text))), file=sys.stderr)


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


def print_picture(image: "Image") -> None:
    """An RGB image, two pixels to a character. It needs colour."""
    for top in range(0, image.height, 2):
        pairs = [[image.getpixel((x, min(y, image.height - 1))) for y in (top, top + 1)] for x in range(image.width)]
        print_spans(("▀", f"rgb{upper} on rgb{lower}".replace(", ", ",")) for upper, lower in pairs)


def has_colour() -> bool:
    return not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))
