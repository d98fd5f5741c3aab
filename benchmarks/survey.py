"""Work with no peer. A case is named `task/kind`, or `task` if it takes no model."""

from pathlib import Path
from typing import NamedTuple

import cases_files as files
import cases_records as records
import cases_sampled as sampled
import jax
from setting import Setting
from timing import Timing, timed

QUANTUM = "quantum counting pulsed sparse ket adaptive"
REVERSIBLE = f"{QUANTUM} markov gaussian diffusion hybrid discrete"
BINNED = f"{REVERSIBLE} mixture detected"
EVERY = f"{BINNED} tags"
EXTREME = "16-channels million-bins"

# A task, the kinds that it takes, and those of the default selection.
TASKS = [
    (records.simulate, f"{EVERY} {EXTREME}", f"{EVERY} {EXTREME}"),
    (records.filter, EVERY, "sparse ket diffusion hybrid detected"),
    (records.log_likelihood, f"{EVERY} {EXTREME}", f"quantum {EXTREME}"),
    (records.log_likelihood_jit, BINNED, "quantum"),
    (records.log_likelihood_grad, EVERY, "markov"),
    (records.log_likelihood_sweep, BINNED, "quantum"),
    (records.stream, BINNED, "gaussian"),
    (records.log_likelihood_ratio, EVERY, "adaptive"),
    (records.decide, EVERY, "discrete"),
    (records.posterior, EVERY, "mixture"),
    (records.sequential_test, BINNED, "pulsed"),
    (records.sequential_stream, BINNED, "markov"),
    (records.retrofilter, REVERSIBLE, "counting"),
    (records.smooth, "quantum counting markov gaussian diffusion hybrid", "quantum gaussian"),
    (records.weak_values, "quantum counting pulsed sparse discrete", "pulsed"),
    (records.past_probabilities, "quantum counting pulsed sparse discrete", "discrete"),
    (records.filter_wavefunctions, "quantum counting pulsed sparse", "sparse"),
    (records.diagnose, EVERY, "quantum"),
    (records.fit, EVERY, "markov"),
    (records.labelled_records, BINNED, "counting"),
    (sampled.error_probabilities, f"{BINNED} 16-channels", "quantum"),
    (sampled.error_probabilities_jit, BINNED, "quantum"),
    (sampled.error_probabilities_tilted, BINNED, "gaussian"),
    (sampled.error_probabilities_sweep, "quantum counting pulsed markov gaussian", "gaussian"),
    (sampled.resumable_errors, BINNED, "adaptive"),
    (sampled.exact_error_probabilities, "gaussian", "gaussian"),
    (sampled.confusion_matrix, BINNED, "discrete"),
    (sampled.sequential_errors, BINNED, "counting"),
    (sampled.expectation, BINNED, "pulsed"),
    (sampled.log_moment, BINNED, "gaussian"),
    (sampled.chernoff, BINNED, "markov"),
    (sampled.relative_entropy, BINNED, "counting"),
    (sampled.fisher_information, EVERY, "gaussian"),
    (sampled.measuring_time, BINNED, "markov"),
    (sampled.quantum_limit, "quantum counting pulsed sparse ket discrete", "quantum"),
    (sampled.riccati, "gaussian", "gaussian"),
    (sampled.steady_covariance, "gaussian", "gaussian"),
    (sampled.design_measurement, BINNED, "counting"),
    (files.write_record, EVERY, "quantum"),
    (files.save, EVERY, "quantum"),
    (files.command_errors, BINNED, "discrete"),
    (files.command_cache, "markov", "markov"),
    (files.command_bounds, BINNED, "gaussian"),
    (files.command_time, BINNED, "markov"),
    (files.command_sequential, BINNED, "markov"),
    (files.command_confusion, BINNED, "gaussian"),
    (files.command_simulate, BINNED, "counting"),
    (files.command_decide, EVERY, "tags"),
    (files.command_fit, EVERY, "markov"),
]
PLAIN = [
    sampled.optimise,
    sampled.find_ensembles,
    sampled.fit_oscillators,
    files.read_record,
    files.read_array,
    files.read_pieces,
    files.rebin,
    files.learn_readout,
]

CASES = {f"{task.__name__}/{kind}": task for task, kinds, _ in TASKS for kind in kinds.split()}
CASES |= {task.__name__: task for task in PLAIN}
DEFAULT = [f"{task.__name__}/{kind}" for task, _, kinds in TASKS for kind in kinds.split()]
DEFAULT += [task.__name__ for task in PLAIN]


class Surveyed(NamedTuple):
    timing: Timing
    unit: str
    compilations: tuple[int, int]  # in the first call, and in the later ones
    most_compilations: float


def run_case(name: str, size: str, precision: str, scratch: Path) -> Surveyed:
    jax.config.update("jax_enable_x64", precision == "float64")
    kind = name.partition("/")[2]
    (folder := scratch / f"{kind}-{size}-{precision}").mkdir(exist_ok=True)
    job = CASES[name](Setting(kind, size, precision, folder))
    jax.clear_caches()  # setting up may have compiled the same code

    counts = []

    def count(event: str, *_: object, **__: object) -> None:
        counts[-1] += event.endswith("backend_compile_duration")

    def run() -> object:
        counts.append(0)
        return job.run()

    jax.monitoring.register_event_duration_secs_listener(count)
    timing, result = timed(run, job.work, seconds=0.5)
    compilations = counts[0], sum(counts[1:])
    job.check(result)
    return Surveyed(timing, job.unit, compilations, job.compilations)
