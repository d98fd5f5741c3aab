import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qhtjax as qht
from qhtjax.cli import main
from tests.support import KEY, PLUS, assert_mean, density_matrix, random_matrix


def random_kraus(seed, steps, outcomes, operators, dimension):
    """Complete operators, cut from random isometries."""
    shape = steps, outcomes * operators * dimension, dimension, 2
    tall = np.random.default_rng(seed).normal(size=shape) @ [1, 1j]
    return np.linalg.qr(tall)[0].reshape(steps, outcomes, operators, dimension, dimension)


def random_state(dimension):
    root = random_matrix(np.random.default_rng(9), dimension)
    return root @ root.conj().T / np.sum(abs(root) ** 2)


def every_record(outcomes, steps):
    return np.array(list(itertools.product(range(outcomes), repeat=steps)))


def evolve(kraus, state, outcomes, first=0):
    """The unnormalised state after `outcomes`."""
    for step, outcome in enumerate(outcomes, first):
        state = sum(x @ state @ x.conj().T for x in kraus[step % len(kraus)][outcome])
    return state


def chances(model, records):
    state = density_matrix(model.initial)
    return np.array([np.trace(evolve(model.kraus, state, each)).real for each in records])


QUBITS = [qht.DiscreteModel(kraus=random_kraus(s, 1, 2, 2, 2)[0], initial=PLUS) for s in (0, 1)]


@pytest.mark.parametrize(
    ("shape", "steps"),
    [((3, 3, 2, 2), 3), ((2, 2, 1, 4), 3), ((1, 9, 1, 2), 2), ((1, 2, 1, 33), 2)],
    ids=["unrolled", "cycle", "many outcomes", "operators"],
)
def test_every_record_has_the_probability_and_state_of_brute_force(shape, steps):
    kraus, initial = random_kraus(2, *shape), random_state(shape[3])
    model = qht.DiscreteModel(kraus=kraus, initial=initial, cycle=shape[0] < steps)
    records, lowering = every_record(shape[1], steps), np.eye(shape[3], k=1)
    result = qht.filter(model, qht.Record(outcomes=records[..., None]), observables=[lowering])
    expected = chances(model, records)
    states = np.array([evolve(kraus, initial, each) for each in records]) / expected[:, None, None]
    assert expected.sum() == pytest.approx(1)
    np.testing.assert_allclose(np.exp(result.log_likelihood), expected, rtol=1e-12)
    np.testing.assert_allclose(result.final_state, states, atol=1e-12)
    means = np.trace(lowering @ states, axis1=1, axis2=2)
    np.testing.assert_allclose(result.expectations[:, -1, 0], means, atol=1e-12)
    predicted = np.take_along_axis(np.asarray(result.signals[:, :-1]), records[..., None], 2)
    np.testing.assert_allclose(predicted.prod((1, 2)), expected, rtol=1e-12)


def test_simulated_records_and_errors_follow_the_enumeration():
    records = every_record(2, 4)
    null, rival = (chances(model, records) for model in QUBITS)
    drawn = qht.simulate(QUBITS[0], key=KEY, dt=1, duration=4, trajectories=20_000).record
    assert drawn.counts is None
    assert_mean((np.asarray(drawn.outcomes)[:, None, :, 0] == records[None]).all(2), null)
    errors = qht.error_probabilities(*QUBITS, key=KEY, dt=1, duration=4, trajectories=50_000)
    exact = null[rival >= null].sum(), rival[rival < null].sum()
    for found, expected in zip((errors.false_alarm, errors.miss), exact, strict=True):
        assert abs(found.value - expected) < 4 * found.standard_error


def test_a_stream_goes_on_through_a_sequence_of_uneven_steps():
    flip, keep = np.array([[0, 1], [1, 0]]), np.eye(2)
    steps = [[np.diag([0.8, 0.6]), np.diag([0.6, 0.8])], [[0.6 * flip, 0.8 * keep]]] * 2
    model = qht.DiscreteModel.sequence(steps, initial=[1, 0])
    pieces = qht.stream(model, dt=1)
    state = pieces.update(pieces.init(), qht.Record(outcomes=[1]))
    for outcome in (0, 0, 0):
        state = pieces.update(state, qht.Record(outcomes=[outcome]))
    assert np.exp(state.log_likelihood) == pytest.approx(0.36 * (0.64**2 + 0.36**2))
    with pytest.raises(ValueError, match="past the end"):
        pieces.update(state, qht.Record(outcomes=[0]))
    with pytest.raises(ValueError, match="cycle=True"):
        qht.log_likelihood(model, qht.Record(outcomes=[0] * 5))


