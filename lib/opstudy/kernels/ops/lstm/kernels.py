"""The kernels of the LSTM's forward and backward recurrences.

The grid's x divides the hidden units, and its y divides the batch rows into groups. Groups are independent.
At each step a program multiplies its weights by the vectors that its group published, updates its cells,
and publishes its slice of the next vectors. The vectors are h in the forward pass. In the backward pass they
are da, the gradient of the gates' pre-activations.

A step must wait for the previous step of the whole group. A persistent launch polls the vectors
(polling.py) or uses a barrier (synchronization.py). Otherwise each step is a launch.

All tensors are contiguous. States are [batch, HIDDEN], and the gates and da are [steps, batch, 4, HIDDEN].
HIDDEN is `unpadded_hidden` rounded up to a multiple of 16.
"""

import triton
import triton.language as tl

from opstudy.kernels.ops.lstm.polling import publish_tile
from opstudy.kernels.ops.lstm.split_k import count_workspace_words, reduce_scatter_partials
from opstudy.kernels.ops.lstm.step_matmul import compute_step_matmul, load_resident_weights, make_bounds_mask
from opstudy.kernels.ops.lstm.synchronization import prefetch_to_l2, signal_barrier, wait_barrier
from opstudy.kernels.ops.rnn_cell.pointwise import compute_accurate_tanh

# In steps.
PREFETCH_DISTANCE = tl.constexpr(3)


