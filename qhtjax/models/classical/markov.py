"""A hidden Markov chain in continuous time."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np

from qhtjax.models.classical.base import AbstractClassicalModel
from qhtjax.models.classical.process import Process, check_real, rates_status
from qhtjax.models.modulated import as_array
from qhtjax.models.quantum.equation import INPUT_TOLERANCE
from qhtjax.solvers.classical.emission import Emission
from qhtjax.solvers.classical.transport import Jumps
from qhtjax.status import Status, enforce, flag, worst
from qhtjax.tracing import array_module, is_concrete, real_dtype

MOST_STATES = 4096


class MarkovModel(AbstractClassicalModel):
    """A chain that jumps between states, each with its own currents and click rates.

    In state i, `dY = signals[i] dt + dW`. The chain may jump any number of times inside a bin.

    Args:
        rates: `rates[from, to]`. The diagonal is ignored.
        initial: The probability of each state.
        signals: `[state, channel]`, or a vector for one current.
        click_rates: `[state, channel]`, or a vector for one counter.
        cutoff: The states at which a longer chain was cut off. Weight there is an error.

    >>> import qhtjax as qht
    >>> telegraph = MarkovModel(rates=[[0, 1], [1, 0]], initial=[0.5, 0.5], signals=[-3, 3])
    >>> result = qht.filter(telegraph, qht.Record(dt=0.1, increments=[0.3, 0.4]))
    >>> print(f"{result.final_state[1]:.2f}")
    0.94
    """

    rates: Any
    initial: Any
    signals: Any
    click_rates: Any
    cutoff: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        *,
        rates: Any,
        initial: Any,
        signals: Any = None,
        click_rates: Any = None,
        cutoff: Sequence[int] = (),
    ) -> None:
        shape = rates.shape if hasattr(rates, "shape") else (np.size(initial),)
        if max(shape, default=0) > MOST_STATES:
            raise ValueError(f"A chain has at most {MOST_STATES:,} states, not {max(shape):,}.")
        self.rates = check_real(as_array(rates, "`rates`"), "`rates`")
        self.initial = check_real(as_array(initial, "`initial`"), "`initial`")
        self.signals = _by_channel(signals, "`signals`")
        self.click_rates = _by_channel(click_rates, "`click_rates`")
        self.cutoff = tuple(np.atleast_1d(cutoff).tolist())

    def __check_init__(self) -> None:
        process = self.process()
        if is_concrete(process.status):
            enforce(None, process.status)

    @property
    def channel_kinds(self) -> tuple[str, ...]:
        parts = ("current", self.signals), ("counts", self.click_rates)
        return tuple(kind for kind, x in parts if x is not None for _ in range(x.shape[-1]))

    @property
    def dtype(self) -> np.dtype:
        arrays = self.rates, self.initial, self.signals, self.click_rates
        return real_dtype(*(array for array in arrays if array is not None))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.initial.shape

    @property
    def points(self) -> np.ndarray:
        return np.arange(len(self.initial), dtype=np.int32)

    def process(self) -> Process:
        size = self._check_shapes()

        def numbers(array: Any) -> Any:
            return np.zeros((size, 0)) if array is None else array_module(array).asarray(array)

        rates, initial = numbers(self.rates), numbers(self.initial)
        rates = array_module(rates).where(np.eye(size, dtype=bool), 0, rates)
        emission = Emission(numbers(self.signals), numbers(self.click_rates))
        valid = (initial >= 0).all() & (abs(initial.sum() - 1) <= INPUT_TOLERANCE)
        status = worst(
            rates_status((rates, emission.means), emission.signals),
            flag(Status.BAD_DISTRIBUTION, ~valid),
        )
        cutoff = np.isin(np.arange(size), np.mod(self.cutoff, size)) if self.cutoff else None
        return Process(Jumps(rates), emission, initial, cutoff, status, (size,))

    def _check_shapes(self) -> int:
        shape = self.initial.shape
        if len(shape) != 1 or not shape[0] or self.rates.shape != shape * 2:
            raise ValueError(
                "`initial` must be a vector and `rates` a square matrix of its size, but they "
                f"have the shapes {shape} and {self.rates.shape}. For a batch, use `jax.vmap`."
            )
        for name in ("signals", "click_rates"):
            array = getattr(self, name)
            if array is not None and array.shape[:-1] != shape:
                raise ValueError(
                    f"`{name}` must have the shape ({shape[0]}, channels), not {array.shape}."
                )
        if not all(type(x) is int and -shape[0] <= x < shape[0] for x in self.cutoff):
            raise ValueError(f"`cutoff` must list states by their numbers, below {shape[0]}.")
        return shape[0]


def _by_channel(values: Any, name: str) -> Any:
    if values is None:
        return None
    array = check_real(as_array(values, name), name)
    return array[:, None] if array.ndim == 1 else array
