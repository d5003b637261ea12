import numpy as np
import pytest

from cljax.experiment import metrics

MATRIX = [[90.0, 40, 30], [93, 88, 55], [70, 80, 95]]


def test_transfer_and_forgetting_match_mammoth():
    assert metrics.backward_transfer(MATRIX) == -14.0
    assert metrics.forward_transfer(MATRIX, [10.0, 11, 9]) == 37.5
    assert metrics.forgetting(MATRIX) == 15.5


def test_mean_accuracies():
    assert metrics.final_accuracy(MATRIX) == pytest.approx(245 / 3)
    assert metrics.average_incremental_accuracy(MATRIX) == pytest.approx((90 + 90.5 + 245 / 3) / 3)


def test_pooled_accuracies_weigh_tasks_by_their_test_images():
    assert metrics.pooled_accuracies([[90, 0], [60, 100]], [300, 100]) == {
        "pooled_accuracy": 70,
        "average_incremental_pooled_accuracy": 80,
    }


def test_forgetting_leaves_the_last_row_out_of_the_best():
    assert metrics.forgetting([[60, 0], [70, 90]]) == -10


def test_forgetting_ignores_accuracy_from_before_a_task_was_learned():
    assert metrics.forgetting([[50, 99, 0], [50, 60, 0], [50, 40, 0]]) == 10


def test_one_row_has_no_transfer_and_no_forgetting():
    row = [[80.0, 60.0]]
    assert metrics.final_accuracy(row) == 70
    assert metrics.average_incremental_accuracy(row) is None
    assert metrics.backward_transfer(row) is None
    assert metrics.forward_transfer(row, [10, 10]) is None
    assert metrics.forgetting(row) is None


def test_accuracy_chooses_among_the_allowed_classes():
    logits, labels = np.array([[2.0, 1, 9], [1, 2, 0]]), np.array([0, 1])
    assert metrics.accuracy(logits, labels, np.array([True, True, True])) == 50
    assert metrics.accuracy(logits, labels, np.array([True, True, False])) == 100
