"""Models that users write themselves, as the filter of one trajectory."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import AbstractModel, AbstractStepper, Clock, NoiseShape
from qhtjax.models.linear_form import AbstractLinearForm, Space
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.counts import count_limit
from qhtjax.solvers.rows import Rows
from qhtjax.status import Status, flag
from qhtjax.tracing import complex_dtype, forbid_derivative, real_dtype

_NO_DERIVATIVE = (
    "A derivative through `sample` would be wrong wherever it makes a discrete choice. For a mean "
    "over trajectories, use `qht.expectation`."
)


class AbstractFilter(AbstractModel):
    """A model of your own: subclass this, and write the filter of one trajectory.

    Set `channel_kinds` to a tuple of "current" and "counts", and define `init`, `update` and
    `sample`. The filter's `memory` is any pytree of arrays. In each method, `time` is the start of
    the bin. The other methods are optional, and what needs one that is missing raises an error.
    docs/custom.md has an example.

    Attributes:
        is_linear: Set it if `memory` is a vector of probabilities or a density matrix, and `update`
            a linear map followed by normalisation. The model then has retrofilters.
    """

    is_linear: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self) -> Any:
        """The memory before the first bin."""

    @abc.abstractmethod
    def update(
        self, memory: Any, time: Array, dt: Array, increments: Array, counts: Array
    ) -> tuple[Any, Array]:
        """Condition on one bin's `(currents,)` increments dY and `(counters,)` counts.

        Returns:
            The next memory, and the log-likelihood of the bin: relative to white noise for
            currents, and the plain log-probability for counts.
        """

    @abc.abstractmethod
    def sample(
        self, memory: Any, time: Array, dt: Array, normals: Array, uniforms: Array
    ) -> tuple[Any, Any]:
        """Draw the next bin, from one standard normal and one uniform number for each channel.

        Returns:
            Its increments and counts, distributed as `update` says. Either may be `()`.
        """

    def state(self, memory: Any) -> Any:
        """The state that results show. By default, the memory itself."""
        return memory

    def signals(self, memory: Any, time: Array) -> Any:
        """The `(channels,)` predicted currents and click rates. By default, results hold `None`."""
        return None

    def expect(self, memory: Any, observable: Any) -> Array:
        """The mean of one of a call's `observables`."""
        raise self._lacks("expect", "`observables` need")

    def predict(self, memory: Any, time: Array, dt: Array) -> Any:
        """The memory after a bin that was not recorded."""
        raise self._lacks("predict", "Gaps need")

    def step_error(self, dt: Array) -> Any:
        """The relative error that bins of width `dt` leave in a rate; 0 if they are exact."""
        raise self._lacks("step_error", "The error bars of tilted sampling need")

    def _lacks(self, method: str, user: str) -> ValueError:
        return ValueError(f"{user} the method `{method}`, which `{type(self).__name__}` lacks.")

    def __check_init__(self) -> None:
        if not set(self.channel_kinds) <= {"current", "counts"}:
            raise ValueError('`channel_kinds` must be a tuple of "current" and "counts".')

    @property
    def dtype(self) -> np.dtype:
        return real_dtype(*filter(eqx.is_inexact_array, jax.tree.leaves(_with_arrays(self))))

    def initial_memory(self) -> Any:
        return self._first_memory(self.dtype)

    def _first_memory(self, dtype: Any) -> Any:
        """That of `init`, made real or complex wherever `update` will make it so."""
        (currents, counters), one = self.channels, np.ones((), dtype)
        bin = one, one, np.zeros(currents, dtype), np.zeros(counters, np.int32)
        memory = jax.tree.map(jnp.asarray, _in_precision(self.init(), dtype))
        while True:
            after = jax.eval_shape(lambda x: self.update(x, *map(jnp.asarray, bin))[0], memory)
            wider = jax.tree.map(lambda x, y: _widened(x, y, dtype), memory, after)
            before, memory = memory, wider
            if jax.tree.all(jax.tree.map(lambda x, y: x.dtype == y.dtype, before, memory)):
                return memory

    def initial_state(self) -> Any:
        return self.state(self.initial_memory())

    def plan(
        self, clock: Clock, *, solver: Any, dtype: Any, max_counts: int | None, draws: bool
    ) -> AbstractStepper:
        asked = getattr(solver, "max_counts", None)
        most = count_limit(asked, max_counts, draws, None, self.channels[1], tabulate=True)
        model = _in_precision(_with_arrays(self), dtype)
        return FilterStepper(clock.check_resolution(), model, clock, np.dtype(dtype), most)


def _with_arrays(model: AbstractFilter) -> AbstractFilter:
    """Python's floats would be static, so that each new value would compile again."""
    return jax.tree.map(lambda x: np.array(x) if isinstance(x, float | complex) else x, model)


def _in_precision(tree: Any, dtype: Any) -> Any:
    def cast(leaf: Any) -> Any:
        if not (eqx.is_inexact_array(leaf) or isinstance(leaf, float | complex)):
            return leaf
        return jnp.asarray(leaf, complex_dtype(dtype) if np.iscomplexobj(leaf) else dtype)

    return jax.tree.map(cast, tree)


def _widened(array: Array, other: Any, dtype: Any) -> Array:
    wide = np.promote_types(array.dtype, other.dtype)
    return array.astype({"f": dtype, "c": complex_dtype(dtype)}.get(wide.kind, wide))


