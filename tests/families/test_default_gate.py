"""The `quick` suite rejects a runner that ignores any case field, or the memory layout of any input."""

from functools import cache, partial

import pytest
import torch

import opstudy
from opstudy.families import FAMILY_NAMES, get_family
from opstudy.families.concat.layouts import BLOCK_SIZES

# Fields that describe the input tensors or the checking procedure, and that a runner has no reason to read.
NON_OPTION_FIELDS = {
    "adam": {"shapes", "steps", "data"},
    "concat": {"shapes"},
    "lstm": {"data"},
    "pooling": {"shape", "data"},
    "rnn_cell": {"data"},
}
# Fields that reach a runner through the tensors. The tests of sizes and of optional inputs cover them.
TENSOR_FIELDS = {
    "adam": {"start_step", "skipped_steps", "grad_scale", "device_step"},
    "concat": {"layouts"},
    "lstm": {"batch", "steps", "hidden", "input_size", "input_mode", "bias"},
    "rnn_cell": {"batch", "input_size", "hidden", "state_size", "bias"},
}
POOLING_MODES = ("max", "avg", "avg_inclusive")
ACTIVATIONS = ("tanh", "relu", "identity")


@cache
def get_quick_cases(family):
    return sorted(opstudy.cases(family), key=lambda case: get_family(family).estimate_memory(case, "float32"))


def get_correct_runner(family):
    variants = list(get_family(family).sound.values())
    # This pooling variant also returns indices, and so reads `index` and `index_dtype`.
    return variants[2] if family == "pooling" else variants[0]


def assert_rejected(family, runner, is_affected, control=None, **supported):
    """Assert that `runner` fails a `quick` case that `control`, by default a correct runner, passes.

    Only the cases that have the field values in `supported`, and for which `is_affected` holds, are run.
    """
    dtype = "amp" if family == "adam" else "float32"
    for case in get_quick_cases(family):
        if all(getattr(case, field) == value for field, value in supported.items()) and is_affected(case):
            options = {"cases": [case], "device": "cpu", "timed": False}
            if len(opstudy.study(family, dtype, runners=[runner], **options).failures):
                opstudy.assert_correct(control or get_correct_runner(family), family, dtype, **options)
                return
    pytest.fail(f"no quick case of {family} with {supported} rejects the runner")


def assert_misreading_rejected(family, field, misread, **supported):
    """Assert that a runner fails if it uses `misread(case)` as the value of `field`."""

    def run(case, t):
        return get_correct_runner(family)(case.copy_with(**{field: misread(case)}), t)

    assert_rejected(family, run, lambda case: misread(case) != getattr(case, field), **supported)


def assert_input_change_rejected(family, name, change, is_affected, **supported):
    """Assert that a runner fails if it sees `change(tensor)` in place of the input `name`."""
    # The index of the output whose upstream gradient is `name`. Concat's split is the gradient for `y`.
    output_index = {"dy": 0, "y": 0, "dh": 1, "dc": 2}.get(name)

    def run(change, case, t):
        if output_index is None:
            return get_correct_runner(family)(
                case, t.map_named(lambda key, x: change(x) if key == name else x)
            )
        returned = get_correct_runner(family)(case, t)
        outputs = list(returned) if isinstance(returned, tuple | list) else [returned]
        output = outputs[output_index] = outputs[output_index].clone()
        if output.requires_grad:
            output.register_hook(lambda gradient: change(getattr(t, name).detach()))
        return outputs

    assert_rejected(family, partial(run, change), is_affected, partial(run, lambda x: x), **supported)


def replace_values(x, values):
    """Return `values` with the gradient of `x`. State that is updated in place needs no gradient."""
    return values.detach() + (x - x.detach()) if x.requires_grad else values


def ignore_strides(x):
    """Read `x` as a kernel that takes only its data pointer would."""
    strides = torch.empty(x.shape, device="meta").stride()
    return replace_values(x, x.detach().as_strided(x.shape, strides))


