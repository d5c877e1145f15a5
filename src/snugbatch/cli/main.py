"""The `snugbatch` command: its subcommands, and how errors become exit statuses."""

import typer

app = typer.Typer()


def main() -> None:
    app()
