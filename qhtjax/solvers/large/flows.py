"""The stages of evolution between measurements of currents: unobserved, or with counted clicks."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import scipy.special
from jax import Array

from qhtjax.solvers import near_identity
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.counts import count_powers, draw_counts, tail_sums
from qhtjax.solvers.large import forms
from qhtjax.solvers.large.exponential import Exponential, Polynomial
from qhtjax.solvers.large.generator import Flow
from qhtjax.solvers.series import raised, rank
from qhtjax.solvers.sparse import Dense, along, is_diagonal
from qhtjax.solvers.stages import AbstractStage


class Conjugation(AbstractStage):
    """`ρ ↦ MρM†` for a dense M, which is `matrix` plus `diag(keep)`. See `NearIdentity`."""

    matrix: Dense
    keep: Array | None = None

    def apply(self, state: Array, outcome: Outcome) -> tuple[Array, None]:
        def multiply(columns: Array) -> Array:
            product = self.matrix.apply(columns)
            return product if self.keep is None else product + along(self.keep, columns) * columns

        return forms.conjugate(multiply, state), None


class Elementwise(AbstractStage):
    """The exponential of a flow whose operators are all diagonal."""

    factors: Array

    def apply(self, state: Array, outcome: Outcome) -> tuple[Array, None]:
        return self.factors * state, None


class Evolution(AbstractStage):
    """The exponential of any flow. One without jumps is a conjugation, and so exactly positive."""

    exponential: Exponential

    def apply(self, state: Array, outcome: Outcome) -> tuple[Array, None]:
        if self.exponential.flow.jumps:
            return self.exponential.evolve(self.exponential.flow, state), None
        return forms.conjugate(self.exponential.multiply, state), None


def is_elementwise(flow: Flow) -> bool:
    return all(map(is_diagonal, (flow.drift, *flow.jumps)))


def evolution(flow: Flow, polynomial: Polynomial, kets: bool, tabulate: bool) -> AbstractStage:
    """The stage for `exp(flow)`. With `tabulate`, a conjugation is multiplied out once."""
    if is_elementwise(flow):
        ones = jnp.ones((*flow.drift.shape[kets:], 1), flow.drift.dtype)
        return Elementwise(jnp.exp(flow(ones)))
    if tabulate and not flow.jumps:
        table = near_identity.exponential(flow.drift.toarray())
        return Conjugation(Dense(table.entries), table.kept)
    return Evolution(Exponential.of(flow, polynomial, 1 + bool(flow.jumps)))


class Counting(AbstractStage):
    """Evolves one state for each pattern of counts of the given `counters`.

    State n is the coefficient of zⁿ in `exp(quiet + Σ z·click)`, which is exact for a density
    matrix. For a ket it averages the amplitude, and not the state, over the times of the clicks.
    That is of second order, and the weights are normalised by their sum.
    """

    quiet: Exponential
    clicks: tuple[Flow, ...]
    counters: tuple[int, ...] = eqx.field(static=True)
    max_counts: int = eqx.field(static=True)
    uniform: int = eqx.field(static=True)  # which of the noise's uniforms draws the counts

    def _evolve(self, state: Array) -> tuple[Array, Array]:
        """The states, held in range, and the logs of the factors on their weights."""
        powers, kets = count_powers(len(self.clicks), self.max_counts), forms.are_kets(state)
        exponents = powers.exponents.astype(state.real.dtype)
        norms = jnp.stack([click.norm * (2 - kets) for click in self.clicks])
        norms = jnp.where(norms > 0, norms, 1)

        def change(states: Array) -> Array:
            result = jax.vmap(self.quiet.flow)(states)
            for k, click in enumerate(self.clicks):
                factors = exponents[:, k] / (norms[k] * self.quiet.polynomial.steps)
                clicked = raised(powers, k, states, click)
                result += along(factors.astype(states.dtype), states) * clicked
            return result

        start = jnp.zeros((powers.size, *state.shape), state.dtype).at[0].set(state)
        log_factorials = scipy.special.gammaln(exponents + 1).sum(1)
        log_scales = (1 + kets) * exponents @ jnp.log(norms) - log_factorials
        return self.quiet.evolve(change, start, 2 * self.max_counts), log_scales

    @staticmethod
    def _chances(states: Array, log_scales: Array) -> Array:
        return jax.vmap(forms.weight)(states) * jnp.exp(log_scales)[:, None]

    def apply(self, state: Array, outcome: Outcome) -> tuple[Array, Array]:
        states, log_scales = self._evolve(state)
        index = rank([outcome.counts[k] for k in self.counters], self.max_counts)
        chosen = jnp.take_along_axis(states, along(index, states, state.ndim), 0, mode="clip")[0]
        log = log_scales[index]
        if forms.are_kets(state):
            largest = jnp.abs(jax.lax.stop_gradient(chosen)).max(0)  # whose square may underflow
            largest = jnp.where(largest > 0, largest, 1)
            chosen, total = (
                forms.scale(chosen, 1 / largest),
                self._chances(states, log_scales).sum(0),
            )
            log += 2 * jnp.log(largest) - jnp.log(jnp.where(total > 0, total, 1))
        else:
            log -= forms.log_weight(state)
        chosen, log_weight = forms.normalise(chosen)
        return chosen, log + log_weight

    def draw(self, state: Array, noise: Noise, outcome: Outcome) -> Outcome:
        tails = tail_sums(self._chances(*self._evolve(state)))
        drawn = draw_counts(tails, noise.uniforms[self.uniform], len(self.clicks), self.max_counts)
        counts: list[Any] = list(outcome.counts)
        for counter, values in zip(self.counters, drawn, strict=True):
            counts[counter] = values
        return outcome._replace(counts=tuple(counts))
