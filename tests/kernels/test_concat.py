"""The concat and split kernels, on a GPU or in Triton's interpreter."""

import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import opstudy

pytest.importorskip("triton")
from opstudy.kernels.launch import Launch
from opstudy.kernels.ops.concat import linear_copy, plan, strided_copy, word_gather
from opstudy.kernels.ops.concat.functional import concat, split
from opstudy.kernels.ops.concat.layouts import get_shape_and_strides

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYOUTS = st.sampled_from(["nchw", "nhwc", "nChw8c", "nChw16c"])


@pytest.fixture
def large_tensor_plans(monkeypatch):
    """Plan small tensors like large ones, which the interpreter would take minutes to copy."""
    monkeypatch.setattr(strided_copy, "MIN_SPECIALIZED_NUMEL", 1)
    monkeypatch.setattr(linear_copy, "MAX_LATENCY_BOUND_UNITS", 0)
    plan.select_copy.cache_clear()
    yield
    plan.select_copy.cache_clear()


def assert_case_passes(case, dtype):
    results = opstudy.study("concat", dtype, cases=[case], runners=["triton"], device=DEVICE, timed=False)
    assert list(results.frame.status) == ["pass", "pass"], results.frame.detail.tolist()


@st.composite
def draw_case(draw):
    shape = [draw(st.integers(1, max_size)) for max_size in (2, 20, 3, 4)]
    axis = draw(st.sampled_from([1, 0, 2, 3]))
    sizes = draw(st.lists(st.integers(0, 20 if axis == 1 else 3), min_size=1, max_size=3))
    return {
        "shapes": [[*shape[:axis], size, *shape[axis + 1 :]] for size in sizes],
        "axis": axis,
        "layouts": [draw(LAYOUTS) for _ in sizes],
        "out_layout": draw(LAYOUTS),
        "view": draw(st.sampled_from(["dense", "offset", "strided", "transposed", "padded"])),
    }


@pytest.mark.slow
@settings(max_examples=12)
@given(draw_case(), st.sampled_from(["int8", "float16", "float32"]))
def test_random_layouts_and_strides_match_reference(case, dtype):
    assert_case_passes(case, dtype)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param({"shapes": ["3x48", "3x1600"]}, id="linear vectors"),
        pytest.param({"shapes": ["2x4", "2x20012", "2x4100"]}, id="linear long rows", marks=pytest.mark.slow),
        pytest.param({"shapes": ["3x48", "3x1600"], "view": "transposed"}, id="strided"),
        pytest.param({"shapes": ["3x48*33"]}, id="vectors", marks=pytest.mark.slow),
        pytest.param({"shapes": ["2x1025", "2x28195", "2x3"]}, id="shifted", marks=pytest.mark.slow),
        pytest.param({"shapes": ["2x301", "2x8195", "2x3"]}, id="shifted by single warps"),
        pytest.param(
            {"shapes": ["2x29x9x9", "2x3x9x9"], "layouts": "nChw16c"}, id="aligned and misaligned ranges"
        ),
        pytest.param({"shapes": ["2x16x4x20"] * 2, "layouts": ["nchw", "nhwc"]}, id="transposed vectors"),
        pytest.param({"shapes": ["2x5x3x3", "2x9x3x3"], "out_layout": "nChw8c"}, id="transposed and padded"),
        pytest.param(
            {"shapes": ["2071x21", "2071x0", "2071x1", "2071x12"]}, id="word gather", marks=pytest.mark.slow
        ),
        pytest.param(
            {"shapes": ["43x6x7x7", "43x2x7x7*5", "43x4x7x7"], "layouts": "nhwc"},
            id="word gather of even widths",
            marks=pytest.mark.slow,
        ),
        pytest.param({"shapes": ["1100x3", "1100x1", "1100x2"]}, id="interleaved"),
    ],
)
def test_large_tensor_kernel_matches_reference(large_tensor_plans, case, dtype):
    assert_case_passes(case, dtype)


@pytest.mark.slow
def test_word_gather_chunks_grow_to_fit_grid_limits(large_tensor_plans, monkeypatch):
    monkeypatch.setattr(word_gather, "MAX_GRID", (2**31 - 1, 3, 1))
    with patch.object(word_gather, "Launch", wraps=Launch) as launch:
        assert_case_passes({"shapes": ["1031x14", "1031x3"]}, "float16")
    assert {call.args[1][1] for call in launch.call_args_list} == {3}


def test_64_bit_table_matches_reference(large_tensor_plans, monkeypatch):
    monkeypatch.setattr(strided_copy, "get_offset_bound", lambda region: 2**31)
    assert_case_passes(
        {"shapes": ["2x3x21x21", "2x2x21x21", "2x1x21x21"], "layouts": ["nchw", "nhwc", "nchw"]}, "int8"
    )


