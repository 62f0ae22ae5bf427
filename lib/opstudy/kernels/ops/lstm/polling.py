"""Synchronization by polling the data itself, which saves a barrier's fence and one round trip to L2.

An element holds the sentinel, a NaN with all bits set, until its producer stores a value. A buffer that is
reused has a tag in the lowest bit of each word instead, which distinguishes new values from old ones.

The loops are in PTX, where each thread checks its own words. In Triton they would need a reduction, whose
result can differ between warps when several of them hold copies of a small tile.
"""

import triton
import triton.language as tl

# Each poll is a round trip to L2, so this timeout is several seconds. The kernel then traps.
MAX_POLL_COUNT = tl.constexpr(2**24)
# The 32-bit words of a vectorized load.
WORDS_PER_VECTOR = 4


@triton.constexpr_function
def build_poll_loop(
    word_count: int, checks: dict[int, str], loads: dict[int, str], is_uniform: bool = False
) -> str:
    """Return PTX that repeats `loads[i]` while `checks[i]` sets the register x to -1, for every i.

    The operands are the `word_count` outputs, their initial values, and then the addresses. Threads exit the
    loop independently, or all together if `is_uniform`.
    """
    return "\n".join(
        [
            f"{{ .reg .pred pending<{word_count}>, retry, expired; .reg .b32 x, y, polls; mov.b32 polls, 0;",
            *(f"mov.b32 ${word}, ${word_count + word};" for word in range(word_count)),
            "POLL: mov.pred retry, 0;",
            *(
                f"{check} setp.eq.s32 pending{word}, x, -1; or.pred retry, retry, pending{word};"
                for word, check in checks.items()
            ),
            "bar.red.or.pred retry, 0, retry;" if is_uniform else "",
            "@!retry bra DONE;",
            *(f"@pending{word} ld.relaxed.gpu.global.{load};" for word, load in loads.items()),
            f"add.u32 polls, polls, 1; setp.eq.u32 expired, polls, {MAX_POLL_COUNT.value}; @expired trap;",
            "bra POLL; DONE: }",
        ]
    )


@triton.constexpr_function
def build_sentinel_poll(value_count: int, values_per_word: int) -> str:
    """Return PTX that reloads each 16-byte vector while its unsigned maximum is the sentinel."""
    word_count, maximum = value_count // values_per_word, "max.u32" if values_per_word == 1 else "max.u16x2"
    checks, loads = {}, {}
    for first_word in range(0, word_count, WORDS_PER_VECTOR):
        a, b, c, d = (f"${first_word + word}" for word in range(WORDS_PER_VECTOR))
        checks[first_word] = f"{maximum} x, {a}, {b}; {maximum} y, {c}, {d}; {maximum} x, x, y;"
        if values_per_word == 2:
            # Swap the halves of x, to get their maximum in both.
            checks[first_word] += " prmt.b32 y, x, x, 0x1032; max.u16x2 x, x, y;"
        address = f"${2 * word_count + first_word * values_per_word}"
        loads[first_word] = f"v4.b32 {{{a}, {b}, {c}, {d}}}, [{address}]"
    return build_poll_loop(word_count, checks, loads)


@triton.constexpr_function
def build_tag_poll(word_count: int) -> str:
    """Return PTX that reloads each word while its lowest bit differs from the tag, the last operand."""
    checks = {word: f"xor.b32 x, ${word}, ${3 * word_count}; or.b32 x, x, -2;" for word in range(word_count)}
    loads = {word: f"b32 ${word}, [${2 * word_count + word}]" for word in range(word_count)}
    return build_poll_loop(word_count, checks, loads, is_uniform=True)


@triton.constexpr_function
def build_constraints(value_count: int, values_per_word: int, tag_count: int = 0) -> str:
    """Return the register constraints of the outputs, their initial values, the addresses and the tags."""
    word_count = value_count // values_per_word
    return ",".join(["=r"] * word_count + ["r"] * word_count + ["l"] * value_count + ["r"] * tag_count)


@triton.constexpr_function
def repeat_dtype(dtype: tl.dtype, count: int) -> tuple[tl.dtype, ...]:
    return (dtype,) * count


@triton.jit
def poll_tiles(tile_ptrs: tl.tuple, masks: tl.tuple, NUM_WARPS: tl.constexpr) -> tl.tuple:
    """Load tiles once no element is the sentinel. Each must be aligned, with at least 16 bytes per thread."""
    DTYPE: tl.constexpr = tile_ptrs[0].dtype.element_ty
    VALUES_PER_WORD: tl.constexpr = 32 // DTYPE.primitive_bitwidth
    VALUES_PER_THREAD: tl.constexpr = tile_ptrs[0].numel // (32 * NUM_WARPS)
    VALUE_COUNT: tl.constexpr = len(tile_ptrs) * VALUES_PER_THREAD
    tl.static_assert(VALUES_PER_THREAD >= 4 * VALUES_PER_WORD)
    # Triton gives each thread whole 16-byte vectors of an aligned load, and the PTX inherits that layout.
    initial_values: tl.tuple = ()
    for index in tl.static_range(len(tile_ptrs)):
        tile = tl.load(tile_ptrs[index], masks[index], other=0, volatile=True)
        initial_values += (tile.to(tl.int32 if VALUES_PER_WORD == 1 else tl.int16, bitcast=True),)
    return tl.inline_asm_elementwise(
        build_sentinel_poll(VALUE_COUNT, VALUES_PER_WORD),
        build_constraints(VALUE_COUNT, VALUES_PER_WORD),
        initial_values + tile_ptrs,
        repeat_dtype(DTYPE, len(tile_ptrs)),
        is_pure=False,
        pack=VALUES_PER_THREAD,
    )


@triton.jit
def poll_tagged_tiles(tile_ptrs: tl.tuple, tag: tl.tensor, NUM_WARPS: tl.constexpr) -> tl.tuple:
    """Load int32 tiles once the lowest bit of every word equals `tag`."""
    WORDS_PER_THREAD: tl.constexpr = (tile_ptrs[0].numel - 1) // (32 * NUM_WARPS) + 1
    WORD_COUNT: tl.constexpr = len(tile_ptrs) * WORDS_PER_THREAD
    return tl.inline_asm_elementwise(
        build_tag_poll(WORD_COUNT),
        build_constraints(WORD_COUNT, 1, WORDS_PER_THREAD),
        [tl.load(ptrs, volatile=True) for ptrs in tile_ptrs] + tile_ptrs + (tag,),
        repeat_dtype(tl.int32, len(tile_ptrs)),
        is_pure=False,
        pack=WORDS_PER_THREAD,
    )


@triton.jit
def publish_tile(ptrs: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store `values` for other programs. NaNs are canonicalized, since an input NaN may be the sentinel."""
    tl.store(ptrs, tl.where(values == values, values, float("nan")), mask)
