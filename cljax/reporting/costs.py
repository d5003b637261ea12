"""Accuracy against what it costs, with the frontier of the runs that no cheaper one beats."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from cljax.reporting.charts import Chart, Series
from cljax.reporting.groups import Group, bucket

Point = tuple[float, float]


def frontier(points: Iterable[Point]) -> list[Point]:
    """Of (cost, accuracy), those that are more accurate than all others that cost no more."""
    best: list[Point] = []
    for cost, accuracy in sorted(points, key=lambda point: (point[0], -point[1])):
        if not best or accuracy > best[-1][1]:
            best.append((cost, accuracy))
    return best


def cost_charts(groups: Sequence[Group]) -> list[Chart]:
    charts = [
        _chart(groups, "bytes kept", "Memory, bytes", lambda group: group.count("memory_bytes")),
        _chart(groups, "arithmetic", "Training, FLOP", lambda group: group.flops),
    ]
    return [chart for chart in charts if sum(len(series.x) for series in chart.series) > 1]


def _chart(
    groups: Sequence[Group], name: str, axis: str, cost_of: Callable[[Group], float | None]
) -> Chart:
    known = [(cost, group) for group in groups if (cost := cost_of(group)) is not None]
    series = []
    for alike in bucket(known, lambda pair: pair[1].method):
        values = np.full((max(len(group.runs) for _, group in alike), len(alike)), np.nan)
        for index, (_, group) in enumerate(alike):
            values[: len(group.runs), index] = [r.results["final_accuracy"] for r in group.runs]
        method = alike[0][1].method
        series.append(Series(method, [cost for cost, _ in alike], values, method))
    best = frontier((cost, group.accuracy.mean) for cost, group in known)
    guide = Series("Frontier", [x for x, _ in best], np.array([[y for _, y in best]]))
    title = f"Accuracy against {name}"
    return Chart(title, axis, "Final accuracy, %", series, guides=[guide], is_scatter=True)
