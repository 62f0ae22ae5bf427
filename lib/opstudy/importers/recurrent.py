"""Decomposition of a stacked or bidirectional recurrent network into single-layer cases."""

from typing import Any

from opstudy.importers.call import Call, Changes, UnsupportedCallError, make_call

MAX_LAYERS = 10_000
BATCH_FIRST = "a batch-first input is recorded as time-first"
DROPOUT = "the dropout between layers is not part of the cases"
PROJECTION = "the lstm family has no projection"
SEPARATE_LAYERS = "each layer and direction is recorded as a separate call"
RAGGED = "the sequences differ in length, and a case has one length"


def make_layer_calls(
    cell_type: str,
    dtype: object,
    changes: Changes,
    *,
    steps: int,
    bias: bool,
    layer_count: int = 1,
    direction_count: int = 1,
    concatenates_directions: bool = True,
    input_mode: str = "linear",
    **sizes: int,
) -> list[Call]:
    """Return one call for the first layer, and one for all other layers if there are any.

    `sizes` are the first layer's `batch`, `input_size` and `hidden`. If `concatenates_directions`, a layer's
    input is the output of both directions of the previous layer; otherwise each direction is its own stack.
    """
    if not 1 <= layer_count <= MAX_LAYERS:
        raise UnsupportedCallError(
            f"the number of layers must be from 1 to {MAX_LAYERS:,}, not {layer_count}"
        )
    fields: dict[str, Any]
    if cell_type == "lstm":
        family, fields = "lstm", {**sizes, "steps": steps, "bias": bias}
    elif cell_type not in ("tanh", "relu"):
        raise UnsupportedCallError(f"opstudy has no {cell_type} cell")
    elif steps != 1:
        raise UnsupportedCallError(
            f"rnn_cell is one step of a plain RNN, not a whole sequence of {steps} steps"
        )
    elif input_mode == "skip" or not bias:
        raise UnsupportedCallError("rnn_cell always has input weights and biases")
    else:
        family, fields = "rnn_cell", {**sizes, "activation": cell_type}
    changes = {**changes, SEPARATE_LAYERS: layer_count * direction_count > 1}
    first_fields = {**fields, "input_mode": input_mode} if family == "lstm" else fields
    calls = [make_call(family, dtype, changes, direction_count, **first_fields)]
    if layer_count > 1:
        fields["input_size"] = sizes["hidden"] * (direction_count if concatenates_directions else 1)
        calls.append(make_call(family, dtype, changes, (layer_count - 1) * direction_count, **fields))
    return calls
