"""Counts the bytes that a function reads from its inputs, and the elements that it keeps alive."""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from opstudy.core.reference.operation import get_op_name, list_tensors

# These ops read no more of their first operand than they return.
GATHER_OPS = ("embedding", "gather", "index", "index_select", "nll_loss_forward", "take")
# In a check, a live element has a float64 value and variance, and a rule has temporaries for its operands.
BYTES_PER_LIVE_ELEMENT, BYTES_PER_LARGEST_ELEMENT = 40, 64


class TrafficCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._peak_count = self._largest_count = 0
        # Both are by storage.
        self._element_counts, self._bytes_read = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = op(*args, **kwargs or {})
        operands, results = list_tensors([args, kwargs]), list_tensors(returned)
        for index, x in enumerate([] if op.is_view else operands):
            count = results[0].numel() if index == 0 and get_op_name(op) in GATHER_OPS else x.numel()
            self._bytes_read[x.untyped_storage()] = self.get_bytes_read(x) + count * x.itemsize
        for x in operands + results:
            self._element_counts[x.untyped_storage()] = x.untyped_storage().nbytes() // x.itemsize
            self._largest_count = max(self._largest_count, x.numel())
        self._peak_count = max(self._peak_count, sum(self._element_counts.values()))
        return returned

    def get_bytes_read(self, tensor: Tensor) -> int:
        """Return the bytes that were read from the storage of `tensor`, counting each at most once."""
        return int(min(self._bytes_read.get(tensor.untyped_storage(), 0), tensor.untyped_storage().nbytes()))

    def estimate_check_bytes(self) -> int:
        return BYTES_PER_LIVE_ELEMENT * self._peak_count + BYTES_PER_LARGEST_ELEMENT * self._largest_count
