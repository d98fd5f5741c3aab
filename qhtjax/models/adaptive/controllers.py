"""Controllers. They see the record and the time, never the state of the system."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import dagger
from qhtjax.status import Status, enforce, flag, python_integer, worst
from qhtjax.tracing import array_module, as_inexact, as_numbers, full_precision, is_concrete

_UNITARY_TOLERANCE = 1e-5  # lets through what was rounded to float32, and no more


class Seen(NamedTuple):
    """The bin from `time` to `time + dt` of one trajectory's record.

    Attributes:
        increments: dY for each current of the controller's own detectors.
        counts: The clicks of each of its own counters, as integers.
        all_increments, all_counts: The same for all the detectors of the model.
    """

    time: Array
    dt: Array
    increments: Array
    counts: Array
    all_increments: Array
    all_counts: Array


@runtime_checkable
class Controller(Protocol):
    """What an Equinox module needs to set detectors at bin edges. Methods see one trajectory."""

    def init(self) -> Any:
        """The state before any bin: a pytree of arrays."""

    def settings(self, state: Any, time: Array) -> Any:
        """One number for each detector, which holds during the bin that starts at `time`."""

    def update(self, state: Any, seen: Seen) -> Any:
        """The state after a bin."""


class FiniteStateController(eqx.Module):
    """A controller that changes its state at each click of its counters, within the bin.

    Args:
        settings: `(states, detectors)`: local oscillators and phases. If they depend on time, a
            function of time with that shape, or a `(bins, states, detectors)` array.
        transitions: `(states, counters)`: the state after a click of each counter.
        initial: The state at the start.
        mixing: `(states, counters, counters)` unitary matrices, for an interferometer before the
            local oscillators: counter m gets `Σₗ mixing[state, m, l] Lₗ`.

    >>> flip = FiniteStateController(settings=[[0.5], [-0.5]], transitions=[[1], [0]])
    >>> flip.states, flip.counters
    (2, 1)
    """

    settings: Any
    mixing: Array | None
    transitions: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    initial: int = eqx.field(static=True)

    def __init__(
        self, *, settings: Any, transitions: Any, initial: int = 0, mixing: Any = None
    ) -> None:
        self.settings = settings if callable(settings) else as_inexact(settings, "`settings`")
        self.mixing = None if mixing is None else as_inexact(mixing, "`mixing`")
        self.transitions = _as_transitions(transitions)
        self.initial = python_integer(initial, "initial", least=0)

    def __check_init__(self) -> None:
        if self.initial >= self.states:
            raise ValueError(f"`initial` must be a state from 0 to {self.states - 1}.")
        shape = self.table_type.shape
        if len(shape) != 2 or shape[0] != self.states:
            raise ValueError(
                f"`settings` must have a row for each of the {self.states} states and a column "
                f"for each detector, but has the shape {shape}."
            )
        square = self.states, self.counters, self.counters
        if self.mixing is not None and self.mixing.shape != square:
            raise ValueError(f"`mixing` must have the shape {square}, not {self.mixing.shape}.")
        if is_concrete(self):
            enforce(None, self.status())

    @property
    def states(self) -> int:
        return len(self.transitions)

    @property
    def counters(self) -> int:
        return len(self.transitions[0])

    @property
    def table_type(self) -> jax.ShapeDtypeStruct:
        """The shape and type of the settings at one time."""
        if not callable(self.settings):
            shape = self.settings.shape
            return jax.ShapeDtypeStruct(shape[len(shape) == 3 :], self.settings.dtype)
        try:
            return jax.eval_shape(lambda time: jnp.asarray(self.settings(time)), 0.0)
        except TypeError as error:
            raise ValueError(
                "`settings` must be a function of time that JAX can trace: use `jax.numpy` for "
                "`numpy` and `math`, and `jnp.where` for `if`."
            ) from error

    @full_precision
    def status(self) -> Any:
        """Whether its arrays are finite and its `mixing` is unitary, as a `Status`."""
        arrays = jax.tree.leaves(eqx.filter((self.settings, self.mixing), eqx.is_array))
        xp = array_module(arrays)
        found = [flag(Status.NOT_FINITE, ~xp.isfinite(array).all()) for array in arrays]
        if self.mixing is not None:
            mixing = xp.nan_to_num(xp.asarray(self.mixing))
            excess = mixing @ dagger(mixing) - xp.eye(self.counters, dtype=mixing.dtype)[None]
            found.append(flag(Status.BAD_MIXING, (abs(excess) > _UNITARY_TOLERANCE).any()))
        return worst(*found)


def _as_transitions(transitions: Any) -> tuple[tuple[int, ...], ...]:
    if not is_concrete(transitions):
        raise ValueError("`transitions` must be known numbers, not traced values.")
    table = np.asarray(as_numbers(transitions, "`transitions`"))
    if table.ndim != 2 or not table.size:
        raise ValueError(
            "`transitions` must have a row for each state and a column for each counter, but has "
            f"the shape {table.shape}."
        )
    if not np.isin(table, np.arange(len(table))).all():
        raise ValueError(f"`transitions` must hold states, from 0 to {len(table) - 1}.")
    return tuple(tuple(row) for row in table.real.astype(int).tolist())
