"""The one interface that every kind of hypothesis offers.

A model stores what its user gave. For each run it plans a stepper: a filter that absorbs one bin
of a record and says how likely it was, and that can draw a bin from noise. Simulation, likelihood
ratios and Monte Carlo are written once, against these two classes.

Steppers work on many trajectories, called lanes, at once. Their state is a pytree whose leaves
have the lanes on their last axis.
"""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.linear_form import AbstractLinearForm
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.status import Status, enforce, flag, python_number, worst
from qhtjax.tracing import array_module, is_concrete, real_dtype

LONGEST_BLOCK = 32  # bins between two calls to `settle`
MOST_BINS = 2**31 - 2**10


class Clock(eqx.Module):
    """The bins of a run. Bin k of the run is bin `first + k` since the time `start`.

    `piece` says that the run is part of a longer stream.
    """

    dt: Any
    start: Any
    first: Any
    bins: Any
    piece: bool = eqx.field(static=True)

    def __init__(
        self, dt: float, bins: int, start: float = 0.0, first: Any = None, piece: bool = False
    ) -> None:
        self.dt, self.start, self.bins = np.array(dt), np.array(start), np.array(bins, np.int32)
        self.first = np.zeros((), np.int32) if first is None else first
        self.piece = piece

    @classmethod
    def covering(cls, duration: Any, dt: Any, start: Any = 0.0) -> "Clock":
        """The clock of a run of `duration`, which must be a whole number of bins."""
        duration, dt = python_number(duration, "duration"), python_number(dt, "dt")
        if duration / dt > MOST_BINS:
            raise ValueError(
                f"`duration`/`dt` is {duration / dt:.3g} bins, and the limit is {MOST_BINS:,}. "
                "Check that both use one unit of time."
            )
        bins = round(duration / dt)
        if not math.isclose(bins * dt, duration, rel_tol=1e-6):
            raise ValueError(
                f"`duration` must be a whole number of bins, but {duration:g}/{dt:g} is "
                f"{duration / dt:.7g}. Try dt={duration / math.ceil(duration / dt):.9g}."
            )
        return cls(dt, bins, python_number(start, "start", positive=False))

    def check_lengths(self, lengths: set[int]) -> Any:
        """The `Status` of arrays over bins that have these `lengths`."""
        if not self.piece and (wrong := lengths - {int(self.bins)}):
            raise ValueError(
                f"A coefficient array has {max(wrong)} values, but the run has {self.bins} bins. "
                "Give one value a bin; for a batch of models, use `jax.vmap`."
            )
        if not lengths:
            return np.int32(Status.OK)
        return flag(Status.OUT_OF_COEFFICIENTS, self.first + self.bins > min(lengths))

    def check_resolution(self) -> Any:
        """The `Status` of evaluating functions of time on these bins."""
        latest = abs(self.start / self.dt) + (self.first + self.bins).astype(real_dtype(self.dt))
        return flag(Status.TOO_LATE, latest * float(jnp.finfo(real_dtype(self.dt)).eps) > 1)

    def time(self, bin: Any, fraction: Any = 0.0) -> Any:
        """The time at `fraction` of the way through `bin`, by a product and never a running sum."""
        return self.start + ((self.first + bin).astype(self.dt.dtype) + fraction) * self.dt


class Purpose(NamedTuple):
    """What a run is for, so that its plan can leave out what that does not need.

    Attributes:
        observables: All that is read of its states besides likelihoods; `None` for everything.
        alone: The number of its trajectories, if they absorb only the bins that they draw.
        kets: Whether results must hold kets.
    """

    observables: Sequence[Any] | None = None
    alone: int = 0
    kets: bool = False


LIKELIHOODS = Purpose(observables=())


class NoiseShape(NamedTuple):
    """How many random numbers a stepper uses in a bin. Those that it ignores cost nothing."""

    normals: int
    uniforms: int
    substeps: int


