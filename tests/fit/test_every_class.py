"""No class is lost without a word, and no class counts for more than its test images."""

import functools

import numpy as np
import pytest

import cljax
from cljax.methods import analytic, er, icarl, sgd
from cljax.models.mlp import MLP


def stripes(counts, first=0):
    """A task whose class k is one bright row k, with `counts` training images and 4 to test."""

    def part(counts):
        labels = np.repeat(first + np.arange(len(counts)), counts)
        noise = np.random.default_rng(len(labels)).integers(0, 30, (len(labels), 10, 10, 1))
        return np.uint8(noise + 200 * np.eye(10)[labels, :, None, None]), labels

    return cljax.task(part(counts), part([4] * len(counts)))


THREE_PAIRS = [stripes([16, 16], first) for first in (0, 2, 4)]


def test_icarl_keeps_more_classes_than_its_buffer_has_room_for():
    run = cljax.fit(functools.partial(icarl, buffer_size=4), THREE_PAIRS, epochs=3)
    assert run.results["accuracy_matrix"][-1] == [100] * 3


@pytest.mark.parametrize(
    "method", [functools.partial(icarl, buffer_size=4, candidates=4), analytic]
)
def test_a_class_of_one_image_is_kept(method):
    run = cljax.fit(method, [stripes([100, 1]), stripes([1, 100], 2)], MLP((64,)))
    assert run.results["accuracy_matrix"][-1] == [100] * 2


def test_classes_that_a_buffer_lost_are_named(caplog):
    run = cljax.fit(functools.partial(er, buffer_size=5), THREE_PAIRS)
    lost = set(range(6)) - set(run.state.memory["buffer"].rows["labels"].tolist())
    *_, last = (line for line in caplog.messages if "holds no image" in line)
    assert {label for label in range(6) if f"'{label}'" in last} == lost


def test_classes_that_are_never_predicted_are_named(caplog):
    pair = THREE_PAIRS[0].train.images(), THREE_PAIRS[0].train.labels + 2
    twins = cljax.task(pair, pair)  # the same images under new names
    run = cljax.fit(sgd, [THREE_PAIRS[0], twins], epochs=20, learning_rate=0.1)
    assert run.results["accuracy_matrix"][-1] == [0, 100]
    assert "No test image is ever given the classes '0', '1'." in caplog.messages


def test_pooled_accuracy_counts_images_and_the_final_one_tasks():
    tasks = [stripes([16] * 5), *(stripes([16], first) for first in range(5, 10))]
    run = cljax.fit(sgd, tasks, epochs=5, learning_rate=0.1)
    hits = [run.predict(task.test.images()) == task.test.labels for task in tasks]
    by_image, by_task = 100 * np.concatenate(hits).mean(), 100 * np.mean([*map(np.mean, hits)])
    assert abs(by_image - by_task) > 5
    assert run.results["pooled_accuracy"] == pytest.approx(by_image)
    assert run.results["final_accuracy"] == pytest.approx(by_task)
