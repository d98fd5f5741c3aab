"""Sparse operators and kets, against the dense solver and against independent answers."""

import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose

import qhtjax as qht
from qhtjax.linear.sparse import dagger, norm
from qhtjax.models.interface import LIKELIHOODS, Clock, Purpose
from qhtjax.models.matrices import as_sparse
from qhtjax.models.modulated import as_matrix
from qhtjax.models.quantum import planning, reach
from qhtjax.operators import destroy, fock, number, sigma_minus, sigma_x, sigma_z
from qhtjax.solvers import kraus, states
from tests.solvers.test_splitting import every_outcome
from tests.support import KEY, approx, assert_mean, assert_states, costly, mean_state

slow = pytest.mark.slow
A, N = destroy(20), number(20)
DRIVE = A + A.T + 0.05 * N @ N
START = (fock(20, 0) + 1j * fock(20, 1) + fock(20, 3)) / 3**0.5


def cavity(*detectors, **changes):
    settings = {"hamiltonian": DRIVE, "initial": START, "truncated": False} | changes
    return qht.QuantumModel(detectors=detectors, **settings)


def noise(model, bins=4, dt=0.02):
    rng, (currents, counters) = np.random.default_rng(1), model.channels
    return qht.Record(
        dt=dt,
        increments=dt**0.5 * rng.normal(size=(bins, currents)) if currents else None,
        counts=np.arange(bins * counters).reshape(bins, counters) % 3 if counters else None,
    )


def planned(model, purpose=LIKELIHOODS, duration=1.0):
    options = {"solver": None, "dtype": np.float32, "max_counts": None, "draws": True}
    return model.plan_for(purpose, Clock.covering(duration, 0.01), **options)


def use_dense_operators(monkeypatch):
    monkeypatch.setattr(planning, "UNROLLED", 100)
    monkeypatch.setattr(planning, "_may_be_kets", lambda *_: False)


CASES = {
    "lowering": cavity(qht.Homodyne(A, efficiency=0.6, phase=0.4), dissipators=[0.3 * A.T]),
    "kets": cavity(qht.Homodyne(A + 0.3j * A.T + 0.1 * N)),
    "number, counter and a varying drive": cavity(
        qht.Counter(A, efficiency=0.7, dark_rate=0.1, local_oscillator=0.5j),
        qht.Homodyne(0.3 * N, efficiency=0.5, phase=np.arange(4.0)),
        hamiltonian=N + qht.Modulated(jnp.cos, A + A.T),
    ),
}


@slow
@pytest.mark.parametrize("name", costly(CASES, "kets"))
def test_sparse_operators_agree_with_dense_ones(name, monkeypatch):
    model = CASES[name]

    def run():
        if name == "lowering":  # one weak current is also drawn in the same way
            options = {"key": KEY, "dt": 0.02, "duration": 0.08, "save_states": True}
            return qht.simulate(model, observables=[A], **options)
        return qht.filter(model, noise(model), observables=[A])

    assert planned(model, duration=0.04).states.kets == (name == "kets")
    found = run()
    use_dense_operators(monkeypatch)
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-7), found, run())


BATCHES = {
    "lowering": CASES["lowering"],
    "real": cavity(qht.Homodyne(A, efficiency=0.6)),
    "kets": cavity(qht.Heterodyne(A)),
    "several": cavity(
        qht.Heterodyne(0.3 * N, efficiency=0.5),
        qht.Homodyne(0.5 * (A + A.T)),
        qht.Homodyne(A + 0.1 * N, phase=1),
    ),
    "lossless": cavity(qht.Homodyne(A), initial=np.diag(0.5 ** np.arange(1, 21)) / (1 - 0.5**20)),
    "diagonal": cavity(qht.Homodyne(A), hamiltonian=N, dissipators=[0.2 * N]),
    "counter": CASES["number, counter and a varying drive"],
}


@slow
@pytest.mark.parametrize(
    "name", costly(BATCHES, "real", "several", "lossless", "diagonal", "counter")
)
def test_a_packed_batch_with_joined_half_steps_agrees_with_dense_operators(name, monkeypatch):
    model = BATCHES[name]
    record = jax.tree.map(lambda x: np.stack([x] * 8 + [x[::-1]] * 8), noise(model, dt=0.01))

    def run():
        result = qht.filter(model, record, observables=[A, A.T @ A.T], save_every=3)
        return result.states, result.expectations, result.signals, result.log_likelihood

    found = run()
    use_dense_operators(monkeypatch)
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-7), found, run())


