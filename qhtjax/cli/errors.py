"""Estimate how often the likelihood-ratio test is wrong."""

import argparse
import importlib.util
from pathlib import Path

import jax

from qhtjax.cli.output import to_json
from qhtjax.cli.scenario import Scenario
from qhtjax.decision.errors import ErrorProbabilities, error_probabilities

_PICTURES = ".png", ".pdf", ".svg"


def add_arguments(parser: argparse.ArgumentParser, scenario: Scenario | None) -> None:
    for name, meaning in (("dt", "the bin width"), ("duration", "the measuring time")):
        default = getattr(scenario, name, None)
        required = scenario is not None and default is None
        shown = "" if default is None else f" (default: {default})"
        parser.add_argument(
            f"--{name}", type=float, default=default, required=required, help=meaning + shown
        )
    add = parser.add_argument
    add("--trajectories", type=float, default=1e5, help="for each hypothesis (default: 1e5)")
    add(
        "--log-threshold", type=float, default=0.0, help="decide for h1 from this ln Λ (default: 0)"
    )
    add("--confidence", type=float, default=0.95, help="of the intervals (default: 0.95)")
    add("--seed", type=int, default=0, help="of the noise, from 0 to 2³² - 1 (default: 0)")
    add("--float64", action="store_true", help="use double precision")
    add("--backend", choices=["auto", "xla", "kernel"], default="auto")
    add("--plot", type=Path, metavar="FILE", help=f"save a picture ({', '.join(_PICTURES)})")


def run(scenario: Scenario, options: argparse.Namespace) -> str:
    if options.plot:
        _check_plot(options.plot)
    if not 0 <= options.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}.")
    with jax.enable_x64(options.float64):
        errors = jax.device_get(
            error_probabilities(
                *scenario.hypotheses(options),
                key=jax.random.key(options.seed),
                dt=options.dt,
                duration=options.duration,
                trajectories=options.trajectories,
                log_threshold=options.log_threshold,
                confidence=options.confidence,
                backend=options.backend,
            )
        )
    if options.plot:
        from qhtjax import plot

        plot.error_probabilities(errors).savefig(options.plot)
    if not options.json:
        return _table(errors, options)
    names = "false_alarm", "miss", "bayes_error", "over_time", "roc"
    settings = {x: getattr(options, x) for x in ("dt", "duration", "log_threshold", "confidence")}
    results = {name: getattr(errors, name) for name in names}
    return to_json(settings | {"trajectories": int(options.trajectories)} | results)


def _check_plot(path: Path) -> None:
    """Fail before the run, not after it."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs Matplotlib: `pip install matplotlib`.")
    if path.suffix.lower() not in _PICTURES:
        raise ValueError(f"--plot must end in one of {', '.join(_PICTURES)}.")
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--plot must name a file in a folder that exists, not {path}.")


def _table(errors: ErrorProbabilities, options: argparse.Namespace) -> str:
    lines = [
        f"{int(options.trajectories):,} trajectories a hypothesis, duration {options.duration:g}, "
        f"dt {options.dt:g}, threshold ln Λ = {options.log_threshold:g}",
        f"{'':13}{'probability':13}{options.confidence * 100:g}% interval",
    ]
    rows = {
        "false alarm": errors.false_alarm,
        "miss": errors.miss,
        "Bayes error": errors.bayes_error,
    }
    for name, each in rows.items():
        value = f"{each.value:.4g}" if each.value > 0 else f"< {each.high:.2g}"
        lines.append(f"{name:13}{value:13}{each.low:.4g} to {each.high:.4g}")
    return "\n".join(lines)
