"""Derivatives at a rate or an initial probability of 0, while a class is held up.

Such a derivative feeds the held class from outside, at the true scale, and a lift would inflate it.
So a twin of the filter, which holds nothing, supplies the derivatives for as long as the two agree.
Where no derivative is taken, nothing depends on the twin, and the compiler drops it.
"""

from operator import itemgetter
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from qhtjax.tracing import with_tangent

_AGREE = 1e-2  # nats


class Twin(NamedTuple):
    """The `state` of the twin, and whether it has agreed with the filter so far.

    Attributes:
        excess: Its log-likelihood less that of the filter.
        granted: The `excess` at the last `review`, or 0 once the two have disagreed.
    """

    state: Any
    excess: Array
    granted: Array
    trusted: Array

    @classmethod
    def of(cls, state: Any, zero: Array) -> "Twin":
        return cls(state, zero, zero, zero == 0)

    def after(self, state: Any, own: Array, log: Array) -> "Twin":
        """After a step that gave it the log `own`, and the filter `log`."""
        return self._replace(state=state, excess=self.excess + (own - log))

    def review(self, log: Array) -> tuple["Twin", Array]:
        """The filter's `log`, with the derivative that makes the sum of all the twin's."""
        trusted = self.trusted & (jnp.abs(self.excess) < _AGREE)
        granted = jnp.where(trusted, self.excess, 0)
        log = with_derivative_of(log + (granted - self.granted), log)
        return self._replace(granted=granted, trusted=trusted), log


def with_derivative_of(other: Any, value: Any) -> Any:
    return with_tangent(itemgetter(0), itemgetter(1), (value, other))
