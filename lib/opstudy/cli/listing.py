"""`opstudy list`: the families with their dtypes, suites and runners."""

from collections.abc import Iterator

import torch

from opstudy.core.device import describe_device, resolve_device
from opstudy.core.runner import Runner
from opstudy.engine.loading import get_family_runners
from opstudy.families import FAMILY_NAMES, get_family
from opstudy.suites.selection import find_params_file, load_suites


def list_families() -> Iterator[str]:
    device = resolve_device()
    yield describe_device(device)
    for family in map(get_family, FAMILY_NAMES):
        suites = load_suites(family, [], find_params_file(family.name, None))
        yield f"\n{family.name}\n  dtypes   {', '.join(family.dtypes)}"
        yield f"  suites   {', '.join(f'{name} ({len(suite.cases)})' for name, suite in suites.items())}"
        for index, (name, runner) in enumerate(get_family_runners(family).items()):
            note = describe_availability(runner, device, family.dtypes[0])
            yield f"  {'' if index else 'runners':8} {name:18} {note}".rstrip()


def describe_availability(runner: Runner, device: torch.device, dtype: str) -> str:
    if reason := runner.get_unsupported_reason(device, dtype):
        return f"not usable here: {reason}"
    if runner.default_suites is None:
        return ""
    return f"default in suites: {', '.join(runner.default_suites) or 'none'}"
