"""Any linear filter behind a detector: the system's state, jointly with the detector's moments.

The exact filter holds a state ρ(z) for each value z of the detector's variables (Warszawski and
Wiseman). Here ρ(z) is the Gaussian that noise alone would leave, blurred by the signal's memory. In
units of that Gaussian the blur ξ is small, and the filter keeps its moments `∫ξⁿρ(ξ) dξ`.

The ideal map of a bin is likewise unit noise around a signal with operators for moments. A step
puts both sets of moments on points, which makes it Bayes's rule for a sum of Gaussians. Weights may
be negative, as they must be for squeezed noise.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

from qhtjax.linear.sparse import dagger
from qhtjax.models.detected.chain import Chain
from qhtjax.models.detected.laws import Law, root
from qhtjax.models.detected.normal import Normal, apply, solve, triangular
from qhtjax.models.detected.stencil import Stencil, deconvolution, stencil
from qhtjax.models.detected.stepper import AbstractDetectedStepper, State
from qhtjax.models.interface import Clock, NoiseShape
from qhtjax.models.linear_form import AbstractLinearForm, Space
from qhtjax.models.quantum.timeline import hardest
from qhtjax.solvers import holding, rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.holding import Hold
from qhtjax.solvers.pulses import classes_after
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import complex_dtype

# By the number of currents: the degree of one bin's signal, and the nodes that find its moments.
RULES = {1: (6, 16), 2: (4, 10), 3: (4, 7), 4: (4, 6)}

_MOST_TAILS = 0.1, 0.25  # of the series for one bin's signal, and for the memory
_SUNKEN = 1e-9  # a weight too small to show in the checks of the whole state
_MOST_BEYOND = {"float32": 1.02, "float64": 1.3}  # by how much such a class may outrun the points
_MOST_CENTRE = 32.0  # in units of one bin's noise; it costs float32 about 1e-3 nats
_READ = 0.6  # about the share of the memory's spread that later bins can tell


class Belief(NamedTuple):
    detector: Normal
    moments: Any  # (moments, size, lanes)
    tails: Array  # the largest last terms so far, as in `_MOST_TAILS`
    hold: Hold | None


class Stored(NamedTuple):
    """A belief in the `basis` of its plan, where its small populations keep their precision."""

    belief: Belief
    basis: Array
    held: Array  # see `holding.remember`

    @classmethod
    def blank(cls, variables: int, moments: int, state: Array, dtype: Any) -> "Stored":
        detector = Normal(*(jnp.zeros((variables,) * rank, dtype) for rank in (1, 2)))
        values = jnp.zeros((moments, *state.shape), state.dtype)
        levels = state.shape[-1] if jnp.iscomplexobj(state) else 1
        belief = Belief(detector, values, jnp.zeros(2, dtype), None)
        basis = jnp.eye(levels, dtype=complex_dtype(dtype))
        return cls(belief, basis, holding.nothing_held(state.size // levels, dtype))


class Signal(NamedTuple):
    """A bin's ideal map: `Σ maps[j]·Normal(u; centre + point j, 1)`.

    Attributes:
        last: The rows that give the traces of the last terms of its series.
    """

    centre: Array
    maps: Array
    last: Array

    @classmethod
    def of(cls, form: AbstractLinearForm, shared: Any, bin: Array, root_dt: Array) -> "Signal":
        space, dtype = form.space, root_dt.dtype
        uniform = space.uniform(space.size, dtype)
        centre = _centre(form, bin, root_dt)
        degree, nodes = RULES[len(centre)]
        points = stencil(len(centre), degree, dtype)
        offsets, to_moments = (x.astype(dtype) for x in deconvolution(points.powers, nodes))

        def matrix(offset: Any) -> Array:
            currents = tuple(jnp.full(space.size, u) for u in centre + offset)

            def step(vectors: Array) -> Array:
                after, log = form.step(shared, space.lay_out(vectors), Outcome(currents, ()))
                after = rows.stack(rows.conform(after, space.lay_out(vectors)))
                return after * jnp.exp(log - centre @ (offset + centre / 2)).reshape(1, -1)

            # A step may skip what its state lacks, so it is differentiated where nothing lacks.
            return jax.jvp(step, (uniform,), (jnp.eye(space.size, dtype=dtype),))[1]

        moments = jnp.tensordot(to_moments, jax.vmap(matrix)(offsets), 1)
        last = points.tail[:, None] * jnp.tensordot(space.identity(dtype), moments, (0, 1))
        return cls(centre, jnp.tensordot(points.weights, moments, 1), last[points.tail > 0])


def _centre(form: AbstractLinearForm, bin: Array, root_dt: Array) -> Array:
    """The signal of the fully mixed state, in units of one bin's noise."""
    uniform = form.space.lay_out(form.space.uniform(1, root_dt.dtype))
    return form.stepper.signals(form.unpack(uniform), bin)[0] * root_dt


