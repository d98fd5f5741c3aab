"""Independent populations at a tuned tilt, whose scatter gives the error bars."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.chunks import progress_bar
from qhtjax.engine.journal import gather_chunks
from qhtjax.engine.loop import Steppers
from qhtjax.engine.scans import recomputed
from qhtjax.engine.tilted.cloud import Cloud
from qhtjax.engine.tilted.pilot import Aim, improve
from qhtjax.engine.tilted.population import Population, Reversal, Tilt, run_population
from qhtjax.engine.tuning import call, on_host
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, as_primals, compiled, held, now, on_cpu

MOST_RECORDS = 2**26
_FEWEST_POPULATIONS, _SMALLEST = 32, 64
_CACHED = 2048  # lanes, beyond which populations first grow in number
_PILOTS = 8
_LEAST_OVERLAP = 4  # lanes, in a typical population
_LARGEST_THRESHOLD = 1e15


@dataclasses.dataclass(frozen=True, eq=False)
class Sampler:
    """Runs at least `records` weighted records of two steppers, saving at the bin `edges`.

    `leaps` says that a bin has few outcomes, so that a leap in ln Λ skips no value that counts.
    Derivatives use XLA whatever the `backend`.
    """

    steppers: Steppers
    edges: np.ndarray
    records: int
    leaps: bool
    progress: bool
    backend: str = "xla"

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
        """All populations along a first axis, their tilt, and their `Status`.

        The weights and the evidence in their clouds have derivatives.
        """
        tilt = self.tune(key, aim)
        found = _populations(self.steppers, key, tilt, sampler=self)
        gap = (found.overlap.mean() < _LEAST_OVERLAP) & (not self.leaps)
        return found, tilt, worst(found.status.max(), flag(Status.DEGENERATE_WEIGHTS, gap))

    def tune(self, key: Array, aim: Aim) -> Tilt:
        """The tilt that trial populations find."""
        steppers, aim = held((self.steppers, aim))
        dtype = steppers[0].dtype
        longest = min(stepper.longest_block for stepper in steppers)
        eager = on_host(steppers, key, aim)
        xp: Any = np if eager else jnp
        aim = Aim(*(xp.asarray(each).astype(dtype) for each in aim))

        def pilot(carry: tuple) -> tuple:
            tilt, _, number = carry
            tilt, close = compiled(improve)(
                self._one(steppers, key, tilt, number), tilt, aim, longest
            )
            return tilt, close, number + 1

        start = Tilt(
            xp.asarray(xp.clip(0.5, aim.lowest, aim.highest), dtype),
            xp.asarray(xp.clip(aim.threshold, -_LARGEST_THRESHOLD, _LARGEST_THRESHOLD), dtype),
            xp.asarray(longest, np.int32),
        )
        loop: Any = _while_on_host if eager else jax.lax.while_loop
        carry = start, np.False_, np.int32(0)
        with now(eager):
            return loop(lambda carry: ~carry[1] & (carry[2] < _PILOTS), pilot, carry)[0]

    def _one(self, steppers: Steppers, key: Array, tilt: Tilt, number: Any) -> Population:
        edges, number = self.edges.astype(np.int32), array_module(number).asarray(number, np.uint32)
        inputs = steppers, edges, key, tilt, self.lanes, number
        return call(run_population, *inputs, None, self.backend)

    def populate(self, steppers: Steppers, key: Array, tilt: Tilt) -> Population:
        """All populations of `steppers`, with no derivative."""
        if not on_host(steppers, key, tilt):
            return jax.lax.map(lambda number: self._one(steppers, key, tilt, number), self._numbers)

        def run(first: int, size: int) -> Population:
            return self._one(steppers, key, tilt, self._numbers[first // self.lanes])

        total = self.populations * self.lanes
        with now(True), progress_bar(total, self.progress) as bar:
            return jax.tree.map(
                lambda *leaves: np.stack(leaves), *gather_chunks(run, total, self.lanes, bar)
            )

    def reversibly(
        self, steppers: Steppers, key: Array, tilt: Tilt, observe: Callable = Cloud.sides
    ) -> Population:
        """`populate` in loops that can be differentiated, one population at a time."""
        reversal = Reversal(int(np.diff(self.edges).max()), observe)
        inputs = steppers, self.edges.astype(np.int32), key, tilt, self.lanes
        return compiled(_reversibly)(inputs, self._numbers, reversal)

    @property
    def _numbers(self) -> np.ndarray:
        return _PILOTS + np.arange(self.populations, dtype=np.uint32)


def _reversibly(
    inputs: tuple[Steppers, Any, Array, Tilt, int], numbers: Array, reversal: Reversal
) -> Population:
    run = recomputed(lambda number: run_population(*inputs, number, reversal, "xla", False))
    return jax.lax.map(run, numbers)


@eqx.filter_custom_jvp
def _populations(steppers: Steppers, key: Array, tilt: Tilt, *, sampler: Sampler) -> Population:
    return sampler.populate(steppers, key, tilt)


@_populations.def_jvp
def _populations_jvp(primals: tuple, tangents: tuple, *, sampler: Sampler) -> tuple:
    steppers, key, tilt = as_primals(primals, tangents)
    return eqx.filter_jvp(lambda x: sampler.reversibly(x, key, tilt), (steppers,), tangents[:1])


def _while_on_host(unfinished: Callable, step: Callable, carry: Any) -> Any:
    while unfinished(carry):
        carry = jax.device_get(step(carry))
    return carry
