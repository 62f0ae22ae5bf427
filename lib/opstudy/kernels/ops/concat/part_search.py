"""The search for the part that holds a column of the matrix layout, using only kernel arguments."""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl

from opstudy.kernels.ops.concat.addresses import decode_address, encode_addresses

# The number of parts is rounded up to one of these, which limits the number of compiled kernels.
SEARCH_CAPACITIES = (4, 8, 16, 24, 32)


class PartSearchTable:
    """The arguments of `find_part`. `byte_widths` maps part ids to widths, and a column has `unit_bytes`."""

    def __init__(self, byte_widths: dict[int, int], unit_bytes: int) -> None:
        boundaries = [*accumulate((width // unit_bytes for width in byte_widths.values()), initial=0)]
        capacity = next(capacity for capacity in SEARCH_CAPACITIES if capacity >= len(byte_widths))
        unused_count = capacity - len(byte_widths)
        self.total_width = boundaries[-1]
        self._part_ids = [*byte_widths] + [min(byte_widths)] * unused_count
        boundaries += [self.total_width] * unused_count
        # 2·boundary + 3 is odd and greater than 1, so Triton never specializes on it.
        self.encoded_boundaries = tuple(2 * boundary + 3 for boundary in boundaries)

    def select_addresses(self, part_addresses: Sequence[int]) -> tuple[int, ...]:
        """Return the encoded address of each entry. Empty parts have no entry."""
        return encode_addresses([part_addresses[part_id - 1] for part_id in self._part_ids])


@triton.jit
def find_part(column: tl.tensor, addresses: tl.tuple, boundaries: tl.tuple) -> tuple[tl.tensor, ...]:
    """Return the address, first column and width of the part that holds `column`. The tuples are encoded."""
    address, start, end = addresses[0], boundaries[0], boundaries[1]
    for index in tl.static_range(1, len(addresses)):
        mask = 2 * column + 3 >= boundaries[index]
        address = tl.where(mask, addresses[index], address)
        start, end = tl.where(mask, boundaries[index], start), tl.where(mask, boundaries[index + 1], end)
    return decode_address(address), (start - 3) >> 1, (end - start) >> 1
