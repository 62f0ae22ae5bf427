"""The positions of the pooling windows along one axis of an image."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Axis:
    # -2 for the height axis, -1 for the width axis.
    dim: int
    size: int
    window: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def span(self) -> int:
        """The extent of a window, including the gaps that dilation leaves."""
        return self.dilation * (self.window - 1) + 1

    @property
    def output_size(self) -> int:
        """The number of windows. ceil_mode adds a partial one, unless it would start beyond the image."""
        last_offset = self.size + 2 * self.padding - self.span
        if not self.ceil_mode:
            return last_offset // self.stride + 1
        count = -(-last_offset // self.stride) + 1
        return count - 1 if (count - 1) * self.stride >= self.size + self.padding else count

    @property
    def overhang(self) -> int:
        """The number of positions by which the last window extends beyond the image."""
        return max(0, (self.output_size - 1) * self.stride + self.span - self.padding - self.size)

    @property
    def windows_per_element(self) -> float:
        """The mean number of windows that contain an input element, and at least 1."""
        return max(1, self.output_size * min(1, self.window / self.size))

    def get_window_starts(self, device: torch.device) -> Tensor:
        """Return each window's first position, shaped to broadcast along this axis."""
        starts = torch.arange(self.output_size, device=device) * self.stride - self.padding
        return starts[:, None] if self.dim == -2 else starts

    def count_taps(self, device: torch.device, margin: int = 0) -> Tensor:
        """Return how many of each window's positions lie in the image, extended by `margin` on both sides."""

        def count_taps_before(position: int) -> Tensor:
            return (-((self.get_window_starts(device) - position) // self.dilation)).clamp(0, self.window)

        return count_taps_before(self.size + margin) - count_taps_before(-margin)

    def unfold_windows(self, x: Tensor, fill: float) -> Tensor:
        """Pad `x` with `fill`, and return its windows along this axis, with the taps on a new last axis."""
        padded = F.pad(x, (0, 0) * (-1 - self.dim) + (self.padding, self.overhang), value=fill)
        windows = padded.unfold(self.dim, self.span, self.stride)[..., :: self.dilation]
        return windows.narrow(self.dim - 1, 0, self.output_size)

    def scatter_add(self, y: Tensor) -> Tensor:
        """Return, for each input position, the sum of `y` over the windows that contain it."""
        y = y.movedim(self.dim, 0)
        x = y.new_zeros(self.padding + self.size + self.overhang, *y.shape[1:])
        for offset in range(0, self.span, self.dilation):
            x[offset :: self.stride][: self.output_size] += y
        return x[self.padding :][: self.size].movedim(0, self.dim)
