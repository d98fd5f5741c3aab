"""The example of "Quantum state smoothing cannot be assumed classical", with γ = 1, ε = 0.05."""

import functools

import jax
import numpy as np
import pytest

import qhtjax as qht
from qhtjax.operators import excited, ground, sigma_minus, sigma_plus, sigma_x, sigma_z
from tests.support import KEY, costly

BINS = 800
RARE = 1e-9  # stands for δ → 0⁺

# Bloch components at `BEFORE` a click, from the closed-form stationary ensembles.
BEFORE = np.array([5, 3, 2, 1.5, 1, 0.5, 0.25, 0.1, 0])
STATIONARY = {
    "counting": (
        np.zeros(9),
        [-0.89476663, -0.82313881, -0.67151157, -0.51046180, -0.23821381]
        + [0.22201022, 0.56024069, 0.81014195, 1],
    ),
    "homodyne": (
        np.zeros(9),
        [-0.90363971, -0.89559789, -0.87857434, -0.86049291, -0.82992698]
        + [-0.77825655, -0.74028262, -0.71222562, -0.69090981],
    ),
    "adaptive": (
        [-0.00391957, -0.03200791, -0.09146744, -0.15462195, -0.26138204]
        + [-0.44185558, -0.57449023, -0.67248721, -0.74693868],
        [-0.90115415, -0.87530038, -0.82057114, -0.76244088, -0.66417407]
        + [-0.49805808, -0.37597516, -0.28577432, -0.21724582],
    ),
}
# z at the times 1 to 4, for δ = 0.5, from the ground state to a click at 4.
FINITE = {
    "counting": [-0.94910659, -0.86790142, -0.53066417, 1],
    "homodyne": [-0.94898336, -0.93333327, -0.90731844, -0.79823141],
}
ALPHA = 2.9744013181368825
OSCILLATORS = [
    [-0.0781251694332627, -0.18044714533809503],
    [-0.3683630644841175, 0.25523606385825887],
    [0.06445506205904368, 0.6158214348043717],
]


def qubit(delta, initial=ground, epsilon=0.05, gamma=1.0):
    return qht.QuantumModel(
        initial=initial,
        detectors=[qht.Counter(np.sqrt(gamma * delta) * sigma_minus)],
        dissipators=[np.sqrt(gamma) * sigma_minus, np.sqrt(gamma * epsilon) * sigma_plus],
    )


def bob(scheme, model):
    if scheme == "homodyne":
        return [qht.Homodyne(each) for each in model.dissipators]
    counters = [qht.Counter(each) for each in model.dissipators]
    cycle = qht.FiniteStateController(settings=OSCILLATORS, transitions=[[1, 1], [2, 2], [0, 0]])
    return counters if scheme == "counting" else [qht.Adaptive(counters, cycle)]


def silence(duration):
    return qht.Record(dt=duration / BINS, counts=np.zeros(BINS, int))


def smooth(model, record, scheme, sampled, **options):
    exact = qht.FokkerPlanck() if scheme == "homodyne" else "ensemble"
    how = {"key": KEY, "particles": 2**13 * (4 if scheme == "homodyne" else 1)}
    options = (how if sampled else {"method": exact}) | {"final_effect": excited} | options
    unobserved = options.pop("unobserved", bob(scheme, model))
    return qht.smooth(
        model, record, unobserved=unobserved, observables=[sigma_x, sigma_z], **options
    )


@functools.cache
def stationary(scheme, sampled=False):
    start = [np.cos(ALPHA / 2), np.sin(ALPHA / 2)] if scheme == "adaptive" else ground
    result = smooth(qubit(RARE, start), silence(40), scheme, sampled)
    edges = BINS - np.rint(BEFORE / 0.05).astype(int)
    return jax.tree.map(lambda x: x[edges] if x.shape[:1] == (BINS + 1,) else x, result)


def assert_within_errors(result, edges, expected, column=slice(None)):
    """Within 4.5 standard errors, which 32 populations exceed once in 10,000."""
    gap = abs(result.expectations[edges, column] - np.asarray(expected))
    np.testing.assert_array_less(gap, 4.5 * result.expectation_errors[edges, column])


