"""All inline PTX, and the only module that imports numba-cuda."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_type_hints

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 looks it up; NumPy 2.5 removed it
    np.row_stack = np.vstack  # type: ignore[attr-defined,misc,unused-ignore]  # noqa: NPY201

from llvmlite import ir
from numba import cuda
from numba.cuda import dispatcher, types
from numba.cuda.extending import intrinsic

from lance_cuvs.backends.cuda.launching import ANY_ARRAY, INTEGER, REAL

# A parameter's type in the kernel, and what a launch has to pass for it.
Int: TypeAlias = Annotated[int, types.int64, INTEGER]
Real: TypeAlias = Annotated[float, types.float64, REAL]
U8s: TypeAlias = Annotated[Any, types.CPointer(types.uint8), "uint8"]
I32s: TypeAlias = Annotated[Any, types.CPointer(types.int32), "int32"]
I64s: TypeAlias = Annotated[Any, types.CPointer(types.int64), "int64"]
F32s: TypeAlias = Annotated[Any, types.CPointer(types.float32), "float32"]
F64s: TypeAlias = Annotated[Any, types.CPointer(types.float64), "float64"]
# Arrays that a kernel reaches through PTX, and so sees as an address.
Address: TypeAlias = Annotated[int, types.int64, ANY_ARRAY]
I32Address: TypeAlias = Annotated[int, types.int64, "int32"]
F32Address: TypeAlias = Annotated[int, types.int64, "float32"]
F64Address: TypeAlias = Annotated[int, types.int64, "float64"]
Registers: TypeAlias = Any
"""A local array that is only ever indexed by constants."""

Kernel = Callable[..., None]
_Function = TypeVar("_Function", bound=Callable[..., Any])

WARP = 0xFFFFFFFF
f32: Any = np.float32
i32: Any = np.int32


def device(function: _Function) -> _Function:
    return cast(_Function, cuda.jit(device=True, forceinline=True)(function))


def to_ptx(
    kernel: Kernel, target: tuple[Any, ...], bounds: int | tuple[int, int]
) -> tuple[str, dict[str, str]]:
    """Compile a kernel with these launch bounds; return its PTX and its `Parameters`."""
    hints = get_type_hints(kernel, include_extras=True)
    described = {name: hint.__metadata__ for name, hint in hints.items() if name != "return"}
    signature = types.void(*(kind for kind, _ in described.values()))
    # To type a device function numba asks for the current GPU, which would need a driver.
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=target[:2])
    ptx, _ = cuda.compile_ptx(kernel, signature, cc=target, launch_bounds=bounds)
    return ptx, {name: kind for name, (_, kind) in described.items()}


_CLASSES = {"r": types.int32, "l": types.int64, "f": types.float32, "d": types.float64}


def _emit(
    builder: Any, text: str, constraints: Sequence[str], outputs: list[Any], inputs: Sequence[Any]
) -> list[Any]:
    """Emit one statement. With a `~{memory}` constraint it is neither moved nor merged."""
    result = ir.LiteralStructType(outputs) if len(outputs) > 1 else (*outputs, ir.VoidType())[0]
    signature = ir.FunctionType(result, [each.type for each in inputs])
    asm = ir.InlineAsm(signature, text, ",".join(constraints), "~{memory}" in constraints)
    value = builder.call(asm, inputs)
    if len(outputs) > 1:
        return [builder.extract_value(value, index) for index in range(len(outputs))]
    return [value] * len(outputs)


def _instruction(text: str, outputs: str, inputs: str, *, pure: bool = False) -> Any:
    """Make a device function of PTX. `outputs` and `inputs` have a register class per operand."""
    constraints = [*(f"={each}" for each in outputs), *inputs, *([] if pure else ["~{memory}"])]
    results = [_CLASSES[each] for each in outputs]
    returns = types.Tuple(results) if len(results) > 1 else (*results, types.void)[0]

    def typing(_: Any, *operands: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            given = [
                context.cast(builder, builder.extract_value(args[0], index), kind, _CLASSES[wanted])
                for index, (kind, wanted) in enumerate(zip(operands, inputs, strict=True))
            ]
            kinds = [context.get_value_type(each) for each in results]
            values = _emit(builder, text, constraints, kinds, given)
            if len(values) > 1:
                return context.make_tuple(builder, returns, values)
            return values[0] if values else context.get_dummy_value()

        return returns(types.StarArgTuple.from_types(operands)), lower

    return intrinsic(typing)


def _accumulating(text: str, count: int, inputs: str) -> Any:
    """Make a device function `(sums, first, *operands)` that updates `count` sums from `first`.

    In `text`, SUMS stands for those registers, and `{0}`, `{1}`... for the operands.
    """
    text = text.format(*(f"${2 * count + index}" for index in range(len(inputs))))
    text = text.replace("SUMS", "{" + ",".join(f"${index}" for index in range(count)) + "}")
    constraints = [*["=f"] * count, *map(str, range(count)), *inputs, "~{memory}"]

    def typing(_: Any, sums: Any, first: Any, operands: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            start = builder.gep(context.make_array(sums)(context, builder, args[0]).data, [args[1]])
            slots = [builder.gep(start, [ir.IntType(32)(index)]) for index in range(count)]
            given = [builder.load(slot) for slot in slots]
            given += [builder.extract_value(args[2], index) for index in range(len(inputs))]
            values = _emit(builder, text, constraints, [ir.FloatType()] * count, given)
            for slot, value in zip(slots, values, strict=True):
                builder.store(value, slot)
            return context.get_dummy_value()

        wanted = types.Tuple([_CLASSES[each] for each in inputs])
        return types.void(sums, types.int64, wanted), lower

    return intrinsic(typing)


@intrinsic
def _address(_: Any, array: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.int64(array), lower


_to_shared = _instruction(
    "{.reg .u64 t; cvta.to.shared.u64 t, $1; cvt.u32.u64 $0, t;}", "r", "l", pure=True
)


@device
def shared_memory() -> int:
    """The address, in the shared window, of the block's dynamic shared memory."""
    return _to_shared(_address(cuda.shared.array(0, np.float32, alignment=16)))


