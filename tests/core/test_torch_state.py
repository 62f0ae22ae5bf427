"""A study's PyTorch settings, and their isolation from each runner and from the caller."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import opstudy
from opstudy.core.torch_state import get_torch_state, preserve_torch_state

CASES = [{"shape": [1, 2, 6, 6], "window": 2, "mode": "avg"}]
BACKENDS = torch.backends
CHANGES = {
    "default dtype": lambda: torch.set_default_dtype(torch.float64),
    "default device": lambda: torch.set_default_device("meta"),
    "grad mode": lambda: torch.set_grad_enabled(False),
    "threads": lambda: torch.set_num_threads(3),
    "denormals": lambda: torch.set_flush_denormal(True),
    "autocast": lambda: torch.set_autocast_enabled("cpu", True),
    "matmul precision": lambda: torch.set_float32_matmul_precision("medium"),
    "legacy matmul flag": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "legacy cuDNN flag": lambda: setattr(BACKENDS.cudnn, "allow_tf32", False),
    "global precision": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "matmul switch": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "RNN switch": lambda: setattr(BACKENDS.cudnn.rnn, "fp32_precision", "ieee"),
    "attention backend": lambda: BACKENDS.cuda.enable_flash_sdp(False),
    "cuDNN benchmark": lambda: setattr(BACKENDS.cudnn, "benchmark", True),
}


@pytest.fixture(autouse=True)
def restore_state():
    with preserve_torch_state():
        yield


def run_study(*runners):
    return opstudy.study("pooling", cases=CASES, runners=runners, device="cpu", timed=False)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_runner_settings_reach_no_other_row_and_not_the_caller(change):
    states = []

    def change_state(case, t):
        y = F.avg_pool2d(t.x, 2)
        change()
        return y

    def record_state(case, t):
        states.append(get_torch_state()[:-1])  # A study hides cuDNN's legacy flag.
        return F.avg_pool2d(t.x, 2)

    expected = get_torch_state()
    run_study(record_state)
    frame = run_study(change_state, record_state).frame
    assert set(frame.status[frame.runner == "record_state"]) == {"pass"}
    assert all(state == states[0] for state in states)
    assert get_torch_state() == expected


@pytest.mark.parametrize("name", [name for name in CHANGES if name != "default device"])
def test_runner_reads_tf32_as_off_and_caller_settings_are_restored(name):
    readings = set()

    def read_flags(case, t):
        with BACKENDS.cudnn.flags(enabled=False):
            y = F.avg_pool2d(t.x, 2)
        legacy_flags = BACKENDS.cudnn.allow_tf32, BACKENDS.cuda.matmul.allow_tf32
        switches = BACKENDS.cuda.matmul.fp32_precision, BACKENDS.cudnn.rnn.fp32_precision
        readings.add((*legacy_flags, *switches, torch.get_float32_matmul_precision()))
        return y

    CHANGES[name]()
    expected = get_torch_state()
    assert run_study(read_flags).passed
    assert readings == {(False, False, "ieee", "ieee", "highest")}
    assert get_torch_state() == expected


def test_setting_from_prepared_setup_lasts_for_its_row():
    readings = set()

    @opstudy.prepared
    def enable_benchmark(case, t, phase):
        BACKENDS.cudnn.benchmark = True
        return lambda: readings.add(BACKENDS.cudnn.benchmark) or F.avg_pool2d(t.x, 2)

    assert opstudy.study("pooling", cases=CASES, runners=[enable_benchmark], device="cpu").passed
    assert (readings, BACKENDS.cudnn.benchmark) == ({True}, False)


def test_runner_autocast_block_clears_its_weight_cache():
    weight = torch.nn.Parameter(torch.empty(4, 3))

    def run_cell(case, t):
        weight.data.copy_(t.w_ih)
        with torch.autocast("cpu", torch.bfloat16):
            return (F.linear(t.x, weight, t.b_ih) + F.linear(t.h, t.w_hh, t.b_hh)).tanh()

    cases = [{"batch": 2, "input_size": 3, "hidden": 4}]
    opstudy.assert_correct(run_cell, "rnn_cell", "bfloat16", cases=cases, phases="forward", device="cpu")


def test_study_preserves_random_state():
    expected = torch.get_rng_state()
    assert run_study(lambda case, t: F.avg_pool2d(t.x, 2) + 0 * torch.rand(())).passed
    assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.slow
def test_study_preserves_inheritance_of_precision_switches():
    script = f"""
import opstudy, torch
def read_inherited():
    torch.backends.fp32_precision = "ieee"
    precision = torch.backends.cudnn.rnn.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    torch.backends.fp32_precision = "none"
    return precision
expected = read_inherited()
opstudy.study("pooling", cases={CASES}, device="cpu", timed=False)
assert read_inherited() == expected
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