@pytest.mark.slow
@pytest.mark.parametrize("scheme", STATIONARY)
def test_deterministic_routes_give_the_tables(scheme):
    result, bloch = stationary(scheme), np.transpose(STATIONARY[scheme])
    np.testing.assert_allclose(result.expectations, bloch, atol=1e-6, rtol=0)
    np.testing.assert_allclose(result.purity, (1 + (bloch**2).sum(1)) / 2, atol=1e-6, rtol=0)
    np.testing.assert_allclose(result.expected_cost(), 1 - result.purity, atol=1e-6, rtol=0)
    if scheme == "adaptive":
        expected = [0.11631500, 0.65407666, 0.22960834]
        np.testing.assert_allclose(result.occupations[-1], expected, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", costly(STATIONARY, "adaptive"))
def test_particles_give_the_tables(scheme):
    result = stationary(scheme, sampled=True)
    assert_within_errors(result, slice(None), np.transpose(STATIONARY[scheme]))
    assert result.expectation_errors.max() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("scheme", costly(FINITE, "homodyne"))
def test_a_finite_observed_rate(scheme):
    edges = slice(BINS // 4, None, BINS // 4)
    exact, sampled = (smooth(qubit(0.5), silence(4), scheme, x) for x in (False, True))
    np.testing.assert_allclose(exact.expectations[edges, 1], FINITE[scheme], atol=1e-6, rtol=0)
    np.testing.assert_allclose(0.5 * np.exp(exact.log_likelihood), 0.015399907117535735)
    assert_within_errors(sampled, edges, FINITE[scheme], 1)
    if scheme == "homodyne":  # small enough to tell -0.7903, from unweighted trajectories
        assert sampled.expectation_errors[-1, 1] < 0.0015


@pytest.mark.slow
def test_the_three_results():
    counting, homodyne, adaptive = map(stationary, STATIONARY)
    filtered = qht.filter(qubit(RARE), silence(40)).final_state
    effects = qht.retrofilter(qubit(RARE), silence(40), final_effect=excited).effects
    assert not filtered[0, 1] and not effects[:, 0, 1].any()
    classical = (effects[-21] * filtered) / (effects[-21] * filtered).sum()

    np.testing.assert_allclose(counting.states[4], classical, atol=1e-6)
    assert abs(homodyne.states[4] - classical).max() > 0.25
    assert abs(homodyne.states[:, 0, 1]).max() < 1e-9 < 0.37 < abs(adaptive.states[-1, 0, 1])
    for cost in ("trace_square", "relative_entropy"):
        costs = np.array([x.expected_cost(cost=cost) for x in (homodyne, adaptive, counting)])
        assert (np.diff(costs[:, :-2], axis=0) > 0).all()
        assert (np.diff(costs[:, -2:], axis=0) < 0).all()


@pytest.mark.thorough
def test_the_costs_of_the_filtered_state():
    filtered = np.diag([1, 20]) / 21
    for scheme, expected in zip(STATIONARY, (1.81405896, 0.28418818, 0.71274131), strict=True):
        result = stationary(scheme)
        np.testing.assert_allclose(result.expected_cost(filtered)[-1], expected, atol=2e-6, rtol=0)
    entropy = stationary("counting").expected_cost(filtered, "relative_entropy")
    np.testing.assert_allclose(entropy[-1], np.log(21))
    assert stationary("counting").expected_cost(np.diag([0, 1]), "relative_entropy")[0] == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("scheme", costly(FINITE, "homodyne"))
def test_clicks_that_almost_every_unguided_particle_would_forbid(scheme):
    """The filtered state is excited once in 1e8, and the rates are in hertz."""
    model, counts = qubit(0.5, epsilon=1e-8, gamma=1e9), np.zeros(BINS, int)
    counts[[150, 400, 430, 700]] = 1
    record = qht.Record(dt=1e-11, counts=counts)
    sampled = smooth(model, record, scheme, True)
    if scheme == "counting":
        exact = smooth(model, record, scheme, False).expectations[:, 1]
        assert exact[150] > 0.98 and exact[151] < -0.98
        assert_within_errors(sampled, slice(25, None, 50), exact[25::50], 1)
    else:  # the true state never strays from the ground state by more than about √ε
        assert (sampled.expectations[:, 1] < -1 + 1e-6).all()


@pytest.mark.slow
def test_records_that_no_particle_explains_are_refused():
    """One step cannot put a measured absorption between two clicks, and a ground state has none."""
    record = qht.Record(dt=0.005, counts=2 * (np.arange(BINS) == 500))
    with pytest.raises(ValueError, match="few particles"):
        smooth(qubit(0.5), record, "homodyne", True)
    with pytest.raises(ValueError, match="forbidden"):
        smooth(qubit(0.5, epsilon=0), record, "homodyne", True)


@pytest.mark.slow
def test_the_circle_may_be_any_great_one():
    """Opposite phases turn the circle about z, and equal ones leave it."""
    model = qubit(0.5)

    def with_phases(*phases):
        detectors = [
            qht.Homodyne(x, phase=p) for x, p in zip(model.dissipators, phases, strict=True)
        ]
        return smooth(model, silence(4), "homodyne", False, unobserved=detectors)

    np.testing.assert_allclose(with_phases(0.7, -0.7).expectations[-1, 1], -0.79823141, atol=1e-6)
    with pytest.raises(ValueError, match="great circle"):
        with_phases(0.7, 0.7)


@pytest.mark.slow
def test_a_state_that_leaves_the_ensemble_is_refused():
    model = qubit(0.5, [np.cos(ALPHA / 2), np.sin(ALPHA / 2)])
    result = smooth(model, silence(40), "adaptive", False, throw=False)
    assert result.status == qht.Status.NO_FINITE_ENSEMBLE and np.isnan(result.states).all()
