"""Filtering a large lossy system with an ensemble of wavefunctions."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from qhtjax.engine.estimates import Estimate, check_confidence
from qhtjax.engine.loop import LogSum
from qhtjax.inference.preparation import edge_times, schedule_for
from qhtjax.inference.replay import plan_run
from qhtjax.inference.reports import readout_of
from qhtjax.inference.unobserved.completion import lost_parts
from qhtjax.inference.unobserved.kets import KetGuide, KetSetting, OnKets, square_root, unravelled
from qhtjax.inference.unobserved.particles import History
from qhtjax.inference.unobserved.populations import Census, run_populations, standard_error
from qhtjax.inference.unobserved.task import observed_outcomes
from qhtjax.models.detectors import Counter, dark_rate_status
from qhtjax.models.interface import Clock
from qhtjax.models.modulated import lift_functions, sample
from qhtjax.models.quantum.equation import state_status
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.records.record import Record
from qhtjax.status import Status, conclude, flag, worst
from qhtjax.tracing import is_concrete, run_once

_FEWEST_PARTICLES = 256
_WIDEST_SPREAD = 9.0  # the variance of the populations' log-likelihoods


class FilteredWavefunctions(eqx.Module):
    """The result of `filter_wavefunctions`. Leading axes `...` are the record's batch.

    Attributes:
        times: `(edges,)`, the saved bin edges.
        expectations: An `Estimate` of shape `(..., edges, observables)`. A complex one has the
            errors of its two parts in quadrature, and an interval that spans that in each.
        running_log_likelihood: An `Estimate` of shape `(..., edges)`.
    """

    times: Array
    expectations: Estimate | None
    running_log_likelihood: Estimate
    log_likelihood: Estimate
    status: Array


def filter_wavefunctions(
    model: QuantumModel,
    record: Record,
    *,
    key: Array,
    particles: int = 1024,
    observables: Sequence[Any] | None = None,
    save_every: int | None = 1,
    confidence: float = 0.95,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> FilteredWavefunctions:
    """`filter` with weighted kets in place of a density matrix, and with error bars.

    Each particle holds d numbers, and follows one guess at what the model lost. The model may have
    any losses, dark counts and a mixed `initial`. The other options are those of `filter`.

    Args:
        particles: How many kets to follow. Errors fall as `1/√particles`.
        confidence: Of the intervals.

    >>> import qhtjax as qht
    >>> from qhtjax.operators import sigma_z
    >>> seen = qht.Homodyne(2 * sigma_z, efficiency=0.25)
    >>> spin = qht.QuantumModel(initial=np.eye(2) / 2, detectors=[seen])
    >>> record = qht.Record(dt=0.5, increments=[0.3, 0.4])
    >>> found = filter_wavefunctions(spin, record, key=jax.random.key(0)).log_likelihood
    >>> print(f"{found.value:.4f} ± {found.standard_error:.4f}")  # ln cosh 1.4 - 2
    -1.2341 ± 0.0000
    """
    if not isinstance(model, QuantumModel) or model.controllers:
        raise ValueError(
            "`filter_wavefunctions` takes a `qht.QuantumModel` whose detectors are not adaptive. "
            "Use `qht.filter` for any other."
        )
    confidence = check_confidence(confidence)
    census = Census.of(particles, _FEWEST_PARTICLES)
    run = plan_run([OnKets(model, unravelled(model))], record, solver=solver, throw=throw)
    stepper, schedule = run.steppers[0], schedule_for(run.clock, save_every)
    wanted = 0 if observables is None else len(observables)
    dark = _dark_counts(model, run.clock, stepper.dtype)
    setting = KetSetting(
        stepper=stepper,
        readout=readout_of(stepper, observables),
        root=square_root(model.initial),
        dark=dark,
        dt=np.array(record.dt, stepper.dtype),
        counters=tuple(k for k, kind in enumerate(model.channel_kinds) if kind == "counts"),
        hidden=len(lost_parts(model)),
        confidence=confidence,
    )
    options: Any = {"schedule": schedule, "census": census, "key": key, "progress": progress}
    values, status = run.unflatten(
        run_populations(
            KetGuide, _summarise, setting, observed_outcomes(run), kept=3 + 2 * wanted, **options
        )
    )
    status = worst(
        status,
        run.status,
        np.int32(Status.OK) if is_concrete(model.initial) else state_status(model.initial),
        np.int32(Status.OK) if dark is None else dark_rate_status(dark),
    )
    fields: Any = edge_times(run.clock, schedule), *conclude(values, status, throw), status
    return FilteredWavefunctions(*fields)


def _dark_counts(model: QuantumModel, clock: Clock, dtype: Any) -> Array | None:
    """The `(bins, counters)` means, unless all are known to be zero."""
    rates = [each.dark_rate for each in model.detectors if isinstance(each, Counter)]
    if all(not callable(rate) and is_concrete(rate) and not np.any(rate) for rate in rates):
        return None
    clock.check_lengths({len(rate) for rate in rates if not callable(rate) and rate.ndim})
    return run_once(_over_bins, lift_functions(rates), clock, int(clock.bins), dtype)


def _over_bins(rates: list[Any], clock: Clock, bins: int, dtype: Any) -> Array:
    def one(bin: Array) -> Array:
        return jnp.stack([sample(rate, clock.time(bin, 0.5), bin, dtype) for rate in rates])

    return jax.vmap(one)(jnp.arange(bins, dtype=jnp.int32)) * clock.dt.astype(dtype)


def _summarise(setting: KetSetting, history: History, census: Census) -> tuple[Any, Array]:
    reach = scipy.special.stdtrit(census.populations - 1, (1 + setting.confidence) / 2).item()

    def estimate(value: Array, error: Array) -> Estimate:
        arm = (reach * error).astype(value.dtype) * (1 + 1j if jnp.iscomplexobj(value) else 1)
        return Estimate(value, error, value - arm, value + arm)

    value, error, spread = _log_of_mean(history.log_mass)
    running, samples = estimate(value, error), history.tallies
    means = None if samples is None else estimate(samples.mean(0), standard_error(samples))
    final = jax.tree.map(lambda leaf: leaf[-1], running)
    return (means, running, final), flag(Status.TOO_FEW_PARTICLES, spread.max() > _WIDEST_SPREAD)


def _log_of_mean(logs: LogSum) -> tuple[Array, Array, Array]:
    """The log of the mean likelihood, its standard error, and the variance of the logs.

    Each population's likelihood is unbiased. Along a long record its log becomes normal and wide,
    and the mean then rests on values that are too rare to be seen. That of a log-normal does not.
    """
    first, count = LogSum(logs.rounded[:1], logs.error[:1]), len(logs.rounded)
    offsets = logs.minus(first)
    spread = offsets.var(0, ddof=1)
    plain = jax.nn.logsumexp(offsets, 0) - np.log(count).item()
    value = jnp.where(spread <= 1, plain, offsets.mean(0) + spread / 2)
    return first.value[0] + value, jnp.sqrt(spread / count + spread**2 / (2 * count - 2)), spread
