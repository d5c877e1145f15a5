"""`snugbatch demo`"""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from snugbatch.cli.output import print_spans, print_table, say


def command(
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="DIR", help="Where to keep its files.  [default: a new temporary folder]"),
    ] = None,
) -> None:
    """Make a little data of each kind; build, plan and iterate it; and print the Python that does the same."""
    from snugbatch.cli.demo import script, steps
    from snugbatch.cli.demo.inputs import write_inputs
    from snugbatch.core.problems import count
    from snugbatch.report.verdict import figures, in_words

    folder = (out or Path(tempfile.mkdtemp(prefix="snugbatch-demo-"))).expanduser().absolute()
    python = script.save(folder)
    write_inputs(folder / "inputs")
    say(f"Made-up data is in {folder}")
    for step in steps.ALL:
        loader = step(folder)
        plan = loader.plan
        batches = list(loader)
        shapes = [f"{key} {list(value.shape)}" for key, value in batches[0].items() if getattr(value, "ndim", 0) > 1]
        rows = [
            *in_words(figures(loader.data, plan), plan),
            ("iterated", f"{count(len(batches), 'batch', 'batches')}; the first has {', '.join(shapes)}"),
        ]
        say()
        print_spans([(script.heading(step), "bold")])
        print_table((f"  {name}", words) for name, words in rows)
    say()
    print_spans([(f"The same in Python, saved as {script.NAME} in that folder:", "bold")])
    say()
    say(python)
