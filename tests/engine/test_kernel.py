import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu
from numpy.testing import assert_allclose

import qhtjax as qht
from qhtjax.engine import kernel, monte_carlo
from qhtjax.engine.loop import Schedule
from qhtjax.inference.preparation import plan_all
from qhtjax.models.interface import Clock
from qhtjax.operators import ground, sigma_minus, sigma_x, sigma_z
from tests.support import KEY, atom, random_model

DETECTORS = {
    "Gaussian": [qht.Homodyne(sigma_minus)],  # as the rival of a quantum model
    "homodyne": [qht.Homodyne(sigma_minus, efficiency=0.6)],
    "heterodyne": [qht.Heterodyne(sigma_minus)],
    "strong": [qht.Homodyne(2 * sigma_z, phase=0.3)],
    "mixed": [qht.Counter(sigma_minus), qht.Homodyne(sigma_z)],
}
CASES = [
    ("Gaussian", Schedule(300, 100), False),
    ("homodyne", Schedule(40, 20), False),
    ("mixed", Schedule(41, 7), False),
    pytest.param("heterodyne", Schedule(70, 70), True, marks=pytest.mark.slow),
    pytest.param("strong", Schedule(9, 1), True, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("name, schedule, x64", CASES)
def test_kernel_lowers_and_matches_the_xla_loop(name, schedule, x64):
    models = [
        qht.QuantumModel(hamiltonian=w * sigma_x, initial=ground, detectors=DETECTORS[name])
        for w in (0.5, 1.0)
    ]
    if name == "Gaussian":
        models[0] = qht.scenarios.force_detection()[1]
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("standard"):
        steppers, _ = plan_all(
            models, Clock(0.03, schedule.bins), solver=None, throw=True, draws=True
        )
        keys = tuple(jax.random.bits(KEY, (2, 256), np.uint32))

        def launch(keys):
            return kernel.log_ratios(steppers, schedule, keys)[0]

        assert (
            "mosaic_gpu"
            in jax.jit(launch).trace(keys).lower(lowering_platforms=("cuda",)).as_text()
        )
        if hasattr(mosaic_gpu, "force_gpu_interpret_mode"):
            with mosaic_gpu.force_gpu_interpret_mode():
                found = jax.jit(lambda keys: launch(keys))(keys)
        else:
            found = without_launching(steppers, schedule, keys)
        expected = monte_carlo._log_ratios(steppers, schedule, keys, False)[0]
    assert np.std(expected[-1]) > 0.01
    assert_allclose(found, expected, atol=1e-12 if x64 else 1e-5, rtol=1e-12 if x64 else 1e-5)


def without_launching(steppers, schedule, keys):
    """The kernel's body on plain arrays, for a JAX that cannot interpret the launch."""
    constants, unpack = kernel.pack(tuple(stepper.elementwise() for stepper in steppers))
    ratios = jax.new_ref(jnp.zeros((schedule.segments + 1, len(keys[0])), constants.dtype))

    def save(segment, values):
        ratios[segment + 1] = values

    tables = [stepper.rows_by_bin for stepper in steppers]
    flat = [None if table is None else jnp.ravel(table) for table in tables]
    shared = functools.partial(kernel.look_up, flat, [getattr(x, "shape", None) for x in tables])
    kernel.run_lanes(unpack(constants), shared, schedule, keys, constants.dtype, save)
    return ratios[...]


@pytest.mark.skipif(not kernel.supported(), reason="needs a Hopper GPU or later")
def test_kernel_on_a_gpu():
    options = {"key": KEY, "dt": 0.01, "duration": 4, "trajectories": 100_000}
    found, expected = (
        qht.error_probabilities(atom(1.0, 0.6), atom(2.0, 0.6), backend=backend, **options)
        for backend in ("kernel", "xla")
    )
    assert_allclose(found.over_time.miss.value, expected.over_time.miss.value, atol=3e-5)


def test_asking_for_the_kernel_where_it_cannot_run():
    options = {"key": KEY, "dt": 0.1, "duration": 1, "trajectories": 10, "backend": "kernel"}
    with pytest.raises(ValueError, match="up to 3 levels"):
        qht.error_probabilities(atom(1.0), random_model(0, 2, "h"), **options)
    if not kernel.supported():
        with pytest.raises(ValueError, match="Hopper"):
            qht.error_probabilities(atom(1.0), atom(2.0), **options)
