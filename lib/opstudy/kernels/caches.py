"""The caches of launch plans that hold device memory."""

from typing import Literal

from opstudy.kernels.ops.adam.chunk_table import get_chunk_table
from opstudy.kernels.ops.concat.plan import select_copy


def clear_caches(op: Literal["adam", "concat"]) -> None:
    """Drop the cached device tables of `op`, so that its next call builds them again."""
    {"adam": get_chunk_table, "concat": select_copy}[op].cache_clear()
