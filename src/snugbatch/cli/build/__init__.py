"""`snugbatch build`: one command for each kind of data."""

from importlib import import_module
from importlib.util import find_spec

import typer

app = typer.Typer(help="Turn files into a store.", no_args_is_help=True, rich_markup_mode=None)
for _name in ("tokens", "pairs", "lines", "images"):
    if find_spec(f"snugbatch.cli.build.{_name}"):
        app.command(_name)(import_module(f"snugbatch.cli.build.{_name}").command)
