"""`snugbatch build tokens`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from snugbatch.cli.build.text_flags import AllowSpecial, ChatTemplate, Date, TemplateOptions, eos_of, json_object
from snugbatch.cli.built import print_built
from snugbatch.cli.field_flags import fields_from_flags
from snugbatch.cli.options import Document, Encoding, Engine, Jobs, Json, Keep, Out, Overwrite, ShardBytes, SkipBad


def command(
    inputs: Annotated[list[Path], Argument(metavar="INPUT", help="Files or folders.", show_default=False)],
    out: Out,
    tokenizer: Annotated[
        str | None, Option(metavar="T", help="'bytes', a tokenizer file, or a Hugging Face model's folder or name.")
    ] = None,
    processor: Annotated[
        str | None, Option(metavar="P", help="For dialogues with images: a Hugging Face model's folder or name.")
    ] = None,
    root: Annotated[
        Path | None, Option(metavar="DIR", help="Where the paths of images start.  [default: the input's folder]")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Read only the images' headers.")] = False,
    field: Annotated[str | None, Option(metavar="NAME", help="The field to read, if it is no usual one.")] = None,
    group: Annotated[int, Option(metavar="N", help="Join this many records into each sample.")] = 1,
    eos: Annotated[
        str | None,
        Option(metavar="ID|TOKEN|auto", help="Add this token after each record; 'auto' is the tokenizer's EOS."),
    ] = None,
    dtype: Annotated[str | None, Option(metavar="TYPE", help="Store ids so.  [default: the narrowest]")] = None,
    document: Document = "line",
    chat_template: ChatTemplate = None,
    template_options: TemplateOptions = None,
    date: Date = None,
    allow_special: AllowSpecial = False,
    add_special_tokens: Annotated[
        bool, Option(help="Keep what a Hugging Face tokenizer puts around any text, such as a BOS.")
    ] = True,
    keep: Keep = None,
    encoding: Encoding = None,
    shard_bytes: ShardBytes = 16 << 20,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
    engine: Engine = "local",
    as_json: Json = False,
) -> None:
    """Text, token ids or dialogues, from JSON Lines, plain text, CSV, Parquet or InternLM folders."""
    from snugbatch import Tokens

    data = Tokens.build(
        inputs,
        out,
        tokenizer=tokenizer,
        processor=processor,
        root=root,
        quick=quick,
        field=field,
        group=group,
        eos=eos_of(eos),
        dtype=dtype,
        document=document,  # type: ignore[arg-type]
        chat_template=False if chat_template == "none" else chat_template,
        template_options=json_object(template_options),
        date=date,
        allow_special=allow_special,
        add_special_tokens=add_special_tokens,
        keep=fields_from_flags("--keep", keep),
        encoding=encoding,
        shard_bytes=shard_bytes,
        skip_bad=skip_bad,
        overwrite=overwrite,
        jobs=jobs,
        engine=engine,
    )
    print_built(data, as_json=as_json)
