"""The stages of evolution between measurements of currents: unobserved, or with counted clicks."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from qhtjax.solvers import near_identity
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.counts import count_powers, draw_counts
from qhtjax.solvers.large import forms
from qhtjax.solvers.large.exponential import Exponential, Polynomial
from qhtjax.solvers.large.generator import Flow
from qhtjax.solvers.large.planes import Planes
from qhtjax.solvers.large.stencil import Stencil, Taps, taps_of
from qhtjax.solvers.reductions import tail_sums
from qhtjax.solvers.series import raised, rank
from qhtjax.solvers.sparse import Banded, along, is_diagonal

_MOST_BANDS = 17


class AbstractLink(eqx.Module):
    """A completely positive map, which may depend on some channels of the outcome."""

    @abc.abstractmethod
    def run(
        self, state: Planes, outcome: Outcome, noise: Noise | None
    ) -> tuple[Planes, Any, Outcome]:
        """The new state, of weight near 1, and the log-likelihood of its channels (or `None`).

        Given `noise`, it first draws those channels of `outcome`.
        """


Links = tuple[AbstractLink, ...]


class AbstractFixedLink(AbstractLink):
    """One that depends on no channel."""

    @abc.abstractmethod
    def apply(self, state: Planes) -> Planes: ...

    def run(
        self, state: Planes, outcome: Outcome, noise: Noise | None
    ) -> tuple[Planes, Any, Outcome]:
        return self.apply(state), None, outcome


class Conjugation(AbstractFixedLink):
    """`ρ ↦ MρM†` for a dense M, which is `matrix` plus `diag(keep)`. See `NearIdentity`."""

    matrix: Planes
    keep: Array | None = None

    def apply(self, state: Planes) -> Planes:
        def multiply(columns: Planes) -> Planes:
            product = self.matrix.product(lambda a, b: jnp.tensordot(a, b, 1), columns)
            if self.keep is None:
                return product
            return product + columns * along(self.keep, columns.part)

        return forms.conjugate(multiply, state)


class Elementwise(AbstractFixedLink):
    """The exponential of a flow whose operators are all diagonal."""

    factors: Planes

    def apply(self, state: Planes) -> Planes:
        return forms.in_form_of(state, self.factors * state)


class Evolution(AbstractFixedLink):
    """The exponential of any flow. One without jumps is a conjugation, and so exactly positive."""

    exponential: Exponential

    def apply(self, state: Planes) -> Planes:
        if (flow := self.exponential.flow).jumps:
            return self.exponential.evolve(flow, self.exponential.taps, state)
        return forms.conjugate(self.exponential.multiply, state)


class FewBands(AbstractFixedLink):
    """`ψ ↦ ψ + change·ψ`, for a short polynomial of a banded drift that is multiplied out."""

    change: Taps

    @classmethod
    def of(cls, drift: Banded, order: int) -> "FewBands":
        """Kets with ones that are far enough apart show every band at once."""
        low, high = order * min(0, *drift.offsets), order * max(0, *drift.offsets)
        levels, width = np.arange(drift.dimension)[:, None], high - low + 1
        combs = (levels % width == np.arange(width)).astype(drift.dtype)
        moved = near_identity.taylor_change(drift.apply, jnp.asarray(combs), order)
        offsets = np.arange(low, high + 1)
        bands = Planes.of(moved[levels, (levels + offsets) % width])
        return cls({(k,): bands[:, n : n + 1] for n, k in enumerate(offsets.tolist())})

    def apply(self, state: Planes) -> Planes:
        stencil = Stencil(self.change, state.real.shape)
        surrounded = stencil.surround(state)
        return (stencil(surrounded) + stencil.inside(surrounded)).full


def is_elementwise(flow: Flow) -> bool:
    return all(map(is_diagonal, (flow.drift, *flow.jumps)))


def evolution(
    flow: Flow, polynomial: Polynomial, kets: bool, tabulate: bool, lasting: bool = False
) -> AbstractFixedLink:
    """The stage for `exp(flow)`.

    With `tabulate`, a conjugation is multiplied out once. So are a few `lasting` bands.
    """
    if is_elementwise(flow):
        ones = jnp.ones((*flow.drift.shape[kets:], 1), flow.drift.dtype)
        return Elementwise(Planes.of(jnp.exp(flow(ones))))
    if tabulate and not flow.jumps:
        table = near_identity.exponential(flow.drift.toarray())
        return Conjugation(Planes.of(table.entries), table.keep)
    short = lasting and kets and polynomial.steps == 1 and not polynomial.shifted
    if short and isinstance(flow.drift, Banded):
        span = max(0, *flow.drift.offsets) - min(0, *flow.drift.offsets)
        if polynomial.order * span < _MOST_BANDS:
            return FewBands.of(flow.drift, polynomial.order)
    return Evolution(Exponential.of(flow, polynomial, 1 + bool(flow.jumps)))


class Counting(AbstractLink):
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

    def _evolve(self, state: Planes) -> tuple[Planes, Array]:
        """The states, held in range, and the logs of the factors on their weights."""
        powers, kets = count_powers(len(self.clicks), self.max_counts), forms.are_kets(state)
        exponents = powers.exponents.astype(state.real.dtype)
        norms = jnp.stack([click.norm * (2 - kets) for click in self.clicks])
        norms = jnp.where(norms > 0, norms, 1)

        factors = (exponents / (norms[None] * self.quiet.polynomial.steps)).T

        def change(states: Array) -> Array:
            result = jax.vmap(self.quiet.flow)(states)
            for k, click in enumerate(self.clicks):
                result += along(factors[k].astype(states.dtype), states) * raised(
                    powers, k, states, click
                )
            return result

        start = state.map(lambda x: jnp.zeros((powers.size, *x.shape), x.dtype).at[0].set(x))
        log_factorials = scipy.special.gammaln(exponents + 1).sum(1)
        log_scales = (1 + kets) * exponents @ jnp.log(norms) - log_factorials
        taps = self._taps(factors[0], 2 - kets)
        return self.quiet.evolve(change, taps, start, 2 * self.max_counts), log_scales

    def _taps(self, factors: Array, sides: int) -> Taps | None:
        """For one counter, a click is one more shift: along the counts."""
        quiet, click = self.quiet.taps, taps_of(self.clicks[0], sides)
        if len(self.clicks) > 1 or quiet is None or click is None:
            return None
        taps = {(0, *shift): x[None] for shift, x in quiet.items()}
        return taps | {(-1, *k): x[None] * along(factors, x[None].part) for k, x in click.items()}

    def run(
        self, state: Planes, outcome: Outcome, noise: Noise | None
    ) -> tuple[Planes, Any, Outcome]:
        states, log_scales = self._evolve(state)
        chances = jax.vmap(forms.weight)(states) * jnp.exp(log_scales)[:, None]
        if noise is not None:
            uniform, number = noise.uniforms[self.uniform], len(self.clicks)
            drawn = draw_counts(tail_sums(chances), uniform, number, self.max_counts)
            counts = dict(enumerate(outcome.counts)) | dict(zip(self.counters, drawn, strict=True))
            outcome = outcome._replace(counts=tuple(counts.values()))
        index = rank([outcome.counts[k] for k in self.counters], self.max_counts)
        at = along(index, states.real, state.real.ndim)
        chosen = states.map(lambda x: jnp.take_along_axis(x, at, 0, mode="clip")[0])
        log = log_scales[index]
        if forms.are_kets(state):
            sizes = jax.lax.stop_gradient(jnp.abs(chosen.real) + jnp.abs(chosen.imag))
            largest = sizes.max(0)  # whose square may underflow
            largest, whole = (jnp.where(x > 0, x, 1) for x in (largest, chances.sum(0)))
            chosen, log = (
                forms.scale(chosen, 1 / largest),
                log + 2 * jnp.log(largest) - jnp.log(whole),
            )
        else:
            log -= forms.log_weight(state)
        chosen, log_weight = forms.normalise(chosen)
        return chosen, log + log_weight, outcome
