"""From an instrument's raw values to currents of unit noise."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from qhtjax.records.missing import unmasked
from qhtjax.records.noise import white_floor, whitening
from qhtjax.records.record import Record, grouped
from qhtjax.status import python_number
from qhtjax.tracing import array_module, as_inexact, full_precision, is_concrete


class Calibration(eqx.Module):
    """How an instrument reports a signal: `raw = offset + gain·exp(i·rotation)·(signal + noise)`.

    A complex channel is two currents, I and then Q. Any field may be traced, in order to fit it.

    Args:
        gain: Raw units for a unit of signal: a number, or one for each current.
        offset: The raw value at zero signal: a number, or one for each channel or current.
        rotation: In radians, for all IQ pairs or for each. Real channels pair up in order.
        noise: The two-sided spectral density of the white noise, in units of the signal: a
            number, one for each current, or a matrix. A sample has the covariance `noise/dt`.

    >>> scope = Calibration(gain=800, offset=16, noise=0.25)
    >>> scope.record(dt=0.5, samples=[816, 16, -384]).increments.ravel().tolist()
    [1.0, 0.0, -0.5]
    """

    gain: Array
    offset: Array
    rotation: Array | None
    noise: Array

    def __init__(
        self, *, gain: Any = 1.0, offset: Any = 0.0, rotation: Any = None, noise: Any = 1.0
    ) -> None:
        self.gain, self.offset = _numbers(gain, "`gain`"), _numbers(offset, "`offset`")
        self.rotation = None if rotation is None else _numbers(rotation, "`rotation`")
        self.noise = _numbers(noise, "`noise`")

    def __check_init__(self) -> None:
        for name in ("gain", "offset", "rotation", "noise"):
            value = getattr(self, name)
            if value is not None and is_concrete(value) and not np.isfinite(value).all():
                raise ValueError(f"`{name}` must be finite.")
        if any(map(np.iscomplexobj, jax.tree.leaves((self.gain, self.rotation)))):
            raise ValueError("`gain` and `rotation` must be real. A gain's phase is `rotation`.")
        if is_concrete(self.gain) and not self.gain.all():
            raise ValueError("`gain` must not be 0.")
        whitening(self.noise, len(self.noise) if self.noise.ndim else 1, "`noise`")

    @classmethod
    def estimate(
        cls, *references: Any, dt: float, signals: Any = None, band: Any = None
    ) -> "Calibration":
        """The calibration that one or two `references` of raw samples show.

        One, taken at zero signal, gives the offset and the noise, with a gain of 1. Two, taken at
        the two known `signals`, also give the gain and, if they or the signals are complex, the
        rotation. The noise is the white floor of their spectrum, below any peaks and drift. A
        spectrum with no such floor is refused.

        Args:
            band: The lowest and highest frequency, in cycles per unit of time, in which to seek
                the floor. By default, all up to `1/(2·dt)`.

        >>> volts = np.random.default_rng(0).normal(1.5, 0.1, 10_000)
        >>> scope = Calibration.estimate(volts, dt=1e-6)
        >>> print(f"{scope.offset[0]:.2f} {scope.noise[0, 0]:.1e}")
        1.50 1.0e-08
        """
        dt = python_number(dt, "dt")
        if len(references) != (1 if signals is None else 2):
            raise ValueError("Give one reference at zero signal, or two and their `signals`.")
        if not is_concrete(references, signals):
            raise ValueError("`estimate` needs plain arrays: call it outside `jit` and `grad`.")
        means, floors, sizes = zip(*(_survey(each, dt, band) for each in references), strict=True)
        if means[0].shape != means[-1].shape:
            raise ValueError("The two references must have the same channels.")
        floor = np.average(floors, axis=0, weights=sizes)
        if signals is None:
            return cls(offset=means[0], noise=floor * dt)
        signals = _numbers(signals, "`signals`")
        paired = any(map(np.iscomplexobj, (*references, signals)))
        errors = np.sqrt(floor.diagonal() * (1 / sizes[0] + 1 / sizes[1]))
        gain, offset, rotation = _through(np.array(means), errors, signals, paired)
        back = cls(gain=gain, rotation=rotation)._matrix(len(offset))
        noise = back @ floor @ back.T * dt
        return cls(gain=gain, offset=offset, rotation=rotation, noise=(noise + noise.T) / 2)

    def record(
        self, *, dt: float, samples: Any = None, increments: Any = None, **rest: Any
    ) -> Record:
        """The record of raw `samples`, or of raw `increments`, which are samples times `dt`.

        They have the shape `(bins,)` or `(..., bins, channels)`. The `rest` go to `Record`.
        """
        dt = python_number(dt, "dt")
        if (samples is None) == (increments is None):
            raise ValueError("Give either `samples` or `increments`.")
        name, weights = (
            ("`samples`", (1.0, dt)) if increments is None else ("`increments`", (dt, 1.0))
        )
        raw = _table(samples if increments is None else increments, name)
        values = self._convert(
            raw, *weights, gaps=rest.get("gaps") is not None or "lengths" in rest
        )
        return Record(dt=dt, increments=values, **rest)

    def signals(self, levels: Any) -> Array:
        """The currents that a model must predict at these raw `levels`, as `(levels, currents)`."""
        return self._convert(_table(levels, "`levels`"), 1.0, 1.0)

    def log_density(self, record: Record) -> Array:
        """The log-density of the raw samples behind `record`, had they been noise alone.

        It holds the log-Jacobian of the calibration. Add it to `log_likelihood`, which is relative
        to white noise, whenever calibrations are fitted or compared.
        """
        if record.increments is None:
            raise ValueError("Only currents are calibrated, and this record has none.")
        currents, xp = record.channels[0], array_module(self, record)
        white = whitening(self.noise, currents, "`noise`")
        logs = xp.log(white.diagonal()), -xp.log(abs(_each(self.gain, currents, "`gain`")))
        with jax.numpy_dtype_promotion("standard"):
            jacobian = (logs[0] + logs[1]).sum() + currents * math.log(
                record.dt / (2 * math.pi)
            ) / 2
            units = xp.asarray(record.increments) / math.sqrt(record.dt)
            bins = record.bins if (observed := record.observed) is None else observed.sum(-1)
            return bins * jacobian - (units**2).sum((-2, -1)) / 2

    @full_precision
    def _convert(self, raw: Any, weight: float, scale: float, gaps: bool = False) -> Any:
        """`scale·matrix·(raw - weight·offset)`, in float64 for as long as values are concrete."""
        offset, paired, raw = self.offset, np.iscomplexobj(raw), _currents(raw)
        if np.iscomplexobj(offset) or (paired and offset.size != raw.shape[-1]):
            offset = _currents(_each(offset, raw.shape[-1] // 2, "`offset`") + 0j)
        offset = weight * _each(offset, raw.shape[-1], "`offset`")
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            if is_concrete(raw) and not is_concrete(offset):
                # Only what is left of a large offset is rounded to the precision of JAX.
                near = np.nan_to_num(np.fmax.reduce(raw.reshape(-1, raw.shape[-1]), initial=np.nan))
                near = near.astype(offset.dtype)
                raw, offset = raw - near, offset - near
            centred, matrix = raw - offset, scale * self._matrix(raw.shape[-1]).T
            if not gaps:
                return centred @ matrix
            xp = array_module(centred, matrix)  # what a gap holds must not reach a derivative
            valid = xp.isfinite(centred).all(-1, keepdims=True)
            return xp.where(valid, xp.where(valid, centred, 0) @ matrix, centred)

    def _matrix(self, currents: int) -> Any:
        """What takes raw values less their offset to currents."""
        matrix = whitening(self.noise, currents, "`noise`")
        if self.rotation is not None:
            if currents % 2:
                raise ValueError("A `rotation` needs complex values, or pairs of channels I and Q.")
            xp, angles = (
                array_module(self.rotation),
                _each(self.rotation, currents // 2, "`rotation`"),
            )
            cos, sin = xp.diag(xp.cos(angles)), xp.diag(xp.sin(angles))
            matrix = matrix @ (
                xp.kron(cos, np.eye(2)) + xp.kron(sin, np.array([[0.0, 1], [-1, 0]]))
            )
        gain = _each(self.gain, currents, "`gain`")
        size = gain if is_concrete(gain) else jax.lax.stop_gradient(gain)  # gain² may underflow
        return matrix / size[None] / (gain / size)[None]


def rebin(samples: Any, factor: int, *, drop_remainder: bool = False) -> Any:
    """Average every `factor` neighbouring raw samples. For a record, see `Record.rebin`.

    >>> rebin([1, 2, 4, 4, 9], 2, drop_remainder=True).ravel().tolist()
    [1.5, 4.0]
    """
    return grouped(_table(samples, "`samples`"), factor, drop_remainder).mean(-2)


def _numbers(value: Any, name: str) -> Any:
    """Floating-point numbers, which are in double precision and on the host unless traced."""
    value = unmasked(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iufc":
        return value.astype(np.result_type(value, np.float64))
    value = as_inexact(value, name)
    return _numbers(np.asarray(value), name) if is_concrete(value) else value


def _table(values: Any, name: str) -> Any:
    values = _numbers(values, name)
    if not values.ndim or not values.size:
        raise ValueError(f"{name} must hold values, with the shape (n,) or (..., n, channels).")
    return values[:, None] if values.ndim == 1 else values


def _currents(values: Any) -> Any:
    """Each complex channel as two real ones."""
    if not np.iscomplexobj(values):
        return values
    pairs = array_module(values).stack([values.real, values.imag], -1)
    return pairs.reshape(*values.shape[:-1], 2 * values.shape[-1])


def _each(values: Any, count: int, name: str) -> Any:
    if values.shape not in ((), (count,)):
        raise ValueError(
            f"{name} must be a number or hold {count}, but has the shape {values.shape}. Raw "
            "values have the shape (..., bins, channels)."
        )
    return array_module(values).broadcast_to(values, (count,))


def _survey(reference: Any, dt: float, band: Any) -> tuple[np.ndarray, np.ndarray, int]:
    """The mean of a reference, the covariance of its white noise, and its number of samples."""
    raw = _currents(_table(reference, "A reference"))
    raw = raw.reshape(-1, *raw.shape[-2:])
    if not np.isfinite(raw).all():
        raise ValueError("A reference holds NaN or infinity. Use a stretch that has none.")
    if raw.shape[-1] > raw.shape[-2]:
        raise ValueError(
            "A reference has more channels than bins. Its shape is (..., bins, channels)."
        )
    if not np.ptp(raw, axis=(0, 1)).all():
        raise ValueError("A channel of a reference is constant, so it shows no noise.")
    mean = raw[0, 0] + (raw - raw[0, 0]).mean((0, 1))
    return mean, white_floor(raw - mean, dt, band), raw[..., 0].size


def _through(
    means: np.ndarray, errors: np.ndarray, signals: np.ndarray, paired: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The gain, offset and rotation that take two `signals` to two `means`."""
    if paired:
        if means.shape[-1] % 2:
            raise ValueError("Complex `signals` need complex references, or pairs of I and Q.")
        means, errors = means.view(complex), abs(errors.view(complex))
    if signals.shape not in ((2,), means.shape) or not np.all(signals[1] != signals[0]):
        raise ValueError("`signals` must be two different numbers, or two for each channel.")
    if (abs(means[1] - means[0]) < 5 * errors).any():
        raise ValueError(
            "The references differ by less than 5 standard errors in a channel, so they do not "
            "show its gain. Use longer ones, or signals that lie further apart."
        )
    gain = (means[1] - means[0]) / (signals[1] - signals[0])
    offset = _currents(means[0] - gain * signals[0])
    return (abs(gain).repeat(2), offset, np.angle(gain)) if paired else (gain, offset, None)