@slow
def test_a_superoperator_too_large_to_write_out_is_applied_side_by_side(monkeypatch):
    model = CASES["lowering"]
    expected = qht.filter(model, noise(model))
    monkeypatch.setattr(states, "MOST_ENTRIES", 0)
    jax.clear_caches()
    found = qht.filter(model, noise(model))
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-11), found, expected)


@slow
@pytest.mark.parametrize("levels, few", [(4, 8), pytest.param(24, 3, marks=pytest.mark.thorough)])
def test_few_lanes_and_many_give_the_same_trajectories(levels, few):
    """Each number of lanes has the form of the step that suits it."""
    a = destroy(levels)
    detectors = [qht.Homodyne(a, efficiency=0.6, phase=0.4)]
    model = cavity(*detectors, hamiltonian=a + a.T, initial=fock(levels, levels - 1))
    options = {"key": KEY, "dt": 0.005, "duration": 0.05}
    some, many = (qht.simulate(model, trajectories=n, **options).final_state for n in (few, 64))
    assert_allclose(some, many[:few], atol=1e-12)


def levels_stepped(model, duration=1.0, trajectories=10**9):
    return planned(model, Purpose(alone=trajectories), duration).states.dimension


def driven(levels, drive, **changes):
    a = destroy(levels)
    settings = {"hamiltonian": drive * (a + a.T), "initial": fock(levels, 0)} | changes
    return qht.QuantumModel(detectors=[qht.Homodyne(a, efficiency=0.6)], **settings)


@pytest.mark.parametrize("drive, duration", [(1, 1), (1, 30), (2, 30), (4, 30)])
def test_the_levels_that_are_stepped_hold_a_coherent_state(drive, duration):
    quanta, eps = (2 * drive * (1 - np.exp(-duration / 2))) ** 2, np.finfo(np.float32).eps
    enough = [
        n for n in (16, 24, 32, 48, 64, 96) if scipy.stats.poisson.pmf(n - 1, quanta) < eps**2
    ]
    model = driven(128, drive)
    assert levels_stepped(model, duration) == [*enough, 128][0]
    assert levels_stepped(model, 1.0, trajectories=1) == 128


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_what_is_never_reached_or_read_is_left_out_in_any_order_of_factors(order):
    def joint(*factors):
        return np.kron(*(factors[k] for k in order))

    mode, spin = joint(destroy(64), np.eye(2)), joint(np.eye(64), sigma_z)
    model = qht.QuantumModel(
        hamiltonian=0.3 * spin @ mode.T @ mode + 0.2 * (mode + mode.T),
        initial=joint(fock(64, 0), np.array([0.6, 0.8])),
        detectors=[qht.Homodyne(mode, efficiency=0.5)],
    )
    assert planned(model).states.size == 2 * 64**2  # no coherence of the spin
    assert planned(model, Purpose([joint(np.eye(64), sigma_x)])).states.size == 128**2
    assert levels_stepped(model) <= 24
    hop = joint(destroy(64), sigma_minus.T)
    exchanging = qht.QuantumModel(
        hamiltonian=hop + hop.T,
        initial=joint(fock(64, 3), qht.operators.ground),
        detectors=[qht.Counter(mode, efficiency=0.5)],
    )
    assert (
        planned(exchanging).states.size == 1 + 3 * 3
    )  # three quanta or fewer, each real or imaginary


@slow
def test_skipping_empty_levels_changes_no_trajectory(float32):
    model, a = driven(48, 1), destroy(48)
    assert levels_stepped(model, trajectories=128) == 16
    options = {"observables": [a, np.ones((48, 48))], "save_every": 50, "save_states": True}
    drawn = qht.simulate(model, key=KEY, dt=0.01, duration=1, trajectories=128, **options)
    filtered = qht.filter(model, drawn.record[:2], **options)
    assert_allclose(drawn.states[:2], filtered.states, atol=3e-6)
    assert_allclose(drawn.expectations[:2], filtered.expectations, atol=1e-5)


