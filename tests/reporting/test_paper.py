import csv
import json
import shutil
import subprocess

import numpy as np
import pandas
import polars
import pytest
from written_runs import write_run

import cljax
from cljax.io.paths import absolute
from cljax.reporting import formats
from cljax.reporting.charts import draw
from cljax.reporting.curves import anytime_charts, cost_charts, frontier
from cljax.reporting.fairness import cautions
from cljax.reporting.groups import make_sections
from cljax.reporting.paper import paper_table
from cljax.reporting.runs import find_runs
from cljax.reporting.significance import comparisons, holm
from cljax.reporting.styles import Palette


def sections(root):
    return make_sections(find_runs(absolute(root))[0])[0]


def amend(folder, **more):
    results = json.loads((folder / "results.json").read_text())
    (folder / "results.json").write_text(json.dumps(results | more))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, buffer, score in [
        ("joint:rot_mnist", None, 95),
        ("oewc:rot_mnist", None, 84),
        ("er:rot_mnist", 200, 80),
        ("er:rot_mnist", 500, 91),
        ("tarc:rot_mnist", 200, 88),
        ("tarc:rot_mnist", 500, 90),
        ("er:mnist360", 200, 50),
    ]:
        for seed in (0, 1):
            fields = {"method.buffer_size": buffer} if buffer else {}
            folder = root / f"{name.replace(':', '-')}-{buffer}-{seed}"
            write_run(folder, name, score + 2.0 * seed, seed, fields)
    return root


def test_the_table_marks_the_best_two_rivals_and_the_published_figures(runs):
    table = paper_table(sections(runs))
    lines = formats.as_markdown(table).splitlines()
    for expected in [
        r"| Method | mnist360, buffer 200 | rot\_mnist, buffer 200 | rot\_mnist, buffer 500 |",
        "| Joint |  | 96.00 ± 1.41 | 96.00 ± 1.41 |",
        "| oEWC |  | <ins>85.00 ± 1.41</ins> | 85.00 ± 1.41 |",
        "| ER | 51.00 ± 1.41 | 81.00 ± 1.41 | **92.00 ± 1.41** |",
        "| ER, published | 52.36 ± 1.92† | 85.18 ± 0.83† | 88.03 ± 0.94† |",
        "| ER + TARC |  | **89.00 ± 1.41** | <ins>91.00 ± 1.41</ins> |",
    ]:
        assert expected in lines
    rows = {row["Method"]: row for row in csv.DictReader(formats.as_csv(table).splitlines())}
    column = "rot_mnist, buffer 500"
    assert [rows["ER"][column + end] for end in ("", " mark")] == ["92.0", "best"]
    assert rows["ER, published"][f"{column} mark"] == "published"
    latex = formats.as_latex(table)
    assert r"\textbf{92.00 $\pm$ 1.41}" in latex and r"\cmidrule(lr){3-4}" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs a TeX with booktabs")
