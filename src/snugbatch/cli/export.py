"""`snugbatch export`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from snugbatch.cli.options import Json, Root, Store
from snugbatch.cli.output import print_json, say
from snugbatch.core.problems import count


def command(
    store: Store,
    out: Annotated[
        Path, Option("--out", "-o", metavar="OUT", help="A file, a folder, or the prefix of Megatron's two.")
    ],
    format: Annotated[
        str,
        Option(metavar="jsonl|internlm|megatron|vietocr", help="The middle two are for tokens, and vietocr for lines."),
    ] = "jsonl",
    root: Root = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
    as_json: Json = False,
) -> None:
    """Write a store's samples in another tool's format."""
    from snugbatch.cli.opening import open_with_root

    data = open_with_root(store, root)
    data.export(out, format=format, overwrite=overwrite)
    if as_json:
        print_json({"out": str(out), "format": format, "samples": len(data)})
    else:
        say(f"{out}: {count(len(data), 'sample')} as {format}")
