"""Fit parameters of a scenario to a record, and check that the result fits."""

import argparse
import math
import re
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from qhtjax.cli import options as shared
from qhtjax.cli.checking import check_fit
from qhtjax.cli.output import to_json
from qhtjax.cli.scenario import Scenario
from qhtjax.inference.fitting.cases import pair_up
from qhtjax.inference.fitting.fit import fit
from qhtjax.inference.fitting.result import Fit
from qhtjax.records.calibration import Calibration

_PREFIX = "scenario."  # of a parameter among the options


def add_arguments(parser: argparse.ArgumentParser, scenario: Scenario | None) -> None:
    add = parser.add_argument
    add("record", metavar="RECORD", type=Path, help=shared.RECORD)
    add("--dt", type=float, help="the bin width in the model's unit of time; outcomes need none")
    add(
        "--free",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the parameters to fit, each starting from the value of its option",
    )
    add("--hypothesis", metavar="H", help="h0, h1, ... (default: the one that depends on them)")
    add(
        "--bounds",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "LOW", "HIGH"),
        help="limit a parameter; may be repeated, and inf is no limit",
    )
    add(
        "--calibrate",
        nargs="+",
        choices=["gain", "offset"],
        default=[],
        help="also fit these for each current, on top of any calibration given",
    )
    add("--max-iterations", type=int, default=500, metavar="N", help="of the search (default: 500)")
    add("--fit-level", type=float, default=0.01, help="the p-value of a misfit (default: 0.01)")
    shared.add_reading(parser)


def run(scenario: Scenario, options: argparse.Namespace) -> str:
    if not 0 < options.fit_level < 1:
        raise ValueError("--fit-level must lie between 0 and 1.")
    free, bounds = _free(options), _bounds(options.bounds)

    def hypotheses(values: dict[str, Any]) -> dict[str, Any]:
        changes = {_PREFIX + name: values[name] for name in free}
        return scenario.all_hypotheses(argparse.Namespace(**vars(options) | changes))

    def build(values: dict[str, Any]) -> Any:
        model, given = hypotheses(values)[name], {x: values[x] for x in options.calibrate}
        return (model, Calibration(**given)) if given else model

    with jax.enable_x64(True):
        name = _hypothesis(options.hypothesis, hypotheses, free)
        record = shared.read(options, hypotheses(free)[name])
        start = free | _calibration(record, options.calibrate)
        settings = {"bounds": bounds, "max_iterations": options.max_iterations, "throw": False}
        result = fit(build, start, record, **settings)
        if not result.converged:
            raise ValueError(_failure(result))
        ((model, calibrated, _),) = pair_up(result.model, [record])
        check = check_fit(model, calibrated, True, options.fit_level)
    if options.json:
        fields = "parameters", "standard_errors", "names", "covariance", "log_likelihood"
        found = {x: getattr(result, x) for x in (*fields, "on_bound", "undetermined", "notes")}
        return to_json({"hypothesis": name} | found | {"fit": check.fields()})
    verdict, *details = check.lines(name)
    lines = [str(result), verdict, *(line for line in details if line.startswith(" "))]
    if check.fits is False:
        lines.append("The standard errors assume that the model is right, and may be too small.")
    return "\n".join(lines)


def _free(options: argparse.Namespace) -> dict[str, float]:
    """The starting value of each parameter to fit."""
    known = {
        name.removeprefix(_PREFIX): value
        for name, value in vars(options).items()
        if name.startswith(_PREFIX) and type(value) in (int, float)
    }
    names = [name.replace("-", "_") for name in options.free]
    if not (names or options.calibrate) or set(names) - set(known):
        raise ValueError(
            f"Give --free and some parameters that have a numeric value: "
            f"{', '.join(known) or 'this scenario has none'}."
        )
    return {name: float(known[name]) for name in names}


def _bounds(given: list[list[str]]) -> dict[str, tuple[float, float]]:
    try:
        return {name.replace("-", "_"): (float(low), float(high)) for name, low, high in given}
    except ValueError:
        raise ValueError("--bounds takes a name and then two numbers.") from None


def _hypothesis(choice: str | None, hypotheses: Any, free: dict[str, float]) -> str:
    models = hypotheses(free)
    if choice is None:
        moved = hypotheses({name: 0.999 * value or 1e-9 for name, value in free.items()})
        dependent = [name for name in models if not eqx.tree_equal(models[name], moved[name])]
        if len(dependent) == 1:
            return dependent[0]
    if choice in models or (choice := f"h{choice}") in models:
        return str(choice)
    raise ValueError(f"Give --hypothesis, the one to fit: {', '.join(models)}.")


def _calibration(record: Any, names: list[str]) -> dict[str, Any]:
    """A start that makes each current centred noise of unit strength."""
    if not names:
        return {}
    if getattr(record, "increments", None) is None:
        raise ValueError("--calibrate is for currents, and this record has none.")
    values = np.asarray(record.increments)
    values = values.reshape(-1, values.shape[-1]) if record.is_whole else values[record.observed]
    if not values.std(0).all():
        raise ValueError("--calibrate needs noise, and a current of this record is constant.")
    guesses = {"gain": values.std(0) / math.sqrt(record.dt), "offset": values.mean(0) / record.dt}
    return {name: guesses[name].squeeze() for name in names}


def _failure(result: Fit) -> str:
    note = re.sub(
        "`(bounds|max_iterations)`", lambda x: "--" + x[1].replace("_", "-"), result.notes[0]
    )
    last = (
        f"{name} = {value:.6g}" for name, value in zip(result.names, result.values, strict=True)
    )
    return f"{note} It ended at {', '.join(last)}."
