"""A hidden diffusion, filtered on a grid."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from qhtjax.models.classical.axis import Axis
from qhtjax.models.classical.base import AbstractClassicalModel
from qhtjax.models.classical.functions import as_field, on_points
from qhtjax.models.classical.process import Process, rates_status
from qhtjax.models.quantum.equation import INPUT_TOLERANCE
from qhtjax.solvers.classical.emission import Emission
from qhtjax.solvers.classical.fokker_planck import FokkerPlanck
from qhtjax.status import Status, enforce, flag, worst
from qhtjax.tracing import array_module, is_concrete

MOST_CELLS = 2**24


class DiffusionModel(AbstractClassicalModel):
    """A hidden diffusion x, seen through `dY = observation(x) dt + dW` or through clicks.

    It moves by `dx = drift(x) dt + noise`, where the noise has the covariance `diffusion(x) dt`.
    The filter is the Duncan-Mortensen-Zakai equation, in one to three dimensions. Each function
    gets one x: a number if `grid` is one `Axis`, and a vector if it is a list. It must be
    traceable by JAX, and may be a constant instead.

    Args:
        drift: The Itô drift, of the shape of x.
        diffusion: A number, a variance for each dimension, or a matrix.
        observation: The signal of one current, or a vector with one for each.
        click_rates: The rate of one counter, or a vector with one for each.
        initial: A density up to a factor, or the probabilities of the cells.

    >>> import jax.numpy as jnp, qhtjax as qht
    >>> wells = DiffusionModel(
    ...     drift=lambda x: x - x**3, diffusion=0.5, observation=lambda x: 2 * x,
    ...     initial=lambda x: jnp.exp(-2 * x**2), grid=qht.Axis(-3, 3, 60),
    ... )
    >>> qht.filter(wells, qht.Record(dt=0.1, increments=[0.3, 0.4])).states.shape
    (3, 60)
    """

    velocity: Any
    noise: Any
    observation: Any
    click_rates: Any
    initial: Any
    grid: Axis | tuple[Axis, ...] = eqx.field(static=True)
    sizes: tuple[int, int] = eqx.field(static=True)

    def __init__(
        self,
        *,
        drift: Any,
        diffusion: Any,
        observation: Any = None,
        click_rates: Any = None,
        initial: Any,
        grid: Axis | Sequence[Axis],
    ) -> None:
        self.grid = tuple(grid) if isinstance(grid, Sequence) else grid
        self._check_grid()
        self.velocity, self.noise = as_field(drift, "`drift`"), as_field(diffusion, "`diffusion`")
        self.observation = as_field(observation, "`observation`")
        self.click_rates = as_field(click_rates, "`click_rates`")
        self.initial = as_field(initial, "`initial`")
        process = self.process()
        self.sizes = process.emission.signals.shape[1], process.emission.means.shape[1]
        if is_concrete(process.status):
            enforce(None, process.status)

    def _check_grid(self) -> None:
        if not (1 <= len(self.axes) <= 3 and all(isinstance(x, Axis) for x in self.axes)):
            raise ValueError("`grid` must be a `qht.Axis`, or a list of one to three.")
        if (cells := math.prod(self.shape)) > MOST_CELLS:
            raise ValueError(f"The grid has {cells:,} cells, and the limit is {MOST_CELLS:,}.")

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.grid if isinstance(self.grid, tuple) else (self.grid,)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.points for axis in self.axes)

    @property
    def points(self) -> np.ndarray:
        """The x of each cell: `shape` numbers for one `Axis`, or `(*shape, dimensions)`."""
        points = self._mesh(lambda axis: axis.centres)
        return points if isinstance(self.grid, tuple) else points[..., 0]

    @property
    def volumes(self) -> np.ndarray:
        """Of the cells. A state divided by them is a density."""
        return self._mesh(lambda axis: axis.widths).prod(-1)

    @property
    def channel_kinds(self) -> tuple[str, ...]:
        return ("current",) * self.sizes[0] + ("counts",) * self.sizes[1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jax.dtypes.canonicalize_dtype(float))

    def _mesh(self, values: Callable[[Axis], Any]) -> np.ndarray:
        return np.stack(np.meshgrid(*map(values, self.axes), indexing="ij"), -1)

    def process(self) -> Process:
        evaluate = functools.partial(on_points, points=self.points, shape=self.shape)
        motion, valid = self._motion(evaluate)
        signals = _channels(evaluate, self.observation, "`observation`", self.shape)
        clicks = _channels(evaluate, self.click_rates, "`click_rates`", self.shape)
        initial, distributed = self._probabilities(evaluate)
        status = worst(rates_status(clicks, (signals, motion)), valid, distributed)
        rim = self._mesh(lambda axis: axis.rim).any(-1).ravel()
        emission = Emission(signals, clicks)
        return Process(motion, emission, initial, rim if rim.any() else None, status, self.shape)

    def _motion(self, evaluate: Callable) -> tuple[FokkerPlanck, Any]:
        """The process in units of cells, by Itô's rule, and its `Status`."""
        size, widths = len(self.axes), self._mesh(lambda axis: axis.widths)
        drift, noise = evaluate(self.velocity, "`drift`"), evaluate(self.noise, "`diffusion`")
        extra = drift.shape[size:], noise.shape[size:]
        if extra[0] != (size,) and (extra[0] or size > 1 and callable(self.velocity)):
            raise ValueError(f"`drift` must give {size} number(s), not the shape {extra[0]}.")
        if extra[1] not in ((), (size,), (size, size)):
            raise ValueError(
                f"`diffusion` must give a number, {size} variance(s) or a {size}×{size} matrix, "
                f"not the shape {extra[1]}."
            )
        xp = array_module(drift, noise)
        widths, covariance = xp.asarray(widths, drift.dtype), None
        if len(extra[1]) == 2:
            outside = noise * (1 - np.eye(size, dtype=noise.dtype))[(None,) * size]
            if size > 1 and not (is_concrete(outside) and not outside.any()):
                covariance = outside / widths[..., :, None] / widths[..., None, :]
            noise = xp.diagonal(noise, axis1=-2, axis2=-1)
        variance = noise.reshape(*self.shape, -1) / widths / widths
        widening = xp.asarray(self._mesh(lambda x: x.widening / x.widths), drift.dtype)
        drift = drift.reshape(*self.shape, -1) / widths - variance * widening / 2
        motion = FokkerPlanck(
            xp.moveaxis(drift, -1, 0),
            xp.moveaxis(variance, -1, 0),
            None if covariance is None else xp.moveaxis(covariance, (-2, -1), (0, 1)),
            tuple(axis.periodic for axis in self.axes),
        )
        return motion, _noise_status(variance, covariance)

    def _probabilities(self, evaluate: Callable) -> tuple[Any, Any]:
        if callable(self.initial):
            density = evaluate(self.initial, "`initial`")
            if density.shape != self.shape:
                raise ValueError("`initial` must give one number, the density at x.")
            weights = density * (self.volumes / self.volumes.max()).astype(density.dtype)
        elif self.initial.shape == self.shape:
            weights = self.initial
        else:
            raise ValueError(
                f"`initial` must be a density function or an array of the shape {self.shape}. For "
                "a known start, give a narrow Gaussian that spans a few cells."
            )
        xp = array_module(weights)
        weights = xp.asarray(weights).ravel()
        total = weights.sum()
        valid = (weights >= 0).all() & (total > 0) & xp.isfinite(total)
        return weights / xp.where(valid, total, 1), flag(Status.BAD_DISTRIBUTION, ~valid)


def _channels(evaluate: Callable, field: Any, name: str, shape: tuple[int, ...]) -> Any:
    """`(cells, channels)` values."""
    if field is None:
        return np.zeros((math.prod(shape), 0))
    values = evaluate(field, name)
    if values.ndim > len(shape) + 1:
        raise ValueError(f"{name} must give a number, or a vector with one for each channel.")
    return values.reshape(math.prod(shape), -1)


def _noise_status(variance: Any, covariance: Any) -> Any:
    valid = (variance >= 0).all()
    if covariance is not None:
        xp = array_module(variance, covariance)
        variance, covariance = (
            (variance, covariance) if xp is np else jax.lax.stop_gradient((variance, covariance))
        )
        scales = xp.sqrt(abs(variance[..., :, None])) * xp.sqrt(abs(variance[..., None, :]))
        valid &= ((scales > 0) | (covariance == 0)).all()
        correlation = xp.nan_to_num(covariance / xp.where(scales > 0, scales, 1))
        valid &= (abs(correlation - correlation.mT) <= INPUT_TOLERANCE).all()
        valid &= (xp.linalg.eigvalsh(correlation) >= -1 - INPUT_TOLERANCE).all()
    return flag(Status.BAD_DIFFUSION, ~valid)
