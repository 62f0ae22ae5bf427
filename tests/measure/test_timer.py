"""The timer's decisions, on a simulated GPU."""

import itertools
from types import SimpleNamespace

import pytest
import torch

import opstudy
from opstudy.measure import event_timer
from opstudy.measure.event_timer import EventTimer, get_flush_bytes
from opstudy.measure.graphs import GraphReplay
from opstudy.measure.timer import collect_samples, time_back_to_back, time_call


class SimulatedTimer(EventTimer):
    """The host and the device each have a clock. An event takes the device `event_us`."""

    def __init__(self, event_us=0):
        self.device, self.host_us, self.device_us, self.log = torch.device("cpu"), 0, 0, []
        self.flush_buffer = SimpleNamespace(sum=lambda: self.log.append("flush"))
        timer = self

        class Event:
            def record(self, stream):
                self.time_us = timer.device_us = max(timer.device_us, timer.host_us) + event_us

            def synchronize(self):
                timer.host_us = self.time_us

            def elapsed_time(self, end):
                return (end.time_us - self.time_us) / 1000

        self.events = [Event(), Event(), Event()]

    def launch(self, host_us, device_us):
        self.host_us += host_us
        self.device_us = max(self.device_us, self.host_us) + device_us


@pytest.fixture(autouse=True)
def stub_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)


@pytest.mark.parametrize(
    ("readings", "call_us", "expected_count"),
    [([2], 10, 5), ([5, 9], 10, 35), ([500, 900], 4000, 15), ([9000], 9000, 3)],
)
def test_sample_count(readings, call_us, expected_count):
    assert len(collect_samples(itertools.cycle(readings).__next__, call_us)) == expected_count


@pytest.mark.parametrize(("host_us", "device_us"), [(5, 2), (2, 5), (700, 300), (600, 900), (400, 9000)])
def test_back_to_back_time_is_longer_of_host_and_device(host_us, device_us):
    timer, observed = SimulatedTimer(), []
    call_us = time_back_to_back(
        lambda: timer.launch(host_us, device_us) or "y", timer, host_us + device_us, observed.append
    )
    assert call_us == pytest.approx(max(host_us, device_us))
    assert observed == ["y"]


def test_calibration_finds_event_overhead_and_resets_persisting_lines_before_each_flush(monkeypatch):
    timer = SimulatedTimer(event_us=3)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: timer.launch(0, 1 + cycles / 2000))
    monkeypatch.setattr(event_timer, "capture_graph", lambda call, device: call)
    monkeypatch.setattr(event_timer, "reset_persisting_l2", lambda: timer.log.append("reset"))
    assert timer.overhead_us == pytest.approx(3)
    assert set(zip(timer.log[::2], timer.log[1::2], strict=True)) == {("reset", "flush")}


@pytest.mark.parametrize(("hip", "l2_mib", "expected_mib"), [(None, 50, 100), ("6.4", 4, 512)])
def test_flush_covers_last_level_cache(monkeypatch, hip, l2_mib, expected_mib):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=l2_mib << 20)
    )
    assert get_flush_bytes(torch.device("cuda")) == expected_mib << 20


@pytest.mark.parametrize(
    ("use_graph", "method", "kernel_count"), [(True, "events, graph", 2), (False, "events, no graph", None)]
)
def test_gpu_timing_separates_device_time_from_call_time(monkeypatch, use_graph, method, kernel_count):
    timer, observed = SimulatedTimer(event_us=3), []
    timer.overhead_us = 3

    def call():
        timer.launch(20, 2)
        timer.launch(20, 5)
        return "eager output"

    def synchronize(device):
        timer.host_us = max(timer.host_us, timer.device_us)

    replay = GraphReplay(SimpleNamespace(replay=lambda: timer.launch(5, 7)), "graph output")
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: timer.launch(0, cycles / 2000))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(event_timer, "reset_persisting_l2", lambda: None)
    monkeypatch.setattr(event_timer, "synchronize", synchronize)
    replacements = {
        "synchronize": synchronize,
        "time": SimpleNamespace(perf_counter=lambda: timer.host_us / 1e6),
        "get_event_timer": lambda device: timer,
        "get_allocated_bytes": lambda device: {"current": 100, "peak": 164},
        "capture_graph": lambda call, device: replay,
        "count_graph_nodes": lambda graph: 2,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(f"opstudy.measure.timer.{name}", replacement)
    timing, timed_call = time_call(call, torch.device("cuda"), use_graph, observed.append)
    assert (timing.device_us, timing.call_us) == pytest.approx((7, 40))
    assert (timing.method, timing.kernels, timing.peak_bytes) == (method, kernel_count, 64)
    assert timed_call is (replay if use_graph else call)
    assert observed[-1] == ("graph output" if use_graph else "eager output")


def test_study_leaves_the_callers_profiler_intact():
    case = {"shapes": ["2x3", "2x4"]}
    with torch.profiler.profile(acc_events=True) as profile:
        torch.ones(1).erfinv()
        results = opstudy.study("concat", cases=[case], runners=["torch"], phases="forward")
        torch.ones(1).digamma()
    assert results.passed
    assert results.rows[0]["device_us"] > 0
    assert {"aten::erfinv", "aten::digamma"} <= {
        event.name() for event in profile.profiler.kineto_results.events()
    }
