"""Compiling the loop well for a CPU. None of this changes a result beyond rounding."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, subjaxprs

from qhtjax.engine.loop import Steppers
from qhtjax.tracing import as_primals, compiled, is_concrete, is_staging, on_cpu

T = TypeVar("T")

WORKER = "qhtjax-worker"  # the name of the threads that run chunks

_compiling = threading.Lock()
_ready: set[int] = set()  # calls that were compiled, for which asking again would only cost time
_NOT_IN_ROUTINES = ("scatter", "sort", "top_k", "fft", "callback", "ffi_call")
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}


def on_host(*inputs: Any) -> bool:
    """Whether a call can be driven from Python, chunk by chunk, instead of being traced whole."""
    return is_concrete(inputs) and not is_staging()


def call(function: Callable[..., T], *args: Any, in_turn: bool = False) -> T:
    """Run `function(*args, tuned)` compiled, with `tuned` set on a CPU.

    Only an outermost call can have wide vectors, and a differentiated one is not tuned. With
    `in_turn`, a CPU runs the members of a `vmap` one after another, each within the cache.
    """
    tuned = on_cpu()
    if not on_host(args):
        if not tuned:
            return compiled(function)(*args, False)
        return _staged(args, function=function, in_turn=in_turn)
    with _compiling:  # workers wait for one compilation instead of each doing it
        jitted: Any = compiled(function, **(_WIDE_VECTORS if tuned else {}))
        if threading.current_thread().name.startswith(WORKER):
            leaves, structure = jax.tree.flatten(args)
            kinds = tuple((x.shape, x.dtype) if eqx.is_array(x) else x for x in leaves)
            if (signature := hash((function, structure, kinds))) not in _ready:
                jitted = jitted.lower(*args, tuned).compile()
                _ready.add(signature)
    return jitted(*args, tuned)


@eqx.filter_custom_jvp
def _staged(args: tuple, *, function: Callable[..., T], in_turn: bool) -> T:
    return compiled(_in_turn)(function, args) if in_turn else compiled(function)(*args, True)


def _in_turn(function: Callable[..., T], args: tuple) -> T:
    arrays, rest = eqx.partition(args, eqx.is_array)
    return sequential_vmap(lambda arrays: function(*eqx.combine(arrays, rest), True))(arrays)


@_staged.def_jvp
def _staged_jvp(primals: tuple, tangents: tuple, *, function: Callable[..., T], **_: Any) -> tuple:
    primals = as_primals(primals, tangents)
    return eqx.filter_jvp(lambda args: compiled(function)(*args, False), primals, tangents)


def as_one_routine(run: Callable[..., T], steppers: Steppers, *args: Any, tuned: bool) -> T:
    """`run(steppers, *args)` as one native routine, instead of one for each operation of each bin.

    From JAX 0.12 XLA does this to elementwise loops unasked. Earlier releases do it only to very
    small ones, and are three to four times slower without this mark.
    `run` must close over no array, and hold no product of matrices and no sum over an axis.
    """
    shallow = all(stepper.shallow for stepper in steppers)
    if not (tuned and shallow and jax.__version_info__ < (0, 12)):
        return run(steppers, *args)
    return _differentiable((steppers, *args), run)


@eqx.filter_custom_vjp
def _differentiable(inputs: tuple, run: Callable[..., T]) -> T:
    """Reverse mode takes one routine forwards and another backwards."""
    return _routine(run, inputs)


@_differentiable.def_fwd
def _forwards(moves: Any, inputs: tuple, run: Callable[..., T]) -> tuple[T, Any]:
    def linearise(moving: tuple, fixed: tuple) -> Any:
        def parts(moving: tuple) -> Any:
            return eqx.partition(run(*eqx.combine(moving, fixed)), eqx.is_inexact_array)

        return jax.vjp(parts, moving, has_aux=True)

    floats, pull_back, others = _routine(linearise, eqx.partition(inputs, moves))
    return eqx.combine(floats, others), (floats, pull_back)


@_differentiable.def_bwd
def _backwards(kept: Any, cotangents: Any, *_: Any) -> Any:
    floats, pull_back = kept
    given = eqx.combine(cotangents, jax.tree.map(jnp.zeros_like, floats))
    return _routine(lambda pull_back, given: pull_back(given)[0], (pull_back, given))


def _routine(run: Callable[..., T], inputs: tuple) -> T:
    arrays, rest = eqx.partition(inputs, eqx.is_array)

    def routine(arrays: Any) -> tuple[T, list]:
        # Those releases abort if XLA finds an input of the routine unused, so each gives an output.
        samples = [
            leaf.ravel()[0] == np.zeros((), leaf.dtype)
            for leaf in jax.tree.leaves(arrays)
            if leaf.size
        ]
        return run(*eqx.combine(arrays, rest)), samples

    # Inside a user's `jit` an input may be a constant, which XLA would move in and so leave unused.
    jitted, arrays = jax.jit(routine), jax.lax.optimization_barrier(arrays)
    results = jitted(arrays)
    if _needs_runtime(jitted.trace(arrays).jaxpr.jaxpr):
        return results[0]
    marked = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return jax.lax.optimization_barrier(marked)[0]


def _needs_runtime(jaxpr: Jaxpr) -> bool:
    """Whether it holds an operation that XLA cannot put into a routine, as reverse mode may add."""
    names = {equation.primitive.name for equation in jaxpr.eqns}
    own = any(word in name for name in names for word in _NOT_IN_ROUTINES)
    return own or any(map(_needs_runtime, subjaxprs(jaxpr)))
