"""The distribution of sizes and the load of each step, as SVG. No text of the user's goes into a picture."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import style, ticker
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from snugbatch.core.problems import count
from snugbatch.core.types import Array
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Packed, Padded, PaddedPairs
from snugbatch.report.pictures import data_url

_BINS = 60
_MOST_STEPS = 120
_MOST_COLUMNS = 6
_MOST_BUCKET_LINES = 100
# A limit so many times the longest sample would squash a linear axis.
_FAR = 4
# A tail so many times the median would, too; and beside a bar so many times as high, the lowest cannot be seen.
_LONG_TAIL, _TOWERING = 16, 100
_BARS, _LOAD, _OVER, _MARK = "#4c7fd9", "#a9c2ee", "#e0813a", "#1c2430"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "snugbatch",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#b9c1cc",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e9edf2",
    "xtick.color": "#5b6675",
    "ytick.color": "#5b6675",
    "ytick.left": False,
}


@dataclass(frozen=True)
class Chart:
    title: str
    summary: str
    url: str


def size_charts(
    plan: Plan, names: list[str], lines: tuple[Array, Array] | None, sound: tuple[int, int] | None
) -> list[Chart]:
    """One histogram for each column of sizes, with its limit; for images, one of ratios with the buckets.

    `lines` are true widths, each with its `max_width`. Planned widths would hide a tail in the last bar. `sound` is
    a column with its sample rate.
    """
    if not len(plan.sizes):
        return []
    with style.context(["default", _STYLE]):  # whatever the user's own style is
        if plan.strategy.resizes:
            return [_ratio_chart(plan)]
        columns = plan.sizes.reshape(len(plan.sizes), -1).T
        limits = _limits(plan.strategy, len(columns))
        rates = [sound[1] if sound and sound[0] == column else None for column in range(len(columns))]
        charts = list(map(_length_chart, names[:_MOST_COLUMNS], columns, limits, rates))
        if lines is not None and (lines[0] > lines[1]).any():
            charts.insert(0, _length_chart("true width", lines[0], ("max_width", int(lines[1].min()))))
        return charts


def load_chart(plan: Plan) -> Chart | None:
    """The area of each step's batches. The gap between its smallest and its largest is time that ranks wait."""
    if not len(plan):
        return None
    shown = np.linspace(0, len(plan) - 1, min(len(plan), _MOST_STEPS)).round().astype(np.int64)
    costs, edges = plan._step_areas()[shown], np.append(shown, shown[-1] + max(len(plan) // _MOST_STEPS, 1))
    with style.context(["default", _STYLE]):
        figure, axes = _new_axes()
        axes.stairs(costs.max(axis=1), edges, fill=True, color=_OVER, linewidth=0)
        axes.stairs(costs.min(axis=1), edges, fill=True, color=_LOAD, linewidth=0)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
        axes.xaxis.set_major_formatter(_short_number)
        url = _url(figure)
    summary = "pixels in a batch" if plan.strategy.resizes else "cells in a batch, padding included"
    if plan.world_size > 1:
        summary += "; orange is the gap between ranks"
    return Chart("Load by step" + (f", at {len(shown)} steps" if len(shown) < len(plan) else ""), summary, url)


def _limits(strategy: Packed | Padded, columns: int) -> list[tuple[str, int] | None]:
    """For each column, the option that bounds a sample's length, and that bound."""
    longest = strategy.length_limits(columns).tolist()
    if strategy.packs:
        row = "row" if strategy.sides == 1 else "half a row"
        return [("max_length" if longest[0] == strategy.max_length != strategy.capacity else row, longest[0])]
    caps = zip(strategy.caps("budget", columns), strategy.caps("max_length", columns), strict=True)
    name = "half the budget" if isinstance(strategy, PaddedPairs) else "budget"
    return [
        ("max_length" if limit == max_length else name, limit) if budget or max_length else None
        for limit, (budget, max_length) in zip(longest, caps, strict=True)
    ]


def _length_chart(name: str, sizes: Array, limit: tuple[str, int] | None, rate: int | None = None) -> Chart:
    """With a sample `rate`, the sizes are shown as seconds."""

    def amount(size: int) -> str:
        return f"{size / rate:,.2f} s" if rate else f"{size:,}"

    unit = rate or 1
    shortest, median, most, longest = np.percentile(sizes, [0, 50, 99, 100], method="lower").tolist()
    summary = (
        f"shortest {amount(shortest)}, median {amount(median)}, 99% up to {amount(most)}, longest {amount(longest)}"
    )
    bound = limit[1] if limit else longest
    end = max(longest, bound) + 1
    figure, axes = _new_axes()
    if is_long := end > _FAR * max(most, 1) or longest > _LONG_TAIL * max(median, 1):
        # A length of 0 is drawn at 1.
        sizes, start = np.maximum(sizes, 1), max(shortest, 1)
        edges = np.geomspace(start, max(longest + 1, 2 * start), _BINS + 1).round()
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if end < 300 * start else (1,), numticks=9))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    else:
        grain = max(int(np.gcd.reduce(sizes)), 1)  # Widths come in steps, and would leave gaps between finer bins.
        step = -(-end // (_BINS * grain)) * grain
        edges = np.arange(shortest // step * step, longest + step + 1, step)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=not rate))
    edges = np.unique(edges)
    counts, over = np.histogram(sizes, edges)[0], np.histogram(sizes[sizes > bound], edges)[0]
    axes.stairs(counts, edges / unit, fill=True, color=_OVER, linewidth=0)
    axes.stairs(counts - over, edges / unit, fill=True, color=_BARS, linewidth=0)
    axes.xaxis.set_major_formatter("{x:g} s" if rate else _short_number)
    if is_high := counts.max() > _TOWERING * counts[counts > 0].min():
        axes.set_yscale("symlog", linthresh=1)
        axes.yaxis.set_major_formatter(_short_number)
        axes.set_ylim(bottom=0)
    if logs := " and ".join(["sizes"] * is_long + ["counts"] * bool(is_high)):
        summary += f"; {logs} on a log scale"
    if limit:
        axes.axvline(at := bound / unit, color=_MARK, linestyle=(0, (4, 2)), linewidth=1)
        leftmost = axes.transAxes.inverted().transform(axes.transData.transform((at, 0)))[0] < 0.3
        side = "left" if leftmost else "right"
        axes.text(at, 1.03, f"{limit[0]} {amount(bound)}", transform=axes.get_xaxis_transform(), ha=side, color=_MARK)
        if over.any():
            summary += f"; {count(int(over.sum()), 'sample')} over the limit"
    return Chart(f"Samples by {name}", summary, _url(figure))


def _ratio_chart(plan: Plan) -> Chart:
    ratios = np.log2(plan.sizes[:, 0] / plan.sizes[:, 1])
    buckets = plan.stats.buckets
    marks = np.log2([bucket.width / bucket.height for bucket in buckets[:_MOST_BUCKET_LINES]])
    reach = max(float(np.abs(np.append(ratios, marks)).max()), 1.0) * 1.05
    figure, axes = _new_axes()
    axes.stairs(*np.histogram(ratios, _BINS + 1, (-reach, reach)), fill=True, color=_BARS, linewidth=0)
    axes.vlines(marks, 0, 1, transform=axes.get_xaxis_transform(), color=_MARK, linestyle=(0, (4, 2)), linewidth=0.8)
    if reach < 1.6:
        sides = [(1, 2), (2, 3), (1, 1), (3, 2), (2, 1)]
    else:
        powers = [1 << power for power in range(1, int(reach) + 1, -(-int(reach) // 3))]
        sides = [(1, 1), *((1, side) for side in powers), *((side, 1) for side in powers)]
    axes.set_xticks([np.log2(width / height) for width, height in sides], [f"{w}:{h}" for w, h in sides])
    return Chart("Samples by width : height", f"dashed lines mark the {count(len(buckets), 'bucket')}", _url(figure))


def _new_axes() -> tuple[Any, Any]:
    figure = Figure(figsize=(4.8, 2.1))
    axes = figure.add_axes((0.11, 0.12, 0.86, 0.77))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(4, integer=True))
    axes.yaxis.set_major_formatter(_short_number)
    return figure, axes


def _short_number(value: float, _position: object) -> str:
    for size, letter in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if value >= size:
            return f"{value / size:g}{letter}"
    return f"{value / 1e3:g}k" if value >= 1e4 else f"{value:,.0f}"


def _url(figure: Any) -> str:
    file = io.BytesIO()
    FigureCanvasSVG(figure).print_svg(file, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return data_url("image/svg+xml", file.getvalue())
