"""The analyses' pure functions, against answers worked out without them."""

import numpy as np
import pytest

from cljax.analysis import generated
from cljax.analysis.calibration import reliability
from cljax.analysis.corruptions import corruption_errors
from cljax.analysis.flatness import noise_like, under_noise
from cljax.analysis.gradcam import map_correlation
from cljax.analysis.label_noise import fit_probe, noisy_labels
from cljax.analysis.shift import translate
from cljax.analysis.task_bias import task_probabilities


def binary(confidence):
    return np.stack([confidence, 1 - confidence], axis=1)


def test_ece_of_a_few_predictions_by_hand():
    # (0.5, 0.6] holds 0.55 and 0.6, both right. (0.9, 1] holds 0.92, 0.96 and 1, one of them right.
    bins = reliability(binary(np.array([0.55, 0.6, 0.92, 0.96, 1.0])), np.array([0, 0, 1, 0, 1]))
    assert bins.counts.tolist() == [0, 0, 0, 0, 0, 2, 0, 0, 0, 3]
    assert bins.error == pytest.approx(2 / 5 * (1 - 0.575) + 3 / 5 * (0.96 - 1 / 3))


@pytest.mark.parametrize(
    ("accuracy_at", "expected"),
    [
        (lambda c: c, 0),
        (lambda c: c**2, 1 / 6),  # 2·∫ c − c² over [½, 1]
        (lambda c: 0.7, 0.13),  # 2·∫ |c − 0.7|, where errors of both signs must not cancel
    ],
)
def test_ece_agrees_with_the_integral_for_uniform_confidence(accuracy_at, expected):
    confidence = np.linspace(0.5, 1, 200_001)[1:]
    is_wrong = np.random.default_rng(0).random(len(confidence)) >= accuracy_at(confidence)
    assert reliability(binary(confidence), is_wrong).error == pytest.approx(expected, abs=3e-3)


def test_mce_of_a_table_by_hand():
    errors = np.array([[10, 20, 30, 40, 50], [12, 12, 14, 16, 46]])  # the rows average 30 and 20
    assert corruption_errors(errors, clean_error=8) == (25, 17)


def test_task_probabilities_add_up_groups_of_any_size_and_order():
    probabilities = np.array([[0.1, 0.2, 0.3, 0.4], [0.5, 0.0, 0.1, 0.4]])
    np.testing.assert_allclose(task_probabilities(probabilities, [(3,), (0, 2, 1)]), [0.4, 0.6])


def test_weight_noise_has_the_stated_size_in_every_layer():
    params = {"a": np.full((100, 100), 5, np.float32), "b": np.zeros(10_000, np.float32)}
    for name in params:
        distances = under_noise(
            lambda moved, name=name: np.std(moved[name] - params[name]), params, (0, 0.1, 2), 2, 0
        )
        np.testing.assert_allclose(distances, [[0, 0.1, 2]] * 2, rtol=0.03)
        assert distances[0, 1] != distances[1, 1]


def test_another_head_does_not_change_a_layers_noise():
    layer = np.zeros(5, np.float32)
    alone, beside = noise_like({"b": layer}, 0, 0), noise_like({"a": layer, "b": layer}, 0, 0)
    np.testing.assert_array_equal(alone["b"], beside["b"])
    assert not np.array_equal(beside["a"], beside["b"])


@pytest.mark.parametrize("rate", [0, 0.4, 1])
def test_labels_are_redrawn_uniformly_among_the_classes_present(rate):
    labels = np.repeat([1, 4, 6, 7], 5000)
    noisy = noisy_labels(labels, rate, seed=0)
    assert np.mean(noisy != labels) == pytest.approx(rate * 3 / 4, abs=0.01)
    assert set(noisy) == {1, 4, 6, 7}


def test_the_probe_finds_the_bayes_boundary_through_noise_scale_and_a_dead_unit():
    random = np.random.default_rng(0)
    labels = random.choice([2, 5], 4000)
    signal = 1e-3 * (random.normal(size=4000) + (labels == 5) * 2) + 1
    features = np.stack([signal, 1e-3 * random.normal(size=4000), np.zeros(4000)], axis=1)
    probe = fit_probe(features[:2000].astype(np.float32), noisy_labels(labels[:2000], 0.4, 0))
    # Two unit Gaussians that lie 2 apart can be told apart with probability Φ(1).
    assert np.mean(probe(features[2000:]) == labels[2000:]) == pytest.approx(0.841, abs=0.025)


def test_translation_moves_each_image_its_own_way_over_black():
    images = np.tile(np.array([[1, 2, 3], [4, 5, 6]], np.uint8)[..., None], (3, 1, 1, 1))
    moved = translate(images, np.array([[0, 1], [-1, 0], [1, -2]]))[..., 0]
    assert moved.tolist() == [
        [[0, 1, 2], [0, 4, 5]],
        [[4, 5, 6], [0, 0, 0]],
        [[0, 0, 0], [3, 0, 0]],
    ]


def test_map_correlation_is_pearsons_and_zero_for_a_flat_map():
    first, second = np.random.default_rng(0).random((2, 2, 3, 3))
    second[1] = 0
    expected = np.corrcoef(first[0].ravel(), second[0].ravel())[0, 1] / 2
    assert map_correlation(first, second) == pytest.approx(expected)


@pytest.mark.parametrize("kind", generated.KINDS)
@pytest.mark.parametrize("shape", [(28, 28, 1), (32, 48, 3)])
def test_a_generated_corruption_grows_with_its_severity(kind, shape):
    images = np.random.default_rng(0).integers(0, 256, (8, *shape), np.uint8)
    corrupted = [generated.corrupt(images, kind, severity) for severity in range(1, 6)]
    assert {(each.shape, each.dtype) for each in corrupted} == {(images.shape, images.dtype)}
    damage = [np.square(each - images.astype(float)).mean() for each in corrupted]
    assert (np.diff([0, *damage]) > 0).all()
