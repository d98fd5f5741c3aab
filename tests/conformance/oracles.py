"""qhtjax's models by brute force, in NumPy and float64, under the same names and arguments.

An oracle takes one record, as a `Data`, and offers:

- `channels`, its numbers of currents, counters and outcomes;
- `filter(data)`, the log-likelihood and the state at every edge;
- `view(state)`, a state of qhtjax in the form of its own, which is linear in the density;
- `mean(dt, bins, tilt)`, the mean of `exp(tilt·Σ record)` times the final state;
- where it has them, `signals`, `observable`, `retrofilter`, `smooth` and `filter_tags`.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special
import scipy.stats

_NODES = 6  # of Gauss-Hermite quadrature, for signals of up to about 1σ a bin
_SLICES = 4  # of a bin, for functions of time; their error is 1/16 of that of one midpoint


class Data(NamedTuple):
    """One record. Each array has a row for each bin, and may have no columns."""

    dt: float
    increments: np.ndarray
    counts: np.ndarray
    outcomes: np.ndarray
    gaps: np.ndarray


def dagger(x):
    return x.conj().swapaxes(-1, -2)


def at(value, time, bin):
    """A number, an array over bins or a function of time."""
    return value(time) if callable(value) else value[bin] if np.ndim(value) else value


class Modulated:
    __array_ufunc__ = None

    def __init__(self, coefficient, operator):
        self.terms = [(coefficient, matrix(operator))]

    def __add__(self, other):
        total = Modulated(1, other) if not isinstance(other, Modulated) else other
        both = object.__new__(Modulated)
        both.terms = self.terms + total.terms
        return both

    __radd__ = __add__


def matrix(operator, time=0.0, bin=0):
    if isinstance(operator, Modulated):
        return sum(at(c, time, bin) * x for c, x in operator.terms)
    return np.asarray(operator.toarray() if scipy.sparse.issparse(operator) else operator, complex)


class Homodyne(NamedTuple):
    operator: Any
    efficiency: Any = 1.0
    phase: Any = 0.0


class Heterodyne(NamedTuple):
    operator: Any
    efficiency: Any = 1.0


class Counter(NamedTuple):
    operator: Any
    efficiency: Any = 1.0
    dark_rate: Any = 0.0
    local_oscillator: Any = 0.0


class FiniteStateController(NamedTuple):
    settings: Any
    transitions: Any


class Adaptive(NamedTuple):
    detectors: list
    controller: Any


class Seen(NamedTuple):
    time: float
    dt: float
    all_increments: np.ndarray
    all_counts: np.ndarray


def varies(*values):
    """Whether there is a function of time in these operators, detectors or settings."""
    return any(
        callable(x)
        or (isinstance(x, Modulated) and varies(*(c for c, _ in x.terms)))
        or (isinstance(x, tuple | list) and varies(*x))
        for x in values
    )


class Equation(NamedTuple):
    """The stochastic master equation of one density matrix for each classical state.

    Operators are `[state, d, d]`. A jump is `(L, moves)`, for `ρ ↦ moves[to, from]·LρL†`.

    Attributes:
        drift: K, for `ρ ↦ Kρ + ρK†`.
        jumps: All others in the Lindbladian.
        currents: c, for `ρ ↦ cρ + ρc†`.
        clicks: For each counter, the jumps that make a click.
    """

    drift: np.ndarray
    jumps: list
    currents: list
    clicks: list


def _apply(jumps, states, backwards):
    total = 0 * states
    for operator, moves in jumps:
        if backwards:
            total = (
                total + dagger(operator) @ np.einsum("ts,...tij->...sij", moves, states) @ operator
            )
        else:
            total = total + np.einsum(
                "ts,...sij->...tij", moves, operator @ states @ dagger(operator)
            )
    return total


def _exponential(generator, states):
    """Taylor's series, to convergence."""
    term = states
    for order in itertools.count(1):
        term = generator(term) / order
        states = states + term
        if abs(term).max() <= 1e-13 * abs(states).max():
            return states


