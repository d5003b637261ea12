import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from cljax.objectives import cross_entropy, quadratic_penalty, rotation_loss, supcon_loss

# The answers below come from the TARC authors' loss, in float64, at temperature 0.07.
VIEW_A = np.array(
    [
        [1.69, -0.47, 0.03, 0.41],
        [-0.79, 0.0, -0.0, -1.75],
        [1.02, 0.6, -0.63, -0.17],
        [0.51, -0.26, -0.24, -1.45],
        [0.55, 0.12, 0.27, -1.53],
        [1.65, 0.15, -0.39, 2.03],
    ]
)
VIEW_B = np.array(
    [
        [-0.05, -1.45, -0.41, -2.29],
        [1.05, -0.42, -0.74, 1.07],
        [-1.65, 0.54, -2.06, -0.66],
        [-1.2, 1.46, 1.77, -0.33],
        [0.84, -0.18, 0.57, -0.75],
        [-1.71, -1.8, 0.38, 2.25],
    ]
)
LABELS = np.array([0, 1, 0, 2, 1, 0])
LOSS, LOSS_WITHOUT_LABELS = 11.02966279, 10.61530027
GRADIENT_A = np.array(
    [
        [0.04547622, 0.36639416, -0.06633873, 0.23741612],
        [-0.79374502, 0.31513917, -0.19761514, 0.35831918],
        [0.2669633, 0.02745277, 0.4251764, 0.12301819],
        [0.33159373, -0.83139751, -0.5865394, 0.36279008],
        [-0.09441764, -0.17593198, -0.01524139, -0.05042923],
        [0.00475403, -0.22891551, -0.00505078, 0.01208048],
    ]
)

supcon = jax.jit(jax.value_and_grad(supcon_loss))


def test_supcon_and_its_gradient_match_the_authors():
    loss, gradient = supcon(VIEW_A, VIEW_B, LABELS)
    assert loss == pytest.approx(LOSS, rel=1e-5)
    np.testing.assert_allclose(gradient, GRADIENT_A, atol=1e-5)


def test_supcon_without_labels_matches_the_authors():
    assert supcon(VIEW_A, VIEW_B)[0] == pytest.approx(LOSS_WITHOUT_LABELS, rel=1e-5)


def test_supcon_is_finite_when_no_other_image_shares_a_label():
    loss, gradient = supcon(VIEW_A, VIEW_B, np.arange(6))
    assert loss == pytest.approx(LOSS_WITHOUT_LABELS, rel=1e-5)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("scale", [1e-3, 1e6])
def test_supcon_normalises_its_features(scale):
    assert supcon(scale * VIEW_A, VIEW_B, LABELS)[0] == pytest.approx(LOSS, rel=1e-5)


def test_supcon_is_finite_for_zero_features():
    loss, gradient = supcon(0 * VIEW_A, 0 * VIEW_B, LABELS)
    assert loss == pytest.approx(np.log(11))
    assert np.isfinite(gradient).all()


def test_supcon_leaves_out_masked_rows():
    a, b = np.vstack([VIEW_A, VIEW_B[:2]]), np.vstack([VIEW_B, VIEW_A[:2]])
    labels = np.append(LABELS, [0, 2])
    loss, gradient = supcon(a, b, labels, mask=np.arange(8) < 6)
    assert loss == pytest.approx(LOSS, rel=1e-5)
    np.testing.assert_allclose(gradient, np.vstack([GRADIENT_A, np.zeros((2, 4))]), atol=1e-5)

    loss, gradient = supcon(a, b, labels, mask=np.zeros(8, bool))
    assert loss == 0
    np.testing.assert_array_equal(gradient, 0)


def test_supcon_uses_its_temperature():
    # Two orthogonal images whose views agree: each anchor has similarities 1/τ, 0 and 0.
    views = np.eye(2)
    loss, _ = supcon(views, views, temperature=0.5)
    assert loss == pytest.approx(np.log(np.exp(2) + 2) - 2, rel=1e-5)


def test_rotation_loss_weighs_two_masked_cross_entropies():
    turns, mask = np.array([3, 0, 1, 1, 2, 0]), np.array([1, 1, 0, 1, 1, 0], bool)
    of_classes = -log_softmax(VIEW_A, axis=1)[np.arange(6), LABELS]
    of_turns = -log_softmax(VIEW_B, axis=1)[np.arange(6), turns]
    loss = jax.jit(rotation_loss)
    assert loss(VIEW_A, LABELS, VIEW_B, turns) == pytest.approx((of_classes + of_turns).mean())
    assert loss(VIEW_A, LABELS, VIEW_B, turns, alpha=0.3, beta=2.0, mask=mask) == pytest.approx(
        (0.3 * of_classes + 2 * of_turns)[mask].mean()
    )


def test_cross_entropy_allows_classes_that_are_ruled_out():
    logits = np.array([[0.0, 0.0, -np.inf]])
    assert jax.jit(cross_entropy)(logits, np.array([1])) == pytest.approx(np.log(2))


def test_quadratic_penalty_sums_over_the_tree():
    params = {"a": np.array([1.0, 2.0]), "b": np.array(5.0)}
    anchor = {"a": np.array([0.0, 4.0]), "b": np.array(2.0)}
    importance = {"a": np.array([10.0, 0.5]), "b": np.array(2.0)}
    assert quadratic_penalty(params, anchor, importance) == 10 + 2 + 18
