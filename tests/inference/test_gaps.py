"""Gaps, unequal lengths and pieces, against closed forms and brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import qhtjax as qht
from qhtjax.operators import ground, sigma_minus, sigma_x, sigma_z
from tests.support import PLUS, atom, exact_filter, random_model, superoperators

DT, BINS = 0.05, 12
RNG = np.random.default_rng(0)
CURRENTS = RNG.normal(size=(3, BINS, 1)) * DT**0.5
COUNTS = RNG.poisson(0.3, (3, BINS, 1))
GAPS = np.zeros((3, BINS), bool)
GAPS[0, 3:8] = GAPS[1, [0, 5, 11]] = GAPS[2, 2] = True
LENGTHS = np.array([12, 12, 5])
PARTIAL = {"dt": DT, "gaps": GAPS, "lengths": LENGTHS}
thorough = pytest.mark.thorough


def quantum_by_hand(model, record):
    """`exact_filter` on each bin that was seen, and the master equation on the others."""
    propagator, total = scipy.linalg.expm(DT * superoperators(model)[0]), 0.0
    state = np.asarray(model.initial, complex)
    state = np.outer(state, state.conj()) if state.ndim == 1 else state
    for bin in range(record.bins):
        if record.gaps[bin]:
            state = (propagator @ state.ravel()).reshape(state.shape)
            continue
        parts = {x: getattr(model, x) for x in ("hamiltonian", "detectors", "dissipators")}
        log, state = exact_filter(
            qht.QuantumModel(initial=state, **parts), record.window(bin, bin + 1)
        )
        total += log
    return total, state


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        atom(2.0),  # pure until its first gap
        pytest.param(atom(2.0, detector=qht.Counter, dark_rate=0.5), marks=thorough),
        pytest.param(random_model(0, 3, "hc"), marks=thorough),
        pytest.param(random_model(1, 8, "h"), marks=thorough),
        pytest.param(random_model(2, 18, "c"), marks=thorough),
    ],
)
def test_a_quantum_gap_follows_the_master_equation(model):
    currents, counters = model.channels
    record = qht.Record(
        increments=CURRENTS if currents else None, counts=COUNTS if counters else None, **PARTIAL
    )
    # Beside a current, `Splitting` errs by about (u² - 1)·dt for each click, with or without gaps.
    result = qht.filter(model, record, solver=qht.ExactMap() if currents and counters else None)
    for member in range(3):
        log, state = quantum_by_hand(model, record[member])
        np.testing.assert_allclose(result.log_likelihood[member], log, atol=2e-3)  # of Splitting
        np.testing.assert_allclose(result.final_state[member], state, atol=2e-3)
    np.testing.assert_allclose(result.states[2, 5:] - result.states[2, 5:6], 0, atol=1e-12)


def telegraph(rate, **emission):
    rates = rate * np.array([[0, 1.0], [2, 0]])
    return qht.MarkovModel(rates=rates, initial=[0.3, 0.7], **emission)


def drifting(decay, strength=3.0):
    return qht.GaussianModel(
        dynamics=[[-decay]],
        process_noise=[[2 * decay]],
        observation=[[strength]],
        initial_mean=[0.0],
        initial_covariance=[[1.0]],
    )


def gaussian_by_hand(decay, record, strength=3.0):
    """The marginal of the bins that were seen, relative to white noise."""
    seen = np.flatnonzero(~record.gaps)
    x, lags = decay * DT, abs(seen[:, None] - seen[None])
    shape = np.where(lags, 2 * (np.cosh(x) - 1) * np.exp(-x * lags), 2 * (x + np.expm1(-x)))
    covariance = (strength / decay) ** 2 * shape + DT * np.eye(len(seen))
    values = record.increments[seen, 0]
    white = scipy.stats.norm(0, DT**0.5).logpdf(values).sum()
    return scipy.stats.multivariate_normal(cov=covariance).logpdf(values) - white


def test_a_gaussian_gap_is_left_out_of_the_joint_density():
    record = qht.Record(increments=CURRENTS, **PARTIAL)
    expected = [gaussian_by_hand(2.0, record[k]) for k in range(3)]
    np.testing.assert_allclose(qht.log_likelihood(drifting(2.0), record), expected, 1e-9)


@pytest.mark.slow
def test_pieces_remember_each_members_gaps_and_end():
    record = qht.Record(increments=CURRENTS, **PARTIAL)
    pieces = (record.window(first, first + 3) for first in range(0, BINS, 3))
    expected = [
        gaussian_by_hand(5.0, record[k]) - gaussian_by_hand(2.0, record[k]) for k in range(3)
    ]
    found = qht.decide(drifting(2.0), drifting(5.0), pieces).log_likelihood_ratio
    np.testing.assert_allclose(found, expected, 1e-8)

    stream = qht.stream(drifting(2.0), dt=DT)
    state = stream.update(stream.init(), record.window(0, 3))
    state = stream.update(state, record.window(3, 6))
    with pytest.raises(ValueError, match="ended in an earlier piece"):
        stream.update(state, qht.Record(dt=DT, increments=CURRENTS[:, :3]))
    with pytest.raises(ValueError, match="not where the one before ended"):
        qht.log_likelihood(drifting(2.0), [record.window(0, 3)] * 2)


def test_a_sequential_test_stops_at_each_members_end():
    record = qht.Record(dt=DT, increments=CURRENTS, lengths=LENGTHS)
    result = qht.sequential_test(drifting(2.0), drifting(5.0), record, false_alarm=1e-9)
    assert result.bins.tolist() == LENGTHS.tolist() and not result.decided.any()


def test_what_cannot_take_gaps_refuses_them():
    record, model = qht.Record(increments=CURRENTS, **PARTIAL), drifting(2.0)
    for function in qht.smooth, qht.retrofilter:
        for each in model, atom(1.0):
            with pytest.raises(ValueError, match="no `gaps`"):
                function(each, record[0])
    whole = qht.Record(dt=DT, increments=CURRENTS)
    for pieces, message in ([], "no pieces"), ([0.1], "Expected a `qht.Record`"):
        with pytest.raises(ValueError, match=message):
            qht.log_likelihood(model, pieces)
    with pytest.raises(ValueError, match="only the final"):
        qht.log_likelihood_ratio(model, model, [whole], running=True)


def qubit(x, coefficient=1.0):
    return qht.QuantumModel(
        hamiltonian=qht.Modulated(coefficient, jnp.asarray(1 + x, float) * sigma_x),
        initial=ground,
        detectors=[qht.Homodyne(sigma_minus)],
    )


def wandering():
    axis = qht.Axis(-6, 6, 61)
    return qht.DiffusionModel(
        grid=axis,
        drift=lambda x: -x,
        diffusion=lambda x: 2.0,
        initial=lambda x: jnp.exp(-(x**2) / 2),
        observation=lambda x: x,
    )


KINDS = {
    "markov": lambda: telegraph(0.2, signals=[-1.0, 1]),
    "fast markov": lambda: telegraph(10.0, signals=[-3.0, 3]),
    "ladder": lambda: qht.MarkovModel(
        rates=np.eye(3, k=1), initial=[0.6, 0.3, 0.1], signals=[0, 1.0, 2]
    ),
    "diffusion": wandering,
    "driven": lambda: qubit(1.0, lambda time: jnp.cos(3 * time)),
    "nondemolition": lambda: qht.QuantumModel(initial=PLUS, detectors=[qht.Homodyne(sigma_z)]),
    "hybrid": lambda: qht.HybridModel(hidden=telegraph(1.0), system=qubit),
    "gaussian": lambda: drifting(2.0),
    "mixture": lambda: qht.MixtureModel([drifting(2.0), drifting(5.0), atom(1.0)]),
}


@thorough
@pytest.mark.parametrize("kind", KINDS)
def test_a_gap_is_the_mean_over_what_it_could_have_held(kind):
    model, (nodes, weights) = KINDS[kind](), np.polynomial.hermite_e.hermegauss(14)
    filled = np.tile(CURRENTS[0], (14 * 14, 1, 1))
    filled[:, [0, 6], 0] = list(itertools.product(nodes * DT**0.5, repeat=2))
    each = qht.filter(model, qht.Record(dt=DT, increments=filled))
    weights = np.outer(weights, weights).ravel() / (2 * np.pi) * np.exp(each.log_likelihood)
    record = qht.Record(dt=DT, increments=CURRENTS[0], gaps=np.isin(np.arange(BINS), [0, 6]))
    result = qht.filter(model, record)
    np.testing.assert_allclose(result.log_likelihood, np.log(weights.sum()), atol=2e-4)
    mean = weights @ each.signals[:, -1] / weights.sum()
    np.testing.assert_allclose(result.signals[-1], mean, atol=1e-3)

    stream = qht.stream(model, dt=DT)
    state = stream.update(stream.update(stream.init(), record.window(0, 7)), record.window(7))
    np.testing.assert_allclose(state.log_likelihood, result.log_likelihood, atol=1e-8)


@thorough
@pytest.mark.parametrize("kind", KINDS)
def test_a_stack_gives_what_its_members_give(kind):
    model, short = KINDS[kind](), qht.Record(dt=DT, increments=CURRENTS[0, :5])
    both = qht.filter(model, qht.Record.stack([short, qht.Record(dt=DT, increments=CURRENTS[1])]))
    alone = qht.filter(model, short)
    for name in "log_likelihood", "final_state":
        for pair in zip(*(jax.tree.leaves(getattr(x, name)) for x in (both, alone)), strict=True):
            np.testing.assert_allclose(pair[0][0], pair[1], atol=1e-9)
    np.testing.assert_allclose(both.signals[0, -1], alone.signals[-1], atol=1e-9)


@thorough
def test_a_lost_outcome_sums_over_all():
    turn = scipy.linalg.expm(-0.4j * sigma_x)
    model = qht.DiscreteModel(
        kraus=[turn @ np.diag(x) for x in ([0.6, 0.8], [0.8, 0.6])], initial=PLUS
    )
    both = qht.log_likelihood(model, qht.Record(outcomes=[[[0], [k], [1], [1]] for k in (0, 1)]))
    found = qht.log_likelihood(model, qht.Record(outcomes=[0, np.nan, 1, 1], gaps="nan"))
    np.testing.assert_allclose(found, np.logaddexp(*both))


@thorough
@pytest.mark.parametrize("build", [atom, drifting])
def test_gradients_pass_through_gaps_and_scans(build, float32):
    record = qht.Record(increments=np.where(GAPS[..., None], np.nan, CURRENTS), dt=DT, gaps="nan")

    def scanned(x):
        stream = qht.stream(build(x), dt=DT)
        halves = jax.tree.map(lambda x: jnp.stack(jnp.split(x, 2, 1)), record)
        start = stream.init((3,), gaps=True)
        state, _ = jax.lax.scan(lambda *both: (stream.update(*both), None), start, halves)
        return state.log_likelihood.sum()

    ends = [qht.log_likelihood(build(x), record).sum() for x in (1.98, 2.02)]
    np.testing.assert_allclose(jax.jit(jax.grad(scanned))(2.0), (ends[1] - ends[0]) / 0.04, 5e-3)
