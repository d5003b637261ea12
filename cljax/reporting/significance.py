"""Two-sided t-tests of final accuracy between groups of runs."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

from scipy import stats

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
    moments = [x for v in (a, b) for x in (statistics.fmean(v), statistics.stdev(v), len(v))]
    result = stats.ttest_ind_from_stats(*moments, equal_var=False)
    return TTest(float(result.statistic), float(result.pvalue))


def paired(a: Sequence[float], b: Sequence[float]) -> TTest | None:
    """Tests the mean of a − b, pair by pair."""
    if len({round(x - y, 9) for x, y in zip(a, b, strict=True)}) < 2:
        return None
    result = stats.ttest_rel(a, b)
    return TTest(float(result.statistic), float(result.pvalue))


def comparisons(section: Section) -> Table:
    rows = [_row(a, b) for b, a in _pairs(section.groups)]
    return Table(
        "t-tests of final accuracy",
        ["A", "B", "Seeds of A", "Seeds of B", "A − B", "t", "p", "Shared seeds", "Paired p"],
        rows,
        "t and p are Welch's, two-sided. The paired test is on the seeds that both have: a seed "
        "also fixes the tasks' angles or permutations. No p is corrected for the number of "
        f"comparisons, which is {len(rows)}.",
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
        *(unpaired.t if unpaired else None, _p(unpaired), len(shared), _p(by_seed)),
    ]


def _p(test: TTest | None) -> Number | None:
    return Number(test.p, f"{test.p:.4f}" if test.p >= 1e-4 else "< 0.0001") if test else None
