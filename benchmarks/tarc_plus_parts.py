"""Scores a finished run of TARC+ with each of its weights and each of its heads.

    python -m benchmarks.tarc_plus_parts RUN [RUN ...]

On the online benchmarks TARC+ trains exactly as its base does, and differs only in how it predicts.
So the last weights with the linear head are the base's own result, on the very same steps.
"""

import dataclasses
import json
import sys

from cljax.cli.process import prepare_process
from cljax.config import resolve
from cljax.core import State, unchanged
from cljax.experiment.preparing import final_state, prepare
from cljax.experiment.run_folder import RunFolder
from cljax.methods.averaging import averaged
from cljax.methods.buffer_head import with_buffer_head
from cljax.training.programs import Programs


def parts_of(folder: RunFolder) -> dict[str, dict[str, float]]:
    """Returns the mean accuracy over the tasks, by weights and then by head."""
    experiment, final = prepare(resolve(folder.stored_config())), final_state(folder)
    method, mesh = experiment.programs.method, experiment.programs.mesh
    assert method.setup
    linear = method.replace(predict=method.setup.predict, end_task=unchanged)
    heads = {
        "Linear head": Programs(linear, mesh, 0),
        "Nearest class mean": Programs(with_buffer_head(linear), mesh, 0),
        "With mirror images too": Programs(with_buffer_head(linear, mirror=True), mesh, 0),
    }
    # Without the average in its memory, a state predicts with its own weights.
    memory = {name: final.memory[name] for name in ("buffer", "head")}
    weights = {"The last weights": final, "Their average": averaged(final)}

    def score(programs: Programs, state: State) -> float:
        scorer, last = dataclasses.replace(experiment, programs=programs), len(experiment.tasks) - 1
        return round(scorer.score_so_far(state.replace(memory=memory), last), 2)

    return {
        name: {head: score(programs, state) for head, programs in heads.items()}
        for name, state in weights.items()
    }


if __name__ == "__main__":
    prepare_process()
    for path in sys.argv[1:]:
        print(json.dumps({"run": path} | parts_of(RunFolder(path))), flush=True)
