"""The pooling kernels, on a GPU or in Triton's interpreter."""

import json
import math
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import opstudy
from opstudy.families.pooling.geometry import Axis

pytest.importorskip("triton")

from opstudy.kernels.launch import Launch
from opstudy.kernels.ops.pooling import dispatch, functional, pooling_pass, ptx, tile_kernel, tile_pass
from opstudy.kernels.ops.pooling.axis import PoolingAxis
from opstudy.kernels.ops.pooling.functional import avg_pool2d, max_pool2d, plan_passes
from tests.kernels.emulated_ptx import emulate_ptx

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODES = ("max", "avg", "avg_inclusive")
# Triton's interpreter converts a run-time loop bound from a one-element array.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Conversion of an array with ndim > 0:DeprecationWarning:triton"
)


@contextmanager
def override_constants(**values):
    """Patch each constant in every planning module that has it."""
    with ExitStack() as patches:
        for name, value in values.items():
            modules = [module for module in (dispatch, tile_pass) if hasattr(module, name)]
            assert modules, f"no planning module has {name}"
            for module in modules:
                patches.enter_context(patch.object(module, name, value))
        yield


@contextmanager
def force_size_class(size_class):
    """Plan every tensor as one of `size_class`. The interpreter would take minutes for a real large one."""
    medium_numel, large_numel = {"small": (math.inf, math.inf), "medium": (0, math.inf), "large": (0, 0)}[
        size_class
    ]
    plan_passes.cache_clear()
    with override_constants(MEDIUM_NUMEL=medium_numel, LARGE_NUMEL=large_numel):
        yield
    plan_passes.cache_clear()


def assert_case_passes(case, dtype="float32", size_class="small", block_size=512, uses_ptx=True):
    """Check both phases. The interpreter's time is per program, so by default it gets large blocks."""
    if DEVICE == "cuda":
        block_size, emulation = dispatch.BLOCK_SIZE, nullcontext()
    else:
        emulation = emulate_ptx() if uses_ptx else nullcontext()
    with force_size_class(size_class), override_constants(BLOCK_SIZE=block_size), emulation:
        results = opstudy.study(
            "pooling", dtype, cases=[case], runners=["triton"], device=DEVICE, timed=False
        )
    assert list(results.frame.status) == ["pass", "pass"], results.frame.detail.tolist()


@st.composite
def draw_axis(draw):
    window, stride = draw(st.sampled_from([1, 2, 2, 3, 3, 4])), draw(st.sampled_from([1, 1, 2, 2, 3]))
    padding, dilation = draw(st.integers(0, 2)), draw(st.sampled_from([1] * 7 + [2]))
    size = max(dilation * (window - 1) + 1 - 2 * padding, 1) + draw(st.integers(0, 7))
    return size, window, stride, padding, dilation


@st.composite
def draw_case(draw):
    sizes, *geometry = zip(draw(draw_axis()), draw(draw_axis()), strict=True)
    choices = {
        "mode": ("max", *MODES),
        "ceil_mode": (False, True),
        "layout": ("nchw", "nhwc"),
        "data": ("normal", "ties", "infinite", "nan"),
        "view": ("dense", "dense", "offset", "strided", "transposed", "padded"),
    }
    return {
        "shape": (draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 4])), *sizes),
        **dict(zip(("window", "stride", "padding", "dilation"), geometry, strict=True)),
        **{name: draw(st.sampled_from(values)) for name, values in choices.items()},
    }


@pytest.mark.slow
@seed(0)
@settings(max_examples=10)
@given(draw_case(), st.sampled_from(["float32", "float16"]), st.sampled_from(["small", "large"]))
def test_random_geometry_matches_reference(case, dtype, size_class):
    assert_case_passes(case, dtype, size_class)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize(("stride", "padding"), [(1, 1), (2, 0), (2, 1)])
def test_vectorized_column_accesses(mode, stride, padding):
    case = {"shape": "1x2x4x8", "mode": mode, "window": 3, "stride": stride, "padding": padding}
    assert_case_passes(case | {"data": "infinite"}, size_class="large", uses_ptx=False)


