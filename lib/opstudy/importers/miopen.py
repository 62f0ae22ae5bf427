"""Parsers for MIOpenDriver commands: pool in both of its syntaxes, rnn, rnn_seq and the Adam ops."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from opstudy.importers.arguments import parse_choice, parse_ints
from opstudy.importers.call import (
    NO_FAMILY,
    NOT_DENSE,
    Call,
    UnsupportedCallError,
    get_dense_layout,
    make_call,
)
from opstudy.importers.miopen_flags import ADAM, NEW_POOL, OLD_POOL, RNN, RNN_SEQ, Flags
from opstudy.importers.pooling import THREE_DIMENSIONS, make_call_for_output_size
from opstudy.importers.recurrent import BATCH_FIRST, DROPOUT, RAGGED, make_layer_calls

OP = re.compile(r"(pool|rnn|rnn_seq|adamw?|ampadamw?)(fp16|bfp16|fp64|int8)?")
DTYPES = {None: "float32", "fp16": "float16", "bfp16": "bfloat16", "fp64": "float64", "int8": "int8"}
MODES = {"max": "max", "avg": "avg", "avg_in": "avg_inclusive"}
INDEX_TYPES = {f"miopenIndexUint{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
MAX_ADAM_STEPS = 1000


# A training log repeats the same few commands at every step.
@lru_cache(maxsize=4096)
def parse_command(op: str, tokens: tuple[str, ...]) -> tuple[list[Call], str]:
    """Return the command's calls, and its -F value, which selects the forward or backward pass."""
    if not (match := OP.fullmatch(op)):
        raise UnsupportedCallError(NO_FAMILY)
    name, dtype = match[1], DTYPES[match[2]]
    if name == "pool":
        flags = Flags(NEW_POOL if has_new_pool_syntax(tokens) else OLD_POOL, tokens)
        return [parse_pool(flags, dtype)], flags["F"]
    if name.startswith("rnn"):
        flags = Flags(RNN if name == "rnn" else RNN_SEQ, tokens)
        return parse_rnn(flags, dtype), flags["F"]
    return [parse_adam(Flags(ADAM, tokens), name, dtype)], ""


def has_new_pool_syntax(tokens: Sequence[str]) -> bool:
    pairs = zip(tokens[::2], tokens[1::2], strict=False)
    return any(flag in ("-W", "--input") and "x" in value.lower() for flag, value in pairs)


def parse_pool_input(flags: Flags) -> tuple[list[int], str | None]:
    """Return the input's shape, and its layout if it is contiguous."""
    if flags["d"]:
        if flags.get_choice("d", {"2": False, "3": True}):
            raise UnsupportedCallError(THREE_DIMENSIONS)
        return flags.get_ints("ncHW"), "nchw"
    lengths, _, storage = flags["W"].partition(",")
    shape = parse_ints("-W", lengths, "x")
    if len(shape) != 4:
        raise UnsupportedCallError(
            THREE_DIMENSIONS if len(shape) == 5 else "-W needs four lengths, as in 2x3x32x32"
        )
    if not storage[:1].isdigit():
        return shape, parse_choice("the layout", storage or "NCHW", {"NCHW": "nchw", "NHWC": "nhwc"})
    if len(strides := parse_ints("-W", storage, "x")) != 4:
        raise UnsupportedCallError("-W needs as many strides as lengths")
    return shape, get_dense_layout(shape, strides)


def parse_pool(flags: Flags, dtype: str) -> Call:
    shape, layout = parse_pool_input(flags)
    window, stride, padding = map(flags.get_ints, ("yx", "vu", "pq"))
    if min(stride) < 1:
        raise UnsupportedCallError(f"strides must be at least 1, not {stride}")
    output_size = parse_ints("-O", flags["O"].partition(",")[0], "x")[2:] if flags["O"] else None
    pad_mode = flags.get_choice("z", {name: name for name in ("default", "same", "valid")})
    if pad_mode == "valid":
        padding = [0, 0]
    elif pad_mode == "same":
        output_size = [-(-size // axis_stride) for size, axis_stride in zip(shape[2:], stride, strict=True)]
        # Output size, stride, window and input size of each axis.
        axes = zip(output_size, stride, window, shape[2:], strict=True)
        padding = [max(0, (o - 1) * s + k - i) // 2 for o, s, k, i in axes]
    fields: dict[str, Any] = {
        "shape": shape,
        "mode": flags.get_choice("m", MODES),
        "window": window,
        "stride": stride,
        "padding": padding,
        "layout": layout or "nchw",
        "index": flags.get_choice("M", {"0": "mask", "1": "image"}),
        "changes": {NOT_DENSE: not layout},
    }
    # The logger never prints -I, so the driver's default (uint8) does not apply to a logged call.
    if flags["I"]:
        fields["index_dtype"] = flags.get_choice("I", INDEX_TYPES)
    if output_size is None:
        return make_call("pooling", dtype, **fields)
    return make_call_for_output_size(dtype, output_size, **fields)


def parse_rnn(flags: Flags, dtype: str) -> list[Call]:
    steps, layer_count = flags.get_ints("kl")
    batch_sizes = parse_ints("-n", flags["n"].rstrip(","), ",")[: max(steps, 1)]
    lengths = parse_ints("-K", flags["K"].rstrip(","), ",") if flags["K"] else [steps]
    if len(set(batch_sizes)) > 1 or len(set(lengths)) > 1:
        raise UnsupportedCallError(RAGGED)
    batch_first = bool(flags["I"]) and flags.get_choice("I", {"1": False, "2": False, "3": True})
    dropout = flags.is_enabled("U") and not re.fullmatch(r"[0.]+", flags["P"]) and layer_count > 1
    return make_layer_calls(
        cell_type=flags["m"].lower(),
        dtype=dtype,
        batch=batch_sizes[0],
        steps=min(steps, lengths[0]),
        input_size=flags.get_int("W"),
        hidden=flags.get_int("H"),
        bias=flags.is_enabled("b"),
        layer_count=layer_count,
        direction_count=2 if flags.is_enabled("r") else 1,
        input_mode="skip" if flags.is_enabled("p") else "linear",
        changes={BATCH_FIRST: batch_first, DROPOUT: dropout},
    )


def parse_adam(flags: Flags, op: str, dtype: str) -> Call:
    steps = min(flags.get_int("i"), MAX_ADAM_STEPS)
    amp_fields: dict[str, Any] = {}
    if op.startswith("amp"):
        if dtype != "float32":
            raise UnsupportedCallError(f"the dtype amp has float32 state, not {dtype}")
        skipped_steps = list(range(1, steps + 1)) if flags.is_enabled("f") else []
        amp_fields = {"grad_scale": flags["s"], "skipped_steps": skipped_steps}
    return make_call(
        "adam",
        "amp" if amp_fields else dtype,
        changes={f"only the first {steps:,} steps are recorded": steps < flags.get_int("i")},
        shapes=[parse_ints("-d", flags["d"], "x")],
        steps=steps,
        lr=flags["l"],
        betas=[flags["1"], flags["2"]],
        eps=flags["e"],
        weight_decay=flags["W"],
        decoupled=op.endswith("w"),
        amsgrad=flags.is_enabled("a"),
        maximize=flags.is_enabled("m"),
        **amp_fields,
    )
