"""A pytree as JSON and a list of arrays, and back. docs/machine-learning.md gives the format."""

import dataclasses
import enum
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.learning.fingerprints import function_name, numbers_read
from qhtjax.tracing import is_key

Node = dict[str, Any]

_SCALARS: dict[str, type] = {kind.__name__: kind for kind in (bool, int, float, complex, str)}
_LIBRARY = "qhtjax."


class MismatchError(ValueError):
    """A sound file that does not fit the template, or that needs one."""


def outline(tree: Any, arrays: list[Any], place: str = "", static: bool = False) -> Node:
    """The structure of `tree`. Its arrays are appended to `arrays`, and named by their index."""
    if jax.tree_util.all_leaves([tree]):
        return _leaf(tree, arrays, place, static)
    branches, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    children = {jax.tree_util.keystr(path, simple=True): child for path, child in branches}
    node: Node = {"type": _type_name(type(tree))}
    for part, values in (("children", children), ("static", _statics(tree, structure))):
        node[part] = {
            name: outline(value, arrays, f"{place}/{name}", static or part == "static")
            for name, value in values.items()
        }
    return node


def _type_name(kind: type) -> str:
    return _LIBRARY * kind.__module__.startswith(_LIBRARY) + kind.__name__


def _statics(tree: Any, structure: Any) -> dict[str, Any]:
    """What a node holds beside its children."""
    if isinstance(tree, eqx.Module):
        fields = dataclasses.fields(tree)
        return {x.name: getattr(tree, x.name, None) for x in fields if x.metadata.get("static")}
    extra = structure.node_data()[1]
    if extra is None or isinstance(tree, tuple):
        return {}
    return {"keys" if isinstance(tree, dict) else "data": extra}


def _leaf(value: Any, arrays: list[Any], place: str, static: bool) -> Node:
    if isinstance(value, jax.core.Tracer):
        raise ValueError("Traced values cannot be saved or loaded: do it outside `jit` and `grad`.")
    if type(value) in _SCALARS.values():
        return {"type": type(value).__name__, "value": str(value), "shape": []}
    if isinstance(value, jax.ShapeDtypeStruct) or _is_numeric(value):
        kind = "jax" if isinstance(value, jax.Array) else "numpy"
        kind = "scalar" if isinstance(value, np.generic) else kind
        node = {"type": "array", "index": len(arrays), "shape": list(value.shape), "kind": kind}
        if is_key(value):
            node |= {"kind": "key", "generator": str(jax.random.key_impl(value))}
            value = jax.random.key_data(value)
        arrays.append(value)
        return node | {"dtype": str(value.dtype)}
    if isinstance(value, type | enum.Enum | np.dtype):
        return {"type": "object", "name": getattr(value, "__name__", str(value))}
    if callable(value) and not hasattr(value, "shape"):
        return {"type": "function", "name": function_name(value), "reads": numbers_read(value)}
    if static:
        return {"type": "object", "name": type(value).__name__}
    raise ValueError(
        f"{_name(place)} is a {type(value).__name__}, which cannot be saved. Use arrays, numbers "
        "and strings, in lists, tuples, dicts and Equinox modules. `qht.from_torch` converts "
        "tensors."
    )


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ma.MaskedArray) or not eqx.is_array(value):
        return False
    return is_key(value) or value.dtype == bool or jnp.issubdtype(value.dtype, jnp.number)


def _name(place: str) -> str:
    return f"`{place[1:]}`" if place else "The whole"


def fill(node: Node, arrays: Sequence[np.ndarray], like: Any, template: Node) -> Any:
    """`like`, whose outline is `template`, with the numbers of a saved tree of its structure."""
    saved = list(_matching_leaves(node, template, "", False))
    leaves, structure = jax.tree.flatten(like)
    pairs = zip(saved, leaves, strict=True)
    return jax.tree.unflatten(
        structure, [_value(leaf, arrays) if "shape" in leaf else own for leaf, own in pairs]
    )