def test_the_tables_compile(runs, tmp_path):
    copy = shutil.copytree(runs, tmp_path / "runs")
    write_run(copy / "odd", "sgd:rot_mnist", fields={"method.name": r"a.py:[x]_$&#%{\~^}"})
    cljax.report(copy)
    tables = sorted((copy / "report_files").glob("*.tex"))
    body = "\n\n".join(table.read_text(encoding="utf-8") for table in tables)
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}%s\end{document}"
    (tmp_path / "paper.tex").write_text(document % f"\n{body}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert len(tables) > 5 and done.returncode == 0, done.stdout


def test_holm_by_hand(runs):
    assert holm([0.04, None, 0.01, 0.03, 0.005]) == pytest.approx([0.06, None, 0.03, 0.06, 0.02])
    assert holm([0.6, 0.9]) == [1, 1]
    table = comparisons(sections(runs)[1])
    columns = dict(zip(table.header, table.columns(), strict=True))
    plain, corrected = ([cell.value for cell in columns[name]] for name in ("p", "p, Holm"))
    assert len(plain) > 1 and min(corrected) == pytest.approx(len(plain) * min(plain))


def test_the_frontier_is_the_points_that_none_dominates():
    for seed in range(20):
        points = {tuple(each) for each in np.random.default_rng(seed).integers(0, 8, (12, 2))}
        kept = [p for p in points if not any(q[0] <= p[0] and q[1] >= p[1] for q in points - {p})]
        assert frontier(points) == sorted(kept)


def test_costs_and_anytime_scores_are_charted(tmp_path):
    for name, score, size, flops in [
        ("sgd", 20.0, 0, 5),
        ("er", 60.0, 900, 10),
        ("der", 50.0, 950, 7),
    ]:
        write_run(tmp_path / name, name, score)
        amend(tmp_path / name, model={"memory_bytes": size}, training_flops=flops)
    amend(tmp_path / "er", anytime_accuracy=40.0)
    rows = [("anytime", 5, 30.0), ("supervised", 7, 99.0), ("anytime", 10, 50.0)]
    lines = (json.dumps({"stage": a, "step": b, "accuracy": c}) for a, b, c in rows)
    (tmp_path / "er" / "metrics.jsonl").write_text("\n".join(lines))
    groups = sections(tmp_path)[0].groups
    by_bytes, by_arithmetic = (chart.guides[0] for chart in cost_charts(groups))
    assert (by_bytes.x, by_bytes.values.tolist()) == ([0, 900], [[20, 60]])
    assert (by_arithmetic.x, by_arithmetic.values.tolist()) == ([5, 7, 10], [[20, 50, 60]])
    chart = cost_charts(groups)[0]
    svg = draw(
        chart, Palette(each.method for each in groups).styles(s.method for s in chart.series)
    )
    assert b"<!-- 100 -->" in svg[0] and b"mathdefault" not in svg[0]
    [curve] = anytime_charts(groups)[0].series
    assert (curve.method, curve.x, curve.values.tolist()) == ("ER", [5, 10], [[30, 50]])


def test_a_method_looks_the_same_in_every_figure_and_like_no_other():
    names = [f"method {number}" for number in range(40)]
    palette = Palette(names)
    looks = palette.styles(names)
    assert len({(look.colour, look.marker) for look in looks}) == 40
    first, second, other = palette.styles([names[7], names[7], names[2]])
    assert (first, other) == (looks[7], looks[2])
    assert first.colour == second.colour and first.dashes != second.dashes


def test_unseen_classes_are_blank_but_a_forgotten_task_is_0(tmp_path):
    write_run(tmp_path / "a", "er:split_mnist", final=0.0)
    matrix = sections(tmp_path)[0].groups[0].mean_matrix()
    assert (np.isnan(matrix) == np.triu(np.ones((5, 5), bool), 1)).all()
    amend(tmp_path / "a", accuracy_matrix=np.full((5, 5), 9.0).tolist())  # as in Domain-IL
    assert not np.isnan(sections(tmp_path)[0].groups[0].mean_matrix()).any()


def test_unequal_epochs_and_memory_are_said(tmp_path):
    for name in ("er", "der"):
        write_run(tmp_path / name, f"{name}:rot_mnist")
    assert cautions(sections(tmp_path)[0]) == []
    write_run(tmp_path / "tarc", "tarc:rot_mnist")
    amend(tmp_path / "der", model={"memory_bytes": 500_000})
    assert cautions(sections(tmp_path)[0]) == [
        "Unequal epochs: 1 for DER, ER; 2 for ER + TARC.",
        "Unequal memory at buffer 200: 500,000 bytes for DER; 157,604 bytes for ER, ER + TARC.",
    ]


def test_a_run_that_looked_at_test_data_is_marked_and_wins_nothing(tmp_path):
    fields = {"method.epoch_choice": "test"}
    write_run(tmp_path / "rule", "s2c2il:cifar10", 60.0, fields=fields)
    amend(tmp_path / "rule", looked_at_test_data=True, pooled_accuracy=60.0)
    write_run(tmp_path / "owm", "owm:cifar10", 50.0)
    write_run(tmp_path / "sgd", "sgd:cifar10", 20.0)
    text = formats.as_markdown(paper_table(sections(tmp_path))).replace("\\", "")
    assert "| S²C²IL [looked at test data] | 60.00 |" in text and "| OWM | **50.00** |" in text
    assert "61.64" in text
    assert any("too high" in caution for caution in cautions(sections(tmp_path)[0]))


def test_results_are_one_table_for_pandas_and_polars(runs, tmp_path):
    table = cljax.results(runs)
    frame = table.to_pandas()
    assert isinstance(frame, pandas.DataFrame) and len(frame) == 14
    means = frame.groupby(["benchmark", "method", "method.buffer_size"]).final_accuracy.mean()
    assert means["rot_mnist", "ER + TARC", 500] == 91
    chosen = polars.DataFrame(table).filter(polars.col("method") == "oEWC")
    assert sorted(chosen["final_accuracy"]) == [84, 86]
    assert chosen["method.buffer_size"].null_count() == 2
    with pytest.raises(cljax.UserError, match="no finished run"):
        cljax.results(tmp_path)


def test_the_papers_table_prints_its_metric_and_budget(runs):
    lines = formats.as_latex(paper_table(sections(runs))).splitlines()
    printed = " ".join(x.split(r"\footnotesize ")[1][:-4] for x in lines if "footnotesize" in x)
    assert printed.startswith("Test accuracy after the last task")
    assert r"rot\_mnist: epochs per task 1 (2 for ER + TARC), batch size 128, seeds 2." in printed


def test_a_run_at_the_presets_value_shows_it_beside_the_others(tmp_path):
    for rate in (0.2, 0.05):  # the first is the preset
        write_run(tmp_path / str(rate), "er:rot_mnist", fields={"train.learning_rate": rate})
    names = {row[0] for row in paper_table(sections(tmp_path)).rows if "published" not in row[0]}
    assert names == {"ER (train.learning_rate=0.05)", "ER (train.learning_rate=0.2)"}
