"""The matrices of a linear Gaussian system, as its user gave them and at any instant."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.models.modulated import AbstractOperatorSum, as_array, terms
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module

TOLERANCE = 1e-5  # relative; lets through what was rounded to float32


class LinearSystem(NamedTuple):
    """`dx = (A x + b) dt + dw` and `dY = (C x + c) dt + dW`.

    The noises have `dw dwᵀ = D dt`, `dW dWᵀ = dt` and `dW dwᵀ = Γ dt`. In a model, each field is
    an array, an array with a first axis over bins, or a function of time.
    """

    dynamics: Any  # A, (n, n)
    process_noise: Any  # D, (n, n)
    observation: Any  # C, (k, n)
    noise_correlation: Any  # Γ, (k, n)
    drive: Any  # b, (n,)
    offset: Any  # c, (k,)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of currents and of variables."""
        return example(self.observation, 2).shape

    @property
    def varies(self) -> bool:
        return self.has_functions or bool(self.array_lengths)

    @property
    def has_functions(self) -> bool:
        return any(map(callable, self))

    @property
    def array_lengths(self) -> set[int]:
        """The lengths of the fields that are arrays over bins."""
        fields = zip(self, RANKS, strict=True)
        return {len(x) for x, rank in fields if not callable(x) and x.ndim > rank}

    def at(self, time: Any, dtype: Any, bin: Any = None) -> "LinearSystem":
        """The plain arrays at `time`, which lies in `bin`."""
        values = (value_at(x, rank, time, bin) for x, rank in zip(self, RANKS, strict=True))
        return LinearSystem(*(jnp.asarray(value).astype(dtype) for value in values))

    def in_units(self, scales: Any) -> "LinearSystem":
        """The system for the state `x/scales`, which keeps SI units within float32's range."""
        across, down = scales[None, :], scales[:, None]
        factors = across / down, 1 / (across * down), across, 1 / across, 1 / scales, None
        return LinearSystem(
            *(
                x if factor is None else combine(_times, (x, rank), (factor, factor.ndim))
                for x, rank, factor in zip(self, RANKS, factors, strict=True)
            )
        )


RANKS = 2, 2, 2, 2, 1, 1


def _times(value: Any, factor: Any) -> Any:
    return value * factor.astype(value.dtype)


def value_at(value: Any, rank: int, time: Any, bin: Any) -> Any:
    """The value at `time`, which lies in `bin`, of a field whose plain form has `rank` axes."""
    if callable(value):
        result = jnp.asarray(value(time))
        return result.reshape((1,) * (rank - result.ndim) + result.shape)
    if value.ndim == rank:
        return value
    if bin is None:
        raise ValueError("There are no bins here: give time-dependent matrices as functions.")
    return jnp.asarray(value)[jnp.minimum(bin, len(value) - 1)]


class Combined(eqx.Module):
    function: Callable
    values: tuple[Any, ...]
    ranks: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, time: Any) -> Any:
        fields = zip(self.values, self.ranks, strict=True)
        return self.function(*(value_at(value, rank, time, None) for value, rank in fields))


def combine(function: Callable, *fields: tuple[Any, int]) -> Any:
    """`function` of some `(value, rank)` fields: constant, over bins or of time, as they are."""
    values, ranks = zip(*fields, strict=True)
    binned = [not callable(value) and value.ndim > rank for value, rank in fields]
    if any(map(callable, values)):
        if any(binned):
            raise ValueError("These terms cannot mix arrays over bins with functions of time.")
        return Combined(function, values, ranks)
    if not any(binned):
        return function(*map(array_module(values).asarray, values))
    if len({len(value) for value, over in zip(values, binned, strict=True) if over}) > 1:
        raise ValueError("Arrays over bins must all have one value for each bin.")
    return jax.vmap(function, [0 if over else None for over in binned])(*values)


def as_field(value: Any, rank: int, name: str) -> Any:
    """A real array of `rank` axes, one with a first axis over bins, or a function of time."""
    if isinstance(value, AbstractOperatorSum):
        fields = [field for t in terms(value) for field in ((t.coefficient, 0), (t.operator, 2))]
        value = combine(_sum_of_products, *fields)
    if not callable(value):
        value = as_array(value, name)
        value = value.reshape((1,) * (rank - value.ndim) + value.shape)
        if value.ndim > rank + 1:
            raise ValueError(f"{name} has too many axes. For a batch of models, use `jax.vmap`.")
    if jnp.issubdtype(example(value, rank, name).dtype, jnp.complexfloating):
        raise ValueError(f"{name} must be real.")
    return value


