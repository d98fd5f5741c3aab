"""What the stored files were made from. A case never changes once it has a file: add another."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import qhtjax as qht

HERE = Path(__file__).parent
DT, BINS = 0.05, 40

X, Z, LOWER = np.array([[0, 1.0], [1, 0]]), np.diag([1.0, -1]), np.array([[0, 0], [1.0, 0]])


def lowering(levels):
    return scipy.sparse.diags_array(np.sqrt(np.arange(1.0, levels)), offsets=1, format="csr")


def level(signal):
    return qht.MarkovModel(rates=[[0]], initial=[1], signals=[signal])


def cavity(drive, levels=20, efficiency=0.8):
    """It stays in a coherent state, of the amplitude `2·drive·(1 - exp(-t/2))`."""
    a = lowering(levels)
    return qht.QuantumModel(
        hamiltonian=1j * drive * (a.T - a),
        initial=np.eye(levels)[0],
        detectors=[qht.Homodyne(a, efficiency=efficiency)],
    )


def probed(amplitude):
    """A qubit at rest, whose signal is twice this function of time."""
    return qht.QuantumModel(initial=[1, 0], detectors=[qht.Homodyne(qht.Modulated(amplitude, Z))])


class Run(NamedTuple):
    """A test between known signals, which differ by `difference(t)`.

    Attributes:
        chunks: After how many the run was interrupted.
    """

    pair: Callable
    difference: Callable
    options: dict
    chunks: int | None = None

    def resume(self, path, pair=None, **changes):
        options = {"key": jax.random.key(7), "dt": DT, "duration": DT * BINS, "progress": False}
        options |= self.options | changes
        return qht.resumable_errors(*(pair or self.pair()), checkpoint=path, **options)


_DIRECT = {"trajectories": 1024, "chunk_size": 256, "roc_thresholds": [-1.0, 1.0]}
_TILTED = {"trajectories": 1024, "sampler": "tilted", "save_every": 20, "roc_thresholds": [0.0]}
RUNS = {
    "direct-finished": Run(lambda: (level(0), level(1)), np.ones_like, {"trajectories": 10**6}),
    "direct-cavity": Run(
        lambda: (cavity(0.25), cavity(0.75)),
        lambda t: -2 * 0.8**0.5 * np.expm1(-t / 2),
        _DIRECT,
        chunks=6,
    ),
    "direct-function": Run(
        functools.cache(lambda: (probed(lambda t: 0 * t), probed(lambda t: 0.75 * jnp.sin(t)))),
        lambda t: 1.5 * np.sin(t),
        _DIRECT,
        chunks=3,
    ),
    "tilted-finished": Run(lambda: (level(0), level(5)), lambda t: 5 + 0 * t, _TILTED),
    "tilted-false-alarm": Run(
        lambda: (level(0), level(5)), lambda t: 5 + 0 * t, _TILTED | {"false_alarm": 1e-4}, 36
    ),
}


def currents(*means):
    """Two records of one current, whose mean steps through `means`."""
    noise = np.sqrt(2 * DT) * np.sin(np.arange(2.0 * BINS) ** 2).reshape(2, BINS, 1)
    return noise + DT * np.repeat(means, BINS // len(means))[:, None]


def clicks():
    return (np.arange(2 * BINS) % 7 == 3).astype(int).reshape(2, BINS, 1)


def atom(drive, detector=None):
    detector = detector or qht.Homodyne(LOWER, efficiency=0.8, phase=1.0)
    return qht.QuantumModel(hamiltonian=drive * X, initial=[0, 1], detectors=[detector])


def switch(**emission):
    return qht.MarkovModel(rates=[[0, 0.5], [1, 0]], initial=[0.25, 0.75], **emission)


def mirror(rate=1.0):
    return qht.GaussianModel(
        dynamics=[[-rate, 1], [-1, -rate]],
        process_noise=np.eye(2),
        observation=[[2, 0]],
        initial_mean=[1, 0],
        initial_covariance=np.eye(2),
    )


def _still(operator):
    levels = operator.shape[0]
    detectors = [qht.Homodyne(operator)]
    return qht.QuantumModel(initial=np.full(levels, levels**-0.5), detectors=detectors)


def _adaptive():
    flip = qht.FiniteStateController(settings=[[0.5], [-0.5]], transitions=[[1], [0]])
    return atom(1.0, qht.Adaptive([qht.Counter(LOWER, efficiency=0.8)], flip))


def _diffusion():
    return qht.DiffusionModel(
        drift=lambda x: -x,
        diffusion=1.0,
        observation=lambda x: x,
        initial=lambda x: jnp.exp(-(x**2)),
        grid=qht.Axis(-5, 5, 40),
    )


def _discrete():
    turn = np.array([[0.8, -0.6], [0.6, 0.8]])
    kraus = [turn @ np.diag(x) for x in ([0.6, 0.8], [0.8, 0.6])]
    return qht.DiscreteModel(kraus=kraus, initial=[1, 0])


# The first half of this record takes a level down by about e⁻²⁰⁰, and the second brings it back.
_THERE_AND_BACK = {"increments": currents(10, -10)}
_CURRENT = {"increments": currents(1)}
STREAMS = {
    "rescaled-qubit": (lambda: _still(5 * Z), _THERE_AND_BACK),
    "rescaled-sparse": (
        lambda: _still(scipy.sparse.diags_array(np.linspace(-5, 5, 20))),
        _THERE_AND_BACK,
    ),
    "rescaled-chain": (
        lambda: qht.MarkovModel(rates=np.zeros((2, 2)), initial=[0.5, 0.5], signals=[10, -10]),
        _THERE_AND_BACK,
    ),
    "qubit": (lambda: atom(1.0), _CURRENT),
    "sparse": (lambda: cavity(0.75), _CURRENT),
    "kets": (lambda: cavity(0.75, 65, 1.0), _CURRENT),
    "adaptive": (_adaptive, {"counts": clicks()}),
    "markov": (
        lambda: switch(signals=[-1, 2]),
        _CURRENT | {"gaps": clicks()[..., 0] > 0},
    ),
    "diffusion": (_diffusion, _CURRENT),
    "gaussian": (mirror, _CURRENT),
    "hybrid": (lambda: qht.HybridModel(hidden=switch(), system=[atom(0.0), atom(1.0)]), _CURRENT),
    "discrete": (_discrete, {"outcomes": clicks()}),
    "mixture": (lambda: qht.MixtureModel([level(0), switch(signals=[-1, 2])]), _CURRENT),
    "detected": (
        lambda: qht.DetectedModel(switch(signals=[-1, 2]), bandwidths=3.0, white_noise=0.2),
        _CURRENT,
    ),
}


def halves(name):
    """A stream, and the two pieces of its record."""
    model, fields = STREAMS[name]
    record = qht.Record(dt=DT, **fields)
    return qht.stream(model(), dt=DT), record.window(0, BINS // 2), record.window(BINS // 2)


def sparse_model(name, convert=scipy.sparse.csr_array):
    """20 levels, with operators on a few bands or with one element on each of many."""
    levels = np.arange(20)
    link = lowering(20).toarray() / 4 if name == "banded" else np.zeros((20, 20))
    if name == "scattered":
        link[levels, (7 * levels + 3) % 20] = link[levels, 19 - levels] = 0.25 + levels / 64
    return qht.QuantumModel(
        hamiltonian=convert(np.diag(levels / 8)) + qht.Modulated(0.5, convert(link + link.T)),
        initial=np.eye(20)[2],
        detectors=[qht.Counter(convert(link), efficiency=0.5, dark_rate=0.25)],
        dissipators=[convert(0.5j * link.T)],
        truncated=False,
    )


def sequential():
    """A sequential test, and the two pieces of a record that decides it in the second."""
    record = qht.Record(dt=DT, increments=currents(1, 8))
    test = qht.sequential_stream(level(0), level(2), dt=DT, log_thresholds=(-8, 8))
    return test, record.window(0, BINS // 2), record.window(BINS // 2)


def shots():
    """IQ shots of two classes, and their labels."""
    labels = np.arange(2000) % 2
    noise = np.random.RandomState(0).normal(size=(2000, 6, 2)) @ [1, 1j]
    return 2 * labels[:, None] + noise, labels
