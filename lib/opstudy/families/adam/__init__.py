"""One step of Adam or AdamW over a list of tensors."""

from opstudy.core.dtypes import FLOAT_DTYPES
from opstudy.core.family import Family
from opstudy.core.phases import Phase
from opstudy.families.adam import case, faults, inputs, reference, runners

FAMILY = Family(
    name="adam",
    case=case.AdamCase,
    inputs=inputs.draw_inputs,
    outputs=lambda case, t: t.only(reference.STATE),
    reference=reference.compute_reference,
    pieces=reference.iter_partitions,
    work=case.count_work,
    memory=case.estimate_memory,
    runners=runners.RUNNERS,
    dtypes=(*FLOAT_DTYPES, "amp"),
    phases=(Phase("step"),),
    state=reference.STATE,
    scratch=lambda dtype: ("grads",) if dtype == "amp" else (),
    constants=("step",),
    feeds=inputs.draw_step_inputs,
    sound=faults.CORRECT_VARIANTS,
    faults=faults.FAULTS,
)