@pytest.mark.parametrize(("mode", "window", "padding"), [("max", 2, 0), ("avg", 3, 1)])
def test_few_channels_with_height_not_divisible_by_tile(mode, window, padding):
    case = {"shape": "2x4x7x3", "layout": "nhwc", "mode": mode, "window": window, "padding": padding}
    assert_case_passes(case | {"stride": 1}, "float32", "large")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "layout", "mode", "stride", "padding", "dtype"),
    [
        ("1x7x5x11", "nchw", "max", 1, 1, "float16"),
        ("1x7x5x11", "nchw", "max", 2, 0, "float32"),
        ("1x7x5x11", "nchw", "avg", 2, 1, "float16"),
        ("2x3x3x7", "nhwc", "max", 1, 1, "float32"),
        ("3x12x4x5", "nhwc", "avg", 2, 1, "float32"),
        ("1x1x3x143", "nchw", "avg", 1, 0, "float16"),
        ("1x15x5x7", "nhwc", "max", 2, 1, "float16"),
        ("2x15x2x11", "nhwc", "max", 1, 1, "float32"),
    ],
)
def test_staged_stores_span_planes_or_row_segments(shape, layout, mode, stride, padding, dtype):
    case = {"shape": shape, "layout": layout, "mode": mode, "window": 3, "stride": stride, "padding": padding}
    with (
        patch.object(tile_kernel, "store_tile_staged", wraps=tile_kernel.store_tile_staged)
        if DEVICE == "cpu"
        else nullcontext() as spy
    ):
        assert_case_passes(case, dtype, "large", block_size=32)
    assert spy is None or spy.called


@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter shows what is prefetched")
@pytest.mark.parametrize("is_contiguous", [True, False])
def test_prefetch_needs_contiguous_input_and_stays_in_bounds(is_contiguous):
    x = torch.randn(1, 20, 2, 7) if is_contiguous else torch.randn(1, 1, 2, 7).expand(1, 20, 2, 7)
    end_offsets = []

    def record_prefetch(ptr, numel, mask):
        if mask.handle.data.item():
            end_offsets.append(ptr.handle.data.item() + 4 * numel.handle.data.item() - x.data_ptr())

    with (
        force_size_class("large"),
        override_constants(BLOCK_SIZE=32, PREFETCH_DISTANCE_BYTES=400),
        emulate_ptx(),
        patch.object(ptx, "prefetch_l2", record_prefetch),
    ):
        avg_pool2d(x, 3, 1, 1)
    assert bool(end_offsets) == is_contiguous
    assert all(0 < end <= x.nbytes for end in end_offsets)


@pytest.mark.parametrize(
    ("window", "stride"), [("1x2", 2), ("2x1", "1x2"), (1, 3), (2, 3), ("9x1", 2), ("2x9", 3), (5, 1)]
)
def test_small_window_on_small_tensor_takes_one_launch(window, stride):
    fields = {"shape": "1x2x11x10", "mode": "max", "window": window, "stride": stride, "data": "ties"}
    with patch.object(pooling_pass, "prepare_launch", wraps=pooling_pass.prepare_launch) as spy:
        assert_case_passes(fields, "float16")
    passes = {(type(call.args[0]), call.args[0].dtypes) for call in spy.call_args_list}
    assert passes == {(dispatch.LoopPass, (torch.float16, torch.float16))}


@pytest.mark.slow
@pytest.mark.parametrize("data", ["ties", "infinite", "nan"])
def test_packed_maxima_select_correct_argmax(data):
    case = {"shape": "1x2x3x8", "mode": "max", "window": [3, 5], "stride": 1, "padding": [1, 2], "data": data}
    assert_case_passes(case, "float16", "large")


