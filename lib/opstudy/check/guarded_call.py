"""A GuardedCall invokes one runner on one case in one phase, on guarded inputs, and scores its outputs."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from opstudy.check import guards
from opstudy.check.bitwise import TensorPair, pair_by_name
from opstudy.check.case_instance import CaseInstance, Verdict
from opstudy.check.guard_bands import GuardedInputs
from opstudy.core.device import synchronize
from opstudy.core.errors import DeviceLostError, GuardError, RunnerError, Unsupported, is_out_of_memory
from opstudy.core.import_scope import activate_scope
from opstudy.core.phases import Phase
from opstudy.core.runner import Call, Runner
from opstudy.core.tensors import Tensors
from opstudy.core.torch_state import get_torch_state, preserve_torch_state, set_torch_state


@dataclass(frozen=True)
class ScoredCall:
    verdict: Verdict
    inputs: Tensors
    outputs: Tensors
    # Prefixes a failure's message: which call it was, or what the guards deduced.
    context: str = ""
    # The fields of CheckResult with the same names.
    repeatable: bool | None = None
    checksum: int | None = None
    alternate_checksum: int | None = None

    @property
    def passed(self) -> bool:
        return self.verdict.score.passed


class GuardedCall:
    def __init__(
        self,
        instance: CaseInstance,
        runner: Runner,
        phase: Phase,
        use_guards: bool = True,
        values: Tensors | None = None,
    ) -> None:
        self.instance, self.runner, self.phase, self.use_guards = instance, runner, phase, use_guards
        self.family = instance.family
        # For an in-place op these values advance with every step, so they cannot be shared.
        self.values = values or (instance.draw_inputs() if self.family.state else instance.inputs)
        self.output_metas = phase.get_output_meta(self.family, instance.case, self.values)
        self.inputs = GuardedInputs(instance.case, self.values)
        self.writable_names = self.family.state + self.family.scratch(instance.dtype)
        self.constant_names = self.family.constants if runner.is_prepared else ()
        # The host time of each invocation so far.
        self.call_seconds: list[float] = []
        self._is_loaded = False
        self._torch_state = get_torch_state()

    @cached_property
    def call(self) -> Call:
        """The runner bound to the guarded inputs. The first access runs its set-up."""
        # A copy of the container, so that a runner that rebinds an attribute does not affect the guards.
        t = self.inputs.t.map(lambda tensor: tensor)
        with self.enter_runner():
            return self.phase.bind(self.family, self.runner, self.instance.case, t)

    @cached_property
    def alternate_values(self) -> Tensors:
        return self.instance.alternate_inputs.replace(**vars(self.values.only(self.constant_names)))

    @contextmanager
    def enter_runner(self) -> Iterator[None]:
        """Run the block with the runner's own imports and PyTorch settings, and wrap what it raises.

        Settings that the runner changes last for this row, and never affect the reference or other rows.
        """
        with preserve_torch_state(), activate_scope(self.runner.import_scope):
            set_torch_state(self._torch_state)
            try:
                yield
            except (Unsupported, GuardError, RunnerError, DeviceLostError, KeyboardInterrupt):
                raise
            except BaseException as error:
                if self.runner.wraps_library and not self.call_seconds and is_input_rejection(error):
                    raise Unsupported(f"refused: {error}") from error
                raise RunnerError(error) from error
            self._torch_state = get_torch_state()

    def load(self, values: Tensors) -> None:
        """Copy `values` into the guarded inputs. A prepared runner's constants are written only once."""
        self.inputs.load(values.without(self.constant_names) if self._is_loaded else values)
        self._is_loaded = True

    def update_values(self, updates: Tensors) -> None:
        values_by_name = dict(self.values.leaves())
        for name, value in updates.leaves():
            values_by_name[name].copy_(value)

    def invoke(self, call: Call | None = None, poison: bool = False) -> Tensors:
        """Invoke `call`, by default the runner, on the loaded inputs and return its validated outputs."""
        call = call or self.call  # The set-up runs first, or it would consume the poisoned memory.
        with guards.poison_allocator(self.output_metas) if poison else nullcontext(), self.enter_runner():
            start = time.perf_counter()
            returned = call()
            self.call_seconds.append(time.perf_counter() - start)
        return self.validate_outputs(returned)

    def load_and_invoke(self) -> Tensors:
        self.load(self.values)
        return self.invoke()

    def validate_outputs(self, returned: Any) -> Tensors:
        if self.family.state:
            return self.inputs.t.only(self.family.state)
        outputs = guards.validate_outputs(self.family, self.instance.case, self.output_metas, returned)
        if self.use_guards:
            guards.check_aliasing(outputs, self.inputs)
        return outputs

    def check_side_effects(self, values: Tensors, *output_pairs: TensorPair) -> AbstractContextManager[None]:
        """Check the side effects of all calls since `values` were loaded, as the returned context exits."""
        if not self.use_guards:
            return nullcontext()
        synchronize(self.instance.device)
        return guards.check_side_effects(self.inputs, values.without(self.writable_names), output_pairs)

    @contextmanager
    def invoke_with_guards(self, values: Tensors) -> Iterator[Tensors]:
        """Yield the outputs of one call on `values`, which must be loaded. Side effects raise on exit."""
        allocates_outputs = self.use_guards and not self.family.state
        outputs, output_pairs = self.invoke(poison=allocates_outputs), []
        if allocates_outputs and self.instance.device.type != "cpu":
            # The copy holds what the next kernel on this stream would read.
            copies = outputs.map(Tensor.clone)
            outputs, output_pairs = copies, pair_by_name(copies, outputs)
        with self.check_side_effects(values, *output_pairs):
            yield outputs

    def load_steps(self) -> Iterator[int]:
        """Load the inputs of each step and yield its number. A step starts from the runner's own state."""
        self.load(self.values)
        for step_number, feed in enumerate(self.instance.iter_feeds(self.values), 1):
            self.update_values(self.inputs.t.only(self.writable_names))
            self.update_values(feed)
            self.inputs.load(feed)
            del feed
            yield step_number

    def score(self, values: Tensors, outputs: Tensors, context: str = "") -> ScoredCall:
        return ScoredCall(self.instance.score_outputs(self.phase, values, outputs), values, outputs, context)


def is_input_rejection(error: BaseException) -> bool:
    """Subclasses of these exception types, such as a compiler's failure, are faults and not rejections."""
    has_exact_type = type(error) in (RuntimeError, NotImplementedError, ValueError)
    return has_exact_type and not is_out_of_memory(error) and "INTERNAL ASSERT" not in str(error)
