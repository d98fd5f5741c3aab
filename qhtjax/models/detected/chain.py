"""A detector's response and noise as one linear system, which the ideal currents drive."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.models.gaussian.building import beside, stationary
from qhtjax.models.gaussian.kalman_bucy import GaussianState
from qhtjax.models.gaussian.system import RANKS, LinearSystem, combine, value_at
from qhtjax.tracing import array_module, full_precision


class Settings(NamedTuple):
    """The arguments of `DetectedModel`, each with a first axis over the currents."""

    bandwidths: Any
    coloured_noise: Any
    noise_bandwidths: Any
    gain: Any
    white_noise: Any


class Chain(NamedTuple):
    """`dz = dynamics·z dt + intake·dY + noise`, seen as `output·z dt + direct·dY + noise`.

    The variables z have no unit and a size near 1.

    Attributes:
        noise: The covariance of z's own noise in unit time.
        floor: The strength of each output's white noise, with the shot noise that reaches it.
        response: The steady z for each unit of a constant signal.
        covariance: The steady one of z, with shot noise and no signal.
    """

    dynamics: Any
    intake: Any
    noise: Any
    output: Any
    direct: Any
    floor: Any
    response: Any
    covariance: Any

    @classmethod
    @full_precision
    def of(cls, settings: Settings, rate: Any) -> "Chain":
        """Each current has a variable for each pole of its response, then one for each colour.

        If it has neither, it gets an unseen one with this `rate`, so that no state is empty.
        """
        xp, dtype = array_module(settings), settings.gain.dtype
        poles, colours, widths, gain, white = map(xp.asarray, settings)
        if not poles.size + colours.size:
            colours, widths = (np.full((len(gain), 1), x, dtype) for x in (0, rate))
        (currents, length), rates = poles.shape, xp.concatenate([poles, widths], 1)
        places = np.arange(rates.shape[1])
        first, last, coloured = (
            np.asarray(mask, dtype)[None]
            for mask in ((places == 0) & (length > 0), places == length - 1, places >= length)
        )
        roots, fed = xp.sqrt(rates), np.tile((places > 0) & (places < length), currents)
        links = np.eye(rates.size, k=-1, dtype=dtype) * fed[:, None].astype(dtype)
        heights = gain[:, None] * last + xp.pad(xp.sqrt(colours), ((0, 0), (length, 0)))

        def by_current(values: Any) -> Any:
            return (np.eye(currents, dtype=dtype)[:, :, None] * values[None]).reshape(currents, -1)

        dynamics = links * xp.outer(roots, roots) - xp.diag(rates.ravel())
        intake, noise = by_current(first * roots).T, xp.diag((coloured * rates).ravel())
        direct = gain * int(length == 0)
        return cls(
            dynamics=dynamics,
            intake=intake,
            noise=noise,
            output=by_current(heights * roots),
            direct=xp.diag(direct),
            floor=direct**2 + white,
            response=by_current((1 - coloured) / roots).T,
            covariance=stationary(dynamics, noise + intake @ intake.T),
        )

    def after(self, ideal: LinearSystem) -> LinearSystem:
        """The system for `(x, z)`, whose currents are the outputs. Their noise is `floor`.

        Here z leaves out its steady response to a `_baseline`, which would cost it its digits.
        """
        fields, own = LinearSystem(*zip(ideal, RANKS, strict=True)), (self.intake, 2)
        direct, observation, correlation = (self.direct, 2), fields[2], fields[3]
        baseline = _baseline(ideal)
        rest = combine(_sum, fields.offset, (-baseline, 1)), 1
        steady = _times(_sum(_times(self.output, self.response), self.direct), baseline)
        return LinearSystem(
            combine(_dynamics, fields.dynamics, observation, own, (self.dynamics, 2)),
            combine(_process_noise, fields.process_noise, correlation, own, (self.noise, 2)),
            combine(_passed, direct, observation, (self.output, 2)),
            combine(_passed, direct, correlation, (_times(self.direct, self.intake.T), 2)),
            combine(_drive, fields.drive, rest, own),
            combine(_sum, (combine(_times, direct, rest), 1), (steady, 1)),
        )

    def start(self, ideal: LinearSystem, state: GaussianState, time: Any) -> GaussianState:
        """The state of `(x, z)`: settled on the signal at `time`, or on no signal for `None`."""
        (mean, covariance), size = state, len(self.dynamics)
        seen, shift = np.zeros((size, len(mean)), mean.dtype), np.zeros(size, mean.dtype)
        if time is not None:
            fields = (ideal.observation, 2), (ideal.offset, 1)
            seen, shift = (_times(self.response, value_at(*x, time, 0)) for x in fields)
        shift = _sum(shift, -_times(self.response, _baseline(ideal)))
        cross = _times(seen, covariance)
        own = _sum(_times(cross, seen.T), self.covariance)
        return GaussianState(
            beside(mean, _sum(_times(seen, mean), shift)), _blocks(covariance, cross.T, cross, own)
        )


def _baseline(ideal: LinearSystem) -> Any:
    """The first value of the offset, which for a function of time is taken as 0."""
    if callable(ideal.offset):
        return np.zeros(ideal.shape[0], np.float32)
    offset = array_module(ideal.offset).asarray(ideal.offset)
    return offset[0] if offset.ndim > 1 else offset


@full_precision
def _times(matrix: Any, other: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return matrix @ other


def _sum(first: Any, second: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return first + second


def _blocks(top_left: Any, top_right: Any, bottom_left: Any, bottom_right: Any) -> Any:
    return beside(beside(top_left, top_right).T, beside(bottom_left, bottom_right).T).T


def _dynamics(dynamics: Any, observation: Any, intake: Any, own: Any) -> Any:
    apart = np.zeros((len(dynamics), len(own)), jnp.float32)
    return _blocks(dynamics, apart, _times(intake, observation), own)


def _process_noise(noise: Any, correlation: Any, intake: Any, own: Any) -> Any:
    cross = _times(intake, correlation)
    return _blocks(noise, cross.T, cross, own + _times(intake, intake.T))


def _passed(direct: Any, ideal: Any, own: Any) -> Any:
    return beside(_times(direct, ideal), own)


def _drive(drive: Any, offset: Any, intake: Any) -> Any:
    return beside(drive, _times(intake, offset))
