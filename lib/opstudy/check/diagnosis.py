"""Describes a failed call: which output is wrong, where, and the likely cause."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from opstudy.check.case_instance import CaseInstance, Partition
from opstudy.check.guarded_call import GuardedCall, ScoredCall
from opstudy.check.guards import is_poison
from opstudy.check.verdict import MAX_Z_LIMIT, compute_score, compute_z_scores
from opstudy.core.errors import GuardError, RunnerError, Unsupported
from opstudy.core.noisy import Noisy, compute_rounding_variance
from opstudy.core.phases import Phase
from opstudy.core.rows import ErrorMap
from opstudy.core.runner import as_runner
from opstudy.core.tensors import format_chunk, iter_chunks

ERROR_MAP_SHAPE = (32, 64)
MAX_LISTED_OUTPUTS = 6
# On a larger case, running every injected fault would take longer than the study.
MAX_CAUSE_BYTES, MAX_CAUSE_FLOPS = 2**25, 2**32
# An injected fault explains an output if it leaves at most this fraction of the error.
MAX_RESIDUAL = 0.25
LOWER_PRECISIONS = {torch.float16: "TF32 or float16 arithmetic", torch.bfloat16: "bfloat16 arithmetic"}
# Errors that score less than this in a lower precision are too small to come from that precision.
MIN_LOWER_PRECISION_SCORE = 0.015
APPROXIMATION = "an approximate function, such as the hardware's tanh: the errors are too small for TF32"


class Diagnosis:
    """Analyses the first failing chunk of the first failing output of `scored`."""

    def __init__(self, instance: CaseInstance, phase: Phase, scored: ScoredCall) -> None:
        assert scored.verdict.partition
        self.instance, self.phase, self.scored = instance, phase, scored
        self.partition: Partition = scored.verdict.partition
        self.name, *self.other_names = scored.verdict.failed_outputs
        actual, expected = self.partition.pair_outputs()[self.name]
        chunks = iter_chunks(actual.shape)
        chunk = next(chunk for chunk in chunks if not compute_score(actual[chunk], expected[chunk]).passed)
        self.label = self.name + self.partition.label + format_chunk(chunk)
        self.actual, self.expected = actual[chunk], expected[chunk]
        self.z = compute_z_scores(self.actual, self.expected)

    def format_detail(self, find_cause: bool) -> str:
        sentences = [": ".join(filter(None, [self.scored.context, self._describe_errors()]))]
        if self.other_names:
            ellipsis = ", …" if len(self.other_names) > MAX_LISTED_OUTPUTS else ""
            sentences.append(f"Also wrong: {', '.join(self.other_names[:MAX_LISTED_OUTPUTS])}{ellipsis}")
        if find_cause and (cause := next(self._iter_causes(), None)):
            sentences.append(f"Likely cause: {cause}")
        return ". ".join(sentences)

    def build_error_map(self) -> ErrorMap:
        return build_error_map(self.label, self.z, self._get_axis_names())

    def _describe_errors(self) -> str:
        actual, expected, score = self.actual, self.expected.value, compute_score(self.actual, self.expected)
        is_outlier, excess = self.z.abs() > MAX_Z_LIMIT, f"{score.value:.3g} times what rounding explains"
        if score.statistic == "bias" and not is_outlier.any():
            direction = "towards" if (self.z * expected.sign()).nansum() < 0 else "away from"
            return f"{self.label} is biased {direction} zero, {excess}"
        if not is_outlier.any():
            return f"{self.label} has errors throughout, {excess}"
        # One byte in 256 equals the poison by chance, so 8-bit outputs must match it at every outlier.
        is_unwritten = is_poison(actual) & (actual.itemsize > 1 or is_poison(actual)[is_outlier].all())
        masks = {
            "left unwritten": is_outlier & is_unwritten,
            "NaN or Inf where the reference has none": is_outlier & ~actual.isfinite() & expected.isfinite(),
            "missing the reference's NaN or Inf": is_outlier & ~expected.isfinite(),
            "wrong": is_outlier,
        }
        kind, mask = next((kind, mask) for kind, mask in masks.items() if mask.any())
        first, worst = find_argmax(mask.to(torch.uint8)), find_argmax(self.z.abs().where(mask, 0))
        extent = "".join(f", {phrase}" for phrase in describe_extent(mask, self._get_axis_names()))
        return (
            f"{self.label}: {int(mask.sum()):,} of {mask.numel():,} elements {kind}{extent}; "
            f"first at {list(first)}, worst at {list(worst)}: "
            f"got {actual[worst].item():.8g}, expected {expected[worst].item():.8g}"
        )

    def _get_axis_names(self) -> Sequence[str]:
        rank = self.actual.ndim
        defaults = [*(f"axis-{axis} index" for axis in range(rank - 2)), "row", "column"][-rank:]
        return self.instance.family.axes.get(self.name, ["element"] * rank if rank < 2 else defaults)

    def _iter_causes(self) -> Iterator[str]:
        family, case, partition = self.instance.family, self.instance.case, self.partition
        work = family.work(case, self.instance.dtype, self.phase.name)
        if work.bytes > MAX_CAUSE_BYTES or work.flops > MAX_CAUSE_FLOPS:
            return
        if family.explain and (
            cause := family.explain(case, partition.inputs, partition.outputs, partition.expected)
        ):
            yield cause
        residuals = {fault: self._compute_residual(fault) for fault in family.faults}
        if residuals and min(residuals.values()) < MAX_RESIDUAL:
            yield f"{min(residuals, key=residuals.__getitem__)} (the output matches that injected fault)"
        for dtype, name in LOWER_PRECISIONS.items() if self.instance.dtype == "float32" else ():
            if (score := self._score_in_precision(dtype)) <= 1:
                cause = name if score > MIN_LOWER_PRECISION_SCORE else APPROXIMATION
                yield f"lost precision, consistent with {cause}"

    def _compute_residual(self, fault: str) -> float:
        """Return the fraction of the error that remains with the output of `fault` as the reference."""
        family, t = self.instance.family, self.scored.inputs
        with suppress(Unsupported, GuardError, RunnerError, RuntimeError, KeyError):
            call = GuardedCall(self.instance, as_runner(family.faults[fault]), self.phase, False, values=t)
            partitions = dict(family.pieces(self.instance.case, t, call.load_and_invoke()))
            faulty = dict(partitions[self.partition.label].leaves())
            error = residual = 0.0
            for name, (actual, expected) in self.partition.pair_outputs().items():
                if name in self.scored.verdict.failed_outputs:
                    error += sum_squares(compute_z_scores(actual, expected))
                    residual += sum_squares(compute_z_scores(actual, Noisy(faulty[name], expected.variance)))
            return math.sqrt(residual / error)
        return math.inf

    def _score_in_precision(self, dtype: torch.dtype) -> float:
        """Return the score that the outputs would get if operands and arithmetic were in `dtype`."""

        def add_rounding_noise(x: Tensor) -> Noisy:
            if not x.is_floating_point():
                return Noisy(x)
            return Noisy(x, compute_rounding_variance(x.double(), dtype), dtype)

        inputs = self.partition.inputs
        choices = self.instance.get_choices(inputs, self.partition.outputs)
        expected = self.instance.compute_reference(self.phase, inputs.map(add_rounding_noise), choices)
        pairs = replace(self.partition, expected=expected).pair_outputs().values()
        return max(compute_score(*pair).value for pair in pairs)


def build_error_map(label: str, z: Tensor, axis_names: Sequence[str]) -> ErrorMap:
    """The last axis of `z` is horizontal, and all others are flattened into the vertical one."""
    matrix = z.abs().clamp_max(1e6).float().reshape(-1, z.shape[-1] if z.ndim else 1)
    cells = F.adaptive_max_pool2d(matrix[None].cpu(), tuple(map(min, matrix.shape, ERROR_MAP_SHAPE)))[0]
    return ErrorMap(
        tensor=label,
        shape=list(matrix.shape),
        down=" × ".join(axis_names[:-1]),
        across=axis_names[-1] if axis_names else "",
        z=[[float(f"{cell:.2g}") for cell in row] for row in cells.tolist()],
    )


def sum_squares(z: Tensor) -> float:
    return z.clamp(-1e9, 1e9).square().sum().item()


def find_argmax(values: Tensor) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(int(values.argmax()), values.shape))


def describe_extent(mask: Tensor, axis_names: Sequence[str]) -> Iterator[str]:
    """Yield a phrase for each axis along which `mask` is confined to one index or one contiguous range."""
    if mask.sum() < 2:
        return
    for axis, name in enumerate(axis_names):
        indices = mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1).nonzero().flatten().tolist()
        first, last, end = indices[0], indices[-1], mask.shape[axis] - 1
        if first == last and end:
            yield {0: f"first {name} only", end: f"last {name} only"}.get(first, f"{name} {first} only")
        elif len(indices) == last - first + 1 <= end and mask.sum() >= 2 * len(indices):
            yield f"from {name} {first} on" if last == end else f"from {name} {first} to {last}"
