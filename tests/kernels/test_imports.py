"""`opstudy.kernels` is independent of the rest of opstudy, and importing it patches nothing."""

import subprocess
import sys

import pytest

pytest.importorskip("triton")

SCRIPT = """
import sys

import opstudy

modules_before = set(sys.modules)
import opstudy.kernels.async_compile

assert "triton" not in sys.modules
from triton.runtime.interpreter import InterpreterBuilder

binary_op = InterpreterBuilder.binary_op
from opstudy.kernels import *

assert InterpreterBuilder.binary_op is binary_op
new_modules = [name for name in set(sys.modules) - modules_before if name.startswith("opstudy.")]
assert all(name.startswith("opstudy.kernels") for name in new_modules), new_modules
"""


@pytest.mark.slow
def test_import_loads_only_kernels_and_patches_nothing():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
