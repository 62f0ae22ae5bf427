"""Ops, variants and faults that were written after the rules were fixed."""

from functools import partial

import torch
import torch.nn.functional as F
from ops import Op, make_weight, scale_gradient
from torch import Tensor


def rotate(x: Tensor, angle: Tensor, sign: int = -1) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * angle.cos() + torch.cat([sign * second, first], -1) * angle.sin()


def group_norm(x: Tensor, weight: Tensor, bias: Tensor, correction: int = 0) -> Tensor:
    groups = x.reshape(len(x), 4, -1)
    variance, mean = torch.var_mean(groups, -1, correction=correction, keepdim=True)
    return ((groups - mean) * (variance + 1e-5).rsqrt()).view_as(x) * weight[:, None] + bias[:, None]


def compute_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    return (teacher.softmax(-1) * (teacher.log_softmax(-1) - student.log_softmax(-1))).sum(-1)


def compute_focal_loss(x: Tensor, target: Tensor, gamma: float = 2) -> Tensor:
    loss = F.binary_cross_entropy_with_logits(x, target.to(x.dtype), reduction="none")
    return (1 - (-loss).exp()) ** gamma * loss


def attend_with_cap(q: Tensor, k: Tensor, v: Tensor, cap: float = 5) -> Tensor:
    return (cap * (q @ k.mT / 4 / cap).tanh()).softmax(-1) @ v


def route(x: Tensor, weight: Tensor, count: int = 2) -> Tensor:
    return (x @ weight).topk(count).values[:, :2].softmax(-1)


def scan(x: Tensor, gate: Tensor, reset_step: int = -1) -> Tensor:
    states = [torch.zeros_like(x[0])]
    for step, (value, decay) in enumerate(zip(x, gate.sigmoid(), strict=True)):
        states.append(value if step == reset_step else decay * states[-1] + value)
    return torch.stack(states[1:])


def convolve_causally(x: Tensor, weight: Tensor, mode: str = "constant") -> Tensor:
    return F.silu(F.conv1d(F.pad(x, (3, 0), mode), weight, groups=len(weight)))


def huber(x: Tensor, y: Tensor, delta: float = 1) -> Tensor:
    error = (x - y).abs()
    return torch.where(error < delta, error * error / 2, delta * (error - delta / 2))


def adamw(p: Tensor, g: Tensor, m: Tensor, v: Tensor, eps: float = 0.03, decay: float = 0.1) -> Tensor:
    return p * (1 - 0.1 * decay) - 0.1 * m.lerp(g, 0.1) / ((0.9 * v * v + 0.1 * g * g).sqrt() + eps)


def gelu_by_erfc(x: Tensor) -> Tensor:
    return x / 2 * (x * -(0.5**0.5)).erfc()


def upsample(x: Tensor, align_corners: bool = False) -> Tensor:
    return F.interpolate(x, (23, 31), mode="bilinear", align_corners=align_corners)


HELD_OUT_OPS = {
    "rope": Op(
        rotate,
        [(4, 32, 64), (32, 64)],
        {},
        {"sign": partial(rotate, sign=1), "no dangle": lambda x, a: rotate(x, scale_gradient(a, 0))},
    ),
    "group_norm": Op(
        group_norm,
        [(4, 8, 12), (8,), (8,)],
        {"torch": lambda x, w, b: F.group_norm(x, 4, w, b)},
        {"n − 1": partial(group_norm, correction=1), "2 groups": lambda x, w, b: F.group_norm(x, 2, w, b)},
    ),
    "kl_divergence": Op(
        compute_divergence,
        [(32, 200)] * 2,
        {
            "torch": lambda s, t: F.kl_div(
                s.log_softmax(-1), t.log_softmax(-1), reduction="none", log_target=True
            ).sum(-1)
        },
        {
            "reversed": lambda s, t: compute_divergence(t, s),
            "skips a class": lambda s, t: compute_divergence(s[:, 1:], t[:, 1:]),
        },
    ),
    "focal_loss": Op(
        compute_focal_loss,
        [(64, 20), lambda: torch.rand(64, 20) < 0.3],
        {},
        {"gamma 1.8": partial(compute_focal_loss, gamma=1.8)},
    ),
    "capped_attention": Op(
        attend_with_cap,
        [(2, 48, 16)] * 3,
        {},
        {
            "no cap": F.scaled_dot_product_attention,
            "skips a key": lambda q, k, v: attend_with_cap(q, k[:, :-1], v[:, :-1]),
        },
    ),
    "router": Op(
        route,
        [(64, 32), make_weight(32, 8)],
        {"top 3": partial(route, count=3)},
        {"softmax first": lambda x, w: (x @ w).softmax(-1).topk(2).values},
    ),
    "scan": Op(scan, [(24, 64)] * 2, {}, {"state lost at a block": partial(scan, reset_step=16)}),
    "causal_conv": Op(
        convolve_causally,
        [(2, 16, 40), make_weight(16, 1, 4)],
        {"unfold": lambda x, w: F.silu((F.pad(x, (3, 0)).unfold(-1, 4, 1).float() * w).sum(-1).to(x.dtype))},
        {
            "replicated padding": partial(convolve_causally, mode="replicate"),
            "flipped": lambda x, w: convolve_causally(x, w.flip(-1)),
        },
    ),
    "huber": Op(
        huber,
        [(64, 64)] * 2,
        {"torch": partial(F.huber_loss, reduction="none")},
        {"delta 1.05": partial(huber, delta=1.05)},
    ),
    "adamw": Op(
        adamw, [(2048,)] * 4, {}, {"no eps": partial(adamw, eps=0), "no decay": partial(adamw, decay=0)}
    ),
    "embedding": Op(
        F.embedding,
        [lambda: torch.randint(20, (200,)), (20, 32)],
        {"index": lambda index, table: table[index]},
        {"padding row": partial(F.embedding, padding_idx=0)},
    ),
    "geglu": Op(
        lambda x, y: (F.gelu(x.float()) * y).to(x.dtype),
        [(64, 128)] * 2,
        {"erfc": lambda x, y: (gelu_by_erfc(x.float()) * y).to(x.dtype)},
        {"tanh form": lambda x, y: (F.gelu(x.float(), approximate="tanh") * y).to(x.dtype)},
    ),
    "cosine_similarity": Op(
        F.cosine_similarity,
        [(64, 96)] * 2,
        {"stepwise": lambda x, y: (x * y).sum(1) / (x.norm(dim=1) * y.norm(dim=1))},
        {"detached norm": lambda x, y: (x * y).sum(1) / (x.norm(dim=1) * y.norm(dim=1)).detach()},
    ),
    "upsample": Op(upsample, [(2, 3, 9, 11)], {}, {"aligned corners": partial(upsample, align_corners=True)}),
}
