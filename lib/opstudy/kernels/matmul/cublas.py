"""16-bit matmul through cuBLAS, with float32 accumulation regardless of PyTorch's global settings."""

import threading
from typing import Any

import torch
from torch import Tensor

# The accessors behind `torch.backends.cuda.matmul`, whose attributes cost several times as much to set.
BINDINGS: Any = torch._C
REDUCTION_ACCESSORS = {
    torch.float16: (
        BINDINGS._get_cublas_allow_fp16_reduced_precision_reduction,
        BINDINGS._set_cublas_allow_fp16_reduced_precision_reduction,
    ),
    torch.bfloat16: (
        BINDINGS._get_cublas_allow_bf16_reduced_precision_reduction,
        BINDINGS._set_cublas_allow_bf16_reduced_precision_reduction,
    ),
}
# The settings are global to the process, and autograd runs a thread per device.
SETTINGS_LOCK = threading.Lock()


def run_cublas_matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `torch.mm(a, b, out=out)` for float16 or bfloat16 matrices, summed in float32.

    By default PyTorch lets cuBLAS round split-K partial sums to 16 bits, and `allow_fp16_accumulation` makes
    it accumulate in float16. `torch.mm` has no argument for either, so both are off during the call.
    """
    get_reduction, set_reduction = REDUCTION_ACCESSORS[a.dtype]
    with SETTINGS_LOCK:
        allows_reduced_precision, allows_split_k = get_reduction()
        allows_fp16_accumulation = BINDINGS._get_cublas_allow_fp16_accumulation()
        try:
            set_reduction(False, allows_split_k)
            if allows_fp16_accumulation:
                BINDINGS._set_cublas_allow_fp16_accumulation(False)
            return torch.mm(a, b, out=out)
        finally:
            set_reduction(allows_reduced_precision, allows_split_k)
            if allows_fp16_accumulation:
                BINDINGS._set_cublas_allow_fp16_accumulation(True)
