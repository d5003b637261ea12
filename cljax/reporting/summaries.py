"""The report's tables of accuracy, cost and runs."""

from collections.abc import Mapping, Sequence

from cljax.reporting.fairness import cautions
from cljax.reporting.formats import Cell, Number, Table, printable
from cljax.reporting.groups import Group, Section, Spread, bucket
from cljax.reporting.published import POOLED, Published
from cljax.reporting.tables import table

METRICS = {
    "final_accuracy": "Final accuracy",
    POOLED: "Pooled",
    "task_il_accuracy": "Task-IL",
    "average_incremental_accuracy": "Average incremental",
    "average_incremental_pooled_accuracy": "Average incremental, pooled",
    "anytime_accuracy": "Anytime",
    "backward_transfer": "Backward transfer",
    "forward_transfer": "Forward transfer",
    "forgetting": "Forgetting",
}
NAME_HEADER = ("Method", "Buffer", "Settings")
_MEMORY = "Memory, bytes"
_SPREAD_NOTE = "Mean ± sample standard deviation over seeds."
_NOT_TRAINING = ("other", "data", "compile", "evaluation", "checkpoints", "total")

# The published figures whose settings a group has, by the group's label.
Matches = Mapping[str, Sequence[Published]]


def name_cells(group: Group) -> list[Cell]:
    return [group.method, group.buffer, group.variant]


def published_value(figures: Sequence[Published], metric: str) -> Spread | None:
    return next((figure.value for figure in figures if figure.metric == metric), None)


def overview(sections: Sequence[Section]) -> Table:
    """Each accuracy beside its bytes."""
    placed = [(group, section) for section in sections for group in section.groups]
    placed.sort(key=lambda pair: pair[0].buffer or 0)
    rows: list[list[Cell]] = []
    for alike in bucket(placed, lambda pair: pair[0].label):
        cells = {s.title: (g.spread("final_accuracy"), _memory(g)) for g, s in alike}
        pairs = (cells.get(section.title, (None, None)) for section in sections)
        rows.append([*name_cells(alike[0][0]), *(cell for pair in pairs for cell in pair)])
    header = [*NAME_HEADER, *(name for s in sections for name in (s.title, f"{s.title}, bytes"))]
    note = f"{_SPREAD_NOTE} Each benchmark's own table has the seeds and the shared settings."
    return Table("Final accuracy and bytes by benchmark", header, rows, note)


def accuracy(section: Section, matches: Matches) -> Table:
    rows: list[list[Cell]] = []
    for place, group in enumerate(section.groups, 1):
        final, pooled, *others = map(group.spread, METRICS)
        figures = matches.get(group.label, ())
        theirs, theirs_pooled = (published_value(figures, key) for key in list(METRICS)[:2])
        rank = place if section.is_validation else None
        first = rank, *name_cells(group), _memory(group), len(group.runs)
        rows.append([*first, final, theirs, pooled, theirs_pooled, *others])
    final_name, pooled_name, *rest = METRICS.values()
    header = ["Rank", *NAME_HEADER, _MEMORY, "Seeds", final_name, "Published"]
    return Table("Accuracy", [*header, pooled_name, "Published, pooled", *rest], rows, _SPREAD_NOTE)


def short_summary(section: Section) -> str:
    """The final accuracies as plain text, for the terminal."""
    full = accuracy(section, {})
    width = full.header.index("Published")
    short = Table("", full.header[:width], [row[:width] for row in full.rows])
    rows = short.without_empty_columns().texts()
    heading = Table("", [f"{section.title}: {section.detail}"], []).texts()[0][0]
    body = table(rows, text_columns=len(rows[0]) - 3)
    return "\n".join([heading, body, *map(printable, cautions(section))])


def beside_published(section: Section, matches: Matches) -> Table:
    rows: list[list[Cell]] = []
    notes: dict[str, None] = {}
    for metric, name in METRICS.items():
        for group in section.groups:
            ours = group.spread(metric)
            for figure in matches.get(group.label, ()):
                if ours and figure.metric == metric:
                    gap = ours.mean - figure.value.mean
                    numbers = len(group.runs), ours, figure.value, Number(gap, f"{gap:+.2f}")
                    rows.append([*name_cells(group), _memory(group), name, *numbers, figure.source])
                    notes |= {f"{figure.source}: {figure.note}": None} if figure.note else {}
    header = [
        *NAME_HEADER,
        _MEMORY,
        "Figure",
        "Seeds",
        "cljax",
        "Published",
        "Difference",
        "Source",
    ]
    note = " ".join(["Only runs with the paper's settings appear here.", *notes])
    return Table("Beside the papers", header, rows, note)


def cost(section: Section) -> Table:
    rows: list[list[Cell]] = []
    for group in section.groups:
        results = [run.results for run in group.runs]
        seconds = [result["seconds"] for result in results]
        training = [
            sum(s for k, s in phases.items() if k not in _NOT_TRAINING) for phases in seconds
        ]
        times = [Spread.of([phases.get("total") for phases in seconds]), Spread.of(training)]
        sizes = [_count(group, key) for key in ("parameters", "memory_bytes")]
        devices = sorted({_devices(result.get("environment", {})) for result in results})
        flops = (
            None
            if group.flops is None
            else Number(group.flops / 1e12, f"{group.flops / 1e12:,.4g}")
        )
        further = "; ".join(devices), flops, group.settings_tried
        rows.append([*name_cells(group), *times, *sizes, *further])
    return Table(
        "Time and size",
        [
            *NAME_HEADER,
            "Seconds in all",
            "Seconds training",
            "Parameters",
            _MEMORY,
            "On",
            "TFLOP",
            "Settings tried",
        ],
        rows,
        "Wall-clock time, which includes whatever else the machine was doing. Memory is what a "
        "method keeps beside the network and its optimisers. TFLOP counts the matrix arithmetic of "
        "training.",
    )


def _count(group: Group, key: str) -> Number | None:
    count = group.count(key)
    return None if count is None else Number(count, f"{count:,}")


def _memory(group: Group) -> Number | None:
    return _count(group, "memory_bytes")


def _devices(environment: Mapping[str, object]) -> str:
    kind, mesh = environment.get("device_kind", ""), environment.get("mesh")
    if kind == "cpu":
        return f"CPU, {environment.get('cpu_count')} cores"
    return f"{sum(mesh.values())} × {kind}" if isinstance(mesh, dict) else str(kind)


def all_runs(sections: Sequence[Section]) -> Table:
    rows: list[list[Cell]] = [
        [section.title, *name_cells(group), run.seed, *map(run.results.get, METRICS), run.name]
        for section in sections
        for group in section.groups
        for run in group.runs
    ]
    return Table("Each run", ["Benchmark", *NAME_HEADER, "Seed", *METRICS.values(), "Folder"], rows)
