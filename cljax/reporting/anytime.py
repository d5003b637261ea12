"""The scores that `run.eval_steps` takes within tasks, as curves."""

import contextlib
import json
from collections.abc import Sequence

import numpy as np

from cljax.experiment.run_folder import RunFolder
from cljax.reporting.charts import Chart, Series, charts_of
from cljax.reporting.groups import Group
from cljax.reporting.runs import Run


def anytime_charts(groups: Sequence[Group]) -> list[Chart]:
    curves = []
    for group in groups:
        if scored := [scores for run in group.runs if (scores := _scores(run))]:
            steps = sorted({step for scores in scored for step in scores})
            values = np.array([[scores.get(step, np.nan) for step in steps] for scores in scored])
            curves.append(Series(group.label, steps, values, group.method))
    return charts_of(Chart("Anytime accuracy", "Steps", "Accuracy, %", curves))


def _scores(run: Run) -> dict[int, float]:
    """Empty if only the run's results were copied here."""
    if run.results.get("anytime_accuracy") is not None:
        with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
            rows = map(json.loads, RunFolder(run.path).metrics.read_text().splitlines())
            return {int(r["step"]): float(r["accuracy"]) for r in rows if r["stage"] == "anytime"}
    return {}