def offset_status(form: AbstractLinearForm, clock: Clock, root_dt: Array) -> Array:
    """Whether float32 would round away the moments of some bin's signal."""

    def size(bin: Array) -> Array:
        return abs(jax.lax.stop_gradient(_centre(form, bin, root_dt))).max()

    largest = hardest(clock, size, 64) if form.stepper.varies else size(jnp.int32(0))
    return flag(Status.LARGE_OFFSET, largest > _MOST_CENTRE)


class Tables(NamedTuple):
    """See `Law`; `noise` is the root of its covariance. `signal` is `None` if it varies."""

    carry: Array
    pulse: Array
    noise: Array
    first: Normal
    signal: Any


def tabulate(chain: Chain, form: AbstractLinearForm, dt: Array, settled: bool) -> Tables:
    law, ideal, bins = Law.of(chain, dt), form.stepper, jnp.zeros(1, jnp.int32)
    mean = chain.response @ ideal.signals(ideal.start(1), bins[0])[0] * int(settled)
    shared = jax.tree.map(lambda leaf: leaf[0], ideal.prepare(bins))
    signal = None if ideal.varies else Signal.of(form, shared, bins[0], jnp.sqrt(dt))
    first = Normal(mean, root(chain.covariance))
    return Tables(law.carry, law.pulse, root(law.covariance), first, signal)


