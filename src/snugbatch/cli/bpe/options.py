"""Flags that the tokenizer's commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

TokenizerFile = Annotated[
    Path,
    Argument(
        metavar="TOKENIZER",
        help="A tokenizer.json, merges_vocab.json, subword-nmt codes or a .tiktoken file.",
        show_default=False,
    ),
]
OutFile = Annotated[Path, Option("--out", "-o", metavar="FILE", help="The file to write.")]
Format = Annotated[
    str | None,
    Option(
        metavar="huggingface|merges_vocab|subword-nmt|tiktoken",
        help="The format to write.  [default: by the file's name, or else huggingface]",
    ),
]
Renumber = Annotated[bool, Option("--renumber", help="Accept the other ids that merges_vocab.json gives.")]
Bare = Annotated[
    bool, Option("--bare", help="Leave out the truncation, padding and surrounding ids that a tokenizer.json asks for.")
]
TiktokenSplit = Annotated[
    str | None,
    Option("--split", metavar="NAME", help="A .tiktoken file's split, such as gpt2, cl100k, o200k or llama3."),
]
Field = Annotated[str | None, Option(metavar="NAME", help="The field that holds the text.  [default: text]")]
Document = Annotated[str, Option(metavar="line|paragraph|file", help="What one record of a plain text file is.")]

_ENDINGS = {
    "merges_vocab.json": "merges_vocab",
    ".tiktoken": "tiktoken",
    ".bpe": "subword-nmt",
    ".codes": "subword-nmt",
}


def format_for(path: Path, format: str | None) -> str:
    by_name = (name for ending, name in _ENDINGS.items() if path.name.lower().endswith(ending))
    return format or next(by_name, "huggingface")
