"""Decide which hypothesis a record supports, and check that it fits."""

import argparse
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from qhtjax.cli import options as shared
from qhtjax.cli.checking import Fit, check_fit
from qhtjax.cli.output import fields_of, to_json
from qhtjax.cli.scenario import Scenario, add_vary
from qhtjax.decision.likelihood_ratio import posterior
from qhtjax.decision.rules import decide
from qhtjax.inference.filtering import filter
from qhtjax.inference.streaming import stream
from qhtjax.models.mixture.model import MixtureModel
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags


def add_arguments(parser: argparse.ArgumentParser, scenario: Scenario | None) -> None:
    add = parser.add_argument
    add("record", metavar="RECORD", type=Path, help=shared.RECORD)
    add("--dt", type=float, help="the bin width in the model's unit of time; outcomes need none")
    shared.add_reading(parser)
    shared.add_priors(parser)
    errors = "FALSE_ALARM", "MISS"
    add("--costs", type=float, nargs=2, metavar=errors, help="of the two errors (default: 1 1)")
    add("--log-threshold", type=float, help="decide for h1 from this ln Λ, not by Bayes's rule")
    add("--fit-level", type=float, default=0.01, help="the p-value of a misfit (default: 0.01)")
    add_vary(parser)
    shared.add_plot(parser)


class _Streamed:
    """The pieces of a large file. It keeps the first, and counts the bins as they pass."""

    def __init__(self, pieces: Any) -> None:
        self.pieces, self.first = pieces, next(iter(pieces))
        self.bins = pieces.bins  # which a text file does not tell in advance

    def __iter__(self) -> Iterator[Record]:
        passed = 0
        for piece in self.pieces:
            passed += piece.bins
            yield piece
        self.bins = passed


def run(scenario: Scenario, options: argparse.Namespace) -> str:
    shared.check_plot(options.plot, options.overwrite)
    if not 0 < options.fit_level < 1:
        raise ValueError("--fit-level must lie between 0 and 1.")
    named = scenario.all_hypotheses(options)
    names, models = list(named), list(named.values())
    with jax.enable_x64(True):
        record = shared.read(options, models[0], pieces=True)
        record = record if isinstance(record, Record | TimeTags) else _Streamed(record)
        first = record.first if isinstance(record, _Streamed) else record
        found = jax.device_get(_choose(models, record, options))
        parts = {x: _parts(y, record) for x, y in named.items() if isinstance(y, MixtureModel)}
        winner, sizes = int(found["hypothesis"]), _sizes(record, first)
        whole = not isinstance(record, _Streamed) or record.first.bins == record.bins
        fit = check_fit(models[winner], first, whole, options.fit_level)
        if options.plot:
            shared.save_plot(_picture(named, first, whole, found, fit), options.plot)
    if options.json:
        more = {"hypotheses": names, "composite": parts, "fit": fit.fields()}
        return to_json(found | sizes | more)

    doubt = {True: "", False: " (unreliable: see the fit)", None: " (unchecked)"}[fit.fits]
    decision, rows = names[winner], [("record", _described(first, sizes))]
    if len(models) == 2:
        rows.append(("ln Λ", f"{found['log_likelihood_ratio']:.6g}"))
        decision += f" (threshold ln Λ = {found['log_threshold']:.6g})"
    rows += [("posterior", _listed(names, found["posterior"]) + doubt), ("decision", decision)]
    for name, part in parts.items():
        labels = range(len(part["posterior"])) if part["parameters"] is None else part["parameters"]
        mean = " (mean over the trials)" if sizes["trials"] > 1 else ""
        rows.append(
            (f"within {name}", _listed([f"{x}:" for x in labels], part["posterior"]) + mean)
        )
    rows += [("" if k else "fit", line) for k, line in enumerate(fit.lines(names[winner]))]
    return "\n".join(f"{head:<9}  {text}" for head, text in rows)


def _sizes(record: Any, first: Record | TimeTags) -> dict[str, Any]:
    trials = {"trials": math.prod(first.batch_shape)}
    if isinstance(record, TimeTags):
        return {"clicks": int(np.sum(record.clicks)), "duration": record.duration} | trials
    return {"bins": record.bins} | trials


def _described(record: Record | TimeTags, sizes: dict[str, Any]) -> str:
    batch = f"{sizes['trials']:,} trials of " if sizes["trials"] > 1 else ""
    if isinstance(record, TimeTags):
        return f"{sizes['clicks']:,} clicks in {batch or 'a time of '}{record.duration:g}"
    unit = f"bins of {record.dt:g}" if record.outcomes is None else "outcomes"
    most = "" if record.lengths is None else "up to "
    return f"{batch}{most}{sizes['bins']:,} {unit}{'' if record.gaps is None else ', with gaps'}"


def _picture(named: dict[str, Any], record: Any, whole: bool, found: dict, fit: Fit) -> Any:
    """Of the winner and the best of the others, on one trial."""
    from qhtjax.plot.trials import overview

    winner = int(found["hypothesis"])
    rival = next(k for k in np.argsort(-found["posterior"]).tolist() if k != winner)
    names = [list(named)[k] for k in sorted((rival, winner))]
    one = record[(0,) * len(record.batch_shape)] if record.batch_shape else record
    shown: Any = {"chosen": int(winner > rival), "diagnosis": fit.diagnosis, "names": names}
    figure = overview(named[names[0]], named[names[1]], one, **shown)
    parts = ([] if whole else ["the start"]) + (["the first trial"] if record.batch_shape else [])
    figure.axes[0].set_title(" of ".join(parts or ["the record"]), loc="left", size="medium")
    return figure


def _listed(names: list[str], probabilities: Any) -> str:
    return ", ".join(f"{name} {x:.6g}" for name, x in zip(names, probabilities, strict=True))


def _choose(models: list[Any], record: Any, options: argparse.Namespace) -> dict[str, Any]:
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


def _parts(model: MixtureModel, record: Any) -> dict[str, Any]:
    """The posterior over a mixture's models. Each trial draws its own, so theirs are averaged."""
    if isinstance(record, _Streamed):
        pieces = stream(model, dt=record.first.dt, start=record.first.start)
        states = functools.reduce(pieces.update, record, pieces.init()).state
    else:
        states = filter(model, record, save_every=None, save_states=False).final_state
    mean = states.reshape(-1, len(model.models)).mean(0)
    return jax.device_get({"parameters": model.parameters, "posterior": mean})
