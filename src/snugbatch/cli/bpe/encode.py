"""`snugbatch bpe encode`"""

import errno
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from snugbatch.cli.bpe.lines import batches
from snugbatch.cli.bpe.options import Bare, TiktokenSplit, TokenizerFile
from snugbatch.cli.options import Encoding, Json, Seed
from snugbatch.cli.output import print_json, say


def command(
    tokenizer_file: TokenizerFile,
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="Text.  [default: standard input]")] = None,
    text: Annotated[str | None, Option("--text", metavar="TEXT", help="Encode this instead of a file.")] = None,
    pieces: Annotated[bool, Option("--pieces", help="Print the tokens' text, as in 'su@@ n' or 'su|n'.")] = False,
    dropout: Annotated[float, Option(metavar="P", help="The probability of passing over a merge.")] = 0.0,
    seed: Seed = 0,
    allow_special: Annotated[bool, Option("--allow-special", help="Give special tokens' text their ids.")] = False,
    split: TiktokenSplit = None,
    bare: Bare = False,
    encoding: Encoding = None,
    json: Json = False,
) -> None:
    """Print a line of ids for each line of text."""
    from snugbatch.bpe import stats
    from snugbatch.bpe.tokenizer import Tokenizer
    from snugbatch.core.randomness import stream_key

    if text is not None and file is not None:
        raise ValueError("give a file or --text, not both")
    if file not in (None, Path("-")) and not os.path.exists(str(file)):  # noqa: PTH110 - Path's raises on a long name.
        raise FileNotFoundError(
            errno.ENOENT, "there is no such file; to encode these very words, use --text", str(file)
        )
    tokenizer = Tokenizer.load(tokenizer_file, split=split, bare=bare)
    everything: list[Any] = []
    for number, lines in enumerate(batches(file, encoding) if text is None else [[text]]):
        batch_seed = int(stream_key(seed, number, "bpe encode")) if number else seed
        rows = tokenizer.encode_batch(lines, dropout=dropout, seed=batch_seed, allow_special=allow_special)
        for ids in rows:
            if json:
                everything.append(stats.pieces(tokenizer, ids) if pieces else ids.tolist())
            else:
                say(stats.marked_pieces(tokenizer, ids) if pieces else " ".join(map(str, ids.tolist())))
    if json:
        print_json(everything if text is None else everything[0])
