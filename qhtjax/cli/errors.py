"""Estimate how often the likelihood-ratio test is wrong."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax

from qhtjax.cli import options as shared
from qhtjax.cli.bounds import TILTED_TRAJECTORIES, exponents, is_gaussian, limit_of
from qhtjax.cli.output import attempt, cells, columns, fields_of, table, to_json
from qhtjax.cli.scenario import Scenario
from qhtjax.decision.chernoff import chernoff
from qhtjax.decision.errors import ErrorProbabilities, error_probabilities
from qhtjax.decision.inversion import exact_error_probabilities
from qhtjax.resuming import resumable_errors

_ROWS = {"false_alarm": "false alarm", "miss": "miss", "bayes_error": "Bayes error"}


def add_arguments(parser: argparse.ArgumentParser, scenario: Scenario | None) -> None:
    shared.add_sampling(parser, scenario)
    shared.add_sampler(parser)
    add, rule = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    rule(
        "--log-threshold", type=float, default=0.0, help="decide for h1 from this ln Λ (default: 0)"
    )
    rule("--false-alarm", type=float, help="find the threshold for this rate, by tilting")
    add("--no-bounds", action="store_true", help="leave out exact values, bounds and the limit")
    add(
        "--backend",
        choices=["auto", "xla", "kernel"],
        default="auto",
        help="kernel is the fused GPU kernel (default: auto, which is xla)",
    )
    add(
        "--checkpoint",
        type=Path,
        metavar="FILE",
        help="save progress here, and resume if it exists",
    )
    shared.add_plot(parser)
    add(
        "--plot-trial", type=Path, metavar="FILE", help="also picture one record of each hypothesis"
    )


def run(scenario: Scenario, options: argparse.Namespace) -> str:
    for path in (options.plot, options.plot_trial):
        shared.check_plot(path, options.overwrite)
    paths = [x.resolve() for x in (options.plot, options.plot_trial, options.checkpoint) if x]
    if len(set(paths)) < len(paths):
        raise ValueError("--plot, --plot-trial and --checkpoint must name different files.")
    estimate: Any = error_probabilities
    if options.checkpoint:
        estimate = functools.partial(resumable_errors, checkpoint=options.checkpoint)
    pair = scenario.hypotheses(options)
    sampler = options.sampler if options.false_alarm is None else "tilted"
    names = "log_threshold", "false_alarm", "confidence", "backend"
    with jax.enable_x64(options.float64):
        run = shared.sampling(options) | {name: getattr(options, name) for name in names}
        errors = jax.device_get(estimate(*pair, sampler=sampler, **run))
    theory = {} if options.no_bounds else _theory(pair, options, float(errors.log_threshold))
    if options.plot:
        from qhtjax import plot

        exact = pair if theory and is_gaussian(pair) else None
        shared.save_plot(plot.error_probabilities(errors, exact), options.plot)
    if options.plot_trial:
        from qhtjax import plot

        with jax.enable_x64(options.float64):
            figure = plot.trials(*pair, **{name: run[name] for name in ("key", "dt", "duration")})
        shared.save_plot(figure, options.plot_trial)
    if options.json:
        return to_json(shared.settings(options) | {"sampler": sampler} | fields_of(errors) | theory)
    return _table(errors, theory, options, is_gaussian(pair))


def _theory(pair: Any, options: argparse.Namespace, threshold: float) -> dict[str, Any]:
    """The exact errors, the bounds and the limit. One that fails is `None`, and spares the rest."""
    run, exact = {"duration": options.duration, "log_threshold": threshold}, None
    with jax.enable_x64(options.float64 or is_gaussian(pair)):
        if is_gaussian(pair):
            exact = attempt("exact values", exact_error_probabilities, *pair, **run)
        else:
            run |= shared.sampling(options)
            run["trajectories"] = min(options.trajectories, TILTED_TRAJECTORIES)
        bounds = attempt("Chernoff bounds", chernoff, *pair, **run)
    return {"exact": exact, "chernoff": bounds, "quantum_limit": limit_of(pair, options, threshold)}


def _table(
    errors: ErrorProbabilities, theory: dict[str, Any], options: argparse.Namespace, gaussian: bool
) -> str:
    rows = [["", *columns("probability", options.confidence)]]
    rows += [[label, *cells(getattr(errors, name))] for name, label in _ROWS.items()]
    exact, bounds, limit = map(theory.get, ("exact", "chernoff", "quantum_limit"))
    more = []
    if exact is not None:
        more.append(["exact", *(f"{getattr(exact, name).value:.7g}" for name in _ROWS)])
    if bounds is not None:
        spread = f" ± {100 * bounds.bound_error:.2g}%" if bounds.bound_error else ""
        more.append(["Chernoff bound", *(f"{getattr(bounds, x):.4g}{spread}" for x in _ROWS)])
    if limit is not None:
        more.append(["quantum limit", "", "", f"{limit.bayes_error:.4g}"])
    lines = [
        f"{shared.heading(options)}, threshold ln Λ = {errors.log_threshold:g}",
        *table([row + [column[k] for column in more] for k, row in enumerate(rows)]),
        *exponents(bounds, limit),
    ]
    if gaussian and more:
        lines.append("Exact values and bounds are for a continuous record, not for bins of dt.")
    return "\n".join(lines)
