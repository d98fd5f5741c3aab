"""Independent populations at a tuned tilt, whose scatter gives the error bars."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.chunks import each_chunk, progress_bar
from qhtjax.engine.loop import Steppers
from qhtjax.engine.resampling import without_derivative
from qhtjax.engine.tilted.pilot import Aim, improve
from qhtjax.engine.tilted.population import Population, Tilt, run_population
from qhtjax.engine.tuning import call, on_host
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import compiled, on_cpu

MOST_RECORDS = 2**26
_FEWEST_POPULATIONS, _SMALLEST = 32, 64
_CACHED = 2048  # lanes, beyond which populations first grow in number
_PILOTS = 8
_LEAST_OVERLAP = 4  # lanes, in a typical population
_LARGEST_THRESHOLD = 1e15
_NO_DERIVATIVE = (
    "A derivative through tilted and resampled records would be wrong. Use finite differences, "
    "or differentiate `log_likelihood_ratio` on simulated records."
)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Runs at least `records` weighted records of two steppers, saving at the bin `edges`.

    `leaps` says that a bin has few outcomes, so that a leap in ln Λ skips no value that counts.
    """

    steppers: Steppers
    edges: np.ndarray
    records: int
    leaps: bool
    progress: bool

    def __post_init__(self) -> None:
        footprint = sum(stepper.footprint for stepper in self.steppers)
        if self.records > MOST_RECORDS or self.lanes * footprint > 2**31:
            raise ValueError(
                f"Weighted records are all kept, and {self.records:.3g} are too many for that "
                f"(the limit for small models is {MOST_RECORDS:.3g}). Use fewer `trajectories`."
            )

    @property
    def lanes(self) -> int:
        """A power of two, so that similar runs share a compilation."""
        lanes = self.records // _FEWEST_POPULATIONS
        if on_cpu():
            lanes = min(lanes, max(lanes // 4, _CACHED))
        return 1 << max(lanes, _SMALLEST).bit_length() - 1

    @property
    def populations(self) -> int:
        return max(-(-self.records // self.lanes), _FEWEST_POPULATIONS)

    def run(self, key: Array, aim: Aim) -> tuple[Population, Tilt, Array]:
        """All populations along a first axis, their tilt, and their `Status`."""
        steppers, aim = without_derivative((self.steppers, aim), _NO_DERIVATIVE)
        dtype, lanes, edges = steppers[0].dtype, self.lanes, self.edges.astype(np.int32)
        longest = min(stepper.longest_block for stepper in steppers)
        eager = on_host(steppers, key, aim)
        xp: Any = np if eager else jnp
        aim = Aim(*(xp.asarray(each).astype(dtype) for each in aim))

        def run(tilt: Tilt, number: Any) -> Population:
            number = xp.asarray(number, np.uint32)
            return call(run_population, steppers, edges, key, tilt, lanes, number)

        def pilot(carry: tuple) -> tuple:
            tilt, _, number = carry
            tilt, close = compiled(improve)(run(tilt, number), tilt, aim, longest)
            return tilt, close, number + 1

        start = Tilt(
            xp.asarray(xp.clip(0.5, aim.lowest, aim.highest), dtype),
            xp.asarray(xp.clip(aim.threshold, -_LARGEST_THRESHOLD, _LARGEST_THRESHOLD), dtype),
            xp.asarray(longest, np.int32),
        )
        loop: Any = _while_on_host if eager else jax.lax.while_loop
        carry = start, np.False_, np.int32(0)
        tilt = loop(lambda carry: ~carry[1] & (carry[2] < _PILOTS), pilot, carry)[0]

        if eager:
            total = self.populations * lanes
            with progress_bar(total, self.progress) as bar:
                each = each_chunk(lambda i: run(tilt, _PILOTS + i // lanes), total, lanes, bar)
                found = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
        else:
            numbers = _PILOTS + jnp.arange(self.populations, dtype=np.uint32)
            found = jax.lax.map(lambda number: run(tilt, number), numbers)
        gap = (found.overlap.mean() < _LEAST_OVERLAP) & (not self.leaps)
        return found, tilt, worst(found.status.max(), flag(Status.DEGENERATE_WEIGHTS, gap))


def _while_on_host(unfinished: Callable, step: Callable, carry: Any) -> Any:
    while unfinished(carry):
        carry = jax.device_get(step(carry))
    return carry
