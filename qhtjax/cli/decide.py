"""Decide which hypothesis a record supports."""

import argparse
import math
from pathlib import Path
from typing import Any

import jax

from qhtjax.cli import options as shared
from qhtjax.cli.output import fields_of, to_json
from qhtjax.cli.scenario import Scenario, add_vary
from qhtjax.decision.likelihood_ratio import posterior
from qhtjax.decision.rules import decide
from qhtjax.inference.filtering import filter
from qhtjax.models.mixture.model import MixtureModel
from qhtjax.records.record import Record


def add_arguments(parser: argparse.ArgumentParser, scenario: Scenario | None) -> None:
    add = parser.add_argument
    add("record", metavar="RECORD", type=Path, help=shared.RECORD)
    add("--dt", type=float, help="the bin width in the model's unit of time; outcomes need none")
    shared.add_reading(parser)
    shared.add_priors(parser)
    add("--costs", type=float, nargs=2, metavar=("FALSE_ALARM", "MISS"), help="(default: 1 1)")
    add("--log-threshold", type=float, help="decide for h1 from this ln Λ, not by Bayes's rule")
    add_vary(parser)


def run(scenario: Scenario, options: argparse.Namespace) -> str:
    named = scenario.all_hypotheses(options)
    names, models = list(named), list(named.values())
    with jax.enable_x64(True):
        record = shared.read(options, models[0])
        found = jax.device_get(_choose(models, record, options))
        parts = {
            x: _parts(model, record)
            for x, model in named.items()
            if isinstance(model, MixtureModel)
        }
    trials = math.prod(record.batch_shape)
    if options.json:
        sizes = {"bins": record.bins, "trials": trials}
        return to_json(found | sizes | {"hypotheses": names, "composite": parts})
    batch = f"{trials:,} trials of " if trials > 1 else ""
    unit = "outcomes" if models[0].alternatives else f"bins of {record.dt:g}"
    lines = [
        f"record     {batch}{record.bins:,} {unit}",
        f"posterior  {_listed(names, found['posterior'])}",
        f"decision   {names[found['hypothesis']]}",
    ]
    if len(models) == 2:
        lines.insert(1, f"ln Λ       {found['log_likelihood_ratio']:.6g}")
        lines[-1] += f" (threshold ln Λ = {found['log_threshold']:.6g})"
    for name, part in parts.items():
        labels = range(len(part["posterior"])) if part["parameters"] is None else part["parameters"]
        mean = " (mean over the trials)" if trials > 1 else ""
        lines.append(
            f"within {name}  {_listed([f'{x}:' for x in labels], part['posterior'])}{mean}"
        )
    return "\n".join(lines)


def _listed(names: list[str], probabilities: Any) -> str:
    return ", ".join(f"{name} {x:.6g}" for name, x in zip(names, probabilities, strict=True))


def _choose(models: list[Any], record: Record, options: argparse.Namespace) -> dict[str, Any]:
    rule = {name: getattr(options, name) for name in ("priors", "costs", "log_threshold")}
    if len(models) == 2:
        result = decide(models[0], models[1], record, combine=True, **rule)
        return fields_of(result) | {"hypothesis": result.hypothesis}
    if options.costs or options.log_threshold is not None:
        raise ValueError("--costs and --log-threshold are for two hypotheses. Use --priors.")
    probabilities = posterior(models, record, priors=options.priors, combine=True)
    return {
        "posterior": probabilities,
        "hypothesis": len(models) - 1 - probabilities[::-1].argmax(),
    }


def _parts(model: MixtureModel, record: Record) -> dict[str, Any]:
    """The posterior over a mixture's models. Each trial draws its own, so theirs are averaged."""
    states = filter(model, record, save_every=None, save_states=False).final_state
    mean = states.reshape(-1, len(model.models)).mean(0)
    return jax.device_get({"parameters": model.parameters, "posterior": mean})
