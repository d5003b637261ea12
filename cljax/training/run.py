"""One run from its folder's point of view: resume, train, score, save, finish."""

import contextlib
import dataclasses
import json
import logging
import signal
import time
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from cljax.errors import Diverged, Interrupted, UserError
from cljax.reporting.plots import heatmap_png
from cljax.reporting.tables import run_title
from cljax.storage import exclusive, write_bytes, write_json
from cljax.training.checkpoints import Checkpoints, save_state
from cljax.training.devices import (
    from_first_host,
    is_same_on_all_hosts,
    largest_over_hosts,
    on_every_host,
)
from cljax.training.experiment import Experiment, prepare
from cljax.training.logs import MetricsLog, progress_bar, show_chunk
from cljax.training.loop import Loop, Position
from cljax.training.results import assemble_results
from cljax.training.run_folder import RunFolder
from cljax.training.signals import StopRequest, stop_requests

# A network file system may go on denying a new file for this long.
_VISIBLE_AFTER_SECONDS = 60

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class History:
    """What a run has done and measured so far. It is saved with each checkpoint."""

    position: Position = dataclasses.field(default_factory=Position)
    steps: int = 0
    matrix: list[list[float]] = dataclasses.field(default_factory=list)
    task_il_row: list[float] = dataclasses.field(default_factory=list)
    untrained: list[float] | None = None


def run(config: ConfigDict, folder: RunFolder) -> dict[str, Any]:
    """Trains until the run in `folder` is finished. Only a sound config touches the folder."""
    experiment = on_every_host(lambda: prepare(config))
    on_every_host(lambda: folder.config.exists() or experiment.programs.check_pretraining())
    inputs = [config.to_dict(), experiment.data_record["fingerprint"]]
    if not is_same_on_all_hosts(json.dumps(inputs, sort_keys=True)):
        raise UserError("The hosts differ in their config or their data. Give all the same.")
    with contextlib.ExitStack() as stack:

        def claim() -> bool:
            stack.enter_context(exclusive(folder.path))
            # Another process may have used the folder while this one read the data.
            is_finished = folder.finished_results(config) is not None
            if not folder.config.exists():
                write_json(folder.config, config.to_dict())
            return is_finished

        is_finished = from_first_host(claim)
        on_every_host(lambda: _require_shared(folder))
        if is_finished:
            return folder.finished_results(config) or {}
        return Run(experiment, folder, stack.enter_context(stop_requests())).finish()


def _require_shared(folder: RunFolder) -> None:
    deadline = time.monotonic() + _VISIBLE_AFTER_SECONDS
    while not folder.config.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"Host {jax.process_index()} does not see what host 0 wrote to {folder.path}.\n"
                "Use a --workdir that all hosts share, such as a gs:// path."
            )
        time.sleep(1)


