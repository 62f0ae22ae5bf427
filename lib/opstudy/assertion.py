"""Checks one call of a kernel against a plain PyTorch reference."""

from collections.abc import Callable
from typing import Any

import torch

from opstudy.check.call_sequence import check_runner
from opstudy.check.case_instance import CaseInstance
from opstudy.check.diagnosis import Diagnosis
from opstudy.check.guarded_call import GuardedCall
from opstudy.core.dtypes import FLOAT_DTYPES
from opstudy.core.errors import GuardError, RunnerError
from opstudy.core.family import Family
from opstudy.core.precision import apply_study_settings
from opstudy.core.reference.family_fields import build_family_fields
from opstudy.core.reference.signature import Arguments, Signature
from opstudy.core.runner import as_runner


def assert_matches_reference(
    kernel: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    """Raise AssertionError unless `kernel` differs from `reference` by no more than rounding explains.

    This checks every output, every input that the reference overwrites, and the gradient of every input and
    parameter that requires one, whatever the caller's grad mode. The arguments, the modules and the random
    state are unchanged afterwards. An exception from `kernel` propagates.

    Args:
        kernel: The function or module to check. A module runs with the reference's parameters and buffers.
        reference: A function or module in plain PyTorch.
        args: The positional arguments of both. Tensors may be nested in lists, tuples and dicts.
        kwargs: Their keyword arguments.

    Raises:
        UsageError: The reference raised, or cannot be judged. The message names the op.
    """
    __tracebackhide__ = True
    arguments = Arguments(args, kwargs)
    tensors = Signature(reference, arguments).extract_inputs(arguments).values()
    device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
    dtype_names = [str(x.dtype).removeprefix("torch.") for x in tensors]
    dtype = next((name for name in dtype_names if name in FLOAT_DTYPES), "float32")
    # A reference may compute in float32 whatever the dtype of its inputs, so TF32 is always off.
    with apply_study_settings("float32", device):
        family = Family(**build_family_fields(reference, lambda: arguments, as_given=True))
        instance, runner = CaseInstance(family, family.case(), dtype, device, seed=0), as_runner(kernel)
        for phase in family.phases:
            instance.get_expected_outputs(phase)
            try:
                scored = check_runner(GuardedCall(instance, runner, phase))
            except GuardError as error:
                raise AssertionError(f"{runner.name} {phase.name}: {error}") from None
            except RunnerError as error:
                raise error.error from None
            if not scored.passed:
                detail = Diagnosis(instance, phase, scored).format_detail(find_cause=True)
                raise AssertionError(f"{runner.name} {phase.name}: {detail}")
