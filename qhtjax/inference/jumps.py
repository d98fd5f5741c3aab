"""What a user's function reads, and whether it can jump as its inputs move."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.extend.core as core
import jax.numpy as jnp

_STEPS = {"floor", "ceil", "round", "sign", "rem"}
_TRUSTED = {"custom_jvp_call", "custom_vjp_call", "is_finite"}  # they state their own derivative


def reads(jaxpr: core.Jaxpr) -> list[bool]:
    """For each input, whether it is used."""
    used = {id(x) for equation in jaxpr.eqns for x in equation.invars}
    used |= set(map(id, jaxpr.outvars))
    return [id(x) in used for x in jaxpr.invars]


def first_jump(jaxpr: core.Jaxpr, moving: Sequence[core.Var]) -> str | None:
    """The first operation that makes a discrete choice from the `moving` inputs, if any does."""
    moved = set(map(id, moving))
    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, [id(x) in moved for x in equation.invars]
        if not any(given):
            continue
        smooth = [x for x in equation.outvars if _is_inexact(x)]
        moved.update(map(id, smooth))
        inner = list(core.jaxprs_in_params(equation.params))
        if name in _TRUSTED or (name in ("eq", "ne") and _is_inexact(equation.invars[0])):
            continue  # equality of floats holds only by design, as in a guard against 0/0
        if not inner and (name in _STEPS or not smooth):
            return name
        for body in inner:
            flags = given if name == "jit" else [_is_inexact(x) for x in body.invars]
            if found := first_jump(body, list(itertools.compress(body.invars, flags))):
                return found
    return None


def _is_inexact(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jnp.inexact)
