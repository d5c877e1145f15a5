"""The entry point: finds the command, and turns errors into a message and an exit status."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from snugbatch import __version__
from snugbatch.cli import bpe, build, check, demo, export, plan, show, upload
from snugbatch.cli.output import note, say
from snugbatch.core.compiling import always_announce
from snugbatch.core.extras import MissingExtraError
from snugbatch.core.problems import DataError

BAD_DATA, BAD_USAGE = 1, 2

# Plain help: Rich's takes longer to import than the rest of the command line together.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command("demo")(demo.command)
app.command("plan")(plan.command)
app.command("show")(show.command)
app.command("check")(check.command)
app.command("export")(export.command)
app.command("upload")(upload.command)
app.add_typer(build.app, name="build")
app.add_typer(bpe.app, name="bpe")


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"snugbatch {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Tight, exact, resumable batches from variable-size training data. Start with: snugbatch demo"""


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # Run as a program, not called from one.
        always_announce()
        atexit.register(gc.freeze)  # The last collections would walk all that Numba made, for up to a second.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A terminal that cannot show a script gets escapes, not a crash.
            stream.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="snugbatch")
        except SystemExit as done:
            return int(done.code or 0)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
            return BAD_DATA
        except DataError as error:
            return _fail(error, str(error), BAD_DATA)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else error
            return _fail(error, f"error: {cause}", BAD_DATA)
        except (ValueError, TypeError, IndexError, MissingExtraError) as error:
            return _fail(error, f"error: {error}", BAD_USAGE)
    return 0


def _fail(error: Exception, message: str, status: int) -> int:
    if os.environ.get("SNUGBATCH_TRACEBACK"):
        raise error
    note("\n".join([message, *getattr(error, "__notes__", [])]))
    return status


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(message)