class Blocks:
    """A model whose state is `initial[classical state, d, d]`, and which has an `equation`."""

    varying, controller = False, None

    @property
    def channels(self):
        equation = self.equation(0.0, 0, 0.0)
        return len(equation.currents), len(equation.clicks), 0

    def evolve(self, states, dt, bin, kicks, counted, setting=0.0, backwards=False):
        """`exp[dt·𝓛 + Σ kicks·𝒞 - dt·Σ(1 - z)𝒥]`, as a power series in each counter's z.

        `states` are `[*powers of z, node, state, d, d]`, and `kicks` are `[node, current]`. With a
        number for `counted`, every z has that value, and there are no powers.
        """
        series = counted is True
        slices = _SLICES if self.varying else 1
        slices *= 1 + int(dt * np.linalg.norm(self.equation(0, 0, setting).drift[0], 1) / 4)
        slices *= 1 + int(abs(kicks).max(initial=0) * self.strength / 8)
        for part in range(slices)[:: -1 if backwards else 1]:
            equation = self.equation((bin + (part + 0.5) / slices) * dt, bin, setting)
            left, right = (
                dt * side(equation.drift)
                + sum(
                    k[:, None, None, None] * side(c)
                    for k, c in zip(kicks.T, equation.currents, strict=True)
                )
                for side in (np.asarray, dagger)
            )
            left, right = (right, left) if backwards else (left, right)
            stay = np.eye(len(equation.drift))
            jumps = equation.jumps + [(x, -stay) for each in equation.clicks for x, _ in each]
            if not series:
                jumps += [(x, counted * moves) for each in equation.clicks for x, moves in each]

            def generator(x, left=left, right=right, jumps=jumps, clicks=equation.clicks):
                change = left @ x + x @ right + dt * _apply(jumps, x, backwards)
                for axis, click in enumerate(clicks if series else ()):
                    lower, upper = np.moveaxis(x, axis, 0)[:-1], np.moveaxis(change, axis, 0)[1:]
                    upper += dt * _apply(click, lower, backwards)
                return change / slices

            states = _exponential(generator, states)
        return states

    @property
    def strength(self):
        return max((abs(c).sum(-1).max() for c in self.equation(0, 0, 0.0).currents), default=0)

    def step(self, state, data, bin, setting=0.0, backwards=False):
        """The exact map of a bin: a Fourier integral over each current's generating function."""
        increments, counts = data.increments[bin], data.counts[bin]
        if data.gaps[bin]:
            return self.evolve(state[None], data.dt, bin, 0 * increments[None], 1.0)[0]
        points, weights = np.polynomial.hermite_e.hermegauss(_NODES)
        grid = np.array([*itertools.product(range(_NODES), repeat=len(increments))], int)
        states = np.zeros((*(counts + 1), len(grid), *state.shape), complex)
        states[(0,) * len(counts)] = state
        kicks = increments - 1j * data.dt**0.5 * points[grid]
        states = self.evolve(states, data.dt, bin, kicks, True, setting, backwards)
        return np.tensordot((weights / weights.sum())[grid].prod(1), states[tuple(counts)], 1)

    def settings(self, data):
        """What a controller that acts at bin edges adds in each bin, and after the last."""
        if self.controller is None:
            return np.zeros(len(data.gaps) + 1)
        state, found = self.controller.init(), []
        for bin, seen in enumerate(zip(data.increments, data.counts, strict=True)):
            found.append(self.controller.settings(state, bin * data.dt))
            state = self.controller.update(state, Seen(bin * data.dt, data.dt, *seen))
        return [*found, self.controller.settings(state, len(found) * data.dt)]

    def forwards(self, data):
        states, settings = [self.initial + 0j], self.settings(data)
        for bin in range(len(data.gaps)):
            states.append(self.step(states[-1], data, bin, settings[bin]))
        return np.array(states)

    def backwards(self, data):
        effects = [self.final_effect + 0j * self.initial]
        settings = self.settings(data)
        for bin in reversed(range(len(data.gaps))):
            effects.insert(0, self.step(effects[0], data, bin, settings[bin], backwards=True))
        return np.array(effects)

    def normalised(self, states):
        traces = np.einsum("esii->e", states).real
        return np.log(traces), states / traces[:, None, None, None]

    def filter(self, data):
        logs, states = self.normalised(self.forwards(data))
        return logs, self.shown(states)

    def signals(self, data):
        """Currents and then click rates, for a constant model."""
        states, found = self.normalised(self.forwards(data))[1], []
        for state, setting in zip(states, self.settings(data), strict=True):
            equation = self.equation(0.0, 0, setting)
            parts = [2 * c @ state for c in equation.currents]
            parts += [_apply(click, state, False) for click in equation.clicks]
            found.append([np.einsum("sii->", x).real for x in parts])
        return np.array(found)

    def filter_tags(self, times, channels, duration):
        state = self.initial + 0j
        clicks, none = self.equation(0.0, 0, 0.0).clicks, np.zeros((1, 0))
        for gap, channel in zip(np.diff([0, *times, duration]), [*channels, None], strict=True):
            state = self.evolve(state[None], gap, 0, none, 0.0)[0]
            state = state if channel is None else _apply(clicks[channel], state, False)
        total, state = self.normalised(state[None])
        return total[0], self.shown(state)[0]

    def mean(self, dt, bins, tilt):
        state, kicks = self.initial[None] + 0j, np.full((1, self.channels[0]), tilt * dt)
        for bin in range(bins):
            state = self.evolve(state, dt, bin, kicks, np.exp(tilt))
        return self.shown(state)[0] * np.exp(kicks.size * tilt**2 * dt * bins / 2)

    def retrofilter(self, data):
        """The true effects, with their scale."""
        return self.shown_effects(self.backwards(data))

    def smooth(self, data):
        """`(Eρ + ρE)/(2 tr Eρ)`, which for a classical model is the smoothed distribution."""
        states, effects = self.forwards(data), self.backwards(data)
        return self.shown(self.normalised(effects @ states + states @ effects)[1])

    def shown(self, states):
        return states

    shown_effects = shown

    def view(self, states):
        return states

    @property
    def final_effect(self):
        ket = np.exp(1j * np.arange(self.initial.shape[-1]) ** 2) / self.initial.shape[-1] ** 0.5
        return np.outer(ket, ket.conj()) + np.eye(len(ket)) / 2

    @property
    def observable(self):
        return np.exp(1j * np.add.outer(*[np.arange(self.initial.shape[-1])] * 2) ** 2) / len(
            self.initial[0]
        )

    def expect(self, states):
        return np.einsum("ij,e...ji->e...", self.observable, states).reshape(len(states), -1).sum(1)


