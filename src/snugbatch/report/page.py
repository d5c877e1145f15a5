"""The report: one page that needs no network and runs no script."""

from functools import cache
from html import escape
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from snugbatch import __version__
from snugbatch.core.extras import require
from snugbatch.core.files import write_whole
from snugbatch.core.problems import count
from snugbatch.core.quoting import visible
from snugbatch.core.types import StrPath
from snugbatch.datasets.epochs import plan as make_plan
from snugbatch.datasets.protocol import Dataset
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy
from snugbatch.report.commands import as_call, as_command, as_python, plan_options
from snugbatch.report.drawings import draw_batches
from snugbatch.report.losses import build_problems, losses, stores_in
from snugbatch.report.nearby import best_of, nearby_settings
from snugbatch.report.verdict import figures, percent


class Report:
    """What an epoch will be like, to look at before training: its waste, its losses and some real batches.

    `data` is a dataset or bare sizes. `strategy` is a strategy, planned with the `options` of `snugbatch.plan`, or a
    finished `Plan` of that data. A notebook shows the report in place.
    """

    def __init__(self, data: Dataset | ArrayLike, strategy: Strategy | Plan, **options: Any) -> None:
        require_extra()
        if not isinstance(strategy, Plan):
            plan = make_plan(data, strategy, **options)
        elif options:
            raise TypeError(
                f"the plan is already made; pass {', '.join(options)} to snugbatch.plan, or give a strategy"
            )
        elif (samples := len(data)) != len(strategy.sizes):  # type: ignore[arg-type]
            raise ValueError(f"the plan is of {count(len(strategy.sizes), 'sample')}, but the data has {samples:,}")
        else:
            plan = strategy
        self.plan = plan
        #: The whole page.
        self.html: str = _templates().get_template("page.html").render(_context(data, plan))

    def save(self, path: StrPath) -> None:
        """Write the page as one file, whole or not at all."""
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, self.html.encode())

    def __repr__(self) -> str:
        return f"<Report of {self.plan}>"

    def _repr_html_(self) -> str:
        # A frame of its own keeps the page's styles and the notebook's apart.
        style = "width: 100%; height: 720px; border: 1px solid #d8dee6; border-radius: 6px; resize: vertical"
        return f'<iframe title="snugbatch report" sandbox="" style="{style}" srcdoc="{escape(self.html)}"></iframe>'


def require_extra() -> None:
    for module in ("jinja2", "matplotlib"):
        require(module, extra="report", purpose="The HTML report")


def _context(data: object, plan: Plan) -> dict[str, Any]:
    from snugbatch.report.charts import load_chart, size_charts

    found, settings, columns = figures(data, plan), nearby_settings(data, plan), _column_names(data, plan)
    best, options = best_of(settings), plan_options(plan)
    return {
        "version": __version__,
        "title": " + ".join(Path(store.path).absolute().name for store in stores_in(data)) or "Your data",
        "kind": getattr(data, "kind", None),
        "plan": plan,
        "method": plan.strategy.name,
        "columns": columns,
        "found": found,
        "losses": losses(data, plan, found),
        "charts": size_charts(plan, columns),
        "load": load_chart(plan),
        "drawings": draw_batches(data, plan),
        "settings": settings,
        "best": best,
        "command": as_command(data, best.strategy, options),
        "call": as_call(best.strategy, options),
        "problems": build_problems(data),
    }


def _column_names(data: object, plan: Plan) -> list[str]:
    columns = 1 if plan.sizes.ndim == 1 else plan.sizes.shape[1]
    if len(names := list(getattr(data, "size_columns", ()))) == columns:
        return names
    if columns == 1:
        return ["length"]
    return [f"column {column}" for column in range(columns)]


@cache
def _templates() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("snugbatch.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "as_python": as_python,
        "clip": _clip,
        "count": count,
        "number": "{:,}".format,
        "percent": percent,
        "share": lambda share: f"{100 * share:.4g}%",
    }
    return environment


def _clip(text: object, most: int = 200) -> str:
    """A user's text, with its middle left out if it is long, and with control characters written out."""
    text = str(text)
    text = visible(text if len(text) <= 2 * most else text[:most] + text[-most:])
    return text if len(text) <= most else f"{text[: most * 2 // 3]} … {text[-most // 3 :]}"