@slow
@pytest.mark.parametrize("levels", [2, pytest.param(37, marks=pytest.mark.thorough)])
def test_kets_on_request_are_the_same_trajectories(levels):
    a = destroy(levels)
    detector, initial = qht.Homodyne(a, phase=0.4), fock(levels, levels // 2)
    model = cavity(detector, hamiltonian=a + a.T, initial=initial)
    options = {"key": KEY, "dt": 0.002, "duration": 0.1, "trajectories": 3, "save_states": True}
    kets, matrices = (qht.simulate(model, kets=x, **options).states for x in (True, False))
    assert kets.shape == (3, 51, levels)
    assert_allclose(kets[..., None] * kets[..., None, :].conj(), matrices, atol=1e-9)


def test_kets_are_refused_for_a_model_that_has_none():
    chain = qht.MarkovModel(rates=[[0]], initial=[1], signals=[1])
    for model in chain, cavity(qht.Homodyne(A, efficiency=0.5)):
        with pytest.raises(ValueError, match=r"[Kk]ets`? need"):
            qht.simulate(model, key=KEY, dt=0.01, duration=1, kets=True)


def test_levels_that_only_a_decay_fills_are_stepped():
    """`a - 4` lowers, but pulls the state to 16 quanta, as a cat qubit's loss does."""
    model = qht.QuantumModel(
        initial=fock(96, 0), detectors=[qht.Homodyne(destroy(96) - 4 * np.eye(96))]
    )
    levels = levels_stepped(model, 8.0)
    assert scipy.stats.poisson.pmf(levels - 1, (4 * (1 - np.exp(-4))) ** 2) < 1e-14


def skipping(name):
    a, n = destroy(96), number(96)
    mode, spin = np.kron(destroy(32), np.eye(3)), np.kron(np.eye(32), destroy(3))
    hamiltonian, detectors = {
        "number": (n, [qht.Homodyne(0.2 * n)]),
        "position": (n, [qht.Homodyne(0.2 * (a + a.T))]),
        "counters on kets": (0.3 * (a + a.T), [qht.Counter(a), qht.Counter(0.7 * a)]),
        "lossy counters": (n, [qht.Counter(a, efficiency=0.9), qht.Counter(0.7 * a)]),
        "displaced": (n, [qht.Homodyne(a - 0.3 * np.eye(96))]),
        "commuting": (mode.T @ mode, [qht.Homodyne(mode), qht.Homodyne(spin)]),
    }[name]
    initial = (np.arange(96) < 8) / 8**0.5
    return qht.QuantumModel(hamiltonian=hamiltonian, initial=initial, detectors=detectors)


@slow
@pytest.mark.parametrize(
    "name",
    costly(
        ["number", "position", "counters on kets", "lossy counters", "displaced", "commuting"],
        *("position", "counters on kets", "lossy counters", "displaced", "commuting"),
    ),
)
def test_a_trajectory_does_not_depend_on_whether_levels_are_searched(name, monkeypatch, float32):
    # Both sizes take one form of the Kraus operator, since the two differ in third order.
    monkeypatch.setattr(kraus, "_DENSE_TERMS", 96)

    def drawn(share):
        monkeypatch.setattr(reach, "_SEARCH_SHARE", share)
        result = qht.simulate(skipping(name), key=KEY, dt=0.01, duration=0.5, trajectories=4)
        states = np.asarray(result.final_state)  # a ket's phase is arbitrary
        return result.record, states if states.ndim == 3 else states[..., None] * states[
            :, None
        ].conj()

    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-5), drawn(0), drawn(1e9))


def test_any_pattern_of_zeros_acts_as_its_matrix():
    rng = np.random.default_rng(2)
    patterns = [
        scipy.sparse.random_array((40, 40), density=0.03, rng=rng, dtype=complex),
        scipy.sparse.diags_array([1j, 2, 3], offsets=[-7, 0, 1], shape=(40, 40), dtype=complex),
        scipy.sparse.csr_array(np.triu(np.tril(rng.normal(size=(40, 40)), 9), -9) + 0j),
    ]
    kinds = [type(as_matrix(each, "")).__name__ for each in patterns]
    assert kinds == ["Sum", "Banded", "Banded"]
    vectors = rng.normal(size=(40, 3, 2)) @ [1, 1j]

    def expression(first, second, vectors):
        return (dagger(first) @ second * 2j - second) @ vectors

    for first, second in zip(patterns, patterns[1:] + patterns[2:], strict=True):
        expected = (2j * first.conj().T @ second - second) @ vectors
        both = [as_sparse(as_matrix(each, "")) for each in (first, second)]
        for run in (expression, jax.jit(expression)):
            assert_allclose(run(*both, vectors), expected)
        assert norm(both[0]) >= np.linalg.norm(first.toarray(), 2)


