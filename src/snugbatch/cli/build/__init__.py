"""`snugbatch build`: one command for each kind of data."""

import typer

from snugbatch.cli.build import images, lines, pairs, preferences, records, tokens

app = typer.Typer(help="Turn files into a store.", no_args_is_help=True, rich_markup_mode=None)
app.command("tokens")(tokens.command)
app.command("preferences")(preferences.command)
app.command("pairs")(pairs.command)
app.command("lines")(lines.command)
app.command("images")(images.command)
app.command("records")(records.command)
