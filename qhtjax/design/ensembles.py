"""Finding physically realizable ensembles."""

import itertools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
import scipy.linalg
import scipy.sparse.csgraph
import scipy.special
import tqdm
from jax import Array

from qhtjax.design.channels import Channels, cycle, input_precision
from qhtjax.design.search import Edges, Frame, Solutions, descend, random_kets
from qhtjax.engine.noise import check_key
from qhtjax.linear.sparse import dagger
from qhtjax.models.adaptive.detector import Adaptive
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.status import python_integer
from qhtjax.tracing import is_concrete, now

_BATCH = 128  # starts that descend together
_MOST_LEVELS = 32
_MOST_UNKNOWNS = 400
_MOST_STARTS = 10**7
_SAME = 1e-4  # the angle, in the frame of the search, within which two states are one
_EXACT = 1e-13  # a residual that is only rounding
_NO_FLOW = 1e-5  # a rate that links no states, relative to the least weight in the steady state


class Ensemble(eqx.Module):
    """Pure states among which a monitored system jumps. The most occupied comes first.

    Attributes:
        states: `(size, d)` kets. In a cycle, each is followed by the next.
        occupations: The share of time spent in each.
        rates: `rates[from, to]` of the jumps, with a zero diagonal.
        detectors: The scheme, whose controller is in state j while the system is in `states[j]`.
        isolated: `False` if this is one sample from a continuum of ensembles.
    """

    states: Array
    occupations: Array
    rates: Array
    detectors: list[Adaptive]
    isolated: bool = eqx.field(static=True)

    @property
    def oscillators(self) -> Array:
        """`(size, counters)`, the local oscillators of `detectors`."""
        return self.detectors[0].controller.settings


def find_ensembles(
    model: QuantumModel,
    *,
    size: int,
    key: Array,
    cyclic: bool = True,
    real: bool = False,
    starts: int = 512,
    samples: int = 8,
    keep_detectors: bool | None = None,
    progress: bool = True,
) -> list[Ensemble]:
    """The ensembles of `size` pure states to which adaptive counting can confine `model`.

    They solve `𝓛ρⱼ = Σₖ κⱼₖ(ρₖ - ρⱼ)` with distinct states that all reach each other. The list is
    in order of rising entropy, and is empty if the search finds none, which is no proof.

    Args:
        cyclic: Whether each state has one exit. If not, every transition is allowed.
        real: Look only at real kets.
        starts: How many random starts to descend from.
        samples: The most ensembles to return that are not isolated.
        keep_detectors: If `True`, the model's counters stay in place, the scheme monitors only
            what the model loses, and the ensemble holds until one of them clicks. If `False`, the
            scheme replaces all detectors and dissipators. By default, a lossy model keeps its
            detectors if all are counters, so that `.detectors` can be its `unobserved`.

    >>> import jax, qhtjax as qht
    >>> from qhtjax.operators import ground, sigma_minus, sigma_x
    >>> atom = qht.QuantumModel(hamiltonian=sigma_x, initial=ground, dissipators=[sigma_minus])
    >>> (pair,) = find_ensembles(atom, size=2, key=jax.random.key(0), starts=100)
    >>> pair.rates.round(6).tolist()
    [[0.0, 0.25], [0.25, 0.0]]
    """
    check_key(key)
    size, starts = python_integer(size, "size"), python_integer(starts, "starts")
    samples = python_integer(samples, "samples")
    if not is_concrete(model, key):
        raise ValueError(
            "`find_ensembles` returns a list, so it cannot be traced. Differentiate "
            "`ensemble_residual` or `fit_oscillators` instead."
        )
    channels = Channels.of(model, keep_detectors)
    cyclic = cyclic or size <= 2
    _check_size(model.dimension, size, size if cyclic else size * (size - 1), starts)
    pairs = itertools.permutations(range(size), 2)
    edges = tuple((j, k) for j, k in pairs if not cyclic or k == (j + 1) % size)
    scaled = channels.dimensionless()
    frame = Frame.of(scaled, real)
    rank = len(frame.weights)
    if (frame.unique and rank > size) or (rank == 1 and size > 1):
        return []

    flow = frame.flow(scaled)
    strength = 1 + np.linalg.norm(flow, 2)
    # Rounding the operators may have broken a symmetry to which an ensemble owes its existence.
    rounded = max(_EXACT, 8 * input_precision(model)) * strength
    free = size * (rank - 1) * (2 - real) + len(edges)  # all but each ket's norm and phase
    found: dict[bool, list[Solutions]] = {True: [], False: []}
    for each in _solutions(flow, frame, key, size, edges, real, starts, progress):
        solved = each.residual <= (rounded if each.step < _SAME**2 else _EXACT * strength)
        new = not any(_same_states(each, other) for other in found[True] + found[False])
        if solved and new and _is_proper(each, frame):
            isolated = bool((each.singular > 10 * rounded).sum() >= free)
            if isolated or len(found[False]) < samples:
                found[isolated].append(each)
    ensembles = [
        _ensemble(channels, frame, each, cyclic, real, isolated)
        for isolated, group in found.items()
        for each in group
    ]
    return sorted(ensembles, key=lambda each: scipy.special.entr(each.occupations).sum())


