"""A filter with only the required methods. The conformance suite runs the manual's full one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import qhtjax as qht

RUN = {"key": jax.random.key(0), "dt": 0.5, "duration": 2}


class Blinking(qht.AbstractFilter):
    """Clicks at most once a bin, and never in two bins in a row."""

    chance: float
    channel_kinds = ("counts",)

    def init(self):
        return {"ready": True}

    def update(self, memory, time, dt, increments, counts):
        chance = jnp.where(memory["ready"], self.chance, 0)
        seen = jnp.select([counts[0] == 0, counts[0] == 1], [1 - chance, chance])
        return {"ready": counts[0] == 0}, jnp.log(seen)

    def sample(self, memory, time, dt, normals, uniforms):
        return (), memory["ready"] & (uniforms < self.chance)


def test_likelihoods_and_errors_of_a_model_of_counts():
    record = qht.Record(dt=0.5, counts=np.array([[0, 1, 0, 1], [1, 1, 0, 0]])[..., None])
    result = qht.filter(Blinking(0.3), record)
    assert_allclose(result.log_likelihood, [np.log(0.7 * 0.3**2), -np.inf])
    assert result.signals is None
    assert result.states["ready"][0].tolist() == [True, True, False, True, False]

    light = qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[1.0])
    errors = qht.error_probabilities(light, Blinking(0.3), trajectories=40_000, **RUN)
    counts = np.indices((2,) * 4).reshape(4, -1).T
    own = np.exp(qht.log_likelihood(Blinking(0.3), qht.Record(dt=0.5, counts=counts[..., None])))
    exact = np.minimum(own, scipy.stats.poisson.pmf(counts, 0.5).prod(1)).sum() / 2
    assert_allclose(own.sum(), 1)
    assert abs(errors.bayes_error.value - exact) < 4 * errors.bayes_error.standard_error


def test_what_needs_a_missing_method_names_it():
    model, record = Blinking(0.3), qht.Record(dt=0.5, counts=[0, 1])
    with pytest.raises(ValueError, match="`expect`"):
        qht.filter(model, record, observables=[np.ones(2)])
    with pytest.raises(ValueError, match="`predict`"):
        qht.filter(model, qht.Record(dt=0.5, counts=[0, 1], gaps=[True, False]))
    with pytest.raises(ValueError, match="is_linear"):
        qht.retrofilter(model, record)
    with pytest.raises(ValueError, match="`step_error`"):
        qht.error_probabilities(model, Blinking(0.4), trajectories=256, sampler="tilted", **RUN)


class Turning(qht.AbstractFilter):
    """Starts from whole numbers, which become real and then complex. Its record is white noise."""

    channel_kinds = ("current",)

    def init(self):
        return 1, 0

    def update(self, memory, time, dt, increments, counts):
        return (memory[0] * (0.5 + 0.5j), memory[0] + memory[1]), 0.0

    def sample(self, memory, time, dt, normals, uniforms):
        return dt**0.5 * normals, ()


class Forgetful(Turning):
    def init(self):
        return ()

    def update(self, memory, time, dt, increments, counts):
        return (), increments[0] - dt / 2


def test_the_memory_may_change_its_type_or_be_empty(defaults):
    powers = (0.5 + 0.5j) ** np.arange(5)
    assert_allclose(qht.simulate(Turning(), **RUN).final_state, (powers[4], powers[:4].sum()))
    record = qht.Record(dt=0.5, increments=[0.3, 0.9])
    assert_allclose(qht.filter(Forgetful(), record).log_likelihood, 0.7, 1e-6)
