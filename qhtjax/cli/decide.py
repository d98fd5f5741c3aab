"""Decide which hypothesis a record supports."""

import argparse
import math
from pathlib import Path

import jax

from qhtjax.cli.output import to_json
from qhtjax.cli.scenario import Scenario
from qhtjax.decision.rules import decide
from qhtjax.records.files import read_record


def add_arguments(parser: argparse.ArgumentParser, scenario: Scenario | None) -> None:
    add = parser.add_argument
    add(
        "record",
        metavar="RECORD",
        type=Path,
        help="a CSV or .npy file with a row for each bin and a column for each channel",
    )
    add("--dt", type=float, help="the bin width in the model's unit of time; outcomes need none")
    add("--values", choices=["increments", "samples"], help="whether currents are dY or dY/dt")
    add("--columns", type=int, nargs="+", metavar="N", help="the columns to use, counted from 0")
    add("--priors", type=float, nargs=2, metavar=("H0", "H1"), help="(default: 0.5 0.5)")
    add("--costs", type=float, nargs=2, metavar=("FALSE_ALARM", "MISS"), help="(default: 1 1)")
    add("--log-threshold", type=float, help="decide for h1 from this ln Λ, not by Bayes's rule")


def run(scenario: Scenario, options: argparse.Namespace) -> str:
    with jax.enable_x64(True):
        h0, h1 = scenario.hypotheses(options)
        if options.dt is None and not h0.alternatives:
            raise ValueError("Give --dt, the bin width in the model's unit of time.")
        record = read_record(
            options.record,
            dt=options.dt,
            kinds=h0.channel_kinds,
            values=options.values,
            columns=options.columns,
        )
        rule = {name: getattr(options, name) for name in ("priors", "costs", "log_threshold")}
        result = decide(h0, h1, record, combine=True, **rule)
        hypothesis, result = int(result.hypothesis), jax.device_get(result)
    trials = math.prod(record.batch_shape)
    if options.json:
        names = "log_likelihood_ratio", "posterior", "log_threshold"
        fields = {name: getattr(result, name) for name in names}
        return to_json(fields | {"hypothesis": hypothesis, "bins": record.bins, "trials": trials})
    batch = f"{trials:,} trials of " if trials > 1 else ""
    unit = "outcomes" if h0.alternatives else f"bins of {record.dt:g}"
    return "\n".join(
        [
            f"record     {batch}{record.bins:,} {unit}",
            f"ln Λ       {result.log_likelihood_ratio:.6g}",
            f"posterior  h0 {result.posterior[0]:.6g}, h1 {result.posterior[1]:.6g}",
            f"decision   h{hypothesis} (threshold ln Λ = {result.log_threshold:.6g})",
        ]
    )