@pytest.mark.slow
def test_more_sources_than_fit_in_kernel_arguments():
    sizes = [int(index % 10 == 9) for index in range(460)]
    y = concat([torch.full((size,), index, device=DEVICE) for index, size in enumerate(sizes)])
    assert y.tolist() == list(range(9, 460, 10))
    assert torch.equal(torch.cat(split(y, sizes)), y)


@pytest.mark.gpu
def test_cuda_graph_retains_uploaded_addresses():
    sources = [torch.zeros(2, 3, device=DEVICE) for _ in range(1000)]
    concat(sources, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = concat(sources, 1)
    concat(sources[::-1], 1)
    sources[-1].fill_(1)
    graph.replay()
    assert torch.equal(y, torch.cat(sources, 1))


def test_concat_and_split_gradients():
    sources = [torch.randn(2, width, device=DEVICE, requires_grad=True) for width in (3, 2)]
    first, _ = split(concat(sources, -1), [4, 1], -1)
    first.sum().backward()
    assert sources[0].grad.tolist() == [[1, 1, 1]] * 2
    assert sources[1].grad.tolist() == [[1, 0]] * 2


def test_second_derivative_matches_pytorch():
    def compute_second_derivative(concat, split):
        x = torch.arange(6.0, device=DEVICE).view(2, 3).requires_grad_()
        first, second = split(concat([x, x**2], 1), [4, 2], 1)
        (dx,) = torch.autograd.grad(first.pow(3).sum() + second.pow(2).sum(), x, create_graph=True)
        return torch.autograd.grad(dx.sum(), x)[0]

    actual, expected = (
        compute_second_derivative(*ops) for ops in [(concat, split), (torch.cat, torch.split)]
    )
    torch.testing.assert_close(actual, expected)


# Each operator and PyTorch's equivalent, as a function from a [2, 3] tensor to one tensor.
OPERATORS = [
    pytest.param(lambda x: concat([x + 1, x], 1), lambda x: torch.cat([x + 1, x], 1), id="concat"),
    pytest.param(lambda x: split(x, [1, 2], 1)[1], lambda x: x[:, 1:], id="split"),
]


# make_dual loads decompositions that PyTorch compiles with TorchScript.
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(("operator", "reference"), OPERATORS)
def test_forward_mode_tangents_raise(operator, reference, requires_grad):
    x = torch.randn(2, 3, device=DEVICE, requires_grad=requires_grad)
    with forward_ad.dual_level():
        y = operator(x)
        assert torch.equal(y, reference(x))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            operator(forward_ad.make_dual(x, torch.ones_like(x)))
        if requires_grad:
            with pytest.raises(NotImplementedError, match="forward-mode"):
                torch.autograd.grad(y, x, forward_ad.make_dual(torch.ones_like(y), torch.ones_like(y)))


@pytest.mark.parametrize(("operator", "reference"), OPERATORS)
def test_negated_views_match_pytorch(operator, reference):
    x = torch.randn(2, 3, dtype=torch.complex64, device=DEVICE).conj().imag
    assert x.is_neg() and torch.equal(operator(x), reference(x))
    dy = torch.randn_like(reference(x), dtype=torch.complex64).conj().imag
    x.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(op(x), x, dy) for op in (operator, reference)))


@pytest.mark.parametrize(("operator", "reference"), OPERATORS)
def test_upstream_gradient_without_storage_matches_pytorch(operator, reference):
    x = torch.randn(2, 3, device=DEVICE, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(op(x).sgn().sum(), x) for op in (operator, reference)))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_sequence_arguments_may_be_iterators(requires_grad):
    sources = [torch.randn(1, size, 2, 2, device=DEVICE, requires_grad=requires_grad) for size in (3, 2)]
    y = concat(iter(sources), 1, layouts=iter(["nchw", "nhwc"]), channels=iter([3, 2]))
    assert torch.equal(y, torch.cat(sources, 1)) and y.requires_grad == requires_grad
    parts = split(y, iter([3, 2]), 1, out_layouts=iter(["nchw", "nhwc"]))
    torch.testing.assert_close(list(parts), sources, rtol=0, atol=0)


def test_source_with_broadcast_channel_blocks():
    """Both blocks start at the source's first element, like two parts of a matrix."""
    x = torch.arange(8.0, device=DEVICE).expand(1, 2, 1, 1, 8)
    y = concat([x], 1, layouts="nChw8c", out_layout="nchw", channels=[11])
    assert y.flatten().tolist() == [*range(8), *range(3)]


