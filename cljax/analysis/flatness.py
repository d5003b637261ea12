"""The flatness of the minimum: training accuracy under Gaussian noise on the weights."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from cljax.analysis.result import Plot, Request, Result, Unsuited
from cljax.analysis.subject import Subject, sample
from cljax.backends.randomness import generator
from cljax.core import PyTree
from cljax.training.devices import to_devices, to_host

SIGMAS = (0.0, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2)
DRAWS = 3
_IN_SUMMARY = (0.0, 0.02, 0.05, 0.1)


def noise_like(params: PyTree, seed: int, draw: int) -> PyTree:
    """Standard normal noise. It follows a layer's name, so other layers do not change it."""

    def of_leaf(path: jax.tree_util.KeyPath, leaf: np.ndarray) -> np.ndarray:
        random = generator(seed, f"weight noise {jax.tree_util.keystr(path)}", draw)
        return random.standard_normal(leaf.shape, np.float32)

    return jax.tree.map_with_path(of_leaf, params)


def under_noise(
    score: Callable[[PyTree], float], params: PyTree, sigmas: Sequence[float], draws: int, seed: int
) -> np.ndarray:
    """Returns score(θ + σ·ε) as [draws, sigmas], with one ε ~ N(0, I) for each draw."""

    def moved(noise: PyTree, sigma: float) -> PyTree:
        return jax.tree.map(lambda x, e: np.asarray(x + sigma * e, x.dtype), params, noise)

    clean = score(params)
    noises = (noise_like(params, seed, draw) for draw in range(draws))
    return np.array([[score(moved(e, s)) if s else clean for s in sigmas] for e in noises])


def analyze(subject: Subject, request: Request) -> Result:
    if not jax.tree.leaves(subject.state.params):
        raise Unsuited("the method has no network weights.")
    examples, mesh = sample(subject.train, request.images).in_memory(), subject.programs.mesh

    def logits_with(params: PyTree, count: int | None = None) -> np.ndarray:
        state = subject.state.replace(params=to_devices(params, mesh))
        return subject.logits(sample(examples, count), state)

    def accuracy_with(params: PyTree) -> float:
        return float(100 * np.mean(logits_with(params).argmax(axis=1) == examples.labels))

    params, seed = to_host(subject.state.params), subject.config.seed
    # A method that predicts with a copy in its memory would otherwise look perfectly flat.
    if np.array_equal(logits_with(params, 8), logits_with(noise_like(params, seed, 0), 8)):
        raise Unsuited("the method's predictions do not depend on state.params.")
    by_draw = under_noise(accuracy_with, params, SIGMAS, DRAWS, seed)
    means = by_draw.mean(axis=0)
    return Result(
        title="Flatness: accuracy under noise on the weights",
        note="Accuracy on all tasks' training images, in percent, with Gaussian noise added to "
        f"every parameter; the mean of {DRAWS} draws. A slower fall suggests a flatter minimum.",
        settings={"sigmas": SIGMAS, "draws": DRAWS, "images": len(examples)},
        summary={f"Accuracy at σ = {s:g}": means[SIGMAS.index(s)] for s in _IN_SUMMARY},
        plot=Plot("line", "σ of the noise", "Training accuracy (%)", SIGMAS, {"Accuracy": means}),
        details={"accuracy_by_draw": by_draw},
    )
