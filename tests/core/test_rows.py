"""The typed parts of a row."""

from dataclasses import fields

import pytest

import opstudy
from opstudy.core.rows import COLUMN_DESCRIPTIONS, TimingResult

GPU_ONLY_COLUMNS = {"kernels", "kernel_us", "peak_bytes", "clock_mhz", "throttled"}


def test_every_timing_field_is_a_column():
    assert {field.name for field in fields(TimingResult)} <= COLUMN_DESCRIPTIONS.keys()


@pytest.mark.parametrize("column", sorted(COLUMN_DESCRIPTIONS.keys() - GPU_ONLY_COLUMNS - {"caveat"}))
def test_timed_row_fills_column(row, column):
    assert row[column] is not None


@pytest.fixture(scope="module")
def row():
    case = {"batch": 2, "input_size": 3, "hidden": 4}
    return opstudy.study("rnn_cell", cases=[case], runners=["torch"], device="cpu").rows[0]
