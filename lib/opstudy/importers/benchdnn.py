"""Parser for benchdnn's arguments. Options persist until changed; comma lists form a Cartesian product."""

import itertools
import math
import re
from collections.abc import Sequence

from opstudy.core.errors import UsageError
from opstudy.importers import benchdnn_problems as problems
from opstudy.importers.call import NO_FAMILY, UnsupportedCallError
from opstudy.importers.collector import Collector

MAX_PROBLEMS = 100_000
PARSERS = {"pool": problems.parse_pool, "concat": problems.parse_concat, "rnn": problems.parse_rnn}
OTHER_DRIVERS = (
    "augru binary bnorm brgemm conv deconv eltwise gnorm graph ip lnorm lrn matmul prelu reduction reorder "
    "resampling shuffle softmax sum zeropad"
)
DRIVER_FLAGS = {f"--{driver}" for driver in (*PARSERS, *OTHER_DRIVERS.split())}
DEFAULTS = {
    "pool": {"dir": "FWD_D", "dt": "f32", "cfg": "", "tag": "abx", "alg": "max", "mb": "0"},
    "concat": {"sdt": "f32", "ddt": "", "stag": "abx", "dtag": "undef", "axis": "1"},
    "rnn": {
        "prop": "FWD_I",
        "cfg": "f32",
        "alg": "VANILLA_RNN",
        "direction": "left2right",
        "activation": "RELU",
        "tag": "tnc",
        **dict.fromkeys(("with-peephole", "with-projection", "skip-nonlinear"), "false"),
        **dict.fromkeys(("l", "t", "mb"), "0"),
    },
}
# These options control how benchdnn runs a problem and do not affect the case.
IGNORED_OPTIONS = re.compile(
    r"mode|mode-modifier|engine|verbose|canonical|allow-enum-tags-only|max-ms-per-prb|fix-times-per-prb|"
    r"perf-template|impl|skip-impl|global-impl|global-skip-impl|cold-cache|fast-ref|fast-ref-gpu|mem-check|"
    r"memory-kind|stream-kind|cpu-isa-hints|ctx-init|ctx-exe|attr-scratchpad|start|summary|repeats-per-prb|"
    r"trivial-strides|flags"
)


class BenchdnnParser:
    def __init__(self, collector: Collector) -> None:
        self._driver = ""
        self._collector = collector
        self._options: dict[str, str] = {}
        self._remaining_problem_count = MAX_PROBLEMS

    def start_command(self) -> None:
        self._driver, self._options = "", {}

    def parse_tokens(self, tokens: Sequence[str], location: str, line_type: str) -> None:
        for token in tokens:
            name, _, value = token.removeprefix("--").partition("=")
            if token in DRIVER_FLAGS:
                self._driver = name
            elif token == "--reset":
                self._options = {}
            elif token.startswith("--batch="):
                self._collector.add_unsupported(
                    self._op, location, f"{token} is not opened; import that file's lines"
                )
            elif token.startswith("--"):
                self._options[name] = value
            elif not re.fullmatch(r"-v[0-9]*", token):
                with self._collector.catch_unsupported(self._op, location):
                    self._add_problems(token, location, line_type)

    @property
    def _op(self) -> str:
        return f"--{self._driver}" if self._driver else "benchdnn"

    def _add_problems(self, descriptor: str, location: str, line_type: str) -> None:
        if not self._driver:
            raise UnsupportedCallError("no --pool, --concat or --rnn comes before this problem")
        if self._driver not in PARSERS:
            raise UnsupportedCallError(NO_FAMILY)
        defaults = DEFAULTS[self._driver]
        for name, value in self._options.items():
            if name not in defaults and value and not IGNORED_OPTIONS.fullmatch(name):
                raise UnsupportedCallError(f"opstudy has no equivalent of --{name}")
        lists = {name: (self._options.get(name) or default).split(",") for name, default in defaults.items()}
        self._remaining_problem_count -= math.prod(map(len, lists.values()))
        if self._remaining_problem_count < 0:
            raise UsageError(
                f"{location}: more than {MAX_PROBLEMS:,} benchdnn problems; import the log in parts"
            )
        for values in itertools.product(*lists.values()):
            options = dict(zip(lists, values, strict=True))
            record_type = line_type, options.get("dir"), options.get("prop")
            with self._collector.catch_unsupported(self._op, location):
                self._collector.add_calls(
                    self._op, location, PARSERS[self._driver](descriptor, options), record_type
                )
