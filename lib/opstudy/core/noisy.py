"""Float64 tensors that carry the variance of a correct implementation's rounding error.

Every operation adds one rounding to its dtype and propagates its operands' variance to first order.
docs/verdict.md has the formulas.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

FLOAT32_ROUNDOFF = 2.0**-24
# relu must return exactly zero for an input that is this many standard deviations below zero.
RELU_MARGIN_SIGMAS = 8


def get_unit_roundoff(dtype: torch.dtype) -> float:
    """Return u, the largest relative error of one rounding to `dtype`."""
    return torch.finfo(dtype).eps / 2


def compute_rounding_variance(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Return (u · max(|value|, smallest normal))², the variance assigned to one rounding to `dtype`."""
    u = get_unit_roundoff(dtype)
    return (value * u).square_().clamp_min_((torch.finfo(dtype).tiny * u) ** 2)


def compute_accumulation_factor(dtype: torch.dtype, terms: Any, stores: Any) -> Any:
    """Return the variance that accumulating a sum v of terms t adds, as a multiple of v² + Σt².

    The sum has `terms` terms and a float32 accumulator, which is rounded to `dtype` `stores` times.
    """
    return (terms * FLOAT32_ROUNDOFF**2 + (stores - 1) * get_unit_roundoff(dtype) ** 2) / 3


def estimate_independent_errors(
    sum_count: int, sums_per_term: float, dtype: torch.dtype, terms: float, stores: float = 1
) -> float:
    """Return the effective sample size of the errors of `sum_count` sums that have terms in common.

    A running sum is a multiple of its ulp, so the error of adding a term depends only on that term and on
    the running sum's exponent. The `sums_per_term` sums that contain a term therefore repeat its error, and
    they also have nearly the same partial sums. Their final roundings are independent. For terms with zero
    mean, E[v²] = Σt², so accumulation adds the variance 2·factor·Σt², and the two roundings of an average
    add 2·u²·Σt². Two overlapping sums thus have a correlation of at most r = factor / (factor + u²), and
    their squared errors one of r². That multiplies the variance of the mean of z² by up to
    1 + (sums_per_term − 1)·r².
    """
    factor = compute_accumulation_factor(dtype, terms, stores)
    correlation = factor / (factor + get_unit_roundoff(dtype) ** 2)
    return float(sum_count / (1 + (sums_per_term - 1) * correlation**2))


