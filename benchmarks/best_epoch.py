"""What OWM or S²C²IL would score if each task kept its best epoch, as the authors' code does.

    python -m benchmarks.best_epoch s2c2il:cifar10 [FIELD=VALUE ...]

The epoch is chosen by the accuracy on the whole test set, so this is an upper bound and no result.
As in that code, the weights go back to that epoch and the projectors do not.
"""

import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

from cljax.cli.process import prepare_process
from cljax.config import load_config, resolve
from cljax.experiment.preparing import prepare
from cljax.training.loop import Loop, Position


def main(name: str, *settings: str) -> None:
    experiment = prepare(resolve(load_config(name, dict(s.split("=", 1) for s in settings))))
    programs, tasks = experiment.programs, experiment.training_tasks
    steps_per_epoch = -(-len(tasks[0].train) // experiment.options.batch_size)
    options = dataclasses.replace(experiment.options, eval_steps=steps_per_epoch)
    loop, epochs = Loop(programs, options, tasks, programs.init()), []

    def on_all_classes() -> float:
        tests = [task.test for task in experiment.tasks]
        logits = [programs.logits(loop.state, test, 1000) for test in tests]
        hits = [each.argmax(1) == test.labels for each, test in zip(logits, tests, strict=True)]
        return float(np.concatenate(hits).mean())

    for index, task in enumerate(tasks):
        scores: list[float] = []
        for chunk in loop.learn(task, Position(index)):
            if chunk.is_scored and chunk.stage_name == "owm":
                scores.append(on_all_classes())
                if np.argmax(scores) == len(scores) - 1:
                    blur = {k: v for k, v in loop.state.memory.items() if k == "sigma"}
                    best = jax.tree.map(jnp.copy, (loop.state.params, blur))
        loop.state = loop.state.replace(params=best[0]).with_memory(**best[1])
        epochs.append(int(np.argmax(scores)) + 1)
    accuracy = float(np.mean(experiment.score(loop.state)[0]))
    print(json.dumps({"config": [name, *settings], "epochs": epochs, "accuracy": accuracy}))


if __name__ == "__main__":
    prepare_process()
    main(*sys.argv[1:])
