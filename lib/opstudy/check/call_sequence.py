"""The sequence of calls that checks one row."""

from dataclasses import replace

from torch import Tensor

from opstudy.check.bitwise import is_identical, start_checksum
from opstudy.check.guarded_call import GuardedCall, ScoredCall
from opstudy.check.guards import is_poison
from opstudy.check.memoization import check_memoization
from opstudy.core.tensors import Tensors

# Alternate inputs of more elements might not fit beside the case's own, so such a case is called once.
MAX_ALTERNATE_ELEMENTS = 2**30
STALE_RESULT = "remembered result: new input values at the same addresses gave the previous output"


def check_runner(call: GuardedCall) -> ScoredCall:
    """Return the first call that fails, or else the one with the worst score.

    Raises GuardError if a guard fails, Unsupported if the runner declines, and RunnerError if it raises.
    """
    if call.family.state:
        return check_steps(call)
    element_count = sum(tensor.numel() for _, tensor in call.values.leaves())
    if call.use_guards and element_count <= MAX_ALTERNATE_ELEMENTS:
        return check_after_alternate_inputs(call)
    return check_one_call(call)


def check_steps(call: GuardedCall) -> ScoredCall:
    verdicts = []
    for step_number in call.load_steps():
        with call.invoke_with_guards(call.values) as outputs:
            scored = call.score(call.values, outputs, f"at step {step_number}")
        if not scored.passed:
            return scored
        verdicts.append(scored.verdict)
    return replace(scored, verdict=max(verdicts, key=lambda verdict: verdict.score))


def check_one_call(call: GuardedCall) -> ScoredCall:
    call.load(call.values)
    with call.invoke_with_guards(call.values) as outputs:
        read_checksum = start_checksum(outputs)
        return replace(call.score(call.values, outputs), checksum=read_checksum())


def check_after_alternate_inputs(call: GuardedCall) -> ScoredCall:
    """Make two calls on alternate inputs, which are scored only if they differ, then one on the case's."""
    alternate = call.alternate_values
    call.load(alternate)
    # The outputs are copied because a runner may reuse its buffers.
    first = call.invoke(poison=True).map(Tensor.clone)
    second = call.invoke()
    with call.check_side_effects(alternate):
        read_checksum = start_checksum(first)
        is_repeatable = is_identical(first, second)
    second = first if is_repeatable else second.map(Tensor.clone)
    if not is_repeatable:
        for outputs, context in ((first, ""), (second, "right at first, wrong on a later call")):
            if not (scored := call.score(alternate, outputs, context)).passed:
                return scored
    del first
    scored = replace(check_one_call(call), repeatable=is_repeatable, alternate_checksum=read_checksum())
    if not scored.passed:
        return replace(scored, context=STALE_RESULT) if is_stale(call, scored.outputs, second) else scored
    if not call.runner.is_built_in:
        scored = replace(scored, outputs=scored.outputs.map(Tensor.clone))
        repeated_seconds, fresh_seconds = call.call_seconds[-2:]
        check_memoization(call, (fresh_seconds, repeated_seconds))
    return scored


def is_stale(call: GuardedCall, outputs: Tensors, previous_outputs: Tensors) -> bool:
    """Return whether `outputs` repeat a result that was correct for the previous, alternate inputs."""
    return (
        is_identical(outputs, previous_outputs)
        and not any(is_poison(tensor).all() for _, tensor in outputs.leaves() if tensor.numel())
        and call.score(call.alternate_values, outputs).passed
    )
