import os
import signal

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    # Triton reads this as it is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Test processes run side by side, and threads that compete for a core slow PyTorch down a hundredfold.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