def density_matrix(state):
    state = np.asarray(state, complex)
    return np.outer(state, state.conj()) if state.ndim == 1 else state


class QuantumModel(Blocks):
    """An `Adaptive` must come first among the detectors."""

    def __init__(self, *, initial, detectors, hamiltonian=0, dissipators=(), truncated=None):
        self.hamiltonian, self.dissipators = hamiltonian, dissipators
        self.detectors, self.table = detectors, FiniteStateController([[]], [[]])
        if isinstance(detectors[0], Adaptive):
            self.detectors = [*detectors[0].detectors, *detectors[1:]]
            if isinstance(controller := detectors[0].controller, FiniteStateController):
                self.table = controller
            else:
                self.controller = controller
        first = np.eye(len(self.table.settings))[0]
        self.initial = first[:, None, None] * density_matrix(initial)
        self.varying = varies(hamiltonian, dissipators, self.detectors)

    def equation(self, time, bin, setting):
        states, levels = self.initial.shape[:2]
        one, stay = np.eye(levels) + 0 * self.initial, np.eye(states)
        added = np.array(
            self.table.settings if self.controller is None else [np.atleast_1d(setting)]
        )
        added = np.pad(added, ((0, 0), (0, len(self.detectors))))
        lost = [matrix(x, time, bin) + 0 * one for x in self.dissipators]
        currents, clicks = [], []
        for detector, extra in zip(self.detectors, added.T[:, :, None, None], strict=False):
            lost.append(matrix(detector.operator, time, bin) + 0 * one)
            root = np.sqrt(at(detector.efficiency, time, bin))
            if isinstance(detector, Homodyne):
                currents.append(
                    root * np.exp(1j * (at(detector.phase, time, bin) + extra)) * lost[-1]
                )
            elif isinstance(detector, Heterodyne):
                currents += [root * x / 2**0.5 * lost[-1] for x in (1, -1j)]
            else:
                rows = self.table.transitions
                moves = stay[
                    :, [x[len(clicks)] if len(clicks) < len(x) else s for s, x in enumerate(rows)]
                ]
                shifted = lost[-1] + (at(detector.local_oscillator, time, bin) + extra) * one
                clicks.append([(root * shifted, moves), (detector.dark_rate**0.5 * one, moves)])
        drift = -1j * matrix(self.hamiltonian, time, bin) - sum(dagger(x) @ x for x in lost) / 2
        return Equation(drift, [(x, stay) for x in lost], currents, clicks)

    def shown(self, states):
        return states.sum(1)

    def shown_effects(self, effects):
        return effects if effects.shape[1] > 1 else effects[:, 0]

    def view(self, states):
        """Of `[member, ...]` states, which may be kets."""
        return states[..., None] * states[:, None].conj() if states.ndim == 2 else states


