"""Writes run folders with made-up accuracies, as training would leave them."""

import json

import numpy as np

import cljax
from cljax.config import resolve


def write_run(folder, spec="er:rot_mnist", final=80.0, seed=0, fields=None, fingerprint="f0"):
    """Each task scores `final` at the end, and 5 more when it is learned. Returns the results."""
    config = spec if isinstance(spec, dict) else None
    config = config or resolve(cljax.load_config(spec, {"seed": seed, **(fields or {})})).to_dict()
    tasks = config["scenario"]["num_tasks"]
    matrix = np.tril(np.full((tasks, tasks), final), -1) + np.eye(tasks) * (final + 5)
    matrix[-1] = final
    scored_on = "validation" if config["data"]["validation_fraction"] else "test"
    results = {
        "format_version": 1,
        "accuracy_matrix": matrix.tolist(),
        "final_accuracy": final,
        "average_incremental_accuracy": final + 1,
        "backward_transfer": -5.0,
        "forward_transfer": None,
        "forgetting": 5.0,
        "task_il_accuracy": None,
        "tasks": [],
        "model": {"parameters": 89_610, "memory_bytes": 157_604},
        "config": config,
        "data": {"fingerprint": fingerprint, "scored_on": scored_on},
        "environment": {"device_kind": "cpu", "cpu_count": 2},
        "seconds": {"data": 1.0, "compile": 2.0, "supervised": 6.0, "end_task": 1.0, "total": 10.0},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "results.json").write_text(json.dumps(results))
    return results


def write_analysis(folder, name, summary, settings=None, series=None, **others):
    plot = series and {
        "kind": "line",
        "x_label": "Confidence",
        "y_label": "Accuracy",
        "x": [0.25, 0.75],
        "series": series,
    }
    content = {
        "format_version": 1,
        "analysis": name,
        "title": name.capitalize(),
        "note": "",
        "settings": settings or {},
        "summary": summary,
        "plot": plot,
        "details": {},
    }
    (folder / "analyses").mkdir(exist_ok=True)
    (folder / "analyses" / f"{name}.json").write_text(json.dumps(content | others))
