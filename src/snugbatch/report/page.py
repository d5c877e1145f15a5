"""The report: one page that needs no network and runs no script."""

from functools import cache, partial
from html import escape
from pathlib import Path
from typing import Any, Self

from numpy.typing import ArrayLike

from snugbatch import __version__
from snugbatch.core.extras import require
from snugbatch.core.files import write_whole
from snugbatch.core.problems import count, quote
from snugbatch.core.types import StrPath
from snugbatch.datasets.epochs import plan as make_plan
from snugbatch.datasets.protocol import Dataset
from snugbatch.loading.streaming.stream import Stream
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy
from snugbatch.report.account import account_of, stores_in
from snugbatch.report.advice import build_advice, plan_advice, sharing_advice
from snugbatch.report.commands import as_call, as_command, as_python, plan_options
from snugbatch.report.drawings import draw_batch, draw_batches
from snugbatch.report.losses import altered, build_losses, losses
from snugbatch.report.nearby import best_of, nearby_settings
from snugbatch.report.samples import ANSWERS, sound_column, true_widths
from snugbatch.report.seconds import sizes_in_words, sound_rates, with_times
from snugbatch.report.shares import Stretch, shares_over_epoch
from snugbatch.report.streams import repeat_advice, survey
from snugbatch.report.texts import clipped
from snugbatch.report.verdict import figures, percent, waste_of

_DRAWN_PHASES = 4


class Report:
    """What an epoch will be like, to look at before training: its waste, its losses and some real batches.

    `data` is a dataset or bare sizes. `strategy` is a strategy, planned with the `options` of `snugbatch.plan`, or a
    finished `Plan` of that data. A notebook shows the report in place.
    """

    def __init__(self, data: Dataset | ArrayLike, strategy: Strategy | Plan, **options: Any) -> None:
        require_extra()
        self._render("epoch.html", _epoch_context(data, _plan_of(data, strategy, options)))

    @classmethod
    def from_stream(cls, stream: Stream) -> Self:
        """A stream's whole run, which is not advanced. `plan` is of the updates that the waste is measured on."""
        require_extra()
        if not isinstance(stream, Stream):
            raise TypeError(f"{quote(stream)} is no Stream; for an epoch, call Report(data, strategy)")
        report = cls.__new__(cls)
        report._render("stream.html", _stream_context(stream))
        return report

    def save(self, path: StrPath) -> None:
        """Write the page as one file, whole or not at all."""
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, self.html.encode())

    def __repr__(self) -> str:
        return f"<Report of {self.plan}>"

    def _render(self, template: str, context: dict[str, Any]) -> None:
        self.plan: Plan = context["plan"]
        #: The whole page.
        self.html: str = _templates().get_template(template).render(context)

    def _repr_html_(self) -> str:
        # A frame of its own keeps the page's styles and the notebook's apart.
        style = "width: 100%; height: 720px; border: 1px solid #d8dee6; border-radius: 6px; resize: vertical"
        return f'<iframe title="snugbatch report" sandbox="" style="{style}" srcdoc="{escape(self.html)}"></iframe>'


def require_extra() -> None:
    for module in ("jinja2", "matplotlib"):
        require(module, extra="report", purpose="The HTML report")


def _plan_of(data: Dataset | ArrayLike, strategy: Strategy | Plan, options: dict[str, Any]) -> Plan:
    if isinstance(data, Stream):
        raise TypeError("a stream has its own strategies and options; call Report.from_stream(stream)")
    if not isinstance(strategy, Plan):
        return make_plan(data, strategy, **options)
    if options:
        raise TypeError(f"the plan is already made; pass {', '.join(options)} to snugbatch.plan, or give a strategy")
    if (samples := len(data)) != len(strategy.sizes):  # type: ignore[arg-type]
        raise ValueError(f"the plan is of {count(len(strategy.sizes), 'sample')}, but the data has {samples:,}")
    return strategy


def _epoch_context(data: object, plan: Plan) -> dict[str, Any]:
    from snugbatch.report.charts import load_chart, size_charts

    common, settings = _common_context(data, data, plan), nearby_settings(data, plan)
    best, options, lost = best_of(settings), plan_options(plan), losses(data, plan, common["found"])
    advice = [*plan_advice(data, plan, lost), *sharing_advice(common["found"])]
    advised = with_times(best.strategy, sound_rates(data))
    return common | {
        "losses": lost,
        "advice": [*advice, *build_advice(common["account"], common["kind"])],
        "stretches": shares_over_epoch(data, plan),
        "charts": size_charts(plan, common["columns"], true_widths(data), sound_column(data)),
        "load": load_chart(plan),
        "drawings": draw_batches(data, plan),
        "settings": settings,
        "best": best,
        "command": as_command(data, advised, options),
        "call": as_call(advised, options),
    }


def _stream_context(stream: Stream) -> dict[str, Any]:
    """The waste and the batches are those of a few updates, planned as if each phase began where the stream is."""
    spans, stats, surveyed = stream._spans, stream.stats, survey(stream)
    trials = [stream._trial(span) for span in spans[:_DRAWN_PHASES]]
    common = _common_context(stream, trials[0].data, trials[0].plan)
    return common | {
        "stream": stream,
        "stats": stats,
        "spans": spans,
        "concatenates": surveyed.concatenates,
        "trial_updates": trials[0].updates,
        "losses": surveyed.losses + [loss for loss in build_losses(stream) if loss.count],
        "advice": [*repeat_advice(stats), *surveyed.advice, *build_advice(common["account"], common["kind"])],
        "stretches": [
            Stretch(span.first, span.stop, [one.shares[number] for one in stats.values()])
            for number, span in enumerate(spans)
        ],
        "drawings": [
            draw_batch(trial.data, trial.plan.batch(0), f"A batch of phase {number}")
            for number, trial in enumerate(trials, 1)
        ],
    }


def _common_context(whole: object, data: object, plan: Plan) -> dict[str, Any]:
    """`plan` is of `data`, which is the `whole` or an excerpt of it."""
    found, rates = figures(data, plan), sound_rates(data)
    return {
        "version": __version__,
        "title": " + ".join(Path(store.path).absolute().name for store in stores_in(whole)) or "Your data",
        "kind": getattr(data, "kind", None),
        "plan": plan,
        "method": plan.strategy.name,
        "columns": (columns := _column_names(data, plan)),
        "block_names": ANSWERS if getattr(data, "kind", None) == "preferences" else columns,
        "found": found,
        "waste_of": partial(waste_of, found=found),
        "as_python": lambda strategy: as_python(with_times(strategy, rates)),
        "sizes_in_words": partial(sizes_in_words, rates=rates),
        "account": account_of(whole),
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
        "altered": altered,
        "clip": clipped,
        "count": count,
        "number": "{:,}".format,
        "percent": percent,
        "share": lambda share: f"{100 * share:.4g}%",
    }
    return environment
