"""Other projects' tolerance checks, applied to an output and the same float64 reference."""

from collections.abc import Callable

import torch
from torch import Tensor


def is_accepted_by_assert_close(actual: Tensor, expected: Tensor) -> bool:
    try:
        torch.testing.assert_close(actual, expected.to(actual.dtype), equal_nan=True)
    except AssertionError:
        return False
    return True


def is_accepted_by_miopen(actual: Tensor, expected: Tensor) -> bool:
    """The RMS error, divided by the largest magnitude in either tensor, is at most 80 ε."""
    epsilon = torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
    scale = torch.maximum(actual.double().abs().max(), expected.abs().max())
    return bool((actual - expected).square().mean().sqrt() <= 80 * epsilon * scale)


def is_accepted_by_megengine(actual: Tensor, expected: Tensor) -> bool:
    """Every error, divided by the larger of the two magnitudes and 1, is at most 1e-3."""
    scale = torch.maximum(actual.double().abs(), expected.abs()).clamp_min(1)
    return bool(((actual - expected).abs() <= 1e-3 * scale).all())


BASELINE_TOLERANCES: dict[str, Callable[[Tensor, Tensor], bool]] = {
    "assert_close": is_accepted_by_assert_close,
    "MIOpen": is_accepted_by_miopen,
    "MegEngine": is_accepted_by_megengine,
}
