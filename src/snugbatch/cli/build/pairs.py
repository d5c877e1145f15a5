"""`snugbatch build pairs`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from snugbatch.cli.built import print_built
from snugbatch.cli.field_flags import fields_from_flags
from snugbatch.cli.options import Encoding, Engine, Jobs, Json, Keep, Out, Overwrite, SkipBad
from snugbatch.cli.output import note

Tokenizer = Annotated[
    str | None, Option(metavar="FILE|STORE", help="A tokenizer, subword-nmt codes, or a store to take them from.")
]
Vocab = Annotated[
    Path | None, Option(metavar="FILE|STORE", help="One token a line, or a store to take them from.  [default: learnt]")
]


def command(
    source: Annotated[
        Path,
        Argument(
            metavar="SOURCE", help="One text a line, or a TSV, CSV or JSONL file with both sides.", show_default=False
        ),
    ],
    out: Out,
    target: Annotated[
        Path | None, Argument(metavar="TARGET", help="The same lines in the other language.", show_default=False)
    ] = None,
    features: Annotated[
        Path | None, Option(metavar="FILE|FOLDER", help="An HDF5 file, or a folder of .npy files, to copy in.")
    ] = None,
    dialect: Annotated[
        str, Option(metavar="plain|sltunet", help="In sltunet, a source line starts with the index of its features.")
    ] = "plain",
    source_tokenizer: Tokenizer = None,
    target_tokenizer: Tokenizer = None,
    source_vocab: Vocab = None,
    target_vocab: Vocab = None,
    keep_vocab_ids: Annotated[
        bool, Option("--keep-vocab-ids", help="A token's id is its line in the vocabulary, from 0.")
    ] = False,
    source_prefix: Annotated[str, Option(metavar="TEXT", help="Starts every source, as T5 needs.")] = "",
    feature_dtype: Annotated[
        str | None, Option(metavar="float16|float32", help="The type to store features in.  [default: their own]")
    ] = None,
    fields: Annotated[
        str | None, Option(metavar="SOURCE,TARGET[,KEY]", help="The columns of a table, by name or by number.")
    ] = None,
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether a table's first row names its columns.")
    ] = None,
    quotes: Annotated[
        bool | None, Option("--quotes/--no-quotes", help="Whether quotes enclose a table's cells, or are plain text.")
    ] = None,
    strip_number: Annotated[bool, Option("--strip-number", help="Drop a number at the start of either text.")] = False,
    keep: Keep = None,
    encoding: Encoding = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
    engine: Engine = "local",
    as_json: Json = False,
) -> None:
    """Parallel text, with or without frames of video features."""
    from snugbatch.datasets.pairs import Pairs

    options: dict[str, Any] = {
        "features": features,
        "dialect": dialect,
        "source_tokenizer": source_tokenizer,
        "target_tokenizer": target_tokenizer,
        "source_vocab": source_vocab,
        "target_vocab": target_vocab,
        "feature_dtype": feature_dtype,
        "fields": None if fields is None else fields.split(","),
        "header": header,
        "quotes": quotes,
        "keep_vocab_ids": keep_vocab_ids,
        "source_prefix": source_prefix,
        "strip_number": strip_number,
        "keep": fields_from_flags("--keep", keep),
        "encoding": encoding,
    }
    data = Pairs.build(source, target, out, **options, skip_bad=skip_bad, overwrite=overwrite, jobs=jobs, engine=engine)
    if data.eos_ids[1] is None:
        note(
            "The target's tokenizer has no EOS, so a model cannot learn where a translation ends."
            " Train it with --special '<eos>', or give codes a --target-vocab."
        )
    print_built(data, as_json=as_json)
