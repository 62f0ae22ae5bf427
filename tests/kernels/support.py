"""What the tests of the matmul, LSTM, RNN cell and Adam kernels share."""

import pytest
import torch

import opstudy

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Triton 3.6's interpreter converts a one-element array to `int` for every loop with a run-time bound.
IGNORE_INTERPRETER_DEPRECATION = pytest.mark.filterwarnings(
    "ignore:Conversion of an array with ndim > 0 to a scalar:DeprecationWarning"
)
# The interpreter computes with NumPy, which warns of the infinities and NaNs that a test produces on purpose.
IGNORE_NONFINITE_WARNINGS = pytest.mark.filterwarnings(
    "ignore:(overflow|invalid value) encountered in:RuntimeWarning"
)


def assert_rows_pass(family, dtype, case, runner="triton", row_count=2):
    """Check one case, and require `row_count` rows with the status "pass". An unsupported row fails."""
    frame = opstudy.study(family, dtype, cases=[case], runners=[runner], device=DEVICE, timed=False).frame
    assert list(frame.status) == ["pass"] * row_count, frame.detail.tolist()
