"""One call of a dispatcher op, which the variance rules evaluate in float64 on operands of their choice."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from opstudy.core.errors import UsageError
from opstudy.core.noisy import Noisy


class UnjudgeableError(UsageError):
    def __init__(self, op: object, reason: str) -> None:
        super().__init__(f"the reference cannot be judged: {op} {reason}")


def list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def get_op_name(op: OpOverload) -> str:
    """Return the name that `op` shares with its other overloads and its in-place form."""
    return str(op.overloadpacket.__name__).removesuffix("_")


def bind_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of a call of `op` by name, including the defaults."""
    return {
        parameter.name: args[index]
        if index < len(args)
        else kwargs.get(parameter.name, parameter.default_value)
        for index, parameter in enumerate(op._schema.arguments)
    }


def get_written_names(op: OpOverload) -> list[str]:
    return [parameter.name for parameter in op._schema.arguments if parameter.is_write]


def list_results(op: OpOverload, arguments: Mapping[str, Any], returned: Any) -> list[Tensor]:
    """Return the arguments that `op` wrote to, and then the other tensors that it returned."""
    written = [arguments[name] for name in get_written_names(op)]
    return list({id(tensor): tensor for tensor in list_tensors([written, returned])}.values())


class Operation:
    """`arguments` has a Noisy for each tensor, and `dtypes` are those of the reference's own results."""

    def __init__(self, op: OpOverload, arguments: dict[str, Any], dtypes: Sequence[torch.dtype]) -> None:
        self.op, self.name, self.arguments, self.dtypes = op, get_op_name(op), arguments, dtypes
        self.operands: list[Noisy] = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Noisy)]
        self.floats = [operand for operand in self.operands if operand.raw.is_floating_point()]
        self.inexact = [operand for operand in self.operands if operand.variance is not None]
        # The number of independent errors that a rule added, if many elements may come to share them.
        self.source_count: float | None = None

    @cached_property
    def values(self) -> list[Tensor]:
        return self.evaluate({})

    def evaluate(
        self, replacements: Mapping[Noisy, Tensor], dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        """Return the float64 results, with the operands in `replacements` replaced."""

        def get_tensor(operand: Noisy) -> Tensor:
            if operand in replacements:
                return replacements[operand]
            return operand.value if operand.raw.is_floating_point() else operand.raw

        arguments = tree_map_only(Noisy, get_tensor, self.arguments)
        if "dtype" in arguments and (dtype or self.dtypes[0]).is_floating_point:
            arguments["dtype"] = torch.float64
        for name in get_written_names(self.op):
            arguments[name] = tree_map_only(Tensor, Tensor.clone, arguments[name])
        return list_results(self.op, arguments, self.op(**arguments))

    def check_exact_indices(self) -> None:
        if any(operand not in self.floats and operand.get_variance().any() for operand in self.inexact):
            raise UnjudgeableError(
                self.op, "takes an index or a mask that depends on rounding; pass it as an input instead"
            )