class HybridModel(Blocks):
    def __init__(self, *, hidden, system):
        self.rates = hidden.rates - np.diag(hidden.rates.sum(1))
        self.systems = [*map(system, hidden.points)] if callable(system) else system
        self.initial = np.array(
            [p * x.initial[0] for p, x in zip(hidden.weights, self.systems, strict=True)]
        )
        self.varying = self.systems[0].varying

    def equation(self, time, bin, setting):
        parts, stay = [x.equation(time, bin, 0.0) for x in self.systems], np.eye(len(self.rates))

        def joined(jumps):
            return [
                (np.concatenate([x for x, _ in each]), stay) for each in zip(*jumps, strict=True)
            ]

        drift = np.concatenate([x.drift for x in parts])
        hopping = np.eye(drift.shape[-1]) + 0 * drift, self.rates.T
        return Equation(
            drift,
            [*joined(x.jumps for x in parts), hopping],
            [*map(np.concatenate, zip(*(x.currents for x in parts), strict=True))],
            [*map(joined, zip(*(x.clicks for x in parts), strict=True))],
        )

    def smooth(self, data):
        return np.einsum("esii->es", super().smooth(data)).real


class MarkovModel(HybridModel):
    """A hybrid whose system has one level."""

    def __init__(self, *, rates, initial, signals=None, click_rates=None):
        self.rates, self.weights = np.array(rates, float), np.array(initial, float)
        self.points = np.arange(len(initial))
        signals, click_rates = (
            np.reshape(() if x is None else x, (len(initial), -1)) for x in (signals, click_rates)
        )
        if signals.size + click_rates.size:
            systems = [
                QuantumModel(
                    initial=[1],
                    detectors=[Homodyne([[x / 2]]) for x in row]
                    + [Counter([[x**0.5]]) for x in clicks],
                )
                for row, clicks in zip(signals, click_rates, strict=True)
            ]
            super().__init__(hidden=self, system=systems)

    def shown(self, states):
        return states[..., 0, 0].real

    shown_effects = shown

    def smooth(self, data):
        return Blocks.smooth(self, data)

    @property
    def final_effect(self):
        return (1.5 + np.cos(self.points))[:, None, None]

    @property
    def observable(self):
        return np.cos(self.points)

    def expect(self, states):
        return states @ self.observable