def test_forbidden_outcomes_give_minus_infinity_in_any_basis(float32):
    basis = np.linalg.qr(random_matrix(np.random.default_rng(1), 2))[0]
    model = qht.DiscreteModel(kraus=[density_matrix(x) for x in basis.T], initial=np.eye(2) / 2)
    records = every_record(2, 3)
    found = qht.log_likelihood(model, qht.Record(outcomes=records[..., None]))
    np.testing.assert_allclose(found, [-np.log(2), *[-np.inf] * 6, -np.log(2)], rtol=1e-5)


def test_a_buried_level_is_revived_in_float32(float32):
    probe = np.sqrt([np.diag([0.9, 0.1]), np.diag([0.1, 0.9])])
    model = qht.DiscreteModel(kraus=probe, initial=np.eye(2) / 2)
    found = qht.log_likelihood(model, qht.Record(outcomes=np.repeat([0, 1], [200, 300])))
    assert float(found) == pytest.approx(np.log(0.5) + 200 * np.log(0.1) + 300 * np.log(0.9))


def test_the_gradient_is_right_where_an_operator_vanishes():
    def kraus(angle, xp):
        turn = xp.array([[xp.cos(angle), -xp.sin(angle)], [xp.sin(angle), xp.cos(angle)]])
        return [np.diag([0.8, 0.6]) @ turn, np.diag([0.6, 0.8]) @ turn]

    outcomes, initial = [0, 0, 1, 0, 0], np.array([0.6, 0.8])

    def found(angle):
        model = qht.DiscreteModel(kraus=kraus(angle, jnp), initial=initial)
        return qht.log_likelihood(model, qht.Record(outcomes=outcomes))

    def expected(angle):
        model = qht.DiscreteModel(kraus=kraus(angle, np), initial=initial)
        return np.log(chances(model, [outcomes])[0])

    slope = jax.jit(jax.grad(found))
    for angle in (0.0, 0.4):
        difference = (expected(angle + 1e-6) - expected(angle - 1e-6)) / 2e-6
        assert float(slope(angle)) == pytest.approx(difference, rel=1e-7)


def test_the_command_decides_on_a_file_of_outcomes(tmp_path, capsys):
    (tmp_path / "coins.py").write_text(
        "import qhtjax as qht\n"
        "h0, h1 = (qht.DiscreteModel(kraus=[[[p]], [[q]]], initial=[1])"
        " for p, q in [(0.8, 0.6), (0.6, 0.8)])"
    )
    (tmp_path / "tosses.csv").write_text("outcome\n1\n1\n0\n")
    main(["decide", str(tmp_path / "coins.py"), str(tmp_path / "tosses.csv")])
    assert f"3 outcomes\nln Λ       {np.log(0.64 / 0.36):.6g}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kraus", "message"),
    [
        ([np.eye(2) / 2], "not complete"),
        (random_kraus(0, 3, 2, 1, 2)[:, :, 0], "DiscreteModel.sequence"),
        ([np.eye(2), np.eye(3)], "one size"),
        ([np.eye(3)], "3 levels"),
        (np.eye(2), "shape"),
        ([], "empty"),
        ([np.eye(2) * np.nan], "NaN"),
    ],
)
def test_bad_operators_are_refused(kraus, message):
    with pytest.raises(ValueError, match=message):
        qht.DiscreteModel(kraus=kraus, initial=PLUS)


def test_records_and_rivals_must_fit():
    with pytest.raises(ValueError, match="no `kraus` for"):
        qht.log_likelihood(QUBITS[0], qht.Record(outcomes=[1, 2]))
    with pytest.raises(ValueError, match="`outcomes` from 0 to 1, but the record has 0 current"):
        qht.log_likelihood(QUBITS[0], qht.Record(dt=1, counts=[1]))
    three = qht.DiscreteModel(kraus=random_kraus(0, 1, 3, 1, 2)[0], initial=PLUS)
    with pytest.raises(ValueError, match="from 0 to 2"):
        qht.decide(QUBITS[0], three, qht.Record(outcomes=[1]))
    for parts in ({"outcomes": [[0, 1]]}, {"outcomes": [0], "counts": [0]}, {"outcomes": [0.5]}):
        with pytest.raises(ValueError, match="outcomes|whole number"):
            qht.Record(**parts)
