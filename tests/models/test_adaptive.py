"""Adaptive detectors, against brute force, closed forms and fixed detectors that replay them."""

import math

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import qhtjax as qht
from qhtjax.operators import destroy, fock, sigma_minus, sigma_x, sigma_z
from tests.support import (
    KEY,
    PLUS,
    assert_mean,
    density_matrix,
    exact_filter,
    mean_state,
    random_matrix,
    random_model,
    superoperators,
)

FLIP = qht.FiniteStateController(settings=[[0.5], [-0.5]], transitions=[[1], [0]])


def with_detectors(model, detectors):
    parts = {name: getattr(model, name) for name in ("hamiltonian", "initial", "dissipators")}
    return qht.QuantumModel(detectors=detectors, **parts)


def joint_filter(model, record):
    """The log-likelihood and the final blocks, for one finite-state controller that comes first.

    As `exact_filter`, on one vector for each state of the controller, and with at most one current.
    """
    scheme, *others = model.detectors
    controller, dt = scheme.controller, record.dt
    parts = [
        superoperators(with_detectors(model, [*scheme.in_state(state), *others]))
        for state in range(controller.states)
    ]
    quiet = scipy.linalg.block_diag(*(flow - sum(clicks) for flow, _, clicks in parts))
    kicks = [scipy.linalg.block_diag(*each) for each in zip(*(x[1] for x in parts), strict=True)]
    one, clicks, size = np.eye(controller.states), [], len(quiet)
    for k in range(record.counts.shape[1]):
        targets = [row[k] if k < len(row) else s for s, row in enumerate(controller.transitions)]
        moves = (np.outer(one[target], one[s]) for s, target in enumerate(targets))
        clicks.append(sum(np.kron(x, part[2][k]) for x, part in zip(moves, parts, strict=True)))
    points, weights = np.polynomial.hermite_e.hermegauss(8 if kicks else 1)
    state = np.kron(one[controller.initial], density_matrix(model.initial).ravel())
    for bin, counts in enumerate(np.asarray(record.counts)):
        cells = np.array(list(np.ndindex(*(counts + 1))))
        ladder = sum(
            np.kron((cells[:, None] - cells[None] == unit).all(-1), dt * click)
            for unit, click in zip(np.eye(len(clicks)), clicks, strict=True)
        )
        after = 0
        for q, weight in zip(points, weights / weights.sum(), strict=True):
            kicked = sum((float(record.increments[bin, 0]) - 1j * q * dt**0.5) * x for x in kicks)
            whole = np.kron(np.eye(len(cells)), dt * quiet + kicked) + ladder
            after = after + weight * scipy.linalg.expm(whole)[-size:, :size] @ state
        state = after
    blocks = state.reshape(-1, model.dimension, model.dimension)
    total = np.trace(blocks.sum(0)).real
    return np.log(total), blocks / total


def qubit(*detectors):
    return qht.QuantumModel(hamiltonian=sigma_x, initial=PLUS, detectors=detectors)


def random_switched(seed, detectors, own):
    """The first `own` detectors are under three states, whose transitions are not one to one."""
    rng, model = np.random.default_rng(seed), random_model(seed, 2, detectors)
    counted = np.array([x == "c" for x in detectors[:own]])
    counters = counted.sum()
    controller = qht.FiniteStateController(
        settings=rng.normal(size=(3, own)) + 1j * rng.normal(size=(3, own)) * counted,
        transitions=np.array([[1, 2], [2, 0], [1, 2]])[:, :counters],
        initial=1,
        mixing=[np.linalg.qr(random_matrix(rng, counters))[0] for _ in range(3)],
    )
    scheme = qht.Adaptive(model.detectors[:own], controller)
    return with_detectors(model, [scheme, *model.detectors[own:]])