def assume_alignment(x):
    """Read `x` from its data pointer rounded down to 16 bytes."""
    offset = x.storage_offset() - x.data_ptr() % 16 // x.element_size()
    return replace_values(x, x.detach().as_strided(x.shape, x.stride(), offset))


def list_fixed_values():
    """Yield (family, field, value) for values that a runner could hard-code for an option."""
    for family in FAMILY_NAMES:
        fields = get_family(family).case.model_fields.keys() - opstudy.Case.model_fields.keys()
        for field in sorted(fields - NON_OPTION_FIELDS[family] - TENSOR_FIELDS.get(family, set())):
            values = [getattr(case, field) for case in get_quick_cases(family)]
            # The two most frequent values are the hardest to reject.
            ranked = sorted(dict.fromkeys(values), key=values.count, reverse=True)
            yield from ((family, field, value) for value in ranked[:2])


@pytest.mark.parametrize(("family", "field", "value"), list(list_fixed_values()), ids=str)
def test_hard_coded_option_is_rejected(family, field, value):
    assert_misreading_rejected(family, field, lambda case: value)


@pytest.mark.parametrize("mode", POOLING_MODES)
@pytest.mark.parametrize("field", ["window", "stride", "padding"])
@pytest.mark.parametrize("axes", [(0, 0), (1, 1), (1, 0)], ids=str)
def test_confused_pooling_axes_are_rejected_in_each_mode(mode, field, axes):
    def misread(case):
        return tuple(getattr(case, field)[axis] for axis in axes)

    assert_misreading_rejected("pooling", field, misread, mode=mode, layout="nchw", view="dense")


@pytest.mark.parametrize("axes", [(0, 0), (1, 1), (1, 0)], ids=str)
def test_confused_dilation_axes_are_rejected(axes):
    assert_misreading_rejected(
        "pooling", "dilation", lambda case: tuple(case.dilation[axis] for axis in axes)
    )


@pytest.mark.parametrize("mode", POOLING_MODES)
def test_ignored_ceil_mode_is_rejected_in_each_mode(mode):
    assert_misreading_rejected(
        "pooling", "ceil_mode", lambda case: False, mode=mode, layout="nchw", view="dense"
    )


@pytest.mark.parametrize("mode", POOLING_MODES)
def test_each_mode_has_a_window_that_ceil_mode_drops(mode):
    axes = [axis for case in get_quick_cases("pooling") if case.mode == mode for axis in case.axes]
    assert any(
        axis.ceil_mode and (axis.output_size - 1) * axis.stride + axis.span < axis.size + 2 * axis.padding
        for axis in axes
    )


@pytest.mark.parametrize("axis", range(4))
def test_each_concat_axis_is_checked(axis):
    def misread(case):
        return axis - 1 if len(case.out_shape) == 4 and case.axis == axis else case.axis

    assert_misreading_rejected("concat", "axis", misread)


@pytest.mark.parametrize("layout", ["nhwc", *BLOCK_SIZES])
def test_each_concat_layout_is_checked(layout):
    def misread_sources(case):
        return tuple("nchw" if source == layout else source for source in case.layouts)

    assert_misreading_rejected("concat", "out_layout", lambda case: "nchw", out_layout=layout, view="dense")
    if layout in BLOCK_SIZES:
        assert_misreading_rejected("concat", "layouts", misread_sources)
    else:
        assert_input_change_rejected("concat", "sources", ignore_strides, lambda case: layout in case.layouts)


