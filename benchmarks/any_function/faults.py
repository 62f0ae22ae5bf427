"""Counts the injected faults that each rule catches, and its false alarms, on ops with gradients.

python benchmarks/any_function/faults.py [SEED_COUNT] [development|held_out]
"""

import sys
from collections import Counter
from functools import partial
from typing import Any

import torch
from held_out_ops import HELD_OUT_OPS
from ops import OPS, Function, Op
from scoring import make_scorer
from torch.utils._pytree import tree_map_only

from opstudy import UsageError
from opstudy.core.device import get_device_name, resolve_device
from opstudy.core.precision import apply_study_settings

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def run_in_float32(function: Function, dtype: torch.dtype, *inputs: Any) -> Any:
    return cast_floats(function(*cast_floats(inputs, torch.float32)), dtype)


def count_outcomes(name: str, op: Op, dtype: torch.dtype, device: torch.device, seed: int) -> Counter[str]:
    torch.manual_seed(seed)
    drawn = cast_floats([spec() if callable(spec) else torch.randn(spec) for spec in op.inputs], dtype)
    inputs = [x.to(device).requires_grad_(x.is_floating_point()) for x in drawn]
    try:
        score, counts = make_scorer(op.reference, inputs, {}, device, seed), Counter[str]()
    except UsageError as error:
        print(f"refused: {name}, {dtype}, seed {seed}: {error}")
        return Counter(faulty=len(op.faults))
    sound = {"eager": op.reference, "float32": partial(run_in_float32, op.reference, dtype), **op.sound}
    for kind, variants in (("sound", sound), ("faulty", op.faults)):
        for variant, function in variants.items():
            outcome = score(function)
            counts.update(
                {kind: 1, f"{kind} opstudy": outcome.score > 1, f"{kind} close": not outcome.is_close}
            )
            if (outcome.score > 1) == (kind == "sound"):
                label = "rejected" if kind == "sound" else "missed"
                print(
                    f"{label}: {name}, {variant}, {dtype}, seed {seed}: {outcome.score:.3g}",
                    *outcome.failed_outputs,
                )
    return counts


def main(seed_count: str = "2", *halves: str) -> None:
    device, rows = resolve_device(), []
    for half, ops in {"development": OPS, "held_out": HELD_OUT_OPS}.items():
        for dtype in DTYPES if half in halves or not halves else ():
            counts = Counter[str]()
            with apply_study_settings("float32", device):
                for name, op in ops.items():
                    for seed in range(int(seed_count)):
                        counts.update(count_outcomes(name, op, dtype, device, seed))
            cells = [
                f"{counts[f'{kind} opstudy']:d} of {counts[kind]} | {counts[f'{kind} close']:d}"
                for kind in ("faulty", "sound")
            ]
            rows.append(f"| {half}, {len(ops)} ops | {dtype} | {' | '.join(cells)} |")
    print(f"\n{get_device_name(device)}\n")
    print(
        "| Ops | dtype | Faults caught | assert_close | Sound runs rejected | assert_close |",
        "|---" * 6 + "|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
