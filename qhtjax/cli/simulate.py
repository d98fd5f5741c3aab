"""Draw a record from one hypothesis, and save it."""

import argparse
from pathlib import Path
from typing import Any

import jax

from qhtjax.cli import options as shared
from qhtjax.cli.output import to_json
from qhtjax.cli.reading import shared_or_each
from qhtjax.cli.scenario import Scenario, add_vary
from qhtjax.inference.simulation import simulate
from qhtjax.models.interface import AbstractModel, Clock
from qhtjax.records.files.native import check_destination, write_record
from qhtjax.records.files.table import check_size
from qhtjax.status import python_integer


def add_arguments(parser: argparse.ArgumentParser, scenario: Scenario | None) -> None:
    add = parser.add_argument
    add("output", metavar="OUTPUT", type=Path, help="the .npz file to write")
    add("--hypothesis", required=True, metavar="H", help="the true one: h0, h1, or its number")
    shared.add_drawing(parser, scenario or Scenario(list), duration="the measuring time")
    parser.set_defaults(dt=None)  # time tags take none
    add("--trajectories", type=float, help="draw a batch of this many (default: one record)")
    add("--tags", action="store_true", help="draw the times of the clicks, and not bins")
    add(
        "--dead-time",
        type=float,
        nargs="+",
        metavar="T",
        help="with --tags: of all counters, or of each",
    )
    add_vary(parser)
    shared.add_overwrite(parser)


def run(scenario: Scenario, options: argparse.Namespace) -> str:
    check_destination(options.output, overwrite=options.overwrite)
    name, model = _hypothesis(scenario.all_hypotheses(options), options.hypothesis)
    duration = shared.required(options, "duration")
    count = (
        1 if options.trajectories is None else python_integer(options.trajectories, "trajectories")
    )
    grid = _tagged(options) if options.tags else _binned(scenario, options, model, count)
    with jax.enable_x64(options.float64):
        record: Any = simulate(
            model,
            key=shared.key(options),
            duration=duration,
            trajectories=options.trajectories,
            **grid,
        ).record
        write_record(options.output, record, overwrite=options.overwrite)
    size = (
        {"clicks": int(record.clicks.sum())}
        if options.tags
        else {"bins": record.bins, "dt": record.dt}
    )
    if options.json:
        settings = {"hypothesis": name, "duration": duration, "trajectories": count}
        return to_json({"output": str(options.output), "seed": options.seed} | settings | size)
    if options.tags:
        contents = f"duration {duration:g}, with {size['clicks']:,} clicks in all,"
    else:
        contents = f"{record.bins:,} bins of {record.dt:g}"
    return (
        f"Wrote {count:,} record{'s' * (count > 1)} of {contents} under {name} to {options.output}"
    )


def _hypothesis(models: dict[str, AbstractModel], choice: str) -> tuple[str, AbstractModel]:
    for position, (name, model) in enumerate(models.items()):
        if choice in (name, str(position)):
            return name, model
    raise ValueError(f"--hypothesis must be one of {', '.join(models)}, or its number from 0.")


def _tagged(options: argparse.Namespace) -> dict[str, Any]:
    if options.dt is not None:
        raise ValueError("--tags draws no bins, so it takes no --dt.")
    return {"dead_time": shared_or_each(options.dead_time) if options.dead_time else None}


def _binned(
    scenario: Scenario, options: argparse.Namespace, model: AbstractModel, count: int
) -> dict[str, Any]:
    if options.dead_time:
        raise ValueError("Bins know no dead time: add --tags.")
    if options.dt is None:
        options.dt = scenario.dt or (1.0 if model.alternatives else None)
    bins = int(Clock.covering(options.duration, shared.required(options, "dt"), 0.0).bins)
    fix = "Draw several files, each with a --seed of its own."
    check_size(count * bins * len(model.channel_kinds), fix)
    return {"dt": options.dt}
