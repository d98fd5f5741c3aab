"""Run Wald's sequential test on a record, or estimate its errors and how long it takes."""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np

from qhtjax.cli import options as shared
from qhtjax.cli.output import cells, columns, fields_of, table, to_json
from qhtjax.cli.scenario import Scenario
from qhtjax.decision.sequential.errors import sequential_errors
from qhtjax.decision.sequential.records import sequential_test
from qhtjax.records.tags import TimeTags

_VERDICTS = {0: "h0", 1: "h1", -1: "undecided"}


def add_arguments(parser: argparse.ArgumentParser, scenario: Scenario | None) -> None:
    add = parser.add_argument
    add("--false-alarm", type=float, help="the chance of a false alarm to aim for")
    add("--miss", type=float, help="the chance of a miss to aim for (default: the same)")
    add("--log-thresholds", type=float, nargs=2, metavar=("LOWER", "UPPER"), help="on ln Λ instead")
    add(
        "--record",
        type=Path,
        metavar="FILE",
        help=f"test this and simulate nothing: {shared.RECORD}",
    )
    shared.add_reading(parser)
    shared.add_sampling(parser, scenario, duration="the longest measuring time", stretch=10)
    # A record's bin width has no default, so the scenario's is filled in only for a simulation.
    parser.set_defaults(dt=None)
    shared.add_sampler(parser)
    shared.add_plot(parser)


def run(scenario: Scenario, options: argparse.Namespace) -> str:
    shared.check_plot(options.plot, options.overwrite)
    rule = {name: getattr(options, name) for name in ("false_alarm", "miss", "log_thresholds")}
    if options.false_alarm is None and options.log_thresholds is None:
        raise ValueError("Give --false-alarm or --log-thresholds.")
    pair = scenario.hypotheses(options)
    if options.record:
        return _test(pair, options, rule)
    options.dt = scenario.dt if options.dt is None else options.dt
    with jax.enable_x64(options.float64):
        run = shared.sampling(options) | {"sampler": options.sampler}
        result = jax.device_get(
            sequential_errors(pair[0], pair[1], confidence=options.confidence, **run, **rule)
        )
    if options.plot:
        from qhtjax.plot.decisions import picture, stopping_times

        shared.save_plot(picture(stopping_times, result), options.plot)
    if options.json:
        return to_json(shared.settings(options) | {"sampler": options.sampler} | fields_of(result))
    rows = [
        ["", *columns("value", options.confidence)],
        ["false alarm", *cells(result.false_alarm)],
        ["miss", *cells(result.miss)],
        *([f"undecided under h{k}", *cells(result.undecided, k)] for k in (0, 1)),
        *([f"mean time under h{k}", *cells(result.stopping_time, k)] for k in (0, 1)),
    ]
    lines = [f"{shared.heading(options)}, {_thresholds(result)}", *table(rows)]
    if result.undecided.value.any():
        lines.append("An undecided test counts as no error, and as lasting the whole duration.")
    return "\n".join(lines)


def _thresholds(result: Any) -> str:
    return "thresholds ln Λ = {:.6g} and {:.6g}".format(*result.log_thresholds)


def _test(pair: Any, options: argparse.Namespace, rule: dict[str, Any]) -> str:
    if options.plot:
        raise ValueError("--plot pictures simulated stopping times, so it takes no --record.")
    with jax.enable_x64(True):
        record = shared.read(options, pair[0])
        if isinstance(record, TimeTags):
            raise ValueError("A sequential test looks after each bin. Give --dt to bin the tags.")
        result = jax.device_get(sequential_test(pair[0], pair[1], record, **rule))
    if options.json:
        return to_json(fields_of(result))
    parts = result.hypothesis, result.bins, result.time, result.log_likelihood_ratio
    rows = [["trial", "decision", "bins", "time", "ln Λ"]] + [
        [str(k), _VERDICTS[side], f"{bins:,}", f"{time:.6g}", f"{ratio:.6g}"]
        for k, (side, bins, time, ratio) in enumerate(zip(*map(np.ravel, parts), strict=True))
    ]
    return "\n".join(
        [f"{record.bins:,} bins of {record.dt:g}, {_thresholds(result)}", *table(rows)]
    )
