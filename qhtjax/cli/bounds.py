"""Give the Chernoff exponent, the relative entropies and the quantum limit."""

import argparse
import math
from typing import Any

import jax
import scipy.special

from qhtjax.cli import options as shared
from qhtjax.cli.output import attempt, cells, columns, table, to_json
from qhtjax.cli.scenario import Scenario
from qhtjax.decision.chernoff import Chernoff, chernoff, log_moment
from qhtjax.decision.entropy import relative_entropy
from qhtjax.decision.limit.bound import QuantumLimit, quantum_limit
from qhtjax.models.gaussian.model import GaussianModel

TILTED_TRAJECTORIES = 10_000

_ENTROPIES = {
    "under_h0": "relative entropy under h0",
    "under_h1": "relative entropy under h1",
    "rate_under_h0": "its rate under h0",
    "rate_under_h1": "its rate under h1",
}


def add_arguments(parser: argparse.ArgumentParser, scenario: Scenario | None) -> None:
    shared.add_sampling(parser, scenario, most=TILTED_TRAJECTORIES)
    parser.add_argument(
        "--log-moment", type=float, nargs="+", metavar="S", help="also give ln E[Λ^S | h0]"
    )


def run(scenario: Scenario, options: argparse.Namespace) -> str:
    pair = scenario.hypotheses(options)
    exact, moments = is_gaussian(pair), None
    with jax.enable_x64(options.float64 or exact):
        run = (
            {"duration": shared.required(options, "duration")}
            if exact
            else shared.sampling(options)
        )
        bounds = jax.device_get(chernoff(*pair, **run))
        run["confidence"] = options.confidence
        if options.log_moment:
            moments = jax.device_get(log_moment(*pair, options.log_moment, **run))
        entropy = attempt("relative entropy", relative_entropy, *pair, **run)
    limit = limit_of(pair, options, 0.0)
    if options.json:
        results = {"chernoff": bounds, "relative_entropy": entropy, "quantum_limit": limit}
        moment = {"s": options.log_moment, "log_moment": moments}
        return to_json(shared.settings(options) | results | moment)

    rows = [["", *columns("value", options.confidence)]]
    for name, label in _ENTROPIES.items():
        if (estimate := getattr(entropy, name, None)) is not None:
            rows.append([label, *cells(estimate, digits=6)])
    if moments is not None:
        rows += [[f"μ({s:g})", *cells(moments, k, 6)] for k, s in enumerate(options.log_moment)]
    first = f"Exact, for a continuous record of duration {options.duration:g}"
    lines = [first if exact else shared.heading(options), *exponents(bounds, limit)]
    lines.append(f"Bayes error at most {bounds.bayes_error:.4g}")
    if limit is not None:
        lines[-1] += f", and for any measurement at least {limit.bayes_error:.4g}"
    return "\n".join(lines + table([row[:2] for row in rows] if exact else rows))


def is_gaussian(pair: Any) -> bool:
    return all(isinstance(model, GaussianModel) for model in pair)


def limit_of(pair: Any, options: argparse.Namespace, threshold: float) -> QuantumLimit | None:
    """The quantum limit, for the priors that `threshold` implies."""
    duration = options.duration / (options.dt if pair[0].alternatives else 1)
    priors = scipy.special.expit([threshold, -threshold])
    with jax.enable_x64(True):
        return attempt("quantum limit", quantum_limit, *pair, duration=duration, priors=priors)


def exponents(bounds: Chernoff | None, limit: QuantumLimit | None) -> list[str]:
    def number(value: Any, error: Any) -> str:
        return f"{value:.4g} ± {error:.2g}" if error else f"{value:.6g}"

    lines = []
    if bounds is not None:
        exponent = number(bounds.exponent, bounds.exponent_error)
        lines.append(f"Chernoff exponent {exponent} at s = {bounds.s:.4f}")
        if bounds.rate is not None and not math.isnan(bounds.rate):
            name = "late rate" if bounds.rate_error else "long-time rate"
            lines[-1] += f", {name} {number(bounds.rate, bounds.rate_error)}"
    if limit is not None:
        lines.append(f"Quantum limit on the exponent {limit.exponent:.6g}")
    return lines
