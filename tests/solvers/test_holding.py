"""Records that push levels far below the range of float32, and then revive them."""

import math

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.sparse.csgraph

import qhtjax as qht
from qhtjax.linear.sparse import Sparse
from qhtjax.operators import sigma_minus, sigma_x
from qhtjax.solvers.classes import MOST_LINKED, find_classes
from tests.support import approx

pytestmark = pytest.mark.usefixtures("float32")

# The currents of the levels are -5, 5, 15, 25, 25... Level 1 sinks by 200 nats, the rest by more.
BACK_TO_1 = qht.Record(dt=0.01, increments=np.repeat([-0.05, 0.05], [400, 1200]))
BACK_TO_2 = qht.Record(dt=0.01, increments=np.repeat([-0.05, 0.15], [400, 1200]))
# It stays there throughout, or decays too late to be seen.
STAYS_IN_1 = math.log(0.5) - 1.6 + math.log(1 + 0.1 / 50)


def ladder(levels):
    """The currents, the rates `[from, to]` and the initial populations."""
    rates = np.diag(np.full(levels - 1, 0.1), -1)
    populations = np.array([0, 0.5] + [0.5 / (levels - 2)] * (levels - 2))
    return 10.0 * np.minimum(np.arange(levels), 3) - 5, rates, populations


def quantum(levels, detector=qht.Homodyne):
    currents, rates, populations = ladder(levels)
    return qht.QuantumModel(
        initial=np.diag(populations),
        detectors=[detector(np.diag(currents / 2))],
        dissipators=[np.sqrt(rates.T)],
        truncated=False,
    )


def markov(levels):
    currents, rates, populations = ladder(levels)
    return qht.MarkovModel(rates=rates, initial=populations, signals=currents)


def hybrid(levels):
    still = qht.MarkovModel(rates=[[0, 1], [1, 0]], initial=[0.5, 0.5])
    return qht.HybridModel(hidden=still, system=lambda _: quantum(levels))


class Steady(eqx.Module):
    def init(self):
        return 0.0

    def settings(self, state, time):
        return state[None]

    def update(self, state, seen):
        return state


def adaptive(levels):
    return quantum(levels, lambda x: qht.Adaptive(qht.Homodyne(x), Steady()))


def plain(model, record):
    return qht.log_likelihood(model, record)


def traced(model, record):
    return eqx.filter_jit(qht.log_likelihood)(model, record)


def traced_in_halves(model, record):
    """A large traced chain takes the midpoint rule, which refuses these jumps in whole bins."""
    halves = np.repeat(record.increments / 2, 2, axis=0)
    return traced(model, qht.Record(dt=record.dt / 2, increments=halves))


def backwards(model, record):
    return qht.retrofilter(model, record, save_every=None).log_likelihood


def in_pieces(model, record):
    pieces = qht.stream(model, dt=record.dt)
    state = pieces.init()
    for first in range(0, record.bins, 100):
        state = pieces.update(state, record.window(first, first + 100))
    return state.log_likelihood


thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    "build, levels, run",
    [
        (quantum, 4, plain),
        pytest.param(quantum, 4, in_pieces, marks=thorough),
        pytest.param(quantum, 3, traced, marks=thorough),
        pytest.param(quantum, 3, backwards, marks=thorough),
        pytest.param(quantum, 8, plain, marks=thorough),
        pytest.param(hybrid, 3, plain, marks=thorough),
        pytest.param(adaptive, 3, plain, marks=thorough),
        pytest.param(markov, 20, traced_in_halves, marks=thorough),
        pytest.param(markov, 3, backwards, marks=thorough),
    ],
)
def test_the_first_rung_of_a_ladder_comes_back(build, levels, run):
    assert run(build(levels), BACK_TO_1) == approx(STAYS_IN_1, abs=3e-3)


@pytest.mark.parametrize("run", [plain, pytest.param(in_pieces, marks=thorough)])
def test_a_rung_for_which_a_float_has_no_room_is_refused(run):
    with pytest.raises(ValueError, match="decay ladder"):
        run(quantum(4), BACK_TO_2)


