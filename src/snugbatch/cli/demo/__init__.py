"""`snugbatch demo`"""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from snugbatch.cli.output import print_spans, print_table, say

if TYPE_CHECKING:
    import snugbatch as sb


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

    folder = (out or Path(tempfile.mkdtemp(prefix="snugbatch-demo-"))).expanduser().absolute()
    python = script.save(folder)
    write_inputs(folder / "inputs")
    say(f"Made-up data is in {folder}")
    for step in steps.ALL:
        loader = step(folder)
        batches = list(loader)
        shapes = [f"{key} {list(value.shape)}" for key, value in batches[0].items() if getattr(value, "ndim", 0) > 1]
        rows = [
            *_described(loader),
            ("iterated", f"{count(len(batches), 'batch', 'batches')}; the first has {', '.join(shapes)}"),
        ]
        say()
        print_spans([(script.heading(step), "bold")])
        print_table((f"  {name}", words) for name, words in rows)
    say()
    print_spans([(f"The same in Python, saved as {script.NAME} in that folder:", "bold")])
    say()
    say(python)


def _described(loader: "sb.Loader | sb.Stream") -> list[tuple[str, str]]:
    import snugbatch as sb
    from snugbatch.report.verdict import figures, in_words, percent

    if isinstance(loader, sb.Loader):
        return in_words(figures(loader.data, loader.plan), loader.plan)
    shares = [
        (name, f"{', then '.join(map(percent, one.shares))} of the tokens; {one.passes:.2f} passes")
        for name, one in loader.stats.items()
    ]
    return [("updates", ", then ".join(str(phase.updates) for phase in loader.phases)), *shares]
