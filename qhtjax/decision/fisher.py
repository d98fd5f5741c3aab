"""How much one record tells about the parameters of its model."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from qhtjax.decision.chernoff import log_moment
from qhtjax.decision.sampling_options import check_sampling
from qhtjax.engine.chunks import progress_bar
from qhtjax.inference.fitting.cases import check_build, in_double_precision
from qhtjax.inference.fitting.likelihood import REFUSALS, Likelihood
from qhtjax.inference.fitting.parameters import Layout
from qhtjax.inference.fitting.surface import find_step, first_guess
from qhtjax.inference.simulation import simulate
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.interface import Clock

_CHUNK, _CHUNK_BINS = 4096, 2**23  # the most records, and the most bins, held at once
_SHRINK = 1e-2  # of the steps of a fit, so that a one-sided difference at a bound is as good
_SINGULAR = 1e-8
_UNLIKELY = 6.0  # standard errors of a mean score
_NO_SCORE = 1e-8  # nats over a step, which may be only rounding


class FisherInformation(eqx.Module):
    """The result of `fisher_information`, for one record.

    Attributes:
        value: The matrix over the real numbers in the parameters, which `names` lists.
        standard_error: Of each of its entries; 0 if it is exact.
        least_errors: The Cramér-Rao bound on the standard error of each parameter when all are
            unknown, as a pytree like the parameters. It is infinite where the record fixes none.
            N records divide it by √N.
    """

    value: np.ndarray
    standard_error: np.ndarray
    least_errors: Any
    names: tuple[str, ...] = eqx.field(static=True)


def fisher_information(
    build: Callable[[Any], Any],
    parameters: Any,
    *,
    duration: float,
    key: Any = None,
    dt: float | None = None,
    trajectories: int | None = None,
    solver: Any = None,
    progress: bool = True,
) -> FisherInformation:
    """`E[∂ᵢ ln L · ∂ⱼ ln L]` for the records of `build(parameters)`. It runs on the host.

    With `key` and `trajectories` it is the mean over simulated records: in bins of `dt` or, with
    no `dt`, as time tags. Without them it is exact, for a Gaussian model and a continuous record.

    >>> import jax, qhtjax as qht
    >>> def source(rate):
    ...     return qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[rate])
    >>> sampling = {"key": jax.random.key(0), "dt": 0.25, "trajectories": 4000}
    >>> result = qht.fisher_information(source, 4.0, duration=1, **sampling)
    >>> print(f"{result.least_errors:.1f}")  # √(rate/duration)
    2.0
    """
    check_build(build)
    layout = Layout(parameters)
    with jax.enable_x64(True):
        model = in_double_precision(build(layout.tree(layout.vector)))
        if key is not None or trajectories is not None:
            count = check_sampling(key, trajectories, 0.95)
            options = {"key": key, "dt": dt, "duration": duration, "solver": solver}
            value, error = _sampled(build, layout, model, count, progress, options)
        elif isinstance(model, GaussianModel) and dt is None:
            value = _exact(build, layout, model, duration)
            error = np.zeros_like(value)
        else:
            raise ValueError(
                "Give `key` and `trajectories`. The information is exact only for a "
                "`GaussianModel` and no `dt`."
            )
    least = layout.tree(_least_errors(value))
    return FisherInformation(value, error, least, tuple(layout.names))


def _sampled(
    build: Callable, layout: Layout, model: Any, count: int, progress: bool, options: dict
) -> tuple[np.ndarray, np.ndarray]:
    if count < (least := 10 * len(layout.vector)):
        raise ValueError(f"Give at least {least} `trajectories`, which is 10 for each parameter.")
    bins = int(Clock.covering(options["duration"], options["dt"]).bins) if options["dt"] else 1
    chunks = -(-count // max(min(_CHUNK, _CHUNK_BINS // bins), 1))
    size, steps, sums = -(-count // chunks), None, np.zeros((2, *layout.vector.shape * 2))
    totals = np.zeros(len(layout.vector))
    with progress_bar(count, progress) as bar:
        for first in range(0, count, size):
            drawn = simulate(
                model, trajectories=size, first_trajectory=first, progress=False, **options
            )
            likelihood = Likelihood(build, layout, [drawn.record], options["solver"])
            likelihood.size_solver(layout.vector, ())
            changes = _changes(likelihood.members, layout)
            if steps is None:
                steps = _steps(lambda move: np.mean(np.square(changes(move))), layout)  # noqa: B023
            ends = [changes(move) for move in np.diag(steps)]
            scores = np.array([each.mean(0)[: count - first] for each in ends])  # times the steps
            sums += scores @ scores.T, scores**2 @ scores.T**2
            totals += scores.sum(1)
            bar.update(scores.shape[1])
    assert steps is not None
    mean, squares = sums / count
    _check_scores(totals / count, mean.diagonal(), count, layout)
    error = np.sqrt((squares - mean**2).clip(0) / (count - 1))
    return mean / np.outer(steps, steps), error / np.outer(steps, steps)


def _check_scores(means: np.ndarray, squares: np.ndarray, count: int, layout: Layout) -> None:
    """A score has the mean 0, unless the records that would balance it were never drawn."""
    share = np.clip(_UNLIKELY**2 / count, 0.01, 0.95)
    if (lopsided := (means**2 > share * squares) & (squares > _NO_SCORE**2)).any():
        raise ValueError(
            f"Most of the information about `{layout.names[lopsided.argmax()]}` lies in events "
            f"that {count:,} records do not show. Give more `trajectories`. If its value forbids "
            "those events, as a rate of 0 does, the information is infinite: leave it out."
        )


def _exact(build: Callable, layout: Layout, model: Any, duration: float) -> np.ndarray:
    """Between models a small δ apart, `μ(½) = -δᵀIδ/8`."""

    def moment(vector: np.ndarray) -> np.ndarray:
        other = in_double_precision(build(layout.tree(vector)))
        return np.asarray(log_moment(model, other, 0.5, duration=duration).value)

    def form(move: np.ndarray) -> float:
        return 8 * float(np.mean(abs(changes(move))))

    changes = _changes(moment, layout)
    steps = _steps(form, layout) / _SHRINK**0.5  # μ is of second order in them
    # Each leads away from a bound, so that any two may be taken together.
    steps *= [1 if len(_sides(moment, [layout.vector + x])) else -1 for x in np.diag(steps)]
    moves = np.diag(steps)
    alone = np.array([form(move) for move in moves])
    result = np.diag(alone)
    for j, k in zip(*np.triu_indices(len(steps), 1), strict=True):
        result[j, k] = result[k, j] = (form(moves[j] + moves[k]) - alone[j] - alone[k]) / 2
    return result / np.outer(steps, steps)


def _sides(function: Callable, vectors: list[np.ndarray]) -> dict[int, np.ndarray]:
    """The values at those `vectors` that have them, by their place in the list."""
    found = {}
    for place, vector in enumerate(vectors):
        try:
            with np.errstate(all="ignore"):
                values = function(vector)
        except REFUSALS:
            continue
        if np.isfinite(values).all():
            found[place] = values
    return found


def _changes(function: Callable, layout: Layout) -> Callable[[np.ndarray], np.ndarray]:
    """What `function` gains over a move and loses over its opposite, where each is possible."""
    middle = function(layout.vector)

    def changes(move: np.ndarray) -> np.ndarray:
        sides = _sides(function, [layout.vector + move, layout.vector - move])
        found = [(-1) ** place * (values - middle) for place, values in sides.items()]
        return np.array(found or [middle * np.nan])

    return changes


def _steps(form: Callable[[np.ndarray], Any], layout: Layout) -> np.ndarray:
    """For each parameter, a step δ for which `form`, which is δᵀIδ, is small but well resolved."""

    def along(axis: np.ndarray, length: float) -> float:
        return -form(abs(length) * axis) / 2

    steps = first_guess(layout.vector)
    for k, axis in enumerate(np.eye(len(steps))):
        step = find_step(functools.partial(along, axis), 0.0, steps[k])
        if np.isnan(step.bend):
            raise ValueError(f"The model refuses any change of `{layout.names[k]}` that matters.")
        steps[k] = _SHRINK * step.length if step.bend else steps[k]
    return steps


def _least_errors(information: np.ndarray) -> np.ndarray:
    roots = np.sqrt(information.diagonal())
    roots = np.where(roots > 0, roots, 1)
    strengths, axes = np.linalg.eigh(information / np.outer(roots, roots))
    known = strengths > _SINGULAR
    errors = np.sqrt((axes[:, known] ** 2 / strengths[known]).sum(1)) / roots
    return np.where((abs(axes[:, ~known]) > 1e-2).any(1), np.inf, errors)
