"""`snugbatch bpe`: train, use and convert tokenizers."""

import typer

from snugbatch.cli.bpe import convert, decode, encode, stats, train

app = typer.Typer(help="Train, use and convert BPE tokenizers.", no_args_is_help=True, rich_markup_mode=None)
for _module in (train, encode, decode, stats, convert):
    app.command(_module.__name__.rpartition(".")[2])(_module.command)
