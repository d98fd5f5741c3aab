"""Time work for which there is no peer: the energy test, grids, and quantum state smoothing."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from sides import timed

import qhtjax as qht
from qhtjax.operators import excited, ground, sigma_minus, sigma_plus, sigma_x, sigma_z

KEY = jax.random.key(0)
GRIDS = [(1024,), (16384,), (64, 64), (256, 256), (32, 32, 32), (64, 64, 64)]


def energy_test() -> None:
    start = time.perf_counter()
    errors = qht.error_probabilities(
        *qht.scenarios.energy_quantization(), key=KEY, dt=0.025, duration=5, trajectories=100_000
    )
    found = f"false alarm {errors.false_alarm.value:.4f}, miss {errors.miss.value:.4f}"
    print(f"energy test: {found}, in {time.perf_counter() - start:.0f} s with compilation")


def grid(shape: tuple[int, ...], bins: int = 64) -> None:
    model = qht.DiffusionModel(
        drift=lambda x: -x / 2,
        diffusion=1.0,
        observation=lambda x: x[0],
        initial=lambda x: jnp.exp(-x @ x / 2),
        grid=[qht.Axis(-6, 6, points) for points in shape],
    )
    record = qht.Record(dt=0.02, increments=np.random.default_rng(0).normal(0, 0.02**0.5, bins))
    rate = timed(lambda: qht.log_likelihood(model, record), bins * np.prod(shape))["rate"]
    print(f"grid {shape}: {1e9 / rate:.0f} ns a cell and bin")


def smoothing(
    name: str, model: qht.QuantumModel, record: qht.Record, lost: list, **options
) -> None:
    for kind in qht.Homodyne, qht.Counter:
        settings = {"unobserved": list(map(kind, lost)), "observables": [sigma_z]} | options
        run = functools.partial(qht.smooth, model, record, progress=False, **settings)
        seconds, errors = 1 / timed(run, 1)["rate"], run().expectation_errors
        found = f"error of z {errors.mean():.4f}, at worst {errors.max():.4f}"
        print(f"smoothing {name}, {kind.__name__}: {seconds:.2f} s, {found}")


if __name__ == "__main__":
    energy_test()
    for shape in GRIDS:
        grid(shape)
    half = 0.5**0.5 * sigma_minus
    seen = qht.Homodyne(sigma_minus, efficiency=0.5, phase=np.pi / 2)
    atom = qht.QuantumModel(hamiltonian=sigma_x, initial=ground, detectors=[seen])
    smoothing("atom", atom, qht.simulate(atom, key=KEY, dt=0.01, duration=10).record, [half])
    lost = [sigma_minus, 0.05**0.5 * sigma_plus]
    thermal = qht.QuantumModel(initial=ground, detectors=[qht.Counter(half)], dissipators=lost)
    quiet = qht.Record(dt=0.004, counts=np.zeros(1000, int))
    smoothing("thermal qubit", thermal, quiet, lost, final_effect=excited)
