"""`snugbatch bpe stats`"""

from dataclasses import asdict
from itertools import cycle
from pathlib import Path
from typing import Annotated

from typer import Argument

from snugbatch.cli.bpe.options import Document, Field
from snugbatch.cli.options import Encoding, Json, SkipBad
from snugbatch.cli.output import has_colour, print_json, print_spans, print_table, say

_COLOURS = ("black on light_sky_blue1", "black on navajo_white1", "black on dark_sea_green2", "black on thistle1")
_HEADER = ("tokenizer", "ids", "tokens", "characters a token", "tokens a word", "byte fallback", "unused ids")


def command(
    text: Annotated[Path, Argument(metavar="INPUT", help="A file or folder of text.", show_default=False)],
    tokenizers: Annotated[list[Path], Argument(metavar="TOKENIZER", help="Tokenizer files.", show_default=False)],
    field: Field = None,
    document: Document = "line",
    encoding: Encoding = None,
    skip_bad: SkipBad = False,
    json: Json = False,
) -> None:
    """Compare tokenizers on a text."""
    from snugbatch.bpe.stats import compare
    from snugbatch.bpe.tokenizer import Tokenizer
    from snugbatch.bpe.training.corpus import Corpus

    corpus = Corpus.open(text, None, field, document, encoding, skip_bad)
    loaded = [Tokenizer.load(path, bare=True) for path in tokenizers]
    results = list(zip(map(str, tokenizers), compare(loaded, corpus.blocks()), strict=True))
    if json:
        print_json([{"tokenizer": name, **asdict(stats)} for name, stats in results])
        return
    rows = [
        (
            name,
            f"{stats.vocab_size:,}",
            f"{stats.tokens:,}",
            f"{stats.characters_per_token:.2f}",
            f"{stats.tokens_per_word:.2f}",
            f"{stats.byte_fallback:.1%}",
            f"{stats.unused_ids:,}",
        )
        for name, stats in results
    ]
    print_table(rows, _HEADER)
    for name, stats in results:
        say(f"\n{name}:")
        print_spans(zip(stats.sample, cycle(_COLOURS)) if has_colour() else [("|".join(stats.sample), "")])
