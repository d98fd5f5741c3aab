"""Each task in qhtjax, called as a user would call it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import answers
import bias
import jax
import numpy as np
from timing import Timing, on_gpu, require, timed
from workloads import DRIVE, RIVAL_DRIVE, Workload

import qhtjax as qht

DETECTORS = {"homodyne": qht.Homodyne, "heterodyne": qht.Heterodyne, "counting": qht.Counter}
CHECKED_RECORDS = 64


def _model(work: Workload, hamiltonian: object = None, initial: object = None) -> qht.QuantumModel:
    return qht.QuantumModel(
        hamiltonian=work.hamiltonian() if hamiltonian is None else hamiltonian,
        initial=work.ket if initial is None else initial,
        detectors=[DETECTORS[work.detection](work.lowering, efficiency=work.efficiency)],
        truncated=False,  # every side solves the same finite system
    )


def _sampling(work: Workload) -> tuple[int, dict]:
    count = work.trajectories[on_gpu()]
    span = {"dt": work.dt, "duration": work.duration, "trajectories": count}
    return count, span | {"key": jax.random.key(0), "progress": False}


def errors(work: Workload) -> Timing:
    count, options = _sampling(work)
    models = _model(work, work.hamiltonian(RIVAL_DRIVE)), _model(work)
    timing, found = timed(
        lambda: qht.error_probabilities(*models, backend=work.backend, **options),
        2 * count * work.bins,
    )
    answers.check_errors(work, [found.false_alarm.value, found.miss.value], count)
    return timing


def simulate(work: Workload) -> Timing:
    (count, options), model = _sampling(work), _model(work)
    options["kets"] = work.efficiency == 1  # as the peers return
    timing, states = timed(
        lambda: qht.simulate(model, save_record=False, **options).final_state, count * work.bins
    )
    answers.check_states(work, states, bias=1e-3)
    return timing


def splitting(work: Workload, dt: float) -> bias.Step:
    """The solver's own step, read from `filter`. It draws with the bin's mean and variance."""
    kets = np.array([[1, 0], [0, 1], [1, 1], [1, 1j]]) / np.sqrt([[1], [1], [2], [2]])
    starts, currents = np.einsum("ni,nj->nij", kets, kets.conj()), np.array([-1.0, 0, 1])
    with jax.enable_x64(True):
        record = qht.Record(dt=dt, increments=dt**0.5 * currents[:, None, None])
        runs = [qht.filter(_model(work, initial=x), record, progress=False) for x in starts]
        ends = [np.exp(x.log_likelihood)[:, None] * np.reshape(x.final_state, (3, 4)) for x in runs]
    maps = np.linalg.solve(starts.reshape(4, 4), np.stack(ends, 1)).mT
    terms = np.tensordot(np.linalg.inv(np.vander(currents, increasing=True)), maps, 1)

    def draw(states: np.ndarray, noise: np.ndarray) -> np.ndarray:
        constant, linear, square = (answers.TRACE @ terms @ states).real
        return linear + np.sqrt(constant + 3 * square - linear**2) * noise

    return bias.kraus_step(terms, draw)


def mean_state(work: Workload) -> Timing:
    (count, options), model = _sampling(work), _model(work)
    steps = bias.fewest_steps(work, splitting, order=2)
    options |= {"dt": work.dt / steps, "save_every": steps, "observables": list(answers.PAULIS)}
    jax.clear_caches()
    run = functools.partial(qht.expectation, model, lambda run: run.expectations, **options)
    timing, means = timed(run, count, f"dt = {work.dt / steps:.2g}")
    answers.check_bloch(work, means.value, count)
    return timing


def long_record(work: Workload) -> Timing:
    model, record = _model(work), qht.Record(dt=work.dt, increments=work.noise())
    timing, state = timed(
        lambda: qht.filter(model, record, save_every=None, progress=False).final_state, work.bins
    )
    answers.check_last_state(work, state, 2e-3)
    return timing


def gradient(work: Workload) -> Timing:
    count, options = _sampling(work)

    def mean(drive: float) -> jax.Array:
        model = _model(work, drive * work.hamiltonian(1.0))
        return qht.expectation(model, lambda run: run.final_state[1, 1].real, **options).value

    both = jax.jit(jax.value_and_grad(mean)) if work.jit else jax.value_and_grad(mean)
    timing, found = timed(lambda: both(DRIVE), count * work.bins)
    answers.check_gradient(work, found, count, bias=1e-4)
    return timing


class Drawn(NamedTuple):
    """A model, records of it, and the float64 log-likelihoods of the first few."""

    model: qht.AbstractModel
    record: qht.Record
    exact: np.ndarray


def _draw(work: Workload, model: qht.AbstractModel) -> Drawn:
    record = qht.simulate(model, **_sampling(work)[1]).record
    with jax.enable_x64(True):
        exact = qht.log_likelihood(model, record[:CHECKED_RECORDS], progress=False)
    return Drawn(model, record, np.asarray(exact))


def mirror(work: Workload) -> Drawn:
    """The mirror with its random force, which has 3 states."""
    return _draw(work, qht.scenarios.force_detection()[1])


def chain(work: Workload) -> Drawn:
    """A chain with every rate non-zero."""
    size, rng = work.size, np.random.default_rng(0)
    model = qht.MarkovModel(
        rates=rng.uniform(0.5, 1.5, (size, size)) / (size - 1),
        initial=np.full(size, 1 / size),
        signals=np.linspace(-2, 2, size),
    )
    return _draw(work, model)


def _likelihoods(drawn: Drawn, allowed: Callable[[np.ndarray], object]) -> Timing:
    model, record, exact = drawn
    jax.clear_caches()
    timing, found = timed(
        lambda: qht.log_likelihood(model, record, progress=False), record.increments.size
    )
    require(found[:CHECKED_RECORDS], exact, allowed(exact))
    return timing


def kalman(work: Workload) -> Timing:
    return _likelihoods(mirror(work), lambda exact: 1e-4 * abs(exact))


def markov(work: Workload) -> Timing:
    return _likelihoods(chain(work), lambda _: 1e-3)
