"""The matmul that the LSTM and the RNN cell are built on."""

from opstudy.kernels.matmul.functional import matmul

__all__ = ["matmul"]
