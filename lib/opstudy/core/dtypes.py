"""Canonical dtype names and their aliases."""

from opstudy.core.errors import make_unknown_name_error

FLOAT_DTYPES = ("float32", "float16", "bfloat16")

DTYPE_ALIASES = {
    "float32": ("fp32", "f32", "float", "single"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "amp": (),
    "int8": ("i8", "s8"),
}


def parse_dtype(dtype: object) -> str:
    """Return the canonical name of `dtype`, a `torch.dtype` or text such as "FP16", or raise UsageError."""
    text = str(dtype).strip().lower().removeprefix("torch.")
    for name, aliases in DTYPE_ALIASES.items():
        if text == name or text in aliases:
            return name
    raise make_unknown_name_error("dtype", str(dtype), DTYPE_ALIASES)