@thorough
def test_a_click_from_a_held_level_is_refused():
    """It would be given the chance at which the level is held, e⁻⁴⁰, in place of e⁻¹⁰⁰."""
    atom = qht.QuantumModel(initial=np.eye(2) / 2, detectors=[qht.Counter(sigma_minus)])
    counts = np.arange(1100)[None] == np.array([[200], [1000]])
    result = qht.filter(atom, qht.Record(dt=0.1, counts=counts[..., None]), throw=False)
    assert result.log_likelihood[0] == approx(math.log((1 - math.exp(-0.1)) / 2) - 20, abs=1e-3)
    assert result.status[1] == qht.Status.LOST_LEVEL


@pytest.mark.parametrize("run", [backwards, pytest.param(plain, marks=thorough)])
def test_a_class_of_several_levels_comes_back(run):
    """A probe tells two pairs of levels apart, and a flip mixes each pair."""
    probe = np.sqrt([np.diag([0.9, 0.1]), np.diag([0.1, 0.9])])
    kraus = [np.kron(each, sigma_x) for each in probe]
    model = qht.DiscreteModel(kraus=kraus, initial=np.eye(4) / 4)
    record = qht.Record(outcomes=np.repeat([0, 1, 0], [200, 500, 200]))
    assert run(model, record) == approx(np.log([0.5, 0.1, 0.9]) @ [1, 400, 500], rel=1e-5)


@thorough
def test_the_middle_of_a_discrete_ladder_comes_back():
    chances = np.array([[0.8, 0.1, 0.1], [0.15, 0.8, 0.1], [0.05, 0.1, 0.8]])  # [outcome, level]
    moves = np.diag([1, 0.99, 0.99]) + np.diag([0.01, 0.01], 1)
    pieces = [np.diag(np.sqrt(np.diag(moves, k)), k) for k in (0, 1)]
    kraus = [[piece * np.sqrt(row) for piece in pieces] for row in chances]
    outcomes, weights = np.repeat([0, 1], [100, 200]), np.array([0, 0.5, 0.5])
    model = qht.DiscreteModel(kraus=kraus, initial=np.diag(weights))
    for outcome in outcomes:
        weights = moves @ (chances[outcome] * weights)
    for run in (plain, traced):
        found = run(model, qht.Record(outcomes=outcomes))
        assert found == approx(math.log(weights.sum()), abs=1e-3)


@pytest.mark.parametrize("size", [3, 12, MOST_LINKED + 6])
def test_classes_of_random_graphs(size):
    links = np.random.default_rng(size).random((size, size)) < 1 / size
    expected = np.isfinite(scipy.sparse.csgraph.shortest_path(links))
    for find in (find_classes, jax.jit(find_classes)):
        np.testing.assert_array_equal(find(links).links, expected)
    sparse = jax.tree.map(lambda x: x > 0, Sparse.from_array(links.astype(float)))
    np.testing.assert_array_equal(find_classes(sparse).links, expected)


@pytest.mark.thorough
def test_a_rung_of_a_long_ladder_comes_back():
    """The record buries each of six neighbours by 120 nats, and then favours it."""
    dt, signals, rates = 0.1, 2.0 * (np.arange(80) - 40), np.diag(np.full(79, 0.05), -1)
    rungs = np.arange(36, 42)[:, None]
    increments = dt * signals[np.where(np.arange(1400)[None] < 600, rungs - 1, rungs)]
    change = (rates - np.diag(rates.sum(1))) * dt / 2
    half = sum(np.linalg.matrix_power(change, k) / math.factorial(k) for k in range(6))
    weights, expected = np.full((6, 80), 1 / 80), 0.0
    for increment in increments.T:
        factors = np.exp(increment[:, None] * signals - signals**2 * dt / 2)
        weights = (weights @ half * factors) @ half
        expected += np.log(weights.sum(1))
        weights /= weights.sum(1, keepdims=True)
    ladder = qht.MarkovModel(rates=rates, initial=np.full(80, 1 / 80), signals=signals)
    found = qht.log_likelihood(ladder, qht.Record(dt=dt, increments=increments[..., None]))
    np.testing.assert_allclose(found, expected, atol=0.05)
