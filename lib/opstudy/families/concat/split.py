"""The split phase. For a plain runner it is the gradient of the concat."""

import torch
from torch import Tensor

from opstudy.core.case import Case
from opstudy.core.errors import GuardError, Unsupported
from opstudy.core.phases import (
    FamilyInterface,
    Phase,
    as_sequence,
    compute_gradients,
    make_missing_phase_error,
)
from opstudy.core.runner import Call, Runner
from opstudy.core.tensors import Tensors, has_same_layout


class Split(Phase):
    def get_output_meta(self, family: FamilyInterface, case: Case, t: Tensors) -> Tensors:
        return Tensors(pieces=t.sources)

    def bind(self, family: FamilyInterface, runner: Runner, case: Case, t: Tensors) -> Call:
        if runner.is_prepared:
            return super().bind(family, runner, case, t)
        if not t.y.is_floating_point():
            raise Unsupported("integer tensors have no gradient; write the split with @opstudy.prepared")
        # Autograd may save the sources, so they are copies that stay constant when `t` is reloaded.
        sources = [source.clone().requires_grad_() for source in t.sources]
        (y, *_) = as_sequence(runner.function(case, t.replace(sources=sources)))
        if not isinstance(y, Tensor) or y.shape != t.y.shape:
            raise GuardError(f"wrong output: y must be a tensor of shape {list(t.y.shape)}")
        if not y.requires_grad:
            raise make_missing_phase_error(self)

        def copy_to_source_layout(part: Tensor, source: Tensor) -> Tensor:
            is_view = part.untyped_storage().data_ptr() == t.y.untyped_storage().data_ptr()
            needs_copy = is_view or not has_same_layout(part, source)
            return torch.empty_like(source).copy_(part) if needs_copy else part

        def split() -> list[Tensor]:
            parts = compute_gradients(case, [y], [t.y], sources, retain_graph=True)
            return list(map(copy_to_source_layout, parts, sources))

        return split
