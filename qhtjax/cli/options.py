"""Options that several commands share."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import jax

from qhtjax.cli.reading import RECORD as RECORD
from qhtjax.cli.reading import add_reading as add_reading
from qhtjax.cli.reading import read as read
from qhtjax.cli.scenario import Scenario
from qhtjax.records.atomic import atomic_file, check_target

_PICTURES = ".png", ".pdf", ".svg"


def add_sampling(
    parser: argparse.ArgumentParser,
    scenario: Scenario | None,
    *,
    duration: str = "the measuring time",
    stretch: int = 1,
    most: int | None = None,
) -> None:
    """By default, `stretch` times the scenario's duration and at `most` so many trajectories."""
    scenario, add = scenario or Scenario(list), parser.add_argument
    add_drawing(parser, scenario, duration=duration, stretch=stretch)
    count = min(scenario.trajectories, most or scenario.trajectories)
    add("--trajectories", type=float, default=count, help=f"for each hypothesis (default: {count})")
    add("--confidence", type=float, default=0.95, help="of the intervals (default: 0.95)")


def add_drawing(
    parser: argparse.ArgumentParser, scenario: Scenario, *, duration: str, stretch: int = 1
) -> None:
    """What it takes to draw one record."""
    add, longest = parser.add_argument, scenario.duration and scenario.duration * stretch
    for name, meaning, default in (
        ("dt", "the bin width", scenario.dt),
        ("duration", duration, longest),
    ):
        shown = "" if default is None else f" (default: {default:g})"
        add(f"--{name}", type=float, default=default, help=meaning + shown)
    add("--seed", type=int, default=0, help="of the noise, from 0 to 2³² - 1 (default: 0)")
    add("--float64", action="store_true", help="use double precision")


def required(options: argparse.Namespace, name: str) -> Any:
    if (value := getattr(options, name)) is None:
        raise ValueError(f"Give --{name}, in the model's unit of time.")
    return value


def key(options: argparse.Namespace) -> jax.Array:
    if not 0 <= options.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}.")
    return jax.random.key(options.seed)


def sampling(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of a Monte Carlo run."""
    times = {name: required(options, name) for name in ("dt", "duration")}
    return times | {"key": key(options), "trajectories": options.trajectories}


def settings(options: argparse.Namespace) -> dict[str, Any]:
    """What a Monte Carlo run was given, for JSON."""
    found = {name: getattr(options, name) for name in ("dt", "duration", "confidence")}
    return found | {"trajectories": int(options.trajectories)}


def heading(options: argparse.Namespace) -> str:
    return (
        f"{int(options.trajectories):,} trajectories a hypothesis, duration {options.duration:g}, "
        f"dt {options.dt:g}"
    )


def add_sampler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sampler",
        choices=["direct", "tilted"],
        default="direct",
        help="tilted reaches errors too rare to count (default: direct)",
    )


def add_priors(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--priors", type=float, nargs="+", metavar="P", help="of the hypotheses (default: equal)"
    )


def add_plot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help=f"save a picture ({', '.join(_PICTURES)})"
    )
    add_overwrite(parser)


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")


def check_plot(path: Path | None, overwrite: bool) -> None:
    """Fail before the run, not after it."""
    if path is None:
        return
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs Matplotlib: `pip install matplotlib`.")
    if path.suffix.lower() not in _PICTURES:
        raise ValueError(f"--plot must end in one of {', '.join(_PICTURES)}.")
    check_target(path, overwrite=overwrite)


def save_plot(figure: Any, path: Path) -> None:
    """Save to a place that `check_plot` has allowed."""
    with atomic_file(path, overwrite=True) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
