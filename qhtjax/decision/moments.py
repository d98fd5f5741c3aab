"""μ(s) = ln E[Λ^s | h0] of two Gaussian models, at real or complex s (Eqs. 69-76).

The composite model's record is `√s·Y₀ + √(1 - s)·Y₁`. Its variables carry those roots, so that its
matrices are polynomials in s. With `ℓ(s) = ∫tr(C̃Σ̃C̃ᵀ)dt`, and the innovation e of its filter on the
difference of the mean signals,

    2μ(s) = s·ℓ(1) + (1 - s)·ℓ(0) - ℓ(s) - s(1 - s)∫e²dt.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from qhtjax.inference import linear
from qhtjax.inference.linear import Precision, Process
from qhtjax.models.gaussian.system import LinearSystem
from qhtjax.models.interface import check_testable
from qhtjax.solvers import doubling
from qhtjax.solvers.doubling import MOST_DOUBLINGS, Flow, Riccati, fastest_rate, plus_one
from qhtjax.status import Status, flag, python_number, worst


class Moment(NamedTuple):
    """μ and an estimate of its numerical error. Where a real μ diverges, it is NaN."""

    value: Array
    error: Array


class _Integrals(NamedTuple):
    trace: Array  # ℓ
    squares: Array  # ∫e²dt
    trace_error: Array
    squares_error: Array


class Pair(eqx.Module):
    """Two Gaussian hypotheses in natural units, and the measuring time."""

    processes: tuple[Process, Process]
    duration: Array
    traced: bool = eqx.field(static=True)

    @property
    def varies(self) -> bool:
        return any(process.system.varies for process in self.processes)

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.duration.dtype).eps)

    @property
    def accuracy(self) -> float:
        """The largest estimated relative error that a result may have."""
        return 1e-6 if self.eps < 1e-10 else 1e-2

    def status(self, moment: Moment) -> Array:
        """Whether a μ that is known to be finite came out accurately."""
        accurate = moment.error <= self.accuracy * (1 + abs(moment.value))
        failed = self.varies & jnp.isnan(moment.value).any()
        return worst(
            flag(Status.NOT_CONVERGED, ~accurate.all()), flag(Status.TOO_MANY_STEPS, failed)
        )

    def moment(self, s: Array, duration: Array | None = None) -> Moment:
        """μ at each of a list of s. Constant models may be given another `duration`."""
        if self.varies:
            return _combine(s, jax.vmap(self._integrate)(*_with_ends(s)))
        history = self.history(s, self.duration if duration is None else duration)[1]
        return jax.tree.map(lambda x: x[-1], history)

    def history(self, s: Array, duration: Array) -> tuple[Array, Moment]:
        """For constant models, times that double up to `duration`, and μ at each time and s.

        The first time is repeated as often as the doublings are not all needed.
        """
        equations, means, covariances = jax.vmap(self._problem)(*_with_ends(s))
        slowest = 1 / self.duration
        rate = jnp.maximum(jax.vmap(fastest_rate)(equations).max(), slowest)
        lead = jax.lax.stop_gradient(jnp.minimum(duration / 2, doubling.REACH / rate))
        start = jax.vmap(_lead, (0, 0, 0, None))(equations, means, covariances, lead)
        times, integrals = _double(*start, duration - lead, slowest)
        return lead + times, jax.vmap(_combine, (None, 0))(s, integrals)

    def has_equal_numbers(self) -> Array:
        """Whether the models have the same start, and the same matrices halfway through."""
        middle = self.duration / 2, self.duration.dtype, linear.count_bins(*self.processes) // 2
        fields = ((*each.system.at(*middle), each.mean, each.covariance) for each in self.processes)
        return jnp.array([jnp.array_equal(*both) for both in zip(*fields, strict=True)]).all()

    def fastest_rate(self) -> Array:
        half = jnp.full((), 0.5, self.duration.dtype)
        return jnp.maximum(
            fastest_rate(self._problem(half, jnp.ones(2, bool))[0]), 1 / self.duration
        )

    def _problem(
        self, s: Array, used: Array, time: Any = None, bin: Any = None
    ) -> tuple[Riccati, Array, Array]:
        """The composite model, with a last variable that is always 1 for the drives and offsets."""
        dtype = s.dtype

        def blocks(parts: list[Array], weights: Any) -> Array:
            scaled = (
                w.astype(dtype) * x.astype(dtype) for w, x in zip(weights, parts, strict=True)
            )
            return block_diag(*scaled, jnp.zeros((1, 1), dtype))

        first, second = (
            # A model of no weight is left out, since it could overflow if it is unstable.
            jax.tree.map(lambda x, k=k: jnp.where(used[k], x, 0), each.system.at(time, dtype, bin))
            for k, each in enumerate(self.processes)
        )
        weights, offset = (s, 1 - s), (second.offset - first.offset)[:, None]
        drive = jnp.concatenate([-first.drive, second.drive, jnp.zeros(1, dtype)])
        correlations = s * first.noise_correlation, (1 - s) * second.noise_correlation
        system = LinearSystem(
            blocks([first.dynamics, second.dynamics], used).at[:, -1].set(drive),
            blocks([first.process_noise, second.process_noise], weights),
            jnp.hstack([first.observation, second.observation, offset]),
            jnp.hstack([*correlations, jnp.zeros_like(offset)]),
            None,
            None,
        )
        means = -self.processes[0].mean, self.processes[1].mean, jnp.ones(1)
        return (
            linear.equation_of(system),
            jnp.concatenate([mean.astype(dtype) for mean in means]),
            blocks([each.covariance for each in self.processes], weights),
        )

    def _integrate(self, s: Array, used: Array) -> _Integrals:
        """The integrals for time-dependent models. diffrax sees real and imaginary parts."""
        is_complex = jnp.iscomplexobj(s)

        def split(value: Array) -> Array:
            return jnp.stack([value.real, value.imag]) if is_complex else value[None]

        def join(parts: Array) -> Array:
            return jax.lax.complex(parts[0], parts[1]) if is_complex else parts[0]

        def change(time: Array, bin: Array, state: Any) -> Any:
            covariance, mean, _ = map(join, state)
            equation = self._problem(s, used, time, bin)[0]
            shifted, information = equation.around(covariance), equation.information
            terms = jnp.stack([information * covariance, information * jnp.outer(mean, mean)])
            sizes = abs(jax.lax.stop_gradient(terms)).astype(s.dtype)
            sums = jnp.concatenate([terms, self.eps * sizes]).sum((1, 2))
            return split(shifted.noise), split(shifted.drift @ mean), split(sums)

        _, mean, covariance = self._problem(s, used, 0 * self.duration, 0)
        start = split(covariance), split(mean), split(jnp.zeros(4, s.dtype))
        bins = linear.count_bins(*self.processes)
        states, solved = linear.integrate(change, start, self.duration, bins, self.traced)
        sums = jnp.where(solved, join(states[2][0]), jnp.nan)
        errors = sums[2:].real + linear.tolerance(self.duration.dtype) * abs(sums[:2])
        return _Integrals(*sums[:2], *jax.lax.stop_gradient(errors))


@contextlib.contextmanager
def gaussian_pair(
    h0: Any, h1: Any, duration: float, caller: str, *inputs: Any
) -> Iterator[tuple[Pair, Any, Precision]]:
    """Check two hypotheses, and give their `Pair`, their `Status` and the precision to work in."""
    processes = [linear.process_of(model, caller) for model in (h0, h1)]
    check_testable(h0, h1)
    duration = python_number(duration, "duration")
    linear.count_bins(*processes)
    with linear.best_precision([h0, h1], processes, inputs) as precision:
        dtype = precision.working
        processes = [linear.process_of(x, caller) for x in (h0, h1)]  # functions in that precision
        first, second = (linear.in_natural_units(each, duration, dtype)[0] for each in processes)
        status = worst(*(linear.process_status(each, duration, dtype) for each in (first, second)))
        time: Any = np.asarray(duration, dtype)
        yield Pair((first, second), time, precision.traced), status, precision


def _with_ends(s: Array) -> tuple[Array, Array]:
    """`s`, then 1 and 0, and which of the two models each of them uses."""
    used = jnp.ones((len(s) + 2, 2), bool).at[-2:].set(jnp.eye(2, dtype=bool))
    return jnp.concatenate([s, jnp.array([1, 0], s.dtype)]), used


def _combine(s: Array, integrals: _Integrals) -> Moment:
    trace, squares, trace_error, squares_error = integrals
    value = s * trace[-2] + (1 - s) * trace[-1] - trace[:-2] - s * (1 - s) * squares[:-2]
    error = abs(s) * trace_error[-2] + abs(1 - s) * trace_error[-1] + trace_error[:-2]
    error = error + abs(s * (1 - s)) * squares_error[:-2]
    return Moment(value / 2, jax.lax.stop_gradient(error) / 2)


def _lead(
    equation: Riccati, mean: Array, covariance: Array, time: Array
) -> tuple[Riccati, Array, Array, Array, Array]:
    """Take one short step, which tames a diffuse start, and shift the equation to its result.

    Returns that equation, the mean, the rate of ℓ that the shift takes out, and both integrals.
    """
    flow = doubling.short_flow(equation, time)
    product, transition = covariance @ flow.information, plus_one(flow.growth)
    inverse = jnp.linalg.inv(plus_one(product))
    covariance = doubling.symmetric(flow.noise + transition @ inverse @ covariance @ transition.T)
    return (
        equation.around(covariance),
        transition @ inverse @ mean,
        (equation.information * covariance).sum(),
        flow.trace + doubling.log_det(product),
        mean @ flow.information @ inverse @ mean,
    )


def _double(
    equations: Riccati,
    means: Array,
    rates: Array,
    traces: Array,
    squares: Array,
    span: Array,
    slowest: Array,
) -> tuple[Array, _Integrals]:
    """The integrals of a batch of equations after each doubling, of which the last is `span`."""
    fastest, eps = jax.vmap(fastest_rate)(equations), float(jnp.finfo(span.dtype).eps)
    reach = jax.lax.stop_gradient(span * jnp.maximum(fastest.max(), slowest)) / doubling.REACH
    count = jnp.clip(jnp.frexp(reach)[1], 1, MOST_DOUBLINGS)
    shortest = span * jnp.ldexp(jnp.ones_like(span), -count)
    flows = jax.vmap(doubling.short_flow, (0, None))(equations, shortest)
    outer = means[:, :, None] * means[:, None, :]

    def double(flows: Flow, time: Array, magnified: Array) -> tuple[Flow, Array, Array]:
        flows, factors = jax.vmap(doubling.doubled)(flows)
        return flows, 2 * time, magnified + factors

    def step(state: Any, remaining: Array) -> tuple[Any, tuple[Array, _Integrals]]:
        state = jax.lax.cond(remaining < count, double, lambda *same: same, *state)
        flows, time, magnified = state
        steady, terms = rates * time.astype(rates.dtype), flows.information * outer
        # Each short span rounds, and the doublings add up and magnify what it got wrong.
        rounding = fastest * time * (1 + magnified / 16)
        errors = rounding + abs(traces) + abs(steady), abs(squares) + abs(terms).sum((1, 2))
        integrals = traces + steady + flows.trace, squares + terms.sum((1, 2))
        return state, (time, _Integrals(*integrals, *(eps * error for error in errors)))

    state = flows, shortest, jnp.zeros_like(fastest)
    return jax.lax.scan(step, state, jnp.arange(MOST_DOUBLINGS, dtype=count.dtype)[::-1])[1]
