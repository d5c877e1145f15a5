"""`snugbatch bpe train`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from snugbatch.cli.bpe.options import Bare, Document, Field, Format, OutFile, Renumber, format_for
from snugbatch.cli.options import Encoding, Engine, Jobs, Json, SkipBad
from snugbatch.cli.output import print_json, say
from snugbatch.core.quoting import shell_command


def command(
    inputs: Annotated[list[Path], Argument(metavar="INPUT", help="Files or folders of text.", show_default=False)],
    vocab_size: Annotated[int, Option(metavar="N", help="The number of ids in all.")],
    out: OutFile = Path("tokenizer.json"),
    split: Annotated[str, Option(metavar="words|spaces|gpt2|none", help="Where no merge may cross.")] = "words",
    unit: Annotated[str, Option(metavar="char|byte", help="What merges start from.")] = "char",
    special: Annotated[
        list[str] | None, Option(metavar="TOKEN", help="A special token, such as '<eos>'; may be repeated.")
    ] = None,
    base: Annotated[Path | None, Option(metavar="TOKENIZER", help="A tokenizer to extend; its ids stay.")] = None,
    bare: Bare = False,
    min_frequency: Annotated[int, Option(metavar="N", help="Merge no pair that is rarer than this.")] = 1,
    max_token_length: Annotated[int | None, Option(metavar="N", help="The longest token, in units.")] = None,
    field: Field = None,
    document: Document = "line",
    encoding: Encoding = None,
    skip_bad: SkipBad = False,
    jobs: Jobs = None,
    engine: Engine = "local",
    format: Format = None,
    renumber: Renumber = False,
    json: Json = False,
) -> None:
    """Train a tokenizer on text."""
    from snugbatch.bpe.formats.files import FORMATS, check_format
    from snugbatch.bpe.tokenizer import Tokenizer
    from snugbatch.core.checks import one_of

    format = one_of("--format", format_for(out, format), FORMATS)
    if any(out.resolve() == path.resolve() for path in inputs):
        raise ValueError(f"{out} is an input, and would be overwritten; name another file with --out")
    if base is None:  # What the format cannot hold is better found before the corpus is read.
        check_format(format, split, unit, renumber)
    tokenizer = Tokenizer.train(
        inputs,
        vocab_size=vocab_size,
        split=split,
        unit=unit,
        special=special or (),
        base=base and Tokenizer.load(base, bare=bare),
        min_frequency=min_frequency,
        max_token_length=max_token_length,
        field=field,
        document=document,
        encoding=encoding,
        skip_bad=skip_bad,
        jobs=jobs,
        engine=engine,
    )
    tokenizer.save(out, format, renumber=renumber)
    vocab_size = (Tokenizer.load(out) if renumber else tokenizer).vocab_size
    if json:
        print_json({"path": str(out), "format": format, "vocab_size": vocab_size})
    else:
        say(f"Wrote a tokenizer of {vocab_size:,} ids to {out}")
        say(f"See how it suits a text: {shell_command('snugbatch', 'bpe', 'stats', inputs[0], out)}")
