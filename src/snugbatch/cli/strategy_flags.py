"""From the flags of `snugbatch plan` to a strategy."""

from dataclasses import fields
from typing import Any

from snugbatch.core.problems import quote
from snugbatch.planning.strategies import AspectBuckets, Packed, Padded, Strategy
from snugbatch.report.commands import flag_of

_DEFAULT_CAPACITY, _DEFAULT_BUDGET, _DEFAULT_RESOLUTION, _DEFAULT_BATCH_SIZE = 2048, 4096, 512, 32


def strategy_from_flags(kind: str, flags: dict[str, Any]) -> Strategy:
    """`flags` has the strategies' keyword options, `None` where not given. With none, the kind of data decides."""
    given = {name: value for name, value in flags.items() if value is not None}
    for name, parse in (("budget", _caps), ("max_length", _caps), ("shapes", _shapes)):
        if name in given:
            given[name] = parse(flag_of(name), given[name])
    chosen = [name for name in ("capacity", "budget", "resolution") if name in given]
    if len(chosen) > 1:
        raise ValueError(f"{' and '.join(map(flag_of, chosen))} are different strategies; choose one")

    strategy: type[Strategy]
    if "resolution" in given or (not chosen and kind == "images"):
        strategy, defaults = AspectBuckets, {"resolution": _DEFAULT_RESOLUTION, "batch_size": _DEFAULT_BATCH_SIZE}
    elif "capacity" in given or (not chosen and kind == "tokens" and "batch_size" not in given):
        strategy, defaults = Packed, {"capacity": _DEFAULT_CAPACITY}
        if "batch_size" in given and "rows" not in given:
            given["rows"] = given.pop("batch_size")
        if not chosen:
            given.setdefault("overlong", "split")
    elif chosen or "batch_size" in given:
        strategy, defaults = Padded, {}
    else:
        strategy, defaults = (
            Padded,
            {"batch_size": _DEFAULT_BATCH_SIZE} if kind == "lines" else {"budget": _DEFAULT_BUDGET},
        )

    if foreign := given.keys() - {field.name for field in fields(strategy)}:
        raise ValueError(f"{strategy.__name__} has no use for {', '.join(map(flag_of, sorted(foreign)))}")
    return strategy(**{**defaults, **given})


def numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise ValueError(f"{flag} takes numbers with commas between them, not {quote(text)}") from None


def _caps(flag: str, text: str) -> Any:
    def cap(word: str) -> int | None:
        return None if word.strip().lower() in ("", "none") else int(word)

    try:
        if "=" in text:
            return {name.strip(): cap(word) for name, word in (item.split("=") for item in text.split(","))}
        return tuple(map(cap, text.split(","))) if "," in text else int(text)
    except ValueError:
        examples = "4096, or one a column as in 1024,1024,none or source=1024,frames=4096"
        raise ValueError(f"{flag} takes a whole number such as {examples}, not {quote(text)}") from None


def _shapes(flag: str, text: str) -> list[tuple[int, int]]:
    try:
        return [(int(width), int(height)) for width, height in (shape.lower().split("x") for shape in text.split(","))]
    except ValueError:
        raise ValueError(f"{flag} takes widths and heights as in 512x512,640x384, not {quote(text)}") from None
