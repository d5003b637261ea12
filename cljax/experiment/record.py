"""What one run keeps in its folder as it goes: history, log, checkpoints and results."""

import contextlib
import dataclasses
import json
import logging
from typing import Any

import jax
import numpy as np

from cljax.core import State
from cljax.errors import Diverged, UserError
from cljax.experiment.checkpoints import Checkpoints, save_state
from cljax.experiment.experiment import Experiment
from cljax.experiment.logs import MetricsLog
from cljax.experiment.results import assemble_results
from cljax.experiment.run_folder import RunFolder
from cljax.io.storage import write_bytes, write_json
from cljax.experiment.plots import heatmap_png
from cljax.reporting.tables import run_title
from cljax.training.devices import from_first_host, largest_over_hosts, on_every_host
from cljax.training.loop import Chunk, Position

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class History:
    """What a run has done and measured so far. It is saved with each checkpoint."""

    position: Position = dataclasses.field(default_factory=Position)
    steps: int = 0
    matrix: list[list[float]] = dataclasses.field(default_factory=list)
    task_il_row: list[float] = dataclasses.field(default_factory=list)
    untrained: list[float] | None = None


class Record:
    """Call `open` first, and `close` before the folder's lock is given up."""

    def __init__(self, experiment: Experiment, folder: RunFolder) -> None:
        self.experiment, self.folder, self.history = experiment, folder, History()
        self._stopwatch = experiment.programs.stopwatch
        self._checkpoints = Checkpoints(folder.checkpoints)
        self._writes = jax.process_index() == 0

    def open(self) -> State:
        """Returns the state to go on from: the newest sound checkpoint's, or a new one."""
        state, history = self._resume_or_start(), self.history
        folder = self.folder if self._writes else None
        self._log = MetricsLog(folder, history.steps, len(history.matrix))
        return state

    def _resume_or_start(self) -> State:
        experiment, restored = self.experiment, None
        if largest_over_hosts([bool(self._checkpoints.numbers())])[0]:
            restored = self._checkpoints.restore(experiment.programs.abstract_state())
        if restored is None:
            state = experiment.programs.init()
            if not experiment.is_class_incremental and len(experiment.lessons) > 1:
                with self._stopwatch.timing("evaluation"):
                    self.history.untrained, _ = experiment.score(state, untrained=True)
            return state
        state, record = restored
        if record["data"]["fingerprint"] != experiment.data_record["fingerprint"]:
            raise UserError(
                f"The images in {experiment.config.data.source} have changed since the run in "
                f"{self.folder.path} began. Put them back, or use another --workdir."
            )
        position = Position(**record["history"].pop("position"))
        self.history = History(position, **record["history"])
        self._stopwatch.add(record["seconds"])
        logger.info(
            "Resuming after step %d, with %d tasks done.", self.history.steps, position.task
        )
        return state

    def add_chunk(self, chunk: Chunk) -> None:
        self._log.add_chunk(chunk)
        self.history.position, self.history.steps = chunk.position, self._log.steps

    def end_task(self, index: int, state: State) -> None:
        history = self.history
        with self._stopwatch.timing("evaluation"):
            row, history.task_il_row = self.experiment.score(state)
        history.matrix.append(row)
        history.position = Position(task=index + 1)
        learned = row if self.experiment.programs.method.pools_tasks else row[: index + 1]
        self._log.add_row(index, "evaluation", {"accuracy": float(np.mean(learned))}, by_task=row)
        if self.experiment.config.run.keep_tasks:
            path = self.folder.task_states / str(index + 1)
            with self._stopwatch.timing("checkpoints"):
                # An attempt that was killed may have got this far.
                from_first_host(lambda: path.rmtree(missing_ok=True) or 0)
                save_state(path, state, {})

    def save(self, state: State, place: str) -> None:
        """`place` says where the run is, for the error if the state is not finite."""
        record = {
            "history": dataclasses.asdict(self.history),
            "spec": dataclasses.asdict(self.experiment.spec),
            "data": self.experiment.data_record,
            "seconds": self._stopwatch.seconds(),
        }
        with self._stopwatch.timing("checkpoints"):
            on_every_host(self._log.flush)
            try:
                self._checkpoints.save(state, record)
            except Diverged as error:
                raise Diverged(
                    f"In {place}, after {self.history.steps} steps in all, {error}. The last good "
                    "checkpoint is kept.\n"
                    "Start again with a lower learning rate or a weaker penalty."
                ) from error

    def close(self) -> None:
        with contextlib.closing(self._log), self._stopwatch.timing("checkpoints"):
            self._checkpoints.wait()

    def publish(self) -> dict[str, Any]:
        history = self.history
        results = assemble_results(
            self.experiment, history.matrix, history.task_il_row, history.untrained
        )

        def write() -> None:
            title, matrix = run_title(results["config"]), np.array(history.matrix)
            picture = heatmap_png(matrix, title, "After task", "Accuracy on task")
            write_bytes(self.folder.matrix_picture, picture)
            write_json(self.folder.results, results)  # last, because it marks the run finished

        on_every_host(write if self._writes else lambda: None)
        return json.loads(json.dumps(results))
