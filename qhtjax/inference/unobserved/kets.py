"""A lossy model as an ensemble of kets: homodyne detectors take its losses, and nobody reads them.

Diffusing kets rarely come to a state that forbids a click, as kets that jump would. The unobserved
phase is at right angles to the observed one, which keeps their signals and their weights alike.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, xlogy

from qhtjax.inference.unobserved.completion import completed, equation_of, lost_parts
from qhtjax.inference.unobserved.particles import AbstractGuide
from qhtjax.inference.unobserved.proposal import draw_currents, draw_index, joined
from qhtjax.models.detectors import Counter, Homodyne
from qhtjax.models.gaussian.system import combine
from qhtjax.models.interface import AbstractModel, AbstractStepper, Clock, NoiseShape
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.models.quantum.planning import plan
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.tracing import array_module, complex_dtype

_LEAST_SHARE = 0.02  # of the clicks, that the proposal calls real, and that it calls dark


class OnKets(AbstractModel):
    """For planning: the channels and the truncation of `model`, and the kets of `whole`."""

    model: QuantumModel
    whole: QuantumModel

    @property
    def channel_kinds(self) -> tuple[str, ...]:
        return self.model.channel_kinds

    @property
    def dtype(self) -> np.dtype:
        return self.model.dtype

    def initial_state(self) -> Any:
        return self.whole.initial

    def plan(
        self, clock: Clock, *, solver: Any, dtype: Any, max_counts: int | None, draws: bool
    ) -> AbstractStepper:
        settings = clock, solver, dtype, max_counts, draws
        return plan(
            equation_of(self.whole),
            self.whole.initial,
            *settings,
            truncated=self.model.truncated,
            kets=True,
        )


def unravelled(model: QuantumModel) -> QuantumModel:
    """`model` completed, with no dark counts, and with some ket in place of its `initial`."""
    hidden = [
        Homodyne(operator, phase=combine(_across, (getattr(source, "phase", np.zeros(())), 0)))
        for operator, source in lost_parts(model)
    ]
    detectors = tuple(
        eqx.tree_at(lambda x: x.dark_rate, each, np.zeros(()))
        if isinstance(each, Counter)
        else each
        for each in model.detectors
    )
    ket = np.eye(1, model.dimension, dtype=model.dtype)[0]
    return completed(
        eqx.tree_at(lambda x: (x.initial, x.detectors), model, (ket, detectors)), hidden
    )


def _across(phase: Any) -> Any:
    return phase + math.pi / 2


def square_root(initial: Any) -> Any:
    """A matrix R with `RR† = ρ`, or for a diagonal ρ only its diagonal."""
    xp = array_module(initial)
    initial = xp.asarray(initial)
    if initial.ndim == 1:
        return initial[:, None]
    if xp is np and np.count_nonzero(initial) == np.count_nonzero(initial.diagonal()):
        return np.sqrt(initial.diagonal().real.clip(0))
    values, vectors = xp.linalg.eigh(initial)
    return vectors * xp.sqrt(values.clip(0)).astype(vectors.dtype)[None]


class KetSetting(eqx.Module):
    """What the records of a batch share.

    Attributes:
        root: The `square_root` of the initial state.
        dark: The `(bins, counters)` mean dark counts, or `None` if there are none.
        counters: The observed counters' places among the stepper's signals.
        hidden: The number of unobserved currents, whose signals come last.
    """

    stepper: Any
    readout: Callable[..., Array] | None
    root: Array
    dark: Array | None
    dt: Any
    counters: tuple[int, ...] = eqx.field(static=True)
    hidden: int = eqx.field(static=True)
    confidence: float = eqx.field(static=True)


class KetGuide(AbstractGuide):
    """Draws the unobserved currents as each ket predicts them, and which clicks were dark."""

    setting: KetSetting
    observed: Outcome

    @property
    def stepper(self) -> AbstractStepper:
        return self.setting.stepper

    @property
    def noise_shape(self) -> NoiseShape:
        setting = self.setting
        return NoiseShape(setting.hidden, len(setting.counters) * (setting.dark is not None), 1)

    def start(self, lanes: int, key: Array) -> Any:
        """Sums of the eigenvectors of ρ with random phases, so that no ket lacks any of them."""
        root, wide = self.setting.root, complex_dtype(self.stepper.dtype)
        angles = jax.random.uniform(key, (lanes, root.shape[-1]), self.stepper.dtype, 0, 2 * np.pi)
        phases, root = jax.lax.complex(jnp.cos(angles), jnp.sin(angles)), root.astype(wide)
        return self.stepper.start(lanes, phases * root[None] if root.ndim == 1 else phases @ root.T)

    def propose(self, shared: Any, state: Any, bin: Array, noise: Noise) -> tuple[Outcome, Array]:
        setting, signals = self.setting, self.stepper.signals(state, bin).T
        observed = jax.tree.map(lambda channel: channel[bin], self.observed)
        means = signals[len(signals) - setting.hidden :] * jnp.sqrt(setting.dt)
        currents, density = draw_currents(list(means), noise.normals)
        if setting.dark is not None:
            rates = [signals[channel] * setting.dt for channel in setting.counters]
            parts = zip(observed.counts, rates, setting.dark[bin], noise.uniforms, strict=True)
            splits = [_split(*part, self.stepper.max_counts) for part in parts]
            observed = observed._replace(counts=tuple(split.real for split in splits))
            density = density + sum(split.density for split in splits)
        return joined(observed, Outcome(currents, ()), signals.shape[1]), density

    def look_ahead(self, state: Any, edge: Array) -> tuple[Any, Any, Array]:
        vector, log = self.setting.stepper.states.normalised(state.vector)
        return state._replace(vector=vector), log, jnp.ones_like(log)

    def tally(self, state: Any, weights: Array, edge: Array) -> Any:
        if self.setting.readout is None:
            return None
        values = jnp.where(weights[:, None] > 0, self.setting.readout(self.stepper, state, edge), 0)
        return weights.astype(values.dtype) @ values

    def review(self, state: Any, weights: Array) -> Array:
        """Truncation is judged on the mean ket, since one may stray where few do."""
        if state.leaked is not None:
            state = state._replace(leaked=(weights @ jnp.where(weights > 0, state.leaked, 0))[None])
        return self.stepper.review(state, False).max()


class _Split(NamedTuple):
    real: Array
    density: Array  # the log of the proposal's chance over that of the dark counts


def _split(count: Array, rate: Array, dark: Array, uniform: Array, most: int) -> _Split:
    """Draw how many of a bin's clicks were real, given the means of the real and the dark ones."""
    share = jnp.clip(rate / (rate + dark), _LEAST_SHARE, 1 - _LEAST_SHARE)
    share, total = jnp.where(dark > 0, share, 1), count.astype(rate.dtype)
    terms = [
        jnp.where(k <= count, math.prod((total - j) / (j + 1) for j in range(k)), 0)
        * share**k
        * (1 - share) ** jnp.maximum(total - k, 0)
        for k in range(most + 1)
    ]
    real, chance = draw_index(terms, uniform)
    rest = total - real.astype(total.dtype)
    return _Split(real, jnp.log(chance) - (xlogy(rest, dark) - dark - gammaln(rest + 1)))
