"""A qubit's states on a great circle of its Bloch sphere."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle, FancyArrowPatch, Polygon

from qhtjax.models.modulated import as_array
from qhtjax.operators import sigma_x, sigma_y, sigma_z

_PAULI = {"x": sigma_x, "y": sigma_y, "z": sigma_z}
_GREY = "0.45"


def _coordinates(states: Any, plane: str, kets: bool) -> np.ndarray:
    """`(states, 2)`: the components along the two axes of `plane`."""
    if len(plane) != 2 or len(set(plane) & set(_PAULI)) != 2:
        raise ValueError(f'`plane` must be two of x, y and z, such as "xz", not {plane!r}.')
    states = np.asarray(as_array(states, "`kets`" if kets else "`states`"), complex)
    if states.shape[-1 if kets else -2 :] != ((2,) if kets else (2, 2)):
        wanted = "kets of the shape (..., 2)" if kets else "density matrices of shape (..., 2, 2)"
        raise ValueError(f"Expected a qubit's {wanted}, not the shape {states.shape}.")
    if kets:
        states = states[..., :, None] * states[..., None, :].conj()
    paulis = np.array([_PAULI[name] for name in plane])
    return np.einsum("kij,nji->nk", paulis, states.reshape(-1, 2, 2)).real


def _weighted(kets: Any, weights: Any, plane: str) -> tuple[np.ndarray, np.ndarray]:
    points, weights = _coordinates(kets, plane, True), np.asarray(weights, float)
    if weights.shape != (len(points),):
        raise ValueError(f"Give one probability for each of the {len(points)} kets.")
    return points, weights


def bloch_circle(axes: Axes, *, plane: str = "xz") -> None:
    """The unit circle and the two axes of `plane`, on which the other Bloch plots draw."""
    _coordinates(np.eye(2), plane, False)
    axes.add_patch(Circle((0, 0), 1, fill=False, color=_GREY, linewidth=1))
    for direction, name in zip(np.eye(2), plane, strict=True):
        axes.plot(*np.outer(direction, [-1, 1]), color="0.85", linewidth=0.8, zorder=0)
        axes.annotate(
            f"${name}$",
            tuple(0.9 * direction + 0.07 * direction[::-1]),
            color=_GREY,
            ha="center",
            va="center",
        )
    axes.update_datalim([(-1.1, -1.1), (1.1, 1.1)])
    axes.set_aspect("equal")
    axes.set_axis_off()


def bloch_states(states: Any, axes: Axes, *, plane: str = "xz", **style: Any) -> None:
    """One density matrix as a marker, or several as a path. `style` goes to `axes.plot`."""
    points = _coordinates(states, plane, False)
    style = ({"marker": "o", "linestyle": ""} if len(points) == 1 else {}) | style
    axes.plot(*points.T, **style)


def bloch_ensemble(
    kets: Any, axes: Axes, *, rates: Any = None, labels: Any = None, plane: str = "xz"
) -> None:
    """Pure states, the region of their mixtures, and an arrow for each of `rates[from, to]`."""
    points = _coordinates(kets, plane, True)
    around = np.argsort(np.arctan2(*(points - points.mean(0)).T))
    axes.add_patch(Polygon(points[around], color="0.92", zorder=-1))
    axes.plot(*points.T, "o", color="black", markersize=6)
    if rates is not None:
        rates = np.asarray(rates, float)
        if rates.shape != (len(points),) * 2:
            raise ValueError(f"`rates` must have the shape {(len(points),) * 2}.")
        rates = rates * (1 - np.eye(len(points)))
        for source, target in np.argwhere(rates > 1e-6 * rates.max()):
            style: Any = {"arrowstyle": "-|>", "mutation_scale": 13, "shrinkA": 5, "shrinkB": 5}
            axes.add_patch(FancyArrowPatch(points[source], points[target], color="black", **style))
    for point, label in zip(points, () if labels is None else labels, strict=labels is not None):
        side = "left" if point[0] > 0.3 else "right" if point[0] < -0.3 else "center"
        axes.annotate(label, 1.12 * point, ha=side, va="center", annotation_clip=False)


def bloch_bars(
    kets: Any,
    probabilities: Any,
    axes: Axes,
    *,
    height: float = 0.6,
    plane: str = "xz",
    **style: Any,
) -> None:
    """A bar outwards from each pure state, of `height` for a probability of 1."""
    points, probabilities = _weighted(kets, probabilities, plane)
    ends = np.stack([points, points * (1 + height * probabilities[:, None]), points * np.nan], 1)
    style = {"linewidth": 7, "solid_capstyle": "butt", **style}
    axes.plot(*ends.reshape(-1, 2).T, **style)


def bloch_density(
    kets: Any,
    probabilities: Any,
    axes: Axes,
    *,
    height: float = 0.6,
    plane: str = "xz",
    **style: Any,
) -> None:
    """The probabilities of kets evenly spaced around the circle, at `height` for 1 a radian."""
    points, probabilities = _weighted(kets, probabilities, plane)
    density = np.maximum(probabilities, 0) * len(points) / (2 * np.pi)
    inner, outer = (
        np.concatenate([x, x[:1]]) for x in (points, points * (1 + height * density[:, None]))
    )
    (line,) = axes.plot(*outer.T, **style)
    axes.fill(*np.concatenate([outer, inner[::-1]]).T, color=line.get_color(), alpha=0.25, lw=0)
