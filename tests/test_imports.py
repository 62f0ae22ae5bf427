"""What importing opstudy loads and changes. import-linter checks the layers."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import importlib, os, pkgutil, sys
import torch, torch._dynamo, pandas, seaborn, distributed, papermill, nbconvert
environment, search_path = dict(os.environ), list(sys.path)

import opstudy.kernels
for name in opstudy.kernels.__all__:
    getattr(opstudy.kernels, name)
outside = [name for name in sys.modules if name.startswith("opstudy.") and name.split(".")[1] != "kernels"]
assert not outside, outside

for module in pkgutil.walk_packages(opstudy.__path__, "opstudy."):
    if not module.name.endswith(("__main__", "hopper_kernel")):
        importlib.import_module(module.name)
assert dict(os.environ) == environment and sys.path == search_path
"""


def test_kernels_are_self_contained_and_imports_have_no_side_effects():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
