"""Parsers for one benchdnn problem: a descriptor, and one value for each option of its driver."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from opstudy.importers.arguments import BOOLEANS, parse_choice, parse_int, parse_ints
from opstudy.importers.call import Call, UnsupportedCallError, make_call
from opstudy.importers.pooling import ONE_DIMENSION, THREE_DIMENSIONS, make_call_for_output_size
from opstudy.importers.recurrent import BATCH_FIRST, PROJECTION, make_layer_calls

Options = Mapping[str, str]

MODES = {
    "max": "max",
    "avg_np": "avg",
    "avg_p": "avg_inclusive",
    "pooling_max": "max",
    "pooling_avg_exclude_padding": "avg",
    "pooling_avg_include_padding": "avg_inclusive",
}
TAGS = {
    "nchw": "abx a ab abc abcd abcde abcdef x nc ncw nchw ncdhw",
    "nhwc": "axb acb acdb nwc nhwc",
    "nChw8c": "aBx8b aBcd8b nChw8c",
    "nChw16c": "aBx16b aBcd16b nChw16c",
}
LAYOUTS = {tag: layout for layout, tags in TAGS.items() for tag in tags.split()}
POOL_KEYS = ("mb", "ic", *(key + axis for axis in "dhw" for key in "iokspd"))
RNN_KEYS = ("l", "t", "mb", "sic", "slc", "dhc", "dic")
UNSPECIFIED_LAYOUT = "oneDNN selects the output's layout, which is recorded as the first source's"
DIRECTION_COUNTS = {"left2right": 1, "right2left": 1, "concat": 2, "sum": 2}


class PoolAxis(NamedTuple):
    input_size: int
    output_size: int
    window: int
    stride: int
    padding: int
    dilation: int


def parse_descriptor(descriptor: str, keys: tuple[str, ...], options: Options) -> dict[str, int]:
    sizes, rest = {}, descriptor.lstrip("_")
    # The problem's name starts with n, and no key does.
    while rest and not rest.startswith("n"):
        match = re.match(r"([a-z]+)(-?[0-9]+)_*", rest)
        if not match or match[1] not in keys or match[1] in sizes:
            raise UnsupportedCallError(f"cannot parse the descriptor at {rest!r:.40}")
        sizes[match[1]], rest = parse_int(match[1], match[2]), rest[match.end() :]
    overrides = {key: parse_int(f"--{key}", options.get(key, "0")) for key in ("l", "t", "mb")}
    return {"mb": 2} | sizes | {key: size for key, size in overrides.items() if size}


def get_size(sizes: Mapping[str, int], key: str) -> int:
    if key not in sizes:
        raise UnsupportedCallError(f"the descriptor has no {key}")
    return sizes[key]


def parse_tag(tag: str, rank: int) -> str:
    if tag not in LAYOUTS:
        raise UnsupportedCallError(f"opstudy has no layout {tag}")
    return "nchw" if tag == "axb" and rank < 3 else LAYOUTS[tag]


def get_common_dtype(dtypes: list[str]) -> str:
    if len(set(dtypes)) > 1:
        raise UnsupportedCallError(
            f"the problem converts between {' and '.join(dict.fromkeys(dtypes))}, and a case has one dtype"
        )
    return dtypes[0]


def parse_pool_axis(sizes: Mapping[str, int], axis: str) -> PoolAxis:
    size, window = get_size(sizes, f"i{axis}"), get_size(sizes, f"k{axis}")
    # benchdnn's dilation is zero-based: d0 is a dilation of 1.
    stride, dilation = sizes.get(f"s{axis}", 1), sizes.get(f"d{axis}", 0) + 1
    if stride < 1:
        raise UnsupportedCallError(f"s{axis} must be at least 1, not {stride}")
    span = (window - 1) * dilation + 1
    # Both divisions truncate toward zero, as in benchdnn.
    if output := sizes.get(f"o{axis}"):
        padding = sizes.get(f"p{axis}", int(((output - 1) * stride - size + span) / 2))
    else:
        padding = sizes.get(f"p{axis}", 0)
        output = int((size + 2 * padding - span) / stride) + 1
    return PoolAxis(size, output, window, stride, padding, dilation)


def parse_pool(descriptor: str, options: Options) -> list[Call]:
    sizes = parse_descriptor(descriptor, POOL_KEYS, options)
    axes = {key[1] for key in sizes.keys() - {"mb", "ic"}}
    if "d" in axes:
        raise UnsupportedCallError(THREE_DIMENSIONS)
    width = parse_pool_axis(sizes, "w" if "w" in axes else "h")
    height = parse_pool_axis(sizes, "h") if "h" in axes else PoolAxis(1, 1, 1, 1, 0, 1)
    input_size, output, window, stride, padding, dilation = zip(height, width, strict=True)
    if (layout := parse_tag(options["tag"], 4)) not in ("nchw", "nhwc"):
        raise UnsupportedCallError(f"the pooling family has no layout {layout}")
    call = make_call_for_output_size(
        get_common_dtype((options["cfg"] or options["dt"]).split(":")),
        output,
        changes={ONE_DIMENSION: "h" not in axes},
        shape=(sizes["mb"], get_size(sizes, "ic"), *input_size),
        mode=parse_choice("--alg", options["alg"], MODES),
        window=window,
        stride=stride,
        padding=padding,
        dilation=dilation,
        layout=layout,
    )
    return [call]


def parse_concat(descriptor: str, options: Options) -> list[Call]:
    shapes = [parse_ints("a shape", part, "x") for part in descriptor.split("n")[0].rstrip("_").split(":")]
    layouts = [parse_tag(tag, len(shapes[0])) for tag in options["stag"].split(":")]
    is_unspecified = options["dtag"] in ("undef", "any")
    changes = {UNSPECIFIED_LAYOUT: is_unspecified and len(set(layouts)) > 1}
    dtypes = options["sdt"].split(":")
    # Without --dtag, benchdnn passes no output descriptor, and oneDNN gives the output the sources' dtype.
    if options["dtag"] != "undef":
        dtypes.append(options["ddt"] or "f32")
    elif options["ddt"] not in ("", *dtypes):
        changes["--ddt has no effect without --dtag, so the output has the dtype of --sdt"] = True
    call = make_call(
        "concat",
        get_common_dtype(dtypes),
        changes=changes,
        shapes=shapes,
        axis=parse_int("--axis", options["axis"]),
        layouts=layouts,
        out_layout=layouts[0] if is_unspecified else parse_tag(options["dtag"], len(shapes[0])),
    )
    return [call]


def parse_rnn(descriptor: str, options: Options) -> list[Call]:
    sizes = parse_descriptor(descriptor, RNN_KEYS, options)
    state_size, layer_count = get_size(sizes, "sic"), sizes.get("l", 1)
    input_size, hidden = sizes.get("slc", state_size), sizes.get("dhc", state_size)
    algorithm = options["alg"].lower().removeprefix("vanilla_")
    for option in ("with-peephole", "with-projection", "skip-nonlinear"):
        if parse_choice(f"--{option}", options[option], BOOLEANS):
            raise UnsupportedCallError(f"opstudy has no equivalent of --{option}")
    if sizes.get("dic", hidden) != hidden:
        raise UnsupportedCallError(PROJECTION)
    if state_size != hidden or (layer_count > 1 and input_size != hidden):
        raise UnsupportedCallError(f"sic, and slc if there are several layers, must equal dhc ({hidden})")
    changes = {
        "the sum of the two directions is not part of the cases": options["direction"].lower() == "sum",
        "right to left is recorded as left to right": options["direction"].lower() == "right2left",
        "bf16f32 is recorded as bfloat16 throughout": options["cfg"] == "bf16f32",
        BATCH_FIRST: options["tag"].split(":")[0] in ("bac", "ntc"),
    }
    return make_layer_calls(
        cell_type=options["activation"].lower() if algorithm == "rnn" else algorithm,
        dtype="bf16" if options["cfg"] == "bf16f32" else options["cfg"],
        batch=sizes["mb"],
        steps=sizes.get("t", 1),
        input_size=input_size,
        hidden=hidden,
        bias=True,
        layer_count=layer_count,
        direction_count=parse_choice("--direction", options["direction"], DIRECTION_COUNTS),
        concatenates_directions=False,
        changes=changes,
    )
