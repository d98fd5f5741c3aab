"""Steered counters on one level, against Poisson's distribution."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import qhtjax as qht
from tests.support import KEY, assert_mean

DT = 0.25


class Nulling(eqx.Module):
    """Nulls the first counter until the second one has clicked."""

    def init(self):
        return False

    def settings(self, clicked, time):
        return jnp.where(clicked, 0.5j, -1), time

    def update(self, clicked, seen):
        return clicked | (seen.counts[1] > 0)


def beam(dark_rate=0.0):
    counters = [
        qht.Counter([[1.0]], dark_rate=dark_rate),
        qht.Counter([[0.8j]], efficiency=0.7, dark_rate=0.2, local_oscillator=0.3),
    ]
    detectors = [qht.Adaptive(counters, Nulling()), qht.Homodyne([[0.5]])]
    return qht.QuantumModel(initial=[1], detectors=detectors)


def means(counts):
    clicked = np.cumsum(counts[..., 1], -1) > counts[..., 1]
    second = 0.7 * abs(0.8j + 0.3 + DT * np.arange(4)) ** 2 + 0.2
    return DT * np.stack(np.broadcast_arrays(1.25 * clicked, second), -1)


@pytest.mark.thorough
def test_counts_are_drawn_and_weighed_as_poisson_counts():
    record = qht.simulate(beam(), key=KEY, dt=DT, duration=1, trajectories=4000).record
    counts = np.array(record.counts)
    assert_mean(counts - means(counts), 0)
    assert_mean(((counts - means(counts)) ** 2 - means(counts)).sum(1), 0)
    counts[0, 0, 0] = 1  # which the nulled counter forbids
    expected = scipy.stats.poisson.logpmf(counts, means(counts)).sum((1, 2))
    expected += np.sum(record.increments, (1, 2)) - 0.5
    changed = qht.Record(dt=DT, increments=record.increments, counts=counts)
    np.testing.assert_allclose(qht.log_likelihood(beam(), changed), expected, atol=1e-10)


@pytest.mark.thorough
def test_the_gradient_is_right_where_a_rate_is_zero():
    counts = np.array([[0, 0], [0, 1], [2, 0], [1, 0]])
    record = qht.Record(dt=DT, increments=np.zeros(4), counts=counts)
    slope = jax.grad(lambda dark_rate: qht.log_likelihood(beam(dark_rate), record))(0.0)
    assert slope == pytest.approx(3 / 1.25 - 1)
