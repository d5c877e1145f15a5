"""The demo as a script of the user's own."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from snugbatch.cli.demo import steps
from snugbatch.core.files import write_whole
from snugbatch.core.quoting import shell_command

NAME = "snugbatch_demo.py"

_OPENING = """\
from pathlib import Path
import snugbatch as sb

folder = Path({folder!r})
loaders = []
"""
_CLOSING = """\
for loader in loaders:
    print(f"{{len(loader)}} steps")
    for batch in loader:
        pass  # Your training step goes here.

# To see the batches drawn, with the "report" extra installed:
# {command}"""


def save(folder: Path) -> str:
    """Write the script and return it. It also marks the folder as one whose files a later demo may replace."""
    for name in () if (folder / NAME).is_file() else ("inputs", "stores"):
        if (folder / name).exists():
            raise ValueError(f"{folder / name} is there already, and the demo did not make it; give another --out")
    report = ("snugbatch", "plan", folder / "stores/tokens", "--pack", 512, "--rows", 4, "--html", "report.html")
    sections = [_OPENING.format(folder=str(folder)), *map(_body, steps.ALL)]
    python = "\n".join([*sections, _CLOSING.format(command=shell_command(*report))])
    (folder / "stores").mkdir(parents=True, exist_ok=True)
    write_whole(folder / NAME, f"{python}\n".encode())
    return python


def heading(step: Callable[..., Any]) -> str:
    return inspect.getsourcelines(step)[0][1].strip().strip('"')


def _body(step: Callable[..., Any]) -> str:
    _signature, _heading, *lines, last = (line.removeprefix("    ") for line in inspect.getsourcelines(step)[0])
    return "".join([f"# {heading(step)}\n", *lines, f"loaders.append({last.removeprefix('return ').strip()})\n"])
