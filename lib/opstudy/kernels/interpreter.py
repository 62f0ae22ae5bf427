"""A correction to Triton's interpreter, which applies only while it runs one of these kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton.language as tl


@contextmanager
def patch_comparison_dtype() -> Iterator[None]:
    """Give the result of an interpreted comparison the dtype `tl.int1`.

    The interpreter gives it the dtype of its operands. A scalar comparison is then broadcast as integers,
    which Triton 3.9 rejects as a mask.
    """
    from triton.runtime.interpreter import InterpreterBuilder

    original_binary_op = InterpreterBuilder.binary_op

    def run_binary_op(*arguments: Any) -> Any:
        result = original_binary_op(*arguments)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    InterpreterBuilder.binary_op = run_binary_op
    try:
        yield
    finally:
        InterpreterBuilder.binary_op = original_binary_op
