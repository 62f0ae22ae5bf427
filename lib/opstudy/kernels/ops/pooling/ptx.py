"""Inline PTX for operations that Triton's language lacks. The tile kernel uses it from Hopper on."""

import triton
import triton.language as tl


@triton.jit
def pack_halves(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.int32, True, 1)


@triton.jit
def unpack_halves(word: tl.tensor) -> tl.tuple:
    return tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [word], (tl.int16, tl.int16), True, 1
    )


@triton.constexpr_function
def make_packed_max_asm(dtype: tl.dtype) -> str:
    """`min` turns a NaN accumulator into +∞, so that only a later NaN replaces its argmax."""
    ptx_type, infinity = ("f16x2", "0x7c007c00") if dtype == tl.float16 else ("bf16x2", "0x7f807f80")
    return f"""{{
        .reg .b32 t;
        mov.b32 t, {infinity};
        min.{ptx_type} t, $2, t;
        set.gtu.u32.{ptx_type} t, $4, t;
        lop3.b32 t, t, $5, $3, 0xca;
        max.NaN.{ptx_type} $0, $2, $4;
        mov.b32 $1, t;
    }}"""


@triton.jit
def accumulate_packed_max(
    accumulator: tl.tensor, argmax: tl.tensor, value: tl.tensor, tap: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    """Apply `accumulate_tap` to two maxima at once. Each argument packs two 16-bit values."""
    operands = [accumulator, argmax, value, tap]
    return tl.inline_asm_elementwise(
        make_packed_max_asm(DTYPE), "=r,=r,r,r,r,r", operands, (tl.int32, tl.int32), True, 1
    )


@triton.jit
def allocate_shared(BYTES: tl.constexpr) -> tl.tensor:
    """Declare BYTES of static shared memory, and return its address."""
    ASM: tl.constexpr = f"{{ .shared .align 16 .b8 staging_buffer[{BYTES}]; mov.b32 $0, staging_buffer; }}"
    return tl.inline_asm_elementwise(ASM, "=r", [], tl.int32, False, 1)


@triton.jit
def store_shared(address: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    BITS: tl.constexpr = value.dtype.primitive_bitwidth
    ASM: tl.constexpr = f"@$3 st.shared.b{BITS} [$1], $2;"
    register = value.to(tl.int16, bitcast=BITS == 16) if BITS < 32 else value
    CONSTRAINTS: tl.constexpr = "=r,r,h,b" if BITS < 32 else "=r,r,r,b"
    tl.inline_asm_elementwise(ASM, CONSTRAINTS, [address, register, mask], tl.int32, False, 1)


@triton.constexpr_function
def make_copy_asm(byte_count: int) -> str:
    ptx_type, data = {1: ("b8", "a"), 16: ("v4.b32", "{a, b, c, d}")}[byte_count]
    load, store = f"ld.shared.{ptx_type} {data}, [$2]", f"st.global.{ptx_type} [$1], {data}"
    return f"{{ .reg .b32 a, b, c, d; @$3 {load}; @$3 {store}; }}"


@triton.jit
def copy_from_shared(
    global_address: tl.tensor, shared_address: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr
) -> None:
    operands = [global_address, shared_address, mask]
    tl.inline_asm_elementwise(make_copy_asm(BYTES), "=r,l,r,b", operands, tl.int32, False, 1)


@triton.jit
def prefetch_l2(ptr: tl.tensor, numel: tl.tensor, mask: tl.tensor) -> None:
    """Have thread 0 prefetch `numel` elements into L2, in aligned units of 16 bytes.

    `griddepcontrol.wait` has no dependency to wait for. It stops ptxas from moving the prefetch to the end
    of the program.
    """
    ASM: tl.constexpr = """{
        .reg .pred first;
        mov.u32 $0, %tid.x;
        setp.eq.and.u32 first, $0, 0, $3;
        @first cp.async.bulk.prefetch.L2.global [$1], $2;
        griddepcontrol.wait;
    }"""
    byte_count = (numel * (ptr.dtype.element_ty.primitive_bitwidth // 8) + 15) & -16
    operands = [ptr.to(tl.int64) & -16, byte_count, mask]
    tl.inline_asm_elementwise(ASM, "=&r,l,r,b", operands, tl.int32, False, 1)