def get_coarser_dtype(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    return max(first, second, key=get_unit_roundoff)


class Noisy:
    """A reference value `raw`, the `variance` of its error, and the `dtype` that an implementation uses.

    A `variance` of None means that the value is exact. `dtype` defaults to that of `raw`.
    """

    def __init__(self, raw: Tensor, variance: Tensor | None = None, dtype: torch.dtype | None = None) -> None:
        # An exact value is converted to float64 only when arithmetic needs it, which saves memory.
        self.raw = raw
        self.variance = variance
        # Integers and booleans do not limit the precision of the arithmetic that they enter.
        self.dtype = dtype or (raw.dtype if raw.is_floating_point() else torch.float64)
        # An upper bound on the number of independent errors among the elements.
        self.error_source_count = math.inf

    @classmethod
    def of(cls, operand: Noisy | Tensor | float) -> Noisy:
        """Return `operand` as a Noisy. A tensor or float is exact and does not limit a result's precision."""
        if isinstance(operand, Noisy):
            return operand
        return cls(torch.as_tensor(operand, dtype=torch.float64))

    @classmethod
    def scalar(cls, coefficient: float) -> Noisy:
        """Return a `coefficient` that an implementation computes in float32, such as a power."""
        value = torch.tensor(coefficient, dtype=torch.float64)
        return cls(value, (2 * FLOAT32_ROUNDOFF * value).square(), torch.float32)

    @classmethod
    def join(cls, combine: Callable[[list[Tensor]], Tensor], parts: Sequence[Noisy]) -> Noisy:
        """Return `combine(parts)`, for a function such as `torch.stack` that only moves data."""
        raw = combine([part.raw for part in parts])
        if all(part.variance is None for part in parts):
            return cls(raw, None, parts[0].dtype)
        return cls(raw, combine([part.get_variance() for part in parts]), parts[0].dtype)

    @cached_property
    def value(self) -> Tensor:
        """The value in float64."""
        return self.raw.double()

    @cached_property
    def squared(self) -> Tensor:
        return self.value.square()

    @cached_property
    def distinct_count(self) -> Tensor:
        """The number of distinct values, as a scalar tensor. Unlike `unique`, this does not synchronize."""
        values = self.value.flatten()
        # On a CPU, NumPy sorts ten times as fast as PyTorch.
        ordered = torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values
        return (ordered[1:] != ordered[:-1]).sum(dtype=torch.float64).add_(1)

    @property
    def shape(self) -> torch.Size:
        return self.raw.shape

    @cached_property
    def T(self) -> Noisy:
        """The transpose of the last two axes."""
        return self.moved(lambda x: x.mT)

    def get_variance(self) -> Tensor:
        """Return the variance as a tensor, which is zero for an exact value."""
        return torch.zeros_like(self.raw, dtype=torch.float64) if self.variance is None else self.variance

    def moved(self, move: Callable[[Tensor], Tensor]) -> Noisy:
        """Return `move(self)`, for a function that only moves data and so adds no variance."""
        return Noisy(move(self.raw), None if self.variance is None else move(self.variance), self.dtype)

    def __getitem__(self, index: Any) -> Noisy:
        return self if isinstance(index, tuple) and not index else self.moved(lambda x: x[index])

    def where(self, mask: Tensor) -> Noisy:
        """Return this value where `mask` is true, and an exact zero elsewhere."""
        return self.moved(lambda x: x.where(mask, 0))

    def to(self, dtype: torch.dtype) -> Noisy:
        """Return this value cast to `dtype`, which adds a rounding unless `dtype` is wider."""
        if dtype.itemsize > self.dtype.itemsize:
            return Noisy(self.raw, self.variance, dtype)
        return _propagate(self.value, dtype, (self, None))

    def __neg__(self) -> Noisy:
        return Noisy(-self.raw, self.variance, self.dtype)

    def __add__(self, other: Noisy | Tensor | float) -> Noisy:
        other = Noisy.of(other)
        return _propagate(
            self.value + other.value, self._get_result_dtype(other), (self, None), (other, None)
        )

    def __sub__(self, other: Noisy | Tensor | float) -> Noisy:
        return self + -Noisy.of(other)

    def __rsub__(self, other: float) -> Noisy:
        return -self + other

    def __mul__(self, other: Noisy | Tensor | float) -> Noisy:
        other = Noisy.of(other)
        product = self.value * other.value
        return _propagate(product, self._get_result_dtype(other), (self, other.value), (other, self.value))

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Noisy | Tensor | float) -> Noisy:
        other = Noisy.of(other)
        ratio, dtype = self.value / other.value, self._get_result_dtype(other)
        return _propagate(ratio, dtype, (self, 1 / other.value), (other, ratio / other.value))

    def __rtruediv__(self, other: float) -> Noisy:
        return Noisy.of(other) / self

    def __matmul__(self, other: Noisy) -> Noisy:
        return MatmulAccumulator(self, other).compute_total()

    def sqrt(self) -> Noisy:
        root = self.value.sqrt()
        # The derivative is infinite at zero, but an input error δ changes the root by at most √δ.
        bounded_root = root if self.variance is None else root.maximum(self.variance.sqrt().sqrt() / 2)
        return _propagate(root, self.dtype, (self, 0.5 / bounded_root.clamp_min(1e-100)))

    def exp(self) -> Noisy:
        power = self.value.exp()
        # exp2(x · log₂e) rounds its argument first, which adds a relative error proportional to |x|.
        error = (4 + self.value.abs().nan_to_num(posinf=0)) * FLOAT32_ROUNDOFF * power
        return self._apply_function(power, power, error)

    def tanh(self) -> Noisy:
        tanh = self.value.tanh()
        return self._apply_function(tanh, 1 - tanh * tanh, self._compute_tanh_error(tanh))

    def sigmoid(self) -> Noisy:
        sigmoid = self.value.sigmoid()
        error = self._compute_tanh_error(2 * sigmoid - 1) / 2
        return self._apply_function(sigmoid, sigmoid * (1 - sigmoid), error)

    def relu(self) -> Noisy:
        variance = self.get_variance()
        may_be_positive = self.value > -RELU_MARGIN_SIGMAS * variance.sqrt()
        return Noisy(self.value.relu(), variance.where(may_be_positive, 0), self.dtype)

    def maximum(self, other: Noisy) -> Noisy:
        variance = self.get_variance().maximum(other.get_variance())
        return Noisy(self.value.maximum(other.value), variance, self._get_result_dtype(other))

    def sum(self, axis: int, keepdim: bool = False) -> Noisy:
        """Return the sum along `axis`, accumulated in float32 in any order."""
        return self.summed(lambda x: x.sum(axis, keepdim), terms=self.shape[axis])

    def summed(self, add: Callable[[Tensor], Tensor], terms: Tensor | int, stores: Tensor | int = 1) -> Noisy:
        """Return `add(self)`, for a function that sums `terms` elements into each output.

        `stores` is how often a correct implementation may round the running sum to the storage dtype.
        """
        term_variance = None if self.variance is None else add(self.variance)
        return propagate_sum(add(self.value), add(self.squared), term_variance, self.dtype, terms, stores)

    def _get_result_dtype(self, other: Noisy) -> torch.dtype:
        return get_coarser_dtype(self.dtype, other.dtype)

    def _compute_tanh_error(self, tanh: Tensor) -> Tensor:
        """Return the allowed error of `tanh`. In 16 bits it includes that of the hardware's approximation."""
        return 4 * FLOAT32_ROUNDOFF + (2.0**-11 if self.dtype.itemsize == 2 else 0) * tanh.abs()

    def _apply_function(self, value: Tensor, derivative: Tensor, error: Tensor) -> Noisy:
        """Return the `value` of an elementwise function whose implementation may be off by `error`."""
        variance = compute_rounding_variance(value, self.dtype).addcmul_(error, error)
        if self.variance is not None:
            # An infinite input has infinite variance, but saturates the function and so propagates none.
            variance += (self.variance * derivative.square()).where(derivative != 0, 0)
        return Noisy(value, variance, self.dtype)

    def __repr__(self) -> str:
        return f"Noisy({self.value}, σ={self.get_variance().sqrt()})"