def test_window_of_only_padding_propagates_no_gradient():
    assert_case_passes({"shape": "1x8x4x4", "mode": "max", "window": 3, "stride": 2, "padding": [0, 5]})


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            {"shape": "1x2x12x13", "mode": "max", "window": 11, "stride": 1, "padding": 2, "data": "ties"},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"shape": "1x2x12x13", "mode": "avg", "window": 11, "stride": 1, "padding": 2},
            marks=pytest.mark.slow,
        ),
        {"shape": "2x37x7x7", "mode": "avg", "window": 7},
        {"shape": "1x16x4x5", "mode": "max", "window": 3, "stride": 2, "padding": 1, "layout": "nhwc"},
        pytest.param(
            {"shape": "1x2x6x7", "mode": "avg", "window": 5, "stride": 1, "padding": 2, "layout": "nhwc"},
            marks=pytest.mark.slow,
        ),
        {"shape": "1x2x4x8", "mode": "max", "window": 2},
        {"shape": "0x3x4x4", "mode": "max", "window": 2},
        pytest.param(
            {"shape": "1x2x3x44", "mode": "max", "window": "2x41", "stride": 1, "padding": 1, "data": "ties"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=[
        "wide max",
        "wide average",
        "global average",
        "channel vectors",
        "square tiles",
        "single rows",
        "empty",
        "too wide to unroll",
    ],
)
def test_kernel_variant_matches_reference(case):
    assert_case_passes(case, "float16", "large")


@pytest.mark.slow
@pytest.mark.parametrize("size_class", ["small", "medium"])
@pytest.mark.parametrize(("window", "stride"), [(7, 7), (11, 1)])
def test_float32_average_has_no_bias(size_class, window, stride):
    assert_case_passes(
        {"shape": "1x4x28x28", "mode": "avg", "window": window, "stride": stride}, size_class=size_class
    )


def compile_cases(target, suite, glob):
    script = Path(__file__).with_name("ahead_of_time.py")
    command = [sys.executable, script, target, "pooling", "bfloat16", suite, glob]
    process = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "store"), [("sm_90", "st.global.v4.b32"), ("gfx942", None)])
def test_kernels_for_large_tensors_compile(target, store):
    """On sm_90, this case packs its maxima and stages the stores of its gradient."""
    backward = compile_cases(target, "models", "alexnet*")[-1]
    assert backward["shared"] == 0
    assert store is None or store in backward["accesses"]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    ("glob", "kernel"), [("2x5x13x17-max*", "tile_kernel"), ("1x4x15x15-max*", "loop_kernel")]
)
def test_kernels_for_small_tensors_compile(target, glob, kernel):
    assert {report["kernel"] for report in compile_cases(target, "quick", glob)} == {kernel}


def test_broadcast_upstream_gradient_matches_pytorch():
    x = torch.randn(1, 2, 5, 6, device=DEVICE, requires_grad=True)
    for pools in ((max_pool2d, F.max_pool2d), (avg_pool2d, F.avg_pool2d)):
        gradients = (torch.autograd.grad(pool(x, 3, 2, 1).sum(), x) for pool in pools)
        torch.testing.assert_close(*gradients)


POOLS = [pytest.param(max_pool2d, F.max_pool2d, id="max"), pytest.param(avg_pool2d, F.avg_pool2d, id="avg")]


@pytest.mark.parametrize("pool", [max_pool2d, avg_pool2d])
def test_second_derivative_raises(pool):
    x = torch.randn(1, 1, 4, 4, device=DEVICE, requires_grad=True)
    (dx,) = torch.autograd.grad(pool(x, 2).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="differentiate twice"):
        torch.autograd.grad((dx * x).sum(), x)


@pytest.mark.parametrize(("pool", "reference"), POOLS)
def test_second_derivative_with_constant_upstream_gradient_matches_pytorch(pool, reference):
    def compute_second_derivative(pool):
        (dx,) = torch.autograd.grad(pool(x, 2).sum() + x.pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)

    x = torch.randn(1, 1, 4, 4, device=DEVICE, requires_grad=True)
    torch.testing.assert_close(compute_second_derivative(pool), compute_second_derivative(reference))


# make_dual loads decompositions that PyTorch compiles with TorchScript.
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("pool", [max_pool2d, avg_pool2d])
def test_forward_mode_tangents_raise(pool, requires_grad):
    x = torch.randn(1, 1, 4, 4, device=DEVICE, requires_grad=requires_grad)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        pool(forward_ad.make_dual(x, torch.ones_like(x)), 2)


