"""Estimate how often each of several hypotheses is taken for each other one."""

import argparse

import jax

from qhtjax.cli import options as shared
from qhtjax.cli.output import cells, fields_of, table, to_json
from qhtjax.cli.scenario import Scenario, add_vary
from qhtjax.decision.confusion import confusion_matrix


def add_arguments(parser: argparse.ArgumentParser, scenario: Scenario | None) -> None:
    add_vary(parser)
    shared.add_priors(parser)
    shared.add_sampling(parser, scenario)
    shared.add_plot(parser)


def run(scenario: Scenario, options: argparse.Namespace) -> str:
    shared.check_plot(options.plot, options.overwrite)
    models = scenario.all_hypotheses(options)
    names = list(models)
    with jax.enable_x64(options.float64):
        run = shared.sampling(options) | {
            "priors": options.priors,
            "confidence": options.confidence,
        }
        result = jax.device_get(confusion_matrix(list(models.values()), **run))
    if options.plot:
        from qhtjax.plot.decisions import confusion, picture

        shared.save_plot(picture(confusion, result, labels=names), options.plot)
    if options.json:
        return to_json(shared.settings(options) | {"hypotheses": names} | fields_of(result))

    def entry(index: tuple[int, int]) -> str:
        value, error = cells(result.matrix, index)[0], result.matrix.standard_error[index]
        return f"{value} ± {error:.2g}" if result.matrix.value[index] else value

    rows = [["true \\ decided", *names]]
    rows += [[name, *(entry((i, j)) for j in range(len(names)))] for i, name in enumerate(names)]
    value, interval = cells(result.bayes_error)
    total = f"Bayes error {value}, {options.confidence * 100:g}% interval {interval}"
    return "\n".join([shared.heading(options), *table(rows), total])
