import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cljax.backends.convolution import patches
from cljax.data.sources import bundled
from cljax.memory import Projector, orthogonal_projection, with_mean_inputs
from cljax.memory.projector import updated_by_products

# The closed form I − Aᵀ(AAᵀ + αI)⁻¹A in float64, for α = 0.1.
INPUTS = np.array([[0.27, -0.52, 1.91, 0.24], [0.1, 0.25, -0.13, -0.31], [-1.43, 0.5, -0.09, 1.19]])
PROJECTOR = [
    [0.4579505, 0.23620885, -0.05259519, 0.4142129],
    [0.23620885, 0.56975405, 0.1143551, 0.07512808],
    [-0.05259519, 0.1143551, 0.07789531, -0.09769707],
    [0.4142129, 0.07512808, -0.09769707, 0.47887237],
]
GRADIENT = np.array([[-0.37, -1.91], [-0.1, 1.7], [-0.38, -0.89], [-1.19, -1.05]])
PROJECTED = [
    [-0.66598975, -0.86124425],
    [-0.27723003, 0.33676246],
    [0.09468401, 0.32811558],
    [-0.69350481, -1.0792945],
]


@pytest.fixture(params=["qr", "products"])
def form(request, monkeypatch):
    """A CPU's update, and an accelerator's."""
    monkeypatch.setattr("cljax.memory.projector.is_cpu", lambda: request.param == "qr")


def textbook(p, rows, alpha):
    for row in np.asarray(rows, np.float64):
        k = p @ row
        p = p - np.outer(k, k) / (alpha + row @ k)
    return p


def test_equals_the_closed_form(form):
    projector = jax.jit(lambda *given: Projector.update(*given))(Projector.identity(4), INPUTS, 0.1)
    np.testing.assert_allclose(projector.matrix, PROJECTOR, atol=1e-6)
    np.testing.assert_allclose(projector.project(GRADIENT), PROJECTED, atol=2e-6)
    np.testing.assert_allclose(projector.capacity, np.trace(PROJECTOR) / 4, atol=1e-6)


@pytest.mark.parametrize("rows_per_step", [1, 5, 30])
def test_equals_a_float64_loop_as_alpha_falls(rows_per_step, form):
    random, update = np.random.default_rng(0), jax.jit(lambda *given: Projector.update(*given))
    projector, expected = Projector.identity(12), np.eye(12)
    for alpha in np.geomspace(1, 1e-3, 8):
        rows = random.normal(size=(rows_per_step, 12))
        projector, expected = update(projector, rows, alpha), textbook(expected, rows, alpha)
        np.testing.assert_allclose(projector.matrix, expected, atol=1e-4 * expected.max())


def test_the_dense_shortcut_equals_the_loop():
    random, update = np.random.default_rng(1), jax.jit(Projector.update_and_project)
    projector, expected = Projector.identity(12), np.eye(12)
    for alpha in np.geomspace(1, 1e-3, 8):
        row, inputs = random.normal(size=12), random.normal(size=(5, 12))
        projector, projected = update(projector, row, alpha, inputs)
        expected = textbook(expected, [row], alpha)
        np.testing.assert_allclose(projector.matrix, expected, atol=1e-5)
        np.testing.assert_allclose(projected, inputs @ expected, atol=1e-5)