class MatmulAccumulator:
    """The matmul `a @ b`, whose inner sum can be continued with `+=` on further slices of the operands.

    `stores` is how often a correct implementation may round the running sum to the storage dtype.
    """

    def __init__(self, a: Noisy, b: Noisy, stores: int = 1) -> None:
        self.value = a.value @ b.value
        self.sum_of_squares = a.squared @ b.squared
        self.term_variance: Any = 0
        if a.variance is not None:
            self.term_variance += a.variance @ b.squared
        if b.variance is not None:
            self.term_variance += a.squared @ b.variance
        self.inexact_count = sum(operand.raw.numel() for operand in (a, b) if operand.variance is not None)
        self.terms, self.stores = a.shape[-1], stores
        self.dtype = get_coarser_dtype(a.dtype, b.dtype)

    @classmethod
    def sum_columns(cls, matrix: Noisy, stores: int = 1) -> MatmulAccumulator:
        """Return the accumulator of the sum of each column of `matrix`."""
        return cls(Noisy(matrix.value.new_ones(matrix.shape[0])), matrix, stores)

    def __iadd__(self, other: MatmulAccumulator) -> MatmulAccumulator:
        self.value += other.value
        self.sum_of_squares += other.sum_of_squares
        self.term_variance += other.term_variance
        self.terms += other.terms
        self.inexact_count += other.inexact_count
        return self

    def compute_total(self) -> Noisy:
        """Return the result. This overwrites `sum_of_squares`, so it can be called only once."""
        total = propagate_sum(
            self.value, self.sum_of_squares, self.term_variance, self.dtype, self.terms, self.stores
        )
        # The result has no more independent errors than the operands have inexact elements.
        total.error_source_count = self.inexact_count or math.inf
        return total


def _propagate(value: Tensor, dtype: torch.dtype, *operands: tuple[Noisy, Tensor | None]) -> Noisy:
    """Return `value` with one rounding, plus each operand's variance times its derivative² (None is 1)."""
    variance = compute_rounding_variance(value, dtype)
    for operand, derivative in operands:
        if operand.variance is not None:
            variance += operand.variance if derivative is None else operand.variance * derivative.square()
    return Noisy(value, variance, dtype)


def propagate_sum(
    value: Tensor, sum_of_squares: Tensor, term_variance: Any, dtype: torch.dtype, terms: Any, stores: Any
) -> Noisy:
    """Return the sum `value` with the variance of accumulating it in any order. An empty sum is exact."""
    factor = compute_accumulation_factor(dtype, terms, stores)
    variance = (
        sum_of_squares.addcmul_(value, value).mul_(factor).add_(compute_rounding_variance(value, dtype))
    )
    variance += (stores - 1) * (get_unit_roundoff(dtype) * torch.finfo(dtype).tiny) ** 2
    if term_variance is not None:
        variance += term_variance
    return Noisy(value, variance.where(terms > 0, 0) if isinstance(terms, Tensor) else variance, dtype)
