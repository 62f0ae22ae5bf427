"""The Triton implementation of concat and split.

Both copy between a concatenated tensor and its parts: concat's sources or split's results. `plan` describes
the copy as `regions` and selects one of four kernels. `strided_copy` handles any regions. The other three
need the matrix layout, in which each part is a contiguous [row_count, width] matrix and the concatenated
tensor is the contiguous [row_count, total_width] matrix that has the parts as consecutive column ranges:

- `linear_copy` for small tensors, widths that are multiples of 16 bytes, and long rows.
- `interleave` for rows of a few elements.
- `word_gather` for many short rows of any width.
"""
