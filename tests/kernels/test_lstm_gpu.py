"""The LSTM's persistent launches, which the interpreter cannot run."""

import itertools
import subprocess
import sys
from random import Random

import pytest
import torch

from tests.kernels.support import DEVICE, assert_rows_pass

pytest.importorskip("triton")
from opstudy.kernels import lstm
from opstudy.kernels.ops.lstm.tiling import StepProblem, rank_tilings

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
# (hidden, batch, dtype), one for each kind of synchronization.
CASES = [
    (256, 16, torch.float16),  # Polling.
    (1024, 16, torch.bfloat16),  # Polling, with split-K.
    (1024, 128, torch.float16),  # Barriers, with resident weights.
    (2048, 64, torch.float16),  # Barriers, with streamed weights.
    (512, 32, torch.float32),
    (256, 32, torch.float32),  # Split-K with fewer sums per program than threads.
]
BATCHES = (1, 7, 16, 20, 32, 45, 64, 100, 128, 200, 256, 500, 1000, 3000, 20_000)


def iter_shapes_covering_all_tilings():
    """Yield few (hidden, batch, dtype) that together select every first-ranked tiling of both passes."""
    tilings_by_shape = {}
    dtypes = (torch.float16, torch.float32)
    for hidden, batch, dtype in itertools.product(range(16, 4400, 16), BATCHES, dtypes):
        if hidden * batch <= 2**21:
            tilings_by_shape[hidden, batch, dtype] = {
                (dtype, direction, rank_tilings(StepProblem(m, k, batch, dtype, torch.device(DEVICE)))[0])
                for direction, m, k in (("forward", 4 * hidden, hidden), ("backward", hidden, 4 * hidden))
            }
    shapes, covered = Random(0).sample(list(tilings_by_shape), len(tilings_by_shape)), set()
    for new_tiling_count in (2, 1):
        for shape in shapes:
            if len(tilings_by_shape[shape] - covered) == new_tiling_count:
                covered |= tilings_by_shape[shape]
                yield shape


def pytest_generate_tests(metafunc):
    if "shape" in metafunc.fixturenames:
        shapes = list(iter_shapes_covering_all_tilings()) if torch.cuda.is_available() else []
        metafunc.parametrize("shape", shapes, ids=str)


def test_every_tiling_passes(shape):
    hidden, batch, dtype = shape
    case = {"batch": batch, "steps": 6, "hidden": hidden, "input_mode": "skip", "bias": True}
    for dtype_name in ["float32"] if dtype == torch.float32 else ["float16", "bfloat16"]:
        assert_rows_pass("lstm", dtype_name, case)


def make_training_call(hidden, batch, dtype):
    """Return a function that runs both passes, and returns the bits of all outputs and gradients."""
    x, h0, c0 = (torch.randn(*shape, batch, hidden, device=DEVICE) for shape in ([12], [], []))
    w_hh = torch.randn(4 * hidden, hidden, device=DEVICE) / hidden**0.5
    values = [tensor.to(dtype) for tensor in (x, h0, c0, w_hh)]

    def run_both_passes():
        x, h0, c0, w_hh = inputs = [tensor.detach().requires_grad_() for tensor in values]
        outputs = lstm(x, h0, c0, None, w_hh)
        gradients = torch.autograd.grad(outputs, inputs, values[:3])
        return torch.cat([tensor.detach().flatten() for tensor in (*outputs, *gradients)]).view(torch.int16)

    return run_both_passes


@pytest.mark.parametrize("case", CASES, ids=str)
def test_repeated_calls_are_bitwise_identical(case):
    call = make_training_call(*case)
    expected = call()
    assert not torch.stack([(call() != expected).any() for _ in range(1000)]).any()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_concurrent_streams_and_graph_are_bitwise_identical(case):
    calls, graph = [make_training_call(*case) for _ in range(2)], torch.cuda.CUDAGraph()
    expected, streams = [call() for call in calls], [torch.cuda.Stream() for _ in range(3)]
    with torch.cuda.graph(graph):
        graph_output = calls[0]()
    torch.cuda.synchronize()
    mismatches = []
    for _ in range(5):
        # Delay the streams, so that all of them have queued work when they start.
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(30_000_000)
        for _ in range(5):
            for stream, call, bits in zip(
                streams, [*calls, graph.replay], [*expected, expected[0]], strict=True
            ):
                with torch.cuda.stream(stream):
                    actual = call()
                    mismatches.append(((graph_output if actual is None else actual) != bits).any())
        torch.cuda.synchronize()
    assert not torch.stack(mismatches).any()


def test_concurrent_process_does_not_change_results():
    load_script = (
        "import torch\n"
        "a = torch.randn(4096, 4096, device='cuda')\n"
        "print(flush=True)\n"
        "for _ in range(5000): (a @ a)[0, 0].item()"
    )
    calls = [make_training_call(*case) for case in CASES]
    expected = [call() for call in calls]
    with subprocess.Popen([sys.executable, "-c", load_script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        matches = [
            torch.equal(call(), bits) for _ in range(20) for call, bits in zip(calls, expected, strict=True)
        ]
        assert process.poll() is None
        process.kill()
    assert all(matches)


def test_oversized_cooperative_grid_falls_back_to_per_step_launches(monkeypatch):
    properties = torch.cuda.get_device_properties(0)
    overstated = (8 * properties.multi_processor_count, properties.shared_memory_per_block_optin)
    monkeypatch.setattr(
        "opstudy.kernels.ops.lstm.tiling.get_sm_count_and_shared_bytes", lambda device: overstated
    )
    assert_rows_pass("lstm", "float16", {"batch": 515, "steps": 3, "hidden": 2000, "input_mode": "skip"})


def test_batch_beyond_grid_y_limit_matches_two_halves():
    batch, generator = 64 * 65_535 + 2, torch.Generator(DEVICE).manual_seed(0)
    x, w_hh = (
        torch.randn(shape, generator=generator, device=DEVICE, dtype=torch.float16)
        for shape in ((1, batch, 16), (64, 16))
    )

    def compute_y_and_dx(x):
        x = x.detach().requires_grad_()
        y = lstm(x, x[0].detach(), x[0].detach(), None, w_hh)[0]
        return torch.cat([y.detach(), *torch.autograd.grad(y, x, x.detach())])

    expected = torch.cat([compute_y_and_dx(half) for half in x.chunk(2, dim=1)], dim=1)
    torch.testing.assert_close(compute_y_and_dx(x), expected)
