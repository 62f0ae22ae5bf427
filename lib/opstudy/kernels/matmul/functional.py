"""A matmul whose precision does not depend on autocast or on PyTorch's global settings."""

from functools import lru_cache

import torch
from torch import Tensor

from opstudy.kernels.autograd import resolve_operands
from opstudy.kernels.matmul.cublas import run_cublas_matmul
from opstudy.kernels.matmul.operands import TensorMeta, validate_dtype_and_device
from opstudy.kernels.matmul.plan import MatmulPlan
from opstudy.kernels.matmul.problem import MatmulProblem


@lru_cache(maxsize=4096)
def get_matmul_plan(a_meta: TensorMeta, b_meta: TensorMeta) -> MatmulPlan:
    (m, k), (b_k, n) = a_meta[0], b_meta[0]
    validate_dtype_and_device([a_meta[2:], b_meta[2:]])
    if k != b_k:
        raise ValueError(f"matmul needs matrices [M, K] and [K, N]; got {[m, k]} and {[b_k, n]}")
    return MatmulPlan([MatmulProblem(m, n, k, a_meta[1], b_meta[1])], *a_meta[2:])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` as a contiguous matrix, accumulated in float32 and detached from autograd.

    `a` is [M, K] and `b` is [K, N], with any strides and one dtype and device. float32 runs on the Triton
    kernels, which raise ValueError on a mismatch. 16-bit dtypes run on cuBLAS, which raises RuntimeError.
    """
    a, b = resolve_operands(a, b)
    is_16_bit = a.dtype in (torch.float16, torch.bfloat16)
    if is_16_bit and not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled()):
        return run_cublas_matmul(a, b)
    out = a.new_empty((a.shape[0], b.shape[1]))
    if is_16_bit:
        # Autocast does not apply to a call with `out`.
        return run_cublas_matmul(a.detach(), b.detach(), out)
    plan = get_matmul_plan(
        *[(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in (a, b)]
    )
    plan(a, b, out)
    return out
