import diffrax
import jax.numpy as jnp
import numpy as np
import pytest

import qhtjax as qht
from tests.support import KEY, approx, assert_mean, atom, mean_state

MODEL = atom(2.0, 0.7, phase=1.0)
SLOW = [diffrax.ItoMilstein(), diffrax.StratonovichMilstein(), diffrax.EulerHeun(), diffrax.SPaRK()]


@pytest.fixture(scope="module")
def record():
    return qht.simulate(MODEL, key=KEY, dt=2**-10, duration=1, trajectories=64).record


@pytest.mark.parametrize(
    "solver",
    [diffrax.Euler(), diffrax.Heun(), *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)],
    ids=repr,
)
def test_converges_to_the_default(solver, record):
    coarse, fine = (
        jnp.abs(qht.log_likelihood(MODEL, x, solver=solver) - qht.log_likelihood(MODEL, x)).mean()
        for x in (record.rebin(16), record)
    )
    assert fine < record.dt ** (0.5 if isinstance(solver, diffrax.Euler) else 1) / 2
    assert coarse / fine > 3  # 4 for order ½


@pytest.mark.slow
def test_simulates_the_master_equation():
    result = qht.simulate(
        MODEL, key=KEY, dt=0.002, duration=1, trajectories=2000, solver=diffrax.Heun()
    )
    assert_mean(result.final_state, mean_state(MODEL, 1.0), bias=2e-3)


@pytest.mark.parametrize("solver, stratonovich", [(diffrax.Euler(), False), (diffrax.Heun(), True)])
def test_terms_in_a_plain_diffeqsolve(solver, stratonovich, record):
    path = jnp.concatenate([jnp.zeros((1, 1)), record.increments[0].cumsum(0)])
    control = diffrax.LinearInterpolation(record.dt * jnp.arange(1025.0), path)
    terms = MODEL.terms(control, stratonovich=stratonovich)
    final = diffrax.diffeqsolve(terms, solver, 0.0, 1.0, record.dt, MODEL.to_coordinates()).ys[0]
    found = np.log(np.trace(MODEL.from_coordinates(final)).real)
    assert found == approx(qht.log_likelihood(MODEL, record[0], solver=solver), abs=1e-10)


def test_refusals(record):
    with pytest.raises(ValueError, match="cannot handle the clicks"):
        qht.log_likelihood(
            atom(1.0, 1.0, qht.Counter), qht.Record(dt=0.01, counts=[0]), solver=diffrax.Euler()
        )
    for solver in (diffrax.Tsit5(), diffrax.SEA(), "euler"):
        with pytest.raises(ValueError, match="SDE solver"):
            qht.log_likelihood(MODEL, record, solver=solver)
    with pytest.raises(ValueError, match="too coarse"):
        qht.log_likelihood(MODEL, record.rebin(512), solver=diffrax.Euler())
