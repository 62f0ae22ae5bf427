"""The size arithmetic of pooling along one spatial axis."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PoolingAxis:
    """The input size and the window parameters of the height axis or the width axis."""

    size: int
    window: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def padded_size(self) -> int:
        return self.padding + self.size + self.padding

    @property
    def span(self) -> int:
        """The number of positions from a window's first tap to its last, inclusive."""
        return self.window + (self.window - 1) * (self.dilation - 1)

    @property
    def window_starts(self) -> range:
        """The input position of each window's first tap. Positions in the leading padding are negative.

        With `ceil_mode`, the last window may extend up to `stride - 1` positions beyond the padding, and is
        dropped if it starts after the input.
        """
        max_end = self.size + self.padding + (self.stride - 1 if self.ceil_mode else 0)
        starts = range(-self.padding, max_end - self.span + 1, self.stride)
        return starts[:-1] if self.ceil_mode and starts and starts[-1] >= self.size else starts

    @property
    def output_size(self) -> int:
        return len(self.window_starts)

    @property
    def overhang(self) -> int:
        """The number of positions by which the last window extends beyond the input."""
        return max(self.window_starts[-1] + self.span - self.size, 0)
