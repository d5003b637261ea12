"""What cljax and a peer are both asked to do. The peers' environment imports this too."""

import dataclasses
import json
import math
import sys
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Work:
    """A config and the data that it names.

    Attributes:
      fields: the resolved config, by dotted path.
      arrays: an `.npz` file with the first task's images and labels.
      train_size: of the first task, like `test_size`.
    """

    fields: dict[str, Any]
    arrays: str
    image_shape: list[int]
    classes: int
    train_size: int
    test_size: int
    mean: list[float]
    std: list[float]

    def __getitem__(self, path: str) -> Any:
        return self.fields[path]

    @property
    def steps(self) -> int:
        """Those of a task, for a method with one stage."""
        return self._steps(self["train.epochs"])

    @property
    def tarc_steps(self) -> tuple[int, int]:
        """Those of a task's contrastive and supervised stage."""
        first = math.floor(self["method.gamma"] * self["train.epochs"] + 1e-9)
        return self._steps(first), self._steps(self["train.epochs"] - first)

    def _steps(self, epochs: float) -> int:
        steps = round(epochs * math.ceil(self.train_size / self["train.batch_size"]))
        return min(steps, self["train.max_steps"] or steps)


def serve(*functions: Callable[..., dict[str, Any]]) -> None:
    """Makes a process a worker: `NAME JSON` in its arguments, and JSON on its last line."""
    name, arguments = sys.argv[1:]
    function = next(function for function in functions if function.__name__ == name)
    print(f"\n{json.dumps(function(**json.loads(arguments)))}")
