"""Time a tilted step against a direct one, and reach the force detection errors of 1e-12."""

import time

import jax
from sides import timed

import qhtjax as qht

KEY = jax.random.key(0)
TRAJECTORIES, BINS = 2**16, 4000
PAIRS = {
    "force detection": (qht.scenarios.force_detection(), 0.05),
    "homodyne atom": (qht.scenarios.rabi_frequency(), 0.02),
    "counting atom": (qht.scenarios.rabi_frequency(detection="counting"), 0.02),
}
FORCE_ERRORS = {"false_alarm": 1.878e-12, "miss": 2.710e-12}


def rate(models: tuple, dt: float, sampler: str) -> float:
    """Steps a second, with the time of the pilot runs included and their steps left out."""
    options = {"dt": dt, "duration": BINS * dt, "trajectories": TRAJECTORIES, "progress": False}
    return timed(
        lambda: qht.error_probabilities(*models, key=KEY, sampler=sampler, **options),
        2 * TRAJECTORIES * BINS,
    )["rate"]


def force_detection() -> None:
    start = time.perf_counter()
    errors = qht.error_probabilities(
        *qht.scenarios.force_detection(),
        key=KEY,
        dt=0.05,
        duration=1000,
        trajectories=2**17,
        sampler="tilted",
    )
    for name, exact in FORCE_ERRORS.items():
        found = getattr(errors, name)
        off = found.value / exact - 1
        print(f"{name}: {found.value:.3e} ± {found.standard_error:.1e}, off by {off:+.1%}")
    print(f"in {time.perf_counter() - start:.0f} s, with compilation")


if __name__ == "__main__":
    force_detection()
    for label, pair in PAIRS.items():
        direct, tilted = (rate(*pair, sampler) for sampler in ("direct", "tilted"))
        print(f"{label}: {direct:.2e} and {tilted:.2e} steps/s, cost ratio {direct / tilted:.2f}")
