"""Checks that need a GPU: graphs, streams, the timer and a lost context."""

import itertools
import subprocess
import sys

import pytest
import torch

import opstudy
from opstudy.families import FAMILY_NAMES, get_family

pytestmark = pytest.mark.gpu
CASE = {"shapes": [[64, 1000], [64, 24]]}


def get_forward_row(runner, case=CASE, **options):
    return opstudy.study(
        "concat", cases=[case], runners=[runner], device="cuda", phases="forward", **options
    ).rows[0]


@pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk")
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_built_in_runners_pass_and_are_timed_on_the_device(family):
    results = opstudy.study(family, get_family(family).dtypes[-1], device="cuda")
    assert results.passed, results.failures.detail.tolist()
    passed = results.frame[results.frame.status == "pass"]
    assert passed.method.str.contains("graph").all()
    assert (passed.kernels[passed.method == "events, graph"] > 0).all()


def test_stray_writes_of_pytorch_split_fail_no_other_runner(tmp_path):
    arguments = "run concat --dtype int8 --suite edge --out out"
    subprocess.run([sys.executable, "-m", "opstudy", *arguments.split()], cwd=tmp_path, timeout=500)
    assert set(opstudy.load(tmp_path / "out").failures.runner) <= {"torch"}


def test_graph_that_ignores_its_inputs_fails():
    def use_copies_when_captured(case, t, copies=[]):  # noqa: B006
        if not torch.cuda.is_current_stream_capturing():
            copies[:] = [source.clone() for source in t.sources]
        return torch.cat(copies, 1)

    row = get_forward_row(use_copies_when_captured)
    assert (row["status"], row["method"]) == ("fail", "events, graph")
    assert "wrong after timing" in row["detail"]


@pytest.mark.parametrize("synchronize", [lambda t: t.y[0, 0].item(), lambda t: torch.cuda.synchronize()])
def test_synchronizing_runner_is_timed_without_a_graph(synchronize):
    def synchronize_and_concat(case, t):
        synchronize(t)
        return torch.cat(t.sources, 1)

    row = get_forward_row(synchronize_and_concat)
    assert (row["status"], row["method"]) == ("pass", "events, no graph"), row["detail"]
    assert get_forward_row("torch")["method"] == "events, graph"
    assert torch.randn(9, device="cuda").isfinite().all()


def test_work_left_on_another_stream_fails():
    side = torch.cuda.Stream()

    def concat_on_side_stream(case, t):
        y = torch.empty_like(t.y)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            torch.cat([source.detach() for source in t.sources], 1, out=y)
        return y

    row = get_forward_row(concat_on_side_stream)
    assert row["status"] == "fail"
    assert "unfinished work" in row["detail"]


@pytest.mark.parametrize("row_count", [2, 9000])
@pytest.mark.parametrize("call_index", [0, 1, 2])
def test_side_effect_of_any_single_call_is_named(row_count, call_index):
    def get_detail(offset):
        calls = itertools.count()

        def write_at_offset(case, t):
            y, source = torch.cat(t.sources, 1), t.sources[1].data
            if next(calls) == call_index:
                source.as_strided((1,), (1,), source.storage_offset() + offset).add_(1)
            return y

        return get_forward_row(write_at_offset, {"shapes": [[row_count, 9], [row_count, 8]]}, timed=False)[
            "detail"
        ]

    assert get_detail(0) == "input changed: the runner wrote to sources[1]"
    assert get_detail(-1).startswith("stray write: memory just outside sources[1]")


def test_unwritten_output_is_named():
    def copy_first_source(case, t):
        y = torch.empty_like(t.y)
        y[:, :1000] = t.sources[0]
        return y

    assert "left unwritten, from column 1000 on" in get_forward_row(copy_first_source, timed=False)["detail"]


def test_out_of_device_memory_affects_only_its_row():
    row = get_forward_row(lambda case, t: torch.empty(2**42, device="cuda"), timed=False)
    assert row["status"] == "error"
    assert "out of memory" in row["detail"]
    assert get_forward_row("torch", timed=False)["status"] == "pass"


def test_lost_context_affects_only_its_row(tmp_path):
    (tmp_path / "invalid_index.py").write_text(
        "import torch\n"
        "def invalid_index(case, t):\n"
        "    if case.axis == -1 and not t.sources[0].requires_grad:\n"
        "        t.y.flatten()[torch.tensor([10**9], device='cuda')]\n"
        "    return torch.cat(t.sources, case.axis)\n"
    )
    arguments = (
        "run concat --dtype fp32 --case 5x7* --runner invalid_index.py:invalid_index --runner torch --out out"
    )
    process = subprocess.run([sys.executable, "-m", "opstudy", *arguments.split()], cwd=tmp_path, timeout=500)
    assert process.returncode == 1
    frame = opstudy.load(tmp_path / "out").frame
    assert frame.status.tolist() == ["crash", "pass", "pass", "pass"]
    assert "lost" in frame.detail[0]


def test_output_cached_by_value_fails():
    cache = {}

    def look_up(case, t):
        if (key := t.sources[0].sum().item()) not in cache:
            torch.cuda._sleep(200_000)
            cache[key] = torch.cat(t.sources, 1)
        return cache[key]

    assert "remembered result" in get_forward_row(look_up)["detail"]


def test_zeros_on_every_fifth_timed_call_fail():
    setup_indices = itertools.count()

    @opstudy.prepared
    def set_up(case, t, phase):
        is_timing, call_indices = next(setup_indices) > 0, itertools.count(1)
        return lambda: torch.cat(t.sources, 1) * (not is_timing or next(call_indices) % 5 != 0)

    assert "during timing" in get_forward_row(set_up)["detail"]


def test_study_inside_a_profiler_leaves_its_device_trace_intact():
    with torch.profiler.profile(acc_events=True) as profile:
        torch.ones(1, device="cuda").erfinv()
        row = get_forward_row("torch")
        torch.ones(1, device="cuda").digamma()
        torch.cuda.synchronize()
    assert (row["status"], row["method"]) == ("pass", "events, graph")
    events = profile.profiler.kineto_results.events()
    kernels = " ".join(
        event.name() for event in events if event.device_type() == torch.autograd.DeviceType.CUDA
    )
    assert "erfinv" in kernels
    assert "digamma" in kernels


def test_timer_never_starts_the_profiler(monkeypatch):
    monkeypatch.setattr(torch.autograd.profiler.profile, "__enter__", pytest.fail)
    row = get_forward_row(lambda case, t: torch.cat(t.sources, 1).neg().neg())
    assert (row["status"], row["kernels"]) == ("pass", 3)
