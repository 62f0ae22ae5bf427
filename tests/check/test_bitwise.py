"""Bitwise comparison and checksums."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from opstudy import Tensors
from opstudy.check.bitwise import MAX_GROUPED_HOST_ELEMENTS, BitwiseComparison, start_checksum
from opstudy.core.tensors import view_as_integers

SIZES = [1, 7, MAX_GROUPED_HOST_ELEMENTS, MAX_GROUPED_HOST_ELEMENTS + 9, 2**16 + 9]


def compute_checksum(tensors):
    return start_checksum(Tensors(y=tensors))()


@given(st.integers(2, 5000), st.data())
def test_checksum_detects_swap_and_sign_change(size, data):
    x = torch.arange(1.0, size + 1)
    indices = data.draw(st.lists(st.integers(0, size - 1), min_size=2, max_size=2, unique=True))
    swapped = x.index_put((torch.tensor(indices),), x[indices[::-1]])
    assert len(set(map(compute_checksum, (x, x.clone(), swapped, -x)))) == 3


@given(st.lists(st.sampled_from(SIZES), min_size=1, max_size=4), st.data())
def test_one_flipped_bit_among_many_tensors_is_found(sizes, data):
    dtypes = st.sampled_from([torch.int8, torch.bfloat16, torch.float32])
    originals = [
        torch.ones(2 * size, dtype=data.draw(dtypes))[1 :: data.draw(st.integers(1, 2))] for size in sizes
    ]
    copies = [x.clone() for x in originals]
    pairs = list(zip(originals, copies, strict=True))
    assert BitwiseComparison(pairs).find_unequal() == []
    assert compute_checksum(originals) == compute_checksum(copies)
    index = data.draw(st.integers(0, len(sizes) - 1))
    view_as_integers(copies[index])[data.draw(st.integers(0, len(copies[index]) - 1))] ^= 1
    assert BitwiseComparison(pairs).find_unequal() == [index]
    assert compute_checksum(originals) != compute_checksum(copies)
