"""2-D max and average pooling."""

from opstudy.core.family import Family
from opstudy.core.phases import FORWARD, TRAIN
from opstudy.core.tensors import Tensors
from opstudy.families.pooling import case, faults, indices, reference, runners

FAMILY = Family(
    name="pooling",
    case=case.PoolCase,
    inputs=case.draw_inputs,
    outputs=lambda case, t: Tensors(y=t.dy, indices=t.dy) if case.mode == "max" else Tensors(y=t.dy),
    reference=reference.compute_reference,
    follow=indices.resolve_argmax,
    explain=reference.explain_ties,
    pieces=reference.iter_partitions,
    work=case.count_work,
    memory=case.estimate_memory,
    runners=runners.RUNNERS,
    phases=(FORWARD, TRAIN),
    differentiable=("x",),
    optional=("indices",),
    laid_out=("y",),
    axes=dict.fromkeys(("y", "dx"), ("image", "channel", "row", "column")),
    sound=faults.CORRECT_VARIANTS,
    faults=faults.FAULTS,
)
