"""Hidden Markov chains, against brute force and closed forms."""

import math

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import qhtjax as qht
from tests.support import EMITTER, KEY, approx, assert_mean, costly, exact_filter, needs_emitter


def random_chain(seed, states, currents=1, counters=0, rate=1.0, signal=2.0):
    rng = np.random.default_rng(seed)
    return qht.MarkovModel(
        rates=rng.uniform(0, 2 * rate / (states - 1), (states, states)),
        initial=rng.dirichlet(np.ones(states)),
        signals=rng.uniform(-signal, signal, (states, currents)) if currents else None,
        click_rates=rng.uniform(0, 4, (states, counters)) if counters else None,
    )


def brute_force(chain, record, nodes=24):
    """The same chain as a quantum model with a diagonal state, by Fourier integrals."""
    states = np.eye(len(chain.initial))
    signals, clicks = (() if x is None else x.T for x in (chain.signals, chain.click_rates))
    twin = qht.QuantumModel(
        initial=np.diag(chain.initial),
        detectors=[qht.Homodyne(np.diag(x / 2)) for x in signals]
        + [qht.Counter(np.diag(x**0.5)) for x in clicks],
        dissipators=[
            rate**0.5 * np.outer(states[j], states[i])
            for (i, j), rate in np.ndenumerate(chain.rates)
            if i != j
        ],
    )
    total, state = exact_filter(twin, record, nodes)
    return total, state.diagonal().real


@pytest.mark.parametrize(
    ("states", "currents", "counters", "tolerance"),
    [(2, 1, 1, 2e-5), (5, 1, 0, 8e-4), (3, 2, 0, 1e-3), (3, 0, 2, 1e-11)],
)
def test_jumps_inside_a_bin(states, currents, counters, tolerance):
    """About one jump a bin, between signals some 2σ apart. Sampling at the middle is off by 0.1."""
    chain = random_chain(states, states, currents, counters, rate=2.0)
    rng = np.random.default_rng(0)
    record = qht.Record(
        dt=0.5,
        increments=rng.normal(size=(4, currents)) if currents else None,
        counts=rng.poisson(1, (4, counters)) if counters else None,
    )
    result, (total, state) = (
        qht.filter(chain, record),
        brute_force(chain, record, 24 // max(currents, 1)),
    )
    assert result.log_likelihood == approx(total, abs=tolerance)
    np.testing.assert_allclose(result.final_state, state, atol=tolerance)
    np.testing.assert_allclose(
        result.signals[-1],
        result.final_state
        @ np.hstack([x for x in (chain.signals, chain.click_rates) if x is not None]),
    )


def decay_density(u, rate, separation):
    """Of one bin's `u` relative to white noise, for a signal that decays from `separation` to 0."""
    times, weights = np.polynomial.legendre.leggauss(400)
    times = np.append((times + 1) / 2, 1)
    weights = np.append(weights / 2 * rate, 1) * np.exp(-rate * times)
    means = separation * times
    return (weights * np.exp(u[:, None] * means - means**2 / 2)).sum(1)


def test_a_strong_bin_shows_when_the_jump_came(float32):
    chain = qht.MarkovModel(rates=[[0, 0], [0.3, 0]], initial=[0, 1], signals=[0, 20])
    u = np.linspace(-2, 28, 16)
    found = qht.log_likelihood(chain, qht.Record(dt=1, increments=u[:, None, None]))
    np.testing.assert_allclose(found, np.log(decay_density(u, 0.3, 20)), atol=1e-3)


@pytest.mark.parametrize("currents", [0, 1])
def test_hundreds_of_counts(currents, float32):
    """A bright state that goes dark, by quadrature over the time at which it does."""
    signals = [0.0, 0.0] if currents else None
    chain = qht.MarkovModel(
        rates=[[0, 0], [0.5, 0]], initial=[0, 1], signals=signals, click_rates=[20, 400]
    )
    counts = np.array([5, 30, 200, 390, 450])
    times, weights = np.polynomial.legendre.leggauss(400)
    times = np.append((times + 1) / 2, 1)
    weights = np.append(weights / 4, 1) * np.exp(-times / 2)
    exact = scipy.stats.poisson.pmf(counts[:, None], 20 + 380 * times) @ weights
    increments = np.zeros((5, 1, 1)) if currents else None
    record = qht.Record(dt=1, increments=increments, counts=counts[:, None, None])
    np.testing.assert_allclose(qht.log_likelihood(chain, record), np.log(exact), atol=1e-3)


def test_a_million_counts_keep_their_digits(float32):
    source = qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[1e6])
    counts = np.array([998_000, 1_000_000, 1_003_000])
    found = qht.log_likelihood(source, qht.Record(dt=1, counts=counts[:, None, None]))
    np.testing.assert_allclose(found, scipy.stats.poisson.logpmf(counts, 1e6), atol=1e-3)


