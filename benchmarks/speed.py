"""Time qhtjax and check its results. A wrong result or a missed target exits with 1."""

import argparse
import concurrent.futures
import dataclasses
import faulthandler
import importlib
import multiprocessing
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
from timing import CORES, Timing, on_gpu
from workloads import GROUPS, WORKLOADS, Workload

PATIENCE = 300  # seconds for one process
Row = tuple[list[str], bool]  # its cells, and whether all is well


def apart(function: Callable, *arguments: Any, cached: bool = True) -> Any:
    """Call `function` in a new process: nothing is compiled yet, and no peer has set up JAX."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["qhtjax"])
    with concurrent.futures.ProcessPoolExecutor(1, context) as process:
        return process.submit(_call, function, arguments, cached).result()


def _call(function: Callable, arguments: tuple, cached: bool) -> Any:
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    jax.config.update("jax_enable_compilation_cache", cached)
    try:
        return function(*arguments)
    except Exception as error:  # JAX's own errors do not survive the way back
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


def machine() -> tuple[bool, str]:
    return on_gpu(), f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {CORES} cores"


def run_side(side: str, work: Workload) -> Timing:
    return getattr(importlib.import_module(f"side_{side}"), work.task)(work)


def median(timings: list[Timing]) -> Timing:
    first, rate = (
        statistics.median(getattr(x, name) for x in timings) for name in ("first", "rate")
    )
    return Timing(first, 1 / rate, 1, timings[-1].how)


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def compare(name: str, options: argparse.Namespace) -> Iterator[Row]:
    """One workload on every side, in turns."""
    work = dataclasses.replace(WORKLOADS[name], backend=options.backend)
    work = work.tiny() if options.tiny else work
    runs = {side: [] for side in ["qhtjax", *([] if options.side else work.peers)]}
    for _ in range(options.rounds):
        for side, timings in runs.items():
            timings.append(apart(run_side, side, work, cached=options.tiny or side != "qhtjax"))
    ours, peers = median(runs.pop("qhtjax")), {side: median(x) for side, x in runs.items()}

    ratio = ours.rate / max(x.rate for x in peers.values()) if peers else None
    targets = {}
    if ratio and work.targets:
        targets[f"{work.targets[options.gpu]}x"] = ratio >= work.targets[options.gpu]
    if ours.first >= work.first_call:
        targets[f"first call in {work.first_call} s"] = False
    targets = {} if options.tiny else targets
    cells = [
        f"{ours.rate:.2e}" + f" ({ours.how})" * bool(ours.how),
        "<br>".join(f"{side} {x.rate:.2e} ({x.how})" for side, x in peers.items()),
        f"{ratio:.3g}" if ratio else "",
        ", ".join(verdict(*each) for each in targets.items()),
        f"{ours.first:.1f} s",
    ]
    yield cells, all(targets.values())


def table(columns: list[str], names: list[str], rows: Callable, options: Any) -> bool:
    """Print each row when it is ready. One that fails does not stop the others."""

    def show(*cells: str) -> None:
        print("|", " | ".join([*cells, *[""] * (len(columns) - len(cells))]), "|", flush=True)

    if names:
        print()
        show(*columns)
        show(*["---"] * len(columns))
    well = True
    for name in names:
        try:
            for cells, met in rows(name, options):
                show(f"`{name}`", *cells)
                well &= met
        except Exception as error:
            traceback.print_exc()
            show(f"`{name}`", " ".join(f"**failed**: {error!s:.200}".replace("|", "/").split()))
            well = False
    return well


def parse(arguments: list[str] | None) -> argparse.Namespace:
    groups = {"all": [*WORKLOADS], "peers": [*WORKLOADS]} | GROUPS
    listing = "\n".join(f"{group}: {' '.join(names)}" for group, names in GROUPS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", default=["qubit"], help="rows, groups, peers or all")
    add("--rounds", type=int, default=1, help="processes for each side, in turns (default 1)")
    add("--side", choices=["qhtjax"], help="leave out the peers")
    add("--tiny", action="store_true", help="only check that everything runs and is right")
    add("--backend", default="auto", choices=["auto", "xla", "kernel"], help="for qubit errors")
    options = parser.parse_args(arguments)
    chosen = [name for given in options.names for name in groups.get(given, [given])]
    if unknown := set(chosen) - set(groups["all"]):
        parser.error(f"no such row or group: {', '.join(sorted(unknown))}. See --help.")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    options.names = list(dict.fromkeys(chosen))
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    options.gpu, description = apart(machine)
    print(f"{description}. Rates are steps a second, and trajectories for `mean-state`.")
    columns = ["workload", "qhtjax", "each peer at its best", "ratio", "target", "first call"]
    return int(not table(columns, options.names, compare, options))


if __name__ == "__main__":
    sys.exit(main())
