"""Synthetic rows and results, for tests that run no operator."""

from opstudy.core.rows import Row
from opstudy.results import Results

ROW_DEFAULTS = {"family": "pooling", "dtype": "float32", "suite": "quick", "case": "a", "params": {}}
ROW_DEFAULTS |= {"device": "GPU", "seed": 0}
ENVIRONMENT = {"device": "GPU", "device_type": "cuda", "torch": "2.11", "date": "2026-03-04T05:06:07+00:00"}
CEILINGS = {"copy_bytes": [1024, 2**20], "copy_us": [1.0, 2.0], "tflop_per_s": {"float32": 50.0}}


def make_row(runner="torch", phase="forward", status="pass", **columns):
    return vars(Row(runner=runner, phase=phase, status=status, **ROW_DEFAULTS | columns))


def make_timed_row(runner="torch", phase="forward", device_us=10.0, **columns):
    timing = {"device_us": device_us, "call_us": 2 * device_us, "floor_us": 1.0, "floor_share": 1 / device_us}
    timing |= {"bytes": 1000, "flops": 0, "gb_per_s": 1 / device_us, "method": "events, graph", "score": 0.3}
    return make_row(runner, phase, **timing | columns)


def make_results(*rows, **environment):
    defaults = ENVIRONMENT | {"runners": {row["runner"]: "" for row in rows}, "ceilings": CEILINGS}
    return Results(defaults | environment, list(rows))
