"""The built-in Adam runners: PyTorch's fused, foreach and single-tensor steps, torch.compile and Triton."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.optim.adam import adam

from opstudy import kernels
from opstudy.core.errors import Unsupported
from opstudy.core.runner import (
    Call,
    compile_function,
    make_compile_runner,
    make_library_runner,
    make_triton_runner,
    prepared,
)
from opstudy.core.tensors import Tensors, has_same_layout
from opstudy.families.adam.case import AdamCase


def run_torch_step(
    case: AdamCase, t: Tensors, counters: list[Tensor], grad_copies: list[Tensor] | None, implementation: str
) -> None:
    """Call the functional Adam that Optimizer.step calls.

    `counters` has a step counter per tensor. `grad_copies`, if given, are buffers with the parameters' dtype
    that receive the gradients. `implementation` is "fused", "foreach" or "single".
    """
    is_fused, is_compiling = implementation == "fused", torch.compiler.is_compiling()
    state = [t.params, t.exp_avgs, t.exp_avg_sqs, t.max_exp_avg_sqs if case.amsgrad else [], counters]
    # To test found_inf on the device, the compiled step updates copies and then selects the old or the new
    # state. The compiler fuses these copies, and those of the gradients, so they are never materialized.
    selects_on_device = is_compiling and t.found_inf is not None and case.device_step
    new_state = [[x.clone() for x in tensors] for tensors in state] if selects_on_device else state
    if grad_copies is not None:
        if is_compiling:
            grad_copies = [grad.float() for grad in t.grads]
        else:
            torch._foreach_copy_(grad_copies, t.grads)
        if t.grad_scale is not None and not is_fused:
            torch._foreach_div_(grad_copies, t.grad_scale)
    params, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, steps = new_state
    adam(
        params,
        grad_copies or t.grads,
        exp_avgs,
        exp_avg_sqs,
        max_exp_avg_sqs,
        steps,
        foreach=implementation == "foreach",
        fused=is_fused,
        capturable=(counters[0].device.type != "cpu" or is_compiling) and not is_fused,
        grad_scale=t.grad_scale if is_fused else None,
        found_inf=t.found_inf if is_fused and case.device_step else None,
        decoupled_weight_decay=case.decoupled,
        amsgrad=case.amsgrad,
        beta1=case.betas[0],
        beta2=case.betas[1],
        lr=case.lr,
        weight_decay=case.weight_decay,
        eps=case.eps,
        maximize=case.maximize,
    )
    if selects_on_device:
        for old, new in zip(state, new_state, strict=True):
            if old:
                selected = [torch.where(t.found_inf != 0, *pair) for pair in zip(old, new, strict=True)]
                torch._foreach_copy_(old, selected)
    if t.half_params is not None:
        torch._foreach_copy_(t.half_params, t.params)


def prepare_torch(
    case: AdamCase,
    t: Tensors,
    phase: str,
    implementation: str,
    run_step: Callable[..., None] = run_torch_step,
) -> Call:
    # PyTorch has one counter per tensor. Its fused and compiled steps need them on the parameters' device.
    needs_device_counters = implementation == "fused" or run_step is not run_torch_step
    counter_device = t.params[0].device if needs_device_counters else t.step.device
    counters = [t.step.to(counter_device, copy=True) for _ in t.params]
    if counter_device == t.step.device:
        counters[0] = t.step
    # PyTorch requires gradients in the parameters' dtype.
    grad_copies = None if t.half_params is None else [torch.empty_like(param) for param in t.params]
    if (
        implementation == "fused"
        and case.viewed == "grads"
        and not grad_copies
        and not all(map(has_same_layout, t.grads, t.params))
    ):
        raise Unsupported(
            "fused Adam requires gradients in the parameters' layout, as autograd makes them; otherwise it "
            "raises on CUDA and computes wrong values on a CPU"
        )
    skips_on_host = t.found_inf is not None and not (needs_device_counters and case.device_step)

    def call() -> None:
        if skips_on_host and t.found_inf.item():
            return
        run_step(case, t, counters, grad_copies, implementation)
        if counters[0] is not t.step:
            t.step += 1

    return call


def prepare_compiled(case: AdamCase, t: Tensors, phase: str) -> Call:
    run_step = compile_function(run_torch_step, case, t.params[0].dtype, t.grads[0].dtype, t.params[0].device)
    return prepare_torch(case, t, phase, "foreach", run_step)


def prepare_triton(case: AdamCase, t: Tensors, phase: str) -> Call:
    # The cached pointer tables are in device memory, which a faulty runner may have overwritten.
    kernels.clear_caches("adam")
    return kernels.AdamStep(
        **vars(t.replace(max_exp_avg_sqs=t.max_exp_avg_sqs if case.amsgrad else None)),
        **case.model_dump(include={"lr", "betas", "eps", "weight_decay", "decoupled", "maximize"}),
    )


RUNNERS = (
    make_library_runner(
        "torch", prepared(partial(prepare_torch, implementation="fused")), "PyTorch's fused Adam."
    ),
    make_library_runner(
        "torch-foreach",
        prepared(partial(prepare_torch, implementation="foreach")),
        "PyTorch's foreach Adam, its default on a GPU.",
    ),
    make_library_runner(
        "torch-single",
        prepared(partial(prepare_torch, implementation="single")),
        "PyTorch's single-tensor Adam, which loops over the list.",
    ),
    make_compile_runner(prepare_compiled, "The foreach step under torch.compile."),
    make_triton_runner(
        prepared(prepare_triton), "One kernel launch updates all tensors, the step counter and half_params."
    ),
)
