"""Each task's score at its last epoch and at its best, from a run that was scored after each.

    cljax train --config owm:cifar10 --config.run.eval_steps=157 --workdir RUN
    python -m benchmarks.scores_by_epoch RUN

The best epoch is chosen on the test images, so its score is an upper bound and no result. The next
task still starts from the last epoch; `benchmarks.best_epoch` starts it from the best.
"""

import collections
import itertools
import json
import math
import sys

from cljax.experiment.run_folder import RunFolder


def main(path: str) -> None:
    folder = RunFolder(path)
    config = folder.stored_config()
    epochs = math.ceil(config.train.epochs)
    with_pretext = epochs + math.ceil(config.method.get("pretext_epochs", 0))
    rows = map(json.loads, folder.metrics.read_text().splitlines())
    scored = [row for row in rows if row["stage"] == "anytime"]
    counts = set(collections.Counter(row["task"] for row in scored).values())
    if not counts or not counts <= {epochs, with_pretext}:
        sys.exit(
            f"{path} has not one score for each epoch. Set run.eval_steps to an epoch's steps."
        )
    for task, own in itertools.groupby(scored, lambda row: row["task"]):
        scores = [round(row["accuracy"], 2) for row in own][-epochs:]  # not the pretext's
        best = {"best": max(scores), "best_epoch": scores.index(max(scores)) + 1}
        print(json.dumps({"task": task, "last": scores[-1]} | best))


if __name__ == "__main__":
    main(*sys.argv[1:])
