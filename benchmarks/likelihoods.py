"""What the benchmarks of log-likelihoods share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from sides import timed
from workloads import Chains, Records

import qhtjax as qht


class Drawn(NamedTuple):
    """A model, records of it, and their float64 log-likelihoods."""

    model: qht.AbstractModel
    record: qht.Record
    exact: np.ndarray


def draw(model: qht.AbstractModel, workload: Records | Chains, dt: float) -> Drawn:
    options = {"dt": dt, "duration": workload.bins * dt, "trajectories": workload.records}
    record = qht.simulate(model, key=jax.random.key(0), progress=False, **options).record
    with jax.enable_x64(True):
        return Drawn(model, record, np.asarray(qht.log_likelihood(model, record, progress=False)))


def time_likelihood(drawn: Drawn, allowed: Callable[[np.ndarray], object]) -> dict:
    """Fail unless each float32 result is within what is `allowed` for its exact value."""

    def run() -> jax.Array:
        return qht.log_likelihood(drawn.model, drawn.record, progress=False)

    jax.clear_caches()
    result = timed(run, drawn.exact.size * drawn.record.bins)
    errors = abs(np.asarray(run()) - drawn.exact)
    if not (errors < allowed(drawn.exact)).all():
        raise SystemExit(f"float32 is off by {errors.max():.1e}.")
    return result | {"how": f"float32 within {errors.max():.0e} of float64"}
