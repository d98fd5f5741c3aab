"""Estimate how often the likelihood-ratio test is wrong."""

import argparse
import importlib.util
import math
import sys
from pathlib import Path
from typing import Any

import jax

from qhtjax.cli.output import to_json
from qhtjax.cli.scenario import Scenario
from qhtjax.decision.chernoff import chernoff
from qhtjax.decision.errors import ErrorProbabilities, error_probabilities
from qhtjax.decision.inversion import exact_error_probabilities
from qhtjax.models.gaussian.model import GaussianModel

_PICTURES = ".png", ".pdf", ".svg"
_ROWS = {"false_alarm": "false alarm", "miss": "miss", "bayes_error": "Bayes error"}


def add_arguments(parser: argparse.ArgumentParser, scenario: Scenario | None) -> None:
    for name, meaning in (("dt", "the bin width"), ("duration", "the measuring time")):
        default = getattr(scenario, name, None)
        required = scenario is not None and default is None
        shown = "" if default is None else f" (default: {default})"
        parser.add_argument(
            f"--{name}", type=float, default=default, required=required, help=meaning + shown
        )
    add = parser.add_argument
    count = (scenario or Scenario).trajectories
    add("--trajectories", type=float, default=count, help=f"for each hypothesis (default: {count})")
    add(
        "--log-threshold", type=float, default=0.0, help="decide for h1 from this ln Λ (default: 0)"
    )
    add("--confidence", type=float, default=0.95, help="of the intervals (default: 0.95)")
    add("--seed", type=int, default=0, help="of the noise, from 0 to 2³² - 1 (default: 0)")
    add("--float64", action="store_true", help="use double precision")
    add("--backend", choices=["auto", "xla", "kernel"], default="auto")
    add("--plot", type=Path, metavar="FILE", help=f"save a picture ({', '.join(_PICTURES)})")
    add(
        "--plot-trial", type=Path, metavar="FILE", help="also picture one record of each hypothesis"
    )


def run(scenario: Scenario, options: argparse.Namespace) -> str:
    for path in filter(None, (options.plot, options.plot_trial)):
        _check_plot(path)
    if options.plot and options.plot == options.plot_trial:
        raise ValueError("--plot and --plot-trial must name different files.")
    if not 0 <= options.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}.")
    pair = scenario.hypotheses(options)
    gaussian = all(isinstance(model, GaussianModel) for model in pair)
    with jax.enable_x64(options.float64):
        errors = jax.device_get(
            error_probabilities(
                *pair,
                key=jax.random.key(options.seed),
                dt=options.dt,
                duration=options.duration,
                trajectories=options.trajectories,
                log_threshold=options.log_threshold,
                confidence=options.confidence,
                backend=options.backend,
            )
        )
    theory = _theory(pair, options) if gaussian else {}
    if options.plot:
        from qhtjax import plot

        plot.error_probabilities(errors, pair if gaussian else None).savefig(options.plot)
    if options.plot_trial:
        from qhtjax import plot

        with jax.enable_x64(options.float64):
            times = {"dt": options.dt, "duration": options.duration}
            figure = plot.trials(*pair, key=jax.random.key(options.seed), **times)
        figure.savefig(options.plot_trial)
    if not options.json:
        return _table(errors, theory, options)
    names = "false_alarm", "miss", "bayes_error", "over_time", "roc"
    settings = {x: getattr(options, x) for x in ("dt", "duration", "log_threshold", "confidence")}
    results = {name: getattr(errors, name) for name in names}
    return to_json(settings | {"trajectories": int(options.trajectories)} | results | theory)


def _theory(pair: Any, options: argparse.Namespace) -> dict[str, Any]:
    """The exact errors and the bounds. One that fails is `None`, and spares the Monte Carlo."""
    results: dict[str, Any] = {"exact": None, "chernoff": None}
    for name, function in zip(results, (exact_error_probabilities, chernoff), strict=True):
        try:
            with jax.enable_x64(True):
                found = function(
                    *pair, duration=options.duration, log_threshold=options.log_threshold
                )
            # JSON has no NaN, which a rate can be.
            results[name] = jax.tree.map(
                lambda x: None if math.isnan(x) else x, jax.device_get(found)
            )
        except ValueError as error:
            print(f"qhtjax: no {name} values: {error}", file=sys.stderr)
    return results


def _check_plot(path: Path) -> None:
    """Fail before the run, not after it."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs Matplotlib: `pip install matplotlib`.")
    if path.suffix.lower() not in _PICTURES:
        raise ValueError(f"--plot must end in one of {', '.join(_PICTURES)}.")
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--plot must name a file in a folder that exists, not {path}.")


def _table(errors: ErrorProbabilities, theory: dict[str, Any], options: argparse.Namespace) -> str:
    rows = [["", "probability", f"{options.confidence * 100:g}% interval"]]
    exact, bounds = theory.get("exact"), theory.get("chernoff")
    rows[0] += ["exact"] * (exact is not None) + ["Chernoff bound"] * (bounds is not None)
    for name, label in _ROWS.items():
        each = getattr(errors, name)
        value = f"{each.value:.4g}" if each.value > 0 else f"< {each.high:.2g}"
        rows.append([label, value, f"{each.low:.4g} to {each.high:.4g}"])
        if exact is not None:
            rows[-1].append(f"{getattr(exact, name).value:.7g}")
        if bounds is not None:
            rows[-1].append(f"{getattr(bounds, name):.4g}")
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    lines = [
        f"{int(options.trajectories):,} trajectories a hypothesis, duration {options.duration:g}, "
        f"dt {options.dt:g}, threshold ln Λ = {options.log_threshold:g}",
        *("".join(map(str.ljust, row, widths)).rstrip() for row in rows),
    ]
    if bounds is not None:
        rate = "" if bounds.rate is None else f", long-time rate {bounds.rate:.6g}"
        lines.append(f"Chernoff exponent {bounds.exponent:.6g} at s = {bounds.s:.4f}{rate}")
    if exact is not None or bounds is not None:
        lines.append("Exact values and bounds are for a continuous record, not for bins of dt.")
    return "\n".join(lines)
