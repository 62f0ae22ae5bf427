"""A CaseInstance is one case in one dtype on one device: its inputs, and the scoring of outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from opstudy.check.bitwise import is_identical
from opstudy.check.verdict import Score, compute_scores
from opstudy.core.case import Case
from opstudy.core.device import get_memory_capacity
from opstudy.core.errors import FamilyError, UsageError, is_out_of_memory
from opstudy.core.family import Family, yield_single_partition
from opstudy.core.noisy import Noisy
from opstudy.core.phases import Phase
from opstudy.core.tensors import Draw, Tensors


@dataclass(frozen=True)
class Partition:
    """An independent part of a case, with the runner's outputs and the expected ones."""

    label: str
    inputs: Tensors
    outputs: Tensors
    expected: Tensors

    def pair_outputs(self) -> dict[str, tuple[Tensor, Noisy]]:
        """Return the actual and the expected tensor of each output, by name."""
        actual = dict(self.outputs.leaves())
        return {name: (actual[name], expected) for name, expected in self.expected.leaves()}


@dataclass(frozen=True)
class Verdict:
    score: Score
    # For a failure: the partition, and the names of the outputs that failed, in the order of their return.
    partition: Partition | None = None
    failed_outputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class CachedReference:
    """A partition's expected outputs, valid for every runner that makes the same `Family.follow` choices."""

    choices: Tensors
    expected: Tensors

    @cached_property
    def nbytes(self) -> int:
        tensors = [tensor for _, noisy in self.expected.leaves() for tensor in (noisy.raw, noisy.variance)]
        tensors += [choice for _, choice in self.choices.leaves()]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


class CaseInstance:
    def __init__(self, family: Family, case: Case, dtype: str, device: torch.device, seed: int) -> None:
        self.family, self.dtype, self.device = family, dtype, device
        self.case = case.as_executed()
        # The name is only a label, so it must not change the values.
        self._seed = (seed, case.copy_with(name="").id)
        # By phase name, then by partition label. Only the latest phase is kept.
        self._reference_cache: dict[str, dict[str, CachedReference]] = {}

    @cached_property
    def check_bytes(self) -> int:
        """The memory needed to check the case."""
        return self.family.estimate_memory(self.case, self.dtype)

    @cached_property
    def cache_bytes(self) -> int:
        """The additional memory in which partitions' expected outputs are kept for the next runner."""
        is_cacheable = self.family.pieces is not yield_single_partition and not self.family.state
        has_capacity = 3 * self.check_bytes < get_memory_capacity(self.device)
        return self.check_bytes // 2 if is_cacheable and has_capacity else 0

    @cached_property
    def call_bytes(self) -> int:
        """The approximate memory of one call, with two copies of its inputs but without the reference."""
        return min(3 * self.family.get_max_bytes_moved(self.case, self.dtype), self.check_bytes)

    def draw_inputs(self, seed_suffix: str = "inputs") -> Tensors:
        with self._attribute_errors_to("inputs"):
            return self.family.inputs(self.case, self._make_draw(seed_suffix))

    @cached_property
    def inputs(self) -> Tensors:
        return self.draw_inputs()

    @cached_property
    def alternate_inputs(self) -> Tensors:
        """Other values of the same shapes, which expose a runner that returns a stale result."""
        return self.family.decoy(self.inputs) if self.family.decoy else self.draw_inputs("decoy")

    def iter_feeds(self, t: Tensors) -> Iterator[Tensors]:
        with self._attribute_errors_to("feeds"):
            yield from self.family.feeds(self.case, self._make_draw("feeds"), t)

    def iter_partitions(self, phase: Phase, t: Tensors, outputs: Tensors) -> Iterator[Partition]:
        use_cache = t is vars(self).get("inputs")
        input_parts, output_parts = (self.family.pieces(self.case, t, tensors) for tensors in (t, outputs))
        for (label, inputs), (_, actual) in zip(input_parts, output_parts, strict=True):
            if self.device.type == "mps":  # It has no float64.
                inputs, actual = inputs.map(Tensor.cpu), actual.map(Tensor.cpu)
            choices = self.get_choices(inputs, actual)
            if use_cache:
                expected = self._get_cached_reference(phase, label, inputs, choices)
            else:
                expected = self.compute_reference(phase, inputs.map(Noisy), choices)
            yield Partition(label, inputs, actual, expected)

    def score_outputs(self, phase: Phase, t: Tensors, outputs: Tensors) -> Verdict:
        worst = Verdict(Score())
        for partition in self.iter_partitions(phase, t, outputs):
            pairs = partition.pair_outputs()
            scores = dict(zip(pairs, compute_scores(list(pairs.values())), strict=True))
            max_score = max(scores.values(), default=Score())
            if max_score > worst.score:
                failed_outputs = tuple(name for name, score in scores.items() if not score.passed)
                worst = Verdict(max_score, partition if failed_outputs else None, failed_outputs)
        return worst

    def get_choices(self, t: Tensors, outputs: Tensors) -> Tensors:
        """Return which of several correct answers `outputs` is, as extra inputs for the reference."""
        return self.family.follow(self.case, t, outputs) if self.family.follow else Tensors()

    def compute_reference(self, phase: Phase, noisy_inputs: Tensors, choices: Tensors) -> Tensors:
        t = noisy_inputs.replace(**vars(choices.map(Noisy)))
        with self._attribute_errors_to("reference"):
            return self.family.reference(self.case, t, phase.name)

    def get_expected_outputs(self, phase: Phase) -> Tensors:
        """Return the cached reference of an unpartitioned case. Raises FamilyError if it cannot be judged."""
        return self._get_cached_reference(phase, "", self.inputs, Tensors())

    def clear_cache(self) -> None:
        """Free the inputs and the expected outputs. They are computed again when they are needed."""
        self._reference_cache.clear()
        for name in ("inputs", "alternate_inputs"):
            vars(self).pop(name, None)

    def _get_cached_reference(self, phase: Phase, label: str, t: Tensors, choices: Tensors) -> Tensors:
        cache = self._reference_cache.get(phase.name, {})
        self._reference_cache = {phase.name: cache}
        if label in cache and is_identical(choices, cache[label].choices):
            return cache[label].expected
        cache.pop(label, None)
        # The newest entry is not counted: `check_bytes` includes it.
        if sum(entry.nbytes for entry in cache.values()) > self.cache_bytes:
            cache.popitem()
        choices = choices.map(Tensor.clone)  # They may be in a buffer that the runner will overwrite.
        cache[label] = CachedReference(choices, self.compute_reference(phase, t.map(Noisy), choices))
        return cache[label].expected

    def _make_draw(self, seed_suffix: str) -> Draw:
        return Draw(self.dtype, self.device, (*self._seed, seed_suffix))

    @contextmanager
    def _attribute_errors_to(self, function_name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if isinstance(error, UsageError):
                raise FamilyError(f"{self.family.name}, case {self.case.id}: {error}") from error
            raise FamilyError(
                f"the {self.family.name} family's `{function_name}` raised {type(error).__name__} on case "
                f"{self.case.id}: {error}"
            ) from error
