"""The `Pulses` of an equation of sparse operators, from the sizes of its terms."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import Clock
from qhtjax.models.modulated import sample, terms
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.models.quantum.large import structure
from qhtjax.models.quantum.timeline import hardest
from qhtjax.solvers.classes import Classes
from qhtjax.solvers.pulses import Pulses, is_on
from qhtjax.tracing import compiled, complex_dtype, held, is_concrete, now, run_once


class _Couplings(eqx.Module):
    """Each list has an entry for each operator.

    Attributes:
        direct: `[term, to, from]`, the largest element between two groups.
        shared: `[term, term, to, from]`, the same for `L†L`; `None` for the Hamiltonian.
    """

    factors: list[list[Any]]
    direct: list[Array]
    shared: list[Array | None]
    clock: Clock

    def __call__(self, bin: Array) -> Array:
        found = []
        for factors, direct, shared in zip(self.factors, self.direct, self.shared, strict=True):
            sizes = _amplitudes(factors, self.clock, shared is None, direct.dtype, bin)
            found.append((sizes[:, None, None] * direct).max(0))
            if shared is not None:
                found.append((jnp.outer(sizes, sizes)[:, :, None, None] * shared).max((0, 1)))
        return jnp.stack(found).max(0)


def _amplitudes(factors: list, clock: Clock, is_energy: bool, dtype: Any, bin: Array) -> Array:
    """The sizes of some coefficients, in the units of one bin."""
    bin, dt = jnp.minimum(bin, clock.bins - 1), jnp.asarray(clock.dt, dtype)
    instant = clock.time(bin, 0.5), clock.first + bin, complex_dtype(dtype)
    sizes = abs(jnp.stack([sample(factor, *instant) for factor in factors]))
    return sizes * (dt if is_energy else jnp.sqrt(dt))


def _lapses(factor: Any, clock: Clock, is_energy: bool, dtype: Any, size: Any) -> Array:
    def is_off(bin: Array) -> Array:
        return ~is_on(size * _amplitudes([factor], clock, is_energy, dtype, bin)[0])

    return hardest(clock, is_off, 256)


def lasting_part(equation: MasterEquation, clock: Clock, dtype: Any) -> MasterEquation | None:
    """A constant equation without the terms that may be off in some bin; `None` if none may."""
    values, changed = [], False
    for number, operator in enumerate(equation.operators):
        for term in terms(operator):
            factor = term.coefficient
            if callable(factor) or factor.ndim:
                on = False
                if is_concrete(factor, clock):
                    known = is_concrete(term.operator)
                    size = np.asarray(jax.device_get(term.operator).norm if known else 1, dtype)
                    is_energy = number == 0 and equation.hamiltonian is not None
                    with now(True):
                        on = not compiled(_lapses)(factor, clock, is_energy, np.dtype(dtype), size)
                factor, changed = np.array(float(on)), changed or not on
            values.append(factor)
    settings = equation.coefficients[len(values) :]
    return equation.with_coefficients(values + settings) if changed else None


def find_pulses(
    equation: MasterEquation, peak: MasterEquation, clock: Clock, dtype: Any, ahead: int
) -> Pulses | None:
    """`None` if it is known that the classes of its envelope, `peak`, hold in every bin."""
    if (lasting := lasting_part(equation, clock, dtype)) is None:
        return None
    ones = [np.ones(()) for _ in equation.coefficients]
    groups = structure.classes(lasting, equation.with_coefficients(ones))
    if groups is None:
        return None
    if is_concrete(groups, peak) and _extent(groups) == _extent(structure.classes(peak)):
        return None
    parts = [terms(operator) for operator in equation.operators]
    entries = [[held(term.operator).entries for term in each] for each in parts]
    settings = groups.labels, len(groups.reaches), equation.hamiltonian is not None, np.dtype(dtype)
    factors = [[term.coefficient for term in each] for each in parts]
    direct, shared = run_once(_tabulate, entries, *settings)
    return Pulses(_Couplings(factors, direct, shared, clock), groups.labels, groups.count, ahead)


def _extent(classes: Classes | None) -> Any:
    """Further links change this, if they change the classes."""
    return classes and (classes.count, int((~classes.reaches).sum()))


def _tabulate(entries: list, labels: Array, count: int, driven: bool, dtype: Any) -> tuple:
    """The `direct` and `shared` of `_Couplings`, between the first `count` groups."""

    def by_row(rows: Array, columns: Array, values: Array) -> Array:
        none = jnp.zeros((len(labels), count), dtype)
        return none.at[rows, labels[columns]].max(abs(values).astype(dtype), mode="drop")

    direct, shared = [], []
    for number, each in enumerate(entries):
        sizes = jnp.stack([by_row(*term) for term in each])
        none = jnp.zeros((len(each), count, count), dtype)
        direct.append(none.at[:, labels].max(sizes, mode="drop"))
        shared.append(None if number < driven else jnp.einsum("sra,trb->stab", sizes, sizes) / 2)
    return direct, shared
