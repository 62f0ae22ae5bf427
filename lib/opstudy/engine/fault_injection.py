"""Runs the injected faults of a plan's family."""

from typing import Any

from opstudy.check.fault_injection import run_fault_injection
from opstudy.core.import_scope import activate_scope
from opstudy.core.locations import BUNDLED_DIRECTORY
from opstudy.engine.plan import Plan
from opstudy.measure.gpu_lock import lock_gpu
from opstudy.suites.selection import load_suites


def build_fault_exhibits(plan: Plan) -> dict[str, Any]:
    """Return the exhibit `planted`. It uses the family's own `quick` cases, not the user's edited copy."""
    family = plan.family
    if not family.faults:
        return {}
    bundled_params = BUNDLED_DIRECTORY / "params" / f"{family.name}.yaml"
    if family.cases or bundled_params.exists():
        suites = load_suites(family, ["quick"], None if family.cases else bundled_params)
    else:
        suites = dict(plan.suites)
    cases = [case for suite in suites.values() for case in suite.cases]
    with lock_gpu(plan.device, 0), activate_scope(plan.import_scope):
        return {"planted": run_fault_injection(family, cases, plan.dtype, plan.device, plan.seed)}