@pytest.mark.slow
def test_a_finite_state_controller_switches_at_each_click_exactly():
    model = random_switched(0, "ccc", own=2)
    record = qht.Record(dt=0.7, counts=[[0, 0, 0], [1, 1, 0], [0, 0, 1], [2, 1, 0], [0, 1, 1]])
    projectors = [np.kron(np.diag(row), np.eye(2)) for row in np.eye(3)]
    result = qht.filter(model, record, observables=[*projectors, sigma_x])
    log_likelihood, blocks = joint_filter(model, record)
    assert_allclose(result.log_likelihood, log_likelihood, atol=1e-11)
    assert_allclose(result.final_state, blocks.sum(0), atol=1e-11)
    expected = [*np.trace(blocks, axis1=1, axis2=2), np.trace(sigma_x @ blocks.sum(0))]
    assert_allclose(result.expectations[-1], expected, atol=1e-11)
    assert (result.expectations[2, :3] > 0.05).sum() == 2  # the order of two clicks is unknown
    scheme, plain = model.detectors
    rates = sum(
        np.array(superoperators(with_detectors(model, [*scheme.in_state(s), plain]))[2]) @ x.ravel()
        for s, x in enumerate(blocks)
    )
    assert_allclose(result.signals[-1], rates[:, ::3].sum(1), atol=1e-11)


@pytest.mark.slow
def test_clicks_switch_a_homodyne_phase():
    """The error is that of splitting the current from the two clicks: of the order of `dt`."""
    table = qht.FiniteStateController(settings=[[0.5, 0.3], [1j, 2.0]], transitions=[[1], [0]])
    model = qubit(qht.Adaptive([qht.Counter(sigma_z), qht.Homodyne(sigma_minus)], table))
    counts = np.zeros((40, 1), int)
    counts[[10, 25]] = 1
    errors = []
    for dt in 8e-3, 5e-4:
        record = qht.Record(dt=dt, increments=np.full((40, 1), 0.5 * dt**0.5), counts=counts)
        errors.append(abs(qht.log_likelihood(model, record) - joint_filter(model, record)[0]))
    assert errors[1] < errors[0] / 8 < 1e-3


def coherent_pair(controller, photons=0.2):
    return [
        qht.QuantumModel(
            initial=[1], detectors=[qht.Adaptive(qht.Counter([[sign * photons**0.5]]), controller)]
        )
        for sign in (-1, 1)
    ]


class Leaky(eqx.Module):
    """Sets its detectors from a fading memory of the whole record, and from the time."""

    weights: jax.Array
    counted: tuple[bool, ...] = eqx.field(static=True)

    def init(self):
        return {"memory": 0.3, "bins": 0}

    def settings(self, state, time):
        values = self.weights * jnp.sin(state["memory"] + time)
        return [
            (0.6 + 0.8j) * x.astype(complex) if c else 3 * x
            for x, c in zip(values, self.counted, strict=True)
        ]

    def update(self, state, seen):
        clicks = (seen.all_counts.sum() + seen.counts.sum()).astype(seen.dt.dtype)
        news = seen.all_increments.sum() + seen.increments.sum() + clicks
        return {"memory": state["memory"] * (1 - seen.dt) + news, "bins": state["bins"] + 1}


def steered(model, own, weights=None):
    counted = tuple(isinstance(x, qht.Counter) for x in model.detectors[:own])
    weights = np.linspace(0.9, 0.5, own) if weights is None else weights
    scheme = qht.Adaptive(model.detectors[:own], Leaky(weights, counted))
    return with_detectors(model, [scheme, *model.detectors[own:]])


def brute_force(model, record):
    """`exact_filter` bin by bin, with fixed detectors set as `Leaky` sets them."""
    scheme, *others = model.detectors
    weights, counters = np.asarray(scheme.controller.weights), sum(scheme.controller.counted)
    state, total, memory = model.initial, 0, 0.3
    for bin in range(record.bins):
        values = weights * np.sin(memory + bin * record.dt)
        fixed = [
            eqx.tree_at(lambda x: x.local_oscillator, x, x.local_oscillator + (0.6 + 0.8j) * value)
            if isinstance(x, qht.Counter)
            else eqx.tree_at(lambda x: x.phase, x, x.phase + 3 * value)
            for x, value in zip(scheme.detectors, values, strict=True)
        ]
        parts = {name: getattr(record, name) for name in ("increments", "counts")}
        parts = {name: np.asarray(x)[bin : bin + 1] for name, x in parts.items() if x is not None}
        now = eqx.tree_at(lambda x: x.initial, with_detectors(model, [*fixed, *others]), state)
        log, state = exact_filter(now, qht.Record(dt=record.dt, **parts), nodes=40)
        own = {"counts": counters, "increments": len(fixed) - counters}
        news = sum(x.sum() + x[:, : own[name]].sum() for name, x in parts.items())
        total, memory = total + log, memory * (1 - record.dt) + news
    return total, state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "dt", "solver", "error"),
    [
        (random_model(2, 2, "cc"), 0.3, None, 1e-10),
        (qubit(qht.Homodyne(2 * sigma_x + 0.5j * np.eye(2))), 0.1, None, 1e-9),
        (random_model(3, 2, "h"), 0.002, None, 2e-4),  # splitting errs by about dt^1.5 a bin
        (qubit(qht.Homodyne(sigma_minus)), 0.002, diffrax.Heun(), 2e-4),
    ],
)
def test_any_other_controller_switches_at_bin_edges(model, dt, solver, error):
    model, rng, (currents, counters) = steered(model, 1), np.random.default_rng(5), model.channels
    records = qht.Record(
        dt=dt,
        increments=rng.normal(size=(2, 4, 1)) * dt**0.5 if currents else None,
        counts=rng.integers(0, 2, (2, 4, counters)) if counters else None,
    )
    found = qht.filter(model, records, solver=solver)
    for k in range(2):
        log_likelihood, state = brute_force(model, records[k])
        assert_allclose(found.log_likelihood[k], log_likelihood, atol=error)
        assert_allclose(found.final_state[k], state, atol=error)
    if counters:
        backwards = qht.retrofilter(model, records).log_likelihood
        assert_allclose(backwards, found.log_likelihood, atol=error)


