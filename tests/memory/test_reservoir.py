import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from cljax.memory import Reservoir

KEY = jax.random.key(0)
add = jax.jit(Reservoir.add)
sample = jax.jit(Reservoir.sample, static_argnums=1)


def empty(capacity=6):
    return Reservoir.empty(capacity, jnp.int32(0))


def assert_uniform(counts, trials, probability):
    """Each count is binomial. The bound is five standard deviations, and the keys are fixed."""
    spread = stats.binom(trials, probability).std()
    np.testing.assert_allclose(counts, trials * probability, atol=5 * spread)


def test_every_row_of_a_stream_is_equally_likely_to_be_held():
    # Batches exceed the capacity, so rows of one batch compete for slots. Every fourth is padding.
    stream = jnp.arange(48).reshape(3, 16)

    def held(key):
        def offer(buffer, rows):
            return buffer.add(rows, jax.random.fold_in(key, rows[0]), rows % 4 != 3), None

        return jax.lax.scan(offer, empty(), stream)[0].rows

    rows = np.asarray(jax.jit(jax.vmap(held))(jax.random.split(KEY, 20_000)))
    counts = np.bincount(rows.ravel(), minlength=48).reshape(-1, 4)
    assert (np.diff(np.sort(rows), axis=1) > 0).all()
    assert not counts[:, 3].any()
    assert_uniform(counts[:, :3], 20_000, 6 / 36)


def test_a_buffer_fills_in_order_and_counts_only_real_rows():
    buffer = add(empty(), np.array([5, 6, 7, 8]), KEY, np.array([True, False, True, True]))
    assert buffer.offered == 3
    assert np.asarray(buffer.rows)[np.asarray(buffer.filled)].tolist() == [5, 7, 8]


def test_the_parts_of_a_row_stay_together():
    buffer = Reservoir.empty(6, {"x": jnp.zeros(2, jnp.uint8), "y": jnp.int32(0)})
    labels = np.arange(100)
    buffer = add(buffer, {"x": np.stack([labels, labels], 1).astype(np.uint8), "y": labels}, KEY)
    np.testing.assert_array_equal(buffer.rows["x"][:, 1], buffer.rows["y"])
    assert buffer.rows["y"].max() >= 6


def test_samples_are_uniform_and_without_replacement():
    buffer = Reservoir(jnp.arange(6), jnp.int32(5))
    draw = jax.jit(jax.vmap(lambda key: buffer.sample(2, key)))
    rows, mask = map(np.asarray, draw(jax.random.split(KEY, 20_000)))
    assert mask.all()
    assert (rows[:, 0] != rows[:, 1]).all()
    assert_uniform(np.bincount(rows.ravel()), 20_000, 2 / 5)


@pytest.mark.parametrize("offered", [0, 2, 6, 1000])
@pytest.mark.parametrize("size", [6, 50])
def test_asking_for_more_than_is_held_gives_each_row_once(offered, size):
    rows, mask = sample(Reservoir(jnp.arange(6), jnp.int32(offered)), size, KEY)
    assert rows.shape == (6,)
    assert sorted(np.asarray(rows)[np.asarray(mask)]) == list(range(min(offered, 6)))
