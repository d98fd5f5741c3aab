"""Independent populations of particles for each record of a batch, and their error bars."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.chunks import each_chunk, progress_bar
from qhtjax.engine.loop import Schedule
from qhtjax.engine.noise import check_key
from qhtjax.engine.resampling import without_derivative
from qhtjax.engine.tuning import call, on_host
from qhtjax.inference.unobserved.particles import AbstractGuide, History, run_population
from qhtjax.status import Status, flag, python_integer, worst
from qhtjax.tracing import compiled

_FEWEST_EFFECTIVE = 8  # particles in a typical population, below which its bias rivals the error
_MOST_NUMBERS = 2**31
_WORK_A_CALL = 2**26
_NO_DERIVATIVE = (
    "A derivative through resampled particles would be wrong. Differentiate `qht.log_likelihood`, "
    "`qht.filter` or `qht.retrofilter` instead."
)


class Census(NamedTuple):
    """So many `populations`, each of an even `size`."""

    populations: int
    size: int

    @classmethod
    def of(cls, particles: Any, least: int) -> "Census":
        particles = python_integer(particles, "particles", least=least)
        populations = 32 if particles >= 4096 else 16
        return cls(populations, 2 * -(-particles // (2 * populations)))

    @property
    def particles(self) -> int:
        return self.populations * self.size


class _Plan(NamedTuple):
    make_guide: Callable
    summarise: Callable
    schedule: Schedule
    census: Census


def run_populations(
    make_guide: Callable[..., AbstractGuide],
    summarise: Callable[[Any, History, Census], tuple[Any, Array]],
    common: Any,
    members: Any,
    *,
    schedule: Schedule,
    census: Census,
    key: Array,
    kept: int,
    progress: bool,
) -> tuple[Any, Array]:
    """A summary and a `Status` for each record, along a first axis.

    Args:
        make_guide: Takes `common`, whose `.stepper` moves the particles, and one of `members`.
        summarise: Takes `common` and the histories of one record's populations, stacked.
        members: Arrays whose first axis runs over the records.
        kept: About how many numbers a population keeps at each saved edge.
    """
    check_key(key)
    _check_size(common.stepper.footprint * census.size, "Use fewer `particles`.")
    _check_size(kept * census.populations * (schedule.segments + 1), "Raise `save_every`.")
    common, members = without_derivative((common, members), _NO_DERIVATIVE)
    plan = _Plan(make_guide, summarise, schedule, census)
    count = len(jax.tree.leaves(members)[0])
    if not on_host(common, members, key):
        return compiled(_run_records)(plan, common, key, members, np.arange(count, dtype=np.int32))

    members, total = jax.device_get(members), count * census.particles
    fitting = max(_WORK_A_CALL // (census.size * schedule.bins * common.stepper.footprint), 1)
    records = min(max(fitting // census.populations, 1), max(count // 2, 1))
    group = min(1 << fitting.bit_length() - 1, census.populations // 2)

    def some_records(first: int) -> tuple[Any, Array]:
        indices = np.minimum(first // census.particles + np.arange(records), count - 1)
        chosen = jax.tree.map(lambda leaf: leaf[indices], members)
        return call(_run_records, plan, common, key, chosen, indices.astype(np.int32))

    def some_populations(first: int) -> tuple[History, Array]:
        numbers = (first // census.size + np.arange(group)).astype(np.int32)
        member = jax.tree.map(lambda leaf: leaf[0], members)
        return call(_run_group, plan, common, key, member, np.zeros((), np.int32), numbers)

    with progress_bar(total, progress) as bar:
        if count > 1:
            parts = list(each_chunk(some_records, total, records * census.particles, bar))
            return jax.tree.map(lambda *each: jnp.asarray(np.concatenate(each)[:count]), *parts)
        parts = list(each_chunk(some_populations, total, group * census.size, bar))
    return jax.tree.map(lambda leaf: leaf[None], compiled(_summarise)(plan, common, parts))


def _check_size(numbers: int, fix: str) -> None:
    if numbers > _MOST_NUMBERS:
        raise ValueError(
            f"The particles would hold about {numbers:.2g} numbers, and the limit is "
            f"{_MOST_NUMBERS:.2g}. {fix}"
        )


def _run_group(
    plan: _Plan,
    common: Any,
    key: Array,
    member: Any,
    index: Array,
    populations: Array,
    tuned: bool = False,
) -> tuple[History, Array]:
    guide, key = plan.make_guide(common, member), jax.random.fold_in(key, index)

    def one(number: Array) -> tuple[History, Array]:
        return run_population(
            guide, plan.schedule, plan.census.size, jax.random.fold_in(key, number)
        )

    return jax.lax.map(one, populations)


def _run_records(
    plan: _Plan, common: Any, key: Array, members: Any, indices: Array, tuned: bool = False
) -> tuple[Any, Array]:
    def one(numbered: tuple[Any, Array]) -> tuple[Any, Array]:
        numbers = jnp.arange(plan.census.populations, dtype=jnp.int32)
        return _summarise(plan, common, [_run_group(plan, common, key, *numbered, numbers)])

    return jax.lax.map(one, (members, indices))


def _summarise(plan: _Plan, common: Any, parts: list) -> tuple[Any, Array]:
    history, statuses = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    summary, status = plan.summarise(common, history, plan.census)
    survived = jnp.isfinite(history.log_mass.rounded).all()
    even = (history.concentration.mean(0) * _FEWEST_EFFECTIVE <= 1).all()
    return summary, worst(
        status, statuses.max(), flag(Status.TOO_FEW_PARTICLES, ~(survived & even))
    )


def standard_error(samples: Array) -> Array:
    """Of the mean over populations; for complex values, that of both parts in quadrature."""
    squares = (abs(samples - samples.mean(0, keepdims=True)) ** 2).sum(0)
    return jnp.sqrt(squares / math.perm(len(samples), 2))