class Run:
    def __init__(self, experiment: Experiment, folder: RunFolder, stop: StopRequest) -> None:
        self._experiment, self._folder, self._stop = experiment, folder, stop
        self._stopwatch = experiment.programs.stopwatch
        self._checkpoints = Checkpoints(folder.checkpoints)
        self._writes = jax.process_index() == 0
        self._loop, self._history = self._resume_or_start()
        self._log = MetricsLog(
            folder if self._writes else None, self._history.steps, len(self._history.matrix)
        )
        self._saved_at = time.monotonic()

    def _resume_or_start(self) -> tuple[Loop, History]:
        experiment = self._experiment
        restored = None
        if largest_over_hosts([bool(self._checkpoints.numbers())])[0]:
            restored = self._checkpoints.restore(experiment.programs.abstract_state())
        if restored is None:
            state, history = experiment.programs.init(), History()
            if not experiment.is_class_incremental and len(experiment.lessons) > 1:
                with self._stopwatch.timing("evaluation"):
                    history.untrained, _ = experiment.score(state, untrained=True)
        else:
            state, record = restored
            if record["data"]["fingerprint"] != experiment.data_record["fingerprint"]:
                raise UserError(
                    f"The images in {experiment.config.data.source} have changed since the run in "
                    f"{self._folder.path} began. Put them back, or use another --workdir."
                )
            position = Position(**record["history"].pop("position"))
            history = History(position, **record["history"])
            self._stopwatch.add(record["seconds"])
            logger.info("Resuming after step %d, with %d tasks done.", history.steps, position.task)
        return Loop(experiment.programs, experiment.config, experiment.lessons, state), history

    def finish(self) -> dict[str, Any]:
        experiment, history = self._experiment, self._history
        with contextlib.closing(self._log):
            self._train()
        results = assemble_results(
            experiment, history.matrix, history.task_il_row, history.untrained
        )
        on_every_host(lambda: self._publish(results))
        return json.loads(json.dumps(results))

    def _publish(self, results: dict[str, Any]) -> None:
        if self._writes:
            title, matrix = run_title(results["config"]), np.array(self._history.matrix)
            picture = heatmap_png(matrix, title, "After task", "Accuracy on task")
            write_bytes(self._folder.matrix_picture, picture)
            write_json(self._folder.results, results)  # last, because it marks the run finished

    def _train(self) -> None:
        lessons, history = self._experiment.lessons, self._history
        total = sum(
            schedule.steps
            for index, lesson in enumerate(lessons)
            for schedule in self._loop.schedules(lesson, index)
        )
        with progress_bar(total, history.steps, self._writes) as bar:
            for index in range(history.position.task, len(lessons)):
                with contextlib.closing(
                    self._loop.learn(lessons[index], history.position)
                ) as chunks:
                    for chunk in chunks:
                        self._log.add_chunk(chunk)
                        history.position, history.steps = chunk.position, self._log.steps
                        show_chunk(bar, chunk, f"Task {index + 1}/{len(lessons)} ")
                        self._save_if_due(chunk.stage_name)
                self._evaluate(index)
                if self._experiment.config.run.keep_tasks:
                    self._keep_task(index)
                self._save_if_due("end of task", task_ended=True)

    def _evaluate(self, index: int) -> None:
        history = self._history
        with self._stopwatch.timing("evaluation"):
            row, history.task_il_row = self._experiment.score(self._loop.state)
        history.matrix.append(row)
        history.position = Position(task=index + 1)
        learned = row if self._experiment.programs.method.pools_tasks else row[: index + 1]
        self._log.add_row(index, "evaluation", {"accuracy": float(np.mean(learned))}, by_task=row)

    def _keep_task(self, index: int) -> None:
        path = self._folder.task_states / str(index + 1)
        with self._stopwatch.timing("checkpoints"):
            # An attempt that was killed may have got this far.
            from_first_host(lambda: path.rmtree(missing_ok=True) or 0)
            save_state(path, self._loop.state, {})

    def _save_if_due(self, stage_name: str, task_ended: bool = False) -> None:
        """A signal or the timer on any one host makes all of them save at this step."""
        waited = time.monotonic() - self._saved_at
        is_due = waited >= self._experiment.config.run.checkpoint_seconds
        is_due, signal_number = largest_over_hosts([is_due, self._stop.signal_number])
        if not (is_due or signal_number or task_ended):
            return
        history = self._history
        record = {
            "history": dataclasses.asdict(history),
            "spec": dataclasses.asdict(self._experiment.spec),
            "data": self._experiment.data_record,
            "seconds": self._stopwatch.seconds(),
        }
        with self._stopwatch.timing("checkpoints"):
            on_every_host(self._log.flush)
            try:
                self._checkpoints.save(self._loop.state, record)
            except Diverged as error:
                raise Diverged(
                    f"In task {history.position.task + 1 - task_ended}, at {stage_name}, after "
                    f"{history.steps} steps in all, {error}. The last good checkpoint is kept.\n"
                    "Start again with a lower learning rate or a weaker penalty."
                ) from error
        self._saved_at = time.monotonic()
        if signal_number:
            raise Interrupted(
                f"Stopped by {signal.Signals(signal_number).name} and saved after step "
                f"{history.steps}. The same command resumes the run.",
                signal_number,
            )
