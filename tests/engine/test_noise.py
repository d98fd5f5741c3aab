import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import qhtjax as qht
from qhtjax.engine.noise import Count, block_noise, normal_pair, threefry, trajectory_keys, uniform
from qhtjax.models.interface import NoiseShape
from tests.support import KEY, atom


def test_threefry_is_the_one_in_jax():
    words = jax.random.bits(KEY, (10,), np.uint32)
    expected = jax.extend.random.threefry_2x32((words[0], words[1]), words[2:])
    assert_array_equal(
        jnp.concatenate(threefry((words[0], words[1]), (words[2:6], words[6:]))), expected
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extreme_bits_give_finite_numbers_and_deep_tails(dtype):
    words = jnp.array([0, 1, 2**31 - 1, 2**31, 2**32 - 129, 2**32 - 1], np.uint32)
    cos, sin = normal_pair((words[:, None], words[None, :]), dtype)
    radius = np.sqrt(-2 * np.log(np.asarray(uniform(words, dtype), float)))
    assert_allclose(np.hypot(cos, sin), radius[:, None] * np.ones(6), atol=20 * np.finfo(dtype).eps)
    assert radius.max() > 6.6


def test_draws_are_independent_with_the_right_laws():
    keys = trajectory_keys(KEY, 0, Count.of(0).plus(jnp.arange(50_000)))
    noise = block_noise(keys, jnp.int32(3), 3, False, NoiseShape(2, 1, 2), np.float64)
    normals, uniforms = (np.reshape(part, (-1, 50_000)) for part in noise)
    assert scipy.stats.kstest(normals.ravel(), "norm").pvalue > 1e-3
    assert scipy.stats.kstest(uniforms.ravel(), "uniform").pvalue > 1e-3
    draws = np.vstack([normals, normals**2, uniforms, np.roll(normals, 1, 1)])
    assert abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 4.8 / 50_000**0.5  # 861 pairs


def test_a_draw_does_not_depend_on_how_many_there_are():
    keys = trajectory_keys(KEY, 0, Count.of(0).plus(jnp.arange(5)))
    few, many = (
        block_noise(keys, jnp.int32(3), 3, False, NoiseShape(n, n, 1), np.float64) for n in (2, 7)
    )
    for some, stacked in zip(few, many, strict=True):
        assert_allclose(np.stack(some, 1), stacked[:, :2], rtol=1e-14)


def test_counts_carry_into_the_high_word():
    count = Count.of(2**32 - 2).plus(jnp.arange(4))
    assert count.as_float(np.float64).tolist() == [2**32 + k for k in (-2, -1, 0, 1)]
    assert count.below(Count.of(2**32 + 1)).tolist() == [True, True, True, False]


def test_a_trajectory_depends_only_on_its_key_and_index():
    def draw(**options):
        result = qht.simulate(atom(1.0), key=KEY, dt=0.1, **{"duration": 7.1} | options)
        return np.asarray(result.record.increments)

    batch = draw(trajectories=1100)
    assert len(np.unique(batch[:, 0])) == 1100
    assert_allclose(draw(), batch[0], atol=1e-12)
    assert_allclose(draw(trajectories=2, first_trajectory=1098), batch[1098:], atol=1e-12)
    assert_allclose(draw(duration=3, save_states=True, save_every=7), batch[0, :30], atol=1e-12)
    assert abs(draw(first_trajectory=2**32) - batch[0]).max() > 0.1