def test_fine_bins_are_of_second_order():
    chain, errors = random_chain(1, 5, signal=1.0), []
    for dt in (0.02, 0.01):
        record = qht.Record(dt=dt, increments=np.full(round(0.1 / dt), 2 * dt**0.5))
        errors.append(qht.log_likelihood(chain, record) - brute_force(chain, record, 8)[0])
    assert abs(errors[0]) < 5 * 4e-4 and abs(errors[1]) < 0.6 * abs(errors[0])  # twice as many bins


@pytest.mark.parametrize(
    ("states", "counters", "dt"), costly([(2, 0, 0.01), (20, 1, 0.01), (3, 0, 0.5)], 1)
)
def test_draws_follow_the_likelihood(states, counters, dt):
    """E₀[Λ] = 1, and the mean state solves the master equation, within 4 standard errors."""
    h0 = random_chain(2, states, 1, counters, signal=1.0)
    h1 = eqx.tree_at(lambda chain: chain.signals, h0, h0.signals * 0.7)
    result = qht.simulate(h0, key=KEY, dt=dt, duration=1, trajectories=8192)
    assert_mean(np.exp(qht.log_likelihood_ratio(h0, h1, result.record)), 1)
    rates = h0.rates - np.diag(h0.rates.sum(1))
    assert_mean(result.final_state, h0.initial @ scipy.linalg.expm(rates))


def test_a_class_that_nothing_feeds_can_come_back(float32):
    """Two blinking states sink by 400 nats before the record turns in their favour."""
    chain = qht.MarkovModel(
        rates=[[0, 1, 0], [1, 0, 0], [0, 0, 0]], initial=[0.25, 0.25, 0.5], signals=[4, 4, 0]
    )
    record = qht.Record(dt=0.1, increments=np.repeat([0.0, 0.4], [500, 600]))
    assert qht.log_likelihood(chain, record) == approx(math.log(0.5) + 80, abs=1e-3)
    pieces = qht.stream(chain, dt=0.1)
    state = pieces.update(pieces.init(), record.window(0, 550))
    state = pieces.update(state, record.window(550))
    assert state.log_likelihood == approx(math.log(0.5) + 80, abs=1e-3)


@pytest.mark.parametrize("initial", [[0, 0.99, 0.01], [0, 1, 0]])
def test_the_middle_of_a_ladder_can_come_back(initial, float32):
    """It sinks by 200 nats and the top by 800, so the top must not feed it while both are held."""
    chain = qht.MarkovModel(
        rates=[[0, 0, 0], [0.1, 0, 0], [0, 0.2, 0]], initial=initial, signals=[-5, 5, 15]
    )
    record = qht.Record(dt=0.01, increments=np.repeat([-0.05, 0.05], [400, 1200]))
    # It stays there throughout, or decays too late to be seen.
    expected = math.log(initial[1]) - 1.6 + math.log(1 + 0.1 / 50)
    assert qht.log_likelihood(chain, record) == approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    "rates, wrap",
    [
        ([[0, 1], [1, 0]], lambda plain: plain),
        pytest.param([[0, 1], [1, 0]], eqx.filter_jit, marks=pytest.mark.thorough),
        pytest.param(np.eye(3, k=-1), lambda plain: plain, marks=pytest.mark.thorough),
    ],
)
def test_a_common_offset_costs_no_digits(rates, wrap, float32):
    times, size = np.arange(4000) / 100, len(rates)
    current = 3 * np.sign(np.sin(2 * times)) + np.random.default_rng(0).normal(0, 10, len(times))

    def ratio(offset):
        chains = (
            qht.MarkovModel(rates=rates, initial=np.ones(size) / size, signals=signals + offset)
            for signals in (np.linspace(-3, 3, size), np.linspace(-1, 6, size))
        )
        record = qht.Record(dt=0.01, increments=(current + offset) / 100)
        return wrap(qht.log_likelihood_ratio)(*chains, record)

    assert ratio(1000) == approx(ratio(0), abs=2e-3)


def telegraph_ratio(signals, current):
    chains = (
        qht.MarkovModel(rates=[[0, rate], [rate, 0]], initial=[0.5, 0.5], signals=signals)
        for rate in (1e-8, 2e-8)
    )
    return qht.log_likelihood_ratio(*chains, qht.Record(dt=1, increments=current))


