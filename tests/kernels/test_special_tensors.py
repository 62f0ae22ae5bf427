"""Second derivatives, tangents, lazy views and iterators give the correct result or raise."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

from tests.kernels.support import DEVICE, IGNORE_INTERPRETER_DEPRECATION

pytest.importorskip("triton")
from opstudy.kernels import AdamStep, adam_step, lstm, rnn_cell
from opstudy.kernels.matmul import matmul

# The LSTM's sizes are multiples of 16, because padding would copy its operands.
OPERATORS = {
    "lstm": (lambda *operands: lstm(*operands)[0], [(1, 1, 16), (1, 16), (1, 16), (64, 16), (64, 16), (64,)]),
    "rnn_cell": (rnn_cell, [(1, 3), (1, 2), (2, 3), (2, 2), (2,), (2,)]),
    "matmul": (matmul, [(2, 3), (3, 2)]),
}
DIFFERENTIABLE = ["lstm", "rnn_cell"]
ADAM_LISTS = ("params", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")
pytestmark = [
    IGNORE_INTERPRETER_DEPRECATION,
    # The first `make_dual` in a process scripts PyTorch's decompositions.
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated:DeprecationWarning"),
]


def make_operands(shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator).to(DEVICE) / 4 for shape in shapes]


def make_negated_view(tensor):
    """Return a contiguous view that equals `tensor` and whose memory holds its negation."""
    return torch._neg_view(-tensor.detach())


def run_with_gradients(operator, operands, transform_upstream=torch.clone):
    operands = [operand.requires_grad_() for operand in operands]
    y = operator(*operands)
    return y, torch.autograd.grad(y, operands, transform_upstream(torch.ones_like(y)))


@pytest.mark.parametrize("index", range(6))
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_second_derivative_raises_for_every_operand(name, index):
    operator, shapes = OPERATORS[name]
    operands = make_operands(shapes)
    operand = operands[index].requires_grad_()
    (gradient,) = torch.autograd.grad(operator(*operands).sum(), operand, create_graph=True)
    with pytest.raises(NotImplementedError, match="differentiate twice"):
        torch.autograd.grad(gradient.square().sum() + operand.sum(), operand)


@pytest.mark.parametrize("grad_enabled", [False, True])
@pytest.mark.parametrize("name", OPERATORS)
def test_tangent_of_any_operand_raises(name, grad_enabled):
    operator, shapes = OPERATORS[name]
    for index in range(len(shapes)):
        operands = make_operands(shapes)
        with forward_ad.dual_level(), torch.set_grad_enabled(grad_enabled):
            operands[index] = forward_ad.make_dual(operands[index], torch.ones_like(operands[index]))
            with pytest.raises(NotImplementedError, match="forward-mode"):
                operator(*operands)


@pytest.mark.parametrize("name", OPERATORS)
def test_functional_jvp_raises(name):
    operator, shapes = OPERATORS[name]
    operands = tuple(make_operands(shapes))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(operator, operands, operands)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_tangent_of_upstream_gradient_raises(name):
    operator, shapes = OPERATORS[name]
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        run_with_gradients(operator, make_operands(shapes), lambda dy: forward_ad.make_dual(dy, dy.clone()))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_negated_operands_and_upstream_gradients_are_resolved(name):
    operator, shapes = OPERATORS[name]
    expected = run_with_gradients(operator, make_operands(shapes))
    negated_views = list(map(make_negated_view, make_operands(shapes)))
    torch.testing.assert_close(run_with_gradients(operator, negated_views, make_negated_view), expected)


@pytest.mark.parametrize("name", OPERATORS)
def test_conjugated_operands_raise(name):
    operator, shapes = OPERATORS[name]
    with pytest.raises(ValueError, match="complex64 is not supported"):
        operator(*[operand.cfloat().conj() for operand in make_operands(shapes)])


def test_matmul_resolves_imaginary_part_of_conjugate():
    real, imaginary, b = make_operands([(2, 3), (2, 3), (3, 2)])
    torch.testing.assert_close(matmul(torch.complex(real, imaginary).conj().imag, b), -imaginary @ b)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_upstream_gradient_without_storage_gives_zeros(name):
    operator, shapes = OPERATORS[name]
    _, gradients = run_with_gradients(lambda *operands: operator(*operands).sgn(), make_operands(shapes))
    assert not any(gradient.any() for gradient in gradients)


def make_adam_arguments():
    tensors = make_operands([(5,)] * len(ADAM_LISTS))
    arguments = {name: [tensor] for name, tensor in zip(ADAM_LISTS, tensors, strict=True)}
    return arguments | {"half_params": [tensors[0].half()]}


def run_adam(arguments):
    adam_step(**arguments, step=torch.zeros((), device=DEVICE), lr=0.125)
    return arguments


def test_adam_accepts_iterators():
    arguments = make_adam_arguments()
    run_adam({name: iter(tensors) for name, tensors in arguments.items()})
    torch.testing.assert_close(arguments, run_adam(make_adam_arguments()), rtol=0, atol=0)


@pytest.mark.parametrize("name", [*ADAM_LISTS, "half_params"])
def test_adam_reads_and_writes_negated_views(name):
    arguments = make_adam_arguments()
    arguments[name] = [make_negated_view(arguments[name][0])]
    torch.testing.assert_close(run_adam(arguments), run_adam(make_adam_arguments()), rtol=0, atol=0)


def test_adam_reads_gradient_without_storage():
    x = torch.ones(5, device=DEVICE, requires_grad=True)
    actual = run_adam(make_adam_arguments() | {"grads": torch.autograd.grad(x.sgn().sum(), x)})
    expected = run_adam(make_adam_arguments() | {"grads": [torch.zeros_like(x)]})
    assert torch.equal(actual["params"][0], expected["params"][0])


@pytest.mark.parametrize("name", ["step", "grad_scale", "found_inf"])
def test_adam_rejects_negated_scalar(name):
    one = torch.ones((), device=DEVICE)
    with pytest.raises(ValueError, match=f"{name} must .* negated view"):
        AdamStep(**make_adam_arguments() | {"step": one} | {name: make_negated_view(one)})


@pytest.mark.parametrize("name", ADAM_LISTS)
def test_adam_rejects_tangent_before_any_update(name):
    arguments = make_adam_arguments()
    (tensor,) = arguments[name]
    with forward_ad.dual_level():
        run = partial(run_adam, arguments | {name: [forward_ad.make_dual(tensor, torch.ones_like(tensor))]})
        with pytest.raises(NotImplementedError, match="forward-mode"):
            run()
    torch.testing.assert_close(arguments, make_adam_arguments(), rtol=0, atol=0)
