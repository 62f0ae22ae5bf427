"""The cache of expected outputs that a case's runners share."""

from dataclasses import replace

import pytest
import torch

import opstudy
from opstudy.check.case_instance import CaseInstance
from opstudy.core.tensors import Tensors
from opstudy.families.pooling import FAMILY, reference
from opstudy.families.pooling.indices import encode_indices, find_first_argmax, gather_values

CASE = {"shape": "1x4x6x6", "mode": "max", "window": 2, "data": "ties"}


@pytest.fixture
def recording_family(monkeypatch):
    """Pooling with one partition per plane, and the phase of each evaluation of its reference."""
    monkeypatch.setattr(reference, "CHUNK_SIZE", 36)
    phases = []

    def record_phase(case, t, phase):
        phases.append(phase)
        return FAMILY.reference(case, t, phase)

    return replace(FAMILY, reference=record_phase), phases


def gather_outputs(case, t, winners):
    return gather_values(t.x.clone(), winners), encode_indices(case, winners)


def pool_first(case, t):
    return gather_outputs(case, t, find_first_argmax(case, t.x.detach()))


def pool_last(case, t):
    return gather_outputs(case, t, 35 - find_first_argmax(case, t.x.detach().flip(2, 3)).flip(2, 3))


def get_statuses(family, *runners):
    results = opstudy.study(family, cases=[CASE], runners=runners, device="cpu", timed=False)
    return {row["status"] for row in results.rows}


def test_runners_with_equal_choices_share_each_reference(recording_family):
    family, phases = recording_family
    assert get_statuses(family, "torch", "torch-indexed", pool_first) == {"pass"}
    assert phases == ["forward"] * 4 + ["train"] * 4


def test_runner_with_other_choices_gets_a_new_reference(recording_family):
    family, phases = recording_family
    assert get_statuses(family, pool_first, pool_last, "torch") == {"pass"}
    assert phases.count("train") == 12


@pytest.mark.parametrize(("cache_bytes", "recomputed_count"), [(0, 4), (250, 2), (10_000, 0)])
def test_cache_keeps_only_partitions_that_fit(recording_family, monkeypatch, cache_bytes, recomputed_count):
    family, phases = recording_family
    monkeypatch.setattr(CaseInstance, "cache_bytes", cache_bytes)
    assert get_statuses(family, "torch", pool_first) == {"pass"}
    assert phases.count("forward") == 4 + recomputed_count


def test_cached_choice_is_copied_from_runner_buffer():
    family = replace(FAMILY, follow=lambda case, t, outputs: Tensors(winners=outputs.indices))
    case = FAMILY.case(**CASE | {"data": "normal"})
    instance, forward = CaseInstance(family, case, "float32", torch.device("cpu"), 0), FAMILY.phases[0]
    t = instance.inputs
    winners = find_first_argmax(case, t.x)
    for _ in range(2):
        outputs = Tensors(y=gather_values(t.x, winners), indices=winners)
        assert instance.score_outputs(forward, t, outputs).score.passed
        winners.zero_()
