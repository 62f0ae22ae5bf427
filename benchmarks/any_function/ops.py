"""Ops with gradients, each with sound variants and injected faults. They guided the design of the rules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Function = Callable[..., Any]


@dataclass(frozen=True)
class Op:
    """The reference in eager mode, and the reference in float32 with one final rounding, are also variants.

    An input is a shape of N(0, 1) values that require grad, or a function that returns a tensor.
    """

    reference: Function
    inputs: list[Any]
    sound: dict[str, Function] = field(default_factory=dict)
    faults: dict[str, Function] = field(default_factory=dict)


def make_weight(*shape: int) -> Callable[[], Tensor]:
    return lambda: torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5


def scale_gradient(x: Tensor, factor: Any) -> Tensor:
    x = x.clone()
    x.register_hook(lambda gradient: gradient * factor)
    return x


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, skip: int = 0) -> Tensor:
    return x * torch.rsqrt(x[:, skip:].square().mean(-1, keepdim=True) + eps) * weight


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, correction: int = 0) -> Tensor:
    centered = x - x.mean(-1, keepdim=True)
    return centered / (x.var(-1, keepdim=True, correction=correction) + 1e-5).sqrt() * weight + bias


def attend(q: Tensor, k: Tensor, v: Tensor, diagonal: int = 1, scale: float = 32**-0.5) -> Tensor:
    mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(diagonal)
    return (q @ k.mT * scale).masked_fill(mask, -torch.inf).softmax(-1) @ v


def softmax(x: Tensor) -> Tensor:
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def cross_entropy(x: Tensor, target: Tensor) -> Tensor:
    return (x.logsumexp(-1) - x.gather(-1, target[:, None])[:, 0]).mean()


def run_mlp(x: Tensor, first: Tensor, bias: Tensor, second: Tensor, activate: Function = F.relu) -> Tensor:
    return F.linear(activate(F.linear(x, first, bias)), second)


def convolve_and_pool(x: Tensor, weight: Tensor, bias: Tensor, pool: Function = F.max_pool2d) -> Tensor:
    return pool(F.conv2d(x, weight, bias, padding=1).relu(), 3, 2, 1)


def run_gru_cell(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, swaps_gates: bool = False) -> Tensor:
    (xr, xz, xn), (hr, hz, hn) = F.linear(x, w_ih).chunk(3, -1), F.linear(h, w_hh).chunk(3, -1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    r, z = (z, r) if swaps_gates else (r, z)
    return (1 - z) * (xn + r * hn).tanh() + z * h


def multiply_in_blocks(a: Tensor, b: Tensor, dtype: torch.dtype, block: int) -> Tensor:
    total = a.new_zeros((), dtype=dtype)
    for left, right in zip(a.float().split(block, 1), b.float().split(block), strict=True):
        total = (total + left @ right).to(dtype)
    return total.to(a.dtype)


OPS = {
    "rms_norm": Op(
        rms_norm,
        [(8, 768), (768,)],
        {"F.rms_norm": lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)},
        {"eps 0.05": partial(rms_norm, eps=0.05), "skips 64 columns": partial(rms_norm, skip=64)},
    ),
    "layer_norm": Op(
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        [(48, 33), (33,), (33,)],
        {"stepwise": layer_norm},
        {
            "n − 1": partial(layer_norm, correction=1),
            "no dbias": lambda x, w, b: layer_norm(x, w, scale_gradient(b, 0)),
        },
    ),
    "attention": Op(
        partial(F.scaled_dot_product_attention, is_causal=True),
        [(2, 2, 64, 32)] * 3,
        {"stepwise": attend},
        {"sees the next key": partial(attend, diagonal=2), "scale 1/6": partial(attend, scale=1 / 6)},
    ),
    "softmax": Op(
        softmax,
        [(16, 300)],
        {"torch": lambda x: x.softmax(-1)},
        {
            "detached sum": lambda x: x.exp() / x.exp().sum(-1, True).detach(),
            "padded with zeros": lambda x: F.pad(x, (0, 84)).softmax(-1)[:, :300],
        },
    ),
    "cross_entropy": Op(
        F.cross_entropy,
        [(32, 100), lambda: torch.randint(100, (32,))],
        {"stepwise": cross_entropy},
        {
            "smoothed": partial(F.cross_entropy, label_smoothing=0.01),
            "drops a row": lambda x, y: F.cross_entropy(x[1:], y[1:]),
        },
    ),
    "relu_mlp": Op(
        run_mlp,
        [(32, 64), make_weight(128, 64), (128,), make_weight(16, 128)],
        {"clamp": partial(run_mlp, activate=lambda x: x.clamp_min(0))},
        {
            "leaky": partial(run_mlp, activate=partial(F.leaky_relu, negative_slope=0.03)),
            "unmasked gradient": partial(run_mlp, activate=lambda x: x + (x.relu() - x).detach()),
        },
    ),
    "conv_relu_pool": Op(
        convolve_and_pool,
        [(2, 8, 16, 16), make_weight(8, 8, 3, 3), (8,)],
        {
            "channels_last": lambda x, w, b: convolve_and_pool(
                x.contiguous(memory_format=torch.channels_last), w, b
            )
        },
        {
            "window 2": partial(convolve_and_pool, pool=lambda x, *_: F.max_pool2d(x, 2)),
            "dx halved": lambda x, w, b: convolve_and_pool(scale_gradient(x, 0.5), w, b),
        },
    ),
    "gru_cell": Op(
        run_gru_cell,
        [(16, 32), (16, 48), make_weight(144, 32), make_weight(144, 48)],
        {"torch": torch.gru_cell},
        {"swapped gates": partial(run_gru_cell, swaps_gates=True)},
    ),
    "matmul": Op(
        torch.matmul,
        [(32, 1024), (1024, 32)],
        {"split K": partial(multiply_in_blocks, dtype=torch.float32, block=128)},
        {
            "bfloat16 accumulator": partial(multiply_in_blocks, dtype=torch.bfloat16, block=32),
            "drops a term": lambda a, b: a[:, 1:] @ b[1:],
        },
    ),
    "swiglu": Op(
        lambda gate, up: F.silu(gate) * up,
        [(32, 256)] * 2,
        {"sigmoid": lambda gate, up: gate * gate.sigmoid() * up},
        {"detached sigmoid": lambda gate, up: gate * gate.sigmoid().detach() * up},
    ),
    "clamped_product": Op(
        lambda x, y: (x * y + y).clamp(-0.7, 0.3),
        [(64, 128)] * 2,
        {"factored": lambda x, y: torch.addcmul(y, x, y).clamp_min(-0.7).clamp_max(0.3)},
        {"bound 0.31": lambda x, y: (x * y + y).clamp(-0.7, 0.31)},
    ),
    "max_of_product": Op(
        lambda x, w: (x @ w).max(-1).values,
        [(256, 16), (16, 64)],
        {"amax": lambda x, w: (x @ w).amax(-1)},
        {"skips a column": lambda x, w: (x @ w[:, 1:]).amax(-1)},
    ),
    "batch_norm": Op(
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        [(8, 6, 5), (6,), (6,)],
        {},
        {"eps 0.1": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True, eps=0.1)},
    ),
}
