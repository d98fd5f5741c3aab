import jax.numpy as jnp
import numpy as np
import pytest
import qutip
from numpy.testing import assert_allclose

import qhtjax as qht
from qhtjax.operators import destroy, fock, number
from tests.support import KEY, assert_mean, costly

pytestmark = pytest.mark.slow

A = destroy(3)
HAMILTONIAN = A + A.T + 0.7 * number(3) @ number(3)


@pytest.mark.parametrize("heterodyne", [False, True])
def test_filter_follows_smesolve(heterodyne):
    efficiency, dt, phase = 0.7, 2e-4, 0.0 if heterodyne else 0.5
    result = qutip.smesolve(
        qutip.Qobj(HAMILTONIAN),
        qutip.fock_dm(3, 1),
        dt * np.arange(5001),
        c_ops=[qutip.Qobj(x) for x in ((1 - efficiency) ** 0.5 * A, 0.4 * number(3))],
        sc_ops=[qutip.Qobj(efficiency**0.5 * np.exp(1j * phase) * A)],
        heterodyne=heterodyne,
        ntraj=1,
        seeds=3,
        options={"dt": dt, "method": "platen", "store_measurement": "start", "progress_bar": ""},
    )
    detector = (
        qht.Heterodyne(A, efficiency=efficiency)
        if heterodyne
        else qht.Homodyne(A, efficiency=efficiency, phase=phase)
    )
    model = qht.QuantumModel(
        hamiltonian=HAMILTONIAN,
        initial=fock(3, 1),
        detectors=[detector],
        dissipators=[0.4 * number(3)],
    )
    states = qht.filter(model, qht.from_qutip(result)[0]).states
    assert_allclose(states, [state.full() for state in result.states], atol=1e-3)


@pytest.mark.parametrize("efficiency", costly([0.0, 0.3, 1.0], 0, 2))
def test_ensemble_mean_is_mesolve(efficiency):
    detectors = [
        qht.Homodyne(0.6 * number(3), efficiency=efficiency, phase=0.4),
        qht.Counter(0.5 * A.T, efficiency=efficiency, dark_rate=0.2, local_oscillator=0.4 + 0.3j),
        qht.Heterodyne(A, efficiency=efficiency),
    ]
    model = qht.QuantumModel(
        hamiltonian=HAMILTONIAN, initial=fock(3, 1), detectors=detectors, dissipators=[0.3 * A @ A]
    )
    result = qht.simulate(
        model, key=KEY, dt=0.025, duration=1, trajectories=1500, save_states=True, save_every=10
    )
    jumps = [qutip.Qobj(x) for x in (*(d.operator for d in detectors), 0.3 * A @ A)]
    expected = qutip.mesolve(qutip.Qobj(HAMILTONIAN), qutip.fock_dm(3, 1), result.times, jumps)
    assert_mean(result.states, [state.full() for state in expected.states], sigmas=4.5, bias=2e-4)


@pytest.mark.thorough
def test_time_dependent_operators_match_mesolve():
    model = qht.QuantumModel(
        hamiltonian=number(3) + qht.Modulated(lambda t: jnp.sin(2 * t), A + A.T),
        initial=fock(3, 2),
        detectors=[qht.Homodyne(qht.Modulated(lambda t: 0.5 + t, A), efficiency=0.5)],
        dissipators=[qht.Modulated(jnp.cos, number(3))],
    )
    result = qht.simulate(model, key=KEY, dt=0.02, duration=1, start=0.5, trajectories=4000)
    a, n = qutip.Qobj(A), qutip.num(3)
    jumps = [qutip.QobjEvo([a, lambda t: 0.5 + t]), qutip.QobjEvo([n, lambda t: np.cos(t)])]
    hamiltonian = [n, [a + a.dag(), lambda t: np.sin(2 * t)]]
    expected = qutip.mesolve(hamiltonian, qutip.fock_dm(3, 2), [0.5, 1.5], jumps).final_state
    assert_mean(result.final_state, expected.full(), bias=2e-4)
