"""One step of an Elman RNN."""

from opstudy.core.family import Family
from opstudy.core.phases import FORWARD, TRAIN
from opstudy.core.tensors import Tensors
from opstudy.families.rnn_cell import case, faults, reference, runners

FAMILY = Family(
    name="rnn_cell",
    case=case.CellCase,
    inputs=case.draw_inputs,
    outputs=lambda case, t: Tensors(y=t.dy),
    reference=reference.compute_reference,
    follow=reference.get_relu_mask,
    work=case.count_work,
    memory=case.estimate_memory,
    runners=runners.RUNNERS,
    phases=(FORWARD, TRAIN),
    differentiable=case.OPERANDS,
    axes=dict.fromkeys(("y", "dx", "dh", "dw_ih", "dw_hh"), ("row", "column")),
    sound=faults.CORRECT_VARIANTS,
    faults=faults.FAULTS,
)
