"""The `qhtjax` command."""

import argparse
import importlib.metadata
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax
import numpy as np

from qhtjax.cli import (
    bounds,
    cache,
    confusion,
    decide,
    errors,
    fit,
    measuring_time,
    scenario,
    sequential,
    simulate,
)

_COMMANDS = {
    "errors": errors,
    "bounds": bounds,
    "time": measuring_time,
    "sequential": sequential,
    "confusion": confusion,
    "decide": decide,
    "fit": fit,
    "simulate": simulate,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. Without `arguments`, it is the whole program."""
    if arguments is None:
        cache.keep_compiled_code()
    # argparse takes -1e-3 for an option, unless a space comes first.
    arguments = [
        f" {each}" if re.fullmatch(r"-([\d.]+e[-+]?\d+|inf)", each, re.I) else each
        for each in (sys.argv[1:] if arguments is None else arguments)
    ]
    try:
        parser = _parser()
        # The scenario comes straight after the command, and brings options of its own.
        named = len(arguments) > 1 and arguments[0] in _COMMANDS and arguments[1][:1] != "-"
        chosen = scenario.find(arguments[1]) if named else None
        options = _options(chosen, arguments)
        if chosen is None:
            parser.error("give SCENARIO straight after the command, before any option")
        with np.errstate(all="ignore"):  # what overflows is refused, in one line
            print(_COMMANDS[options.command].run(chosen, options))
    except (ValueError, OverflowError, OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
        message = " ".join(str(error).split()) or "Out of memory."
        print(f"qhtjax: error: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _options(chosen: scenario.Scenario | None, arguments: list[str]) -> argparse.Namespace:
    """An option that the scenario and the command both have must say whose it is."""
    options = _parser(chosen).parse_args([re.sub("^--command-", "--", x) for x in arguments])
    for name in getattr(options, "shared_names", ()):
        if any(each.split("=")[0] == f"--{name}" for each in arguments):
            raise ValueError(
                f"The scenario and the command both have --{name}. Write --scenario-{name} or "
                f"--command-{name}."
            )
    return options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, like any other bad input, and not a screen of usage."""
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def _parser(chosen: scenario.Scenario | None = None) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="qhtjax",
        description="Test hypotheses about a continuously measured quantum system.",
        epilog="Try `qhtjax errors rabi-frequency`. `qhtjax COMMAND --help` lists the scenarios.",
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("qhtjax"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        command.add_argument("scenario", metavar="SCENARIO", help=scenario.HELP)
        module.add_arguments(command, chosen)
        scenario.add_unknown(command)
        command.add_argument("--json", action="store_true", help="print JSON")
        if chosen is not None:
            command.set_defaults(shared_names=chosen.add_arguments(command))
    return parser