@st.composite
def draw_large_geometry(draw):
    """Return the logical shapes, axis, layouts and output layout of a concat of up to 2³⁶ elements."""
    sizes = st.sampled_from([1, 1, 2, 3, 7, 32, 67, 512, 4099, 2**16 + 1, 2**20, 2**23 + 1, 2**28 - 1])
    shape = []
    for _ in range(3):
        shape.append(min(draw(sizes), 2**31 // math.prod(shape)))
    shape, axis = draw(st.permutations(shape)), draw(st.sampled_from([1, 3, 0, 2]))
    part_sizes = draw(st.lists(sizes, min_size=1, max_size=5))
    assume(math.prod(shape) * sum(part_sizes) <= 2**36)
    out_layout = draw(LAYOUTS)
    layouts = [draw(LAYOUTS) for _ in part_sizes] if draw(st.booleans()) else [out_layout] * len(part_sizes)
    shapes = [(*shape[:axis], size, *shape[axis:]) for size in part_sizes]
    assume(sum(math.prod(get_shape_and_strides(shape, "nChw16c")[0]) for shape in shapes) <= 2**36)
    return shapes, axis, layouts, out_layout


def assert_grids_fit_cuda_limits(shapes, axis, layouts, out_layout, dtype):
    sources = [
        torch.empty_strided(*get_shape_and_strides(shape, layout), dtype=dtype, device="meta")
        for shape, layout in zip(shapes, layouts, strict=True)
    ]
    channels, sizes = [shape[1] for shape in shapes], [shape[axis] for shape in shapes]
    out_channels = sum(channels) if axis == 1 else channels[0]
    with patch.object(Launch, "__call__", autospec=True) as launch:
        y = concat(sources, axis, layouts=layouts, out_layout=out_layout, channels=channels)
        split(y, sizes, axis, layout=out_layout, out_layouts=layouts, channels=out_channels)
    assert launch.call_count == 2
    for call in launch.call_args_list:
        grid = call.args[0].grid
        assert 0 < math.prod(grid) < 2**31 and max(grid[1:]) <= 65_535


@settings(max_examples=100)
@given(draw_large_geometry(), st.sampled_from([torch.int8, torch.float16, torch.float32]))
@example(([(32, 64, 512, 512), (32, 3, 512, 512)], 1, ["nhwc"] * 2, "nhwc"), torch.float16)
def test_grids_of_large_tensors_fit_cuda_limits(geometry, dtype):
    assert_grids_fit_cuda_limits(*geometry, dtype)


@settings(max_examples=100)
@given(
    st.lists(st.integers(1, 150), min_size=2, max_size=6),
    st.sampled_from([2**28, 2**29, 2**30, 3 * 2**29, 2**31, 2**32]),
    st.sampled_from([torch.int8, torch.float16, torch.float32]),
)
def test_grids_of_thin_matrices_fit_cuda_limits(widths, byte_count, dtype):
    row_count = byte_count // (sum(widths) * dtype.itemsize)
    shapes = [(row_count, width) for width in widths]
    assert_grids_fit_cuda_limits(shapes, 1, ["nchw"] * len(widths), "nchw", dtype)


@pytest.mark.gpu
def test_channels_last_images_with_millions_of_pixels():
    """With the default rows per chunk, these shapes would need a grid y of 65,537."""
    sources = [
        torch.randn(32, 512, 512, channels, dtype=torch.float16, device=DEVICE).permute(0, 3, 1, 2)
        for channels in (64, 3)
    ]
    y = concat(sources, 1, layouts="nhwc")
    assert torch.equal(y, torch.cat(sources, 1))
    assert all(map(torch.equal, split(y, [64, 3], 1, layout="nhwc"), sources))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: concat([]), "at least one"),
        (lambda x: concat([x, x.half()]), "one dtype and device; got torch.float16"),
        (lambda x: concat([x, x.T]), "may differ on axis 0 only"),
        (lambda x: concat([x], 2), "no axis 2"),
        (lambda x: concat([x], layouts="nhwc"), "four axes"),
        (lambda x: concat([x], layouts="nChw8c"), "not that of an nChw8c tensor"),
        (lambda x: concat([x], channels=[1, 2]), "an entry for each"),
        (lambda x: concat([x, x[0]], 1), "may differ on axis 1 only"),
        (lambda x: concat([x[0, 0]]), "no axis 0"),
        (lambda x: concat([x], 0.5), "no axis 0.5"),
        (lambda x: concat([x], out_layout="chwn"), "unknown layout 'chwn'"),
        (lambda x: concat([x.new_zeros(1, 2, 1, 1, 8)], layouts="nChw8c", channels=[8]), "of 8 channels"),
        (lambda x: concat([x.new_zeros(1, 0, 1, 1, 8)], layouts="nChw8c", channels=[-1]), "of -1 channels"),
        (lambda x: concat([x.to(torch.complex64)]), "not supported"),
        (lambda x: concat([x], channels=iter([])), "an entry for each"),
        (lambda x: split(x, [2], out_layouts=[]), "got 0"),
        (lambda x: split(x, [2], 2), "no axis 2"),
        (lambda x: split(x, [0.5, 1.5]), "must be integers"),
        (lambda x: split(x, [1, 1], out_layouts=["nchw"] * 3), "needs 1 or 2 entries"),
        (lambda x: split(x, [1, 2]), "do not add up"),
        (lambda x: split(x, [3, -1]), "greater than or equal to 0"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 3, device=DEVICE))