@pytest.mark.slow
@pytest.mark.parametrize(
    "detector", [qht.Counter(sigma_minus), qht.Homodyne(sigma_minus), qht.Homodyne(2 * sigma_z)]
)
def test_steered_draws_average_to_the_master_equation(detector):
    plain = qubit(detector)
    run = qht.simulate(steered(plain, 1), key=KEY, dt=0.04, duration=0.8, trajectories=4096)
    parts, mean = np.stack([run.final_state.real, run.final_state.imag], 1), mean_state(plain, 0.8)
    assert_mean(parts, [mean.real, mean.imag], bias=2e-3)


class Network(eqx.Module):
    layers: eqx.nn.MLP

    def init(self):
        return jnp.ones(())

    def settings(self, parity, time):
        return self.layers(jnp.stack([parity, time]))

    def update(self, parity, seen):
        return jnp.where(seen.counts[0] % 2 == 1, -parity, parity)


NETWORK = Network(eqx.nn.MLP(2, 1, 4, 1, jnp.tanh, key=KEY))


@pytest.mark.slow
def test_likelihoods_are_differentiable_in_the_weights():
    counts = np.array([0, 1, 0, 0, 2, 3, 0])
    parities = (-1.0) ** (np.cumsum(counts) - counts)

    def found(network):
        return qht.log_likelihood_ratio(*coherent_pair(network), qht.Record(dt=0.1, counts=counts))

    def poisson(network):
        amplitudes = jax.vmap(network.settings)(parities, 0.1 * np.arange(7))[:, 0]
        null, other = (0.1 * (amplitudes + sign * 0.2**0.5) ** 2 for sign in (-1, 1))
        return (counts.astype(float) * jnp.log(other / null) - other + null).sum()

    both = [eqx.filter_jit(eqx.filter_value_and_grad(f))(NETWORK) for f in (found, poisson)]
    for first, second in zip(*map(jax.tree.leaves, both), strict=True):
        assert_allclose(first, second, rtol=1e-9, atol=1e-12)


class Parity(eqx.Module):
    amplitude: float

    def init(self):
        return 1

    def settings(self, sign, time):
        return jnp.where(sign > 0, self.amplitude, -self.amplitude)

    def update(self, sign, seen):
        return sign * (1 - 2 * (seen.counts[0] % 2))


@pytest.mark.slow
def test_a_stream_with_three_controllers_in_float32_and_si_units(float32):
    """Each counts its own coherent beam, so their likelihoods multiply."""
    counts = np.array([[0, 1, 0], [1, 0, 1], [0, 0, 0], [1, 1, 0], [0, 0, 1], [2, 0, 0]])

    def schemes(rate):
        tables = ([[0.5], [-0.5]], [[1], [0]]), ([[0.2], [1.0], [2j]], [[1], [2], [2]])
        first, last = (
            qht.FiniteStateController(settings=np.array(x) * rate**0.5, transitions=moves)
            for x, moves in tables
        )
        counter = qht.Counter([[0.3 * rate**0.5]])
        return [qht.Adaptive(counter, x) for x in (first, Parity(0.8 * rate**0.5), last)]

    pieces = qht.stream(qht.QuantumModel(initial=[1], detectors=schemes(1e9)), dt=0.2e-9)
    state = pieces.init()
    for part in np.split(counts, 2):
        state = pieces.update(state, qht.Record(dt=0.2e-9, counts=part))
    means = 0.2 * (0.3 + 0.8 * np.array([1, -1, -1, -1, 1, 1])) ** 2
    expected = (counts[:, 1] * np.log(means) - means).sum()
    for k in 0, 2:
        alone = qht.QuantumModel(initial=[1], detectors=schemes(1)[k])
        expected += joint_filter(alone, qht.Record(dt=0.2, counts=counts[:, k]))[0]
    assert_allclose(state.log_likelihood, expected, atol=2e-5)


