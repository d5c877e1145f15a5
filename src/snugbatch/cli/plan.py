"""`snugbatch plan`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from snugbatch.cli.options import Json, Root, Seed
from snugbatch.cli.output import note, print_json, print_table, say

if TYPE_CHECKING:
    from snugbatch.datasets.base import BaseDataset


def _number(text: str) -> Any:
    return Option(metavar="N", help=text)


def command(
    stores: Annotated[list[str], Argument(metavar="STORE", help="A store, or several to mix.", show_default=False)],
    pack: Annotated[int | None, _number("Pack samples into rows of this many tokens.")] = None,
    budget: Annotated[
        str | None, _number("Pad; samples x length stays within N. By column: 1024,1024,4096 or audio=120s.")
    ] = None,
    resolution: Annotated[int | None, _number("Put images into aspect buckets of about N x N pixels.")] = None,
    batch_size: Annotated[int | None, _number("Samples in a batch at most; with --pack, its rows.")] = None,
    rows: Annotated[int | None, _number("With --pack: rows in a batch.")] = None,
    method: Annotated[str | None, Option(metavar="fit|concat", help="With --pack: keep samples whole, or not.")] = None,
    share: Annotated[bool, Option("--share", help="With --pack: compute once what samples start with.")] = False,
    max_length: Annotated[str | None, _number("The longest that a piece may be; by column like --budget.")] = None,
    min_length: Annotated[int | None, _number("Skip shorter samples.")] = None,
    overlong: Annotated[
        str | None, Option(metavar="error|truncate|skip|split", help="What becomes of a sample that is too long.")
    ] = None,
    multiple_of: Annotated[
        int | None, _number("Padded lengths, packed pieces and bucket sides are multiples of this.")
    ] = None,
    slack: Annotated[float | None, Option(metavar="SHARE", help="Padding to spend on mixing batches anew.")] = None,
    same_size: Annotated[bool, Option("--same-size", help="Only equal sizes share a batch.")] = False,
    max_crop: Annotated[float | None, Option(metavar="SHARE", help="The most that a bucket should crop.")] = None,
    shapes: Annotated[str | None, Option(metavar="WxH,...", help="Your own buckets.")] = None,
    ratio_bounds: Annotated[
        str | None, Option(metavar="R,...", help="The width / height at which each of --shapes after the first begins.")
    ] = None,
    balance: Annotated[bool, Option("--balance", help="Put batches of like cost into one update.")] = False,
    sort: Annotated[bool, Option(help="Without it, take the samples as they come.")] = True,
    distinct: Annotated[bool, Option("--distinct", help="With --no-sort: no subject twice in a batch.")] = False,
    tail: Annotated[str | None, Option(metavar="short|fill", help="Leave short batches so, or complete them.")] = None,
    world_size: Annotated[int, _number("Ranks.")] = 1,
    accumulation: Annotated[int, _number("Batches in one optimizer update, on each rank.")] = 1,
    seed: Seed = 0,
    epoch: Annotated[int, _number("The epoch to plan.")] = 0,
    shuffle: Annotated[bool, Option(help="Without it, plan as for evaluation.")] = True,
    weights: Annotated[str | None, Option(metavar="W,...", help="Each store's share of a mix.")] = None,
    by: Annotated[str, Option(metavar="size|samples", help="What the weights are shares of.")] = "size",
    total: Annotated[float | None, _number("A mix's epoch, in tokens or samples.")] = None,
    updates: Annotated[int | None, _number("Plan a stream of this many updates, and not an epoch.")] = None,
    root: Root = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page that draws the batches.")] = None,
    as_json: Json = False,
) -> None:
    """Say how many steps an epoch takes, what it wastes and what it leaves out. No sample is read."""
    import snugbatch as sb
    from snugbatch.cli.opening import open_with_root
    from snugbatch.cli.plan_run import print_run
    from snugbatch.cli.strategy_flags import naming_flags, strategy_from_flags
    from snugbatch.datasets.epochs import usual_strategies
    from snugbatch.report.verdict import figures, in_words

    if html is not None:  # A missing extra is named before any work is done.
        from snugbatch.report.page import require_extra

        require_extra()
    flags = {
        "capacity": pack,
        "budget": budget,
        "resolution": resolution,
        "batch_size": batch_size,
        "rows": rows,
        "method": method,
        "share": share or None,
        "max_length": max_length,
        "min_length": min_length,
        "overlong": overlong,
        "multiple_of": multiple_of,
        "slack": slack,
        "same_size": same_size or None,
        "max_crop": max_crop,
        "shapes": shapes,
        "ratio_bounds": ratio_bounds,
        "balance": balance or None,
        "sort": None if sort else False,
        "distinct": distinct or None,
        "tail": tail,
    }
    options: dict[str, Any] = {"world_size": world_size, "accumulation": accumulation, "seed": seed, "epoch": epoch}
    if updates is not None:
        if options.pop("epoch") or not shuffle or by != "size" or total is not None:
            raise ValueError("--updates plans a stream, which has no --epoch, --no-shuffle, --by or --total")
        with naming_flags({*flags, *options, "updates"}):
            parts = [open_with_root(store, root) for store in stores]
            return print_run(parts, updates, weights, flags, options, as_json=as_json, html=html)
    data = _open(stores, root, weights, by, total)
    with naming_flags({*flags, *options}):
        plan = sb.plan(data, strategy_from_flags(usual_strategies(data), flags), shuffle=shuffle, **options)
    found = figures(data, plan)
    if as_json:
        print_json(found)
    else:
        print_table(in_words(found, plan, data))
        _print_breakdowns(found)
    if html is not None:
        sb.Report(data, plan).save(html)
        note(f"Wrote {html}")
    return None


def _open(stores: list[str], root: Path | None, weights: str | None, by: str, total: float | None) -> "BaseDataset":
    import snugbatch as sb
    from snugbatch.cli.opening import open_with_root
    from snugbatch.cli.strategy_flags import numbers

    parts = [open_with_root(store, root) for store in stores]
    if len(parts) == 1 and weights is None and total is None:
        return parts[0]
    return sb.Mix(parts, None if weights is None else numbers("--weights", weights), by=by, total=total)


def _print_breakdowns(found: dict[str, Any]) -> None:
    if parts := found.get("parts"):
        say()
        cells = ("{name}", "{samples:,}", "{share:.1%}", "{repeats:.3g}", "{delivered:.1%}")
        rows = [[cell.format(**part) for cell in cells] for part in parts]
        print_table(rows, ["part", "samples", "share", "repeats", "delivered in this epoch"])
    if buckets := found["buckets"]:
        say()
        counts = [(f"{bucket['width']} x {bucket['height']}", f"{bucket['samples']:,}") for bucket in buckets]
        print_table(counts, ["bucket", "samples"])
