"""The journal's file."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from opstudy.core.files import hash_file
from opstudy.core.rows import CheckResult, ErrorMap, RowKey, RowResult, TimingResult
from opstudy.engine.journal import Journal, Record, Step

RESULT = RowResult(
    CheckResult("fail", "y is wrong", 2.5, error_map=ErrorMap("y", [1, 1], "row", "column", [[9.0]])),
    TimingResult(device_us=1.5, call_us=2.5, spread=0.1, samples=5, method="wall clock"),
)


def make_step(case_index):
    return Step("check", RowKey("quick", case_index, "forward", "torch"))


@given(suite=st.text(), runner=st.text(), detail=st.text(st.characters()))
def test_any_names_round_trip(tmp_path_factory, suite, runner, detail):
    path = tmp_path_factory.mktemp("journal") / "journal"
    step, result = Step("time", RowKey(suite, 0, "train", runner)), RowResult(CheckResult("error", detail))
    Journal(path).append(Record(finished=(step, result)))
    assert Journal(path).results == {step: result}


def test_incomplete_line_is_discarded(tmp_path):
    path = tmp_path / "journal"
    Journal(path).append(Record(finished=(make_step(0), RESULT)))
    path.write_bytes(path.read_bytes() + path.read_bytes()[:20])
    Journal(path).append(Record(finished=(make_step(1), RESULT)))
    assert Journal(path).results == {make_step(0): RESULT, make_step(1): RESULT}


def test_journal_is_stale_once_a_source_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, journal = tmp_path / "kernel.py", Journal(Path("journal"))
    source.write_text("x = 1")
    journal.append(Record(source_hashes=journal.select_new_sources({source: hash_file(source)})))
    assert not Journal(journal.path).is_stale()
    source.write_text("x = 2")
    assert Journal(journal.path).is_stale()
