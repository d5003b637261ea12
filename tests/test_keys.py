import jax
import numpy as np
import pytest
from scipy import stats

from cljax.backends.keys import addressed_key

COUNT = 2**16


def assert_independent_and_uniform(first, second):
    """A χ² test on pairs of the top four bits, and on pairs of the bottom four."""
    first, second = np.asarray(first, np.int64), np.asarray(second, np.int64)
    for shift in (0, 28):
        cells = 16 * (first >> shift & 15) + (second >> shift & 15)
        assert 1e-4 < stats.chisquare(np.bincount(cells, minlength=256)).pvalue < 1 - 1e-4


def draws_along(key_at):
    return jax.jit(jax.vmap(lambda n: jax.random.bits(key_at(n))))(np.arange(COUNT))


def test_neighbouring_draws_of_one_key_are_independent():
    bits = jax.random.bits(addressed_key(0), (COUNT, 2))
    assert_independent_and_uniform(*bits.T)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda n: addressed_key(2 * n), lambda n: addressed_key(2 * n + 1)),
        (lambda n: addressed_key(0, 0, "a", n), lambda n: addressed_key(0, 1, "a", n)),
        (lambda n: addressed_key(0, n, COUNT), lambda n: addressed_key(0, COUNT, n)),
        (lambda n: addressed_key(0, n), lambda n: addressed_key(0, n, 0)),
        (lambda n: jax.random.split(addressed_key(n))[1], lambda n: addressed_key(n, 1)),
    ],
    ids=["seeds", "tasks", "swapped parts", "parent and child", "split and fold"],
)
def test_keys_at_neighbouring_addresses_are_independent(one, other):
    assert_independent_and_uniform(draws_along(one), draws_along(other))


def test_no_two_steps_share_a_key():
    keys = jax.vmap(lambda step: addressed_key(0, step % 20, "a", step // 20))(np.arange(10**6))
    assert len(np.unique(np.array(jax.random.key_data(keys)).view(np.uint64))) == 10**6


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_every_bit_of_every_width_is_fair(dtype):
    with jax.enable_x64():
        bits = np.array(jax.random.bits(addressed_key(3), (COUNT, 1), dtype))
    ones = np.unpackbits(bits.view(np.uint8), axis=1).mean(axis=0)
    np.testing.assert_allclose(ones, 0.5, atol=4.5 * 0.5 / COUNT**0.5)


def test_normal_draws_are_normal():
    assert stats.kstest(jax.random.normal(addressed_key(1), (COUNT,)), "norm").pvalue > 1e-4
