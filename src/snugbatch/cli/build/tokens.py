"""`snugbatch build tokens`"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from snugbatch.cli.built import print_built
from snugbatch.cli.field_flags import fields_from_flags
from snugbatch.cli.options import Document, Encoding, Engine, Jobs, Json, Keep, Out, Overwrite, ShardBytes, SkipBad
from snugbatch.core.problems import quote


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
    chat_template: Annotated[
        str | None, Option(metavar="FILE|none", help="A Jinja chat template in place of the tokenizer's.")
    ] = None,
    template_options: Annotated[
        str | None, Option(metavar="JSON", help="""Variables for the template: '{"enable_thinking": false}'.""")
    ] = None,
    date: Annotated[
        str | None, Option(metavar="DAY", help="For a template that prints the date.  [default: 2025-01-01]")
    ] = None,
    allow_special: Annotated[
        bool, Option("--allow-special", help="Let special tokens in the text become those tokens.")
    ] = False,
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
        eos=_eos(eos),
        dtype=dtype,
        document=document,  # type: ignore[arg-type]
        chat_template=False if chat_template == "none" else chat_template,
        template_options=_json_object(template_options),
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


def _eos(text: str | None) -> Any:
    if text is not None and text.isascii() and text.removeprefix("-").isdigit():
        return int(text)
    return text is not None and (text.lower() in ("auto", "true") or text)


def _json_object(text: str | None) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text or "{}"), dict):
            return value
    raise ValueError(f"""--template-options must be a JSON object such as '{{"name": true}}', not {quote(text)}""")
