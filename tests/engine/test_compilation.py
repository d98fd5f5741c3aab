import re
import subprocess
import sys

import diffrax
import jax
import numpy as np
import pytest

import qhtjax as qht
from qhtjax.operators import sigma_minus, sigma_z
from tests.support import KEY, atom, costly, random_model


def test_importing_changes_no_setting_and_loads_no_extra():
    code = (
        "import os, sys, jax, diffrax; before = dict(jax.config.values), dict(os.environ);"
        "import qhtjax; assert before == (dict(jax.config.values), dict(os.environ));"
        "assert 'matplotlib' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


CLOSED_OVER = """
import jax, numpy as np, qhtjax as qht
from tests.support import KEY, atom
record = qht.Record(dt=0.05, increments=np.random.default_rng(0).normal(0, 0.2, 400))
def both(omega):
    drawn = qht.simulate(atom(omega), key=KEY, dt=0.05, duration=5).record.increments
    return qht.log_likelihood(atom(omega), record), drawn.sum()
np.testing.assert_allclose(jax.jit(both)(1.5), both(1.5), atol=1e-4)
"""


@pytest.mark.slow
def test_jit_may_close_over_a_record_or_a_key(request):
    """In a process of its own, since XLA aborts if a routine's input is left unused."""
    subprocess.run([sys.executable, "-c", CLOSED_OVER], cwd=request.config.rootpath, check=True)


@pytest.mark.parametrize(
    "solver, detectors",
    costly([(None, "hc"), (qht.ExactMap(order=4), "h"), (diffrax.Heun(), "h")], 1, 2),
)
def test_no_product_can_run_in_tf32(solver, detectors, float32):
    def run(model):
        record = qht.simulate(
            jax.lax.stop_gradient(model), key=KEY, dt=0.1, duration=1, solver=solver
        ).record
        result = qht.filter(model, record, observables=[np.eye(4)], solver=solver)
        return result.log_likelihood + result.expectations.sum() + result.signals.sum()

    text = jax.jit(jax.value_and_grad(run)).lower(random_model(0, 4, detectors)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert len(products) > 20
    assert all("HIGHEST, HIGHEST" in product for product in products)


def test_new_values_compile_nothing(caplog):
    def run(omega, efficiency, dt, trajectories):
        models = atom(omega, efficiency), atom(2 * omega, efficiency)
        qht.error_probabilities(
            *models, key=KEY, dt=dt, duration=20 * dt, trajectories=trajectories
        )
        qht.filter(
            models[0], qht.Record(dt=dt, increments=[0.1, omega]), observables=[omega * sigma_z]
        )

    run(1.0, 0.6, 0.05, 2000)
    with jax.log_compiles():
        run(1.3, 0.7, 0.02, 3000)
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_a_new_function_of_time_that_closes_over_a_new_value_compiles_nothing(caplog):
    def turned(omega):
        pulse = qht.Modulated(lambda t: omega * jax.numpy.cos(t), np.array([[0, 0.5], [0.5, 0]]))
        model = qht.QuantumModel(hamiltonian=pulse, initial=[1, 0])
        return qht.simulate(model, key=KEY, dt=0.02, duration=1).final_state[1, 1].real

    turned(1.0)
    with jax.log_compiles():
        found = turned(1.7)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    assert abs(found - np.sin(1.7 * np.sin(1) / 2) ** 2) < 1e-4


def test_program_size_barely_grows_with_the_channels():
    def size(channels):
        detectors = [qht.Homodyne(0.2 * sigma_minus, phase=k) for k in range(channels)]
        model = qht.QuantumModel(initial=[1, 0], detectors=detectors)
        record = qht.Record(dt=0.01, increments=np.zeros((10, channels)))
        return len(
            jax.jit(lambda x: qht.log_likelihood(model, x)).lower(record).as_text().splitlines()
        )

    assert size(16) < 1.5 * size(4)


@pytest.mark.parametrize("bins", [1, 64])
def test_a_loop_that_leaves_inputs_unused_compiles(bins):
    """In the ground state nothing happens, so XLA drops parts of the maps."""
    options = {"key": KEY, "dt": 0.01, "duration": 0.01 * bins, "trajectories": 600}
    errors = qht.error_probabilities(atom(0.0), atom(0.0), log_threshold=1e-3, **options)
    assert (errors.false_alarm.value, errors.miss.value) == (0, 1)


def test_a_qutrit_compiles():
    a = qht.operators.destroy(3)
    detectors = [qht.Homodyne(a, efficiency=0.5)]
    model = qht.QuantumModel(hamiltonian=a + a.T, initial=np.eye(3) / 3, detectors=detectors)
    options = {"key": KEY, "dt": 0.01, "duration": 0.64, "trajectories": 7, "save_every": 64}
    errors = qht.error_probabilities(model, model, log_threshold=1e-3, **options)
    assert (errors.false_alarm.value, errors.miss.value) == (0, 1)


def test_monte_carlo_memory_is_flat_in_bins_and_trajectories(float32):
    def memory(duration, trajectories):
        def run(key):
            options = {"dt": 0.01, "duration": duration, "trajectories": trajectories}
            return qht.error_probabilities(atom(1.0), atom(2.0), key=key, **options).miss

        return jax.jit(run).lower(KEY).compile().memory_analysis().temp_size_in_bytes

    assert memory(64_000, 10**11) < 1.2 * memory(64, 10**4) < 1e6


def test_results_that_would_not_fit_are_refused_at_once():
    with pytest.raises(ValueError, match="limit"):
        qht.simulate(atom(1.0), key=KEY, dt=1e-3, duration=1e3, trajectories=10**6)
    with pytest.raises(ValueError, match="limit"):
        qht.simulate(atom(1.0), key=KEY, dt=1e-9, duration=1e3)
    with pytest.raises(ValueError, match="maps for one bin"):
        qht.log_likelihood(atom(1.0, 1.0, qht.Counter), qht.Record(dt=0.1, counts=[10**9]))
