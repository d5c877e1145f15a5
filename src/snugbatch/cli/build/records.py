"""`snugbatch build records`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from snugbatch.cli.built import print_built
from snugbatch.cli.field_flags import fields_from_flags
from snugbatch.cli.options import Document, Encoding, Engine, Jobs, Json, Out, Overwrite, ShardBytes, SkipBad


def command(
    inputs: Annotated[list[Path], Argument(metavar="INPUT", help="Files, folders or tars.", show_default=False)],
    out: Out,
    field: Annotated[
        list[str],
        Option(
            metavar="NAME=TYPE[,OPTION=VALUE]",
            help="Once for each field: text, audio, image, array or value, as in ids=text,key=body,tokenizer=bytes.",
        ),
    ],
    root: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where the records' paths start.  [default: each input's folder]")
    ] = None,
    document: Document = "line",
    encoding: Encoding = None,
    shard_bytes: ShardBytes = 16 << 20,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
    engine: Engine = "local",
    as_json: Json = False,
) -> None:
    """Samples of any fields, from JSON Lines, CSV, Parquet or WebDataset tars."""
    from snugbatch import Records

    data = Records.build(
        inputs,
        out,
        fields=fields_from_flags("--field", field),
        root=root,
        document=document,
        encoding=encoding,
        shard_bytes=shard_bytes,
        skip_bad=skip_bad,
        overwrite=overwrite,
        jobs=jobs,
        engine=engine,
    )
    print_built(data, as_json=as_json)
