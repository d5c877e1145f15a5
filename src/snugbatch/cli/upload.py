"""`snugbatch upload`"""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from snugbatch.cli.options import Json, Store
from snugbatch.cli.output import print_json, say
from snugbatch.core.problems import count


def command(
    store: Store,
    url: Annotated[str, Argument(metavar="URL", help="Where to put it, as in s3://bucket/store.", show_default=False)],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another store there, or mend this.")] = False,
    as_json: Json = False,
) -> None:
    """Copy a store and its images into object storage. After a break, run it again: it sends only what is missing."""
    from snugbatch.datasets.kinds import open_store

    done = open_store(store).upload(url, overwrite=overwrite)
    if as_json:
        print_json(asdict(done))
    else:
        say(f"{done.url}: sent {count(done.sent_files, 'file')} of {done.sent_bytes:,} bytes, kept {done.kept_files:,}")