class AbstractStepper(eqx.Module):
    """A model prepared for one run.

    Attributes:
        status: What planning found wrong, as a `Status`.
    """

    status: eqx.AbstractVar[Any]

    @abc.abstractmethod
    def start(self, lanes: int, memory: Any = None) -> Any:
        """The initial state of `lanes` trajectories, or the one that `suspend` gave `memory`."""

    def suspend(self, state: Any, edge: Array) -> Any:
        """All that a later plan of the same model needs to go on, with the lanes first."""
        return self.expose(state, edge)

    @abc.abstractmethod
    def prepare(self, bins: Array) -> Any:
        """What all lanes share in each of `bins`, along a first axis. `None` if nothing varies."""

    @abc.abstractmethod
    def absorb(self, shared: Any, state: Any, outcome: Outcome) -> tuple[Any, Array]:
        """The linear step: the unnormalised next state, and the log of a factor left out of it."""

    def begin_block(self, state: Any) -> Any:
        """The state on which the steppers from `within_block` act."""
        return state

    def within_block(self, last: Array) -> Self:
        """The stepper for a bin after `begin_block`, which may be the `last` before `settle`.

        If bins begin and end with a half step, those of neighbours can be taken as one.
        """
        return self

    @abc.abstractmethod
    def draw(self, shared: Any, state: Any, noise: Noise) -> Outcome:
        """The next bin, distributed as `state` predicts."""

    @abc.abstractmethod
    def settle(self, state: Any) -> tuple[Any, Array]:
        """Normalise between blocks of bins. All the logs so far sum to the log-likelihood."""

    @abc.abstractmethod
    def expose(self, state: Any, edge: Array) -> Any:
        """A settled state at a bin edge as users write it, with the lanes first."""

    def condense(self, state: Any, edge: Array) -> Any:
        """What `expand` needs to give the result of `expose`, which may be far less."""
        return self.expose(state, edge)

    def expand(self, condensed: Any) -> Any:
        """States as users write them, from those of `condense` with any leading axes."""
        return condensed

    @abc.abstractmethod
    def signals(self, state: Any, edge: Array) -> Array:
        """The predicted currents and click rates at a bin edge, as `(lanes, channels)`."""

    @abc.abstractmethod
    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        """A pytree that maps `(stepper, state, edge)` to `(lanes, observables)` expectations."""

    @abc.abstractmethod
    def review(self, state: Any, drawn: bool) -> Array:
        """The `Status` of what can be judged only from the final state of a run."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The real working type."""

    @property
    @abc.abstractmethod
    def max_counts(self) -> int:
        """The most counts in a bin, over all counters, that `absorb` accepts."""

    @property
    @abc.abstractmethod
    def noise_shape(self) -> NoiseShape: ...

    @property
    @abc.abstractmethod
    def footprint(self) -> int:
        """About how many numbers one lane needs during a step."""

    def tile(self, fitting: int, most: int) -> int:
        """How many lanes, of at `most` so many, a CPU steps best. `fitting` ones fit its cache."""
        return fitting

    @property
    @abc.abstractmethod
    def state_size(self) -> int:
        """How many real numbers `expose` gives for one lane."""

    @property
    def longest_block(self) -> int:
        """The most bins that may pass between two calls to `settle`."""
        return LONGEST_BLOCK

    @property
    def varies(self) -> bool:
        """Whether `prepare` has work to do, which more lanes at once would share."""
        return False

    @property
    def forgets(self) -> bool:
        """Whether all bins are alike, and what `suspend` gives may cease to depend on the start."""
        return False

    @property
    def shallow(self) -> bool:
        """Whether a step is elementwise, and short enough to compile as one CPU routine."""
        return self.elementwise() is not None

    def elementwise(self) -> Self | None:
        """A copy that only steps, if it does so elementwise and with real leaves; or `None`."""
        return None

    def linear_form(self) -> AbstractLinearForm | None:
        """The step as a linear map from edge to edge, which retrofilters need; or `None`."""
        return None


