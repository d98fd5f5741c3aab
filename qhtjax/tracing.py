"""Working with JAX's transformations: what is known now, compilation, and derivative guards."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_max
from jax import Array

from qhtjax.tensors import copy_of_tensor, is_tensor

P = ParamSpec("P")
T = TypeVar("T")


def is_concrete(*trees: Any) -> bool:
    """Whether every leaf has a value now, so that Python may branch on it."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_key(value: Any) -> bool:
    return isinstance(value, Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_staging() -> bool:
    """Whether operations are being recorded for later, as under `jit`, instead of run."""
    return not is_concrete(jax.lax.neg(np.int32(0)))


def now(concrete: bool) -> contextlib.AbstractContextManager:
    """If `concrete`, a context in which compiled functions run at once, even under `jit`."""
    return jax.core.eval_context() if concrete else contextlib.nullcontext()


def float64_if(outermost: bool) -> contextlib.AbstractContextManager:
    """If `outermost`, a context that allows float64. Traced work must keep JAX's setting."""
    return jax.enable_x64(True) if outermost else contextlib.nullcontext()


def array_module(*trees: Any) -> ModuleType:
    """NumPy for concrete values, which stay concrete and compile nothing; else `jax.numpy`."""
    return np if is_concrete(*trees) else jnp


def as_numbers(value: Any, name: str) -> Any:
    """`value` as a numeric array of its own, which is concrete if `value` is."""
    if is_tensor(value):
        value = copy_of_tensor(value)
    try:
        array = value if isinstance(value, Array) else array_module(value).array(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a number or a rectangular array of numbers.") from error
    if array.dtype == bool:
        return array.astype(np.int32)
    if not jnp.issubdtype(array.dtype, jnp.number):
        raise ValueError(f"{name} must hold numbers, not {type(value).__name__}.")
    return array


def as_inexact(value: Any, name: str) -> Any:
    """`as_numbers`, with whole numbers made floating-point."""
    array = as_numbers(value, name)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        return array
    return array_module(array).asarray(array, dtype=float)


def real_dtype(*arrays: Any) -> np.dtype:
    """The working precision: float64 if JAX allows it and an input has it, else float32."""
    double = any(jnp.finfo(array.dtype).bits == 64 for array in arrays)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if double else np.float32))


def complex_dtype(dtype: Any) -> np.dtype:
    """The complex type with the precision of `dtype`."""
    return np.promote_types(dtype, np.complex64)


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Keep the matrix products in `function` out of TF32 and bfloat16."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


@functools.cache
def compiled(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """Compile `function` with full-precision products. Arguments other than arrays are static.

    Only an outermost call may have `options` for XLA. They are not part of JAX's stable
    interface and only tune speed, so those that this release does not know are left out.
    """
    known = {name: value for name, value in options.items() if _xla_knows(name, value)}
    extra: dict[str, Any] = {"compiler_options": known} if known else {}
    return eqx.filter_jit(full_precision(function), **extra)


@functools.cache
def _xla_knows(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def on_cpu() -> bool:
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def run_once(function: Callable[..., T], *args: Any) -> T:
    """Run a little work whose cost is its compilation: at once if it can be, even under `jit`."""
    if not is_concrete(args):
        return compiled(function)(*args)
    # Not with `xla_backend_optimization_level=0` too: together they miscompile on JAX 0.10.
    hasty = {"xla_cpu_use_fusion_emitters": False}
    with now(True):
        return compiled(function, **(hasty if on_cpu() else {}))(*args)


_inside_kernel = contextvars.ContextVar("inside_kernel", default=False)


@contextlib.contextmanager
def inside_kernel() -> Iterator[None]:
    """Trace `sqrt`, `once` and `with_tangent` in forms that the GPU kernel's compiler can take."""
    token = _inside_kernel.set(True)
    try:
        yield
    finally:
        _inside_kernel.reset(token)


def tuned_for_cpu() -> bool:
    """Whether XLA will compile what is being traced for a CPU."""
    return on_cpu() and not _inside_kernel.get()


def sqrt(value: Array) -> Array:
    """The square root, which Mosaic GPU lacks before JAX 0.11."""
    if not _inside_kernel.get():
        return jnp.sqrt(value)
    return value * jax.lax.rsqrt(jnp.maximum(value, float(jnp.finfo(value.dtype).tiny)))


def once(choice: Array) -> Array:
    """Make a discrete choice, a boolean or an integer from -2048 to 2²¹, in one place.

    XLA may repeat cheap arithmetic for each of its users, with different fused multiply-adds. At
    a boundary, they would then disagree about an exponent or a count.
    """
    if _inside_kernel.get():
        return choice
    if jax.__version_info__ >= (0, 12):
        return jax.lax.optimization_barrier(choice)
    # Earlier releases fuse across the barrier on a CPU, but never repeat a square root.
    shifted = choice.astype(jnp.float32) + 2048
    return (jnp.floor(jnp.sqrt(shifted * (shifted + 1))) - 2048).astype(choice.dtype)


def stored(value: Array) -> Array:
    """`value`, which XLA computes once on a CPU instead of for each of its users."""
    if not on_cpu():
        return value
    if jax.__version_info__ >= (0, 12):
        return jax.lax.optimization_barrier(value)
    # Earlier releases fuse across the barrier, but never repeat a division.
    return value / jax.lax.optimization_barrier(np.ones((), value.dtype))


def apart(function: Callable[..., T], *operands: Any) -> T:
    """`function(*operands)`, for which XLA stores the operands and does not compute them afresh."""
    if _inside_kernel.get():
        return function(*operands)
    if not on_cpu() or jax.__version_info__ >= (0, 12):
        return function(*jax.lax.optimization_barrier(operands))

    # Earlier releases fuse across the barrier on a CPU, but not into a branch.
    def never(*_: Any) -> T:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *operands))

    return jax.lax.cond(jax.lax.optimization_barrier(False), never, function, *operands)