def test_sparse_input_of_other_libraries_stays_sparse():
    import qutip

    for given in (qutip.destroy(20), qutip.destroy(20).to("csr"), scipy.sparse.csc_matrix(A)):
        stored = qht.Homodyne(given).operator
        assert stored.offsets == (1,)
        assert_allclose(np.asarray(stored), A)
    by_column = types.SimpleNamespace(offsets=(1,), diags=N.diagonal()[None] ** 0.5)
    like_dynamiqs = types.SimpleNamespace(shape=A.shape, data=by_column)
    assert_allclose(np.asarray(qht.Modulated(2.0, like_dynamiqs).operator), A)
    with pytest.raises(ValueError, match="not Hermitian"):
        cavity(hamiltonian=scipy.sparse.csr_array(1e9 * N + 1e2 * A))


def among_qubits(operator, place, count):
    one = scipy.sparse.eye_array
    left = scipy.sparse.kron(one(2**place), operator)
    return scipy.sparse.kron(left, one(2 ** (count - place - 1)), format="csr")


@pytest.mark.thorough
def test_fourteen_qubits_run_as_kets(float32):
    """They are not coupled, so the one that is watched behaves as it does alone."""
    drive = sum(among_qubits((1 + k / 9) * sigma_x, k, 14) for k in range(14))
    watched = qht.Homodyne(among_qubits(sigma_minus, 9, 14))
    model = qht.QuantumModel(hamiltonian=drive, initial=np.eye(1, 2**14)[0], detectors=[watched])
    alone = qht.QuantumModel(
        hamiltonian=2 * sigma_x, initial=[1, 0], detectors=[qht.Homodyne(sigma_minus)]
    )
    options = {"key": KEY, "dt": 0.02, "duration": 0.2}
    found = qht.simulate(model, observables=[among_qubits(sigma_z, 9, 14)], **options)
    expected = qht.simulate(alone, observables=[sigma_z], **options)
    assert model.gives_kets and found.final_state.shape == (2**14,)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(model)) < 2**23
    assert_allclose(found.record.increments, expected.record.increments, atol=1e-5)
    assert_allclose(found.expectations, expected.expectations, atol=1e-5)
    with pytest.raises(ValueError, match="limit for density matrices"):
        qht.simulate(qht.QuantumModel(initial=model.initial, dissipators=[drive]), **options)


def embedded(detectors, drive=1.0):
    """Two coupled qubits by themselves, and beside 17 idle levels, where they run as kets."""
    small = qht.QuantumModel(
        hamiltonian=drive * PAIR, initial=[0.5, 0.5j, -0.5, 0.5], detectors=detectors
    )
    padded = small._equation.map_matrices(lambda x: np.kron(x, np.eye(17)))
    large = qht.QuantumModel(
        hamiltonian=padded.hamiltonian,
        initial=np.kron(small.initial, fock(17, 0)),
        detectors=padded.detectors,
    )
    return small, large


FIRST, SECOND = np.kron(sigma_minus, np.eye(2)), np.kron(np.eye(2), sigma_minus)
PAIR = FIRST + FIRST.T + 0.7 * (FIRST.T @ SECOND + SECOND.T @ FIRST)
WATCHES = {
    "collective current": [qht.Homodyne(FIRST + 0.5j * SECOND + 0.2 * FIRST.T)],
    "counter and current": [qht.Counter(FIRST, local_oscillator=0.3j), qht.Homodyne(SECOND)],
}