class AbstractModel(eqx.Module):
    """A hypothesis about what produces a record."""

    @property
    @abc.abstractmethod
    def channel_kinds(self) -> tuple[str, ...]:
        """For each channel, in the order of the detectors: "current", "counts" or "outcomes"."""

    @property
    def alternatives(self) -> int:
        """How many values its channel of "outcomes" can take, or 0 if it has none."""
        return 0

    @property
    def controllers(self) -> tuple:
        """What sets its detectors from the record, as a pytree. All hypotheses must share it."""
        return ()

    @property
    def hidden_points(self) -> Any:
        """The value of a hidden classical process in each of its cells, if it has cells."""
        return None

    @property
    def channels(self) -> tuple[int, int]:
        """The number of currents and of counters."""
        return self.channel_kinds.count("current"), self.channel_kinds.count("counts")

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The precision that its inputs and JAX's settings ask for."""

    @abc.abstractmethod
    def initial_state(self) -> Any:
        """The state before any bin, as results give states."""

    def initial_memory(self) -> Any:
        """The state before any bin, as `AbstractStepper.suspend` gives states."""
        return self.initial_state()

    def resumed(self, memory: Any) -> Self:
        """The model with which a stream goes on from `memory`, if that changes what it plans."""
        return self

    @abc.abstractmethod
    def plan(
        self, clock: Clock, *, solver: Any, dtype: Any, max_counts: int | None, draws: bool
    ) -> AbstractStepper:
        """Prepare a run.

        Args:
            max_counts: The most counts in a bin that it will be given, if known.
            draws: Whether it will also draw bins.
        """

    def plan_for(self, purpose: Purpose, clock: Clock, **options: Any) -> AbstractStepper:
        """`plan`, for a run that needs no more than its `purpose`, and no `linear_form`."""
        if purpose.kets:
            raise ValueError("`kets` needs a `qht.QuantumModel` without adaptive detectors.")
        return self.plan(clock, **options)

    def as_linear(self) -> Self:
        """The same model, in the form whose stepper has a `linear_form` if any does."""
        return self


def check_models(*models: Any) -> tuple[int, int]:
    """The channels of hypotheses that must describe one and the same record."""
    for model in models:
        if not isinstance(model, AbstractModel):
            raise ValueError(
                f"Expected a model such as `qht.QuantumModel`, not {type(model).__name__}."
            )
        first, other = (describe(x.channels, x.alternatives) for x in (models[0], model))
        if first != other:
            raise ValueError(
                f"Hypotheses must have the same detectors' channels, but one has {first} and "
                f"another {other}."
            )
    if is_concrete(status := controllers_status(*models)):
        enforce(None, status)
    return models[0].channels


def controllers_status(*models: AbstractModel) -> Any:
    """Whether hypotheses run the same controllers, as a `Status`."""
    structure: Any
    leaves, structure = jax.tree.flatten(models[0].controllers)
    found = []
    for model in models[1:]:
        others, other = jax.tree.flatten(model.controllers)
        if structure != other:
            return np.int32(Status.DIFFERENT_CONTROLLERS)
        found += [
            flag(Status.DIFFERENT_CONTROLLERS, ~_equal(a, b))
            for a, b in zip(leaves, others, strict=True)
            if a is not b
        ]
    return worst(*found)


def _equal(first: Any, second: Any) -> Any:
    if not (eqx.is_array_like(first) and eqx.is_array_like(second)):
        return np.bool_(not (eqx.is_array(first) or eqx.is_array(second)) and first == second)
    xp = array_module(first, second)
    with jax.numpy_dtype_promotion("standard"):
        return xp.asarray(xp.array_equal(first, second))


def check_testable(*models: Any) -> None:
    """`check_models`, for hypotheses that must also give a record."""
    check_models(*models)
    if not models[0].channel_kinds:
        raise ValueError("The hypotheses have no detectors, so there is no record to test.")


def describe(channels: tuple[int, int], alternatives: int = 0) -> str:
    if alternatives:
        return f"`outcomes` from 0 to {alternatives - 1}"
    return f"{channels[0]} current(s) and {channels[1]} counter(s)"
