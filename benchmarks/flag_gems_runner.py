"""A pooling runner that calls FlagGems, as a performance baseline. It needs a GPU.

pip install --no-deps flag_gems==5.0.2 sqlalchemy
opstudy run pooling --suite models --runner triton --runner benchmarks/flag_gems_runner.py:flaggems
"""

from typing import Any

import torch
from torch import Tensor

import opstudy
from opstudy.core.tensors import Tensors
from opstudy.families.pooling.case import PoolCase

# FlagGems unrolls the window for each autotuning candidate, which takes minutes for more elements than this.
MAX_WINDOW_SIZE = 49


class FlagGemsPooling(torch.autograd.Function):
    """FlagGems' operators record no autograd graph, and `use_gems` keeps ATen's max-pooling backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, case: PoolCase) -> Tensor:
        import flag_gems

        geometry = case.window, case.stride, case.padding
        if case.mode == "max":
            options = (*geometry, case.dilation, case.ceil_mode)
            y, indices = flag_gems.max_pool2d_with_indices(x, *options)
            ctx.compute_gradient = lambda dy: flag_gems.max_pool2d_backward(dy, x, indices, *options)
        else:
            options = (*geometry, case.ceil_mode, case.mode == "avg_inclusive", None)
            y = flag_gems.avg_pool2d(x, *options)
            ctx.compute_gradient = lambda dy: flag_gems.avg_pool2d_backward(dy, x, *options)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.compute_gradient(dy), None


def flaggems(case: PoolCase, t: Tensors) -> Tensor:
    if not t.x.is_cuda:
        raise opstudy.Unsupported("FlagGems needs a GPU")
    if case.mode != "max" and case.dilation != (1, 1):
        raise opstudy.Unsupported("FlagGems has no dilated average pooling")
    if case.window[0] * case.window[1] > MAX_WINDOW_SIZE:
        raise opstudy.Unsupported(
            f"FlagGems compiles too slowly for windows above {MAX_WINDOW_SIZE} elements"
        )
    return FlagGemsPooling.apply(t.x, case)
