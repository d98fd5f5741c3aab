"""SCENARIO: a built-in name, or a Python file that defines the hypotheses."""

import argparse
import contextlib
import dataclasses
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

from qhtjax import scenarios
from qhtjax.models.interface import AbstractModel, check_testable
from qhtjax.models.mixture.model import MixtureModel


@dataclasses.dataclass(frozen=True)
class Scenario:
    """A function that returns hypotheses, and the settings that suit its default parameters."""

    build: Callable[..., Any]
    dt: float | None = None
    duration: float | None = None
    path: Path | None = None
    trajectories: int = 100_000

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        parameters = inspect.signature(self.build).parameters.values()
        return [
            each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        ]

    def add_arguments(self, parser: argparse.ArgumentParser) -> list[str]:
        """One option for each parameter, with its line of the docstring as help.

        Returns the names that the command has too. Those become `--scenario-NAME`.
        """
        taken = []
        group = parser.add_argument_group("parameters of the scenario")
        notes = dict(re.findall(r"^ +(\w+): (.+)$", self.build.__doc__ or "", re.MULTILINE))
        for parameter in self._parameters:
            name, default = parameter.name, parameter.default
            required = default is parameter.empty
            note = notes.get(name, "") + ("" if required else f" (default: {default})")
            kind: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            if not isinstance(default, bool):
                convert = str if isinstance(default, str) else int_or_float
                kind = {"type": convert, "metavar": "VALUE"}
            kind |= {"dest": f"scenario.{name}", "default": default, "required": required}
            flag, kind["help"] = name.replace("_", "-"), note.replace("%", "%%")
            try:
                group.add_argument(f"--{flag}", **kind)
            except argparse.ArgumentError:
                group.add_argument(f"--scenario-{flag}", **kind)
                taken.append(flag)
        return taken

    def hypotheses(self, options: argparse.Namespace) -> tuple[AbstractModel, AbstractModel]:
        models = list(self.all_hypotheses(options).values())
        if len(models) != 2:
            raise ValueError(
                f"This command compares two hypotheses, not {len(models)}. Use `qhtjax confusion`."
            )
        return models[0], models[1]

    def all_hypotheses(self, options: argparse.Namespace) -> dict[str, AbstractModel]:
        """The hypotheses by name, after --unknown and --vary."""
        values = {each.name: getattr(options, f"scenario.{each.name}") for each in self._parameters}
        if options.weights and not options.unknown:
            raise ValueError("--weights belong to the values of --unknown.")
        if not getattr(options, "vary", None):
            return {f"h{k}": x for k, x in enumerate(self._composite(values, options))}
        name, points = self._sweep("--vary", options.vary)
        if options.unknown and self._sweep("--unknown", options.unknown)[0] == name:
            raise ValueError("--vary and --unknown must name different parameters.")
        versions = _versions(name, [self._composite(values | {name: x}, options) for x in points])
        models: dict[str, AbstractModel] = {}
        for k, each in enumerate(versions):
            labels = [f"h{k}"] if len(each) == 1 else [f"h{k}({name}={x:.10g})" for x in points]
            models |= dict(zip(labels, each, strict=True))
        return models

    def _composite(self, values: dict[str, Any], options: argparse.Namespace) -> list[Any]:
        if not options.unknown:
            return self._models(values)
        name, points = self._sweep("--unknown", options.unknown)
        versions = _versions(name, [self._models(values | {name: x}) for x in points])
        prior = {"weights": options.weights, "parameters": points}
        with jax.enable_x64(True):
            return [each[0] if len(each) == 1 else MixtureModel(each, **prior) for each in versions]

    def _models(self, values: dict[str, Any]) -> list[AbstractModel]:
        with _user_code(self.path):
            models = self.build(**values)
        if not isinstance(models, tuple | list) or len(models) < 2:
            raise ValueError("`hypotheses` must give two or more models, such as `(h0, h1)`.")
        check_testable(*models)
        return list(models)

    def _sweep(self, option: str, words: list[str]) -> tuple[str, list[float]]:
        name = words[0].replace("-", "_")
        known = [x.name for x in self._parameters if not isinstance(x.default, str | bool)]
        if name not in known:
            raise ValueError(
                f"{option} takes a numeric parameter: {', '.join(known) or 'none here'}."
            )
        try:
            points = list(map(int_or_float, words[1:]))
        except ValueError:
            points = []
        if len(points) < 2 or len(set(points)) < len(points):
            raise ValueError(f"{option} takes a name, and then two or more different numbers.")
        return name, points