@slow
@pytest.mark.parametrize("name", costly(WATCHES, "collective current"))
def test_kets_are_normalised_and_of_second_order(name):
    small, large = embedded(WATCHES[name])
    errors = []
    for dt in (0.04, 0.02):
        first, weights = every_outcome(small, dt, nodes=8, most=4)
        # Two bins, since detectors take turns.
        pairs = np.indices((len(weights),) * 2).reshape(2, -1).T
        parts = {x: getattr(first, x) for x in ("increments", "counts")}
        record = qht.Record(dt=dt, **{x: y[pairs, 0] for x, y in parts.items() if y is not None})
        result = qht.filter(large, record, save_every=None, solver=qht.Splitting(max_counts=4))
        chances = weights[pairs].prod(1) * np.exp(result.log_likelihood)
        assert chances.sum() == approx(1, abs=1e-10)
        kets = np.asarray(result.final_state)[:, ::17]
        mean = np.einsum("n,ni,nj->ij", chances, kets, kets.conj())
        errors.append(abs(mean - mean_state(small, 2 * dt)).max())
    assert np.log2(errors[0] / errors[1]) > 2.8  # a local error of third order


@pytest.mark.thorough
def test_the_likelihood_of_counts_on_kets_converges_to_the_exact_one():
    small, large = embedded([qht.Counter(FIRST)])
    errors, times = [], np.random.default_rng(4).uniform(0, 1, (24, 2)) + [0, 1]
    for dt in (0.1, 0.05):  # on as many bins, so that both share a compilation
        counts = np.zeros((24, 40, 1), int)
        counts[np.arange(24)[:, None], (times / dt).astype(int)] = 1
        counts[0, 0] = 2  # needs the drive in between
        record = qht.Record(dt=dt, counts=counts)
        found = qht.filter(
            large, record, solver=qht.Splitting(max_counts=6)
        ).running_log_likelihood[:, round(2 / dt)]
        exact = qht.filter(small, record).running_log_likelihood[:, round(2 / dt)]
        assert np.isfinite(found).all()
        errors.append(np.median(abs(np.asarray(found - exact))))
    assert errors[1] < 2e-3 and errors[0] / errors[1] > 3


def test_when_results_are_kets():
    assert embedded([qht.Counter(FIRST), qht.Heterodyne(SECOND)])[1].gives_kets
    for mixing in (
        [qht.Homodyne(FIRST, efficiency=0.9)],
        [qht.Counter(FIRST, dark_rate=0.1)],
        [qht.Counter(FIRST), qht.Counter(FIRST.T)],
    ):
        assert embedded(mixing)[1].initial_state().shape == (68, 68)
    assert not cavity(qht.Homodyne(A)).gives_kets
    large = embedded([qht.Homodyne(FIRST)])[1]
    assert eqx.filter_eval_shape(lambda model: model.initial_state(), large).shape == (68, 68)
    substeps = {"solver": qht.Splitting(substeps=2), "save_every": None}
    found = eqx.filter_eval_shape(lambda: qht.filter(large, noise(large), **substeps))
    assert found.final_state.shape[-2:] == (68, 68)


@pytest.mark.thorough
def test_drawn_kets_have_the_right_mean_and_stream_back():
    small, large = embedded([qht.Counter(FIRST), qht.Heterodyne(SECOND)])
    drawn = qht.simulate(large, key=KEY, dt=0.05, duration=0.75, trajectories=256)
    kets = np.asarray(drawn.final_state)[:, ::17]
    assert_mean(kets[:, :, None] * kets[:, None].conj(), mean_state(small, 0.75), bias=2e-3)
    parts = {x: getattr(drawn.record, x)[0] for x in ("increments", "counts")}
    record, pieces = qht.Record(dt=0.05, **parts), qht.stream(large, dt=0.05)
    state = pieces.init()
    for first in (0, 5, 10):
        state = pieces.update(state, record.window(first, first + 5))
    assert_allclose(state.state, drawn.final_state[0], atol=1e-10)


@slow
def test_derivative_through_sparse_operators():
    """At a drive of 0 and an efficiency of 1, where concrete values would drop their terms."""

    @jax.jit
    def both(point):
        def function(point):
            watched = qht.Homodyne(A, efficiency=point[1], phase=1.0)
            model = cavity(watched, hamiltonian=qht.Modulated(point[0], A + A.T))
            return qht.log_likelihood(model, noise(model), throw=False)

        return jax.jvp(function, (point,), (direction,))

    start, direction = np.array([0.0, 1.0]), np.array([3.0, -1.0])
    (first, slope), (second, later) = both(start), both(start + 1e-3 * direction)
    assert (slope + later) / 2 == approx((second - first) / 1e-3, rel=1e-5)


