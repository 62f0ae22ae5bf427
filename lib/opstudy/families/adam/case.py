"""The fields of an Adam case, and its minimum work."""

import math
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import AfterValidator, BeforeValidator, Field

from opstudy.core.case import Case, format_list, format_value
from opstudy.core.fields import Shapes, Size, as_tuple
from opstudy.core.phases import Work
from opstudy.core.tensors import CHUNK_SIZE, get_storage_dtype

MOMENTS = ("exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")
FLOAT32, FLOAT16 = torch.finfo(torch.float32), torch.finfo(torch.float16)


def validate_no_underflow(value: float) -> float:
    """Refuse a hyperparameter that kernels, which take it in float32, could receive as 0."""
    if 0 < value < FLOAT32.tiny:
        raise ValueError(f"{value:g} underflows float32; use 0, or at least {FLOAT32.tiny:.3g}")
    return value


def validate_grad_scale(value: float) -> float:
    if not FLOAT16.tiny <= value <= FLOAT32.max:
        cause = "overflows float32" if value > 1 else "makes the float16 gradients underflow"
        raise ValueError(f"{value:g} {cause}; use a scale from 6.2e-5 to 3.4e38, or null for no scaling")
    return value


Hyperparameter = Annotated[float, Field(ge=0, le=1e6), AfterValidator(validate_no_underflow)]
# The upper limit is the largest float32 number below 1.
Beta = Annotated[float, Field(ge=0, le=1 - 2**-24), AfterValidator(validate_no_underflow)]


class AdamCase(Case):
    operands: ClassVar = ("params", "grads", *MOMENTS, "half_params")

    shapes: Shapes
    steps: Annotated[int, Field(gt=0, le=1000)] = 5
    lr: Hyperparameter = 1e-3
    betas: Annotated[tuple[Beta, Beta], BeforeValidator(as_tuple)] = (0.9, 0.999)
    eps: Hyperparameter = 1e-8
    weight_decay: Hyperparameter = 0
    decoupled: bool = False
    amsgrad: bool = False
    maximize: bool = False
    device_step: bool = False
    # The number of steps already taken. Above 0, the initial moments are nonzero. The float32 step counter
    # cannot be incremented beyond 2²⁴.
    start_step: Annotated[int, Field(ge=0, le=16_000_000)] = 0
    # For amp: the steps, counted from 1, on which found_inf is set, and the scale factor of the gradients.
    skipped_steps: Annotated[tuple[Size, ...], BeforeValidator(as_tuple)] = ()
    grad_scale: Annotated[float, Field(gt=0), AfterValidator(validate_grad_scale)] | None = 1024
    data: Literal["normal", "tiny"] = "normal"

    def model_post_init(self, context: object) -> None:
        if max(self.skipped_steps, default=0) > self.steps:
            raise ValueError(f"skipped_steps names step {max(self.skipped_steps)}, but steps is {self.steps}")

    def format_id_parts(self) -> dict[str, str]:
        prefixes = {"weight_decay": "wd", "start_step": "from", "skipped_steps": "skip", "betas": "b"}
        parts = {
            field: prefix + format_value(getattr(self, field))
            for field, prefix in prefixes.items()
            if self._is_explicit(field)
        }
        parts["shapes"] = format_list(self.shapes)
        if self.grad_scale is None:
            parts["grad_scale"] = "unscaled"
        return parts

    def as_executed(self) -> Self:
        """Return the case with its hyperparameters rounded to float32, in which kernels take them."""
        rounded = {name: float(np.float32(getattr(self, name))) for name in ("lr", "eps", "weight_decay")}
        return self.copy_with(betas=tuple(float(np.float32(beta)) for beta in self.betas), **rounded)

    @property
    def sizes(self) -> list[int]:
        """The number of elements of each tensor."""
        return [math.prod(shape) for shape in self.shapes]


def count_work(case: AdamCase, dtype: str, phase: str) -> Work:
    """Return the bytes of reading the gradients, and of reading and writing the parameters and moments."""
    itemsize = get_storage_dtype(dtype).itemsize
    # With amp, the float16 gradient and the float16 copy together take the 4 bytes of a float32 gradient.
    return Work(sum(case.sizes) * itemsize * (2 * (3 + case.amsgrad) + 1))


def estimate_memory(case: AdamCase, dtype: str) -> int:
    element_count = sum(case.sizes)
    return element_count * 12 * get_storage_dtype(dtype).itemsize + min(element_count, CHUNK_SIZE) * 400
