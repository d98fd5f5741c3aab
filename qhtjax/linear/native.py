"""The sparse product on a CPU, as routines that llvmlite compiles and XLA calls.

Arrays are `(rows, trajectories)`. A routine takes `width` trajectories at a time as one vector,
which LLVM splits into the registers of the processor at hand. Patterns are arguments, so each
routine is compiled once, whatever the model. XLA's gathers are 5 to 10 times slower.

Large batches are cut into parts, which the threads of XLA's own pool help with.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from llvmlite import binding, ir

from qhtjax.linear.pattern import Pattern, matches

_WIDEST = 256  # bytes in a vector: four AVX-512 registers, which hide the latency of a sum
_NARROWEST = 64  # to which a vector shrinks so that it divides the trajectories
_NARROW = 128  # the same, so that the arrays of a series fit the cache
_CACHE = 5 * 2**18  # bytes
_LEAST_WORK = 2**17  # multiplications in a part, which take a few microseconds
_TYPICAL_DEGREE = 5
_I32, _I64, _POINTER, _VOID = ir.IntType(32), ir.IntType(64), ir.PointerType(), ir.VoidType()
# Places in the structures of XLA's `ffi/api/c_api.h`, in 8-byte words. They are a versioned ABI.
_API_VERSION = 0, 1
_EXTENSION, _API, _CONTEXT, _ARGUMENTS, _RESULTS = 1, 2, 3, 9, 14  # in a call frame
_DATA, _SHAPE = 3, 5  # in a buffer
_DESTROY_ERROR, _SCHEDULE = 8, 17  # in the table of functions
_FRAME, _CLAIMED, _FINISHED, _OWNERS = range(4)  # in a job of ours
_engines: list[Any] = []  # which own the machine code
_registering = threading.Lock()
# A caller that runs a program on each core sets this, and its routines then ask for no help.
cores_occupied = jax.make_user_context(False)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def most_parts() -> int:
    """Beyond 8, what XLA does between the routines would leave the threads idle."""
    return 1 if cores_occupied.value else min(1 << count_cores().bit_length() - 1, 8)


class Variant(NamedTuple):
    """What a routine is compiled for. A `shared` table has one column for all trajectories."""

    dtype: np.dtype
    width: int
    shared: bool
    parts: int = 1


class _Rows(NamedTuple):
    """An array in memory, from some column on. `stride` is the length of its rows."""

    start: Any
    stride: Any


class _Function:
    """A function under construction."""

    def __init__(self, module: ir.Module, name: str, result: Any, *arguments: Any) -> None:
        self.function = ir.Function(module, ir.FunctionType(result, arguments), name)
        self.code = ir.IRBuilder(self.function.append_basic_block())

    def at(self, pointer: Any, kind: Any, index: Any) -> Any:
        index = _I64(index) if isinstance(index, int) else index
        return self.code.gep(pointer, [index], source_etype=kind)

    def read(self, pointer: Any, kind: Any, index: Any) -> Any:
        return self.code.load(self.at(pointer, kind, index), typ=kind)

    @contextlib.contextmanager
    def loop(self, first: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        code, first = self.code, _I64(first) if isinstance(first, int) else first
        before, body, after = code.block, code.append_basic_block(), code.append_basic_block()
        code.cbranch(code.icmp_signed("<", first, stop), body, after)
        code.position_at_end(body)
        index = code.phi(_I64)
        index.add_incoming(first, before)
        yield index
        following = code.add(index, _I64(step))
        index.add_incoming(following, code.block)
        code.cbranch(code.icmp_signed("<", following, stop), body, after)
        code.position_at_end(after)


class _Routine(_Function):
    """One `part` of the work of a call frame. Its buffers are the arguments, then the results."""

    def __init__(self, module: ir.Module, variant: Variant, arguments: int, results: int) -> None:
        super().__init__(module, "part", _VOID, _POINTER, _I64)
        self.variant, (frame, self.part) = variant, self.function.args
        self.number = ir.FloatType() if variant.dtype == np.float32 else ir.DoubleType()
        self.vector = ir.VectorType(self.number, variant.width)
        self._total = self.code.alloca(self.vector)
        lists = (self.read(frame, _POINTER, place) for place in (_ARGUMENTS, _RESULTS))
        self._buffers = [
            self.read(each, _POINTER, k)
            for each, count in zip(lists, (arguments, results), strict=True)
            for k in range(count)
        ]
        self.data = [self.read(each, _POINTER, _DATA) for each in self._buffers]

    def index(self, pointer: Any, place: Any) -> Any:
        return self.code.zext(self.read(pointer, _I32, place), _I64)

    def size(self, buffer: int, axis: int) -> Any:
        return self.read(self.read(self._buffers[buffer], _POINTER, _SHAPE), _I64, axis)

    @contextlib.contextmanager
    def vectors(self) -> Iterator[Any]:
        """A loop over the first trajectory of each vector. The last may overlap the one before."""
        code, width = self.code, self.variant.width
        last = code.sub(self.size(3, 1), _I64(width))
        share = code.udiv(self.size(3, 1), _I64(self.variant.parts))
        first = code.mul(self.part, share)
        with self.loop(first, code.add(first, share), width) as lane:
            yield code.select(code.icmp_signed("<", lane, last), lane, last)

    def rows(self, buffer: int, lane: Any) -> _Rows:
        return _Rows(self.at(self.data[buffer], self.number, lane), self.size(buffer, 1))

    def table(self, buffer: int, lane: Any) -> _Rows:
        return self.rows(buffer, 0 if self.variant.shared else lane)

    def scratch(self, buffer: int, index: Any) -> _Rows:
        """One of this part's arrays in a `(parts, arrays, rows, width)` stack."""
        index = self.code.add(self.code.mul(self.part, self.size(buffer, 1)), index)
        start = self.at(self.data[buffer], self.vector, self.code.mul(index, self.size(buffer, 2)))
        return _Rows(start, _I64(self.variant.width))

    def is_packed(self, array: _Rows) -> Any:
        return self.code.icmp_signed("==", array.stride, _I64(self.variant.width))

    def packed(self, array: _Rows, scratch: _Rows) -> _Rows:
        """`array`, copied if other vectors lie between its rows. They would crowd the cache."""
        with self.code.if_then(self.code.not_(self.is_packed(array))):
            self.copy(array, scratch)
        return self.either(self.is_packed(array), array, scratch)

    def copy(self, array: _Rows, out: _Rows) -> None:
        with self.loop(0, self.size(3, 0)) as row:
            self.store(self.load(array, row), out, row)

    def either(self, condition: Any, first: _Rows, second: _Rows) -> _Rows:
        return _Rows(*(self.code.select(condition, *x) for x in zip(first, second, strict=True)))

    def _row(self, array: _Rows, row: Any) -> Any:
        return self.at(array.start, self.number, self.code.mul(row, array.stride))

    def load(self, array: _Rows, row: Any, kind: Any = None) -> Any:
        size = self.variant.dtype.itemsize
        return self.code.load(self._row(array, row), typ=kind or self.vector, align=size)

    def store(self, value: Any, array: _Rows, row: Any) -> None:
        self.code.store(value, self._row(array, row), align=self.variant.dtype.itemsize)

    def splat(self, number: Any) -> Any:
        one = self.code.insert_element(self.vector(None), number, _I32(0))
        return self.code.shuffle_vector(one, one, ir.VectorType(_I32, self.variant.width)(None))

    def plus_product(self, base: Any, first: Any, second: Any) -> Any:
        product = self.code.fmul(first, second, flags=["contract"])
        return self.code.fadd(base, product, flags=["contract"])

    def folded(self, value: Any, width: int) -> Any:
        """The sum of the parts of so many elements of a vector."""
        while (half := value.type.count // 2) >= width:
            masks = (ir.VectorType(_I32, half)(list(range(k, k + half))) for k in (0, half))
            value = self.code.fadd(*(self.code.shuffle_vector(value, value, x) for x in masks))
        return value

    def row_sum(
        self,
        pattern: int,
        row: Any,
        table: _Rows,
        source: _Rows,
        also: Callable | None = None,
        weight: Callable | None = None,
    ) -> Any:
        """One row of a product.

        `also` sees the slot and the source's row of each entry, and `weight` gives it a factor.
        """
        code, (starts, entries) = self.code, self.data[pattern : pattern + 2]
        code.store(self.vector(None), self._total)
        with self.loop(self.index(starts, row), self.index(starts, code.add(row, _I64(1)))) as j:
            both = code.load(self.at(entries, _I64, j), typ=_I64, align=4)  # loads are the limit
            slot, column = code.and_(both, _I64(2**32 - 1)), code.lshr(both, _I64(32))
            if self.variant.shared:
                value = self.splat(self.read(table.start, self.number, slot))
            else:
                value = self.load(table, slot)
            if weight:
                value = code.fmul(value, weight(j))
            vector = self.load(source, column)
            code.store(self.plus_product(code.load(self._total), value, vector), self._total)
            if also:
                also(slot, vector)
        return code.load(self._total)

    def over(self, number: Any, whole: Any) -> Any:
        return self.splat(self.code.fdiv(number, self.code.sitofp(whole, self.number)))

    def horner_pass(self, table: _Rows, factor: Any, start: _Rows, rest: _Rows, out: _Rows) -> None:
        """`out = start + factor·A·rest`, for the pattern and the vector of a series."""
        with self.loop(0, self.size(3, 0)) as row:
            change = self.row_sum(0, row, table, rest)
            self.store(self.plus_product(self.load(start, row), factor, change), out, row)


def _product(module: ir.Module, variant: Variant) -> _Routine:
    """(starts, entries, table, vector) → result. Rows come first, which reads memory in order."""
    r = _Routine(module, variant, 4, 1)
    with r.loop(0, r.size(4, 0)) as row, r.vectors() as lane:
        r.store(r.row_sum(0, row, r.table(2, lane), r.rows(3, lane)), r.rows(4, lane), row)
    return r


def _summed_product(module: ir.Module, variant: Variant) -> _Routine:
    """The same, summed over the trajectories."""
    r = _Routine(module, variant, 4, 1)
    result, number = r.rows(4, 0), ir.VectorType(r.number, 1)
    with r.loop(0, r.size(4, 0)) as row:
        r.store(number(None), result, row)
    with r.vectors() as lane:
        table, vector = r.table(2, lane), r.rows(3, lane)
        with r.loop(0, r.size(4, 0)) as row:
            part = r.folded(r.row_sum(0, row, table, vector), 1)
            r.store(r.code.fadd(r.load(result, row, number), part), result, row)
    return r


def _weighted_product(module: ir.Module, variant: Variant) -> _Routine:
    """(starts, entries, table, vector, weights, the weight of each entry) → result."""
    r = _Routine(module, variant, 6, 1)
    with r.loop(0, r.size(6, 0)) as row, r.vectors() as lane:
        table, vector, weights, result = r.table(2, lane), *(r.rows(k, lane) for k in (3, 4, 6))

        def weight(entry: Any) -> Any:
            return r.load(weights, r.index(r.data[5], entry))

        r.store(r.row_sum(0, row, table, vector, weight=weight), result, row)
    return r


def _series(module: ir.Module, variant: Variant) -> _Routine:
    """(starts, entries, table, vector, [steps, degree], time) → result, scratch."""
    r = _Routine(module, variant, 6, 2)
    code, steps, degree = r.code, r.index(r.data[4], 0), r.index(r.data[4], 1)
    time = r.read(r.data[5], r.number, 0)
    with r.vectors() as lane, r.loop(0, steps) as step:
        table, result = r.table(2, lane), r.rows(6, lane)
        fresh = code.icmp_signed("==", step, _I64(0))
        even, odd, spare = (r.scratch(7, _I64(k)) for k in range(3))
        start = r.packed(r.either(fresh, r.rows(3, lane), result), spare)
        odd = r.either(code.and_(fresh, r.is_packed(result)), result, odd)  # an array less in cache
        with r.loop(0, degree) as done:
            power = code.sub(degree, done)
            is_odd = code.trunc(power, ir.IntType(1))
            first, last = (code.icmp_signed("==", *x) for x in ((done, _I64(0)), (power, _I64(1))))
            rest = r.either(first, start, r.either(is_odd, even, odd))
            out = r.either(last, result, r.either(is_odd, odd, even))
            r.horner_pass(table, r.over(time, power), start, rest, out)
    return r


def _series_pullback(module: ir.Module, variant: Variant) -> _Routine:
    """The cotangents of one step of `_series`.

    (starts, entries, table, vector, degree, time, the transposed starts and entries, cotangent)
    → those of the vector and of the table, scratch, partial sums. Each part has its own cotangent
    of a shared table.
    """
    r = _Routine(module, variant, 9, 4)
    code, degree, time = r.code, r.index(r.data[4], 0), r.read(r.data[5], r.number, 0)
    partial = ir.VectorType(r.number, _partial_sums(variant))

    slots = r.size(2, 0)
    totals = _Rows(r.at(r.data[12], partial, code.mul(r.part, slots)), _I64(partial.count))

    def clear(array: _Rows) -> None:
        with r.loop(0, slots) as slot:
            r.store(partial(None), array, slot)

    def add_to_table(sums: _Rows, own: Any, slot: Any, cotangent: Any) -> None:
        part = r.folded(code.fmul(own, cotangent, flags=["contract"]), partial.count)
        r.store(code.fadd(r.load(sums, slot, partial), part), sums, slot)

    if variant.shared:
        clear(totals)
    with r.vectors() as lane:
        table, start, given, result = r.table(2, lane), *(r.rows(k, lane) for k in (3, 8, 9))
        start, summed = r.packed(start, r.scratch(11, _I64(2))), r.scratch(11, _I64(3))
        sums = totals if variant.shared else r.rows(10, lane)
        if not variant.shared:
            clear(sums)

        def rest(power: Any) -> _Rows:
            """What the pass of this power multiplies. The stack's first four have other uses."""
            stacked = r.scratch(11, code.add(power, _I64(3)))
            return r.either(code.icmp_signed("==", power, degree), start, stacked)

        with r.loop(1, degree) as done:
            lower = code.sub(degree, done)
            power = code.add(lower, _I64(1))
            r.horner_pass(table, r.over(time, power), start, rest(power), rest(lower))
        with r.loop(1, code.add(degree, _I64(1))) as power:
            first, turn = code.icmp_signed("==", power, _I64(1)), code.and_(power, _I64(1))
            before = r.either(first, given, r.scratch(11, code.xor(turn, _I64(1))))
            total, after = r.either(first, given, summed), r.scratch(11, turn)
            out = r.either(code.icmp_signed("==", power, degree), result, summed)
            factor, multiplied = r.over(time, power), rest(power)
            with r.loop(0, r.size(3, 0)) as row:
                own = code.fmul(factor, r.load(multiplied, row))
                collect = functools.partial(add_to_table, sums, own)
                term = code.fmul(factor, r.row_sum(6, row, table, before, collect))
                r.store(term, after, row)
                r.store(code.fadd(r.load(total, row), term), out, row)
    if variant.shared:
        own = _Rows(r.at(r.data[10], r.number, code.mul(r.part, slots)), _I64(1))
        with r.loop(0, slots) as slot:
            r.store(r.folded(r.load(totals, slot, partial), 1), own, slot)
    return r


ROUTINES = _product, _summed_product, _weighted_product, _series, _series_pullback


def _partial_sums(variant: Variant) -> int:
    narrow = min(variant.width, _NARROWEST // variant.dtype.itemsize)
    return narrow if variant.shared else variant.width


def _write_task(routine: _Routine) -> tuple[Any, Any]:
    """Functions of a job: one works on parts until none is left, and one lets go of it."""
    module, parts = routine.function.module, _I64(routine.variant.parts)
    work, release = (_Function(module, name, _VOID, _POINTER) for name in ("work", "release"))

    def count(function: _Function, place: int, change: int) -> Any:
        counter = function.at(function.function.args[0], _I64, place)
        return function.code.atomic_rmw("add", counter, _I64(change), "acq_rel")

    code = work.code
    with (
        work.loop(0, parts),
        code.if_then(code.icmp_signed("<", part := count(work, _CLAIMED, 1), parts)),
    ):
        code.call(routine.function, [work.read(work.function.args[0], _POINTER, _FRAME), part])
        count(work, _FINISHED, 1)
    code.ret_void()
    code = release.code
    with code.if_then(code.icmp_signed("==", count(release, _OWNERS, -1), _I64(1))):
        code.call(
            ir.Function(module, ir.FunctionType(_VOID, [_POINTER]), "free"), release.function.args
        )
    code.ret_void()
    return work.function, release.function


def _share_out(handler: _Function, routine: _Routine) -> None:
    """The caller works too, and waits only for parts that have begun, so a busy pool is no stall.

    A helper may start after the call has ended, which is why the job is on the heap.
    """
    code, module, parts = handler.code, routine.function.module, routine.variant.parts
    (work, release), (frame,) = _write_task(routine), handler.function.args
    task = _Function(module, "task", _VOID, _POINTER)
    for function in work, release:
        task.code.call(function, task.function.args)
    task.code.ret_void()

    def call_xla(place: int, *fields: Any) -> Any:
        """Its arguments are a structure, which starts with its size and no extension."""
        for k, value in enumerate([_I64(16 + 8 * len(fields)), _I64(0), *fields]):
            code.store(value, handler.at(arguments, _I64, k))
        function = handler.read(handler.read(frame, _POINTER, _API), _POINTER, place)
        function.type = ir.FunctionType(_POINTER, [_POINTER]).as_pointer()
        return code.call(function, [arguments])

    with code.goto_entry_block():
        arguments = code.alloca(_I64, 5)
        arguments.type = _POINTER
    job = code.call(ir.Function(module, ir.FunctionType(_POINTER, [_I64]), "malloc"), [_I64(32)])
    owners = _I64(parts)
    for place, value in enumerate([frame, _I64(0), _I64(0), owners]):
        code.store(value, handler.at(job, _I64, place))
    with handler.loop(1, owners):
        error = call_xla(_SCHEDULE, handler.read(frame, _POINTER, _CONTEXT), task.function, job)
        with code.if_then(code.icmp_unsigned("!=", error, _POINTER(None))):  # there is no pool
            call_xla(_DESTROY_ERROR, error)
            code.call(release, [job])
    code.call(work, [job])
    wait, after = code.append_basic_block(), code.append_basic_block()
    code.branch(wait)
    code.position_at_end(wait)
    finished = code.load_atomic(handler.at(job, _I64, _FINISHED), "acquire", 8, typ=_I64)
    code.cbranch(code.icmp_signed("<", finished, _I64(parts)), wait, after)
    code.position_at_end(after)
    code.call(release, [job])


def _write_handler(routine: _Routine) -> None:
    """What XLA calls: at first only to ask for the version of its interface."""
    handler = _Function(routine.function.module, "handler", _POINTER, _POINTER)
    code, (frame,) = handler.code, handler.function.args
    extension = handler.read(frame, _POINTER, _EXTENSION)
    with (
        code.if_then(code.icmp_unsigned("!=", extension, _POINTER(None))),
        code.if_then(code.icmp_signed("==", handler.read(extension, _I32, 2), _I32(1))),
    ):
        metadata = handler.read(extension, _POINTER, 3)
        for place, number in enumerate(_API_VERSION, 6):
            code.store(_I32(number), handler.at(metadata, _I32, place))
        code.ret(_POINTER(None))
    if routine.variant.parts > 1:
        _share_out(handler, routine)
    else:
        code.call(routine.function, [frame, _I64(0)])
    code.ret(_POINTER(None))


def machine_code(write: Callable, variant: Variant, machine: Any) -> Any:
    """The optimised LLVM module of a routine."""
    module = ir.Module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    routine = write(module, variant)
    routine.code.ret_void()
    _write_handler(routine)
    parsed = binding.parse_assembly(str(module))
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.PipelineTuningOptions(0)))
    return parsed


