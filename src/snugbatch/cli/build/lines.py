"""`snugbatch build lines`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from snugbatch.cli.built import print_built
from snugbatch.cli.field_flags import fields_from_flags
from snugbatch.cli.options import Encoding, Engine, Jobs, Json, Keep, Out, Overwrite, SkipBad
from snugbatch.cli.output import note
from snugbatch.core.problems import count


def command(
    source: Annotated[
        Path,
        Argument(
            metavar="ANNOTATIONS|FOLDER",
            help="A file of PATH<tab>LABEL lines or of records, a folder with NAME.gt.txt files, or an LMDB.",
            show_default=False,
        ),
    ],
    out: Out,
    root: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where image paths start.  [default: the annotations' folder]")
    ] = None,
    alphabet: Annotated[
        str | None, Option(metavar="CHARACTERS", help="In the order of their ids.  [default: learnt from the labels]")
    ] = None,
    alphabet_from: Annotated[
        Path | None, Option(metavar="STORE|FILE", help="Take the alphabet from a store, or a text or JSON file.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="FILE|NAME", help="Give the labels its ids, in place of an alphabet's.")
    ] = None,
    no_labels: Annotated[bool, Option("--no-labels", help="Store the images alone, for inference.")] = False,
    normalize: Annotated[str, Option(metavar="NFC|NFD|NFKC|NFKD|none", help="The Unicode form of the labels.")] = "NFC",
    height: Annotated[int, Option(metavar="N", help="The height that lines are resized to.")] = 32,
    min_width: Annotated[int, Option(metavar="N", help="Narrower lines are stretched.")] = 32,
    max_width: Annotated[int, Option(metavar="N", help="Wider lines are squeezed, and counted.")] = 512,
    multiple_of: Annotated[int, Option(metavar="N", help="Widths are rounded up to a multiple of this.")] = 10,
    keep: Keep = None,
    encoding: Encoding = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
    engine: Engine = "local",
    as_json: Json = False,
) -> None:
    """Images of text lines with their labels, for OCR."""
    from snugbatch.datasets.lines import Lines

    if alphabet is not None and alphabet_from is not None:
        raise ValueError("give --alphabet or --alphabet-from, not both")
    form: Any = None if normalize.lower() == "none" else normalize.upper()
    data = Lines.build(
        source,
        out,
        root=root,
        alphabet=alphabet_from or alphabet,
        tokenizer=tokenizer,
        labels=not no_labels,
        normalize=form,
        height=height,
        min_width=min_width,
        max_width=max_width,
        multiple_of=multiple_of,
        keep=fields_from_flags("--keep", keep),
        encoding=encoding,
        skip_bad=skip_bad,
        overwrite=overwrite,
        jobs=jobs,
        engine=engine,
    )
    if squeezed := len(data.squeezed):
        note(f"Squeezed {count(squeezed, 'line')} to a width of {max_width:,}; raise --max-width to keep their ratio.")
    print_built(data, as_json=as_json)
