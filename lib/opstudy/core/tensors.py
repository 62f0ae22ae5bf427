"""Named tensors, tensor utilities, and the seeded generator of inputs."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

# Large tensors are processed in chunks of this many elements, which bounds the float64 scratch memory.
CHUNK_SIZE = 2**24
INTEGER_DTYPE_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Tensors(SimpleNamespace):
    """A namespace whose attributes are each a tensor, a list of tensors, or None."""

    def leaves(self) -> Iterator[tuple[str, Any]]:
        """Yield every tensor with its name, such as "x" or "params[2]"."""
        for name, value in vars(self).items():
            if isinstance(value, list):
                yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
            elif value is not None:
                yield name, value

    def map(self, function: Callable[[Any], Any]) -> "Tensors":
        """Return the same structure with each tensor replaced by `function(tensor)`."""
        return self.map_named(lambda _, tensor: function(tensor))

    def map_named(self, function: Callable[[str, Any], Any]) -> "Tensors":
        """Return the same structure with each tensor replaced by `function(attribute_name, tensor)`."""

        def map_attribute(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [function(name, item) for item in value]
            return None if value is None else function(name, value)

        return Tensors(**{name: map_attribute(name, value) for name, value in vars(self).items()})

    def at(self, index: Any) -> "Tensors":
        """Return the same structure with each tensor replaced by `tensor[index]`."""
        return self.map(lambda tensor: tensor[index])

    def replace(self, **changes: Any) -> "Tensors":
        """Return a shallow copy with the attributes in `changes` added or replaced."""
        return Tensors(**vars(self) | changes)

    def only(self, names: Sequence[str]) -> "Tensors":
        """Return the attributes in `names`, in that order, omitting those that are absent or None."""
        return Tensors(**{name: vars(self)[name] for name in names if vars(self).get(name) is not None})

    def without(self, names: Sequence[str]) -> "Tensors":
        """Return a shallow copy without the attributes in `names`."""
        return Tensors(**{name: value for name, value in vars(self).items() if name not in names})

    def __repr__(self) -> str:
        return f"Tensors({', '.join(f'{name}: {list(leaf.shape)}' for name, leaf in self.leaves())})"


def get_storage_dtype(dtype: str) -> torch.dtype:
    """Return the torch dtype of the main tensors in a study whose dtype is named `dtype`."""
    return torch.float32 if dtype == "amp" else getattr(torch, dtype)


def view_as_integers(tensor: Tensor) -> Tensor:
    """Return `tensor` reinterpreted as integers, for bitwise comparison in which NaN equals NaN."""
    return tensor.view(INTEGER_DTYPE_BY_SIZE[tensor.element_size()])


def has_same_layout(tensor: Tensor, other: Tensor) -> bool:
    """Return whether two tensors of one shape have equal strides, ignoring axes of size 1."""
    if tensor.stride() == other.stride():
        return True
    axes = zip(tensor.shape, tensor.stride(), other.stride(), strict=True)
    return tensor.numel() == 0 or all(
        size == 1 or stride == other_stride for size, stride, other_stride in axes
    )


def iter_chunks(shape: Sequence[int], limit: int = CHUNK_SIZE) -> Iterator[tuple[slice, ...]]:
    """Yield indices that split `shape` along its leading axes into chunks of at most `limit` elements."""
    if torch.Size(shape).numel() <= limit:
        yield ()
        return
    row_count = max(1, limit // torch.Size(shape[1:]).numel())
    for start in range(0, shape[0], row_count):
        yield from ((slice(start, start + row_count), *inner) for inner in iter_chunks(shape[1:], limit))


def format_chunk(chunk: tuple[slice, ...]) -> str:
    """Return an index from `iter_chunks` as text, such as "[0:4, 8:16]", or "" for the entire tensor."""
    return f"[{', '.join(f'{part.start}:{part.stop}' for part in chunk)}]" if chunk else ""


class Draw:
    """A generator of random tensors on one device. It does not advance torch's global generator."""

    def __init__(self, dtype: str, device: torch.device, seed: object) -> None:
        self.dtype, self.device = dtype, device
        self.storage = get_storage_dtype(dtype)
        self.generator = torch.Generator(device).manual_seed(zlib.crc32(str(seed).encode()))

    def normal(self, *shape: int, scale: float = 1) -> Tensor:
        """Return float32 samples of N(0, scale²). Round them with `stored` after any further arithmetic."""
        return self._allocate(shape).normal_(0, scale, generator=self.generator)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        """Return float32 samples that are uniform between `low` and `high`."""
        return self._allocate(shape).uniform_(low, high, generator=self.generator)

    def sample_symmetric(self, *shape: int, bound: float) -> Tensor:
        """Return float32 samples that are uniform between −`bound` and `bound`."""
        return self.uniform(*shape, low=-bound, high=bound)

    def fill_vector(
        self, size: int, sample: Callable[[int], Tensor], dtype: torch.dtype | None = None
    ) -> Tensor:
        """Return a vector of `size` elements in `dtype`, by default the storage dtype.

        `sample(count)` is called for one chunk at a time, which bounds the float32 scratch memory.
        """
        vector = torch.empty(size, dtype=dtype or self.storage, device=self.device)
        for chunk in vector.split(CHUNK_SIZE):
            chunk.copy_(sample(len(chunk)))
        return vector

    def stored(self, **tensors: Any) -> Tensors:
        """Round the floating-point `tensors` to the storage dtype. Integers and booleans stay as given."""
        return Tensors(**tensors).map(lambda x: x.to(self.storage) if x.is_floating_point() else x)

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)
