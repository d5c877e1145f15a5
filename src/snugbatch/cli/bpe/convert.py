"""`snugbatch bpe convert`"""

from typing import Annotated

from typer import Option

from snugbatch.cli.bpe.options import Bare, Format, OutFile, Renumber, TiktokenSplit, TokenizerFile, format_for
from snugbatch.cli.options import Json
from snugbatch.cli.output import print_json, say
from snugbatch.core.problems import quote


def command(
    tokenizer_file: TokenizerFile,
    out: OutFile,
    format: Format = None,
    renumber: Renumber = False,
    split: TiktokenSplit = None,
    special: Annotated[
        list[str] | None, Option(metavar="TOKEN=ID", help="A .tiktoken file's special token; may be repeated.")
    ] = None,
    bare: Bare = False,
    json: Json = False,
) -> None:
    """Write a tokenizer in another format, if that gives the same ids."""
    from snugbatch.bpe.tokenizer import Tokenizer

    ids = dict(map(_token_and_id, special)) if special else None
    format = format_for(out, format)
    Tokenizer.load(tokenizer_file, split=split, special=ids, bare=bare).save(out, format, renumber=renumber)
    if json:
        print_json({"path": str(out), "format": format})
    else:
        say(f"Wrote {out} in the format {format}")


def _token_and_id(written: str) -> tuple[str, int]:
    token, _, id_ = written.rpartition("=")
    if not token or not id_.isdecimal():
        raise ValueError(f"--special takes a token and its id, as in '<|endoftext|>=50256', not {quote(written)}")
    return token, int(id_)
