"""Which variance rule applies to each op, and which ops are decomposed into simpler ones first."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from opstudy.core.noisy import Noisy
from opstudy.core.reference import rules, selection_rules
from opstudy.core.reference.operation import Operation, get_op_name

aten = torch.ops.aten
Rule = Callable[[Operation], list[Noisy]]

OP_NAMES_BY_RULE: dict[Rule, str] = {
    rules.propagate_arithmetic: "add sub rsub mul div",
    rules.propagate_method: "exp sigmoid sqrt tanh",
    rules.propagate_monotonic: """abs neg relu clamp clamp_min clamp_max hardtanh maximum minimum fmax fmin
        amax amin""",
    rules.propagate_step: """ceil floor round trunc frac sign sgn floor_divide remainder fmod heaviside
        copysign""",
    rules.propagate_comparison: "eq ne ge gt le lt",
    rules.propagate_cast: "_to_copy copy clone",
    rules.propagate_where: "where masked_fill",
    rules.propagate_movement: """cat stack repeat flip roll tril triu index index_select index_put
        _index_put_impl index_copy index_fill embedding take masked_select masked_scatter constant_pad_nd
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d slice_backward select_backward diagonal_backward slice_scatter select_scatter
        diag_embed im2col pixel_shuffle pixel_unshuffle upsample_nearest1d upsample_nearest2d
        upsample_nearest3d fill zero zeros ones full new_zeros new_ones new_full scalar_tensor eye""",
    rules.propagate_reduction: "sum mean cumsum",
    rules.propagate_scattered_sum: "index_add embedding_dense_backward unfold_backward col2im",
    rules.propagate_product: "mm bmm mv dot convolution convolution_backward",
    selection_rules.propagate_selection: "max min argmax argmin topk sort kthvalue median cummax cummin",
    selection_rules.propagate_indexing: "gather scatter scatter_add",
    selection_rules.propagate_max_pool: "max_pool2d_with_indices max_pool3d_with_indices",
    selection_rules.propagate_max_pool_backward: """max_pool2d_with_indices_backward
        max_pool3d_with_indices_backward""",
}
RULES = {name: rule for rule, names in OP_NAMES_BY_RULE.items() for name in names.split()}

# PyTorch's decompositions of these ops expose their inner roundings, cancellations and thresholds.
FUSED_OP_PATTERN = re.compile(
    r"softmax|_norm|_loss|cross_entropy|logsumexp|elu(_backward)?$|silu|mish|glu|softplus|shrink|threshold|"
    r"hard(swish|sigmoid)|(tanh|sigmoid|logit)_backward|log_sigmoid|prelu|lerp|addc(mul|div)|^addr$|^trace$"
)


def find_rule(op: OpOverload) -> Rule:
    default = rules.propagate_pointwise if torch.Tag.pointwise in op.tags else rules.propagate_samples
    return RULES.get(get_op_name(op), default) if op.namespace == "aten" else default


def find_decomposition(op: OpOverload, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    """Return a function that computes `op` from simpler ops, or None if a rule applies to `op` itself."""
    if op is aten.convolution.default and arguments["bias"] is not None:
        return decompose_convolution
    if op is aten.convolution_backward.default and arguments["output_mask"] not in SINGLE_GRADIENT_MASKS:
        return decompose_convolution_backward
    name = get_op_name(op)
    is_fused = name not in RULES and FUSED_OP_PATTERN.search(name) and not op._schema.is_mutable
    return DECOMPOSITIONS.get(op) or (decomposition_table.get(op) if is_fused else None)


def decompose_convolution(x: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> Tensor:
    """Libraries may round the convolution before they add the bias."""
    return aten.convolution(x, weight, None, *options) + bias.reshape(-1, *[1] * (x.ndim - 2))


def decompose_convolution_backward(upstream: Tensor, *arguments: Any) -> list[Tensor | None]:
    *options, output_mask = arguments
    gradients = [
        aten.convolution_backward(upstream, *options, mask)[index] if output_mask[index] else None
        for index, mask in enumerate(SINGLE_GRADIENT_MASKS)
    ]
    return [*gradients, upstream.sum([0, *range(2, upstream.ndim)]) if output_mask[2] else None]


def decompose_addmm(bias: Tensor, first: Tensor, second: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """Libraries may round the product before they add the bias."""
    product = first @ second if alpha == 1 else first @ second * alpha
    return product.add(bias, alpha=beta) if beta else product


def decompose_var_mean(
    x: Tensor, dim: list[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, keepdim=True)
    total = (x - mean).square().sum(dim, keepdim=keepdim)
    degrees_of_freedom = x.numel() // max(total.numel(), 1) - (1 if correction is None else correction)
    return total / max(degrees_of_freedom, 0), mean.reshape(total.shape)


SINGLE_GRADIENT_MASKS = ([True, False, False], [False, True, False])
DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    aten.addmm.default: decompose_addmm,
    aten.addmv.default: decompose_addmm,
    aten.baddbmm.default: decompose_addmm,
    aten.var_mean.correction: decompose_var_mean,
    aten.var.correction: lambda *args, **kwargs: decompose_var_mean(*args, **kwargs)[0],
    aten.std.correction: lambda *args, **kwargs: decompose_var_mean(*args, **kwargs)[0].sqrt(),
}
