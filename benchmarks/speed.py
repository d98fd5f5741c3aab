"""Time qhtjax beside its peers, in float32 and at the same dt. A missed target exits with 1."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import workloads

SCRIPTS = {
    "sides.py": workloads.WORKLOADS,
    "gradient.py": workloads.GRADIENT_WORKLOADS,
    "kalman.py": workloads.KALMAN_WORKLOADS,
    "markov.py": workloads.MARKOV_WORKLOADS,
}
WORKLOADS = {name: each for group in SCRIPTS.values() for name, each in group.items()}
FIRST_CALL_TARGET = 5.0  # seconds, for a value without its gradient


def run_side(side: str, workload: str, backend: str) -> dict:
    script = next(script for script, group in SCRIPTS.items() if workload in group)
    command = [sys.executable, str(Path(__file__).with_name(script)), side, workload, backend]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=["qubit"], help=f"all, or of {[*WORKLOADS]}"
    )
    parser.add_argument("--rounds", type=int, default=3, help="processes for each side, in turns")
    parser.add_argument("--backend", default="auto", choices=["auto", "xla", "kernel"])
    options = parser.parse_args()
    names = list(WORKLOADS) if options.workloads == ["all"] else options.workloads
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")

    missed = False
    print(
        "| workload | qhtjax, steps/s | peer, steps/s | ratio | first call | the peer at its best |"
    )
    print("| --- " * 6 + "|")
    for name in names:
        runs: dict[str, list[dict]] = {"qhtjax": [], "peer": []}
        for turn in range(options.rounds):
            for side, results in runs.items():
                print(f"{name}: {side}, round {turn + 1}", file=sys.stderr)
                results.append(run_side(side, name, options.backend))
        ours, theirs = (statistics.median(x["rate"] for x in results) for results in runs.values())
        first = statistics.median(x["first"] for x in runs["qhtjax"])
        peer, verdict = max(runs["peer"], key=lambda x: x["rate"]), ""
        if targets := WORKLOADS[name].targets:
            met = ours / theirs >= targets[peer["gpu"]]
            met &= first < FIRST_CALL_TARGET or name in workloads.GRADIENT_WORKLOADS
            verdict = f" (target {targets[peer['gpu']]}: {'met' if met else 'missed'})"
            missed |= not met
        cells = (
            name,
            f"{ours:.2g}",
            f"{theirs:.2g}",
            f"{ours / theirs:.2g}{verdict}",
            f"{first:.1f} s",
        )
        print("|", " | ".join([*cells, peer["how"]]), "|", flush=True)
    print(f"\n{peer['system']}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
