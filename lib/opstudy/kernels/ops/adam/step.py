"""The Adam step: validation of its arguments, and the launch of its kernel."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from opstudy.kernels.autograd import reject_tangents
from opstudy.kernels.launch import Launch, retain_if_capturing
from opstudy.kernels.ops.adam.chunk_table import get_chunk_table, get_list_addresses
from opstudy.kernels.ops.adam.kernels import THREAD_COUNT, adam_kernel

TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def validate_list(name: str, tensors: Sequence[Tensor], params: Sequence[Tensor], dtype: torch.dtype) -> None:
    """The kernel receives only addresses, so a mismatch with `params` would corrupt memory."""
    if dtype not in TRITON_DTYPES:
        raise ValueError(f"{name} must be float32, float16 or bfloat16; got {dtype}")
    device = params[0].device
    expected = [(param.shape, dtype, device) for param in params]
    actual = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
    if actual != expected:
        index = next(index for index, pair in enumerate(zip_longest(actual, expected)) if pair[0] != pair[1])
        raise ValueError(
            f"{name} must have the shapes and device of params, and one dtype; at index {index}, expected "
            f"{expected[index] if index < len(expected) else 'no tensor'} and got "
            f"{actual[index] if index < len(actual) else 'no tensor'}"
        )


def validate_scalar(name: str, tensor: Tensor | None, *devices: torch.device) -> None:
    if tensor is None:
        return
    if tensor.numel() != 1 or tensor.dtype != torch.float32 or tensor.device not in devices:
        raise ValueError(
            f"{name} must be one float32 element on {' or '.join(map(str, devices))}; "
            f"got shape {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )
    if tensor.is_neg():
        raise ValueError(f"{name} must not be a lazily negated view; pass {name}.resolve_neg()")


class AdamStep:
    """Adam or AdamW on fixed tensors. Each call takes one step, in place, in one launch.

    The lists may be any iterables. All have the shapes and device of `params`, and any strides. Like
    `torch.optim.Adam`, the step is not recorded by autograd. A CUDA graph that captured a call needs this
    object to stay alive.

    Args:
        params: The parameters, of one dtype: float32, float16 or bfloat16.
        grads: The gradients, which may have another of these dtypes.
        exp_avgs: The first moments, in the dtype of `params`.
        exp_avg_sqs: The second moments, in the dtype of `params`.
        step: The float32 count of steps taken, which a call increments. It is on the CPU or on the device of
            `params`. Only the latter can be captured in a CUDA graph.
        lr: The learning rate.
        betas: The decay rates of the moments, each in [0, 1).
        eps: The term added to the denominator.
        weight_decay: The L2 penalty, or AdamW's decay if `decoupled`.
        decoupled: Whether to run AdamW.
        maximize: Whether to negate the gradients.
        max_exp_avg_sqs: The maxima of the second moments. Passing them enables AMSGrad.
        grad_scale: A float32 scalar on the device, by which the gradients are divided.
        found_inf: A float32 scalar on the device of `step`. If it is nonzero, the step is skipped.
        half_params: float16 tensors that receive a copy of the new parameters.

    Raises:
        ValueError: A tensor or hyperparameter is invalid.
        NotImplementedError: A tensor has a forward-mode tangent when the step is called.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        grads: Iterable[Tensor],
        exp_avgs: Iterable[Tensor],
        exp_avg_sqs: Iterable[Tensor],
        step: Tensor,
        *,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled: bool = False,
        maximize: bool = False,
        max_exp_avg_sqs: Iterable[Tensor] | None = None,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        half_params: Iterable[Tensor] | None = None,
    ) -> None:
        params, grads, exp_avgs, exp_avg_sqs = map(list, (params, grads, exp_avgs, exp_avg_sqs))
        max_exp_avg_sqs = None if max_exp_avg_sqs is None else list(max_exp_avg_sqs)
        half_params = None if half_params is None else list(half_params)
        beta1, beta2 = betas
        if not (params and grads):
            raise ValueError(
                f"params and grads must not be empty; got {len(params)} and {len(grads)} tensors"
            )
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and min(lr, eps, weight_decay) >= 0):
            raise ValueError(
                "Adam needs betas in [0, 1) and non-negative lr, eps and weight_decay; "
                f"got {betas=}, {lr=}, {eps=}, {weight_decay=}"
            )
        device, state_dtype, grad_dtype = params[0].device, params[0].dtype, grads[0].dtype
        for name, tensors, dtype in (
            ("params", params, state_dtype),
            ("grads", grads, grad_dtype),
            ("exp_avgs", exp_avgs, state_dtype),
            ("exp_avg_sqs", exp_avg_sqs, state_dtype),
            ("max_exp_avg_sqs", max_exp_avg_sqs, state_dtype),
            ("half_params", half_params, torch.float16),
        ):
            if tensors is not None:
                validate_list(name, tensors, params, dtype)
        validate_scalar("step", step, device, torch.device("cpu"))
        validate_scalar("grad_scale", grad_scale, device)
        validate_scalar("found_inf", found_inf, step.device)

        # In the order of the chunk table's columns.
        lists = [params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, half_params]
        self._operands = list(chain((step, grad_scale, found_inf), *filter(None, lists)))
        self._staging_copies: list[tuple[Tensor, Tensor, bool]] = []
        # These references keep the memory alive whose addresses are in the table.
        self._buffers = [
            tensors and self._get_buffers(tensors, is_output=tensors is not grads) for tensors in lists
        ]
        # Each thread loads 16 bytes of the gradient.
        block_size = THREAD_COUNT.value * 16 // grad_dtype.itemsize
        sizes = tuple([param.numel() for param in params])
        table = get_chunk_table(sizes, tuple(map(get_list_addresses, self._buffers)), block_size, device)
        retain_if_capturing(table.rows, table.arrival_counter)
        self._step, self._found_inf, self._is_step_on_device = step, found_inf, step.device == device
        self._tensor_arguments = (
            (table.rows, step, table.arrival_counter, grad_scale, found_inf)
            if self._is_step_on_device
            else (table.rows, None, None, grad_scale, None)
        )

        has_coupled_decay = bool(weight_decay) and not decoupled
        decay = weight_decay if has_coupled_decay else 1 - lr * weight_decay
        # A finite substitute for log(0), whose exponential is 0.
        log_betas = [math.log(beta) if beta else -1e3 for beta in (beta1, beta2)]
        # One vector width for all dtypes keeps each element in the same thread.
        vector_width = 16 // max(state_dtype.itemsize, grad_dtype.itemsize) if table.is_aligned else 1
        self._launch = Launch(
            adam_kernel,
            (len(table.rows),),
            -1.0 if maximize else 1.0,
            tuple(map(float, (lr, beta1, beta2, *log_betas, eps, decay))),
            table.first_addresses,
            max(sizes) // block_size,
            TRITON_DTYPES[state_dtype],
            TRITON_DTYPES[grad_dtype],
            has_coupled_decay,
            max_exp_avg_sqs is not None,
            half_params is not None,
            vector_width,
            block_size,
        )

    def _get_buffers(self, tensors: Sequence[Tensor], is_output: bool) -> list[Tensor]:
        """Return `tensors`, with a staging buffer in place of each that the kernel cannot address."""
        buffers = [tensor.detach() for tensor in tensors]
        for index, tensor in enumerate(buffers):
            if not tensor.is_contiguous() or tensor.is_neg() or tensor._is_zerotensor():
                buffers[index] = tensor.new_empty(tensor.shape)
                self._staging_copies.append((tensor, buffers[index], is_output))
        return buffers

    def __call__(self) -> None:
        """Take one step."""
        reject_tangents(self._operands)
        host_step = 0.0
        if not self._is_step_on_device:
            if self._found_inf is not None and self._found_inf.item():
                return
            host_step = self._step.add_(1).item()
        for tensor, buffer, _ in self._staging_copies:
            buffer.copy_(tensor)
        self._launch(*self._tensor_arguments, host_step)
        for tensor, buffer, is_output in self._staging_copies:
            if is_output:
                tensor.copy_(buffer)


def adam_step(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    exp_avgs: Iterable[Tensor],
    exp_avg_sqs: Iterable[Tensor],
    step: Tensor,
    **options: Any,
) -> None:
    """Take one Adam step, in place, in one launch. `AdamStep` lists the arguments, options and exceptions.

    Tensors and options may change between calls, such as new gradients or a scheduled `lr`. So each call
    validates every tensor, which an `AdamStep` does only once. Before capturing it in a CUDA graph, call it
    once with the same contiguous tensors.
    """
    AdamStep(params, grads, exp_avgs, exp_avg_sqs, step, **options)()
