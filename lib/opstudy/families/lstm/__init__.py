"""One unidirectional LSTM layer."""

from opstudy.core.family import Family
from opstudy.core.phases import FORWARD, TRAIN
from opstudy.core.tensors import Tensors
from opstudy.families.lstm import case, faults, reference, runners

FAMILY = Family(
    name="lstm",
    case=case.LstmCase,
    inputs=case.draw_inputs,
    outputs=lambda case, t: Tensors(y=t.dy, h=t.dh, c=t.dc),
    reference=reference.compute_reference,
    work=case.count_work,
    memory=case.estimate_memory,
    runners=runners.RUNNERS,
    phases=(FORWARD, TRAIN),
    differentiable=case.OPERANDS,
    constants=("w_ih", "w_hh", "bias"),
    axes=dict.fromkeys(("y", "dx"), ("step", "row", "unit"))
    | dict.fromkeys(("h", "c", "dh0", "dc0"), ("row", "unit"))
    | dict.fromkeys(("dw_ih", "dw_hh"), ("row", "column")),
    sound=faults.CORRECT_VARIANTS,
    faults=faults.FAULTS,
)
