"""Arrays to and from PyTorch, through DLPack. PyTorch is imported only to make a tensor."""

import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _exportable(tensor: Any) -> Any:
    """`tensor` in a form whose memory says it all. PyTorch may keep signs and conjugates apart."""
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            "This tensor requires a gradient, which would be lost. Pass `tensor.detach()`, or wrap "
            "the calculation in `qht.torch_function`."
        )
    return tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()


def copy_of_tensor(tensor: Any) -> Any:
    """An array that later writes to `tensor` leave alone: NumPy's on a CPU, with its precision."""
    tensor = _exportable(tensor).clone()
    if tensor.device.type == "cpu" and tensor.dtype != sys.modules["torch"].bfloat16:
        return np.from_dlpack(tensor)
    return jnp.from_dlpack(tensor)


def from_torch(tree: Any) -> Any:
    """`tree` with each tensor as a JAX array on its device, which shares its memory if it can.

    Do not write to the tensors afterwards: JAX takes its arrays to be constant.
    """
    return jax.tree.map(lambda x: jnp.from_dlpack(_exportable(x)) if is_tensor(x) else x, tree)


def to_torch(tree: Any) -> Any:
    """`tree`, such as a result or a batch, with each array as a tensor that shares its memory.

    Writing to such a tensor changes the array, so `.clone()` it first.
    """
    import torch

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            raise ValueError("A traced array has no memory to share: convert outside `jit`.")
        if not eqx.is_array(leaf) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        if not isinstance(leaf, jax.Array):  # PyTorch takes no read-only or reversed array
            return torch.from_dlpack(np.require(leaf, requirements={"C", "W"}))
        devices = sorted(leaf.devices(), key=lambda device: device.id)
        return torch.from_dlpack(jax.device_put(leaf, devices[0]) if devices[1:] else leaf)

    return jax.tree.map(convert, tree)


def torch_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """A JAX `function` of arrays as one of tensors, through which `backward()` works.

    Arguments and results may be pytrees. It is compiled once for each set of shapes, and what is
    not a tensor or an array is static. Second derivatives raise an error.
    """
    import torch

    evaluate = eqx.filter_jit(lambda args, kwargs: function(*args, **kwargs))

    @eqx.filter_jit
    def linearise(varied: Any, fixed: Any) -> Any:
        def parts(varied: Any) -> Any:
            return eqx.partition(evaluate(*eqx.combine(varied, fixed)), eqx.is_inexact_array)

        return eqx.filter_vjp(parts, varied, has_aux=True)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        varied, fixed = eqx.partition((args, kwargs), lambda x: is_tensor(x) and x.requires_grad)
        inputs = jax.tree.leaves(varied)
        if not inputs or not torch.is_grad_enabled():
            return to_torch(evaluate(*_copies((args, kwargs))))
        with torch.no_grad():
            values, pullback, others = linearise(*_copies((varied, fixed)))
        results, structure = jax.tree.flatten(values)

        class Node(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, *inputs: Any) -> Any:
                return tuple(each.clone() for each in to_torch(results))  # `pullback` may read them

            @staticmethod
            def backward(context: Any, *gradients: Any) -> Any:
                if torch.is_grad_enabled():
                    raise ValueError("`qht.torch_function` gives first derivatives only.")
                cotangents = jax.tree.unflatten(structure, _copies(gradients))
                return tuple(to_torch(_pull_back(pullback, cotangents)))

        return eqx.combine(jax.tree.unflatten(structure, Node.apply(*inputs)), to_torch(others))

    return wrapped


def _copies(tree: Any) -> Any:
    """Optimisers write to their tensors in place, perhaps while JAX still needs them."""
    return from_torch(jax.tree.map(lambda x: x.clone() if is_tensor(x) else x, tree))


@eqx.filter_jit
def _pull_back(pullback: Callable, cotangents: Any) -> list[Any]:
    """JAX's complex gradients are the conjugates of PyTorch's."""
    return [jnp.conj(x) for x in jax.tree.leaves(pullback(jax.tree.map(jnp.conj, cotangents)))]