class Telegraph(MarkovModel):
    """Two states and one strong current, by a sum over the time that a bin spends in each."""

    def step(self, state, data, bin, setting=0.0, backwards=False):
        slices, signals = 1000, 2 * self.equation(0.0, 0, 0.0).currents[0].real.ravel()
        half = scipy.linalg.expm(self.rates * data.dt / slices / 2)
        weights = np.zeros((slices + 1, 2))  # [slices in the second state, state]
        weights[0] = state.real.ravel()
        for _ in range(slices):
            weights = weights @ half
            weights = np.c_[weights[:, 0], np.roll(weights[:, 1], 1)] @ half
        means = np.linspace(*signals, slices + 1)
        densities = np.exp(means * data.increments[bin] - means**2 * data.dt / 2)
        return (densities @ weights)[:, None, None] + 0j


class DiscreteModel(QuantumModel):
    signals = None

    def __init__(self, *, kraus, initial, cycle):
        self.kraus, self.initial = np.asarray(kraus), density_matrix(initial)[None]

    @property
    def channels(self):
        return 0, 0, self.kraus.shape[1]

    def weighted(self, state, bin, weights, backwards=False):
        outcomes = zip(self.kraus[bin % len(self.kraus)], weights, strict=True)
        jumps = [(x[None], np.array([[w]])) for each, w in outcomes for x in each]
        return _apply(jumps, state, backwards)

    def step(self, state, data, bin, setting=0.0, backwards=False):
        seen = (np.arange(self.channels[2]) == data.outcomes[bin]) | data.gaps[bin]
        return self.weighted(state, bin, seen, backwards)

    def mean(self, dt, bins, tilt):
        state = self.initial
        for bin in range(bins):
            state = self.weighted(state, bin, np.exp(tilt * np.arange(self.channels[2])))
        return state[0]


class MixtureModel:
    signals = observable = None

    def __init__(self, models, *, weights):
        self.models, self.weights, self.channels = models, np.array(weights), models[0].channels

    def posterior(self, logs):
        logs = np.stack(logs, -1) + np.log(self.weights)
        return scipy.special.logsumexp(logs, -1), scipy.special.softmax(logs, -1)

    def filter(self, data):
        return self.posterior([x.filter(data)[0] for x in self.models])

    def filter_tags(self, *tags):
        return self.posterior([x.filter_tags(*tags)[0] for x in self.models])

    def mean(self, dt, bins, tilt):
        return self.weights * [mass(x, x.mean(dt, bins, tilt)) for x in self.models]

    def view(self, states):
        return states


def mass(model, state):
    if isinstance(model, GaussianModel):
        return state[0, 0]
    return np.trace(state).real if isinstance(model, QuantumModel) else state.sum()


