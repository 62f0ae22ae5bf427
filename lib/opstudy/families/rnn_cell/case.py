"""The fields of an RNN cell case, its inputs and its minimum work."""

import math
from typing import ClassVar, Literal

from pydantic import Field

from opstudy.core.case import Case
from opstudy.core.fields import Size
from opstudy.core.phases import Work
from opstudy.core.tensors import Draw, Tensors, get_storage_dtype

OPERANDS = ("x", "h", "w_ih", "w_hh", "b_ih", "b_hh")


class CellCase(Case):
    operands: ClassVar = (*OPERANDS, "dy")

    batch: Size
    input_size: Size
    hidden: Size
    state_size: Size = Field(default_factory=lambda fields: fields.get("hidden"))
    activation: Literal["tanh", "relu", "identity"] = "tanh"
    bias: Literal["row", "batch"] = "row"
    data: Literal["normal", "subnormal", "saturating", "nan"] = "normal"

    def format_id_parts(self) -> dict[str, str]:
        return {
            "batch": f"b{self.batch}",
            "input_size": f"i{self.input_size}",
            "hidden": f"h{self.hidden}",
            "state_size": f"s{self.state_size}" if self._is_explicit("state_size") else "",
            "activation": self.activation,
            "bias": "batch_bias" if self.bias == "batch" else "",
        }

    def model_post_init(self, context: object) -> None:
        # With one row, the two bias forms are the same problem.
        if self.batch == 1:
            self.set_derived_fields(bias="row")

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return (self.hidden,) if self.bias == "row" else (self.batch, self.hidden)


def draw_inputs(case: CellCase, draw: Draw) -> Tensors:
    scale = {"subnormal": 2.0**-13, "saturating": 30}.get(case.data, 1)
    t = draw.stored(
        x=draw.normal(case.batch, case.input_size, scale=scale),
        h=draw.sample_symmetric(case.batch, case.state_size, bound=scale),
        w_ih=draw.sample_symmetric(case.hidden, case.input_size, bound=math.sqrt(1.5 / case.input_size)),
        w_hh=draw.sample_symmetric(case.hidden, case.state_size, bound=math.sqrt(3 / case.state_size)),
        b_ih=draw.sample_symmetric(*case.bias_shape, bound=scale / 2),
        b_hh=draw.sample_symmetric(*case.bias_shape, bound=scale / 2),
        dy=draw.normal(case.batch, case.hidden),
    )
    if case.data == "nan":
        t.x[-1, -1] = math.nan
    return t


def count_work(case: CellCase, dtype: str, phase: str) -> Work:
    """Return the bytes of accessing each input and output once, and the flops of the matmuls."""
    inner_size = case.input_size + case.state_size
    input_count = (case.batch + case.hidden) * inner_size + 2 * math.prod(case.bias_shape)
    byte_count = (input_count + case.batch * case.hidden) * get_storage_dtype(dtype).itemsize
    flops = 2 * case.batch * case.hidden * inner_size
    return Work(byte_count, flops) if phase == "forward" else Work(2 * byte_count, 3 * flops)


def estimate_memory(case: CellCase, dtype: str) -> int:
    itemsize = get_storage_dtype(dtype).itemsize
    activation_count = case.batch * (case.input_size + case.state_size + case.hidden)
    weight_count = case.hidden * (case.input_size + case.state_size)
    return (
        activation_count * (16 + 4 * itemsize)
        + min(activation_count, 2**26) * 100
        + weight_count * (80 + 6 * itemsize)
    )