def test_a_very_strong_signal_costs_no_digits(float32):
    """Three jumps are seen, and each is twice as likely under h1."""
    current = 1000 * (np.arange(2000) // 500 % 2) + np.random.default_rng(0).normal(size=2000)
    assert telegraph_ratio([0, 1000], current) == approx(3 * np.log(2), abs=1e-3)


@pytest.mark.thorough
def test_an_offset_costs_a_long_record_few_digits(float32):
    current = np.random.default_rng(0).normal(size=10**6) + 8 * (np.arange(10**6) > 400_000)
    expected = np.log(2) - 1e-8 * 10**6
    assert telegraph_ratio([500, 508], 500 + current) == approx(expected, abs=0.05)


def test_an_offset_beyond_float32_is_refused(float32):
    watched = qht.Homodyne(np.diag([1250, 1251]))
    for model in (
        qht.MarkovModel(rates=np.zeros((2, 2)), initial=[0.5, 0.5], signals=[2500, 2502]),
        qht.QuantumModel(initial=[0.6, 0.8], detectors=[watched]),
    ):
        with pytest.raises(ValueError, match="large offset"):
            qht.log_likelihood(model, qht.Record(dt=1, increments=[2500.0, 2501]))


def test_forbidden_records_and_outliers():
    dark = qht.MarkovModel(
        rates=np.zeros((2, 2)), initial=[1, 0], signals=[0, 9], click_rates=[0, 1]
    )
    record = qht.Record(dt=1, increments=[[[0.0]], [[1e4]]], counts=[[[1]], [[0]]])
    np.testing.assert_allclose(qht.log_likelihood(dark, record), [-np.inf, 0], atol=1e-9)


@pytest.mark.slow
def test_gradients_at_rates_of_zero():
    def build(values):
        up, down, signal, dark = values
        return qht.MarkovModel(
            rates=jnp.array([[0, up], [down, 0]]),
            initial=np.array([0.3, 0.7]),
            signals=jnp.array([0, signal]),
            click_rates=jnp.array([dark, 2]),
        )

    record = qht.Record(dt=0.5, increments=[0.3, 1.0, -0.2], counts=[1, 0, 1])
    values = np.array([0.0, 1.0, 2.0, 0.0])
    found = jax.jit(jax.grad(lambda x: qht.log_likelihood(build(x), record)))(values)
    base = brute_force(build(values), record)[0]
    steps = [brute_force(build(values + 1e-6 * step), record)[0] for step in np.eye(4)]
    np.testing.assert_allclose(found, (np.array(steps) - base) / 1e-6, atol=2e-4)


def test_a_derivative_through_a_drawn_state_raises():
    def final(rate):
        chain = qht.MarkovModel(rates=rate * np.ones((2, 2)), initial=[1, 0], signals=[0, 1])
        return qht.simulate(chain, key=KEY, dt=0.1, duration=1).final_state[0]

    with pytest.raises(ValueError, match="sampled hidden state"):
        jax.eval_shape(jax.grad(final), 1.0)


def test_a_stock_solver_agrees():
    chain = random_chain(1, 5, signal=1.0)
    record = qht.Record(dt=0.01, increments=np.random.default_rng(0).normal(0, 0.1, 10))
    found = qht.log_likelihood(chain, record, solver=diffrax.Heun())
    assert found == approx(brute_force(chain, record, 8)[0], abs=1e-3)


@needs_emitter
def test_the_measured_emitter():
    steady = qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[0.38e6])
    blinking = qht.MarkovModel(
        rates=[[0, 0.15e6], [0.05e6, 0]], initial=[0.25, 0.75], click_rates=[1.4e6, 0.03e6]
    )
    record = qht.read_record(EMITTER, dt=1e-6, kinds=steady.channel_kinds)
    assert qht.log_likelihood_ratio(steady, blinking, record) == approx(28266.226, abs=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rates": [[0, -1], [1, 0]]}, "at least 0"),
        ({"click_rates": [1, -1]}, "at least 0"),
        ({"signals": [0, np.nan]}, "NaN"),
        ({"signals": [0, 1j]}, "real"),
        ({"signals": [[0, 1, 2]]}, r"shape \(2, channels\)"),
        ({"initial": [0.5, 0.6]}, "not a distribution"),
        ({"initial": [1, 0, 0]}, "square matrix of its size"),
        ({"cutoff": [2]}, "cutoff"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        qht.MarkovModel(**{"rates": [[-1, 1], [1, -1]], "initial": [1, 0]} | change)
