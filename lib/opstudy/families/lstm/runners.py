"""The built-in LSTM runners: nn.LSTM under several settings, torch.compile and Triton."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opstudy import kernels
from opstudy.core.errors import Unsupported
from opstudy.core.phases import compute_gradients
from opstudy.core.precision import override_attribute
from opstudy.core.runner import (
    Call,
    Runner,
    compile_function,
    make_compile_runner,
    make_library_runner,
    make_triton_runner,
    prepared,
)
from opstudy.core.tensors import Tensors
from opstudy.families.lstm.case import LstmCase

MAX_STEPWISE_STEPS = 1000
BACKENDS: Any = torch.backends
# cuDNN's RNN precision when only the global switch is set. It is read on import, because the RNN switch stops
# inheriting the global one once a study has set it.
with override_attribute(BACKENDS, "fp32_precision", "ieee"):
    INHERITED_PRECISION = BACKENDS.cudnn.rnn.fp32_precision


@contextmanager
def register_bfloat16_with_cudnn() -> Iterator[None]:
    """Add bfloat16 to CUDNN_TENSOR_DTYPES. Without it, nn.LSTM repacks its weights on every call."""
    # The set is modified in place: torch.backends.cudnn is a proxy, and assignments do not reach its module.
    cudnn_dtypes = BACKENDS.cudnn.CUDNN_TENSOR_DTYPES
    missing = {torch.bfloat16} - cudnn_dtypes
    cudnn_dtypes |= missing
    try:
        yield
    finally:
        cudnn_dtypes -= missing


def build_module(case: LstmCase, t: Tensors) -> torch.nn.LSTM:
    """Return an nn.LSTM that holds flattened copies of the weights in `t`."""
    lstm = torch.nn.LSTM(case.input_size, case.hidden, bias=case.bias, device="meta", dtype=t.x.dtype)
    lstm.to_empty(device=t.x.device)
    # nn.LSTM has no skip mode, so x is multiplied by four stacked identity matrices.
    w_ih = torch.eye(case.hidden, device=t.x.device).repeat(4, 1) if t.w_ih is None else t.w_ih
    values = [w_ih, t.w_hh] + ([t.bias, torch.zeros_like(t.bias)] if case.bias else [])
    for parameter, value in zip(lstm.parameters(), values, strict=True):
        parameter.detach().copy_(value.detach())
    with register_bfloat16_with_cudnn():
        lstm.flatten_parameters()
    return lstm


def prepare_module(
    case: LstmCase, t: Tensors, phase: str, settings: Callable[[], AbstractContextManager[None]] = nullcontext
) -> Call:
    """Return a call of nn.LSTM. The set-up and each call run in the context that `settings` returns."""
    is_training = phase == "train"
    with settings():
        lstm = build_module(case, t).train(is_training).requires_grad_(False)
    w_ih, w_hh, *biases = lstm.parameters()
    weights = [w_hh, *biases[:1]] if t.w_ih is None else [w_ih, w_hh, *biases[:1]]
    inputs = [t.x, t.h0, t.c0, *(weight.requires_grad_(is_training) for weight in weights)]

    def call() -> Sequence[Tensor]:
        with settings():
            y, (h, c) = lstm(t.x, (t.h0[None], t.c0[None]))
            outputs = (y, h.squeeze(0), c.squeeze(0))
            if not is_training:
                return outputs
            return (
                *(output.detach() for output in outputs),
                *compute_gradients(case, outputs, (t.dy, t.dh, t.dc), inputs),
            )

    return call


@contextmanager
def disable_vendor_libraries() -> Iterator[None]:
    """Disable cuDNN and oneDNN for the block."""
    with (
        override_attribute(BACKENDS.cudnn, "enabled", False),
        override_attribute(BACKENDS.mkldnn, "enabled", False),
    ):
        yield


def make_precision_runner(name: str, precision: str, description: str, suites: tuple[str, ...]) -> Runner:
    """Return an nn.LSTM runner that sets cuDNN's `fp32_precision`, and is a default in `suites`."""
    settings = partial(override_attribute, BACKENDS.cudnn.rnn, "fp32_precision", precision)

    def get_unsupported_reason(device: torch.device, dtype: str) -> str | None:
        is_supported = device.type == "cuda" and dtype == "float32"
        return None if is_supported else "fp32_precision affects only float32 on cuDNN"

    return make_library_runner(
        name,
        prepared(partial(prepare_module, settings=settings)),
        description,
        get_unsupported_reason=get_unsupported_reason,
        default_suites=suites,
    )


def run_cell(projection: Tensor, h: Tensor, c: Tensor, w_hh: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next h and c. `projection` is this step's x·W_ihᵀ + bias."""
    i, f, g, o = (projection + F.linear(h, w_hh)).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def run_stepwise(
    case: LstmCase, t: Tensors, cell: Callable[..., tuple[Tensor, Tensor]] = run_cell
) -> Sequence[Tensor]:
    """Return y, h and c from a Python loop over `cell`, which has the signature of `run_cell`."""
    if case.steps > MAX_STEPWISE_STEPS:
        raise Unsupported(f"steps is {case.steps:,}; this Python loop is limited to {MAX_STEPWISE_STEPS:,}")
    projections = t.x.repeat(1, 1, 4) if t.w_ih is None else F.linear(t.x, t.w_ih)
    h, c, outputs = t.h0, t.c0, []
    for projection in projections if t.bias is None else projections + t.bias:
        h, c = cell(projection, h, c, t.w_hh)
        outputs.append(h)
    return torch.stack(outputs), h, c


def prepare_compiled(case: LstmCase, t: Tensors, phase: str) -> Call:
    return partial(run_stepwise, case, t, compile_function(run_cell, case, phase, t.x.dtype, t.x.device))


def run_triton(case: LstmCase, t: Tensors) -> Sequence[Tensor]:
    return kernels.lstm(t.x, t.h0, t.c0, t.w_ih, t.w_hh, t.bias)


RUNNERS = (
    make_library_runner(
        "torch",
        prepared(prepare_module),
        "nn.LSTM with flattened weights: cuDNN on an NVIDIA GPU. In skip mode it multiplies x by four "
        "stacked identity matrices, which doubles its flops.",
    ),
    make_library_runner(
        "torch-native",
        prepared(partial(prepare_module, settings=disable_vendor_libraries)),
        "nn.LSTM with cuDNN and oneDNN disabled.",
    ),
    make_precision_runner(
        "torch-global-ieee",
        INHERITED_PRECISION,
        'nn.LSTM after setting only torch.backends.fp32_precision = "ieee".',
        suites=("edge",),
    ),
    make_precision_runner(
        "torch-tf32",
        "tf32",
        "nn.LSTM with PyTorch's default settings, under which cuDNN rounds float32 operands to TF32.",
        suites=(),
    ),
    make_compile_runner(
        prepare_compiled, "A Python loop over one compiled step, since torch.compile cannot trace nn.LSTM."
    ),
    make_triton_runner(
        run_triton,
        "One persistent kernel per pass for the recurrence, and matmuls over all steps for the rest.",
    ),
)
