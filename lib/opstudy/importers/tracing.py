"""Recording of the operator calls in one forward pass of a model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from opstudy import kernels
from opstudy.core.dtypes import FLOAT_DTYPES
from opstudy.core.errors import UsageError
from opstudy.importers.call import Call, make_call
from opstudy.importers.collector import Collector
from opstudy.importers.imported_suite import ImportedSuite
from opstudy.importers.kernel_calls import list_kernel_frames, read_kernel_call
from opstudy.importers.preserve_state import preserve_state
from opstudy.importers.torch_calls import get_reader


def trace(model: nn.Module, /, *inputs: Any, **kwargs: Any) -> ImportedSuite:
    """Run `model(*inputs, **kwargs)` once, and return the distinct cases that it calls, with their counts.

    The result has `.cases` and `.dtypes` by family, `.left_out`, `.changed` and `.save(path)`. The state of
    `model` and of the random number generators is restored afterwards.

    Raises UsageError if `model` is not a Module or has uninitialized lazy parameters.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"trace needs a torch.nn.Module, not a {type(model).__name__}; wrap it in one")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise UsageError("tracing would initialize this model's lazy modules; call the model once first")
    collector = Collector()
    recorder = CallRecorder(collector, type(model).__name__)
    with (
        preserve_state(model, (*inputs, *kwargs.values())),
        recorder.track_modules(model),
        torch.compiler.set_stance("force_eager"),
        torch.no_grad(),
        recorder,
    ):
        model(*inputs, **kwargs)
    add_adam_case(model, collector)
    return collector.build_suite("traced", type(model).__name__)


class CallRecorder(TorchFunctionMode):
    """Intercepts functions, not modules, so that a torch.cat in a forward method is recorded too."""

    def __init__(self, collector: Collector, model_name: str) -> None:
        super().__init__()
        self._collector = collector
        self._module_stack = [model_name]
        self._last_kernel_frame: FrameType | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # An exported model calls overloads, such as cat.default.
        op = getattr(func, "__name__", "").partition(".")[0]
        if kernel_frames := list_kernel_frames():
            self._record_kernel_call(kernel_frames)
        elif reader := get_reader(op):
            self._record_call(op, partial(reader, result, *args, **(kwargs or {})))
        return result

    def _record_kernel_call(self, frames: list[FrameType]) -> None:
        """Record the outermost public function in `frames` once, at the first torch call that it makes."""
        for frame in frames:
            if (name := frame.f_code.co_qualname.partition(".")[0]) in dir(kernels):
                if frame is not self._last_kernel_frame:
                    self._last_kernel_frame = frame
                    self._record_call(f"kernels.{name}", partial(read_kernel_call, name, frame.f_locals))
                return

    def _record_call(self, op: str, read_calls: Callable[[], list[Call]]) -> None:
        module_name = self._module_stack[-1]
        with self._collector.catch_unsupported(op, module_name):
            try:
                calls = read_calls()
            except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
                self._collector.add_unsupported(op, module_name, f"cannot interpret the arguments ({error})")
            else:
                self._collector.add_calls(op, module_name, calls)

    @contextmanager
    def track_modules(self, model: nn.Module) -> Iterator[None]:
        """Install hooks that keep the name of the running module on top of the module stack."""
        scripted_names: list[str] = []
        with ExitStack() as hooks:
            for name, module in model.named_modules(prefix=self._module_stack[0]):
                if not isinstance(module, torch.jit.ScriptModule):
                    push_module = partial(self._push_module, name)
                    hooks.enter_context(module.register_forward_pre_hook(push_module, prepend=True))
                    hooks.enter_context(module.register_forward_hook(self._pop_module, always_call=True))
                elif not any(name.startswith(f"{parent}.") for parent in scripted_names):
                    scripted_names.append(name)
                    reason = "calls in a scripted module cannot be intercepted; trace the eager module"
                    self._collector.add_unsupported("TorchScript", name, reason)
            yield

    def _push_module(self, name: str, *_: Any) -> None:
        self._module_stack.append(name)

    def _pop_module(self, *_: Any) -> None:
        self._module_stack.pop()


def add_adam_case(model: nn.Module, collector: Collector) -> None:
    """Add one Adam step over the parameters of `model` that require gradients."""
    trainable, model_name = [], type(model).__name__
    for name, parameter in model.named_parameters(prefix=model_name):
        dtype = str(parameter.dtype).removeprefix("torch.")
        if not parameter.requires_grad:
            collector.add_unsupported("adam", name, "the parameter is frozen (requires_grad=False)")
        elif dtype not in FLOAT_DTYPES:
            collector.add_unsupported("adam", name, f"the adam family has no dtype {dtype}")
        else:
            trainable.append(parameter)
    # With the step counter on the device, the step is timed as a CUDA graph, like the other families.
    fields: dict[str, Any] = {"shapes": [parameter.shape for parameter in trainable], "device_step": True}
    dtypes = dict.fromkeys(parameter.dtype for parameter in trainable)
    changes = {"parameters of several dtypes are recorded as one list": len(dtypes) > 1}
    with collector.catch_unsupported("adam", model_name):
        # Every dtype is recorded, but the step counts as one call.
        calls = [make_call("adam", dtype, changes, int(i == 0), **fields) for i, dtype in enumerate(dtypes)]
        collector.add_calls("adam", model_name, calls)
