"""A saved model, as Python programs use it."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cljax.core import State
from cljax.data.readers import Item
from cljax.data.readers.options import ReadOptions
from cljax.errors import UserError
from cljax.io.storage import absolute
from cljax.learner import answers, corrections, inputs, learning, merging
from cljax.learner.audit import Suspect, audit
from cljax.learner.confusion import Evaluation
from cljax.learner.corrections import Version
from cljax.learner.describing import describe_model
from cljax.learner.evaluating import evaluate
from cljax.learner.exporting import export
from cljax.learner.familiarity import KEPT_SHARE, calibrated
from cljax.learner.inputs import Images
from cljax.learner.manifest import Call, Manifest
from cljax.learner.store import Store
from cljax.training.programs import Programs

PathLike = os.PathLike[str] | str


class Prediction(NamedTuple):
    """For an image from memory, `path` is its index as text. `confidence` is a probability."""

    path: str
    label: str
    confidence: float


class Judgement(NamedTuple):
    """A prediction whose `label` is empty if the image is too unfamiliar."""

    path: str
    label: str
    confidence: float
    familiarity: float


class Embedding(NamedTuple):
    """`features` is float32 [N, D]."""

    paths: list[str]
    features: np.ndarray


@dataclasses.dataclass
class Model:
    """Get one from `cljax.load` or `cljax.learn`.

    A method that changes the model updates its folder and this object, and returns it. `images`
    are a path, bytes, an open file, a PIL image or an array, or a list of any of them. Folders are
    searched at any depth, and one array may hold many images, [N, H, W(, C)].
    """

    store: Store
    manifest: Manifest
    programs: Programs
    state: State = dataclasses.field(repr=False)

    @classmethod
    def load(cls, folder: PathLike) -> "Model":
        store = Store(absolute(folder))
        return cls(*corrections.load_version(store, store.require_manifest()))

    @property
    def class_names(self) -> list[str]:
        """The classes that the model has learned."""
        return self.manifest.learned_names

    @property
    def calls(self) -> list[Call]:
        return self.manifest.calls

    @property
    def _version(self) -> Version:
        return Version(self.store, self.manifest, self.programs, self.state)

    def learn(
        self,
        data: PathLike | Images,
        labels: Any = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        skip_unreadable: bool = False,
        again: bool = False,
        value_range: Sequence[float] = (),
        **options: Any,
    ) -> "Model":
        """Learns `data`, as `cljax.learn` does."""
        given = overrides or {}, skip_unreadable, again, value_range, labels
        self.manifest, self.programs, self.state = learning.learn(
            self.store, data, None, *given, **options
        )
        return self

    def forget(
        self,
        classes: str | Sequence[str] = (),
        *,
        call: int | None = None,
        images: Images = None,
        purge: bool = False,
    ) -> "Model":
        """Forgets classes, a learn call by its number from 1, or images.

        With `purge`, all earlier versions leave the folder, and nothing can be undone.
        """
        names = [classes] if isinstance(classes, str | int) else list(classes)
        return self._change(corrections.forget, names, call, images, purge)

    def relabel(self, new_label: str, images: Images) -> "Model":
        """Gives learned images another class, which may be new."""
        return self._change(corrections.relabel, new_label, images)

    def rename(self, old: str, new: str) -> "Model":
        """Renames a class. If `new` exists, the two become one."""
        return self._change(corrections.rename, old, new)

    def undo(self) -> "Model":
        """Takes back the last change."""
        return self._change(corrections.undo)

    def _change(self, change: Callable[..., Version], *arguments: Any) -> "Model":
        with self.store.locked() as manifest:
            current = self if manifest == self.manifest else self.load(self.store.folder)
            _, self.manifest, self.programs, self.state = change(current._version, *arguments)
        return self

    def merge(self, out: PathLike, *others: "Model | PathLike") -> "Model":
        """Writes and returns a new model that knows the images of this one and of the others."""
        folders = [
            each.store.folder if isinstance(each, Model) else each for each in (self, *others)
        ]
        return Model(*merging.merge(Store(absolute(out)), [self.load(x)._version for x in folders]))

    def predict(
        self,
        images: Images,
        top_k: int = 1,
        *,
        skip_unreadable: bool = False,
        value_range: Sequence[float] = (),
        unknown: bool = False,
        keep: float | None = None,
        threshold: float | None = None,
    ) -> list[Any]:
        """Returns the `top_k` classes of each image, best first, as `Prediction`s.

        Args:
          images: see above.
          top_k: how many predictions to give for each image, at most.
          skip_unreadable: whether to pass over an unreadable file with a warning.
          value_range: black and white in images of more than 8 bits; by default the model's.
          unknown: whether to return `Judgement`s instead. Either of the next two implies it.
          keep: the share of held-out training images that stay known; by default 0.95.
          threshold: the least familiarity of a known image, in place of `keep`.
        """
        if top_k < 1:
            raise UserError(f"The top k must be at least 1, not {top_k}.")
        names, version, results = self.class_names, self._version, list[Any]()
        if unknown := unknown or keep is not None or threshold is not None:
            gauge, least = calibrated(self.programs.method, self.state, keep, threshold)
        for items, pixels in self._batches(images, skip_unreadable, value_range):
            if unknown:
                rows, familiarities = answers.with_familiarity(version, gauge, pixels)
            else:
                rows = answers.probabilities(version, pixels)
            for index, (item, row) in enumerate(zip(items, rows, strict=True)):
                for label in np.argsort(-row, kind="stable")[:top_k]:
                    name, confidence = names[label], float(row[label])
                    if unknown:
                        familiarity = float(familiarities[index])
                        name = name if familiarity >= least else ""
                        results.append(Judgement(item.origin, name, confidence, familiarity))
                    else:
                        results.append(Prediction(item.origin, name, confidence))
        return results

    def embed(
        self, images: Images, *, skip_unreadable: bool = False, value_range: Sequence[float] = ()
    ) -> Embedding:
        """Returns the features that the model's head reads."""
        paths, parts = [], []
        for items, pixels in self._batches(images, skip_unreadable, value_range):
            paths += [item.origin for item in items]
            parts.append(answers.features(self._version, pixels))
        if not parts:
            raise UserError("There is no readable image to embed. Check the paths.")
        return Embedding(paths, np.concatenate(parts))

    def _batches(
        self, images: Images, skip_unreadable: bool, value_range: Sequence[float]
    ) -> Iterator[tuple[Sequence[Item], np.ndarray]]:
        wanted = inputs.format_of(self.manifest.spec, value_range)
        items = inputs.as_items(images, wanted, skip_unreadable)
        return inputs.decoded_batches(items, wanted, skip_unreadable)

    def evaluate(
        self,
        data: PathLike | Images,
        labels: Any = None,
        *,
        skip_unreadable: bool = False,
        value_range: Sequence[float] = (),
        **options: Any,
    ) -> Evaluation:
        """Scores `data`, or its test split if it has one. The options are `cljax.learn`'s."""
        reading = ReadOptions(skip_unreadable=skip_unreadable, **options)
        split = learning.open_split(data, labels, reading, "images in memory", test=True)
        wanted = inputs.format_of(self.manifest.spec, value_range)
        return evaluate(self._version, split, wanted, skip_unreadable)

    def info(self) -> dict[str, Any]:
        """Returns what `cljax info --json` prints."""
        return describe_model(self.store, self.manifest)

    def audit(self) -> list[Suspect]:
        """Returns the training images, those whose labels look most wrong first."""
        return audit(self._version)

    def export(self, file: PathLike, keep: float = KEPT_SHARE) -> None:
        """Writes one ONNX file. `keep` sets the threshold in its metadata, as for `predict`."""
        export(self._version, absolute(file), keep)
