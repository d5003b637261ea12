"""Sets the analyses of a section's runs side by side. It knows their format, not their names."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cljax.errors import UserError, first_line
from cljax.io.storage import read_json
from cljax.reporting.charts import Chart, Series, charts_of
from cljax.reporting.formats import Cell, Table
from cljax.reporting.groups import Group, Section, Spread, bucket
from cljax.reporting.runs import LeftOut, Run
from cljax.reporting.settings import describe, differing, key_of
from cljax.reporting.summaries import NAME_HEADER, Matches, name_cells, published_value


@dataclasses.dataclass(frozen=True)
class Record:
    """One analysis of one run."""

    name: str
    group: Group
    run: Run
    content: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One analysis across a section. `pictures` are labelled PNGs of those with no plot."""

    name: str
    table: Table
    charts: list[Chart]
    pictures: list[tuple[str, bytes]]


def compare_analyses(section: Section, matches: Matches) -> tuple[list[Comparison], list[LeftOut]]:
    records, left_out = [], []
    for group in section.groups:
        for run in group.runs:
            folder = run.path / "analyses"
            for path in sorted(folder.glob("*.json")) if folder.is_dir() else []:
                name = f"{run.name}/analyses/{path.name}"
                try:
                    records.append(Record(path.stem, group, run, _checked(read_json(path))))
                except UserError as error:
                    left_out.append(LeftOut(name, str(error).replace(f"{folder}/", "")))
                except (AttributeError, KeyError, TypeError, ValueError) as error:
                    left_out.append(LeftOut(name, f"It is damaged: {first_line(error)}."))
    records.sort(key=lambda record: record.name)
    return [_compare(same, matches) for same in bucket(records, lambda r: r.name)], left_out


def _checked(content: dict[str, Any]) -> dict[str, Any]:
    content |= {"summary": dict(content["summary"]), "settings": dict(content["settings"])}
    if plot := content.setdefault("plot", None):
        plot |= {key: str(plot[key]) for key in ("kind", "x_label", "y_label")}
        for values in plot["series"].values():
            if np.array(values, float).shape != (len(plot["x"]),):
                raise ValueError("a series does not fit its x values")
    return content


def _compare(records: Sequence[Record], matches: Matches) -> Comparison:
    # Only these may be averaged: one group's seeds, analysed with the same settings.
    sets = bucket(records, lambda record: [record.group.label, record.content["settings"]])
    varying = differing(record.content["settings"] for record in records)
    manners = [describe({k: s[0].content["settings"].get(k) for k in varying}) for s in sets]
    labels = [
        "; ".join(filter(None, [same[0].group.label, manner]))
        for same, manner in zip(sets, manners, strict=True)
    ]
    labelled = dict(zip(labels, sets, strict=True))
    table = _table(sets, manners, matches)
    return Comparison(records[0].name, table, _charts(labelled), _pictures(labelled))


def _table(sets: Sequence[Sequence[Record]], manners: Sequence[str], matches: Matches) -> Table:
    name, contents = sets[0][0].name, [record.content for same in sets for record in same]
    labels = list(dict.fromkeys(label for content in contents for label in content["summary"]))
    notes = [str(content.get("note") or "") for content in contents]
    rows = []
    for same, manner in zip(sets, manners, strict=True):
        group = same[0].group
        figures = matches.get(group.label, ())
        row: list[Cell] = [*name_cells(group), manner, len(same)]
        for label in labels:
            ours = Spread.of([record.content["summary"].get(label) for record in same])
            shown = [figure for figure in figures if ours and figure.metric == f"{name}/{label}"]
            row += [ours, published_value(shown, f"{name}/{label}")]
            notes += [f"Published {label}: {f.source}. {f.note}".strip() for f in shown]
        rows.append(row)
    header = [*NAME_HEADER, "Analysed with", "Seeds"]
    header += [text for label in labels for text in (label, f"{label}, published")]
    title = " / ".join(dict.fromkeys(str(content.get("title") or name) for content in contents))
    return Table(
        title, header, rows if labels else [], " ".join(dict.fromkeys(filter(None, notes)))
    )


def _charts(labelled: Mapping[str, Sequence[Record]]) -> list[Chart]:
    """Each series of the analysis gets a chart, in which the groups are overlaid."""
    found: list[tuple[tuple[str, ...], str, Series]] = []
    for label, same in labelled.items():
        plots = [record.content["plot"] for record in same if record.content["plot"]]
        if not plots:
            continue
        if len({key_of([plot["x"], list(plot["series"])]) for plot in plots}) > 1:
            label, plots = f"{label}; one seed", plots[:1]
        axes = tuple(plots[0][key] for key in ("kind", "x_label", "y_label"))
        for name in plots[0]["series"]:
            values = np.array([plot["series"][name] for plot in plots], float)
            series = Series(label, plots[0]["x"], values, same[0].group.method)
            found.append((axes, name, series))
    charts = []
    for same_axes in bucket(found, lambda entry: entry[0]):
        kind, x_label, y_label = same_axes[0][0]
        by_name = {
            same[0][1]: [series for *_, series in same]
            for same in bucket(same_axes, lambda entry: entry[1])
        }
        measured = {name: many for name, many in by_name.items() if not _is_guide(many)} or by_name
        guides = [
            dataclasses.replace(many[0], label=name)
            for name, many in by_name.items()
            if name not in measured
        ]
        for name, many in measured.items():
            title = name if len(measured) > 1 else ""
            charts += charts_of(Chart(title, x_label, y_label, many, kind == "bar", guides))
    return charts


def _is_guide(many: Sequence[Series]) -> bool:
    """A series that is the same for every run, such as perfect calibration, is drawn once."""
    rows = [key_of([series.x, row.tolist()]) for series in many for row in series.values]
    return len(rows) > 1 and len(set(rows)) == 1


def _pictures(labelled: Mapping[str, Sequence[Record]]) -> list[tuple[str, bytes]]:
    pictures = []
    for label, (first, *_) in labelled.items():
        path = first.run.path / "analyses" / f"{first.name}.png"
        if not first.content["plot"] and path.exists():
            pictures.append((f"{label}, seed {first.run.seed}", path.read_bytes()))
    return pictures