@triton.jit
def compute_tanh(x: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    if TILING.hardware_tanh:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return compute_accurate_tanh(x)


@triton.jit
def compute_sigmoid(x: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    if TILING.hardware_tanh:
        return 0.5 + 0.5 * compute_tanh(0.5 * x, TILING)
    else:
        return tl.sigmoid(x)


@triton.jit
def load_gates(ptrs: tl.tensor, gate_stride: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return [tl.load(ptrs + gate * gate_stride, mask, other=0) for gate in (0, 1, 2, 3)]


@triton.jit
def to_float32(tiles: tl.tuple) -> tl.tuple:
    return [tile.to(tl.float32) for tile in tiles]


@triton.jit
def locate_cells(
    batch: tl.tensor, HIDDEN: tl.constexpr, BLOCK_UNITS: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """Return this program's batch rows, their mask, its hidden units, and the [block_n, BLOCK_UNITS] mask."""
    group_count = tl.num_programs(1) * tl.num_programs(2) if TILING.uses_grid_z else tl.num_programs(1)
    rows_per_group, local_rows = tl.cdiv(batch, group_count), tl.arange(0, TILING.block_n)[:, None]
    group = tl.program_id(1)
    if TILING.uses_grid_z:
        group += tl.program_id(2) * tl.num_programs(1)
    rows = group.to(tl.int64) * rows_per_group + local_rows
    units = tl.program_id(0) * BLOCK_UNITS + tl.arange(0, BLOCK_UNITS)[None, :]
    row_mask = (local_rows < rows_per_group) & (rows < batch)
    return rows, row_mask, units, row_mask & make_bounds_mask(units, HIDDEN, BLOCK_UNITS * TILING.split_k)


@triton.jit
def locate_group_workspace(slots_end_ptr: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Return the workspace of the group's first program, which starts with the group's barrier."""
    WORDS: tl.constexpr = count_workspace_words(TILING.block_n, TILING.block_m, TILING.split_k)
    return slots_end_ptr.to(tl.pointer_type(tl.int32)) + tl.program_id(1) * tl.num_programs(0) * WORDS


@triton.jit
def signal_group(workspace_ptr: tl.tensor, TILING: tl.constexpr) -> None:
    if TILING.is_persistent and not TILING.uses_polling:
        signal_barrier(workspace_ptr)


@triton.jit
def wait_for_group(workspace_ptr: tl.tensor, iteration: tl.tensor, TILING: tl.constexpr) -> None:
    """Each program signals once before the loop, and once per iteration."""
    if TILING.is_persistent and not TILING.uses_polling:
        wait_barrier(workspace_ptr, (iteration + 1) * tl.num_programs(0))


# fmt: off
@triton.jit(do_not_specialize=[
    "saves_history", "start_step", "end_step", "steps", "batch", "unpadded_hidden", "has_bias",
])
def lstm_forward_kernel(
    h_history_ptr: tl.tensor, w_ptr: tl.tensor, projection_ptr: tl.tensor, bias_ptr: tl.tensor,
    h0_ptr: tl.tensor, c0_ptr: tl.tensor, h_last_ptr: tl.tensor, c_last_ptr: tl.tensor,
    c_history_ptr: tl.tensor, gates_ptr: tl.tensor, saves_history: tl.tensor,
    carry_ptr: tl.tensor, start_step: tl.tensor, end_step: tl.tensor, steps: tl.tensor, batch: tl.tensor,
    HIDDEN: tl.constexpr, unpadded_hidden: tl.tensor,
    projection_row_stride: tl.tensor, projection_gate_stride: tl.tensor, has_bias: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    # fmt: on
    """Run the steps from `start_step` up to `end_step`.

    Both histories have `steps + 1` slots, of which the first holds the initial state. h_history is the
    exchange buffer. Between per-step launches, `carry_ptr` holds c in float32.
    """
    BLOCK_UNITS: tl.constexpr = TILING.block_m // 4
    rows, row_mask, units, mask = locate_cells(batch, HIDDEN, BLOCK_UNITS, TILING)
    offsets, slot_size = rows * HIDDEN + units, batch.to(tl.int64) * HIDDEN
    workspace_ptr = locate_group_workspace(h_history_ptr + (steps + 1) * slot_size, TILING)
    # M is ordered [unit, gate], so that a program has all four gates of its units and c stays in registers.
    offsets_m = tl.program_id(0) * TILING.block_m + tl.arange(0, TILING.block_m)[:, None]
    weight_rows = (offsets_m % 4 * HIDDEN + offsets_m // 4).to(tl.int64)
    weights = (w_ptr + weight_rows * HIDDEN, make_bounds_mask(offsets_m, 4 * HIDDEN, TILING.block_m), 1)
    biases = to_float32(load_gates(bias_ptr + units, HIDDEN, (units < HIDDEN) & (has_bias != 0)))

    h, c = to_float32([tl.load(ptr + offsets, mask, other=0) for ptr in (h0_ptr, c0_ptr)])
    if TILING.is_persistent or start_step == 0:
        publish_tile(h_history_ptr + offsets, h, mask)
        signal_group(workspace_ptr, TILING)
        tl.store(c_history_ptr + offsets, c, mask & (saves_history != 0))
    else:
        c = tl.load(carry_ptr + offsets, mask, other=0)
    resident_weights = load_resident_weights(weights, HIDDEN, TILING)

    projection_step_stride = batch.to(tl.int64) * projection_row_stride
    # A pipelined loop would load the next step's vectors before they are published.
    for step in tl.range(start_step, end_step, num_stages=1):
        row_ptrs = projection_ptr + step * projection_step_stride + rows * projection_row_stride
        projection = load_gates(row_ptrs + units, projection_gate_stride, mask)
        wait_for_group(workspace_ptr, step, TILING)
        vectors = (h_history_ptr + step * slot_size + rows * HIDDEN, row_mask, 1)
        recurrent = compute_step_matmul(resident_weights, weights, vectors, step, HIDDEN, TILING)
        i_and_g, f_and_o = tl.split(recurrent.reshape(TILING.block_n, BLOCK_UNITS, 2, 2))
        i, g = tl.split(i_and_g)
        f, o = tl.split(f_and_o)
        projection = to_float32(projection)
        i = compute_sigmoid(i + (projection[0] + biases[0]), TILING)
        f = compute_sigmoid(f + (projection[1] + biases[1]), TILING)
        g = compute_tanh(g + (projection[2] + biases[2]), TILING)
        o = compute_sigmoid(o + (projection[3] + biases[3]), TILING)
        c = f * c + i * g
        # An infinite input times a zero weight of a padding unit is NaN, which must not reach other units.
        h = tl.where(units < unpadded_hidden, o * compute_tanh(c, TILING), 0)
        publish_tile(h_history_ptr + (step + 1) * slot_size + offsets, h, mask)
        signal_group(workspace_ptr, TILING)
        # These stores follow the signal, because no other program waits for them.
        if saves_history:
            tl.store(c_history_ptr + (step + 1) * slot_size + offsets, c, mask)
            gate_ptrs = gates_ptr + 4 * (step * slot_size + rows * HIDDEN) + units
            for gate in tl.static_range(4):
                tl.store(gate_ptrs + gate * HIDDEN, (i, f, g, o)[gate], mask)
        if TILING.is_persistent:
            prefetch_step = step + PREFETCH_DISTANCE
            prefetch_ptr = projection_ptr + prefetch_step * projection_step_stride
            prefetch_to_l2(prefetch_ptr, projection_step_stride, prefetch_step < steps)

    if TILING.is_persistent or end_step == steps:
        tl.store(h_last_ptr + offsets, h, mask)
        tl.store(c_last_ptr + offsets, c, mask)
    else:
        tl.store(carry_ptr + offsets, c, mask)


@triton.jit
def load_step_history(history: tl.tuple, step: tl.tensor, cells: tl.tuple, HIDDEN: tl.constexpr) -> tl.tuple:
    """Return a step's four gates, its dy, and c before and after it. All are zero if `step` is negative."""
    gates_ptr, dy_ptr, c_history_ptr = history
    slot_size, rows, units, mask = cells
    row_offsets, mask = step * slot_size + rows * HIDDEN, mask & (step >= 0)
    dy_and_states = [
        tl.load(ptr + row_offsets + units, mask, other=0)
        for ptr in (dy_ptr, c_history_ptr, c_history_ptr + slot_size)
    ]
    return load_gates(gates_ptr + 4 * row_offsets + units, HIDDEN, mask) + dy_and_states


# fmt: off
@triton.jit
def publish_gate_gradients(
    da_ptr: tl.tensor, step: tl.tensor, step_history: tl.tuple, dh: tl.tensor, dc: tl.tensor, cells: tl.tuple,
    unpadded_hidden: tl.tensor, HIDDEN: tl.constexpr, TILING: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Publish da of `step`, unless `step` is negative, and return dc of the previous step."""
    i, f, g, o, dy, c_previous, c = to_float32(step_history)
    slot_size, rows, units, mask = cells
    dh, tanh_c = dh + dy, compute_tanh(c, TILING)
    dc += dh * o * (1 - tanh_c * tanh_c)
    da = dc * g * i * (1 - i), dc * c_previous * f * (1 - f), dc * i * (1 - g * g), dh * tanh_c * o * (1 - o)
    ptrs = da_ptr + 4 * (step * slot_size + rows * HIDDEN) + units
    for gate in tl.static_range(4):
        publish_tile(ptrs + gate * HIDDEN, tl.where(units < unpadded_hidden, da[gate], 0), mask & (step >= 0))
    return dc * f


# fmt: off
@triton.jit(do_not_specialize=["start_iteration", "end_iteration", "steps", "batch", "unpadded_hidden"])
def lstm_backward_kernel(
    da_ptr: tl.tensor, w_ptr: tl.tensor, dy_ptr: tl.tensor, dh_last_ptr: tl.tensor, dc_last_ptr: tl.tensor,
    gates_ptr: tl.tensor, c_history_ptr: tl.tensor, dh0_ptr: tl.tensor, dc0_ptr: tl.tensor,
    carry_ptr: tl.tensor, start_iteration: tl.tensor, end_iteration: tl.tensor, steps: tl.tensor,
    batch: tl.tensor, HIDDEN: tl.constexpr, unpadded_hidden: tl.tensor, TILING: tl.constexpr,
) -> None:
    # fmt: on
    """Run the iterations from `start_iteration` up to `end_iteration`. Iteration 0 is the last step.

    da is the exchange buffer. Between per-step launches, `carry_ptr` holds dc in float32.
    """
    K: tl.constexpr = 4 * HIDDEN // TILING.split_k
    rows, row_mask, units, mask = locate_cells(batch, HIDDEN, TILING.block_m // TILING.split_k, TILING)
    offsets, slot_size = rows * HIDDEN + units, batch.to(tl.int64) * HIDDEN
    history, cells = (gates_ptr, dy_ptr, c_history_ptr), (slot_size, rows, units, mask)
    workspace_ptr = locate_group_workspace(da_ptr + 4 * steps * slot_size, TILING)
    # The weights are read transposed: M is the columns of w_hh, and K is this program's slice of its rows.
    offsets_m = tl.program_id(0) // TILING.split_k * TILING.block_m + tl.arange(0, TILING.block_m)[:, None]
    start_k = (tl.program_id(0) % TILING.split_k * K).to(tl.int64)
    weight_ptrs = w_ptr + start_k * HIDDEN + offsets_m
    weights = (weight_ptrs, make_bounds_mask(offsets_m, HIDDEN, TILING.block_m), HIDDEN)

    dh, dc = to_float32([tl.load(ptr + offsets, mask, other=0) for ptr in (dh_last_ptr, dc_last_ptr)])
    step_history = load_step_history(history, steps - 1, cells, HIDDEN)
    if TILING.is_persistent or start_iteration == 0:
        dc = publish_gate_gradients(
            da_ptr, steps - 1, step_history, dh, dc, cells, unpadded_hidden, HIDDEN, TILING
        )
        signal_group(workspace_ptr, TILING)
    else:
        dc = tl.load(carry_ptr + offsets, mask, other=0)
    resident_weights = load_resident_weights(weights, K, TILING)

    for iteration in tl.range(start_iteration, end_iteration, num_stages=1):
        step = steps - 1 - iteration
        # A small tile, which polls, loads the history before the matmul. A large tile has no free registers
        # until after it, where the split-K reduction hides the latency.
        if TILING.uses_polling:
            step_history = load_step_history(history, step - 1, cells, HIDDEN)
        wait_for_group(workspace_ptr, iteration, TILING)
        vectors = (da_ptr + 4 * (step * slot_size + rows * HIDDEN) + start_k, row_mask, 1)
        partial = compute_step_matmul(resident_weights, weights, vectors, iteration, K, TILING)
        if not TILING.uses_polling:
            step_history = load_step_history(history, step - 1, cells, HIDDEN)
        if TILING.split_k > 1:
            dh = reduce_scatter_partials(partial, workspace_ptr, iteration, TILING)
        else:
            dh = partial
        has_previous_step = step > 0
        dc_previous = publish_gate_gradients(
            da_ptr, step - 1, step_history, dh, dc, cells, unpadded_hidden, HIDDEN, TILING
        )
        dc = tl.where(has_previous_step, dc_previous, dc)
        signal_group(workspace_ptr, TILING)
        if TILING.is_persistent:
            prefetch_step = step - 1 - PREFETCH_DISTANCE
            for index in tl.static_range(3):
                step_stride = slot_size * (4 if index == 0 else 1)
                prefetch_to_l2(history[index] + prefetch_step * step_stride, step_stride, prefetch_step >= 0)

    if TILING.is_persistent or end_iteration == steps:
        tl.store(dh0_ptr + offsets, dh, mask)
        tl.store(dc0_ptr + offsets, dc, mask)
    else:
        tl.store(carry_ptr + offsets, dc, mask)