# Predicated, not branched, so that one kernel serves every float type and loads still overlap.
load_float = _instruction(
    """{.reg .pred p2, p4, p8; .reg .b16 h; .reg .f32 f;
    setp.eq.s32 p2, $2, 2; setp.eq.s32 p4, $2, 4; setp.eq.s32 p8, $2, 8;
    mov.b16 h, 0; mov.f32 f, 0f00000000; mov.f64 $0, 0d0000000000000000;
    @p2 ld.global.nc.b16 h, [$1]; @p4 ld.global.nc.f32 f, [$1]; @p8 ld.global.nc.f64 $0, [$1];
    @p2 cvt.f32.f16 f, h; @!p8 cvt.f64.f32 $0, f;}""",
    "d",
    "lr",
)
"""Load a float of any size as float64, given `(address, bytes per value)`."""

load_single = _instruction(
    """{.reg .pred p2; .reg .b16 h; setp.eq.s32 p2, $2, 2; mov.b16 h, 0; mov.f32 $0, 0f00000000;
    @p2 ld.global.nc.b16 h, [$1]; @!p2 ld.global.nc.f32 $0, [$1]; @p2 cvt.f32.f16 $0, h;}""",
    "f",
    "lr",
)
"""Load a float of 2 or 4 bytes as float32, given `(address, bytes per value)`."""

store_float = _instruction(
    """{.reg .pred p2, p4, p8; .reg .b16 h; .reg .f32 f;
    setp.eq.s32 p2, $2, 2; setp.eq.s32 p4, $2, 4; setp.eq.s32 p8, $2, 8;
    @p2 cvt.rn.f16.f64 h, $1; @p4 cvt.rn.f32.f64 f, $1;
    @p2 st.global.b16 [$0], h; @p4 st.global.f32 [$0], f; @p8 st.global.f64 [$0], $1;}""",
    "",
    "ldr",
)
"""Store a float64 as a float of any size, given `(address, value, bytes per value)`."""

load = _instruction("ld.global.nc.f32 $0, [$1];", "f", "l")
load_byte = _instruction("ld.global.nc.u8 $0, [$1];", "r", "l")
load2 = _instruction("ld.global.nc.v2.f32 {$0,$1}, [$2];", "ff", "l")
load4 = _instruction("ld.global.nc.v4.f32 {$0,$1,$2,$3}, [$4];", "ffff", "l")
load4_words = _instruction("ld.global.nc.v4.b32 {$0,$1,$2,$3}, [$4];", "rrrr", "l")
# For what the same kernel stores, which the read-only cache would not see.
load2_written = _instruction("ld.global.v2.f32 {$0,$1}, [$2];", "ff", "l")
load_changing = _instruction("ld.volatile.global.s64 $0, [$1];", "l", "l")
store2 = _instruction("st.global.v2.f32 [$0], {$1,$2};", "", "lff")
load4_shared = _instruction("ld.shared.v4.f32 {$0,$1,$2,$3}, [$4];", "ffff", "r")
load2_shared = _instruction("ld.shared.v2.f32 {$0,$1}, [$2];", "ff", "r")
load_shared = _instruction("ld.shared.f32 $0, [$1];", "f", "r")
store_shared = _instruction("st.shared.f32 [$0], $1;", "", "rf")
store2_shared = _instruction("st.shared.v2.f32 [$0], {$1,$2};", "", "rff")
store4_shared = _instruction("st.shared.v4.f32 [$0], {$1,$2,$3,$4};", "", "rffff")
atomic_add = _instruction("atom.global.add.s32 $0, [$1], $2;", "r", "lr")
atomic_min = _instruction("atom.global.min.s64 $0, [$1], $2;", "l", "ll")
atomic_max = _instruction("{.reg .b32 t; mov.b32 t, $1; red.global.max.u32 [$0], t;}", "", "lf")
"""Raise a stored float to a value, atomically. Neither may be negative, as bits are compared."""