@functools.cache
def _register(write: Callable, variant: Variant) -> str:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(*processor, opt=2, jit=True)
    engine = binding.create_mcjit_compiler(machine_code(write, variant, machine), machine)
    _engines.append(engine)
    name = "qhtjax" + "_".join(map(str, (write.__name__, *variant)))
    address = ctypes.c_void_p(engine.get_function_address("handler"))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
    return name


def _call(write: Callable, variant: Variant, shapes: list[tuple], *arguments: Any) -> Any:
    with _registering:
        name = _register(write, variant)
    results = [jax.ShapeDtypeStruct(shape, variant.dtype) for shape in shapes]
    return jax.ffi.ffi_call(name, results)(*arguments)


def _variant(
    pattern: Pattern, table: Array, vector: Array, passes: int = 1, arrays: int = 0
) -> Variant:
    """For about so many `passes`, whose `arrays` like `vector` should stay in the cache."""
    (rows, lanes), size = vector.shape, table.dtype.itemsize
    parts = most_parts()
    while parts > 1 and (
        passes * len(pattern) * lanes < parts * _LEAST_WORK or lanes * size % (parts * _NARROWEST)
    ):
        parts //= 2
    share = lanes // parts
    width = min(_WIDEST // size, 1 << share.bit_length() - 1)
    spare = width // 2 if parts == 1 else 0  # trajectories that may be done twice
    while width * size > _NARROWEST and (
        -share % width > min(spare, width // 2)
        or (width * size > _NARROW and arrays * rows * width * size > _CACHE)
    ):
        width //= 2
    return Variant(np.dtype(table.dtype), width, table.shape[1] < lanes, parts)


def _whole_vectors(variant: Variant, *arrays: Array) -> list[Array]:
    """For a sum over the trajectories, in which none may count twice."""
    return [jnp.pad(each, ((0, 0), (0, -each.shape[1] % variant.width))) for each in arrays]


def product(pattern: Pattern, table: Array, vector: Array, summed: bool) -> Array:
    """See `product.multiply`."""
    variant = _variant(pattern, table, vector, passes=not summed)
    shape = pattern.sizes[0], 1 if summed else vector.shape[1]
    if summed:
        table, vector = (
            (table, *_whole_vectors(variant, vector))
            if variant.shared
            else _whole_vectors(variant, table, vector)
        )
    write = _summed_product if summed else _product
    return _call(write, variant, [shape], *pattern.compressed, table, vector)[0]


def weighted_product(
    table: Array, weights: Array, vector: Array, *, inner: Pattern, outer: Pattern
) -> Array:
    """See `product.multiply_by_sum`."""
    each, term = matches(outer.slots, inner.rows)  # in the order of the rows, which `Pattern` keeps
    sizes = outer.sizes[0], inner.sizes[1], outer.sizes[2]
    pattern = Pattern(outer.rows[each], inner.slots[term], outer.columns[each], sizes)
    variant = _variant(pattern, table[:, None], vector, passes=2)._replace(shared=True)
    given = *pattern.compressed, table[:, None], vector, weights, inner.columns[term]
    return _call(_weighted_product, variant, [(sizes[0], vector.shape[1])], *given)[0]


def series(pattern: Pattern, table: Array, vector: Array, counts: Array, time: Array) -> Array:
    """Apply a Taylor polynomial of `exp(time·A)`. `counts` are how often, and its degree from 2."""
    variant = _variant(pattern, table, vector, _TYPICAL_DEGREE, arrays=3)
    shapes = [vector.shape, (variant.parts, 3, len(vector), variant.width)]
    return _call(_series, variant, shapes, *pattern.compressed, table, vector, counts, time)[0]


def series_pullback(
    pattern: Pattern, table: Array, vector: Array, cotangent: Array, *polynomial: Any
) -> tuple[Array, Array]:
    """The cotangents of the table and of the vector, for one step of `series`.

    `polynomial` is the degree, the highest that it can be, and the time.
    """
    (degree, highest, time), lanes = polynomial, vector.shape[1]
    variant = _variant(pattern, table, vector, 2 * _TYPICAL_DEGREE, arrays=12)
    if variant.shared:
        vector, cotangent = _whole_vectors(variant, vector, cotangent)
    parts, shared = variant.parts, variant.shared
    shapes = [
        cotangent.shape,
        (parts, *table.shape) if shared else table.shape,
        (parts, highest + 3, len(vector), variant.width),
        (parts * shared, len(table), _partial_sums(variant)),
    ]
    given = (
        *pattern.compressed,
        table,
        vector,
        degree,
        time,
        *pattern.transposed.compressed,
        cotangent,
    )
    by_vector, by_table, *_ = _call(_series_pullback, variant, shapes, *given)
    return functools.reduce(jnp.add, by_table) if shared else by_table, by_vector[:, :lanes]
