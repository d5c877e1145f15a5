"""From the flags of `snugbatch plan` to a strategy."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from snugbatch.core.problems import DataError, quote
from snugbatch.datasets.epochs import USUAL_BUCKETS, USUAL_WHOLE_ROWS
from snugbatch.planning.strategies import AspectBuckets, Packed, Padded, Strategy, is_time
from snugbatch.report.commands import flag_of

_CHOOSING_FLAGS: dict[str, type[Strategy]] = {"capacity": Packed, "budget": Padded, "resolution": AspectBuckets}


def strategy_from_flags(usual: Sequence[Strategy], flags: dict[str, Any]) -> Strategy:
    """`flags` has the strategies' keyword options, `None` where not given. The data's `usual` fill the gaps."""
    given = {name: value for name, value in flags.items() if value is not None}
    for name, parse in (("budget", _caps), ("max_length", _caps), ("shapes", _shapes), ("ratio_bounds", numbers)):
        if name in given:
            given[name] = parse(flag_of(name), given[name])
    chosen = [name for name in _CHOOSING_FLAGS if name in given]
    if len(chosen) > 1:
        raise ValueError(f"{' and '.join(map(flag_of, chosen))} are different strategies; choose one")
    # Unless other flags ask for packing, --multiple-of is about padded lengths or the sides of buckets.
    pads = "multiple_of" in given and given.keys() <= _options_of(Padded)
    taking = (each for each in usual if given.keys() <= _options_of(type(each)) and not (pads and each.packs))
    fitting = next(taking, usual[-1])
    if "share" in given:
        fitting = USUAL_WHOLE_ROWS
    strategy = _CHOOSING_FLAGS[chosen[0]] if chosen else type(fitting)
    if strategy is Packed and "batch_size" in given:
        if "rows" in given:
            raise ValueError("with --pack, --batch-size is another name for --rows; give one of them")
        given["rows"] = given.pop("batch_size")
    if foreign := given.keys() - _options_of(strategy):
        raise ValueError(f"{strategy.__name__} has no use for {', '.join(map(flag_of, sorted(foreign)))}")
    if strategy is AspectBuckets:
        return replace(USUAL_BUCKETS, **given)
    return strategy(**given) if given.keys() & {"capacity", "budget", "batch_size"} else replace(fitting, **given)


@contextmanager
def naming_flags(options: Collection[str]) -> Iterator[None]:
    """Where the library says "capacity must be ...", the command says "--pack must be ..."."""
    try:
        yield
    except (ValueError, TypeError) as error:
        subject = re.match(r"\w+(?= must )", str(error))
        if isinstance(error, DataError) or subject is None or subject[0] not in options:
            raise
        raise ValueError(flag_of(subject[0]) + str(error)[subject.end() :]) from None


def _options_of(strategy: type[Strategy]) -> set[str]:
    return {field.name for field in fields(strategy)}


def numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise ValueError(f"{flag} takes numbers with commas between them, not {quote(text)}") from None


def _caps(flag: str, text: str) -> Any:
    def cap(word: str) -> int | str | None:
        word = word.strip()
        return None if word.lower() in ("", "none") else word if is_time(word) else int(word)

    try:
        if "=" in text:
            return {name.strip(): cap(word) for name, word in (item.split("=") for item in text.split(","))}
        return tuple(map(cap, text.split(","))) if "," in text else text if is_time(text) else int(text)
    except ValueError:
        examples = (
            "4096, a time for sound such as 120s, or one a column as in 1024,1024,none or source=1024,frames=4096"
        )
        raise ValueError(f"{flag} takes a whole number such as {examples}, not {quote(text)}") from None


def _shapes(flag: str, text: str) -> list[tuple[int, int]]:
    try:
        return [(int(width), int(height)) for width, height in (shape.lower().split("x") for shape in text.split(","))]
    except ValueError:
        raise ValueError(f"{flag} takes widths and heights as in 512x512,640x384, not {quote(text)}") from None
