"""A stand-in for training, for tests of what a sweep chooses to train."""

import json
import shlex

from cljax.cli import main
from cljax.experiment.run_folder import RunFolder


class Trainer:
    """Stands in for training. Its accuracy is 100 times the rate."""

    def __init__(self):
        self.configs, self.errors = [], {}
        self.score = lambda config: 100 * config.train.learning_rate

    def __call__(self, config, path):
        assert RunFolder(path).finished_results(config) is None
        self.configs.append(config)
        path.mkdir(parents=True, exist_ok=True)
        (path / "config.json").write_text(json.dumps(config.to_dict()))
        if config.seed in self.errors:
            raise self.errors[config.seed]
        accuracy = self.score(config)
        results = {
            "accuracy_matrix": [[accuracy]],
            "final_accuracy": accuracy,
            "config": config.to_dict(),
            "data": {"scored_on": "validation" if config.data.validation_fraction else "test"},
            "seconds": {},
        }
        (path / "results.json").write_text(json.dumps(results))

    def took(self, *paths):
        """Returns those fields of each config that it got since the last call."""
        configs, self.configs = self.configs, []
        return [tuple(config.get(path) for path in paths) for config in configs]


def sweep(line):
    return main(["sweep", *shlex.split(line)])