def _matching_leaves(saved: Node, given: Node, place: str, static: bool) -> Iterator[Node]:
    if (first := _in_words(saved, static)) != (second := _in_words(given, static)):
        raise MismatchError(f"{_name(place)} is {first} in the file, but {second} in `like`.")
    if saved.get("reads") != given.get("reads"):
        before, now = saved["reads"], given["reads"]
        name = min(name for name in before | now if before.get(name) != now.get(name))
        raise MismatchError(
            f"{_name(place)} is a function that read `{name}` as {before.get(name)} when it was "
            f"saved, but reads it as {now.get(name)} in `like`. Functions are not stored: save the "
            "parameters and build the model from them, or make the function an Equinox module."
        )
    if "children" not in given and not static:
        yield saved
    for part in ("static", "children"):
        for name, child in given.get(part, {}).items():
            fixed = static or part == "static"
            yield from _matching_leaves(saved[part][name], child, f"{place}/{name}", fixed)


def _in_words(node: Node, static: bool) -> str:
    """All that a node and its template must have in common."""
    kind = node["type"]
    if "children" in node:
        names = [*node["children"], *(node["static"] if kind != "dict" else ())]
        if kind in ("list", "tuple"):
            return f"a {kind} of {len(names)}"
        return "None" if kind == "NoneType" else f"a {kind} with {sorted(names)}"
    if "name" in node:
        return f"the {kind} {node['name']}"
    if static and "value" in node:
        return node["value"]
    if kind == "str":
        return "a string"
    return f"an array of the shape {tuple(node['shape'])}" if node["shape"] else "a number"


def _value(node: Node, arrays: Sequence[np.ndarray]) -> Any:
    if node["type"] == "bool":
        return node["value"] == "True"
    if node["type"] != "array":
        return _SCALARS[node["type"]](node["value"])
    array: Any = arrays[node["index"]].view(jnp.dtype(node["dtype"]))  # .npy forgets bfloat16
    if node["kind"] == "key":
        array = jax.random.wrap_key_data(jnp.asarray(array), impl=node["generator"])
    if list(array.shape) != node["shape"]:
        raise ValueError("An array does not have its stated shape.")
    # Without `jax_enable_x64`, only NumPy can hold 64 bits.
    if node["kind"] == "jax" and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return jnp.asarray(array)
    return array[()] if node["kind"] == "scalar" else array


def build(node: Node, arrays: Sequence[np.ndarray], place: str = "") -> Any:
    """A saved tree of Python's containers and qhtjax's classes. Nothing is imported or called."""
    kind = node["type"]
    if "shape" in node:
        return _value(node, arrays)
    if kind not in ("NoneType", "list", "tuple", "dict") and not kind.startswith(_LIBRARY):
        what = f"the {kind} {node['name']}" if "name" in node else f"a {kind}"
        raise MismatchError(
            f"{_name(place)} is {what}, and files hold no code. Pass `like=`, a tree of the same "
            "structure."
        )
    children, static = (
        {name: build(child, arrays, f"{place}/{name}") for name, child in node[part].items()}
        for part in ("children", "static")
    )
    if kind.startswith(_LIBRARY):
        return _instance(kind, children | static, place)
    if kind == "dict":
        return dict(zip(static["keys"], children.values(), strict=True))
    return {"NoneType": None, "list": [*children.values()], "tuple": (*children.values(),)}[kind]


def _instance(name: str, fields: dict[str, Any], place: str) -> Any:
    """An object of qhtjax with these `fields`, made as JAX unflattens one."""
    modules = [module for path, module in sys.modules.copy().items() if path.startswith(_LIBRARY)]
    for kind in (vars(module).get(name.removeprefix(_LIBRARY)) for module in modules):
        if not isinstance(kind, type) or _type_name(kind) != name:
            continue
        if issubclass(kind, tuple) and set(getattr(kind, "_fields", ())) == set(fields):
            return kind(**fields)
        if issubclass(kind, eqx.Module) and {x.name for x in dataclasses.fields(kind)} == {*fields}:
            instance = object.__new__(kind)
            vars(instance).update(fields)
            return instance
    raise MismatchError(
        f"{_name(place)} is a {name} with {sorted(fields)}, which this release of qhtjax does not "
        "have. Load it with the release that saved it."
    )
