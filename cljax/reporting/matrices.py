"""A section's accuracy matrices, and the curves that come from them."""

import io
import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import imsave

from cljax.reporting.charts import Chart, Series, charts_of, save, style
from cljax.reporting.formats import printable
from cljax.reporting.groups import Group

_COLUMNS = 4


def accuracy_charts(groups: Sequence[Group]) -> list[Chart]:
    curves, last_rows = [], []
    for group in groups:
        matrices = group.matrices()
        _, rows, columns = matrices.shape
        tasks = list(range(1, columns + 1))
        if columns == 1:
            continue
        if rows == columns:
            seen = np.tril(matrices).sum(axis=2) / tasks
            curves.append(Series(group.label, tasks, seen, group.method))
        else:  # joint training has only the last point
            last = matrices[:, -1:].mean(axis=2)
            curves.append(Series(group.label, [columns], last, group.method))
        last_rows.append(Series(group.label, tasks, matrices[:, -1], group.method))
    along = charts_of(Chart("On the tasks seen so far", "Tasks learned", "Accuracy, %", curves))
    at_end = charts_of(Chart("On each task, at the end", "Task", "Accuracy, %", last_rows))
    return [chart for pair in zip(along, at_end, strict=True) for chart in pair]


def matrix_png(matrix: np.ndarray) -> bytes:
    """One pixel for each cell. The page enlarges it."""
    file = io.BytesIO()
    imsave(file, matrix, vmin=0, vmax=100, cmap="viridis", format="png")
    return file.getvalue()


def matrices_pdf(groups: Sequence[Group]) -> bytes:
    columns = min(len(groups), _COLUMNS)
    rows = math.ceil(len(groups) / columns)
    with style():
        figure = Figure((2.5 * columns + 0.8, 2.9 * rows))
        grid = figure.add_gridspec(rows, columns, left=0, right=1, bottom=0, top=1, hspace=0.5)
        for index, group in enumerate(groups):
            matrix = group.mean_matrix()
            height, width = matrix.shape
            axes = figure.add_subplot(grid[index])
            extent = (0.5, width + 0.5, height + 0.5, 0.5)
            image = axes.imshow(
                matrix, "viridis", vmin=0, vmax=100, extent=extent, interpolation="none"
            )
            axes.set(xticks=sorted({1, width}), yticks=sorted({1, height}), xlabel="On task")
            axes.set_ylabel("" if index % columns else "After task")
            axes.set_title(textwrap.fill(printable(group.label), 30), fontsize=9, y=1)
            if index == columns - 1:
                figure.colorbar(image, cax=axes.inset_axes((1.06, 0, 0.05, 1)), label="%")
        return save(figure, "pdf")
