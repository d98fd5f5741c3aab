"""Compiling the loop well for a CPU. None of this changes a result beyond rounding."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from qhtjax.engine.loop import Steppers
from qhtjax.tracing import compiled, is_concrete, is_staging

T = TypeVar("T")

_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}


def on_cpu() -> bool:
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def on_host(*inputs: Any) -> bool:
    """Whether a call can be driven from Python, chunk by chunk, instead of being traced whole."""
    return is_concrete(inputs) and not is_staging()


def call(function: Callable[..., T], *args: Any) -> T:
    """Run `function(*args, tuned)` compiled. Only an outermost call on a CPU can be tuned."""
    tuned = on_host(args) and on_cpu()
    return _compile(function, tuned)(*args, tuned)


@functools.cache
def _compile(function: Callable, tuned: bool) -> Callable:
    if tuned and _has_wide_vectors():
        return compiled(function, compiler_options=_WIDE_VECTORS)
    return compiled(function)


@functools.cache
def _has_wide_vectors() -> bool:
    """Whether this XLA knows the option, which is not part of JAX's stable interface."""
    try:
        jax.jit(lambda: 0, compiler_options=_WIDE_VECTORS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def as_one_routine(run: Callable[[], T], steppers: Steppers, tuned: bool) -> T:
    """`run()`, compiled as one native routine instead of one for each operation of each bin.

    From JAX 0.12 XLA does this to such loops unasked. Earlier releases do it only to very small
    ones, and are three to four times slower without this mark. `run` must be elementwise and must
    create its own initial state: those releases abort if the routine gets one buffer twice.
    """
    elementwise = all(stepper.elementwise() is not None for stepper in steppers)
    if not (tuned and elementwise and jax.__version_info__ < (0, 12)):
        return run()
    return set_xla_metadata(jax.jit(run)(), xla_cpu_small_call="true", inlineable="false")
