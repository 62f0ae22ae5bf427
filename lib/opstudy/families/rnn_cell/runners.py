"""The built-in RNN cell runners: PyTorch, torch.compile and Triton."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from opstudy import kernels
from opstudy.core.runner import (
    Call,
    make_compile_runner,
    make_compiling_setup,
    make_library_runner,
    make_triton_runner,
    prepared,
)
from opstudy.core.tensors import Tensors
from opstudy.families.rnn_cell.case import CellCase

ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu, "identity": lambda a: a}


def run_torch(case: CellCase, t: Tensors) -> Tensor:
    return ACTIVATIONS[case.activation](F.linear(t.x, t.w_ih, t.b_ih) + F.linear(t.h, t.w_hh, t.b_hh))


def prepare_triton(case: CellCase, t: Tensors, phase: str) -> Call:
    return partial(kernels.rnn_cell, t.x, t.h, t.w_ih, t.w_hh, t.b_ih, t.b_hh, case.activation)


RUNNERS = (
    make_library_runner("torch", run_torch, "Two F.linear calls and the activation, as in nn.RNNCell."),
    make_compile_runner(make_compiling_setup(run_torch), "The same formula under torch.compile."),
    make_triton_runner(
        prepared(prepare_triton),
        "One kernel launch per pass for a small cell, and tiled matmuls for a large one.",
    ),
)
