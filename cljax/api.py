"""The entry points for Python programs. JAX is imported only once there is work for it."""

import os
from typing import Any

from ml_collections import ConfigDict

from cljax.config import load_config, resolve
from cljax.training.run_folder import RunFolder, default_workdir


def train(
    config: ConfigDict | str, workdir: os.PathLike[str] | str | None = None
) -> dict[str, Any]:
    """Trains, resumes or looks up a run, and returns the content of its `results.json`.

    Args:
      config: a config, or what `--config` takes, such as `"tarc:rot_mnist"`.
      workdir: the run's folder; by default one under `runs/` that is named after the config.

    Raises:
      UserError: for a mistake in the config or the data, or a folder with another run in it.
    """
    config = resolve(load_config(config) if isinstance(config, str) else config)
    folder = RunFolder(workdir or default_workdir(config))
    if results := folder.finished_results(config):
        return results
    from cljax.training.run import run

    return run(config, folder)
