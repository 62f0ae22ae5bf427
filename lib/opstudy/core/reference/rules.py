"""The variance of the results of each class of op. Arithmetic and sums use the formulas of Noisy."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from opstudy.core.noisy import (
    FLOAT32_ROUNDOFF,
    Noisy,
    compute_accumulation_factor,
    compute_rounding_variance,
    propagate_sum,
)
from opstudy.core.reference.operation import Operation

# A value may cross a threshold that is within this many σ, which is about ten true standard deviations.
MARGIN_SIGMAS = 4
# The variance of a result that may jump, as a fraction of the square of the jump.
JUMP_VARIANCE = 0.25
# The relative error of a float32 library function, and of the argument that it effectively receives.
FUNCTION_ERROR, ARGUMENT_ERROR = 4 * FLOAT32_ROUNDOFF, 2 * FLOAT32_ROUNDOFF
SAMPLE_COUNT = 8
# An op without a rule may accumulate at least this many terms.
MIN_SAMPLED_TERMS = 64

ARITHMETIC: dict[str, Callable[[Noisy, Noisy], Noisy]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda first, second: second - first,
    "mul": operator.mul,
    "div": operator.truediv,
}


def is_representable(number: float, dtype: torch.dtype) -> bool:
    return math.isnan(number) or torch.tensor(number, dtype=torch.float64).to(dtype).item() == number


def add_variances(variances: Iterable[Tensor]) -> Tensor | None:
    """Return the sum of `variances`, or None if there are none."""
    total = None
    for variance in variances:
        total = variance if total is None else total + variance
    return total


def add_representation_error(value: Tensor, variance: Tensor | None, dtype: torch.dtype) -> Noisy:
    """Return `value` with at least one rounding on each element that `dtype` cannot represent."""
    if not dtype.is_floating_point:
        return Noisy(value, variance)
    rounded = value.to(dtype)
    is_rounded = rounded != value
    if variance is None and not is_rounded.any():
        return Noisy(rounded, None, dtype)
    rounding = compute_rounding_variance(value, dtype).mul_(is_rounded)
    return Noisy(value, rounding if variance is None else rounding.maximum(variance), dtype)


def note_rounded_constants(operation: Operation) -> None:
    """The elements that a Python number is stored into all share the error of rounding it."""
    dtype, arguments = operation.dtypes[0], operation.arguments.values()
    numbers = [argument for argument in arguments if type(argument) in (int, float)]
    if dtype.is_floating_point and not all(is_representable(number, dtype) for number in numbers):
        operation.source_count = 1


def measure_change(operation: Operation, operand: Noisy, variance: Tensor, index: int = 0) -> Tensor:
    """Return the squared change of result `index` when `operand` moves by MARGIN_SIGMAS either way."""
    margin, value = variance.sqrt().mul_(MARGIN_SIGMAS), operation.values[index].double()
    lower, upper = (
        operation.evaluate({operand: operand.value.add(margin, alpha=sign)})[index].double().sub_(value)
        for sign in (-1, 1)
    )
    # A result is NaN on the side that leaves the op's domain.
    return lower.square_().nan_to_num_(0, 0).maximum(upper.square_().nan_to_num_(0, 0))


def propagate_arithmetic(operation: Operation) -> list[Noisy]:
    arguments, dtype = operation.arguments, operation.dtypes[0]
    if arguments.get("rounding_mode") or not dtype.is_floating_point:
        return propagate_step(operation)

    def as_operand(argument: Any) -> Noisy:
        if isinstance(argument, Noisy):
            return Noisy(argument.value, argument.variance, dtype)
        # A division by a number may be a multiplication by its rounded reciprocal.
        is_exact = operation.name != "div" and is_representable(argument, torch.float32)
        return Noisy(Noisy.of(argument).raw, None if is_exact else Noisy.scalar(argument).variance, dtype)

    first, second = as_operand(arguments["self"]), as_operand(arguments["other"])
    if (alpha := arguments.get("alpha", 1)) != 1:
        scale = as_operand(alpha)
        first, second = (first * scale, second) if operation.name == "rsub" else (first, second * scale)
    return [ARITHMETIC[operation.name](first, second)]


def propagate_method(operation: Operation) -> list[Noisy]:
    """The rule of a function that is a method of Noisy."""
    operand = operation.arguments["self"]
    return [getattr(Noisy(operand.value, operand.variance, operation.dtypes[0]), operation.name)()]


def propagate_pointwise(operation: Operation) -> list[Noisy]:
    """The rule of any continuous elementwise function, with derivatives by finite differences."""
    if len(operation.dtypes) > 1 or not operation.dtypes[0].is_floating_point:
        return propagate_step(operation)
    operation.check_exact_indices()
    value, dtype = operation.values[0], operation.dtypes[0]
    variance = compute_rounding_variance(value, dtype).addcmul_(value, value, value=FUNCTION_ERROR**2)
    if operation.name == "erf":
        # Like those of tanh, the usual approximations have an absolute error, which does not vanish at zero.
        variance += FUNCTION_ERROR**2
    for operand in operation.floats:
        argument_variance = operand.get_variance().addcmul(
            operand.value, operand.value, value=ARGUMENT_ERROR**2
        )
        variance.add_(measure_change(operation, operand, argument_variance), alpha=MARGIN_SIGMAS**-2)
    return [Noisy(value, variance, dtype)]


def propagate_monotonic(operation: Operation) -> list[Noisy]:
    """The rule of an op that returns one of its operands, such as `clamp` or `amax`. It adds no rounding."""
    note_rounded_constants(operation)
    changes = (measure_change(operation, x, x.get_variance()) / MARGIN_SIGMAS**2 for x in operation.inexact)
    return [add_representation_error(operation.values[0], add_variances(changes), operation.dtypes[0])]


def mark_jumps(operation: Operation, value: Tensor, squared_jump: Tensor | None, dtype: torch.dtype) -> Noisy:
    """Return `value`, of which each element may jump by the root of `squared_jump`."""
    if squared_jump is None or not (jump_count := int(squared_jump.count_nonzero())):
        return add_representation_error(value, None, dtype)
    operation.source_count = jump_count
    return add_representation_error(value, squared_jump.double() * JUMP_VARIANCE, dtype)


def propagate_step(operation: Operation) -> list[Noisy]:
    """The rule of a discontinuous elementwise function, such as `floor`, and of integer arithmetic."""
    results = []
    for index, (value, dtype) in enumerate(zip(operation.values, operation.dtypes, strict=True)):
        jumps = []
        for operand in operation.operands:
            if operand not in operation.floats:
                if operand.variance is not None:
                    jumps.append((operand.variance / JUMP_VARIANCE).expand_as(value))
            elif operation.name in ("div", "floor_divide", "remainder", "fmod"):
                # These ops round their quotient first.
                rounding = compute_rounding_variance(operand.value, operand.dtype)
                jumps.append(measure_change(operation, operand, operand.get_variance() + rounding, index))
            elif operand.variance is not None:
                jumps.append(measure_change(operation, operand, operand.variance, index))
        results.append(mark_jumps(operation, value, add_variances(jumps), dtype))
    return results


def propagate_comparison(operation: Operation) -> list[Noisy]:
    first, second = operation.arguments["self"], operation.arguments["other"]
    if not isinstance(second, Noisy):
        second = add_representation_error(Noisy.of(second).raw, None, first.dtype)
    if (variance := add_variances(x.variance for x in (first, second) if x.variance is not None)) is None:
        return [Noisy(operation.values[0])]
    squared_gap = (first.value - second.value).square_()
    may_flip = squared_gap < MARGIN_SIGMAS**2 * variance
    if operation.name in ("eq", "ne") and len(operation.floats) == 2:
        # Equal values are copies with one error, as where the gradient of `amax` locates the maximum.
        may_flip &= squared_gap > 0
    return [mark_jumps(operation, operation.values[0], may_flip, operation.dtypes[0])]


def propagate_cast(operation: Operation) -> list[Noisy]:
    source, dtype = operation.arguments.get("src", operation.arguments["self"]), operation.dtypes[0]
    if source.raw.is_floating_point() and not dtype.is_floating_point:
        return propagate_step(operation)
    variance = source.variance
    if variance is None and source.raw.dtype == dtype:
        return [source]
    if not dtype.is_floating_point or source.dtype == dtype or source.dtype.itemsize < dtype.itemsize:
        return [source]
    if variance is not None:
        variance = variance + compute_rounding_variance(source.value, dtype).mul_(variance > 0)
    return [add_representation_error(source.value, variance, dtype)]


def move_variance(operation: Operation) -> list[Noisy]:
    """Apply an op that only moves data to the variances. Its result on zeros has its constants."""
    note_rounded_constants(operation)
    variances: list[Tensor | None] = [None] * len(operation.dtypes)
    if any(operand.variance is not None for operand in operation.floats):
        constants = operation.evaluate({x: torch.zeros_like(x.value) for x in operation.floats})
        moved = operation.evaluate({x: x.get_variance() for x in operation.floats})
        variances = [(x - y).nan_to_num_(0) for x, y in zip(moved, constants, strict=True)]
    return list(map(add_representation_error, operation.values, variances, operation.dtypes))


def propagate_movement(operation: Operation) -> list[Noisy]:
    arguments = operation.arguments
    if arguments.get("accumulate") or arguments.get("reduce"):
        return (
            propagate_scattered_sum(operation) if "accumulate" in arguments else propagate_samples(operation)
        )
    operation.check_exact_indices()
    return move_variance(operation)


def propagate_where(operation: Operation) -> list[Noisy]:
    arguments = operation.arguments
    names = ("condition", "self", "other") if operation.name == "where" else ("mask", "value", "self")
    mask, first, second = (Noisy.of(arguments[name]) for name in names)
    note_rounded_constants(operation)
    if not operation.inexact:
        return move_variance(operation)
    variance = first.get_variance().where(mask.raw, second.get_variance())
    if mask.variance is not None:
        jump = (first.value - second.value).square() + first.get_variance() + second.get_variance()
        variance = variance + (mask.variance * jump.nan_to_num_(0))
    return [add_representation_error(operation.values[0], variance, operation.dtypes[0])]


def propagate_reduction(operation: Operation) -> list[Noisy]:
    """The rule of `sum`, `mean` and `cumsum`."""
    operand, value, dtype = operation.arguments["self"], operation.values[0], operation.dtypes[0]
    if not dtype.is_floating_point:
        # A count is off by at most the number of its terms that may jump.
        if operand.variance is None:
            return [Noisy(value)]
        return [Noisy(value, operation.evaluate({operand: operand.variance}, torch.float64)[0])]
    terms: Any = operand.raw.numel() / max(value.numel(), 1)
    if operation.name == "cumsum":
        terms = operation.evaluate({operand: torch.ones_like(operand.value)})[0]

    def add_terms(tensor: Tensor) -> Tensor:
        total = operation.evaluate({operand: tensor})[0]
        return total / terms if operation.name == "mean" else total

    term_variance = None if operand.variance is None else add_terms(operand.variance)
    return [propagate_sum(value, add_terms(operand.squared), term_variance, dtype, terms, 1)]


def propagate_scattered_sum(operation: Operation) -> list[Noisy]:
    """The rule of a sum such as `index_add`, whose terms may be added one at a time in the storage dtype."""
    if not operation.floats or operation.arguments.get("alpha", 1) != 1:
        return propagate_samples(operation)
    operation.check_exact_indices()

    def add_terms(get_term: Callable[[Noisy], Tensor]) -> Tensor:
        return operation.evaluate({operand: get_term(operand) for operand in operation.floats})[0]

    terms = add_terms(lambda x: ((x.value != 0) | (x.get_variance() > 0)).double())
    squares, variance = add_terms(lambda x: x.squared), add_terms(Noisy.get_variance)
    return [
        propagate_sum(operation.values[0], squares, variance, operation.dtypes[0], terms, terms.clamp_min(1))
    ]


def propagate_product(operation: Operation) -> list[Noisy]:
    """The rule of an op that sums products of two operands, such as a matmul or a convolution."""
    if not operation.dtypes[0].is_floating_point:
        return propagate_samples(operation)
    first, second, *_ = operation.floats
    if operation.name == "convolution_backward" and operation.arguments["output_mask"][0]:
        second = operation.arguments["weight"]

    def multiply(first_factor: Tensor, second_factor: Tensor) -> Tensor:
        return operation.evaluate({first: first_factor, second: second_factor})[0]

    value = operation.values[0]
    if "convolution" in operation.name:
        terms: Any = multiply(torch.ones_like(first.value), torch.ones_like(second.value))
    else:
        terms = first.shape[-1]
    factors = [(first.variance, second.squared), (first.squared, second.variance)]
    variance = add_variances(multiply(x, y) for x, y in factors if x is not None and y is not None)
    squares = multiply(first.squared, second.squared)
    return [propagate_sum(value, squares, variance, operation.dtypes[0], terms, 1)]


def propagate_samples(operation: Operation) -> list[Noisy]:
    """The rule of every other op: the spread of its results on randomly perturbed operands.

    The perturbation has an operand's own variance, plus a backward error for the op's inner arithmetic.
    """
    values = operation.values
    operation.check_exact_indices()
    largest = max((operand.raw.numel() for operand in operation.operands), default=0)
    terms = max(largest / max(values[0].numel(), 1), MIN_SAMPLED_TERMS)
    factor = compute_accumulation_factor(torch.float32, terms, 1)
    is_arithmetic = any(dtype.is_floating_point for dtype in operation.dtypes)
    sigmas = {
        x: (
            x.get_variance()
            + factor * x.squared
            + compute_rounding_variance(x.value, x.dtype) * (x.value != 0)
        )
        if is_arithmetic
        else MARGIN_SIGMAS**2 * x.get_variance()
        for x in operation.floats
    }
    sigmas = {x: variance.nan_to_num_(0, 0).sqrt_() for x, variance in sigmas.items()}
    variances = [torch.zeros_like(value, dtype=torch.float64) for value in values]
    if any(word in operation.name for word in ("upsample", "grid_sampler", "linspace")):
        # Interpolation weights come from float32 coordinates, whose absolute error grows with the size.
        tensors = [*values, *(operand.raw for operand in operation.operands)]
        size = max([4, *(size for tensor in tensors for size in tensor.shape[2:])])
        variances = [
            x + (size * FLOAT32_ROUNDOFF) ** 2 * y.square().nanmean()
            for x, y in zip(variances, values, strict=True)
        ]
    for _ in range(SAMPLE_COUNT if sigmas else 0):
        perturbed = {
            x: x.value.addcmul(sigma, torch.randn_like(sigma, dtype=torch.float32))
            for x, sigma in sigmas.items()
        }
        for variance, value, sample in zip(variances, values, operation.evaluate(perturbed), strict=True):
            # Dividing by SAMPLE_COUNT − 2 makes the mean of z² unbiased.
            variance += (sample.double() - value.double()).square_().nan_to_num_(0, 0) / (SAMPLE_COUNT - 2)
    return [
        Noisy(value, variance + factor * value.square() + compute_rounding_variance(value, dtype), dtype)
        if dtype.is_floating_point
        else mark_jumps(operation, value, variance * SAMPLE_COUNT, dtype)
        for value, variance, dtype in zip(values, variances, operation.dtypes, strict=True)
    ]
