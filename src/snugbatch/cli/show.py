"""`snugbatch show`"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from typer import Option

from snugbatch.cli.built import account_lines
from snugbatch.cli.options import Json, Root, Store
from snugbatch.cli.output import has_colour, print_json, print_picture, print_spans, print_table, say
from snugbatch.core.problems import DataError

_FIRST_SAMPLES = 3
_GLIMPSE_CHARACTERS = 300
_SHOWN_NUMBERS = 24
_PICTURE_SIDE = 28


def command(
    store: Store,
    sample: Annotated[int | None, Option(metavar="I", help="Show this sample in full, counting from 0.")] = None,
    root: Root = None,
    as_json: Json = False,
) -> None:
    """Print what a store holds and its first samples. Text that is trained on is green."""
    from snugbatch.cli.opening import open_with_root

    data = open_with_root(store, root)
    if sample is not None:
        described = data.describe(sample)
        return print_json(described) if as_json else _print_sample(data, described, limit=None)
    summary, first = data.summary(), [data.describe(index) for index in range(min(len(data), _FIRST_SAMPLES))]
    if as_json:
        return print_json({**summary, "first_samples": first})
    options = {name: value for name, value in summary.pop("options").items() if value is not None}
    account = account_lines(summary)
    print_table((name.replace("_", " "), _cell(value)) for name, value in summary.items() if value is not None)
    say(f"built with {', '.join(f'{name}={_cell(value)}' for name, value in options.items())}" if options else "")
    for line in account:
        say(line)
    for described in first:
        say()
        _print_sample(data, described, limit=_GLIMPSE_CHARACTERS)
    return None


def _print_sample(data: Any, described: dict[str, Any], limit: int | None) -> None:
    number, file, line = (described.pop(key) for key in ("sample", "file", "line"))
    print_spans([(f"sample {number}", "bold"), (f"  {file}" + ("" if line is None else f":{line}"), "dim")])
    if (spans := described.pop("spans", None)) is not None:
        described.pop("text", None)
    images = described.pop("images") if "processor" in data._options else []
    print_table((f"  {name}", _cell(value, limit)) for name, value in described.items() if value is not None)
    if spans:
        _print_text(
            spans, limit, {image["span"]: partial(data._ids.picture, number, n) for n, image in enumerate(images)}
        )


def _print_text(spans: list[tuple[str, bool]], limit: int | None, pictures: dict[int, Callable[[int], Any]]) -> None:
    """Without colour, brackets stand around what is trained on, unless that is everything.

    With colour, each of the `pictures` is drawn after the span of its number.
    """
    mixed = not all(trained for _, trained in spans)
    bracketed = mixed and not has_colour()
    shown, room = [], limit or sum(len(text) for text, _ in spans)
    for number, (text, trained) in enumerate(spans):
        if room > 0:
            piece = text[:room] + "..." * (len(text) > room)
            shown.append((f"⟦{piece}⟧" if trained and bracketed else piece, "green" if trained else "dim"))
            if number in pictures and has_colour():
                with suppress(DataError):  # The text is worth seeing even if the image has gone.
                    picture = pictures[number](_PICTURE_SIDE)
                    print_spans(shown)
                    print_picture(picture)
                    shown.clear()
        room -= len(text)
    print_spans(shown)
    if bracketed:
        say("(⟦brackets⟧ mark what is trained on)")


def _cell(value: object, limit: int | None = _GLIMPSE_CHARACTERS) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_cell(item)}" for name, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        cut = limit is not None and len(value) > _SHOWN_NUMBERS
        return " ".join(map(str, value[:_SHOWN_NUMBERS] if cut else value)) + " ..." * cut
    text = f"{value:,}" if type(value) is int else str(value)
    return text if limit is None or len(text) <= limit else text[:limit] + "..."
