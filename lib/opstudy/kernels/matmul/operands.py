"""The description and validation of operands, shared by the matmul and the operators built on it."""

from collections.abc import Iterable
from typing import Any

import torch

Shape = tuple[int, ...]
Strides = tuple[int, ...]
# A key of a plan cache. It is a plain tuple because every call builds one per operand.
TensorMeta = tuple[Shape, Strides, torch.dtype, torch.device]


def validate_dtype_and_device(dtypes_and_devices: Iterable[tuple[Any, ...]]) -> None:
    """Raise ValueError unless all (dtype, device) pairs are equal and the dtype is a 16- or 32-bit float."""
    distinct_pairs = list(dict.fromkeys(dtypes_and_devices))
    if len(distinct_pairs) > 1:
        actual = " and ".join(f"{dtype} on {device}" for dtype, device in distinct_pairs)
        raise ValueError(f"operands must have the same dtype and device; got {actual}")
    dtype, _ = distinct_pairs[0]
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"dtype {dtype} is not supported; use float32, float16 or bfloat16")
