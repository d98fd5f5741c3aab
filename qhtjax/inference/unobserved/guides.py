"""Guides that steer true-state trajectories by the retrofiltered effect.

Given the whole record, the unobserved outcome u of a bin has a density in proportion to
`tr(E·M(o, u)ρ)`, where E is the effect after the bin. A proposal near it keeps the weights even,
and brings particles to a state that can click before a click is seen, however rare that state is.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.inference.effects import linear_form
from qhtjax.inference.unobserved.moments import Moments
from qhtjax.inference.unobserved.particles import AbstractGuide
from qhtjax.inference.unobserved.proposal import follow_probes, joined, probes
from qhtjax.inference.unobserved.result import Report, overlap
from qhtjax.models.adaptive.stepper import AdaptiveStepper
from qhtjax.models.interface import AbstractStepper, NoiseShape
from qhtjax.models.linear_form import AbstractLinearForm
from qhtjax.models.quantum.stepper import QuantumStepper
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.coordinates import to_coordinates
from qhtjax.solvers.rows import Matrix, Rows

_FLOOR = 0.03  # of a counter's greatest rate, added to the proposal's


class Setting(eqx.Module):
    """What the records of a batch share.

    Attributes:
        stepper: Of the completed model.
        clicks: For each unobserved counter, a bound on its clicks in a bin.
        hidden: The number of unobserved currents and counters.
    """

    stepper: AbstractStepper
    clicks: Array
    report: Report
    hidden: tuple[int, int] = eqx.field(static=True)
    entropy: bool = eqx.field(static=True)


class Evidence(NamedTuple):
    """One record, with the bins first.

    Its `(bins + 1, cells, d, d)` effects have a cell for each state of the observed controllers.
    """

    observed: Outcome
    effects: Array


def guide_for(setting: Setting, evidence: Evidence) -> AbstractGuide:
    stepper = setting.stepper
    switched = isinstance(stepper, AdaptiveStepper) and not stepper.controls
    linear = switched or (isinstance(stepper, QuantumStepper) and not stepper.states.kets)
    return (TabulatedGuide if linear else ProbingGuide)(setting, evidence)


class AbstractEffectGuide(AbstractGuide):
    setting: eqx.AbstractVar[Setting]
    observed: eqx.AbstractVar[Outcome]

    @property
    def stepper(self) -> AbstractStepper:
        return self.setting.stepper

    @property
    def noise_shape(self) -> NoiseShape:
        return NoiseShape(*self.setting.hidden, 1)

    def start(self, lanes: int, key: Array) -> Any:
        return self.stepper.start(lanes)

    def _follow(self, heights: Any, bin: Array, noise: Noise) -> tuple[Outcome, Array]:
        observed = jax.tree.map(lambda channel: channel[bin], self.observed)
        floors = _FLOOR * jnp.minimum(self.setting.clicks, 1)
        return follow_probes(heights, observed, *noise, floors, self.stepper.max_counts)

    def _probes(self, bin: Array, lanes: int = 1) -> Outcome:
        """The whole outcome of each probe in turn, each `lanes` times."""
        hidden = probes(self.setting.hidden, self.stepper.dtype)
        hidden = jax.tree.map(lambda channel: jnp.repeat(channel, lanes), hidden)
        observed = jax.tree.map(lambda channel: channel[bin], self.observed)
        return joined(observed, hidden, len(jax.tree.leaves(hidden)[0]))


class ProbingGuide(AbstractEffectGuide):
    """For any stepper: each particle takes a trial step with each of the `probes`."""

    setting: Setting
    observed: Outcome
    effects: Array

    def __init__(self, setting: Setting, evidence: Evidence) -> None:
        self.setting, (self.observed, self.effects) = setting, evidence

    def propose(self, shared: Any, state: Any, bin: Array, noise: Noise) -> tuple[Outcome, Array]:
        lanes = len(jax.tree.leaves(noise)[0])
        outcome = self._probes(bin, lanes)
        count = len(jax.tree.leaves(outcome)[0]) // lanes
        copies = jax.tree.map(lambda leaf: jnp.concatenate([leaf] * count, -1), state)
        after, log = self.stepper.absorb(shared, copies, outcome)
        _, scale, heights = self.look_ahead(after, bin + 1)
        logs, heights = (log + scale).reshape(count, lanes), heights.reshape(count, lanes)
        heights = jnp.where(heights > 0, heights * jnp.exp(logs - logs.max(0, keepdims=True)), 0)
        return self._follow(list(heights), bin, noise)

    def _shown(self, state: Any, edge: Array) -> Array:
        """`(lanes, d)` kets, or matrices with the cells of the effects."""
        adaptive = isinstance(self.stepper, AdaptiveStepper)
        shown = self.stepper.blocks(state) if adaptive else self.stepper.expose(state, edge)  # type: ignore[attr-defined]
        cells, *square = self.effects.shape[1:]
        return shown if shown.ndim == 2 else shown.reshape(len(shown), cells, -1, *square).sum(2)

    def look_ahead(self, state: Any, edge: Array) -> tuple[Any, Any, Array]:
        state, log = self.stepper.settle(state)
        shown, effect = self._shown(state, edge), self.effects[edge]
        if shown.ndim == 2:
            return state, log, (shown.conj() * (shown @ effect[0].T)).real.sum(1)
        return state, log, overlap(effect[None], shown).sum(1)

    def tally(self, state: Any, weights: Array, edge: Array) -> Moments:
        shown = self._shown(state, edge)
        if shown.ndim == 2:
            return Moments.of_kets(shown, weights)
        return Moments.of(to_coordinates(shown.sum(1)).T, weights, self.setting.entropy)

    def finish(self, tallies: Moments) -> Moments:
        return tallies.with_matrices()


class TabulatedGuide(AbstractEffectGuide):
    """For a step that is one linear map: the effect is taken back through each probe, once.

    Attributes:
        effects: `(bins + 1, 1, size)` functionals of the vectors of `form`.
        trials: `(bins, probes, size)` functionals.
    """

    setting: Setting
    observed: Outcome
    form: AbstractLinearForm
    effects: Array
    trials: Array

    def __init__(self, setting: Setting, evidence: Evidence) -> None:
        stepper = setting.stepper
        self.setting, self.observed, self.form = setting, evidence.observed, linear_form(stepper)
        space = self.form.space
        hidden_cells = math.prod(space.cells) // evidence.effects.shape[1]
        effects = jnp.repeat(evidence.effects, hidden_cells, 1).reshape(-1, *space.shape)
        effects, metric = space.conceal(effects, stepper.dtype), space.metric(stepper.dtype)

        def pull_back(bin: Array) -> Array:
            shared = jax.tree.map(lambda leaf: leaf[0], stepper.prepare(bin[None]))
            outcome = self._probes(bin)
            after = jnp.repeat(effects[:, bin + 1, None], len(jax.tree.leaves(outcome)[0]), 1)
            before, logs = self.form.transposed_step(shared, space.lay_out(after), outcome)
            trials = rows.stack(before).T * metric[None] * jnp.exp(logs - logs.max())[:, None]
            return trials / jnp.maximum(abs(trials).max(), jnp.finfo(trials.dtype).tiny)

        bins = len(evidence.effects) - 1
        most = max(1, 2**14 // stepper.footprint)
        batch = -(-bins // -(-bins // most))  # with no shorter last batch, which would compile too
        indices = np.minimum(np.arange(-(-bins // batch) * batch, dtype=np.int32), bins - 1)
        trials = jax.lax.map(jax.vmap(pull_back), indices.reshape(-1, batch))
        self.trials = trials.reshape(-1, *trials.shape[2:])
        self.effects = (effects.T * metric[None])[:, None]

    def _vectors(self, state: Any) -> Rows:
        return state.vector if self.form.space.unrolled else self.form.pack(state)[0]

    def propose(self, shared: Any, state: Any, bin: Array, noise: Noise) -> tuple[Outcome, Array]:
        return self._follow(list(Matrix(self.trials[bin])(self._vectors(state))), bin, noise)

    def look_ahead(self, state: Any, edge: Array) -> tuple[Any, Any, Array]:
        return state, 0, Matrix(self.effects[edge])(self._vectors(state))[0]

    def tally(self, state: Any, weights: Array, edge: Array) -> Moments:
        vectors, space = self._vectors(state), self.form.space
        if space.cells:
            vectors = vectors.reshape(*space.cells, -1, len(weights)).sum(0)
        return Moments.of(vectors, weights, self.setting.entropy)

    def finish(self, tallies: Moments) -> Moments:
        system = dataclasses.replace(self.form.space, cells=())
        return tallies._replace(state=system.expose(tallies.state.T))
