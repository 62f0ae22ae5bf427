"""The Triton implementation of 2-D pooling.

`functional` validates a call, `dispatch` selects one or two passes, and each pass launches one kernel.

Terms used in this package:

- tap: one position of a window.
- plane: the [H, W] matrix of one image and channel. In NHWC, the tile kernel treats an image as one plane.
- src, dst: the tensors that a kernel reads and writes. They are x and y forward, and dy and dx backward.
- argmax: the index, within its window, of the tap that holds the maximum. Forward saves it for backward.
- counted padding: the padding that counts in an average's divisor, which is either all of it or 0.
"""
