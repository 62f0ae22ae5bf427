"""The kernels compile for real GPUs and fit their shared memory, which the compiler does not check."""

from importlib.metadata import version

import pytest

pytest.importorskip("triton")
from tests.kernels.ahead_of_time import compile_in_subprocess

MAX_SHARED_BYTES = {"sm_90": 232_448, "gfx942": 65_536}
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("target", MAX_SHARED_BYTES)]


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("adam", "amp"),
        ("concat", "int8"),
        ("lstm", "float16"),
        ("pooling", "bfloat16"),
        ("rnn_cell", "float32"),
    ],
)
def test_quick_suite_compiles_and_fits_shared_memory(target, family, dtype):
    launches = compile_in_subprocess(target, family, dtype, "quick")
    assert max(launch["shared"] for launch in launches) <= MAX_SHARED_BYTES[target]


def test_large_matmul_compiles_and_fits_shared_memory(target):
    launches = compile_in_subprocess(target, "rnn_cell", "float32", "models", "b128-i1760-*")
    uses_gluon = target == "sm_90" and version("triton").startswith("3.6.")
    expected_kernel = "hopper_matmul_kernel" if uses_gluon else "matmul_kernel"
    assert expected_kernel in {launch["kernel"] for launch in launches}
    assert max(launch["shared"] for launch in launches) <= MAX_SHARED_BYTES[target]
