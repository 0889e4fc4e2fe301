"""The compiler of kernels for this machine's CPU. The only module that imports llvmlite.

A kernel is a function that writes its own code: it runs once, on stand-ins for its arguments, and
their arithmetic emits LLVM's. Unlike numba, this spells out the SIMD lanes, and compiles in a
tenth of a second, so it needs no cache on disk. Calls release the GIL.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir

_INDEX = ir.IntType(64)
_CACHE_LINE = 64
_TYPES = {
    "float16": ir.IntType(16),
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    "uint8": ir.IntType(8),
    "int16": ir.IntType(16),
    "uint32": ir.IntType(32),
    "int32": ir.IntType(32),
    "int64": _INDEX,
}
_lock = threading.Lock()
_compiled: dict[object, tuple[Any, Any]] = {}


@cache
def vector_lanes() -> int:
    """How many float32 values the widest registers hold. LLVM divides 8 where they hold fewer."""
    return 16 if binding.get_host_cpu_features().get("avx512f") else 8


def _operator(on_integers: str, on_floats: str, *comparison: str) -> Callable[..., Value]:
    def apply(left: Value, right: Value | float) -> Value:
        left, right = left.code.alike(left, right)
        emit = getattr(left.code.builder, on_floats if left.is_float else on_integers)
        return Value(left.code, emit(*comparison, left.raw, right.raw))

    return apply


class Value:
    """A number, or a vector of them. Comparisons with NaN are false."""

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __floordiv__ = _operator("mul", "fmul"), _operator("udiv", "")
    __mod__, __lshift__ = _operator("urem", ""), _operator("shl", "")
    __and__, __or__ = _operator("and_", ""), _operator("or_", "")
    __xor__, __rshift__ = _operator("xor", ""), _operator("ashr", "")
    __truediv__ = _operator("", "fdiv")
    equals = _operator("icmp_signed", "fcmp_ordered", "==")
    __lt__ = _operator("icmp_signed", "fcmp_ordered", "<")
    __gt__ = _operator("icmp_signed", "fcmp_ordered", ">")
    __ge__ = _operator("icmp_signed", "fcmp_ordered", ">=")

    def __init__(self, code: Code, raw: Any) -> None:
        self.code, self.raw = code, raw
        self.lanes: int = getattr(raw.type, "count", 1)
        self.element = getattr(raw.type, "element", raw.type)
        self.is_float = not isinstance(self.element, ir.IntType)

    def __invert__(self) -> Value:
        return Value(self.code, self.code.builder.not_(self.raw))

    def __getitem__(self, lane: Value | int) -> Value:
        if self.lanes == 1:
            return self
        return Value(self.code, self.code.builder.extract_element(self.raw, self.code.index(lane)))

    def astype(self, dtype: str) -> Value:
        """Convert between float types, or from an unsigned integer type."""
        kind, builder = _TYPES[dtype], self.code.builder
        if kind == self.element:
            return self
        if self.is_float:
            convert = builder.fpext if dtype == "float64" else builder.fptrunc
        elif not isinstance(kind, ir.IntType):
            convert = builder.uitofp
        else:
            convert = builder.zext if kind.width > self.element.width else builder.trunc
        return Value(self.code, convert(self.raw, _vector(kind, self.lanes)))

    def bits(self) -> Value:
        """Return an integer with a float32's bits and sign, or with a bit for each condition."""
        builder = self.code.builder
        bits = builder.bitcast(self.raw, ir.IntType(32 if self.is_float else self.lanes))
        return Value(self.code, (builder.sext if self.is_float else builder.zext)(bits, _INDEX))

    def as_float(self) -> Value:
        """Return the float32 that has these `bits`."""
        builder = self.code.builder
        return Value(self.code, builder.bitcast(self.astype("uint32").raw, ir.FloatType()))

    def paired(self) -> Value:
        """Return a vector of int16 as half as many lanes, each of a pair."""
        kind = _vector(ir.IntType(32), self.lanes // 2)
        return Value(self.code, self.code.builder.bitcast(self.raw, kind))

    def signed_float(self) -> Value:
        """Convert from a signed integer type to float32."""
        kind = _vector(ir.FloatType(), self.lanes)
        return Value(self.code, self.code.builder.sitofp(self.raw, kind))

    def spread(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        builder, empty = self.code.builder, ir.VectorType(self.element, lanes)(ir.Undefined)
        first = builder.insert_element(empty, self.raw, _INDEX(0))
        zeros = ir.VectorType(ir.IntType(32), lanes)(None)
        return Value(self.code, builder.shuffle_vector(first, empty, zeros))

    def any(self) -> Value:
        bits = self.code.builder.bitcast(self.raw, ir.IntType(self.lanes))
        return Value(self.code, self.code.builder.icmp_unsigned("!=", bits, bits.type(0)))


class Array:
    """A flat array in a kernel. It gives int32 as int64, and finite float16 as float32."""

    def __init__(self, code: Code, pointer: Any, dtype: str) -> None:
        self._code, self._pointer, self._dtype = code, pointer, dtype
        self.itemsize = np.dtype(dtype).itemsize

    def __getitem__(self, index: Value | int) -> Value:
        return self.load(index, 1)

    def after(self, index: Value | int) -> Array:
        return Array(self._code, self._address(index, 1), self._dtype)

    def view(self, dtype: str) -> Array:
        pointer = self._code.builder.bitcast(self._pointer, _TYPES[dtype].as_pointer())
        return Array(self._code, pointer, dtype)

    def load(self, index: Value | int, lanes: int) -> Value:
        builder = self._code.builder
        value = Value(self._code, builder.load(self._address(index, lanes), align=1))
        if self._dtype == "int32":
            return Value(self._code, builder.sext(value.raw, _vector(_INDEX, lanes)))
        if self._dtype != "float16":
            return value
        # By its bits: on a CPU without the instruction, LLVM would call a library that we lack.
        bits = value.astype("uint32")
        moved = (bits & 0x7FFF) << 13 | (bits & 0x8000) << 16
        return (
            Value(self._code, builder.bitcast(moved.raw, _vector(ir.FloatType(), lanes))) * 2.0**112
        )

    def __setitem__(self, index: Value | int, value: Value) -> None:
        address = self._address(index, value.lanes)
        self._code.builder.store(value.astype(self._dtype).raw, address, align=1)

    def prefetch(self, index: Value | int) -> None:
        """Start loading a value's cache line, without waiting for it."""
        builder, flag = self._code.builder, ir.IntType(32)
        address = self.after(index).view("uint8")._pointer
        signature = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], signature)
        builder.call(function, [address, flag(0), flag(3), flag(1)])  # to read, soon, as data

    def prefetch_span(self, start: Value, count: Value) -> None:
        """Start loading every cache line of `count` values, however they are aligned."""
        step = _CACHE_LINE // self.itemsize
        for place in self._code.range(0, count + (step - 1), step):
            self.prefetch(start + self._code.min(place, count - 1))

    def _address(self, index: Value | int, lanes: int) -> Any:
        builder = self._code.builder
        element = builder.gep(self._pointer, [self._code.index(index)], inbounds=True)
        return builder.bitcast(element, _vector(_TYPES[self._dtype], lanes).as_pointer())


