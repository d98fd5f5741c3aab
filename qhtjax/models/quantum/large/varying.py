"""What a run with sparse operators adds for pulses, and for local oscillators that ramp."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.models.quantum.large.stepper import LargeState, LargeStepper
from qhtjax.solvers import holding
from qhtjax.solvers.bin_map import Outcome
from qhtjax.solvers.large import forms
from qhtjax.solvers.large.planes import Planes
from qhtjax.status import Status, flag, worst

_MOST_MISSED = 0.05  # nats in a bin


class VaryingStepper(LargeStepper):
    """Counts the bins for `Pulses`. With `ramps`, it refuses clicks that would need slices.

    A lane that has had such a click keeps -inf as `leaked`, which a stream carries on.
    """

    ramps: bool = eqx.field(static=True, default=False)

    def absorb(
        self, shared: Array, state: LargeState, outcome: Outcome
    ) -> tuple[LargeState, Array]:
        after, log = super().absorb(shared, state, outcome)
        if self.ramps:
            missed = self._is_missed(shared, state.state, after.state, outcome)
            after = after._replace(leaked=jnp.where(missed, -jnp.inf, after.leaked))
        return after._replace(hold=holding.count_bin(after.hold)), log

    def _is_missed(self, bin: Array, before: Planes, after: Planes, outcome: Outcome) -> Array:
        """Whether an oscillator's variance over the bin would show in the chance of a click."""
        instants = (self.timeline.at(bin, 0.5 + x / 12**0.5).counters for x in (-1, 0, 1))
        missed = jnp.zeros(before.real.shape[-1], bool)
        for early, middle, late, count in zip(*instants, outcome.counts, strict=True):
            if early.local_oscillator is None or late.local_oscillator is None:
                continue
            variance = middle.efficiency * abs(late.local_oscillator - early.local_oscillator) ** 2
            first, last = (
                jax.lax.stop_gradient(forms.mean(middle.rate, x).real) for x in (before, after)
            )
            rate = jnp.where(count > 1, jnp.fmin(first, last), first)
            missed |= count.astype(rate.dtype) * variance / 4 > _MOST_MISSED * abs(rate)
        return missed

    def review(self, state: LargeState, drawn: bool) -> Array:
        missed = flag(Status.STEEP_OSCILLATOR, state.leaked == -jnp.inf)
        return worst(super().review(state, drawn), missed)
