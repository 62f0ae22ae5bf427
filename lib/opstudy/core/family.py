"""A Family describes one operator: its cases, inputs, reference, phases and runners."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opstudy.core.case import Case
from opstudy.core.dtypes import FLOAT_DTYPES
from opstudy.core.phases import FORWARD, Phase, Work
from opstudy.core.reference.family_fields import build_family_fields
from opstudy.core.runner import Runner
from opstudy.core.tensors import Draw, Tensors

# Plain runners, by description.
Variants = Mapping[str, Callable[..., Any]]


def yield_single_partition(case: Case, t: Tensors, tensors: Tensors) -> Iterator[tuple[str, Tensors]]:
    yield "", tensors


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Family:
    """An operator to study. docs/families.md has an example."""

    name: str
    case: type[Case]
    # (case, draw) -> the inputs. The upstream gradient of output `y` is the input `dy`.
    inputs: Callable[[Any, Draw], Tensors]
    # (case, t) -> for each forward output, in order, any tensor of its shape and dtype.
    outputs: Callable[[Any, Tensors], Tensors]
    # (case, t as Noisy tensors, phase) -> the expected outputs. The gradient of input `x` is `dx`.
    reference: Callable[[Any, Tensors, str], Tensors]
    # (case, dtype, phase) -> Work.
    work: Callable[[Any, str, str], Work]
    runners: Sequence[Runner | Callable[..., Any]] = ()
    # The `quick` suite, as cases or dicts, for a family that has no params file.
    cases: Sequence[Any] = ()
    dtypes: tuple[str, ...] = FLOAT_DTYPES
    phases: tuple[Phase, ...] = (FORWARD,)

    # (runner's function) -> a function of (case, t), for a family whose runners take other arguments.
    adapt: Callable[[Callable[..., Any]], Callable[[Any, Tensors], Any]] = lambda function: function

    # Inputs that `train` returns a gradient for, in order.
    differentiable: tuple[str, ...] = ()
    # Inputs that a prepared runner may copy during set-up. opstudy does not change them after the set-up.
    constants: tuple[str, ...] = ()
    # Outputs that a runner may omit. `follow` validates them, and they are not scored.
    optional: tuple[str, ...] = ()
    # Outputs whose strides are part of the result.
    laid_out: tuple[str, ...] = ()
    # (t) -> alternate valid inputs for the guards, if deriving them is much quicker than drawing them.
    decoy: Callable[[Tensors], Tensors] | None = None
    # The names of each tensor's axes, for failure messages.
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    # For an in-place op: the inputs that are also its outputs.
    state: tuple[str, ...] = ()
    # (dtype) -> other inputs that it may overwrite.
    scratch: Callable[[str], tuple[str, ...]] = lambda dtype: ()
    # (case, draw, t) -> the inputs to replace before each step.
    feeds: Callable[[Any, Draw, Tensors], Iterable[Tensors]] = lambda case, draw, t: [Tensors()]

    # For an op with several correct answers: (case, t, outputs) -> extra inputs that tell the reference
    # which one the runner chose. It raises GuardError for an invalid choice.
    follow: Callable[[Any, Tensors, Tensors], Tensors] | None = None
    # (case, t, outputs, expected) -> a cause of failure that is specific to the family, or None.
    explain: Callable[[Any, Tensors, Tensors, Tensors], str | None] | None = None
    # (case, t, tensors) -> `tensors` split into labelled, independent partitions that are scored separately.
    pieces: Callable[[Any, Tensors, Tensors], Iterator[tuple[str, Tensors]]] = yield_single_partition
    # (case, dtype) -> the bytes needed to check a case. The default suits an unpartitioned reference.
    memory: Callable[[Any, str], int] | None = None

    # Correct implementations, and implementations with one injected fault each.
    sound: Variants = field(default_factory=dict)
    faults: Variants = field(default_factory=dict)

    @classmethod
    def from_reference(
        cls, reference: Callable[..., Any], make_inputs: Callable[..., Any], **fields: Any
    ) -> Family:
        """Return the family of a plain PyTorch function or module. docs/any-function.md has an example.

        Args:
            reference: The function or `nn.Module`. Runners take the same arguments.
            make_inputs: Returns the arguments, as a tuple or a dict of keywords. Its parameters, which need
                defaults, are the fields of a case.
            fields: Fields of the family to replace, such as `name`, `cases` or `runners`.

        Raises:
            UsageError: A parameter of `make_inputs` has no default or a reserved name.
        """
        return cls(**build_family_fields(reference, make_inputs) | fields)

    def estimate_memory(self, case: Case, dtype: str) -> int:
        """Return the bytes needed to check `case` in `dtype`."""
        return self.memory(case, dtype) if self.memory else 64 * self.get_max_bytes_moved(case, dtype)

    def get_max_bytes_moved(self, case: Case, dtype: str) -> int:
        """Return the largest `Work.bytes` of any phase of `case` in `dtype`."""
        return max(self.work(case, dtype, phase.name).bytes for phase in self.phases)

    def __repr__(self) -> str:
        return f"Family({self.name!r})"
