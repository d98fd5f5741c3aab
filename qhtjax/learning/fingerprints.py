"""Telling functions apart without storing them: by name, and by the numbers that they read."""

import contextlib
import dis
import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from qhtjax.tracing import is_key


def function_name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def numbers_read(function: Any) -> dict[str, str]:
    """What `function` takes from outside its arguments: each scalar, or an array's SHA-256."""
    return dict(_numbers(function, "", {id(function)}))


def _numbers(function: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, str]]:
    for name, value in _variables(function).items():
        for path, leaf in jax.tree.leaves_with_path(value):
            place = prefix + name + jax.tree_util.keystr(path)
            if eqx.is_array_like(leaf):
                yield place, _summary(leaf)
            elif id(leaf) not in seen and _is_own(leaf, function):
                seen.add(id(leaf))
                yield from _numbers(leaf, f"{place}.", seen)


def _is_own(value: Any, user: Any) -> bool:
    """Whether to look inside `value`. The insides of other libraries change with their releases."""
    if isinstance(value, types.ModuleType | type):
        return False
    plain = isinstance(user, types.FunctionType)
    if not plain or isinstance(value, functools.partial | types.SimpleNamespace):
        return True
    nested = "<locals>" in getattr(value, "__qualname__", "")
    return nested or getattr(value, "__module__", None) == user.__module__


def _variables(function: Any) -> dict[str, Any]:
    if isinstance(function, functools.partial):
        return {"function": function.func, "arguments": function.args, **function.keywords}
    if isinstance(function, types.MethodType):
        return {"function": function.__func__, "self": function.__self__}
    if not isinstance(function, types.FunctionType):
        if hasattr(function, "__wrapped__"):
            return {"function": function.__wrapped__}
        return dict(getattr(function, "__dict__", {}))
    code, scope = function.__code__, function.__globals__
    found = {name: scope[name] for name in _global_names(code) if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return found | {"defaults": function.__defaults__} | (function.__kwdefaults__ or {})


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)


def _summary(value: Any) -> str:
    """The same text for the same values, whatever their type."""
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    if array.dtype.kind in "OSU":
        return repr(array.tolist())
    array = array.astype(complex if np.iscomplexobj(array) else float)
    return hashlib.sha256(array.tobytes()).hexdigest() if array.ndim else repr(array.item())