def _sum_of_products(*factors: Any) -> Any:
    return sum(a * b for a, b in zip(factors[::2], factors[1::2], strict=True))


def example(value: Any, rank: int, name: str = "A matrix") -> jax.ShapeDtypeStruct:
    """The shape and type of a field at one instant."""
    if not callable(value):
        return jax.ShapeDtypeStruct(value.shape[value.ndim - rank :], value.dtype)
    try:
        return jax.eval_shape(functools.partial(value_at, value, rank, bin=None), 0.0)
    except TypeError as error:
        raise ValueError(f"{name} must be a function of time written with `jax.numpy`.") from error


def is_covariance(matrix: Any) -> Any:
    """Whether `matrix` is Hermitian and positive semidefinite, whatever the unit of each row."""
    xp = array_module(matrix)
    matrix = np.asarray(matrix) if xp is np else jax.lax.stop_gradient(matrix)
    variances = xp.diagonal(matrix).real
    roots = xp.sqrt(xp.where(variances > 0, variances, 1)).astype(matrix.dtype)
    unit = xp.nan_to_num(matrix / roots[:, None] / roots[None, :], nan=-1, posinf=-1, neginf=-1)
    silent = xp.where((variances > 0)[:, None], True, matrix == 0).all()
    hermitian = (abs(unit - unit.conj().T) <= TOLERANCE).all()
    return silent & hermitian & (xp.linalg.eigvalsh(unit)[0] >= -TOLERANCE)


def white_noise(floor: Any, currents: int, dtype: Any) -> Any:
    """The covariance of the currents' noise, whose strengths are 1 unless `floor` gives them."""
    if floor is None:
        return np.eye(currents, dtype=dtype)
    return array_module(floor).diag(floor).astype(dtype)


def system_status(system: LinearSystem, floor: Any = None) -> Any:
    """Whether the matrices at one instant describe a random process."""
    xp = array_module(system, floor)
    system = jax.tree.map(xp.asarray, system)
    noise, correlation = system.process_noise, system.noise_correlation
    unit = white_noise(floor, len(correlation), correlation.dtype)
    joint = xp.block([[noise, correlation.T], [correlation, unit]])
    finite = xp.stack([xp.isfinite(field).all() for field in system]).all()
    return worst(flag(Status.NOT_FINITE, ~finite), flag(Status.BAD_NOISE, ~is_covariance(joint)))


def start_status(mean: Any, covariance: Any) -> Any:
    finite = array_module(mean).isfinite(mean).all()
    return worst(
        flag(Status.NOT_FINITE, ~finite), flag(Status.BAD_COVARIANCE, ~is_covariance(covariance))
    )


def natural_scales(system: LinearSystem, mean: Any, covariance: Any, time: float) -> Any:
    """A power of two near the size of each variable after about `time`, from constant fields."""
    constant = [0 * covariance if callable(x) else x for x in system[:2]]
    xp = array_module(constant, mean, covariance)
    values: Any = *constant, mean, covariance
    values = jax.lax.stop_gradient(values) if xp is jnp else [np.asarray(x, float) for x in values]
    rates, noise = (abs(x).reshape(-1, *covariance.shape).max(0) for x in values[:2])
    sizes = xp.sqrt(abs(xp.diagonal(values[3])) + xp.diagonal(noise) * time)
    sizes = xp.where(sizes > 0, sizes, abs(values[2]))
    for _ in range(min(len(mean), 8)):  # a variable that starts at rest takes its size from others
        sizes = xp.where(sizes > 0, sizes, (rates * sizes[None]).max(1) * time)
    exponents = xp.frexp(xp.where(sizes > 0, sizes, 1))[1]
    return xp.ldexp(xp.ones_like(sizes), exponents)


def in_natural_units(system: LinearSystem, mean: Any, covariance: Any, time: Any) -> tuple:
    """These three for variables divided by their `natural_scales`, and then those scales."""
    scales = natural_scales(system, mean, covariance, time)
    xp = array_module(scales, mean, covariance)
    mean, covariance = (xp.asarray(x, scales.dtype) for x in (mean, covariance))
    return (
        system.in_units(scales),
        mean / scales,
        covariance / scales[:, None] / scales[None],
        scales,
    )