class State(NamedTuple):
    memory: Any
    overflowed: Array  # whether a bin held more counts than rival models were planned for

    def each(self, function: Callable[[Any], Any]) -> Any:
        """`function` of each trajectory's memory, along a first axis."""
        return jax.vmap(lambda state: function(state.memory), -1)(self)


class _Readout(eqx.Module):
    observables: list[Any]

    def __call__(self, stepper: "FilterStepper", state: State, edge: Array) -> Array:
        def means(memory: Any) -> Array:
            return jnp.stack([stepper.model.expect(memory, each) for each in self.observables])

        return state.each(means)


class FilterStepper(AbstractStepper):
    """Maps the methods of `model` over the trajectories. A bin with no channels is a gap."""

    status: Any
    model: AbstractFilter
    clock: Clock
    precision: np.dtype = eqx.field(static=True)
    most_counts: int = eqx.field(static=True)

    @property
    def dtype(self) -> np.dtype:
        return self.precision

    @property
    def dt(self) -> Array:
        return jnp.asarray(self.clock.dt, self.dtype)

    @property
    def max_counts(self) -> int:
        return self.most_counts

    @property
    def noise_shape(self) -> NoiseShape:
        return NoiseShape(len(self.model.channel_kinds), len(self.model.channel_kinds), 1)

    @property
    def footprint(self) -> int:
        return 4 * self._size(lambda: self.model.init())

    @property
    def state_size(self) -> int:
        return self._size(lambda: self.model.initial_state())

    def _size(self, make: Callable[[], Any]) -> int:
        leaves = jax.tree.leaves(jax.eval_shape(make))
        return max(1, sum(x.size * x.dtype.itemsize for x in leaves) // self.dtype.itemsize)

    def start(self, lanes: int, memory: Any = None) -> State:
        if memory is None:
            memory = jax.vmap(lambda: self.model._first_memory(self.dtype), axis_size=lanes)()
        memory = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), _in_precision(memory, self.dtype))
        return State(memory, jnp.zeros(lanes, bool))

    def prepare(self, bins: Array) -> Array:
        return self.clock.time(bins).astype(self.dtype)

    def absorb(self, shared: Array, state: State, outcome: Outcome) -> tuple[State, Array]:
        def one(state: State, outcome: Outcome) -> tuple[State, Array]:
            counts = jnp.array(outcome.counts, jnp.int32)
            increments = jnp.array(outcome.currents, self.dtype) * jnp.sqrt(self.dt)
            if len(counts) + len(increments):
                memory, log = self.model.update(state.memory, shared, self.dt, increments, counts)
            else:
                memory, log = self.model.predict(state.memory, shared, self.dt), jnp.zeros(())
            # A forbidden bin leaves 0/0, which must not turn the later logs from -inf into NaN.
            memory = jax.tree.map(
                lambda old, new: jnp.where(log == -jnp.inf, old, jnp.asarray(new, old.dtype)),
                state.memory,
                memory,
            )
            overflowed = state.overflowed | (counts.sum() > self.max_counts)
            return State(memory, overflowed), jnp.asarray(log, self.dtype).reshape(())

        return jax.vmap(one, -1, -1)(state, outcome)

    def draw(self, shared: Array, state: State, noise: Noise) -> Outcome:
        def one(memory: Any, noise: Noise) -> Outcome:
            increments, counts = self.model.sample(memory, shared, self.dt, *map(jnp.stack, noise))
            currents, counters = self.model.channels
            increments = jnp.asarray(increments, self.dtype).reshape(currents)
            counts = jnp.asarray(counts, jnp.int32).reshape(counters)
            return Outcome(tuple(increments / jnp.sqrt(self.dt)), tuple(counts))

        outcome = jax.vmap(one, -1, -1)(state.memory, noise)
        return forbid_derivative((outcome, state.memory), _NO_DERIVATIVE)[0]

    def settle(self, state: State) -> tuple[State, Array]:
        return state, jnp.zeros(len(state.overflowed), self.dtype)

    def suspend(self, state: State, edge: Array) -> Any:
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), state.memory)

    def expose(self, state: State, edge: Array) -> Any:
        return state.each(self.model.state)

    def signals(self, state: State, edge: Array) -> Array:
        return state.each(lambda memory: self.model.signals(memory, self.prepare(edge)))

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        return _Readout(_in_precision(list(map(jnp.asarray, observables)), self.dtype))

    def review(self, state: State, drawn: bool) -> Array:
        return flag(Status.TOO_MANY_COUNTS, state.overflowed)

    def linear_form(self) -> "_LinearForm":
        if not self.model.is_linear:
            raise ValueError(f"Retrofilters need `{type(self.model).__name__}.is_linear = True`.")
        size, *square = jax.eval_shape(lambda: jnp.asarray(self.model.init())).shape
        return _LinearForm(self, Space(dimension=size) if square else Space(cells=(size,)))


class _LinearForm(AbstractLinearForm):
    """`update` is linear again once its normalisation is undone."""

    classes: ClassVar[None] = None  # type: ignore[misc]
    stepper: FilterStepper
    space: Space

    def step(self, shared: Any, vectors: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        traces = self.space.trace(vectors)
        state, log = self.stepper.absorb(shared, self.unpack(vectors / traces[None]), outcome)
        return rows.scale(self.pack(state)[0], traces), log

    def pack(self, state: State) -> tuple[Array, None]:
        return self.space.conceal(jnp.moveaxis(state.memory, -1, 0), self.stepper.dtype), None

    def unpack(self, vectors: Rows) -> State:
        return self.stepper.start(vectors.shape[1], self.space.expose(vectors))
