"""Converts the results of an executed plan into the rows and the environment of a results file."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from opstudy.core.ceilings import Ceilings
from opstudy.core.device import get_environment
from opstudy.core.rows import Row, RowKey, RowResult
from opstudy.core.run_data import RunData
from opstudy.engine.plan import Plan


def build_run_data(plan: Plan, results: Mapping[RowKey, RowResult], ceilings: Ceilings | None) -> RunData:
    environment: dict[str, Any] = get_environment(plan.device) | {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": plan.seed,
        "ceilings": ceilings and asdict(ceilings),
        "runners": {name: runner.description for name, runner in plan.runners_by_name.items()},
        "default_runners": list(plan.runners_by_name) if plan.has_default_runners else [],
        "dropped": sum(suite.dropped for suite in plan.suites.values()),
    }
    if any(result.check.used_interpreter for result in results.values()):
        environment["triton_interpreter"] = True
    rows = [vars(build_row(plan, key, result, environment["device"])) for key, result in results.items()]
    error_maps = [
        {"row": row_index, **asdict(result.check.error_map)}
        for row_index, result in enumerate(results.values())
        if result.check.error_map
    ]
    return RunData(environment, rows, {"error_maps": error_maps})


def build_row(plan: Plan, key: RowKey, result: RowResult, device_name: str) -> Row:
    case = plan.suites[key.suite].cases[key.case_index]
    work = plan.family.work(case, plan.dtype, key.phase)
    return Row(
        family=plan.family.name,
        dtype=plan.dtype,
        suite=key.suite,
        case=case.id,
        runner=key.runner,
        phase=key.phase,
        status=result.check.status,
        score=result.check.score,
        detail=result.check.detail,
        repeatable=result.check.repeatable,
        bytes=work.bytes,
        flops=work.flops,
        device=device_name,
        seed=plan.seed,
        params=case.model_dump(mode="json"),
        **(vars(result.timing) if result.timing else {}),
    )
