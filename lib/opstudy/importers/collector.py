"""Accumulation of call counts and remarks while a log is parsed or a model is traced."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from opstudy.core.case import Case
from opstudy.core.dtypes import DTYPE_ALIASES
from opstudy.core.errors import UsageError
from opstudy.importers.call import Call, UnsupportedCallError
from opstudy.importers.imported_suite import ImportedSuite, Remark

# About the number of cases that fit in a params file.
MAX_DISTINCT_CASES = 5_000
# Maps (op, reason) to the number of calls at each location.
RemarkCounts = defaultdict[tuple[str, str], Counter[str]]


class Collector:
    def __init__(self) -> None:
        # Indexed by (family, case), dtype and record type.
        self._call_counts: defaultdict[tuple[str, Case], defaultdict[str, Counter[Hashable]]]
        self._call_counts = defaultdict(lambda: defaultdict(Counter))
        self._left_out: RemarkCounts = defaultdict(Counter)
        self._changed: RemarkCounts = defaultdict(Counter)

    def add_calls(self, op: str, location: str, calls: Sequence[Call], record_type: Hashable = None) -> None:
        """Count `calls`. A log repeats a call per `record_type`, such as forward and backward."""
        for call in calls:
            self._call_counts[call.family, call.case][call.dtype][record_type] += call.count
        for change in dict.fromkeys(change for call in calls for change in call.changes):
            self._changed[op, change][location] += 1
        self._check_limit(location)

    def add_unsupported(self, op: str, location: str, reason: object) -> None:
        self._left_out[op[:40], str(reason)[:200]][location] += 1
        self._check_limit(location)

    @contextmanager
    def catch_unsupported(self, op: str, location: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedCallError as error:
            self.add_unsupported(op, location, error)

    def build_suite(self, name: str, source: str) -> ImportedSuite:
        cases: dict[str, list[Case]] = {}
        seen_dtypes: dict[str, set[str]] = {}
        for (family, case), counts_by_dtype in self._call_counts.items():
            call_count = sum(max(counts.values()) for counts in counts_by_dtype.values())
            cases.setdefault(family, []).append(case.copy_with(calls=call_count))
            seen_dtypes.setdefault(family, set()).update(counts_by_dtype)
        dtypes = {family: sorted(seen, key=list(DTYPE_ALIASES).index) for family, seen in seen_dtypes.items()}
        return ImportedSuite(name, source, cases, dtypes, *map(list_remarks, (self._left_out, self._changed)))

    def _check_limit(self, location: str) -> None:
        if len(self._call_counts) + len(self._left_out) > MAX_DISTINCT_CASES:
            raise UsageError(
                f"{location}: more than {MAX_DISTINCT_CASES:,} distinct cases, which exceeds the size of a "
                "params file; import it in parts"
            )


def list_remarks(remark_counts: RemarkCounts) -> list[Remark]:
    return [Remark(*key, tuple(counts), counts.total()) for key, counts in remark_counts.items()]
