"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Store = Annotated[
    str, Argument(metavar="STORE", help="The folder or URL of a store, or Megatron's .idx.", show_default=False)
]
Out = Annotated[Path, Option("--out", "-o", metavar="STORE", help="The folder to write the store into.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON value.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Go on without bad records; each is still listed.")]
Jobs = Annotated[int | None, Option(metavar="N", help="Tasks to run at once.  [default: one a core]")]
Engine = Annotated[str, Option(metavar="local|ray", help="Run on this machine or on your Ray cluster.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The encoding of text that is neither UTF-8 nor UTF-16, such as cp1252.")
]
Seed = Annotated[int, Option(metavar="N", help="The same seed gives the same result.")]
Root = Annotated[Path | None, Option(metavar="FOLDER", help="Where the store's photos are, if they moved.")]
Document = Annotated[str, Option(metavar="line|paragraph|file", help="What one record of a plain text file is.")]
