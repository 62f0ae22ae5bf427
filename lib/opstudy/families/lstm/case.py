"""The fields of an LSTM case, its inputs and its minimum work."""

import math
from typing import ClassVar, Literal

from pydantic import Field

from opstudy.core.case import Case, InvalidCaseError
from opstudy.core.fields import Size
from opstudy.core.phases import Work
from opstudy.core.tensors import Draw, Tensors, get_storage_dtype

OPERANDS = ("x", "h0", "c0", "w_ih", "w_hh", "bias")


class LstmCase(Case):
    operands: ClassVar = (*OPERANDS, "dy", "dh", "dc")

    batch: Size
    steps: Size
    hidden: Size
    input_size: Size = Field(default_factory=lambda fields: fields.get("hidden"))
    input_mode: Literal["linear", "skip"] = "linear"
    bias: bool = False
    data: Literal["normal", "saturating"] = "normal"

    def model_post_init(self, context: object) -> None:
        if self.input_mode == "skip" and self.input_size != self.hidden:
            raise InvalidCaseError(
                f"skip mode adds x to the gates, so input_size {self.input_size} must equal hidden "
                f"{self.hidden}; omit input_size or use linear mode"
            )

    def format_id_parts(self) -> dict[str, str]:
        return {
            "batch": f"b{self.batch}",
            "steps": f"t{self.steps}",
            "hidden": f"h{self.hidden}",
            "input_size": f"i{self.input_size}" if self._is_explicit("input_size") else "",
        }

    @property
    def weight_count(self) -> int:
        """The number of elements in the weight matrices."""
        input_columns = self.input_size if self.input_mode == "linear" else 0
        return 4 * self.hidden * (self.hidden + input_columns)


def draw_inputs(case: LstmCase, draw: Draw) -> Tensors:
    """Return the inputs. The weights' scale keeps the recurrence stable, which the noise model assumes."""
    steps, batch, hidden, input_size = case.steps, case.batch, case.hidden, case.input_size
    bias = draw.sample_symmetric(4 * hidden, bound=0.5)
    # A positive forget-gate bias lets an error in an early step reach the outputs.
    bias[hidden : 2 * hidden] += 1
    is_linear = case.input_mode == "linear"
    w_ih_bound = math.sqrt(3 / input_size)
    return draw.stored(
        x=draw.normal(steps, batch, input_size, scale=40 if case.data == "saturating" else 1),
        h0=draw.sample_symmetric(batch, hidden, bound=1),
        c0=draw.normal(batch, hidden),
        w_ih=draw.sample_symmetric(4 * hidden, input_size, bound=w_ih_bound) if is_linear else None,
        w_hh=draw.sample_symmetric(4 * hidden, hidden, bound=math.sqrt(3 / hidden)),
        bias=bias if case.bias else None,
        dy=draw.normal(steps, batch, hidden),
        dh=draw.normal(batch, hidden),
        dc=draw.normal(batch, hidden),
    )


def count_work(case: LstmCase, dtype: str, phase: str) -> Work:
    """Return the bytes of accessing each input and output once, and the flops of the matmuls."""
    row_count = case.steps * case.batch
    sequence_size = row_count * (case.input_size + case.hidden)
    state_and_bias_size = 4 * (case.batch + case.bias) * case.hidden
    byte_count = (sequence_size + state_and_bias_size + case.weight_count) * get_storage_dtype(dtype).itemsize
    flops = 2 * row_count * case.weight_count
    return Work(byte_count, flops) if phase == "forward" else Work(2 * byte_count, 3 * flops)


def estimate_memory(case: LstmCase, dtype: str) -> int:
    itemsize, row_count = get_storage_dtype(dtype).itemsize, case.steps * case.batch
    gate_size, sequence_size = 4 * row_count * case.hidden, row_count * (case.input_size + case.hidden)
    return (
        sequence_size * (16 + 4 * itemsize)
        + 2 * gate_size * itemsize
        + min(gate_size, 2**26) * 180
        + case.weight_count * (64 + 8 * itemsize)
    )