to_halves = _instruction(
    """{.reg .b16 a, b; cvt.rn.f16.f32 a, $3; cvt.rn.f16.f32 b, $4; mov.b32 $0, {a, b};
    cvt.f32.f16 $1, a; cvt.f32.f16 $2, b;}""",
    "rff",
    "ff",
    pure=True,
)
"""Round two floats to float16; return the packed pair, and the two rounded values."""

_to_half = _instruction(
    "{.reg .b16 h; cvt.rn.f16.f64 h, $1; cvt.f64.f16 $0, h;}", "d", "d", pure=True
)


@device
def rounded(value: float, itemsize: int) -> float:
    """Round a value to the nearest float of `itemsize` bytes."""
    return _to_half(value) if itemsize == 2 else np.float64(f32(value)) if itemsize == 4 else value


product = _instruction("mul.rn.f64 $0, $1, $2;", "d", "dd", pure=True)
"""Multiply and round, as the host does. A plain product could be fused with the next sum."""

# numba would work these out in 64 bits.
floor = _instruction("cvt.rmi.f32.f32 $0, $1;", "f", "f", pure=True)
quotient = _instruction("div.u32 $0, $1, $2;", "r", "rr", pure=True)
bits_of = _instruction("mov.b32 $0, $1;", "r", "f", pure=True)
float_of = _instruction("mov.b32 $0, $1;", "f", "r", pure=True)

tag = _instruction(
    "{.reg .b32 t; mov.b32 t, $1; lop3.b32 t, t, -32, $2, 0xEA; mov.b32 $0, t;}",
    "f",
    "fr",
    pure=True,
)
"""Put a number below 32 in a float's lowest bits, so that `max` carries it along."""

tag_of = _instruction("{.reg .b32 t; mov.b32 t, $1; and.b32 $0, t, 31;}", "r", "f", pure=True)

# Turing and later.
copy16 = _instruction(
    """{.reg .b32 a, b, c, d; ld.global.nc.v4.b32 {a,b,c,d}, [$1];
    st.shared.v4.b32 [$0], {a,b,c,d};}""",
    "",
    "rl",
)
load_matrices = _instruction(
    "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0,$1,$2,$3}, [$4];", "rrrr", "r"
)
mma_in_halves = _accumulating(
    """mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 SUMS, {{{0},{1}}}, {{{4}}}, SUMS;
    mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 SUMS, {{{2},{3}}}, {{{5}}}, SUMS;""",
    4,
    "rrrrrr",
)

# Ampere and later.
copy16_async = _instruction("cp.async.cg.shared.global [$0], [$1], 16;", "", "rl")
await_copies = _instruction("cp.async.commit_group; cp.async.wait_group 0;", "", "")
mma = _accumulating(
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
    "SUMS, {{{0},{1},{2},{3}}}, {{{4},{5}}}, SUMS;",
    4,
    "rrrrrr",
)

# Hopper only.
barrier_init = _instruction("mbarrier.init.shared::cta.b64 [$0], $1;", "", "rr")
publish_barriers = _instruction("fence.proxy.async.shared::cta;", "", "")
barrier_arrive = _instruction("mbarrier.arrive.shared::cta.b64 _, [$0];", "", "r")
barrier_expect = _instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "", "rr")
barrier_wait = _instruction(
    """{.reg .pred done;
    WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
    @!done bra WAIT;}""",
    "",
    "rr",
)
copy_bulk = _instruction(
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];",
    "",
    "rlrr",
)


def panel_product(centroids: int) -> Any:
    """Make a device function that adds one panel's products of 64 rows with `centroids`.

    It takes `(sums, 0, (a, b))`, where `a` and `b` are panel descriptors.
    """
    step = (
        f"wgmma.mma_async.sync.aligned.m64n{centroids}k16.f32.f16.f16 SUMS, a, b, p, 1, 1, 0, 0;\n"
        "add.s64 a, a, 2; add.s64 b, b, 2;\n"
    )
    return _accumulating(
        "{{.reg .b64 a, b; .reg .pred p; setp.eq.s32 p, 0, 0; mov.b64 a, {0}; mov.b64 b, {1};\n"
        f"wgmma.fence.sync.aligned;\n{step * 4}"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;}}",
        centroids // 2,
        "ll",
    )


@device
def panel_descriptor(address: int) -> int:
    """Describe a panel at a 1,024-aligned shared address: 128-byte swizzle, 1 KiB per 8 vectors."""
    return ((address & 0x3FFFF) >> 4) | (1 << 16) | (64 << 32) | (1 << 62)


@device
def warp_sum(value: Any, lanes: int) -> Any:
    """Sum over each aligned run of `lanes` lanes; all of them get the same bits."""
    hop = 1
    while hop < lanes:
        value += cuda.shfl_xor_sync(WARP, value, hop)
        hop *= 2
    return value
