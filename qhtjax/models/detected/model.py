"""A model whose currents pass through a real detector."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.models.classical.markov import MarkovModel
from qhtjax.models.classical.motion import known
from qhtjax.models.detected import jumps, moments
from qhtjax.models.detected.ages import count_ages
from qhtjax.models.detected.chain import Chain, Settings
from qhtjax.models.detected.stepper import Memory
from qhtjax.models.gaussian import planning
from qhtjax.models.gaussian.kalman_bucy import GaussianState
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.interface import AbstractModel, AbstractStepper, Clock, check_models
from qhtjax.models.mixture.model import MixtureModel
from qhtjax.solvers.near_identity import LARGEST_NORM
from qhtjax.solvers.solver import AbstractBinSolver
from qhtjax.status import Status, enforce, flag, python_integer, worst
from qhtjax.tracing import array_module, as_inexact, is_concrete, run_once

MOST_VARIABLES = 32  # of a detector
MOST_BRANCHES = 2**14  # of a Markov chain in a bin
MOST_NUMBERS = 1024  # in the state of another model
MOST_MOMENTS = 512
MOST_ORDER = 32

_ORDERS = {0: 2, 1: 10, 2: 8, 3: 5, 4: 4}  # of the moments by default, for so many terms


class DetectedModel(AbstractModel):
    """`model`, with its currents low-pass filtered and with electronic noise added after that.

    The filter acts on the signal and on its shot noise alike. With no signal, the spectrum is

        gain² Π 1/(1 + ω²/bandwidth²) + white_noise + Σ coloured_noise/(1 + ω²/noise_bandwidth²)

    where an ideal current has 1. Likelihoods stay relative to that unit white noise, so ln Λ can
    compare different detectors on one record. States and observables are those of `model`.

    Each setting holds for all currents, or has a first axis over them.

    Args:
        bandwidths: The angular frequency of each pole, which is 2π times its -3 dB point.
        coloured_noise: The height of each term, which has one of the `noise_bandwidths`.
        settled: Whether the initial signal was on long before the record. If not, the output rises
            from zero as the record starts. The noise is always steady.
        order: How finely the filter follows the detector's memory of the signal. Raise it to check
            a result. A `GaussianModel` is exact, and ignores it.

    >>> import qhtjax as qht
    >>> level = qht.MarkovModel(rates=[[0]], initial=[1], signals=[0])
    >>> slow = DetectedModel(level, bandwidths=2, white_noise=0.1)
    >>> record = qht.Record(dt=0.5, increments=[0.0])  # its variance is (1/e + 0.1)·dt
    >>> print(f"{qht.log_likelihood(slow, record):.4f}")  # -ln(1/e + 0.1)/2
    0.3798
    """

    model: AbstractModel
    bandwidths: Any
    coloured_noise: Any
    noise_bandwidths: Any
    gain: Any
    white_noise: Any
    settled: bool = eqx.field(static=True)
    order: int = eqx.field(static=True)
    resumed_covariance: Any

    def __init__(
        self,
        model: AbstractModel,
        *,
        bandwidths: Any = (),
        gain: Any = 1.0,
        white_noise: Any = 0.0,
        coloured_noise: Any = (),
        noise_bandwidths: Any = (),
        settled: bool = False,
        order: int | None = None,
    ) -> None:
        _check_kind(model)
        currents = model.channels[0]
        self.model, self.settled, self.resumed_covariance = model, bool(settled), None
        self.bandwidths = _setting(bandwidths, "bandwidths", currents, 2)
        self.coloured_noise = _setting(coloured_noise, "coloured_noise", currents, 2)
        self.noise_bandwidths = _setting(noise_bandwidths, "noise_bandwidths", currents, 2)
        self.gain = _setting(gain, "gain", currents, 1)
        self.white_noise = _setting(white_noise, "white_noise", currents, 1)
        usual = 1 if isinstance(model, MarkovModel) else _ORDERS.get(self._terms, 3)
        self.order = usual if order is None else python_integer(order, "order")

    def __check_init__(self) -> None:
        if self.coloured_noise.shape[-1] != self.noise_bandwidths.shape[-1]:
            raise ValueError("Give one of `noise_bandwidths` for each term of `coloured_noise`.")
        if self._variables > MOST_VARIABLES or self.order > MOST_ORDER:
            raise ValueError(
                f"`order` is at most {MOST_ORDER}, and all currents together may have at most "
                f"{MOST_VARIABLES} poles and terms of `coloured_noise`."
            )
        if isinstance(self.model, MarkovModel):
            if len(self.model.initial) ** (self.order + 1) > MOST_BRANCHES:
                raise ValueError(
                    f"Behind a detector, a chain's states to the power `order` + 1 may be at most "
                    f"{MOST_BRANCHES:,}. Use fewer states or a lower `order`."
                )
        elif not isinstance(self.model, GaussianModel):
            self._check_moments()
        if is_concrete(status := _status(self._settings(self.dtype))):
            enforce(None, status)

    def _check_moments(self) -> None:
        size = jax.eval_shape(self.model.initial_state).size
        if size > MOST_NUMBERS or self.channels[0] not in moments.RULES:
            raise ValueError(
                f"Behind a detector, this kind of model may have at most {max(moments.RULES)} "
                f"currents and {MOST_NUMBERS} numbers in its state, such as 32 levels. If it is "
                "linear, use a `qht.GaussianModel`."
            )
        if self.order < 2 or self._moments > MOST_MOMENTS:
            raise ValueError(
                f"`order` must be at least 2 and need at most {MOST_MOMENTS} moments, but "
                f"{self.order} needs {self._moments:,}. Change it, or use fewer poles and terms."
            )

    @property
    def channel_kinds(self) -> tuple[str, ...]:
        return self.model.channel_kinds

    @property
    def hidden_points(self) -> Any:
        return self.model.hidden_points

    @property
    def dtype(self) -> np.dtype:
        return self.model.dtype

    @property
    def _terms(self) -> int:
        return self.channels[0] * (self.bandwidths.shape[-1] + self.coloured_noise.shape[-1])

    @property
    def _variables(self) -> int:
        return self._terms or self.channels[0]

    @property
    def _moments(self) -> int:
        return math.comb(self._variables + self.order, self.order)

    def _settings(self, dtype: Any) -> Settings:
        def for_each_current(name: str, rank: int) -> Any:
            value = getattr(self, name)
            shape = self.channels[:1] + value.shape[-1:] * (rank - 1)
            return array_module(value).broadcast_to(value, shape).astype(dtype)

        return Settings(*map(for_each_current, Settings._fields, (2, 2, 2, 1, 1)))

    def initial_state(self) -> Any:
        return self.model.initial_state()

    def initial_memory(self) -> Any:
        model, variables, dtype = self.model, self._variables, self.dtype
        if isinstance(model, GaussianModel):
            return self._first_gaussian(Chain.of(self._settings(dtype), 1.0), 0.0)
        belief: Any
        if isinstance(model, MarkovModel):
            belief = jumps.Belief.blank(variables, self.order, len(model.initial), dtype)
        else:
            belief = moments.Stored.blank(variables, self._moments, model.initial_state(), dtype)
        return Memory(belief, model.initial_memory(), jnp.zeros((), dtype))

    def resumed(self, memory: Any) -> "DetectedModel":
        if not isinstance(self.model, GaussianModel):
            return self
        covariance = memory.covariance[(0,) * (memory.covariance.ndim - 2)]
        return eqx.tree_at(
            lambda x: x.resumed_covariance, self, covariance, is_leaf=lambda x: x is None
        )

    def _first_gaussian(self, chain: Chain, time: Any) -> GaussianState:
        model: Any = self.model
        return chain.start(model.system, model.initial_state(), time if self.settled else None)

    def plan(
        self, clock: Clock, *, solver: Any, dtype: Any, max_counts: int | None, draws: bool
    ) -> AbstractStepper:
        if solver is not None and not isinstance(solver, AbstractBinSolver):
            raise ValueError("A `qht.DetectedModel` takes no diffrax solver. Use the default one.")
        model, settings, dt = self.model, self._settings(dtype), np.asarray(clock.dt, dtype)
        chain = Chain.of(settings, 1 / dt)
        stiff = (abs(chain.dynamics) * dt > LARGEST_NORM).any()
        status = worst(_status(settings), flag(Status.TOO_STIFF, stiff))
        if isinstance(model, GaussianModel):
            start = self._first_gaussian(chain, clock.start)
            if self.resumed_covariance is not None:
                start = start._replace(covariance=self.resumed_covariance)
            system = chain.after(model.system)
            exact = planning.plan(system, start, clock, solver, dtype, chain.floor, self._variables)
            return eqx.tree_at(lambda x: x.status, exact, worst(status, exact.status))

        ideal = model.as_linear().plan(clock, solver=solver, dtype=dtype, max_counts=0, draws=False)
        form: Any = ideal.linear_form()
        planned = form.stepper.status
        common: dict[str, Any] = {"form": form, "chain": chain, "order": self.order}
        if isinstance(model, MarkovModel):
            process: Any = model.process().astype(dtype)
            parts = process.motion.rates, process.emission.signals
            tables = run_once(jumps.tabulate, chain, *parts, dt, self.settled, self.order)
            # These tables take an offset out by themselves, at any size.
            others = array_module(planned).where(planned == Status.LARGE_OFFSET, 0, planned)
            status = worst(status, tables.status, others)
            rates = known(process.motion.rates)
            still = len(model.initial) == 1 or (rates is not None and not rates.any())
            ages = 1 if still else count_ages(known(tables.forgetting))
            return jumps.JumpStepper(
                tables=tables, ages=ages, first_bin=clock.first, status=status, **common
            )
        series = run_once(moments.tabulate, chain, form, dt, self.settled)
        root_dt, status = np.sqrt(dt)[...], worst(status, planned)
        if dtype == np.float32:
            status = worst(status, run_once(moments.offset_status, form, clock, root_dt))
        return moments.MomentStepper(tables=series, root_dt=root_dt, status=status, **common)


def _check_kind(model: Any) -> None:
    currents, _ = check_models(model)
    if isinstance(model, DetectedModel):
        raise ValueError("Give all poles and noises to one `qht.DetectedModel`.")
    if isinstance(model, MixtureModel):
        raise ValueError("Wrap each model of a mixture in `qht.DetectedModel`, and mix those.")
    if model.controllers:
        raise ValueError("An adaptive detector needs the ideal record. Use a fixed detector.")
    if not currents or currents < len(model.channel_kinds):
        raise ValueError(
            "`qht.DetectedModel` needs a model that gives currents and nothing else. For the dead "
            "time of counters, use `qht.TimeTags`."
        )


def _setting(value: Any, name: str, currents: int, rank: int) -> Any:
    array = as_inexact(value, f"`{name}`")
    array = array.reshape(1) if rank == 2 and not array.ndim else array
    apart = array.ndim == rank and len(array) == currents
    if np.iscomplexobj(array) or not (apart or array.ndim == rank - 1):
        each = "a list" if rank == 2 else "a number"
        raise ValueError(
            f"`{name}` must be real: {each}, or {each} for each of the {currents} current(s). For "
            "a batch of models, use `jax.vmap`."
        )
    return array


def _status(settings: Settings) -> Any:
    xp = array_module(settings)
    *positive, gain, white = map(xp.asarray, settings)
    noisy = (gain != 0) | (white > 0) | bool(settings.coloured_noise.size)
    checks = [x > 0 for x in positive] + [xp.isfinite(x) for x in settings] + [white >= 0, noisy]
    return flag(Status.BAD_DETECTOR, ~xp.stack([check.all() for check in checks]).all())
