"""What differs between the three forms of states, all of which are `Planes` with the lanes last.

Kets have planes of shape `(d, lanes)`, and density matrices `(d, d, lanes)`. A packed density
matrix is the one plane `Re ρ + Im ρ`, from which its symmetry gives both back. It halves the work
where there are enough lanes to make a transpose free.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.coordinates import bounded_entry
from qhtjax.solvers.large.planes import Planes
from qhtjax.solvers.reductions import sum_over
from qhtjax.solvers.sparse import AbstractOperator, Banded, along, total
from qhtjax.tracing import in_full_vectors

_FEW_BANDS = 5
PACKED_LANES = 16

Bands = dict[int, Planes]  # as in `Banded`, by their offsets


def are_kets(states: Planes) -> bool:
    return states.real.ndim == 2


def _transposed(plane: Array) -> Array:
    return plane.swapaxes(-3, -2)


def from_array(states: Array) -> Planes:
    """Complex states in the form that suits them."""
    packs = states.ndim == 3 and states.shape[-1] >= PACKED_LANES
    return Planes(states.real + states.imag) if packs else Planes.of(states)


def to_array(states: Planes) -> Array:
    if states.imag is not None:
        return states.as_complex()
    mirrored = _transposed(states.real)
    return jax.lax.complex((states.real + mirrored) / 2, (states.real - mirrored) / 2)


def in_form_of(states: Planes, mapped: Planes) -> Planes:
    """The states after a linear map that keeps them Hermitian, and made `mapped` of the planes."""
    if states.imag is not None:
        return mapped.full
    if mapped.imag is None:
        return mapped
    return Planes(mapped.real) - Planes(_transposed(mapped.imag))


def through_array(function: Callable[[Array], Array], states: Planes) -> Planes:
    """Apply such a map, which takes complex arrays."""
    return in_form_of(states, Planes.of(function(states.as_complex())))


def conjugate(multiply: Callable[[Planes], Planes], states: Planes) -> Planes:
    """`Mψ` or `MρM†`, where `multiply` applies M along the first axis."""
    if are_kets(states):
        return multiply(states).full
    half = multiply(states).conj().map(_transposed)
    return in_form_of(states, multiply(half).conj().map(_transposed))


def conjugate_by_diagonal(values: Planes, states: Planes) -> Planes:
    """`conjugate` by a diagonal operator with `(d, lanes)` elements."""
    if are_kets(states):
        return (values * states).full
    return in_form_of(states, values[:, None] * states * values[None].conj())


def masses(states: Planes) -> Array:
    """The `(d, lanes)` populations."""
    return in_full_vectors(states.squared_size) if are_kets(states) else _diagonal(states.real)


def _diagonal(matrices: Array, below: int = 0) -> Array:
    """The elements `[i + below, i]`, by a slice: a gather would make XLA copy the whole state."""
    size, flat = len(matrices), matrices.reshape(-1, matrices.shape[-1])
    first = below * size if below > 0 else -below
    return jax.lax.slice_in_dim(
        flat, first, first + (size - abs(below) - 1) * (size + 1) + 1, size + 1
    )


def _coherences(states: Planes, below: int) -> Planes:
    """The elements `ρ[i + below, i]` that exist."""
    if are_kets(states):
        later, earlier = max(below, 0), max(-below, 0)
        size = len(states.real) - abs(below)
        return states[later : later + size] * states[earlier : earlier + size].conj()
    own = states.map(lambda plane: _diagonal(plane, below))
    if states.imag is not None:
        return own
    mirrored = _diagonal(states.real, -below)
    return Planes((own.real + mirrored) / 2, (own.real - mirrored) / 2)


def weight(states: Planes) -> Array:
    return sum_over(masses(states), 0)


def bands_of(operator: Banded) -> Bands:
    return dict(zip(operator.offsets, map(Planes.of, operator.bands), strict=True))


def mean(operator: AbstractOperator | Bands, states: Planes) -> Planes:
    """`tr(operator·ρ)` for each lane."""
    if isinstance(operator, Banded) and len(operator.offsets) <= _FEW_BANDS:
        operator = bands_of(operator)
    if isinstance(operator, dict):
        terms = []
        for offset, band in operator.items():
            met = _coherences(states, offset)
            weighted = band[max(0, -offset) :][: len(met.real), None] * met
            terms.append(weighted.map(lambda plane: sum_over(plane, 0)))
        return total(terms)
    array = to_array(states)
    if are_kets(states):
        return Planes.of((array.conj() * operator.apply(array)).sum(0))
    rows, columns, values = operator.entries
    return Planes.of((values[:, None] * array[columns, rows]).sum(0))


def scale(states: Planes, factors: Array) -> Planes:
    """Multiply the elements of each lane by a real factor."""
    return states * along(factors, states.part, states.part.ndim - 1)


def normalise(states: Planes) -> tuple[Planes, Array]:
    """Bring the weight to 1, and return its log. A forbidden state stays zero, with -inf."""
    whole = weight(states)
    safe = jnp.where(whole == 0, 1, whole)
    factors = jax.lax.rsqrt(safe) if are_kets(states) else 1 / safe
    return scale(states, factors), jnp.where(whole == 0, -jnp.inf, jnp.log(jnp.abs(safe)))


def log_weight(states: Planes) -> Array:
    """The log of the weight by which a probability is divided; 0 for a forbidden state."""
    whole = weight(states)
    return jnp.log(jnp.where(whole > 0, whole, 1))


def repaired(states: Planes) -> Planes:
    """Density matrices as `coordinates.repair` leaves them."""
    roots = jnp.sqrt(jnp.abs(masses(states)))
    diagonal = jnp.eye(len(roots), dtype=bool)[..., None]
    if states.imag is None:
        limits = 2**0.5 * roots[:, None], roots[None], diagonal
        return Planes(bounded_entry(states.real, _transposed(states.real), *limits))
    even = (states + states.conj().map(_transposed)) * 0.5
    limits = roots[:, None], roots[None], diagonal
    return Planes(
        bounded_entry(even.real, even.imag, *limits), bounded_entry(even.imag, even.real, *limits)
    )
