"""Maximum likelihood over a pytree of parameters."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import tqdm

from qhtjax.inference.fitting.box import Box
from qhtjax.inference.fitting.cases import as_list, batched, check_build
from qhtjax.inference.fitting.likelihood import REFUSALS, Likelihood, TracedLikelihood
from qhtjax.inference.fitting.parameters import Layout
from qhtjax.inference.fitting.result import Fit, covariance, flat_directions, flat_note
from qhtjax.inference.fitting.search import (
    CLOSE_ENOUGH,
    Summit,
    remove_bias,
    search,
    with_inward_errors,
)
from qhtjax.inference.fitting.surface import Surface
from qhtjax.status import python_integer

MOST_PARAMETERS = 1000

_FEW = 16  # parameters up to which differences cost less than compiling and running a gradient


def fit(
    build: Callable[[Any], Any],
    start: Any,
    record: Any,
    *,
    bounds: Any = None,
    solver: Any = None,
    autodiff: bool | None = None,
    max_iterations: int = 500,
    throw: bool = True,
    progress: bool = True,
) -> Fit:
    """The parameters that make `record` most likely, with their standard errors.

    It climbs to a maximum and looks around that for a higher one, so the search is local. It works
    in float64 whatever JAX's setting, and in any units.

    Args:
        build: Takes a pytree like `start`, and gives a model. It may also give
            `(model, calibration)`, or a list with one of either for each record of a list.
        start: A pytree of real or complex numbers and arrays.
        record: A `Record`, which may be a batch; `TimeTags`; or a list of these. All are
            independent, and each starts from the model's initial state. For a calibration, it is
            a `Record` of raw increments, or a dict of the arguments of `Calibration.record`.
        bounds: "positive", "unit" or `(low, high)`, where `None` is no limit and equal limits hold
            a value fixed; or a dict of these by name. Where the model refuses values below 0 or
            above 1, those bounds need not be given.
        autodiff: Whether to use reverse mode, if `build` can be traced, rather than differences.
            By default it is used for more than 16 parameters, or for functions of time.
        throw: If `False`, a search that did not converge is returned instead of raising.

    >>> import qhtjax as qht
    >>> def source(rate):
    ...     return qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[rate])
    >>> result = qht.fit(source, 1e3, qht.Record(dt=1e-6, counts=[3, 5, 4, 4]))
    >>> print(result)  # 16 ± 4 clicks in 4 µs
    parameter  4000000 ± 1000000
    ln L = -6.755
    """
    check_build(build)
    most = python_integer(max_iterations, "max_iterations")
    layout, records = Layout(start, bounds), as_list(record)
    if (count := len(layout.vector)) > MOST_PARAMETERS:
        raise ValueError(
            f"`start` holds {count:,} numbers, and the limit is {MOST_PARAMETERS:,}. For more, "
            "give the gradient of `qht.log_likelihood` to an Optax optimiser."
        )
    with jax.enable_x64(True), _Progress(progress) as bar, contextlib.ExitStack() as opened:
        if not isinstance(build(layout.tree(layout.vector)), list):
            records = batched(records)
        likelihood = Likelihood(build, layout, records, solver)
        box = _box(likelihood)
        likelihood = _ready(likelihood, autodiff, box.free.sum() > _FEW, opened)
        surface = Surface(likelihood, box, bar.report)
        summit = search(surface, box.point(layout.vector), most)
        if summit.shape.distance < CLOSE_ENOUGH:
            summit = remove_bias(surface, summit, _precision(summit, box))
            summit = with_inward_errors(surface, summit)
    result = _result(likelihood, box, summit, most)
    if throw and not result.converged:
        raise ValueError(f"{result.notes[0]} `throw=False` returns this last point:\n{result}")
    return result


class _Progress(tqdm.tqdm):
    """A count on standard error, with the best ln L, that appears after a second."""

    def __init__(self, show: bool) -> None:
        super().__init__(desc="fit", unit=" evaluations", delay=1, leave=False, disable=not show)
        self.best = -np.inf

    def report(self, value: float) -> None:
        self.best = max(self.best, value)
        self.set_postfix_str(f"ln L = {self.best:.3f}", refresh=False)
        self.update()


def _ready(
    concrete: Likelihood, autodiff: bool | None, many: bool, opened: contextlib.ExitStack
) -> Likelihood:
    """The likelihood to use, sized for the start and checked there."""
    start = concrete.layout.vector
    # A concrete run is compiled again for each new Python function, such as a pulse shape.
    holds_functions = any(map(callable, jax.tree.leaves(concrete.steppers(start))))
    if autodiff or (autodiff is None and (many or holds_functions)):
        chosen = TracedLikelihood(
            concrete.build, concrete.layout, concrete.records, concrete.solver
        )
        opened.callback(chosen.close)
        try:
            chosen.size_solver(start, ())
            if not np.isfinite(chosen.value(start)):
                raise ValueError(chosen.refusal)
        except (*REFUSALS, TypeError) as error:  # JAX's errors about tracers are TypeErrors
            if autodiff:
                raise ValueError(
                    f"`autodiff=True` needs a `build` and a model that JAX can trace: {error}"
                ) from error
        else:
            return chosen
    concrete.size_solver(start, ())
    if not np.isfinite(concrete.members(start)).all():
        raise ValueError(
            "The model at `start` forbids the record. Start where it is possible, for example "
            "with a `dark_rate` above 0."
        )
    return concrete


def _box(likelihood: Likelihood) -> Box:
    """The user's bounds, and those at 0 and 1 that `build` enforces, as on an efficiency."""
    layout = likelihood.layout
    start, low, high = layout.vector, layout.low.copy(), layout.high.copy()

    def accepts(k: int, value: float) -> bool:
        try:
            models = [case.model for case in likelihood.cases(np.where(entries == k, value, start))]
        except REFUSALS:
            return False
        arrays = (x for x in jax.tree.leaves(models) if isinstance(x, np.ndarray | jax.Array))
        return not any(np.isnan(np.asarray(x)).any() for x in arrays)

    likelihood.cases(start)  # a fault at the start is the user's to see
    entries = np.arange(len(start))
    for k in np.flatnonzero((low < high) & (start >= 0)).tolist():
        if low[k] < 0 and not accepts(k, -1e-9 * (start[k] or 1)):
            low[k] = 0
        if start[k] <= 1 < high[k] and not accepts(k, 1 + 1e-9) and accepts(k, 1 - 1e-9):
            high[k] = 1
    if not (low < high).any():
        raise ValueError("`bounds` hold every parameter fixed, so there is nothing to fit.")
    return Box(low, high)


