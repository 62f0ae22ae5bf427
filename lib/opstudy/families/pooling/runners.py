"""The built-in pooling runners: PyTorch, torch.compile and Triton."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from opstudy import kernels
from opstudy.core.errors import Unsupported
from opstudy.core.runner import (
    Call,
    make_compile_runner,
    make_compiling_setup,
    make_library_runner,
    make_triton_runner,
)
from opstudy.core.tensors import Tensors
from opstudy.families.pooling.case import PoolCase
from opstudy.families.pooling.indices import encode_indices


def call_functional(case: PoolCase, t: Tensors, return_indices: bool = False) -> Any:
    geometry = (case.window, case.stride, case.padding)
    if case.mode == "max":
        return F.max_pool2d(t.x, *geometry, case.dilation, case.ceil_mode, return_indices)  # type: ignore[call-overload]
    return F.avg_pool2d(t.x, *geometry, case.ceil_mode, count_include_pad=case.mode == "avg_inclusive")


def check_torch_support(case: PoolCase) -> None:
    if case.mode != "max" and case.dilation != (1, 1):
        raise Unsupported("PyTorch has no dilated average pooling")


def run_torch(case: PoolCase, t: Tensors) -> Any:
    check_torch_support(case)
    return call_functional(case, t, return_indices=True)


def run_torch_indexed(case: PoolCase, t: Tensors) -> tuple[Tensor, Tensor]:
    if case.mode != "max":
        raise Unsupported("average pooling has no indices")
    y, argmax = run_torch(case, t)
    return y, encode_indices(case, argmax)


def prepare_compiled(case: PoolCase, t: Tensors, phase: str) -> Call:
    check_torch_support(case)
    # An eager call reports invalid arguments as a RuntimeError, which the compiler would wrap in its own.
    call_functional(case, t)
    return make_compiling_setup(call_functional)(case, t, phase)


def run_triton(case: PoolCase, t: Tensors) -> Tensor:
    geometry = (case.window, case.stride, case.padding)
    if case.mode == "max":
        return kernels.max_pool2d(t.x, *geometry, case.dilation, case.ceil_mode)
    return kernels.avg_pool2d(t.x, *geometry, case.ceil_mode, case.mode == "avg_inclusive", case.dilation)


RUNNERS = (
    make_library_runner(
        "torch", run_torch, "max_pool2d and avg_pool2d from ATen. Max pooling always writes int64 indices."
    ),
    make_library_runner(
        "torch-indexed",
        run_torch_indexed,
        "ATen's max pooling, with its indices converted to the case's index and index_dtype.",
        default_suites=("quick", "full"),
    ),
    make_compile_runner(
        prepare_compiled, "The same calls under torch.compile, which need not return indices."
    ),
    make_triton_runner(
        run_triton,
        "Register tiles for small windows, two passes for large ones, and a gathering backward pass.",
    ),
)
