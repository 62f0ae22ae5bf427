import pytest
import torch

import opstudy
from opstudy import Tensors
from opstudy.core.tensors import Draw


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_stored_rounds_only_floating_point_tensors(dtype):
    draw = Draw(dtype, torch.device("cpu"), 0)
    t = draw.stored(x=draw.normal(2), index=torch.tensor([999, 2**24 + 1]), masks=[torch.tensor([True])])
    assert (t.x.dtype, t.index.dtype, t.masks[0].dtype) == (getattr(torch, dtype), torch.int64, torch.bool)
    assert t.index.tolist() == [999, 2**24 + 1]


def test_family_with_integer_and_boolean_inputs_is_checked():
    def draw_inputs(case, draw):
        return draw.stored(x=draw.normal(1000), index=torch.arange(999, 990, -1), mask=draw.normal(9) > 0)

    family = opstudy.Family(
        name="masked_gather",
        case=opstudy.Case,
        cases=[{}],
        inputs=draw_inputs,
        outputs=lambda case, t: Tensors(y=t.x[:9]),
        reference=lambda case, t, phase: Tensors(y=t.x[t.index.raw] * t.mask),
        work=lambda case, dtype, phase: opstudy.Work(bytes=100),
    )

    def gather(case, t):
        return t.x[t.index] * t.mask

    def gather_previous(case, t):
        return t.x[t.index - 1] * t.mask

    results = opstudy.study(family, "bfloat16", runners=[gather, gather_previous], device="cpu", timed=False)
    assert results.frame.status.tolist() == ["pass", "fail"]
