"""The autograd guards give the correct value or raise."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from opstudy.kernels.autograd import first_order_backward, resolve_gradients, resolve_operands


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @first_order_backward
    def backward(ctx, saved_tensors, dy):
        return 2 * saved_tensors[0] * dy


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("square", [Square.apply, lambda x: checkpoint(Square.apply, x, use_reentrant=False)])
def test_first_derivative_is_correct(square, create_graph):
    x = torch.tensor(3.0, requires_grad=True)
    assert torch.autograd.grad(square(x), x, create_graph=create_graph)[0] == 6


@pytest.mark.parametrize("loss", [torch.sum, torch.square], ids=["constant upstream", "variable upstream"])
def test_second_derivative_raises(loss):
    x = torch.tensor(3.0, requires_grad=True)
    (dx,) = torch.autograd.grad(loss(Square.apply(x)), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.grad(dx + x, x, retain_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dx.backward()


def test_resolve_operands_copies_only_lazy_views():
    z = torch.tensor([1 + 2j])
    unchanged, missing, negated = resolve_operands(z, None, z.conj().imag)
    assert unchanged is z and missing is None
    assert not negated.is_neg() and negated.item() == -2


def test_resolve_gradients_allocates_zero_tensors():
    x = torch.ones(3, requires_grad=True)
    (gradient,) = resolve_gradients(*torch.autograd.grad(x.sgn().sum(), x))
    assert gradient.data_ptr() and gradient.tolist() == [0, 0, 0]