class GaussianModel:
    """By conditioning the joint normal law of all states and increments.

    A state is the matrix of second moments of (1, x). Variables after the first `shown` are hidden.
    """

    def __init__(self, *, initial_mean, initial_covariance, **fields):
        self.start, self.fields = (np.array(initial_mean), np.array(initial_covariance)), fields
        self.size = self.shown = len(self.start[0])
        self.channels = len(self.field("observation", 0.0)), 0, 0
        self.observable = np.cos(np.arange(self.size))
        self.final_effect = self.observable, np.outer(*[self.observable] * 2) + np.eye(self.size)

    def field(self, name, time):
        value = self.fields.get(name, 0.0)
        return np.asarray(value(time) if callable(value) else value, float)

    def equation(self, time):
        """The drift and the noise of (1, x, Y)."""
        x, y = slice(1, 1 + self.size), slice(1 + self.size, None)
        drift, noise = np.zeros((2, *[1 + self.size + self.channels[0]] * 2))
        drift[x, x], drift[y, x] = self.field("dynamics", time), self.field("observation", time)
        drift[x, 0], drift[y, 0] = self.field("drive", time), self.field("offset", time)
        noise[x, x], noise[y, y] = self.field("process_noise", time), np.eye(self.channels[0])
        noise[y, x] = self.field("noise_correlation", time)
        noise[x, y] = noise[y, x].T
        return drift, noise

    def paths(self, dt, bins, first=0):
        """(1, x) at each edge and each bin's dY, as linear in (1, x at `first`, white noise)."""
        n, slices = 1 + self.size, 16 if varies(*self.fields.values()) else 1
        k = n + self.channels[0]
        sources = np.eye(n + k * (bins - first))
        states, increments = [sources[:n]], []
        for bin, fresh in enumerate(sources[n:].reshape(-1, k, len(sources)), first):
            step, covariance = np.eye(k), np.zeros((k, k))
            for part in range(slices):
                drift, noise = self.equation((bin + (part + 0.5) / slices) * dt)
                van_loan = scipy.linalg.expm(
                    dt / slices * np.block([[drift, noise], [0 * drift, -drift.T]])
                )
                more = van_loan[:k, :k]
                step, covariance = more @ step, (more @ covariance + van_loan[:k, k:]) @ more.T
            root = np.pad(np.linalg.cholesky(covariance[1:, 1:] + 1e-15 * np.eye(k - 1)), (1, 0))
            after = step[:, :n] @ states[-1] + root @ fresh
            states.append(after[:n])
            increments.append(after[n:])
        return np.array(states), np.reshape(increments, (bins - first, k - n, len(sources)))

    def joint(self, dt, bins):
        """`paths`, as linear in (1, white noise)."""
        states, increments = self.paths(dt, bins)
        first, (mean, covariance) = np.eye(states.shape[-1]), self.start
        first[1 : 1 + self.size, 0] = mean
        first[1 : 1 + self.size, 1 : 1 + self.size] = np.linalg.cholesky(
            covariance + 1e-15 * np.eye(self.size)
        )
        return states @ first, increments @ first

    def condition(self, state, seen, values):
        """The log-density of `values`, and the state given them."""
        covariance, surprise = seen[:, 1:] @ seen[:, 1:].T, values - seen[:, 0]
        gain = np.linalg.solve(covariance, seen[:, 1:] @ state[:, 1:].T).T
        mean, rest = state[:, 0] + gain @ surprise, state[:, 1:] - gain @ seen[:, 1:]
        log = (
            surprise @ np.linalg.solve(covariance, surprise)
            + np.linalg.slogdet(2 * np.pi * covariance)[1]
        )
        return -log / 2, (np.outer(mean, mean) + rest @ rest.T)[: 1 + self.shown, : 1 + self.shown]

    def filter(self, data):
        (states, increments), found = self.joint(data.dt, len(data.gaps)), []
        for edge, state in enumerate(states):
            seen = np.flatnonzero(~data.gaps[:edge])
            values = data.increments[seen].ravel()
            log, state = self.condition(state, increments[seen].reshape(-1, state.shape[1]), values)
            found.append((log - scipy.stats.norm.logpdf(values, scale=data.dt**0.5).sum(), state))
        return tuple(map(np.array, zip(*found, strict=True)))

    def signals(self, data):
        return (
            self.filter(data)[1][:, 0] @ self.equation(0.0)[0][1 + self.size :, : 1 + self.size].T
        )

    def _with_final_effect(self, states, increments, data):
        """The effect is that of finding `Rx` in unit noise, where `RᵀR` is its precision."""
        information, precision = self.final_effect
        root = np.linalg.cholesky(precision).T
        seen = np.vstack([*increments, root @ states[-1][1:]])
        noise = np.eye(len(seen))[:, -self.size :]
        values = data.increments[len(data.gaps) - len(increments) :].ravel()
        found = np.linalg.solve(root.T, information)
        reference = scipy.stats.norm.logpdf(
            [*values, *found], scale=[data.dt**0.5] * len(values) + [1] * self.size
        )
        return np.hstack([seen, noise]), np.r_[values, found], reference.sum()

    def smooth(self, data):
        states, increments = self.joint(data.dt, len(data.gaps))
        seen, values, _ = self._with_final_effect(states, increments, data)
        states = np.pad(states, ((0, 0), (0, 0), (0, self.size)))
        return np.array([self.condition(state, seen, values)[1] for state in states])

    def retrofilter(self, data):
        """The symmetric M for which the effect is `exp[(1, x)ᵀM(1, x)/2]`."""
        found, n = [], 1 + self.size
        for edge in range(len(data.gaps) + 1):
            paths = self.paths(data.dt, len(data.gaps), edge)
            seen, values, reference = self._with_final_effect(*paths, data)
            surprise, covariance = (
                np.outer(values, np.eye(n)[0]) - seen[:, :n],
                seen[:, n:] @ seen[:, n:].T,
            )
            found.append(-surprise.T @ np.linalg.solve(covariance, surprise))
            found[-1][0, 0] -= np.linalg.slogdet(2 * np.pi * covariance)[1] + 2 * reference
        return np.array(found)

    def mean(self, dt, bins, tilt):
        states, increments = self.joint(dt, bins)
        state, exponent = states[-1][: 1 + self.shown], tilt * increments.sum((0, 1))
        mean = state[:, 0] + state[:, 1:] @ exponent[1:]
        weight = np.exp(exponent[0] + exponent[1:] @ exponent[1:] / 2)
        return weight * (np.outer(mean, mean) + state[:, 1:] @ state[:, 1:].T)

    def view(self, states):
        mean = np.ones((len(states.mean), 1 + self.shown), np.float32)
        lift = np.eye(1 + self.shown, dtype=np.float32)[1:]
        mean = mean * (1 - lift.sum(0)) + states.mean @ lift
        return mean[:, None] * mean[..., None] + lift.T @ states.covariance @ lift

    def expect(self, states):
        return states[:, 0, 1:] @ self.observable[: self.shown]