class Variable:
    """A value that a loop or a branch may replace."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        with self._code.builder.goto_entry_block():
            self._place = self._code.builder.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._place))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.raw, self._place)


class Code:
    """The function that is being written."""

    def __init__(self, function: Any) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def full(self, number: float, dtype: str, lanes: int = 1) -> Value:
        return Value(self, _TYPES[dtype](number)).spread(lanes)

    def scratch(self, size: int, dtype: str) -> Array:
        """Allocate an array on the kernel's stack."""
        with self.builder.goto_entry_block():
            return Array(self, self.builder.alloca(_TYPES[dtype], size), dtype)

    def index(self, index: Value | int) -> Any:
        return index.raw if isinstance(index, Value) else _INDEX(index)

    def alike(self, first: Value, second: Value | float) -> tuple[Value, Value]:
        other = second if isinstance(second, Value) else Value(self, first.element(second))
        lanes = max(first.lanes, other.lanes)
        return first.spread(lanes), other.spread(lanes)

    def range(
        self, start: Value | int, stop: Value | int, step: Value | int = 1
    ) -> Iterator[Value]:
        """Emit a loop in the kernel. The Python loop's body runs once, to write it."""
        counter = Variable(Value(self, self.index(start)))
        for _ in self.repeat(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emit a loop that runs while the condition holds."""
        builder = self.builder
        test, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().raw, body, end)
        builder.position_at_end(body)
        yield
        builder.branch(test)
        builder.position_at_end(end)

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        return self.builder.if_then(condition.raw)  # type: ignore[no-any-return]

    def where(self, condition: Value, chosen: Value, otherwise: Value | float) -> Value:
        chosen, other = self.alike(chosen, otherwise)
        return Value(self, self.builder.select(condition.raw, chosen.raw, other.raw))

    def max(self, first: Value, second: Value | float) -> Value:
        """Return the larger value, or the second if either is NaN (as `min` also does)."""
        return self.where(first > second, first, second)

    def min(self, first: Value, second: Value | float) -> Value:
        return self.where(first < second, first, second)

    def joined(self, vectors: list[Value]) -> Value:
        """Concatenate vectors, whose number must be a power of two."""
        if len(vectors) == 1:
            return vectors[0]
        middle = len(vectors) // 2
        low, high = self.joined(vectors[:middle]), self.joined(vectors[middle:])
        lanes = ir.VectorType(ir.IntType(32), 2 * low.lanes)([*range(2 * low.lanes)])
        return Value(self, self.builder.shuffle_vector(low.raw, high.raw, lanes))

    def total(self, vector: Value) -> Value:
        """Add up the lanes of a vector, whose number must be a power of two."""
        lanes, kind = vector.lanes, ir.VectorType(ir.IntType(32), vector.lanes)
        for hop in (1 << power for power in range(lanes.bit_length() - 1)):
            partners = kind([lane ^ hop for lane in range(lanes)])
            vector += Value(self, self.builder.shuffle_vector(vector.raw, vector.raw, partners))
        return vector[0]

    def lowest_bit(self, bits: Value) -> Value:
        return Value(self, self.builder.cttz(bits.raw, ir.IntType(1)(1)))

    def count_bits(self, bits: Value) -> Value:
        return self._intrinsic("ctpop", bits)

    def multiply_add(self, first: Value, second: Value, addend: Value) -> Value:
        return self._intrinsic("fmuladd", *self.alike(first, second), addend)

    def multiply_add_pairs(self, first: Value, second: Value, addend: Value) -> Value:
        """Add to each lane both products of its `paired` values. LLVM has one instruction do it."""
        builder, lanes = self.builder, addend.lanes
        narrow, wide = (ir.VectorType(ir.IntType(bits), 2 * lanes) for bits in (16, 32))
        factors = (builder.bitcast(each.raw, narrow) for each in self.alike(first, second))
        products = builder.mul(*(builder.sext(each, wide) for each in factors))
        places = (addend.raw.type([*range(start, 2 * lanes, 2)]) for start in (0, 1))
        halves = (builder.shuffle_vector(products, products, each) for each in places)
        return addend + Value(self, builder.add(*halves))

    def call(self, name: str, *arguments: Array | Value | int, returns: str = "int64") -> Value:
        """Call a function of the C library. Its arguments are integers or pointers, as words."""
        builder = self.builder
        words = [
            builder.ptrtoint(each._pointer, _INDEX) if isinstance(each, Array) else self.index(each)
            for each in arguments
        ]
        signature = ir.FunctionType(_TYPES[returns], [_INDEX] * len(words))
        function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
        return Value(self, builder.sext(builder.call(function, words), _INDEX))

    def sqrt(self, value: Value) -> Value:
        return self._intrinsic("sqrt", value)

    def _intrinsic(self, name: str, *operands: Value) -> Value:
        first, module = operands[0], self.builder.module
        name = f"llvm.{name}.{f'v{first.lanes}' * (first.lanes > 1)}{first.element.intrinsic_name}"
        signature = ir.FunctionType(first.raw.type, [first.raw.type] * len(operands))
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self, self.builder.call(function, [each.raw for each in operands]))


def _vector(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def run(kernel: Callable[..., None], **arguments: Any) -> None:
    """Run a kernel on arrays, integers, floats or None, compiling it once per mix of types."""
    kinds, values = [], []
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            kinds.append((name, value.dtype))
            values.append(value.ctypes.data)
        else:
            kinds.append((name, type(value)))
            values += [] if value is None else [value]
    key = kernel, tuple(kinds), vector_lanes()
    if key not in _compiled:
        with _lock:
            _compiled[key] = _compiled.get(key) or _compile(kernel, kinds)
    _compiled[key][0](*values)


def _compile(kernel: Callable[..., None], kinds: list[tuple[str, Any]]) -> tuple[Any, Any]:
    """Compile a kernel; return the function, and the engine that owns its code."""
    scalars: dict[type, tuple[Any, Any]] = {
        int: (_INDEX, ctypes.c_int64),
        float: (ir.DoubleType(), ctypes.c_double),
    }
    passed: dict[str, tuple[Any, Any]] = {
        name: (_TYPES[kind.name].as_pointer(), ctypes.c_void_p)
        if isinstance(kind, np.dtype)
        else scalars[kind]
        for name, kind in kinds
        if kind is not type(None)
    }
    signature = ir.FunctionType(ir.VoidType(), [kind for kind, _ in passed.values()])
    function = ir.Function(ir.Module(), signature, kernel.__name__)
    code, stand_ins = Code(function), dict.fromkeys(dict(kinds))
    for name, raw in zip(passed, function.args, strict=True):
        kind = dict(kinds)[name]
        is_array = isinstance(kind, np.dtype)
        stand_ins[name] = Array(code, raw, kind.name) if is_array else Value(code, raw)
    kernel(code, **stand_ins)
    code.builder.ret_void()

    engine = _machine_code(str(function.module))
    prototype = ctypes.CFUNCTYPE(None, *(c_type for _, c_type in passed.values()))
    return prototype(engine.get_function_address(kernel.__name__)), engine


def _machine_code(text: str) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    if features.get("avx512vnni"):  # or for Intel, LLVM splits `multiply_add_pairs` in two
        features["fast-dpwssd"] = True
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), features.flatten(), opt=2, jit=True
    )
    module = binding.parse_assembly(text, binding.create_context())
    module.verify()
    # The kernels are unrolled and vectorized as written, so only variables need a pass.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
