"""A quantum system that is measured step by step."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.discrete import kraus as operators
from qhtjax.models.discrete import maps
from qhtjax.models.discrete.stepper import DiscreteStepper, Memory, step_of
from qhtjax.models.interface import LONGEST_BLOCK, AbstractModel, AbstractStepper, Clock
from qhtjax.models.modulated import as_array
from qhtjax.models.quantum.equation import as_density_matrix, state_status
from qhtjax.solvers.classes import Classes, find_classes
from qhtjax.solvers.coordinates import to_coordinates
from qhtjax.solvers.holding import block_length, nothing_held
from qhtjax.solvers.pulses import Pulses, is_on
from qhtjax.status import Status, enforce, flag, worst
from qhtjax.tracing import array_module, complex_dtype, held, is_concrete, real_dtype


class DiscreteModel(AbstractModel):
    """Measurements whose outcome y takes ρ to `ΣKρK†`, summed over the operators K of y.

    The trace of that is the outcome's probability (Eq. 2 of "Continuous Quantum Hypothesis
    Testing"). Each bin of a `Record(outcomes=...)` is one step, and outcomes count from 0.

    Args:
        kraus: For each outcome, an operator or a list of operators. Over all of them, `ΣK†K` must
            be the identity. An array with five axes, `kraus[step, outcome, operator]`, differs
            from step to step; see also `sequence`.
        initial: A ket or a density matrix.
        cycle: Whether the steps start again after the last.

    >>> import qhtjax as qht
    >>> probe = [np.diag([0.8, 0.6]), np.diag([0.6, 0.8])]
    >>> spin = qht.DiscreteModel(kraus=probe, initial=[1, 0])
    >>> print(f"{np.exp(qht.log_likelihood(spin, qht.Record(outcomes=[0, 1]))):.4f}")  # 0.64·0.36
    0.2304
    """

    kraus: Array
    initial: Array
    cycle: bool = eqx.field(static=True)

    def __init__(self, *, kraus: Any, initial: Any, cycle: bool = False) -> None:
        gathered = operators.gather(kraus)
        self.kraus = operators.with_all_axes(gathered)
        initial = as_array(initial, "`initial`")
        self.initial = initial[:, 0] if initial.shape[1:] == (1,) else initial
        self.cycle = bool(cycle) or gathered.ndim < 5

    def __check_init__(self) -> None:
        shape = self.kraus.shape[-2:]
        if self.initial.shape not in (shape[:1], shape):
            raise ValueError(
                f"`kraus` acts on {shape[0]} levels, but `initial` has the shape "
                f"{self.initial.shape}."
            )
        if is_concrete(self.initial):
            enforce(None, state_status(self.initial))
        if is_concrete(self.kraus) and (status := operators.kraus_status(self.kraus)):
            raise ValueError(f"{Status(int(status)).message} {operators.LAYOUTS}")

    @classmethod
    def sequence(
        cls, steps: Sequence[Any], *, initial: Any, cycle: bool = False
    ) -> "DiscreteModel":
        """A model whose step k has the Kraus operators `steps[k]`, each given as `kraus` is."""
        gathered = operators.gather(steps)
        if gathered.ndim not in (4, 5):
            raise ValueError("`steps` must be a list with a `kraus` for each step.")
        kraus = gathered[:, :, None] if gathered.ndim == 4 else gathered
        return cls(kraus=kraus, initial=initial, cycle=cycle)

    @property
    def dimension(self) -> int:
        return self.kraus.shape[-1]

    @property
    def channel_kinds(self) -> tuple[str, ...]:
        return ("outcomes",)

    @property
    def alternatives(self) -> int:
        return self.kraus.shape[-4]

    @property
    def dtype(self) -> np.dtype:
        return real_dtype(self.kraus, self.initial)

    def initial_state(self) -> Array:
        return jnp.asarray(as_density_matrix(self.initial), complex_dtype(self.dtype))

    def initial_memory(self) -> Memory:
        return Memory(self.initial_state(), nothing_held(self.dimension, self.dtype))

    def plan(
        self, clock: Clock, *, solver: Any, dtype: Any, max_counts: int | None, draws: bool
    ) -> AbstractStepper:
        if solver is not None:
            raise ValueError("A `DiscreteModel` has no equation to solve: leave out `solver`.")
        if self.kraus.ndim != 5:
            raise ValueError("This is a batch of models. Map over it with `jax.vmap`.")
        status = worst(state_status(self.initial), operators.kraus_status(self.kraus))
        if not self.cycle:
            steps = len(self.kraus)
            if int(clock.bins) > steps:
                raise ValueError(
                    f"The model has {steps} steps, but the run has {clock.bins}. Give more steps, "
                    "or repeat them with `cycle=True`."
                )
            late = clock.first + clock.bins > steps
            status = worst(status, flag(Status.OUT_OF_COEFFICIENTS, late))
        kraus = array_module(self.kraus).asarray(self.kraus, complex_dtype(dtype))
        state = as_density_matrix(self.initial)
        live = tuple(range(state.size))
        if is_concrete(kraus, state):
            live = operators.reachable(kraus, state) or live
        support = maps.Support(self.dimension, live)
        tables, chances = maps.build(kraus, support)
        classes, block = (None, LONGEST_BLOCK) if draws else _held(kraus, clock, self.cycle)
        return DiscreteStepper(
            kraus=kraus,
            maps=tables,
            chances=chances,
            initial=to_coordinates(state).astype(dtype),
            first=clock.first,
            classes=classes,
            status=status,
            support=support,
            cycle=self.cycle,
            block=block,
        )


def _held(kraus: Any, clock: Clock, cycle: bool) -> tuple[Classes | Pulses | None, int]:
    """The classes to hold up against a given record, and the block length."""
    block, sizes = 2, abs(held(kraus)).max((1, 2))
    if is_concrete(kraus):  # That is the worst step, not a typical one.
        block = block_length(operators.largest_swing(kraus) / 2, LONGEST_BLOCK, kraus.shape[-1])
    links = (sizes != 0).any(0)
    if len(kraus) > (block if cycle else 1):  # every block holds the whole of a shorter cycle
        couplings = _Couplings(sizes, clock.first, cycle)
        if pulses := Pulses.of(couplings, links, is_on(sizes).all(0), block):
            return pulses, block
    classes = find_classes(links)
    return classes, LONGEST_BLOCK if classes is None else block


class _Couplings(eqx.Module):
    sizes: Any  # [step, to, from]
    first: Any
    cycle: bool = eqx.field(static=True)

    def __call__(self, bin: Array) -> Array:
        return jnp.asarray(self.sizes)[step_of(self.first + bin, len(self.sizes), self.cycle)]
