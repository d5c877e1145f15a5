"""`snugbatch build preferences`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from snugbatch.cli.build.text_flags import AllowSpecial, ChatTemplate, Date, TemplateOptions, eos_of, json_object
from snugbatch.cli.built import print_built
from snugbatch.cli.field_flags import fields_from_flags
from snugbatch.cli.options import Encoding, Engine, Jobs, Json, Keep, Out, Overwrite, ShardBytes, SkipBad


def command(
    inputs: Annotated[list[Path], Argument(metavar="INPUT", help="Files or folders.", show_default=False)],
    out: Out,
    tokenizer: Annotated[
        str | None, Option(metavar="T", help="'bytes', a tokenizer file, or a Hugging Face model's folder or name.")
    ] = None,
    eos: Annotated[
        str | None, Option(metavar="ID|TOKEN|none", help="What ends plain text.  [default: the tokenizer's EOS]")
    ] = None,
    chat_template: ChatTemplate = None,
    template_options: TemplateOptions = None,
    date: Date = None,
    allow_special: AllowSpecial = False,
    keep: Keep = None,
    encoding: Encoding = None,
    shard_bytes: ShardBytes = 16 << 20,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
    engine: Engine = "local",
    as_json: Json = False,
) -> None:
    """Prompts with a chosen and a rejected answer, for DPO and reward models."""
    from snugbatch import Preferences

    data = Preferences.build(
        inputs,
        out,
        tokenizer=tokenizer,
        eos=None if eos is None else eos != "none" and eos_of(eos),
        chat_template=False if chat_template == "none" else chat_template,
        template_options=json_object(template_options),
        date=date,
        allow_special=allow_special,
        keep=fields_from_flags("--keep", keep),
        encoding=encoding,
        shard_bytes=shard_bytes,
        skip_bad=skip_bad,
        overwrite=overwrite,
        jobs=jobs,
        engine=engine,
    )
    print_built(data, as_json=as_json)
