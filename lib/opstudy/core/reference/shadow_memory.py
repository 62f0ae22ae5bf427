"""The float64 value and the variance of each element of each tensor, kept beside the tensor's storage.

A view shares its base's storage, so views and in-place writes through them need no rules.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opstudy.core.noisy import Noisy

# Variances saturate here, so that only an infinite value makes one overflow.
MAX_VARIANCE = 1e150


class NoisyIndices(Noisy):
    """Indices that an op selected by value. `candidates` marks the elements that may replace them."""

    def __init__(self, indices: Noisy, candidates: Tensor) -> None:
        super().__init__(indices.raw, indices.variance)
        self.candidates = candidates


@dataclass
class Shadow:
    # Flat buffers that are indexed like the storage. An integer tensor holds its own value.
    value: Tensor | None = None
    variance: Tensor | None = None
    candidates: Tensor | None = None
    # By the dtype that was rounded to: the fewest independent errors that the elements have in common.
    source_counts: dict[torch.dtype, float] = field(default_factory=dict)


def view_like(buffer: Tensor, tensor: Tensor) -> Tensor:
    return buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class ShadowMemory:
    """A tensor that was never written, such as an input or a constant, is exact."""

    def __init__(self) -> None:
        self._shadows = WeakIdKeyDictionary()

    def get_shadow(self, tensor: Tensor) -> Shadow:
        return self._shadows.setdefault(tensor.untyped_storage(), Shadow())

    def read(self, tensor: Tensor) -> Noisy:
        shadow = self.get_shadow(tensor)
        value = tensor.detach() if shadow.value is None else view_like(shadow.value, tensor)
        variance = None if shadow.variance is None else view_like(shadow.variance, tensor)
        noisy = Noisy(value, variance, tensor.dtype if tensor.is_floating_point() else None)
        return noisy if shadow.candidates is None else NoisyIndices(noisy, shadow.candidates)

    def write(self, tensor: Tensor, noisy: Noisy) -> None:
        shadow, size = self.get_shadow(tensor), tensor.untyped_storage().nbytes() // tensor.itemsize
        shadow.candidates = noisy.candidates if isinstance(noisy, NoisyIndices) else None
        is_native = noisy.variance is None and shadow.value is None and noisy.raw.dtype == tensor.dtype
        if tensor.is_floating_point() and not is_native:
            if shadow.value is None:
                shadow.value = tensor.detach().as_strided([size], [1], 0).to(torch.float64, copy=True)
            view_like(shadow.value, tensor).copy_(noisy.raw)
        else:
            tensor.data.copy_(noisy.raw)
        if shadow.variance is None and noisy.variance is not None:
            shadow.variance = tensor.new_zeros(size, dtype=torch.float64)
        if shadow.variance is not None:
            variance = view_like(shadow.variance, tensor).copy_(noisy.get_variance())
            # An infinite or NaN value, such as a masked score, is exact.
            variance.nan_to_num_(0, 0).clamp_(0, MAX_VARIANCE)