def _check_size(levels: int, size: int, edges: int, starts: int) -> None:
    if levels > _MOST_LEVELS or 2 * levels * size + edges > _MOST_UNKNOWNS or starts > _MOST_STARTS:
        raise ValueError(
            f"The search is limited to {_MOST_LEVELS} levels, {_MOST_UNKNOWNS} unknowns and "
            f"{_MOST_STARTS:,} `starts`, but has {levels}, {2 * levels * size + edges} and "
            f"{starts:,}. Use a smaller `size` or fewer levels."
        )


def _solutions(
    flow: np.ndarray,
    frame: Frame,
    key: Array,
    size: int,
    edges: Edges,
    real: bool,
    starts: int,
    progress: bool,
) -> Iterator[Solutions]:
    """Where each start ends."""
    with now(True):
        rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), np.uint32)))
    options: Any = {"unit": " starts", "delay": 2, "leave": False, "disable": not progress}
    with tqdm.tqdm(total=starts, **options) as bar:
        for first in range(0, starts, _BATCH):
            kets, count = random_kets(rng, frame, (_BATCH, size), real), min(_BATCH, starts - first)
            with jax.enable_x64(True), now(True):
                batch = jax.device_get(descend(flow, kets, edges))
            yield from (Solutions(*(part[k] for part in batch)) for k in range(count))
            bar.update(count)


def _coincide(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return 1 - abs(first.conj() @ second.T) ** 2 < _SAME**2


def _is_proper(found: Solutions, frame: Frame) -> bool:
    """Whether the states are distinct, and each leads to every other."""
    links = found.rates > max(_NO_FLOW * frame.weights.min(), 100 * found.residual)
    groups = scipy.sparse.csgraph.connected_components(links, connection="strong")[0]
    return groups == 1 and _coincide(found.kets, found.kets).sum() == len(links)


def _same_states(first: Solutions, second: Solutions) -> bool:
    return bool(_coincide(first.kets, second.kets).any(1).all())


def _ensemble(
    channels: Channels, frame: Frame, found: Solutions, cyclic: bool, real: bool, isolated: bool
) -> Ensemble:
    """A solution in the user's basis and units."""
    kets = found.kets @ frame.basis.T
    weights = np.linalg.norm(kets, axis=1) ** 2
    leading = np.take_along_axis(kets, abs(kets).argmax(1)[:, None], 1)
    kets = kets / np.sqrt(weights)[:, None] * abs(leading) / leading
    rates = found.rates * weights[None] / weights[:, None] * channels.rate
    occupations = _occupations(channels, kets, rates)
    order = np.argsort(-occupations)
    if cyclic:
        order = np.roll(np.arange(len(kets)), -order[0])
    kets, rates = kets[order], rates[np.ix_(order, order)]
    detectors = channels.detectors(*_scheme(channels, kets, rates, cyclic))
    result: Any = kets.real if real else kets, occupations[order], rates, detectors, isolated
    return Ensemble(*result)


def _occupations(channels: Channels, kets: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """The stationary weights, given that no kept counter has clicked for a long time."""
    loss = (
        -channels.drift - dagger(channels.drift) - (dagger(channels.jumps) @ channels.jumps).sum(0)
    )
    exits = rates.sum(1) + np.einsum("ji,ik,jk->j", kets.conj(), loss, kets).real
    values, vectors = np.linalg.eig((rates - np.diag(exits)).T / channels.rate)
    weights = abs(vectors[:, values.real.argmax()])
    return weights / weights.sum()


def _scheme(channels: Channels, kets: np.ndarray, rates: np.ndarray, cyclic: bool) -> tuple:
    """The oscillators, transitions and mixing that realise an ensemble.

    Seen from a state ψ, the vectors `Lψ` and `√κ ψₖ` have the same sum of outer products
    orthogonal to ψ, so a unitary maps one set to the other. Oscillators supply the parts along ψ.
    """
    size = len(kets)
    counters = len(channels.jumps) if cyclic else max(len(channels.jumps), size - 1)
    transitions = cycle(size, counters)
    if not cyclic:  # counter m leads m + 1 states on, and any spare counter stays dark
        steps = np.where(np.arange(counters) < size - 1, np.arange(counters) + 1, 0)
        transitions = (np.arange(size)[:, None] + steps[None]) % size
    oscillators, mixing = [], []
    for state, (ket, targets) in enumerate(zip(kets, transitions, strict=True)):
        jumped, overlaps = channels.padded(counters) @ ket, kets[targets] @ ket.conj()
        aside = (kets[targets] - overlaps[:, None] * ket[None]) * (targets != state)[:, None]
        if not cyclic:
            wanted = np.sqrt(rates[state, targets])[:, None] * aside
            mixing.append(scipy.linalg.polar(wanted @ dagger(jumped))[0])
            jumped = mixing[-1] @ jumped
        lengths = np.where(targets != state, np.linalg.norm(aside, axis=1) ** 2, 1)
        oscillators.append(
            (aside.conj() * jumped).sum(1) / lengths * overlaps - jumped @ ket.conj()
        )
    return np.array(oscillators), transitions, None if cyclic else np.array(mixing)
