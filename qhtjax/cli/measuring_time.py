"""Find the measuring time that a target error needs."""

import argparse

import jax

from qhtjax.cli import options as shared
from qhtjax.cli.bounds import is_gaussian
from qhtjax.cli.output import attempt, cells, columns, table, to_json
from qhtjax.cli.scenario import Scenario
from qhtjax.decision.measuring_time import measuring_time


def add_arguments(parser: argparse.ArgumentParser, scenario: Scenario | None) -> None:
    add = parser.add_argument
    add("--error", type=float, required=scenario is not None, help="the Bayes error to reach")
    add(
        "--method",
        choices=["direct", "tilted", "exact"],
        help="how to find the errors (default: exact for Gaussian models, else direct)",
    )
    shared.add_priors(parser)
    shared.add_sampling(parser, scenario, duration="the longest time to consider", stretch=10)


def run(scenario: Scenario, options: argparse.Namespace) -> str:
    pair = scenario.hypotheses(options)
    method = options.method or ("exact" if is_gaussian(pair) else "direct")
    goal = {
        "error": options.error,
        "priors": options.priors,
        "duration": shared.required(options, "duration"),
    }
    with jax.enable_x64(options.float64 or method == "exact"):
        run = goal if method == "exact" else goal | shared.sampling(options)
        time = jax.device_get(
            measuring_time(*pair, method=method, confidence=options.confidence, **run)
        )
    with jax.enable_x64(True):
        limit = attempt("quantum limit", measuring_time, *pair, method="quantum_limit", **goal)
    if options.json:
        found = {"error": options.error, "method": method, "time": time, "quantum_limit": limit}
        return to_json(shared.settings(options) | found)
    rows = [["", *columns("time", options.confidence)], ["this measurement", *cells(time)]]
    if limit is not None:
        rows.append(["quantum limit", f"{limit.value:.4g}", ""])
    first = f"The time for a Bayes error of {options.error:g}"
    if method == "exact":
        return "\n".join([f"{first}, on a continuous record", *table([row[:2] for row in rows])])
    return "\n".join([f"{first}, from {shared.heading(options)}", *table(rows)])