class LinearDiffusion(GaussianModel):
    """A Gaussian model, for comparison with a density on the cells at `points[cell, variable]`."""

    def __init__(self, points, **fields):
        super().__init__(**fields)
        self.points = np.c_[np.ones(len(points)), points]

    def view(self, states):
        products = self.points[:, None] * self.points[..., None]
        flat = states.reshape(len(states), -1) @ products.reshape(len(products), -1).astype(
            np.float32
        )
        return flat.reshape(-1, *products.shape[1:])


class DetectedModel(GaussianModel):
    """A Gaussian model with one current, behind one pole z: `dz = bandwidth·(dY - z dt)`."""

    signals = None

    def __init__(self, model, *, bandwidths, gain, white_noise):
        self.model, self.pole, self.gain, self.floor = model, bandwidths, gain, white_noise
        self.fields, self.channels, self.observable = model.fields, model.channels, model.observable
        self.shown, self.size = model.size, model.size + 1
        self.start = (
            np.r_[model.start[0], 0],
            scipy.linalg.block_diag(model.start[1], bandwidths / 2),
        )

    def equation(self, time):
        scale = np.r_[np.ones(self.size), self.pole]
        drift, noise = self.model.equation(time)
        drift, noise = (
            np.pad(x, (0, 1)) for x in (scale[:, None] * drift, np.outer(scale, scale) * noise)
        )
        drift[-2, -2], drift[-1, -2], noise[-1, -1] = -self.pole, self.gain, self.floor
        return drift, noise
