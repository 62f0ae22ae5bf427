"""A row of results (one runner on one case in one phase), and the parts that it is built from."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

FAILED_STATUSES = ("fail", "error", "crash", "timeout")
STATUSES = ("pass", *FAILED_STATUSES, "unsupported", "skipped")
ABORTED_STATUSES = ("crash", "timeout")
UNTIMED_SUITES = {"edge", "huge"}


class RowKey(NamedTuple):
    """Identifies a row within one family and dtype."""

    suite: str
    case_index: int
    phase: str
    runner: str


@dataclass(frozen=True)
class ErrorMap:
    """The largest |z| in each cell of a coarse grid over one output. The field names are stored in JSON."""

    tensor: str
    shape: list[int]
    # The labels of the vertical and horizontal axes.
    down: str
    across: str
    z: list[list[float]]


@dataclass(frozen=True)
class CheckResult:
    """Whether a row is correct. The first four fields are columns of `Row`."""

    status: str
    detail: str = ""
    score: float | None = None
    repeatable: bool | None = None
    error_map: ErrorMap | None = None
    # Checksums of the outputs for the case's inputs and for its alternate inputs. An output with the same
    # checksum during timing needs no second evaluation of the reference.
    checksum: int | None = None
    alternate_checksum: int | None = None
    # Whether the call ran a kernel in Triton's interpreter, whose times mean nothing.
    used_interpreter: bool = False
    ran_out_of_memory: bool = False


@dataclass(frozen=True, kw_only=True)
class TimingResult:
    """How fast a row is. Every field is a column of `Row`, which rejects any other name."""

    device_us: float
    call_us: float
    spread: float
    samples: int
    method: str
    kernels: int | None = None
    peak_bytes: int | None = None
    floor_us: float | None = None
    floor_share: float | None = None
    gb_per_s: float | None = None
    tflop_per_s: float | None = None
    bound: str | None = None
    caveat: str | None = None
    clock_mhz: int | None = None
    throttled: bool | None = None


@dataclass(frozen=True)
class RowResult:
    check: CheckResult
    timing: TimingResult | None = None


def define_column(description: str, default: Any = None) -> Any:
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True, kw_only=True)
class Row:
    family: str = define_column("The operator.")
    dtype: str = define_column("The dtype of its tensors.")
    suite: str = define_column("The suite that the case comes from.")
    case: str = define_column("A short, stable id: the sizes, then each option that is not at its default.")
    runner: str = define_column("The implementation.")
    phase: str = define_column("forward; train (forward and every gradient); step; or split.")
    status: str = define_column(
        "pass; fail; unsupported (the runner declined); skipped (does not fit in memory); error (it raised); "
        "crash; or timeout."
    )
    score: float | None = define_column(
        "The error over what rounding explains. Up to 1 passes; 1e9 stands for infinity."
    )
    detail: str = define_column("What went wrong, where, and the likely cause.", "")
    device_us: float | None = define_column(
        "Microseconds from the first kernel's start to the last one's end, with a cold cache and without "
        "launch gaps. On a CPU, wall-clock time with a warm cache."
    )
    call_us: float | None = define_column(
        "Microseconds per call, back to back from Python and on one thread."
    )
    floor_us: float | None = define_column(
        "The longer of a measured copy of as many bytes and the flops at the best measured matmul rate. "
        "A kernel may slightly beat it."
    )
    floor_share: float | None = define_column("floor_us over device_us: 1 is the hardware's limit.")
    gb_per_s: float | None = define_column("bytes over device_us.")
    tflop_per_s: float | None = define_column("flops over device_us.")
    bound: str | None = define_column(
        "What limits the row: launch (calling takes twice as long as running), memory or arithmetic (within "
        "60% of that ceiling), or none of them."
    )
    bytes: int | None = define_column("The least that the case must read and write.")
    flops: int | None = define_column("The least matmul arithmetic that the case needs.")
    spread: float | None = define_column("The samples' interquartile range, over their median.")
    samples: int | None = define_column("The number of samples. device_us is their median.")
    method: str | None = define_column(
        "How device_us was measured, and whether the call was replayed as a graph."
    )
    caveat: str | None = define_column(
        "Why the time deserves less trust: noisy, throttled, or shared (another program was using the GPU)."
    )
    kernels: int | None = define_column("Kernels and copies per call, if it was replayed as a graph.")
    kernel_us: float | None = define_column("The sum of their durations, if `method` is cupti.")
    peak_bytes: int | None = define_column("The most device memory that a call allocated, outputs included.")
    clock_mhz: int | None = define_column("The GPU's clock just after timing.")
    throttled: bool | None = define_column("Whether power or heat was holding that clock down.")
    repeatable: bool | None = define_column(
        "Whether two calls on equal inputs gave equal bits. False is no failure."
    )
    device: str = define_column("The device's name.")
    seed: int = define_column("The seed of the inputs.")
    params: dict[str, Any] = field(metadata={"description": "The case's fields."})


COLUMN_DESCRIPTIONS = {column.name: column.metadata["description"] for column in fields(Row)}
NUMERIC_COLUMNS = [column.name for column in fields(Row) if column.type in (float | None, int | None)]
