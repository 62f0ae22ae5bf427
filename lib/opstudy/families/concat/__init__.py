"""Concatenation of tensors along an axis, and the split that inverts it."""

from opstudy.core.dtypes import FLOAT_DTYPES
from opstudy.core.family import Family
from opstudy.core.phases import FORWARD
from opstudy.families.concat import case, faults, reference, runners
from opstudy.families.concat.split import Split

FAMILY = Family(
    name="concat",
    case=case.ConcatCase,
    inputs=case.draw_inputs,
    outputs=lambda case, t: t.only(["y"]),
    reference=reference.compute_reference,
    work=case.count_work,
    memory=case.estimate_memory,
    runners=runners.RUNNERS,
    dtypes=(*FLOAT_DTYPES, "int8"),
    phases=(FORWARD, Split("split")),
    laid_out=("y", "pieces"),
    decoy=lambda t: t.map(lambda tensor: -tensor),
    sound=faults.CORRECT_VARIANTS,
    faults=faults.FAULTS,
)
