"""Two-sided t-tests of final accuracy between groups of runs."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence

from scipy.special import stdtr

from cljax.reporting.formats import Cell, Number, Table
from cljax.reporting.groups import Group, Section


@dataclasses.dataclass(frozen=True)
class TTest:
    t: float
    p: float


def welch(a: Sequence[float], b: Sequence[float]) -> TTest | None:
    """Tests mean(a) − mean(b). There is no test without two values each, or without variance."""
    if min(len(a), len(b)) < 2 or len(set(a)) == len(set(b)) == 1:
        return None
    u, v = (statistics.variance(values) / len(values) for values in (a, b))
    freedom = (u + v) ** 2 / (u**2 / (len(a) - 1) + v**2 / (len(b) - 1))
    return _two_sided((statistics.fmean(a) - statistics.fmean(b)) / math.sqrt(u + v), freedom)


def paired(a: Sequence[float], b: Sequence[float]) -> TTest | None:
    """Tests the mean of a − b, pair by pair."""
    gaps = [x - y for x, y in zip(a, b, strict=True)]
    if len({round(gap, 9) for gap in gaps}) < 2:
        return None
    error = statistics.stdev(gaps) / math.sqrt(len(gaps))
    return _two_sided(statistics.fmean(gaps) / error, len(gaps) - 1)


def _two_sided(t: float, freedom: float) -> TTest:
    return TTest(t, float(2 * stdtr(freedom, -abs(t))))


def holm(values: Sequence[float | None]) -> list[float | None]:
    """Holm (1979): of m p-values the k-th smallest becomes max over j ≤ k of (m − j + 1)·pⱼ."""
    ranked = sorted((p, index) for index, p in enumerate(values) if p is not None)
    corrected, highest = list(values), 0.0
    for rank, (p, index) in enumerate(ranked):
        corrected[index] = highest = min(max(highest, (len(ranked) - rank) * p), 1.0)
    return corrected


def comparisons(section: Section) -> Table:
    header = ["A", "B", "Seeds of A", "Seeds of B", "A − B", "t", "p", "Shared seeds", "Paired p"]
    rows = [_row(a, b) for b, a in _pairs(section.groups)]
    for column in map(header.index, ("p", "Paired p")):
        corrected = holm([getattr(row[column], "value", None) for row in rows])
        for row, p in zip(rows, corrected, strict=True):
            row.append(_p(p))
    return Table(
        "t-tests of final accuracy",
        [*header, "p, Holm", "Paired p, Holm"],
        rows,
        "t and p are Welch's, two-sided. The paired test is on the seeds that both have: a seed "
        "also fixes the tasks' angles or permutations. The last columns are corrected by Holm's "
        f"method for the number of comparisons, which is {len(rows)}.",
    )


def _pairs(groups: Sequence[Group]) -> list[tuple[Group, Group]]:
    """Pairs within a family come first. Across families, only like is compared with like."""
    pairs = list(itertools.combinations([group for group in groups if len(group.runs) > 1], 2))
    return [(a, b) for a, b in pairs if a.family == b.family] + [
        (a, b)
        for a, b in pairs
        if a.family != b.family
        and (a.buffer == b.buffer or None in (a.buffer, b.buffer) or a.method == b.method)
        and (a.variant == b.variant or _is_alone(a, groups) or _is_alone(b, groups))
    ]


def _is_alone(group: Group, groups: Sequence[Group]) -> bool:
    """A method that ran with one changed setting only would otherwise meet no other."""
    namesakes = sum((g.method, g.buffer) == (group.method, group.buffer) for g in groups)
    return bool(group.variant) and namesakes == 1


def _row(a: Group, b: Group) -> list[Cell]:
    x, y = ({run.seed: run.results["final_accuracy"] for run in g.runs} for g in (a, b))
    shared = sorted(x.keys() & y.keys())
    unpaired = welch(list(x.values()), list(y.values()))
    by_seed = paired([x[seed] for seed in shared], [y[seed] for seed in shared])
    difference = statistics.fmean(x.values()) - statistics.fmean(y.values())
    return [
        *(a.label, b.label, len(x), len(y)),
        Number(difference, f"{difference:+.2f}"),
        *(unpaired.t if unpaired else None, _p(unpaired.p if unpaired else None)),
        *(len(shared), _p(by_seed.p if by_seed else None)),
    ]


def _p(p: float | None) -> Number | None:
    return None if p is None else Number(p, f"{p:.4f}" if p >= 1e-4 else "< 0.0001")
