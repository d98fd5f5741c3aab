"""What the record-free calculations on Gaussian models share: checks, units, precision, diffrax."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.gaussian import system as systems
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.gaussian.system import (
    LinearSystem,
    start_status,
    system_status,
)
from qhtjax.models.modulated import lift_functions
from qhtjax.solvers.doubling import Riccati
from qhtjax.status import enforce, worst
from qhtjax.tracing import array_module, compiled, float64_if, is_concrete, is_staging, real_dtype

_LEAST_STEPS = 256  # so that the solver cannot step over a pulse
_MOST_STEPS = 16**4


class Process(NamedTuple):
    """A Gaussian model's numbers."""

    system: LinearSystem
    mean: Any
    covariance: Any


def process_of(model: Any, caller: str) -> Process:
    if not isinstance(model, GaussianModel):
        raise ValueError(
            f"`{caller}` needs a `qht.GaussianModel`, not {type(model).__name__}. For other "
            "models, use `qht.filter` and `qht.error_probabilities`."
        )
    return Process(lift_functions(model.system), *model.initial_state())


def in_natural_units(process: Process, time: Any, dtype: Any) -> tuple[Process, Any]:
    """`process` with variables of a size near 1, and their scales."""
    wide = np.float64 if is_concrete(process, time) else dtype
    system, mean, covariance = jax.tree.map(
        lambda x: x if callable(x) else array_module(x, time).asarray(x, wide),
        process,
        is_leaf=callable,
    )
    *scaled, scales = systems.in_natural_units(system, mean, covariance, time)
    return Process(*scaled), scales.astype(wide)


def equation_of(system: LinearSystem) -> Riccati:
    """Eq. 64 for the matrices at one instant, with the noise correlation moved into F and Q."""
    observation, correlation = system.observation, system.noise_correlation
    return Riccati(
        system.dynamics - correlation.T @ observation,
        system.process_noise - correlation.T @ correlation,
        observation.T @ observation,
    )


def count_bins(*processes: Process) -> int:
    lengths = set().union(*(process.system.array_lengths for process in processes))
    if len(lengths) > 1:
        raise ValueError(f"Arrays over bins must all have one length, not {sorted(lengths)}.")
    return max(lengths, default=1)


def process_status(process: Process, duration: Any, dtype: Any) -> Any:
    system, mean, covariance = process
    if system.varies:
        samples = count_bins(process) * (1 + _LEAST_STEPS // count_bins(process))
        found = compiled(_sampled_status)(system, jnp.asarray(duration, dtype), samples)
    else:
        found = system_status(system)
    return worst(found, start_status(mean, covariance))


def _sampled_status(system: LinearSystem, duration: Array, samples: int) -> Array:
    indices = np.arange(samples)
    times = duration * ((indices + 0.5) / samples).astype(duration.dtype)
    bins = indices * max(system.array_lengths, default=1) // samples
    return jax.vmap(lambda t, bin: system_status(system.at(t, t.dtype, bin)))(times, bins).max()


class Precision(NamedTuple):
    """The type to compute in, and that of the results."""

    working: np.dtype
    result: np.dtype
    traced: bool

    def finish(self, value: Any, status: Any) -> Any:
        """`value` in the results' type, or an error if `status` is bad."""
        value = enforce(value, status)
        return jax.tree.map(lambda x: jnp.asarray(array_module(x).asarray(x, self.result)), value)


@contextlib.contextmanager
def best_precision(models: Any, *inputs: Any) -> Iterator[Precision]:
    """Compute in float64 where JAX allows it, which includes every concrete, outermost call."""
    result = real_dtype(*models)
    traced = not is_concrete(inputs) or is_staging()
    with float64_if(not traced), np.errstate(over="ignore"):
        yield Precision(np.dtype(jax.dtypes.canonicalize_dtype(np.float64)), result, traced)


def tolerance(dtype: Any) -> float:
    """The relative error that `integrate` allows in a step."""
    return 1e-11 if jnp.finfo(dtype).bits == 64 else 1e-6


def integrate(
    change: Callable[[Array, Array, Any], Any],
    start: Any,
    duration: Array,
    bins: int,
    traced: bool,
    fractions: Array | None = None,
) -> tuple[Any, Array]:
    """Solve `dy/dt = change(time, bin, y)`: y at `fractions` of `duration`, and whether it worked.

    The state is real and of a size near 1.
    """
    dtype = duration.dtype
    edges = jnp.asarray(np.arange(1, bins) / bins, dtype)

    def field(fraction: Any, state: Any, args: Any) -> Any:
        bin = jnp.searchsorted(edges, fraction, side="right") if bins > 1 else jnp.int32(0)
        return jax.tree.map(lambda x: duration * x, change(fraction * duration, bin, state))

    controller: Any = diffrax.PIDController(
        rtol=tolerance(dtype),
        atol=1e-3 * tolerance(dtype),
        dtmax=1 / _LEAST_STEPS,
        dtmin=float(jnp.finfo(dtype).eps) ** 2,
        force_dtmin=False,
    )
    if bins > 1:
        controller = diffrax.ClipStepSizeController(controller, jump_ts=edges)
    with jax.numpy_dtype_promotion("standard"):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Dopri8(),
            jnp.zeros((), dtype),
            jnp.ones((), dtype),
            None,
            start,
            saveat=diffrax.SaveAt(t1=True) if fractions is None else diffrax.SaveAt(ts=fractions),
            stepsize_controller=controller,
            # Only this adjoint serves both modes of differentiation, but it compiles slowly.
            adjoint=diffrax.DirectAdjoint() if traced else diffrax.ForwardMode(),
            # A covariance that runs away to infinity ends the solve at once.
            event=diffrax.Event(lambda t, y, args, **_: _has_escaped(y)),
            max_steps=max(_MOST_STEPS, 4 * bins),
            throw=False,
        )
    return solution.ys, solution.result == diffrax.RESULTS.successful


def _has_escaped(state: Any) -> Array:
    covariance = jax.tree.leaves(state)[0]
    variances = jnp.diagonal(covariance, axis1=-2, axis2=-1)
    return variances.min() < -1 / jnp.finfo(covariance.dtype).eps ** 0.75
