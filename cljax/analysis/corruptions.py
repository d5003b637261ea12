"""Errors on corrupted images: CIFAR-10-C for runs on CIFAR-10, generated ones for the others."""

import dataclasses
from collections.abc import Callable, Collection

import numpy as np
from tqdm import tqdm

from cljax.analysis import cifar10_c, generated
from cljax.analysis.cifar10_c import SEVERITIES
from cljax.analysis.result import Plot, Request, Result, Unsuited
from cljax.analysis.subject import Subject, sample
from cljax.data.examples import Examples

GENERATED_IMAGES = 2000


def corruption_errors(errors: np.ndarray, clean_error: float) -> tuple[float, float]:
    """Returns mCE = the mean of `errors` [kinds, severities], and mCE − `clean_error`.

    Hendrycks and Dietterich divide both by AlexNet's. The TARC paper does not: its mCE and
    relative mCE differ by just the clean error, 84.24 − 46.21 = 100 − 61.97 for ER.
    """
    mean = float(np.mean(errors))
    return mean, mean - clean_error


def _suits_cifar10_c(subject: Subject) -> bool:
    """It is made of test images, so a run that is scored on validation data must not see it."""
    data, names = subject.config.data, subject.spec.class_names
    learned = {names[label] for task in subject.tasks for label in task.classes}
    return (
        (data.source, data.test_source, subject.scored_on) == ("cifar10", "", "test")
        and subject.config.scenario.kind == "split"
        and learned == set(cifar10_c.CLASSES)
    )


def analyze(subject: Subject, request: Request) -> Result:
    if subject.config.scenario.kind == "permuted":
        raise Unsuited("blur and occlusion mean nothing on permuted pixels.")
    return (
        _published(subject, request) if _suits_cifar10_c(subject) else _generated(subject, request)
    )


def _published(subject: Subject, request: Request) -> Result:
    found = cifar10_c.find()
    if not found and not request.may_download:
        raise Unsuited("CIFAR-10-C is not on this machine. --only corruptions fetches it (2.9 GB).")
    folder = found or cifar10_c.download()

    def corrupted(kind: str, severity: int) -> Examples:
        names, image_format = subject.spec.class_names, subject.data.image_format
        return sample(cifar10_c.read(folder, kind, severity, names, image_format), request.images)

    clean = sample(subject.test, request.images)
    return _measure(subject, clean, cifar10_c.KINDS, corrupted, is_published=True)


def _generated(subject: Subject, request: Request) -> Result:
    clean = sample(subject.test, request.images or GENERATED_IMAGES).in_memory()

    def corrupted(kind: str, severity: int) -> Examples:
        def read(rows: np.ndarray) -> np.ndarray:
            return generated.corrupt(clean.read(rows), kind, severity, batch=rows[0])

        return dataclasses.replace(clean, read=read)

    return _measure(subject, clean, generated.KINDS, corrupted, is_published=False)


def _measure(
    subject: Subject,
    clean: Examples,
    kinds: Collection[str],
    corrupted: Callable[[str, int], Examples],
    is_published: bool,
) -> Result:
    errors = {
        kind: [100 - subject.accuracy(corrupted(kind, severity)) for severity in SEVERITIES]
        for kind in tqdm(kinds, "Corruptions", leave=False, disable=None, delay=2)
    }
    table, clean_error = np.array(list(errors.values())), 100 - subject.accuracy(clean)
    mce, relative = corruption_errors(table, clean_error)
    # Other labels, so that no table sets the two sets of corruptions in one column.
    suffix = "" if is_published else " (generated)"
    title = (
        "CIFAR-10-C" if is_published else "Generated corruptions: not comparable with CIFAR-10-C"
    )
    return Result(
        title=title,
        note=f"{title}. mCE is the mean error in percent over {len(kinds)} kinds and "
        f"{len(SEVERITIES)} severities, divided by no baseline's. Relative mCE is mCE minus the "
        "clean error.",
        settings={
            "set": "CIFAR-10-C" if is_published else "generated",
            "images": len(clean),
            "scored_on": subject.scored_on,
        },
        summary={
            f"mCE{suffix}": mce,
            f"Relative mCE{suffix}": relative,
            "Clean error": clean_error,
        },
        plot=Plot(
            "bar",
            "Corruption",
            "Accuracy over all severities (%)",
            ["none", *(kind.replace("_", " ") for kind in kinds)],
            {"Accuracy": 100 - np.array([clean_error, *table.mean(axis=1)])},
        ),
        details={"errors_by_severity": errors},
    )