def side_by_side(first: Array, second: Array) -> Array:
    """`jnp.stack([first, second], 1)`, for which the work that the two share is done once.

    A loop of XLA's has one output on a CPU, but a complex one holds two numbers.
    """
    if not tuned_for_cpu():
        return jnp.stack([first, second], 1)
    odd = np.array([False, True]).reshape(1, 2, *[1] * (first.ndim - 1))
    both = jax.lax.optimization_barrier(jax.lax.complex(first, second))
    return apart(lambda both: jnp.where(odd, both.imag[:, None], both.real[:, None]), both)


def with_tangent(function: Callable[[Any], T], tangent: Callable[[Any], T], value: Any) -> T:
    """`function(value)`, with the derivative that `tangent` makes of the input's."""
    if _inside_kernel.get():
        return function(value)
    wrapped = jax.custom_jvp(full_precision(lambda value: function(value)))  # traced late, too
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), tangent(*tangents)))
    return wrapped(value)


def largest_member(count: Array) -> Array:
    """The largest `count` among the members of a `vmap`, so that they can share a loop."""
    return count if _inside_kernel.get() else unvmap_max(count)


def largest_or_bound(values: Array, bound: Array) -> Array:
    """The largest of the trajectories' `values`; in the GPU kernel, which sees one, a `bound`."""
    return bound if _inside_kernel.get() else values.max()


def bounded_loop(times: Array, step: Callable[[Array, T], T], carry: T, most: int) -> T:
    """`jax.lax.fori_loop` for a traced number of `times` up to `most`, which has a reverse mode."""

    # Under `vmap`, a branch that differs between members would be taken every time.
    longest = largest_member(times)

    def maybe(carry: T, index: Array) -> tuple[T, None]:
        def taken(carry: T) -> T:
            after = step(index, carry)
            return jax.tree.map(lambda a, b: jnp.where(index < times, a, b), after, carry)

        return jax.lax.cond(index < longest, taken, lambda same: same, carry), None

    return jax.lax.scan(maybe, carry, jnp.arange(most, dtype=jnp.int32))[0]


def forbid_derivative(value: T, message: str) -> T:
    """Return `value`, but raise `message` if a derivative flows through it."""

    def refuse(tangent: Any) -> NoReturn:
        raise ValueError(message)

    return with_tangent(lambda same: same, refuse, value)


@jax.custom_jvp
def is_differentiated(value: Array) -> Array:
    """1.0 while a derivative flows through `value`, else 0.0."""
    return jnp.zeros(())


@is_differentiated.defjvp
def _while_differentiated(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return jnp.ones(()), jnp.zeros(())


def held(tree: T) -> T:
    """`tree` with no derivative. What is concrete stays so."""
    return jax.tree.map(
        lambda x: x if is_concrete(x) else jnp.asarray(jax.lax.stop_gradient(x)), tree
    )


def values_of(tree: T) -> T:
    """`held`, in NumPy's arrays if the values are known, as they are under `grad` alone."""
    tree = held(tree)
    return jax.device_get(tree) if is_concrete(tree) else tree


def as_primals(primals: T, tangents: T) -> T:
    """For a derivative's rule, which gets a Python number back as the number that was given."""
    return jax.tree.map(
        lambda x, change: x if change is None else jnp.asarray(x), primals, tangents
    )


def deferred(make: Callable[..., T], *inputs: Any) -> Callable[[], T]:
    """`make(*inputs)` as a pytree to call, so that only a derivative's rule need pay for it.

    `make` must close over nothing traced. A function in `inputs` might, so then it runs at once.
    """
    if any(map(callable, jax.tree.leaves(inputs))):
        return eqx.Partial(lambda made: made, make(*inputs))
    known, traced = eqx.partition(inputs, is_concrete)  # a rule would see even the known as traced
    return eqx.Partial(lambda traced: make(*eqx.combine(known, traced)), traced)


class RealLeaves(eqx.Module):
    """A pytree whose complex arrays are stored as real ones, since diffrax warns about any."""

    parts: list
    structure: Any = eqx.field(static=True)

    def __init__(self, tree: Any) -> None:
        leaves, self.structure = jax.tree.flatten(tree)
        self.parts = [(x.real, x.imag) if np.iscomplexobj(x) else x for x in leaves]

    @property
    def tree(self) -> Any:
        leaves = [jax.lax.complex(*x) if isinstance(x, tuple) else x for x in self.parts]
        return jax.tree.unflatten(self.structure, leaves)
