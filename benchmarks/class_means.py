"""Scores finished runs by the nearest class mean of their buffers, in place of their own heads.

    python -m benchmarks.class_means RUN [RUN ...]

All classes weigh alike in that head, so a gain that vanishes with it was not in the features.
"""

import dataclasses
import json
import sys

from cljax.cli.process import prepare_process
from cljax.config import resolve
from cljax.core import unchanged
from cljax.experiment.preparing import final_state, prepare
from cljax.experiment.run_folder import RunFolder
from cljax.methods.buffer_head import with_buffer_head
from cljax.training.programs import Programs


def accuracy_of(folder: RunFolder) -> float:
    """Returns the mean accuracy over the tasks, in percent."""
    experiment = prepare(resolve(folder.stored_config()))
    method = with_buffer_head(experiment.programs.method.replace(end_task=unchanged))
    experiment = dataclasses.replace(
        experiment, programs=Programs(method, experiment.programs.mesh, 0)
    )
    return round(experiment.score_so_far(final_state(folder), len(experiment.tasks) - 1), 2)


if __name__ == "__main__":
    prepare_process()
    for path in sys.argv[1:]:
        print(json.dumps({"run": path, "Class means": accuracy_of(RunFolder(path))}), flush=True)