def _precision(summit: Summit, box: Box) -> float:
    """A third of the least relative error of a parameter, rounded so that fits share a solver."""
    with np.errstate(all="ignore"):
        errors = np.sqrt(covariance(summit, box).diagonal()) / abs(box.values(summit.point))
    return 2.0 ** int(np.floor(np.log2(errors.min(where=errors > 0, initial=1) / 3)))


def _result(likelihood: Likelihood, box: Box, summit: Summit, most: int) -> Fit:
    layout, values = likelihood.layout, box.values(summit.point)
    names, free = np.array(layout.names)[box.free], values[box.free]
    converged = summit.shape.distance < CLOSE_ENOUGH
    notes, undetermined, on_bound = [], [], names[summit.on_bound].tolist()
    if converged:
        spread = covariance(summit, box)
        for row in flat_directions(summit):
            changes, part = row * summit.shape.scales * box.slopes(summit.point), row != 0
            undetermined.append(tuple(names[part].tolist()))
            notes.append(flat_note(names[part].tolist(), changes[part], free[part]))
        notes += [
            f"`{name}` lies on its bound of {value:g}. Its error is one-sided, and the others' "
            "take it as known."
            for name, value in zip(on_bound, free[summit.on_bound], strict=True)
        ]
    else:
        spread = np.full((len(values),) * 2, np.nan)
        notes.append("The fit has not converged: " + _failure(likelihood, summit, names, most))
    parameters = layout.tree(values)
    return Fit(
        parameters=parameters,
        standard_errors=layout.tree(np.sqrt(spread.diagonal())),
        model=likelihood.build(parameters),
        log_likelihood=summit.shape.value,
        values=values,
        covariance=spread,
        names=tuple(layout.names),
        converged=converged,
        iterations=summit.iterations,
        on_bound=tuple(on_bound),
        undetermined=tuple(undetermined),
        notes=tuple(notes),
    )


def _failure(likelihood: Likelihood, summit: Summit, names: np.ndarray, most: int) -> str:
    shape = summit.shape
    if shape.refused.any():
        return (
            f"`{'`, `'.join(names[shape.refused])}` reached refused values. Give `bounds`, "
            f"or mend the cause: {likelihood.refusal}"
        )
    if summit.iterations >= most:
        return f"it used all {most} iterations. Raise `max_iterations`, or start closer."
    return (
        f"it stalled where ln L is not at a smooth maximum, most of all along "
        f"`{names[abs(shape.slope).argmax()]}`. Start elsewhere, and check that `build` is smooth "
        "and does not round its parameters to float32."
    )
