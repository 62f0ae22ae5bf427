"""Maps the arguments, module state and results of a call to and from named tensors."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path, tree_map_only

from opstudy.core.errors import UsageError
from opstudy.core.tensors import Tensors

Function = Callable[..., Any]


@dataclass(frozen=True)
class Arguments:
    """What `make_inputs` returns for a call with both positional and keyword arguments."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, returned: Any) -> "Arguments":
        if isinstance(returned, Mapping):
            return cls((), returned)
        return (
            returned
            if isinstance(returned, Arguments)
            else cls(returned if isinstance(returned, tuple | list) else [returned])
        )


class TensorName(str):
    """Stands for the tensor of that name in the arguments of a call."""


def name_leaves(prefix: str, tree: Any) -> dict[str, Any]:
    """Return the leaves of `tree` other than None, with names such as `prefix_0_key`."""
    return {
        "_".join([prefix, *(str(key).strip(".[]'") for key in path)]): leaf
        for path, leaf in tree_flatten_with_path(tree)[0]
        if leaf is not None
    }


def get_module_state(function: Function) -> dict[str, Tensor]:
    is_module = isinstance(function, nn.Module)
    return dict([*function.named_parameters(), *function.named_buffers()]) if is_module else {}  # type: ignore[attr-defined]


def list_positional_names(function: Function, count: int) -> list[str]:
    names: list[str] = []
    with suppress(ValueError):  # PyTorch's built-in functions have no signature.
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        names = [
            parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
    return [names[index] if index < len(names) else f"input_{index}" for index in range(count)]


def make_unique_name(name: str, taken: Iterable[str]) -> str:
    """Return `name`, extended until neither it nor `d{name}` is in `taken` or names their gradients."""
    reserved = {variant for other in taken for variant in (other, f"d{other}", other.removeprefix("d"))}
    while name in reserved or hasattr(Tensors, name):
        name += "_"
    return name


class Signature:
    """The structure of a call of `reference`, without its tensors."""

    def __init__(self, reference: Function, arguments: Arguments) -> None:
        self.reference, state = reference, get_module_state(reference)
        names = list_positional_names(reference, len(arguments.args))
        named_arguments = dict(zip(names, arguments.args, strict=True)) | dict(arguments.kwargs)
        # A tensor that is passed twice is one input.
        names_by_id: dict[int, TensorName] = {}
        for prefix, tree in [*named_arguments.items(), *state.items()]:
            for name, leaf in name_leaves(prefix, tree).items():
                if isinstance(leaf, Tensor):
                    names_by_id.setdefault(id(leaf), TensorName(make_unique_name(name, names_by_id.values())))
        self.template = tree_map_only(
            Tensor,
            lambda tensor: names_by_id[id(tensor)],
            (list(arguments.args), dict(arguments.kwargs), state),
        )
        self.input_names = list(map(str, names_by_id.values()))
        self.state_names = tuple(map(str, self.template[2].values()))
        self.differentiable = tuple(
            name for name, x in self.extract_inputs(arguments).items() if x.requires_grad
        )
        if not self.input_names:
            raise UsageError("the reference has no tensor among its arguments; pass at least one")
        # `probe` sets these: the inputs that the reference overwrites, and its results that alias an input.
        self.written_names: list[str] = []
        self.aliasing_names: list[str] = []
        self.result_names: list[str] = []

    def extract_inputs(self, arguments: Arguments) -> dict[str, Tensor]:
        tree = list(arguments.args), dict(arguments.kwargs), get_module_state(self.reference)
        pairs = zip(name_leaves("", self.template).values(), name_leaves("", tree).values(), strict=True)
        return {str(name): tensor for name, tensor in pairs if isinstance(name, TensorName)}

    def probe(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run the reference on copies of `inputs`, record its side effects and return its outputs."""
        copies = {
            name: inputs[name].detach().requires_grad_(name in self.differentiable).clone()
            for name in self.input_names
        }
        versions = {name: copy._version for name, copy in copies.items()}
        results = self._call_directly(self.reference, copies)
        for name, result in results.items():
            if not isinstance(result, Tensor):
                raise UsageError(f"the reference's {name} is a {type(result).__name__}; return only tensors")
        # Batch norm updates its running statistics without incrementing their versions.
        self.written_names = [
            name
            for name, copy in copies.items()
            if copy._version > versions[name] or not (copy.is_meta or copy.allclose(inputs[name], 0, 0, True))
        ]
        storages = [copy.untyped_storage() for copy in copies.values()]
        self.aliasing_names = [
            name for name, result in results.items() if result.untyped_storage() in storages
        ]
        self.result_names = list(results)
        if not (outputs := self._name_outputs(results, copies)):
            raise UsageError(
                "the reference returns no tensor and writes to none, so there is nothing to check"
            )
        return outputs

    def call(self, function: Function, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return the results of `function`, and then the new value of each input that the op overwrites."""
        inputs = {**inputs, **{name: inputs[name].clone() for name in self.written_names}}
        results = self._call_directly(function, inputs)
        if results.keys() == set(self.result_names):
            results = {name: results[name] for name in self.result_names}
        for name in self.aliasing_names:
            if isinstance(results.get(name), Tensor) and not self.written_names:
                results[name] = results[name].clone()
        return self._name_outputs(results, inputs)

    def _call_directly(self, function: Function, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        args, kwargs, state = tree_map_only(TensorName, inputs.__getitem__, self.template)
        if state:
            state = match_state(function, state)
            return name_leaves("result", torch.func.functional_call(function, state, tuple(args), kwargs))  # type: ignore[arg-type]
        return name_leaves("result", function(*args, **kwargs))

    def _name_outputs(self, results: Mapping[str, Any], inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        outputs = {**results, **{f"new_{name}": inputs[name] for name in self.written_names}}
        return {make_unique_name(name, self.input_names): output for name, output in outputs.items()}


def match_state(function: Function, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the reference's `state` under the names that `function` has for it: the same, or by order."""
    own_state = get_module_state(function)
    if own_state.keys() >= state.keys():
        return state
    if [tensor.shape for tensor in own_state.values()] != [tensor.shape for tensor in state.values()]:
        raise UsageError(
            f"the reference is a module with the state {list(state)}, but the runner has {list(own_state)}; "
            "pass a module whose state has the same names, or the same shapes in the same order"
        )
    return dict(zip(own_state, state.values(), strict=True))