@pytest.mark.parametrize("one_row", [False, True])
def test_stays_positive_definite_over_thousands_of_steps_on_mnist(one_row, form):
    """A random first layer makes patches as nearly dependent as those that a second layer sees."""
    random, steps = np.random.default_rng(0), 3000
    with np.load(bundled("mnist_sample.npz")) as sample:
        images = (sample["x_train"][:1200, ::2, ::2, None] / 255 - 0.13) / 0.31
    maps = jax.nn.relu(patches(jnp.array(images), (2, 2), (1, 1)) @ random.normal(size=(4, 8)))
    windows = np.asarray(patches(maps, (2, 2), (2, 2))).reshape(len(maps), -1, 32)
    rows = np.stack([windows[random.integers(0, 1200, 16)].mean(0) for _ in range(steps)])
    rows = rows[:, 20:21] if one_row else rows
    alphas = np.tile(np.geomspace(1, 1e-5, 1000), 3).astype(np.float32)

    def step(projector, inputs):
        rows, alpha = inputs
        if one_row:
            return projector.update_and_project(rows[0], alpha, rows)[0], None
        return projector.update(rows, alpha), None

    projector, _ = jax.lax.scan(step, Projector.identity(32), (rows, alphas))
    scaled = (rows / np.sqrt(alphas.astype(np.float64))[:, None, None]).reshape(-1, 32)
    expected = 1 / (1 + np.linalg.svd(scaled, compute_uv=False) ** 2)
    eigenvalues = np.linalg.svd(np.float64(projector.root), compute_uv=False)[::-1] ** 2
    assert expected.min() < 1e-8  # well below what P itself could hold in float32
    np.testing.assert_allclose(eigenvalues, expected, rtol=0.02)


@pytest.mark.parametrize(
    "layer, shape",
    [
        (nn.Dense(3), (40,)),
        (nn.Dense(3, use_bias=False), (40,)),
        (nn.Conv(3, (3, 3), strides=2, padding="SAME"), (4, 4, 8)),
        (nn.Conv(3, (2, 2), strides=2, padding=1, use_bias=False), (4, 4, 16)),
    ],
)
def test_a_users_layer_learns_new_inputs_and_keeps_its_outputs_on_old_ones(layer, shape, form):
    old, new = np.random.default_rng(0).normal(size=(2, 1, *shape)).astype(np.float32)
    model = nn.Sequential([layer])
    params = model.init(jax.random.key(0), old)["params"]
    optimizer = optax.chain(orthogonal_projection(), optax.sgd(0.01))

    @jax.jit
    def step(params, state, inputs, alpha):
        def loss_of(params):
            outputs, rows = with_mean_inputs(lambda: model.apply({"params": params}, inputs))
            return jnp.square(outputs - 5).sum(), rows

        gradients, rows = jax.grad(loss_of, has_aux=True)(params)
        updates, state = optimizer.update(gradients, state, mean_inputs=rows, alpha=alpha)
        return optax.apply_updates(params, updates), state

    params, state = step(params, optimizer.init(params), old, 1e-6)
    after, _ = step(params, state, new, 1e3)

    def change(inputs):
        return np.abs(
            model.apply({"params": after}, inputs) - model.apply({"params": params}, inputs)
        )

    assert change(new).max() > 0.5
    assert change(old).max() < 1e-4


def test_layers_that_are_not_covered_keep_their_gradients():
    model = nn.Sequential([nn.Conv(4, (2, 2), feature_group_count=2), nn.LayerNorm(), nn.Dense(2)])
    images = np.random.default_rng(0).normal(size=(2, 1, 1, 4)).astype(np.float32)
    params = model.init(jax.random.key(0), images)["params"]
    _, rows = with_mean_inputs(lambda: model.apply({"params": params}, images))
    ones, projection = optax.tree.ones_like(params), orthogonal_projection()
    updates, _ = projection.update(ones, projection.init(params), mean_inputs=rows, alpha=0.1)
    is_unchanged = {
        name: all((x == 1).all() for x in layer.values()) for name, layer in updates.items()
    }
    assert is_unchanged == {"layers_0": True, "layers_1": True, "layers_2": False}


def test_layers_in_one_batch_get_what_each_would_alone():
    random, shapes = np.random.default_rng(2), [(40, 5), (9, 30), (3, 50), (7, 7)]
    projectors = [Projector.identity(size) for _, size in shapes]
    expected, update = [np.eye(size) for _, size in shapes], jax.jit(updated_by_products)
    for alphas in np.geomspace([1, 0.5, 2, 0.1], 1e-3, 6):
        rows = [random.normal(size=shape) for shape in shapes]
        projectors = update(list(zip(projectors, rows, alphas, strict=True)))
        expected = list(map(textbook, expected, rows, alphas))
        for projector, matrix in zip(projectors, expected, strict=True):
            np.testing.assert_allclose(projector.matrix, matrix, atol=1e-4 * matrix.max())
