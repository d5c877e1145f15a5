"""`snugbatch build images`."""

from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from snugbatch.cli.built import print_built
from snugbatch.cli.field_flags import fields_from_flags
from snugbatch.cli.options import Encoding, Engine, Jobs, Json, Keep, Out, Overwrite, SkipBad


def command(
    folder: Annotated[
        Path,
        Argument(metavar="FOLDER", help="A folder tree of photos, COCO's captions, or records.", show_default=False),
    ],
    out: Out,
    quick: Annotated[
        bool, Option("--quick", help="Read headers only. A cut-off photo is not found until loaded.")
    ] = False,
    field: Annotated[str | None, Option(metavar="NAME", help="The captions' column in the metadata.")] = None,
    folders: Annotated[
        str | None, Option(metavar="plain|kohya", help="In kohya, 10_fox repeats its photos ten times, as 'fox'.")
    ] = None,
    root: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where the paths of records, or of COCO's file, start.")
    ] = None,
    keep: Keep = None,
    encoding: Encoding = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
    engine: Engine = "local",
    as_json: Json = False,
) -> None:
    """Captioned photos, for aspect buckets."""
    from snugbatch.datasets.images import Images

    data = Images.build(
        folder,
        out,
        quick=quick,
        field=field,
        folders=cast(Any, folders),
        root=root,
        keep=fields_from_flags("--keep", keep),
        encoding=encoding,
        skip_bad=skip_bad,
        overwrite=overwrite,
        jobs=jobs,
        engine=engine,
    )
    print_built(data, as_json=as_json)