@pytest.mark.slow
def test_settings_beyond_the_plan_are_reported():
    def status(weight):
        model = steered(qubit(qht.Counter(sigma_minus)), 1, np.array([weight]))
        run = qht.simulate(model, key=KEY, dt=0.04, duration=0.8, trajectories=4096, throw=False)
        return run.status.max()

    assert status(2.0) == qht.Status.TOO_MANY_COUNTS  # it starts at a third of its peak
    assert status(np.nan) == qht.Status.NOT_FINITE


@pytest.mark.slow
def test_a_large_system_needs_no_table_and_its_truncation_is_guarded():
    lower = destroy(12)

    def cavity(level):
        scheme = qht.Adaptive(qht.Counter(lower), FLIP)
        drive = 0.3 * (lower + lower.T)
        return qht.QuantumModel(hamiltonian=drive, initial=fock(12, level), detectors=[scheme])

    record = qht.Record(dt=0.1, counts=[0, 1, 0, 1])
    expected = joint_filter(cavity(1), record)[0]
    assert_allclose(qht.log_likelihood(cavity(1), record), expected, atol=1e-10)
    with pytest.raises(ValueError, match="truncated oscillator"):
        qht.log_likelihood(cavity(11), record)


def test_hypotheses_must_share_their_controller():
    record = qht.Record(dt=0.1, counts=[0, 1])
    null = coherent_pair(FLIP)[0]
    others = [
        qht.FiniteStateController(settings=[[0.5], [-0.4]], transitions=[[1], [0]]),
        qht.FiniteStateController(settings=[[0.5], [-0.5]], transitions=[[1], [1]]),
        NETWORK,
    ]
    plain = with_detectors(null, [qht.Counter([[1.0]])])
    for other in plain, *(coherent_pair(each)[1] for each in others):
        with pytest.raises(ValueError, match="same controller"):
            qht.log_likelihood_ratio(null, other, record)
        with pytest.raises(ValueError, match="same controller"):
            qht.error_probabilities(null, other, key=KEY, dt=0.1, duration=1, trajectories=10)


def test_bad_input_names_its_fix():
    counter, table = qht.Counter(sigma_minus), qht.FiniteStateController
    tall = table(settings=np.zeros((600, 1)), transitions=np.zeros((600, 1)))
    record = qht.Record(dt=0.1, counts=[0, 1])
    for call, message in [
        (lambda: table(settings=[[1.0]], transitions=[[1]]), "from 0 to 0"),
        (lambda: table(settings=[1.0, 2.0], transitions=[[1], [0]]), "a row for each"),
        (lambda: table(settings=[[np.nan]], transitions=[[0]]), "NaN"),
        (lambda: table(settings=[[1.0]], transitions=[[0]], initial=1), "`initial`"),
        (lambda: table(settings=[[1.0]], transitions=[[0]], mixing=[[[0.5]]]), "unitary"),
        (lambda: qht.Adaptive([counter, counter], FLIP), "2 detector"),
        (lambda: qht.Adaptive([counter, counter], NETWORK), "one number for each"),
        (lambda: qht.Adaptive(qht.Heterodyne(sigma_minus), FLIP), "nothing to set"),
        (lambda: qht.Adaptive(counter, math.sin), "Equinox module"),
        (lambda: qht.Adaptive(qht.Homodyne(sigma_z), Parity(np.array(1j))), "must be real"),
        (lambda: qubit(qht.Adaptive(counter, FLIP)).drift(0, np.ones(4)), "no diffrax terms"),
        (lambda: qht.filter(qubit(qht.Adaptive(counter, tall)), record), "limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