@pytest.mark.parametrize(
    ("family", "name", "size_field"),
    [
        ("lstm", "x", "hidden"),
        ("rnn_cell", "x", "hidden"),
        ("rnn_cell", "x", "state_size"),
        ("rnn_cell", "h", "hidden"),
        ("rnn_cell", "h", "input_size"),
    ],
)
def test_inner_sum_bounded_by_another_size_is_rejected(family, name, size_field):
    def run(case, t):
        x = getattr(t, name)
        mask = torch.arange(x.shape[-1]) < getattr(case, size_field)
        return get_correct_runner(family)(case, t.replace(**{name: x * mask}))

    own_field = "input_size" if name == "x" else "state_size"
    assert_rejected(family, run, lambda case: getattr(case, own_field) > getattr(case, size_field))


@pytest.mark.parametrize(
    ("family", "fields", "combination_count"),
    [
        ("lstm", ("input_mode", "bias"), 4),
        ("rnn_cell", ("activation", "bias"), 6),
        ("adam", ("decoupled", "maximize"), 4),
        ("adam", ("device_step", "amsgrad"), 3),
    ],
)
def test_option_combinations_occur(family, fields, combination_count):
    combinations = {tuple(getattr(case, field) for field in fields) for case in get_quick_cases(family)}
    assert len(combinations) == combination_count


@pytest.mark.parametrize(
    ("family", "name", "value", "supported"),
    [
        ("adam", "grad_scale", 1024, {"grad_scale": 64}),
        ("adam", "found_inf", 0, {"device_step": True, "skipped_steps": (2,)}),
        ("adam", "found_inf", 0, {"device_step": False, "skipped_steps": (1,)}),
        ("lstm", "bias", 0, {"bias": True, "input_mode": "skip"}),
        ("lstm", "bias", 0, {"bias": True, "input_mode": "linear"}),
    ],
    ids=str,
)
def test_hard_coded_input_is_rejected(family, name, value, supported):
    assert_input_change_rejected(family, name, lambda x: 0 * x + value, lambda case: True, **supported)


def list_operands():
    """Yield (family, input name, field values that a runner may be restricted to)."""
    restrictions = {
        "pooling": [{"mode": mode} for mode in POOLING_MODES],
        "rnn_cell": [{"activation": activation} for activation in ACTIVATIONS],
    }
    for family in FAMILY_NAMES:
        for name in get_family(family).case.operands:
            yield from ((family, name, supported) for supported in restrictions.get(family, [{}]))


@pytest.mark.parametrize(("family", "name", "supported"), list(list_operands()), ids=str)
def test_ignored_strides_are_rejected(family, name, supported):
    def is_affected(case):
        # A runner that ignores an nhwc tensor's strides would fail without any view.
        is_nchw = getattr(case, "layout", "nchw") == "nchw"
        return is_nchw and case.view in ("strided", "transposed") and case.viewed in ("all", name)

    assert_input_change_rejected(family, name, ignore_strides, is_affected, **supported)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_assumed_alignment_is_rejected(family):
    name = get_family(family).case.operands[0]
    assert_input_change_rejected(family, name, assume_alignment, lambda case: case.view == "offset")


def test_adam_that_ignores_start_step_is_rejected():
    def run(case, t):
        get_correct_runner("adam")(case, t.replace(step=t.step - case.start_step))
        t.step += 1 - t.found_inf

    assert_rejected("adam", run, lambda case: case.start_step)


def test_adam_that_ignores_all_strides_is_rejected():
    def run(case, t):
        get_correct_runner("adam")(case, t.map(ignore_strides))

    assert_rejected("adam", run, lambda case: case.view != "dense")


@pytest.mark.slow
def test_assert_correct_uses_these_cases_by_default():
    def pool_with_square_window(case, t):
        if case.mode != "max" or case.dilation != (1, 1):
            raise opstudy.Unsupported("undilated max pooling only")
        geometry = case.window[0], case.stride, case.padding
        return torch.nn.functional.max_pool2d(t.x, *geometry, ceil_mode=case.ceil_mode)

    with pytest.raises(AssertionError, match="2x3x8x10-max-k3x2"):
        opstudy.assert_correct(pool_with_square_window, "pooling", device="cpu")
