"""The multi-tensor Adam kernel: one launch for a list of tensors, with one program per chunk."""

import triton
import triton.language as tl

# A row of the int64 chunk table: the addresses of p, g, m, v, v_max and the float16 copy, the chunk's element
# count, and one unused column.
TABLE_COLUMNS = tl.constexpr(8)
THREAD_COUNT = tl.constexpr(128)


@triton.jit
def compute_bias_correction(log_beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Return 1 − beta**step. Near 0 a Taylor series avoids cancellation after the approximate `tl.exp`."""
    x = log_beta * step
    series = 1.0
    for term in tl.static_range(11, 1, -1):
        series = 1.0 + x * (1.0 / term) * series
    return tl.where(x > -1.0, -x * series, 1.0 - tl.exp(x))


@triton.jit
def make_pointers(
    address: tl.tensor, offsets: tl.tensor, DTYPE: tl.constexpr, VECTOR_WIDTH: tl.constexpr
) -> tl.tensor:
    """An address from the table needs an alignment hint, or else its loads are scalar."""
    base_ptr = address.to(tl.pointer_type(DTYPE))
    return tl.multiple_of(base_ptr, VECTOR_WIDTH * DTYPE.primitive_bitwidth // 8) + offsets


@triton.jit
def load_float32(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Masked elements are 1, because 0 takes the slow path of `tl.sqrt_rn` and `tl.div_rn`."""
    return (tl.load(ptrs) if mask is None else tl.load(ptrs, mask, other=1)).to(tl.float32)


@triton.jit
def compute_approximate_sqrt(v: tl.tensor) -> tl.tensor:
    """`sqrt.approx` is accurate enough for 16 bits, but flushes subnormals, so small values are scaled."""
    is_tiny = v < 2.0**-100
    return tl.sqrt(tl.where(is_tiny, v * 2.0**48, v)) * tl.where(is_tiny, 2.0**-24, 1.0)


# fmt: off
@triton.jit
def update_chunk(
    addresses: tl.tuple, offsets: tl.tensor, mask: tl.tensor,
    step_ptr: tl.tensor, arrivals_ptr: tl.tensor, grad_scale_ptr: tl.tensor, found_inf_ptr: tl.tensor,
    step: tl.tensor, grad_sign: tl.tensor, hyperparameters: tl.tuple,
    STATE_DTYPE: tl.constexpr, GRAD_DTYPE: tl.constexpr, COUPLED_DECAY: tl.constexpr, AMSGRAD: tl.constexpr,
    HAS_HALF_COPY: tl.constexpr, VECTOR_WIDTH: tl.constexpr,
) -> None:
    # fmt: on
    """Apply one step to a chunk. `decay` is the weight decay if `COUPLED_DECAY`, or else the factor for p."""
    lr, beta1, beta2, log_beta1, log_beta2, eps, decay = hyperparameters
    p_ptrs = make_pointers(addresses[0], offsets, STATE_DTYPE, VECTOR_WIDTH)
    m_ptrs = make_pointers(addresses[2], offsets, STATE_DTYPE, VECTOR_WIDTH)
    v_ptrs = make_pointers(addresses[3], offsets, STATE_DTYPE, VECTOR_WIDTH)
    p = load_float32(p_ptrs, mask)
    g = load_float32(make_pointers(addresses[1], offsets, GRAD_DTYPE, VECTOR_WIDTH), mask)
    m = load_float32(m_ptrs, mask)
    v = load_float32(v_ptrs, mask)
    if AMSGRAD:
        v_max_ptrs = make_pointers(addresses[4], offsets, STATE_DTYPE, VECTOR_WIDTH)
        v_max = load_float32(v_max_ptrs, mask)
    # The scalars are loaded after the tensors' loads are issued, so that the latencies overlap.
    if step_ptr is not None:
        step = tl.load(step_ptr) + 1.0
    should_update = True
    if found_inf_ptr is not None:
        should_update = tl.load(found_inf_ptr) == 0
        mask = should_update if mask is None else tl.where(should_update, mask, False)
    g *= grad_sign if grad_scale_ptr is None else tl.div_rn(grad_sign, tl.load(grad_scale_ptr))
    step_size = tl.div_rn(lr, compute_bias_correction(log_beta1, step))
    v_correction = tl.div_rn(1.0, tl.sqrt_rn(compute_bias_correction(log_beta2, step)))
    if step_ptr is not None:
        # After the barrier all threads have read the step, and thread 0 counts the program's arrival. The
        # atomic is a masked vector, because all threads would wait for the result of a scalar one.
        thread_ids = tl.arange(0, THREAD_COUNT)
        tl.debug_barrier()
        arrival_index = tl.atomic_add(arrivals_ptr + thread_ids, 1, thread_ids == 0, sem="relaxed")
    if COUPLED_DECAY:
        g += decay * p
    else:
        p *= decay
    m = beta1 * m + (1.0 - beta1) * g
    v = beta2 * v + (1.0 - beta2) * g * g
    tl.store(m_ptrs, m, mask)
    tl.store(v_ptrs, v, mask)
    if AMSGRAD:
        v = tl.maximum(v, v_max, propagate_nan=tl.PropagateNan.ALL)
        tl.store(v_max_ptrs, v, mask)
    if STATE_DTYPE.is_fp32():
        p -= step_size * tl.div_rn(m, tl.sqrt_rn(v) * v_correction + eps)
    else:
        p -= step_size * (m / (compute_approximate_sqrt(v) * v_correction + eps))
    tl.store(p_ptrs, p, mask)
    if HAS_HALF_COPY:
        tl.store(make_pointers(addresses[5], offsets, tl.float16, VECTOR_WIDTH), p, mask)
    if step_ptr is not None:
        # Only the last program to arrive stores the step, since all others have read it by then. It also
        # resets the arrival counter for the next launch.
        is_last = (thread_ids == 0) & (arrival_index == tl.num_programs(0) - 1)
        tl.store(step_ptr + thread_ids, step, tl.where(should_update, is_last, False))
        tl.store(arrivals_ptr + thread_ids, 0, is_last)


# fmt: off
@triton.jit(do_not_specialize=["direct_chunk_count"])
def adam_kernel(
    table_ptr: tl.tensor, step_ptr: tl.tensor, arrivals_ptr: tl.tensor,
    grad_scale_ptr: tl.tensor, found_inf_ptr: tl.tensor, step: tl.tensor, grad_sign: tl.tensor,
    hyperparameters: tl.tuple, first_addresses: tl.tuple, direct_chunk_count: tl.tensor,
    STATE_DTYPE: tl.constexpr, GRAD_DTYPE: tl.constexpr, COUPLED_DECAY: tl.constexpr, AMSGRAD: tl.constexpr,
    HAS_HALF_COPY: tl.constexpr, VECTOR_WIDTH: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:
    """Update the chunk in row `pid` of the table. `step` is used if `step_ptr` is None.

    The first `direct_chunk_count` chunks are the full chunks of the largest tensor. Their addresses are
    computed from `first_addresses`, which avoids the latency of loading the table.
    """
    pid = tl.program_id(0).to(tl.int64)
    row_ptr, uses_table, addresses = table_ptr + pid * TABLE_COLUMNS, pid >= direct_chunk_count, ()
    for column in tl.static_range(6):
        bits = 16 if column == 5 else (GRAD_DTYPE if column == 1 else STATE_DTYPE).primitive_bitwidth
        direct_address = first_addresses[column] + pid * (BLOCK_SIZE * bits // 8)
        addresses += (tl.load(row_ptr + column, uses_table, other=direct_address),)  # type: ignore[assignment]
    element_count = tl.load(row_ptr + 6, uses_table, other=BLOCK_SIZE).to(tl.int32)
    offsets = tl.arange(0, BLOCK_SIZE)
    # A mask with a run-time length prevents vectorized loads, so full chunks have no mask.
    if element_count == BLOCK_SIZE:
        update_chunk(
            addresses, offsets, None,
            step_ptr, arrivals_ptr, grad_scale_ptr, found_inf_ptr, step, grad_sign, hyperparameters,
            STATE_DTYPE, GRAD_DTYPE, COUPLED_DECAY, AMSGRAD, HAS_HALF_COPY, VECTOR_WIDTH,
        )
    else:
        update_chunk(
            addresses, offsets, offsets < element_count,
            step_ptr, arrivals_ptr, grad_scale_ptr, found_inf_ptr, step, grad_sign, hyperparameters,
            STATE_DTYPE, GRAD_DTYPE, COUPLED_DECAY, AMSGRAD, HAS_HALF_COPY, 1,
        )
# fmt: on