class MomentStepper(AbstractDetectedStepper):
    """Branches lie along the axes `[memory's point, signal's point, lane]`."""

    form: AbstractLinearForm
    chain: Chain
    tables: Tables
    root_dt: Array
    status: Any
    order: int = eqx.field(static=True)

    @property
    def stencils(self) -> tuple[Stencil, Stencil]:
        """For the memory, and for one bin's signal."""
        k, n = self.chain.output.shape
        return stencil(n, self.order, self.dtype), stencil(k, RULES[k][0], self.dtype)

    @property
    def noise_shape(self) -> NoiseShape:
        return NoiseShape(len(self.chain.floor), 0, 1)

    @property
    def footprint(self) -> int:
        memory, signal = (len(each.powers) for each in self.stencils)
        return memory * signal * (memory + self.form.space.size)

    def first_belief(self, lanes: int) -> Belief:
        vector = self.form.pack(self.form.stepper.start(lanes))[0]
        moments = jnp.pad(vector[None], ((0, len(self.stencils[0].powers) - 1), (0, 0), (0, 0)))
        detector = Normal(*(jnp.repeat(x[..., None], lanes, -1) for x in self.tables.first))
        hold = Hold.start(self.form.classes, self.form.space.masses(vector))
        return Belief(detector, moments, jnp.zeros((2, lanes), self.dtype), hold)

    @property
    def longest_block(self) -> int:
        return self.form.stepper.longest_block

    @property
    def _basis(self) -> Array:
        space = self.form.space
        basis = np.eye(space.levels) if space.basis is None else space.basis
        return jnp.asarray(basis).astype(complex_dtype(self.dtype))

    def _in_basis(self, basis: Any) -> Space:
        return dataclasses.replace(self.form.space, basis=basis)

    def _weigh(self, moments: Array, logs: Array) -> Array:
        return jax.vmap(self.form.space.weigh, (0, None))(moments, logs)

    def portable(self, belief: Belief) -> Stored:
        moments = jax.vmap(self._in_basis(None).expose, out_axes=1)(belief.moments)
        held = holding.remember(belief.hold, self.form.space.masses(belief.moments[0]))
        rest = super().portable(belief._replace(moments=None, hold=None))
        basis = jnp.broadcast_to(self._basis, (len(held), *self._basis.shape))
        return Stored(rest._replace(moments=moments), basis, held)

    def restore(self, belief: Stored) -> Belief:
        """What was held in another basis is let go."""
        (stored, bases, held), plain, classes = belief, self._in_basis(None), self.form.classes
        old = bases[0].astype(self._basis.dtype)
        same = (old == self._basis).all()
        moments = jax.vmap(lambda x: plain.conceal(x, self.dtype), 1)(stored.moments)
        masses = plain.masses(moments[0])
        options = (holding.renew(x, masses, held) for x in (classes, None))
        lifts, held = jax.tree.map(lambda a, b: jnp.where(same, a, b), *options)
        moments, turned = self._weigh(moments, lifts), self._in_basis(dagger(old) @ self._basis)
        others = jax.vmap(lambda x: turned.conceal(plain.expose(x), self.dtype))(moments)
        return (
            super()
            .restore(stored._replace(moments=None))
            ._replace(
                moments=jnp.where(same, moments, others), hold=Hold.start(classes, masses, held)
            )
        )

    def _strays(self, moments: Array, hold: Hold) -> tuple[Array, Array]:
        """Whether the class of each mass has sunk with its memory off the points; its weight."""
        memory, links = self.stencils[0], classes_after(self.form.classes, hold.passed).links
        own = jnp.asarray(links & links.T, self.dtype) @ jax.vmap(self.form.space.masses)(moments)
        beyond = memory.stretches(own / own[:1]) / memory.stretches(self._trace(moments))[:, None]
        return (beyond > _MOST_BEYOND[self.dtype.name]).any(0) & (own[0] < _SUNKEN), own[0]

    def settle(self, state: State) -> tuple[State, Array]:
        (state, log), belief = super().settle(state), state.belief
        if belief.hold is None:
            return state, log
        vector, is_mass = belief.moments[0], self.form.space.identity(bool)[:, None]
        flipped = is_mass & (vector < 0) & (vector > -_SUNKEN)
        moments = holding.saturating(jnp.where(flipped[None], -belief.moments, belief.moments))
        masses = self.form.space.masses(moments[0])
        strays = self._strays(jax.lax.stop_gradient(moments), belief.hold)
        hold = holding.distrust(belief.hold, *strays)
        lifts, hold, shift = holding.lift_masses(self.form.classes, masses, hold)
        # The series of a stray would diverge, so it gets the memory of the rest.
        common = self._trace(moments)[:, None] * moments[:1]
        sound = self._weigh(moments - common, jnp.where(hold.marks > 0, -jnp.inf, 0 * lifts))
        moments = self._weigh(common + sound, lifts)
        weight = self._trace(moments[0])
        belief = belief._replace(moments=moments / weight[None, None], hold=hold)
        return state._replace(belief=belief), log + (shift + jnp.log(weight))

    def means(self, belief: Belief) -> tuple[Array, Array]:
        return belief.moments[0], belief.detector.mean

    def blind(self) -> "MomentStepper":
        k, (carry, pulse, noise, first, signal) = len(self.chain.floor), self.tables
        tables = Tables(carry[k:], pulse[k:], triangular(noise[k:]), first, signal)
        return dataclasses.replace(self, tables=tables)

    def prepare(self, bins: Array) -> tuple:
        ideal = self.form.stepper.prepare(bins)
        if self.tables.signal is not None:
            return ideal, None
        return ideal, jax.vmap(lambda x, bin: Signal.of(self.form, x, bin, self.root_dt))(
            ideal, bins
        )

    def _trace(self, vectors: Array) -> Array:
        return jnp.einsum("s,...sl->...l", self.form.space.identity(self.dtype), vectors)

    def _branches(self, signal: Signal, belief: Belief) -> tuple[Array, Normal, Array]:
        """Their vectors, their common law of `(r, z')`, and each one's shift in units of that."""
        (memory, points), (carry, pulse, noise, *_) = self.stencils, self.tables
        stretches = memory.stretches(self._trace(belief.moments))
        shrunk = belief.moments * memory.monomials(1 / stretches)[:, None]
        vectors = jnp.tensordot(memory.weights, shrunk, 1)
        vectors = jnp.einsum("jst,itl->ijsl", signal.maps, vectors)
        added = Normal((pulse @ signal.centre)[:, None], noise[..., None])
        law = belief.detector.through(carry, added)
        axes = apply(carry, belief.detector.root) * stretches[None]
        remembered = jnp.einsum("anl,ni->ail", axes, memory.points)
        scale = law.root[:, :, None]
        fresh = solve(scale, (pulse @ points.points)[..., None])
        return vectors, law, solve(scale, remembered)[:, :, None] + fresh[:, None]

    def draw(self, shared: tuple, state: State, noise: Noise) -> Outcome:
        vectors, law, shifts = self._branches(shared[1] or self.tables.signal, state.belief)
        weights, whites = self._trace(vectors), []
        for normal, means in zip(noise.normals, shifts, strict=False):
            whites.append(_quantile(weights / weights.sum((0, 1), keepdims=True), means, normal))
            weights = weights * jnp.exp(means * (whites[-1][None, None] - means / 2))
        return Outcome(tuple(law.draw(jnp.stack(whites))), ())

    def update(self, shared: Any, belief: Belief, currents: Array) -> tuple[Belief, Array]:
        signal, memory, k = shared or self.tables.signal, self.stencils[0], len(currents)
        vectors, law, shifts = self._branches(signal, belief)
        detector, white, log = law.given(currents)
        exponents = (shifts[:k] * (white[:, None, None] - shifts[:k] / 2)).sum(0)
        priors, factors = self._trace(vectors), jnp.exp(exponents)
        total = (priors * factors).sum((0, 1))
        factors = factors / total[None, None]
        centre = ((priors * factors)[None] * shifts[k:]).sum((1, 2))
        powers = memory.monomials(shifts[k:] - centre[:, None, None]) * factors[None]
        moments = (powers[:, :, :, None] * vectors[None]).sum((1, 2))

        last = (
            signal.last @ belief.moments[0],
            (memory.tail * _READ**self.order)[:, None] * self._trace(moments),
        )
        tails = jax.lax.stop_gradient(jnp.stack([jnp.sqrt((x**2).sum(0)) for x in last]))
        tails = tails.at[1].set(jnp.where((total > 0) & (tails[1] < jnp.inf), tails[1], jnp.inf))
        tails = jnp.where(_faults(belief.tails).any(0)[None], 0, tails)  # keep the first cause
        centred = Normal(detector.draw(centre), detector.root)
        hold = holding.count_bin(belief.hold)
        after = Belief(centred, moments, jnp.maximum(belief.tails, tails), hold)
        return after, log + jnp.log(total / priors.sum((0, 1)))

    def review(self, state: State, drawn: bool) -> Array:
        coarse, long = _faults(state.belief.tails)
        long |= holding.hold_status(state.belief.hold) != Status.OK
        own = worst(flag(Status.LONG_MEMORY, long), flag(Status.COARSE_FOR_DETECTOR, coarse))
        return jnp.where(coarse | long, own, super().review(state, drawn))


def _faults(tails: Array) -> Array:
    return tails > np.array(_MOST_TAILS, tails.dtype)[:, None]


def _quantile(weights: Array, means: Array, normal: Array) -> Array:
    """The point of a sum of unit Gaussians that has as much weight beyond it as `normal` has."""

    def average(values: Array) -> Array:
        return (weights * values).sum((0, 1))

    mean, side = average(means), jnp.where(normal > 0, -1, 1).astype(normal.dtype)
    point = mean + normal * jnp.sqrt(1 + average((means - mean[None, None]) ** 2))
    for _ in range(2):  # Newton's method on the log of the tail
        apart = point[None, None] - means
        tail = average(ndtr(side[None, None] * apart))
        density = average(jnp.exp(-(apart**2) / 2)) * (2 * np.pi) ** -0.5
        point -= side * jnp.log(tail / ndtr(side * normal)) * tail / density
    return point