def _versions(name: str, built: list[list[Any]]) -> list[list[Any]]:
    """For each hypothesis, its model at each value of a parameter, or one if all are equal."""
    if len(set(map(len, built))) > 1:
        raise ValueError(f"The number of hypotheses must not depend on `{name}`.")
    with jax.enable_x64(True):
        versions = [
            list(each[:1] if eqx.tree_equal(*each) else each) for each in zip(*built, strict=True)
        ]
    if all(len(each) == 1 for each in versions):
        raise ValueError(f"No hypothesis depends on `{name}`.")
    return versions


def add_unknown(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unknown",
        nargs="+",
        metavar=("NAME", "VALUE"),
        help="make each hypothesis that depends on this parameter a mixture over these values",
    )
    parser.add_argument(
        "--weights", type=float, nargs="+", metavar="P", help="of those values (default: equal)"
    )


def add_vary(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vary",
        nargs="+",
        metavar=("NAME", "VALUE"),
        help="split each hypothesis that depends on this parameter into one for each value",
    )


def int_or_float(text: str) -> float:
    return int(text) if text.lstrip("+-").isdigit() else float(text)


_BUILT_IN = {
    "rabi-frequency": Scenario(scenarios.rabi_frequency, dt=0.05, duration=20.0),
    "blinking-emitter": Scenario(scenarios.blinking_emitter, dt=1e-6, duration=4e-5),
    "antibunching": Scenario(scenarios.antibunching, dt=1e-8, duration=1e-5),
    "force-detection": Scenario(scenarios.force_detection, dt=0.1, duration=10.0),
    "magnetometer": Scenario(scenarios.magnetometer, dt=0.02, duration=20.0, trajectories=4000),
    "energy-quantization": Scenario(scenarios.energy_quantization, dt=0.025, duration=5.0),
    "quadrature-equivalence": Scenario(
        scenarios.quadrature_equivalence, dt=0.05, duration=2.0, trajectories=50
    ),
    "qubit-readout": Scenario(scenarios.qubit_readout, dt=0.005, duration=1.0),
    "dispersive-readout": Scenario(
        scenarios.dispersive_readout, dt=0.008, duration=0.6, trajectories=20_000
    ),
    "ion-readout": Scenario(scenarios.ion_readout, dt=1e-5, duration=1e-3, trajectories=4_000_000),
}

HELP = (
    f"{', '.join(_BUILT_IN)}, or a Python file that defines `h0` and `h1`, or a list or "
    "function `hypotheses`. Add --help after it to see its parameters."
)


def find(name: str) -> Scenario:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    path = Path(name)
    if path.suffix != ".py" or not path.is_file():
        raise ValueError(
            f"SCENARIO must be {', '.join(_BUILT_IN)} or a .py file, and {name!r} is none."
        )
    sys.path.insert(0, str(path.resolve().parent))  # as for any script
    with _user_code(path):
        names = runpy.run_path(name)
    times = names.get("dt"), names.get("duration")
    if callable(names.get("hypotheses")):
        return Scenario(names["hypotheses"], *times, path)
    if isinstance(names.get("hypotheses"), list | tuple):
        return Scenario(lambda: names["hypotheses"], *times, path)
    if "h0" in names and "h1" in names:
        return Scenario(lambda: (names["h0"], names["h1"]), *times, path)
    raise ValueError(f"{path} must define `h0` and `h1`, or `hypotheses` as a list or a function.")


@contextlib.contextmanager
def _user_code(path: Path | None) -> Iterator[None]:
    """Build models in float64, keep prints out of the results, and report a fault by its line."""
    try:
        with jax.enable_x64(True), contextlib.redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        if path is None:
            raise
        frames = traceback.walk_tb(error.__traceback__)
        lines = [f", line {n}" for frame, n in frames if Path(frame.f_code.co_filename) == path]
        raise ValueError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