@pytest.mark.parametrize(("pool", "reference"), POOLS)
def test_negated_views_match_pytorch(pool, reference):
    x, dy = (
        torch.randn(1, 1, size, size, dtype=torch.complex64, device=DEVICE).conj().imag for size in (4, 2)
    )
    assert x.is_neg() and dy.is_neg()
    torch.testing.assert_close(pool(x, 2), reference(x, 2))
    x.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(op(x, 2), x, dy) for op in (pool, reference)))


@st.composite
def draw_large_shape(draw):
    """Return an [N, C, H, W] shape of up to 2³⁶ elements."""
    sizes = st.sampled_from([1, 2, 3, 7, 32, 67, 512, 4099, 2**16 + 1, 2**20, 2**23 + 1, 2**29 - 1])
    shape = []
    for _ in range(4):
        shape.append(min(draw(sizes), 2**36 // math.prod(shape)))
    return draw(st.permutations(shape))


@settings(max_examples=150)
@given(
    shape=draw_large_shape(),
    pool=st.sampled_from([max_pool2d, avg_pool2d]),
    window=st.sampled_from([1, 2, 3, 5, 7, 11, 45, 2**30]),
    stride=st.sampled_from([1, 2, 3, 7]),
    padding=st.integers(0, 1),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    dtype=st.sampled_from([torch.float16, torch.float32]),
    uses_ptx=st.booleans(),
)
def test_grids_of_large_tensors_fit_cuda_limits(
    shape, pool, window, stride, padding, memory_format, dtype, uses_ptx
):
    x = torch.empty(shape, dtype=dtype, device="meta", memory_format=memory_format, requires_grad=True)
    window = (min(window, shape[2]), min(window, shape[3]))
    plan_passes.cache_clear()
    with (
        patch.object(functional, "has_hopper_ptx", return_value=uses_ptx),
        patch.object(Launch, "__call__", autospec=True) as launch,
    ):
        y = pool(x, window, stride, tuple(min(padding, size // 2) for size in window))
        y.backward(torch.empty_like(y))
    assert launch.call_count in (2, 4)
    for call in launch.call_args_list:
        grid = call.args[0].grid
        assert 0 < math.prod(grid) < 2**31 and max(grid[1:]) <= 65_535


@given(draw_axis(), st.booleans())
def test_output_size_matches_reference(axis, ceil_mode):
    for padding in range(6):
        parameters = (*axis[:3], axis[3] + padding, axis[4], ceil_mode)
        actual, expected = PoolingAxis(*parameters), Axis(-1, *parameters)
        assert (actual.output_size, actual.overhang) == (expected.output_size, expected.overhang)


def test_sizes_may_be_lists():
    x = torch.randn(1, 2, 5, 6, device=DEVICE)
    assert torch.equal(max_pool2d(x, [3, 2], [2, 1]), F.max_pool2d(x, [3, 2], [2, 1]))


@pytest.mark.parametrize("pool", [max_pool2d, avg_pool2d])
@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.ones(4, 4), {}, "four dimensions"),
        (torch.ones(1, 0, 4, 4), {}, "may be empty"),
        (torch.ones(1, 1, 4, 4).double(), {}, "not torch.float64"),
        (torch.ones(1, 1, 4, 4), {"window": 5}, "reduce window"),
        (torch.ones(1, 1, 4, 4), {"window": 2.0}, "window must be"),
        (torch.ones(1, 1, 4, 4), {"window": iter([2, 2])}, "window must be"),
        (torch.ones(1, 1, 4, 4), {"stride": 0}, "stride must be"),
        (torch.ones(1, 1, 4, 4), {"padding": -1}, "padding must be"),
        (torch.ones(1, 1, 4, 4), {"padding": 2**30}, "must not exceed"),
        (torch.ones(1, 1, 4, 4), {"dilation": (1, 1, 1)}, "dilation must be"),
    ],
)
def test_invalid_arguments_raise_value_error(pool, x, options, message):
    with pytest.raises(ValueError, match=message):
        pool(x, **{"window": 2} | options)


@pytest.mark.gpu
def test_cuda_graph_replays_on_new_data():
    x = torch.randn(2, 3, 9, 9, device=DEVICE)
    max_pool2d(x, 3, 2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = max_pool2d(x, 3, 2)
    x.normal_()
    graph.replay()
    assert torch.equal(y, F.max_pool2d(x, 3, 2))
