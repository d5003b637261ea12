"""Scores a model on labelled images, with its mistakes and what each learn call did."""

import dataclasses
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from cljax.data.images import ImageFormat
from cljax.data.readers import Split
from cljax.data.readers.names import warn_of_twins
from cljax.data.sources import reading
from cljax.errors import UserError
from cljax.learner import answers, inputs, refitting
from cljax.learner.confusion import Effect, Evaluation, Mistake, evaluate_predictions
from cljax.learner.corrections import Version
from cljax.learner.learning import stored_spellings
from cljax.steps.closed_form import logits_of

_THUMBNAIL_SIDE = 112
_CALLS_SOLVED_AGAIN = 12  # the latest


def evaluate(
    version: Version, split: Split, wanted: ImageFormat, skip_unreadable: bool
) -> Evaluation:
    manifest = version.manifest
    names = manifest.learned_names
    index = {name: label for label, name in enumerate(names)}
    labels = {read: index[name] for read, name in stored_spellings(names).items()}
    with reading(split.name):
        items = list(split.items())
    unknown = sorted({item.label for item in items} - labels.keys())
    warn_of_twins(unknown, names)
    items = [item for item in items if item.label in labels]
    pairs, features, mistakes = [], [], []
    for batch, pixels in inputs.decoded_batches(items, wanted, skip_unreadable):
        if manifest.keeps_features:
            features.append(answers.features(version, pixels))
            logits = np.asarray(logits_of(version.state, features[-1]))[:, : len(names)]
        rows = answers.softmax(logits) if features else answers.probabilities(version, pixels)
        for item, image, row in zip(batch, pixels, rows, strict=True):
            pairs.append((truth := labels[item.label], best := int(row.argmax())))
            if best != truth:
                about = item.origin, names[truth], names[best], float(row[best])
                mistakes.append(Mistake(*about, _thumbnail(image)))
    if not pairs:
        raise UserError(
            f"{split.name} has no image of a class that the model knows, such as {names[0]!r}. "
            "Check the class names."
        )
    truths, predicted = np.array(pairs).T
    groups = [[index[name] for name in call.classes] for call in manifest.calls]
    by_name = [call.classes for call in manifest.calls]
    return dataclasses.replace(
        evaluate_predictions(truths, predicted, names, by_name, unknown, split.name),
        mistakes=sorted(mistakes, key=lambda mistake: -mistake.confidence),
        effects=_effects(version, groups, truths, predicted, features),
    )


def _thumbnail(pixels: np.ndarray) -> bytes:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return file.getvalue()


def _effects(
    version: Version,
    groups: Sequence[Sequence[int]],
    truths: np.ndarray,
    predicted: np.ndarray,
    features: Sequence[np.ndarray],
) -> list[Effect]:
    """With kept features, the head is solved again as it would stand after each call."""
    last, is_right = len(groups) - 1, {}
    if features and last:
        ledger, rows = version.store.read_ledger(version.manifest), np.concatenate(features)
        is_right[last] = predicted == truths
        for call in range(max(last - _CALLS_SOLVED_AGAIN, ledger.calls.min()), last):
            sums = refitting.summed(version.state, ledger.select(ledger.calls <= call))
            head = refitting.solved(version.programs.method, sums)
            logits = np.where(head.seen_classes, logits_of(head, rows), -np.inf)
            is_right[call] = logits.argmax(axis=1) == truths
    effects, older = [], set(groups[0])
    for call, group in enumerate(groups[1:], start=1):
        is_older = np.isin(truths, list(older))
        taken = is_older & np.isin(predicted, list(set(group) - older))
        before, after = (
            float(100 * is_right[each][is_older].mean())
            if call - 1 in is_right and is_older.any()
            else None
            for each in (call - 1, call)
        )
        effects.append(Effect(call + 1, int(is_older.sum()), before, after, int(taken.sum())))
        older |= set(group)
    return effects
