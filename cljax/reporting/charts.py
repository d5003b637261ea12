"""Line and bar charts over seeds, as SVG for the page and as PDF for a paper."""

import contextlib
import dataclasses
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cljax.reporting.formats import printable

# Paul Tol's colours, which most colour-blind readers can tell apart.
COLOURS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee7733", "#332288")
GUIDE_COLOUR = "#8a919c"
_MARKERS = "os^DvPX*"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a dollar sign in a name is no formula
    "text.usetex": False,
    "font.size": 9,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "cljax",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GUIDE_COLOUR,
    "axes.axisbelow": True,
    "grid.color": "#e6e8ec",
}


@dataclasses.dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[Any]
    values: np.ndarray  # [seeds, len(x)]


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    is_bar: bool = False
    guides: Sequence[Series] = ()


def charts_of(chart: Chart) -> list[Chart]:
    """Cuts a chart into as few even ones as give each series a colour of its own."""
    count = math.ceil(len(chart.series) / len(COLOURS))
    size = math.ceil(len(chart.series) / count) if count else 1
    starts = range(0, len(chart.series), size)
    return [dataclasses.replace(chart, series=chart.series[i : i + size]) for i in starts]


@contextlib.contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a name in another script
        yield


def draw(chart: Chart, colours: Mapping[str, str]) -> tuple[bytes, bytes]:
    """Returns an SVG with no legend, which the page sets as text, and a PDF with one."""
    with style():
        figure = Figure((4.8, 3.2))
        axes = figure.subplots()
        everything = [*chart.series, *chart.guides]
        xs = [x for series in everything for x in series.x]
        is_named = chart.is_bar or not all(isinstance(x, int | float) for x in xs)
        names = list(dict.fromkeys(map(str, xs))) if is_named else []
        handles = []
        for index, series in enumerate(everything):
            x = np.array([names.index(str(x)) for x in series.x] if is_named else series.x, float)
            handles.append(_draw_series(axes, chart, index, x, colours.get(series.label, "")))
        if is_named:
            is_crowded = sum(map(len, names)) > 48
            options: dict[str, Any] = {"rotation": 60, "ha": "right"} if is_crowded else {}
            axes.set_xticks(range(len(names)), [printable(name) for name in names], **options)
        elif all(isinstance(x, int) for x in xs):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel=printable(chart.x_label), ylabel=printable(chart.y_label))
        axes.grid(axis="y")
        svg = save(figure, "svg")
        labels = [textwrap.fill(printable(series.label), 48) for series in everything]
        axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False)
        axes.set_title(printable(chart.title), fontsize=10)
        return svg, save(figure, "pdf")


def _draw_series(axes: Axes, chart: Chart, index: int, x: np.ndarray, colour: str) -> Any:
    if index >= len(chart.series):
        guide = chart.guides[index - len(chart.series)].values[0]
        return axes.plot(x, guide, "--", color=GUIDE_COLOUR, linewidth=1, zorder=1.5)[0]
    values = np.ma.masked_invalid(chart.series[index].values)  # a seed may have no value at an x
    mean = values.mean(axis=0).filled(np.nan)
    with np.errstate(all="ignore"):
        deviation = values.std(axis=0, ddof=1).filled(np.nan) if len(values) > 1 else None
    if chart.is_bar:
        width = 0.8 / len(chart.series)
        centres = x - 0.4 + width * (index + 0.5)
        return axes.bar(centres, mean, width, yerr=deviation, color=colour, error_kw={"lw": 0.7})
    if deviation is not None:
        axes.fill_between(x, mean - deviation, mean + deviation, color=colour, alpha=0.13, lw=0)
    return axes.plot(x, mean, color=colour, marker=_MARKERS[index], markersize=3, lw=1.4)[0]


def save(figure: Figure, kind: str) -> bytes:
    file = io.BytesIO()
    undated = {"Date" if kind == "svg" else "CreationDate": None}  # the same runs, the same bytes
    box = figure.get_tightbbox().padded(0.1)  # "tight" would draw the whole figure once more
    figure.savefig(file, format=kind, bbox_inches=box, metadata=undated)
    return file.getvalue()
