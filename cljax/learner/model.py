"""A saved model, as Python programs use it."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax
from tqdm import tqdm

from cljax.core import State
from cljax.data.cache import SKIP_HINT, decode_all
from cljax.data.examples import Examples
from cljax.data.images import ImageFormat, UnreadableImage, check_header
from cljax.data.readers import Item
from cljax.data.readers.folders import find_images
from cljax.data.readers.names import warn_of_twins
from cljax.data.readers.npz import as_pixels, channels_last
from cljax.data.readers.options import ReadOptions
from cljax.data.sources import open_source, reading
from cljax.errors import UserError
from cljax.experiment.preparing import make_programs
from cljax.io.storage import absolute
from cljax.learner import learning
from cljax.learner.confusion import Evaluation, evaluate_predictions
from cljax.learner.store import Call, Manifest, Store
from cljax.training.devices import to_host
from cljax.training.programs import Programs

PathLike = os.PathLike[str] | str

logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """For an array, `path` is the image's index as text. `confidence` is a probability."""

    path: str
    label: str
    confidence: float


@dataclasses.dataclass
class Model:
    """Get one from `cljax.load` or `cljax.learn`."""

    store: Store
    manifest: Manifest
    programs: Programs
    state: State = dataclasses.field(repr=False)

    @classmethod
    def load(cls, folder: PathLike) -> "Model":
        store = Store(absolute(folder))
        manifest = store.read_manifest()
        if manifest is None:
            raise UserError(f"There is no model in {folder}. Make one: cljax learn MODEL_DIR DATA")
        programs = make_programs(manifest.config, manifest.spec)
        return cls(store, manifest, programs, store.read_state(manifest, programs.abstract_state))

    @property
    def class_names(self) -> list[str]:
        """The classes that the model has learned."""
        return [self.manifest.spec.class_names[label] for label in self._learned_labels()]

    @property
    def calls(self) -> list[Call]:
        return self.manifest.calls

    def learn(
        self,
        data: PathLike,
        *,
        overrides: Mapping[str, Any] | None = None,
        skip_unreadable: bool = False,
        again: bool = False,
        value_range: Sequence[float] = (),
        **options: Any,
    ) -> "Model":
        """Learns `data` as `cljax.learn`. Updates the folder and this object, and returns it."""
        self.manifest, self.programs, self.state = learning.learn(
            self.store, data, None, overrides or {}, skip_unreadable, again, value_range, **options
        )
        return self

    def predict(
        self,
        images: PathLike | Iterable[PathLike] | np.ndarray,
        top_k: int = 1,
        *,
        skip_unreadable: bool = False,
        value_range: Sequence[float] = (),
    ) -> list[Prediction]:
        """Returns the `top_k` classes of each image, best first.

        Args:
          images: files, folders that are searched at any depth, or an array [N, H, W(, C)].
          top_k: how many predictions to give for each image, at most.
          skip_unreadable: whether to pass over an unreadable file with a warning.
          value_range: black and white in images of more than 8 bits; by default the model's.
        """
        if top_k < 1:
            raise UserError(f"The top k must be at least 1, not {top_k}.")
        names, wanted = self.class_names, learning.format_of(self.manifest.spec, value_range)
        items = _as_items(images, wanted, skip_unreadable)
        return [
            Prediction(item.origin, names[label], float(probabilities[label]))
            for item, probabilities in self._classify(items, wanted, skip_unreadable)
            for label in np.argsort(-probabilities, kind="stable")[:top_k]
        ]

    def evaluate(
        self,
        data: PathLike,
        *,
        skip_unreadable: bool = False,
        value_range: Sequence[float] = (),
        **options: Any,
    ) -> Evaluation:
        """Scores `data`, or its test split if it has one. The options are `cljax.learn`'s."""
        names, wanted = self.class_names, learning.format_of(self.manifest.spec, value_range)
        read_options = ReadOptions(skip_unreadable=skip_unreadable, **options)
        source = open_source(learning.as_source(data), (), read_options)
        split, index = source.test or source.train, {name: i for i, name in enumerate(names)}
        labels = {read: index[name] for read, name in learning.stored_spellings(names).items()}
        with reading(split.name):
            items = list(split.items())
        unknown = sorted({item.label for item in items} - labels.keys())
        warn_of_twins(unknown, names)
        items = [item for item in items if item.label in labels]
        pairs = [
            (labels[item.label], probabilities.argmax())
            for item, probabilities in self._classify(items, wanted, skip_unreadable)
        ]
        if not pairs:
            raise UserError(
                f"{split.name} has no image of a class that the model knows, such as {names[0]!r}. "
                "Check the class names."
            )
        truth, predicted = np.array(pairs).T
        groups = [call.classes for call in self.calls]
        return evaluate_predictions(truth, predicted, names, groups, unknown, split.name)

    def _learned_labels(self) -> np.ndarray:
        return np.flatnonzero(to_host(self.state.seen_classes))

    def _classify(
        self, items: list[Item], wanted: ImageFormat, skip_unreadable: bool
    ) -> Iterator[tuple[Item, np.ndarray]]:
        """Yields each image's probabilities over `class_names`, holding one batch at a time."""
        skipped: list[str] = []
        learned = self._learned_labels()
        batch_size = min(self.manifest.config.run.eval_batch_size, len(items))
        try:
            for item in () if skip_unreadable else items:
                check_header(item)
            remaining = decode_all(
                tqdm(items, "Predicting", unit=" images", leave=False, disable=None),
                wanted,
                skipped if skip_unreadable else None,
            )
            while batch := list(itertools.islice(remaining, batch_size)):
                pixels = np.stack([image for _, image in batch])
                examples = Examples.from_arrays(pixels, np.zeros(len(batch)))
                logits = self.programs.logits(self.state, examples, batch_size)
                yield from zip(
                    (item for item, _ in batch), softmax(logits[:, learned], 1), strict=True
                )
        except UnreadableImage as error:
            raise UnreadableImage(f"{error}\n{SKIP_HINT}") from error
        for message in skipped:
            logger.warning("%s Skipped.", message)


def _as_items(
    images: PathLike | Iterable[PathLike] | np.ndarray, wanted: ImageFormat, skip_unreadable: bool
) -> list[Item]:
    if isinstance(images, np.ndarray):
        if images.ndim == 3 and images.shape[-1] <= 4:  # one image with its channels
            images = images[None]
        with reading("the array"):
            images = channels_last(images) if wanted.value_range else as_pixels(images)
        return [Item(str(row), image, "") for row, image in enumerate(images)]
    items = []
    for path in map(Path, [images] if isinstance(images, str | os.PathLike) else images):
        if not path.exists():
            raise UserError(f"There is no file or folder {path}. Check the path.")
        files = find_images(path, skip_unreadable) if path.is_dir() else [path]
        if not files:
            raise UserError(f"There is no image in {path}. Check the path.")
        items += [Item(str(file), file, "") for file in files]
    return items