def test_a_buried_level_returns_and_a_strong_bin_is_a_mixture(float32):
    levels = np.arange(70.0) % 2
    model = qht.QuantumModel(
        initial=np.full(70, 70**-0.5), detectors=[qht.Homodyne(np.diag(levels))]
    )
    record = qht.Record(dt=4.0, increments=np.repeat([-8.0, 16.0], [20, 21]))
    assert qht.log_likelihood(model, record) == approx(2 * 176 - 2 * 164 - np.log(2), abs=1e-3)
    drawn = qht.simulate(model, key=KEY, dt=25.0, duration=25, trajectories=2000).record.increments
    outcomes = np.asarray(drawn).ravel() / 5
    assert_mean(outcomes > 5, 0.5)
    assert_mean((abs(outcomes - 5) - 5) ** 2, 1)


@slow
def test_sparse_density_matrices_stay_positive_on_outliers(float32):
    model, rng = CASES["lowering"], np.random.default_rng(5)
    outliers = rng.choice([0, 0, 0, 10, -30, 1e3, -1e5], (8, 40, 1))
    result = qht.filter(model, qht.Record(dt=0.02, increments=0.14 * outliers))
    assert np.isfinite(result.running_log_likelihood).all()
    assert_states(result.states, 2e-5)


def test_kets_refuse_a_bin_that_hides_when_a_click_came():
    large = embedded([qht.Counter(FIRST)], 20)[1]
    with pytest.raises(ValueError, match="too coarse"):
        qht.log_likelihood(large, qht.Record(dt=0.05, counts=[0, 1]))


def test_an_expectation_keeps_both_parts_of_an_operator_that_is_not_hermitian():
    a, levels = destroy(12), np.arange(12)
    coherent = 0.5j**levels / np.sqrt(scipy.special.factorial(levels)) * np.exp(-1 / 8)
    model = qht.QuantumModel(initial=coherent, detectors=[qht.Counter(a, efficiency=0.5)])
    run = {"key": KEY, "dt": 0.1, "duration": 1, "trajectories": 8, "observables": [a]}
    found = qht.expectation(model, lambda run: run.expectations[-1, 0].imag, **run)
    assert found.value == approx(0.5 * np.exp(-0.5), abs=1e-6)


def test_the_top_of_an_oscillator_is_watched_in_the_basis_of_a_quadrature():
    a, record = destroy(20), qht.Record(dt=0.05, increments=[0.1, -0.2, 0.3, 0.1])
    detector = qht.Homodyne((a + a.T) / 2, efficiency=0.5)
    model = qht.QuantumModel(initial=fock(20, 0), detectors=[detector])
    spread = 1 + 0.5 * 0.2  # of the sum of the record, over that of white noise
    expected = 0.3**2 / 0.2 * (1 - 1 / spread) / 2 - np.log(spread) / 2
    assert qht.log_likelihood(model, record) == approx(expected, abs=1e-8)


@slow
@pytest.mark.parametrize("kind", ["traced", "sum"])
def test_a_strong_measurement_of_a_lossless_spin_is_exact_however_it_is_written(kind):
    m, record = np.arange(-3.0, 4), qht.Record(dt=0.1, increments=[2.5, 2.0, 2.6])
    lower = np.diag(np.sqrt(12 - m[1:] * m[:-1]), 1)
    x, y = (lower + lower.T) / 2, (lower - lower.T) / 2j
    initial = np.linalg.eigh(0.6 * x + 0.8 * y)[1] @ np.full(7, 7**-0.5)

    def likelihood(operator):
        model = qht.QuantumModel(initial=initial, detectors=[qht.Homodyne(operator)])
        return qht.log_likelihood(model, record)

    if kind == "traced":
        found = jax.jit(likelihood)(0.6 * x + 0.8 * y)
    else:
        found = likelihood(qht.Modulated(0.6, x) + qht.Modulated(0.8, y))
    assert found == approx(scipy.special.logsumexp(2 * m * 7.1 - 2 * m**2 * 0.3) - np.log(7))
