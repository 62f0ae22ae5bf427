"""Compiles, without a GPU, every kernel that a `triton` runner launches for the matching cases of a suite.

    python tests/kernels/ahead_of_time.py TARGET FAMILY DTYPE SUITE [CASE_GLOB]

It prints one line of JSON per launch. TRITON_INTERPRET must be unset or 0.
"""

import collections
import json
import os
import re
import subprocess
import sys
from fnmatch import fnmatchcase
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import opstudy
from opstudy.check.case_instance import CaseInstance
from opstudy.engine.loading import find_runner
from opstudy.families import get_family
from opstudy.kernels.launch import Launch

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}


def compile_in_subprocess(*arguments):
    """Run this script with the command-line `arguments`, and return its parsed output."""
    command, environment = [sys.executable, __file__, *arguments], os.environ | {"TRITON_INTERPRET": "0"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return list(map(json.loads, process.stdout.splitlines()))


def install_fake_driver(target):
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)


def compile_instead_of_launching(target, on_compiled):
    install_fake_driver(target)

    def compile_kernel(launch, *arguments):
        if 0 not in launch.grid:
            compiled = launch.kernel.warmup(*arguments, *launch.fixed, grid=launch.grid, **launch.options)
            on_compiled(compiled, launch.grid)

    Launch.__call__ = compile_kernel


def main(target, family_name, dtype, suite, case_glob="*"):
    def print_launch(kernel, grid):
        accesses = collections.Counter(re.findall(r"\b(?:ld|st)\.global[\w.]*", kernel.asm.get("ptx", "")))
        record = {"case": case.id, "kernel": kernel.name, "grid": grid, "shared": kernel.metadata.shared}
        print(json.dumps(record | {"accesses": accesses}))

    compile_instead_of_launching(TARGETS[target], print_launch)
    family = get_family(family_name)
    for case in opstudy.cases(family_name, suite):
        if fnmatchcase(case.id, case_glob):
            instance = CaseInstance(family, case, dtype, torch.device("cpu"), 0)
            for phase in family.phases:
                phase.bind(family, find_runner(family, "triton"), instance.case, instance.inputs)()


if __name__ == "__main__":
    main(*sys.argv[1:])
