"""`snugbatch bpe decode`"""

import re
import sys
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from snugbatch.cli.bpe.lines import batches, name_of
from snugbatch.cli.bpe.options import Bare, TiktokenSplit, TokenizerFile
from snugbatch.cli.options import Json
from snugbatch.cli.output import print_json, say
from snugbatch.core.problems import DataError, quote

_ID = re.compile(r"-?[0-9]{1,18}")


def command(
    tokenizer_file: TokenizerFile,
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="Lines of ids.  [default: standard input]")] = None,
    ids: Annotated[str | None, Option("--ids", metavar="IDS", help="Decode these instead of a file.")] = None,
    split: TiktokenSplit = None,
    bare: Bare = False,
    json: Json = False,
) -> None:
    """Print the text of each line of ids, written as 1 2 3 or [1, 2, 3]."""
    from snugbatch.bpe.tokenizer import Tokenizer

    if ids is not None and file is not None:
        raise ValueError("give a file or --ids, not both")
    tokenizer = Tokenizer.load(tokenizer_file, split=split, bare=bare)
    texts = []
    for number, line in enumerate(chain.from_iterable(batches(file, None)) if ids is None else [ids], 1):
        try:
            text = tokenizer.decode(_ids_in(line))
        except DataError as error:
            raise error if ids else DataError.at(name_of(file), number, str(error)) from None
        if json:
            texts.append(text)
        elif sys.stdout.isatty():
            say(text)
        else:  # A file or a pipe gets the text exactly, whatever the locale.
            sys.stdout.buffer.write(text.encode() + b"\n")
    if json:
        print_json(texts if ids is None else texts[0])


def _ids_in(line: str) -> list[int]:
    words = line.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if wrong := next((word for word in words if not _ID.fullmatch(word)), None):
        raise DataError(f"{quote(wrong)} is not an id; write whole numbers with spaces or commas between them")
    return list(map(int, words))
