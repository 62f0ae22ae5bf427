"""A runner's file imports the source that `python runner.py` would."""

import importlib
import sys
from types import ModuleType

import pytest
import torch

import opstudy
from opstudy.engine.journal import Journal
from opstudy.engine.loading import load_runner

CORRECT_KERNEL = "import torch\ndef concat(sources): return torch.cat(sources, 1)\n"
WRONG_KERNEL = "import torch\ndef concat(sources): return torch.cat(sources[::-1], 1)\n"
RUNNERS = {
    "module": ("kernel.py", "import kernel\ndef {name}(case, t): return kernel.concat(t.sources)"),
    "lazy": ("kernel.py", "def {name}(case, t):\n    import kernel\n    return kernel.concat(t.sources)"),
    "package": (
        "kernel/ops.py",
        "from kernel.ops import concat\ndef {name}(case, t): return concat(t.sources)",
    ),
    "by path": (
        "kernel.py",
        "import importlib.util as util, os\n"
        "spec = util.spec_from_file_location('kernel', os.path.dirname(__file__) + '/kernel.py')\n"
        "kernel = util.module_from_spec(spec)\nspec.loader.exec_module(kernel)\n"
        "def {name}(case, t): return kernel.concat(t.sources)",
    ),
    "added path": (
        "src/kernel.py",
        "import os, sys\nsys.path.append(os.path.dirname(__file__) + '/src')\nimport kernel\n"
        "def {name}(case, t): return kernel.concat(t.sources)",
    ),
}


def write_runner(directory, kernel, style="module"):
    kernel_path, runner = RUNNERS[style]
    (directory / kernel_path).parent.mkdir(parents=True, exist_ok=True)
    (directory / kernel_path).write_text(kernel)
    (directory / "runner.py").write_text(runner.format(name=directory.name))
    return f"{directory}/runner.py:{directory.name}"


def get_statuses(*specs):
    cases = [{"shapes": ["2x3", "2x4"]}]
    return opstudy.study(
        "concat", cases=cases, runners=specs, device="cpu", timed=False
    ).frame.status.tolist()


@pytest.mark.parametrize("style", RUNNERS)
def test_two_runners_import_their_own_module_of_one_name(tmp_path, style):
    old, new = (
        write_runner(tmp_path / "old", CORRECT_KERNEL, style),
        write_runner(tmp_path / "new", WRONG_KERNEL, style),
    )
    search_path = list(sys.path)
    assert get_statuses(old, new) == ["pass", "fail"] * 2
    assert get_statuses(new, old) == ["fail", "pass"] * 2
    assert sys.path == search_path
    assert "kernel" not in sys.modules


@pytest.mark.parametrize("is_imported", [False, True])
def test_installed_module_does_not_shadow_working_copy(tmp_path, monkeypatch, is_imported):
    write_runner(tmp_path / "site", CORRECT_KERNEL)
    monkeypatch.syspath_prepend(tmp_path / "site")
    installed = ModuleType("kernel")
    exec(CORRECT_KERNEL, vars(installed))
    if is_imported:
        monkeypatch.setitem(sys.modules, "kernel", installed)
    assert get_statuses(write_runner(tmp_path / "work", WRONG_KERNEL)) == ["fail"] * 2
    assert sys.modules.get("kernel") is (installed if is_imported else None)


@pytest.mark.parametrize("spec", ["runner.py:work", "runner:work"])
def test_edited_module_is_imported_again(tmp_path, monkeypatch, spec):
    write_runner(tmp_path / "work", CORRECT_KERNEL)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.syspath_prepend(tmp_path / "work")
    assert get_statuses(spec) == ["pass"] * 2
    write_runner(tmp_path / "work", WRONG_KERNEL)
    assert get_statuses(spec) == ["fail"] * 2


def test_settings_changed_on_import_do_not_leak(tmp_path):
    spec = write_runner(tmp_path / "work", CORRECT_KERNEL + "torch.set_default_dtype(torch.float64)")
    assert get_statuses(spec) == ["pass"] * 2
    assert torch.get_default_dtype() == torch.float32


def test_base_exception_on_import_affects_only_that_runner(tmp_path):
    spec = write_runner(tmp_path / "work", "import pytest\npytest.importorskip('no_such_module')")
    assert get_statuses(spec, "torch") == ["error", "pass"] * 2


def test_module_that_the_caller_imported_is_imported_again_after_an_edit(tmp_path, monkeypatch):
    spec = write_runner(tmp_path / "work", CORRECT_KERNEL)
    monkeypatch.syspath_prepend(tmp_path / "work")
    callers_module = importlib.import_module("kernel")
    try:
        write_runner(tmp_path / "work", WRONG_KERNEL)
        assert get_statuses(spec) == ["fail"] * 2
    finally:
        assert sys.modules.pop("kernel") is callers_module


def test_file_loaded_by_path_is_tracked(tmp_path):
    spec = write_runner(tmp_path / "work", CORRECT_KERNEL, "by path")
    assert tmp_path / "work/kernel.py" in load_runner(spec, Journal()).import_scope.source_hashes


def test_runners_and_studies_share_one_import_of_an_unchanged_module(tmp_path):
    library = "LIBRARY = torch.library.Library('opstudy_test_library', 'DEF')"
    spec = write_runner(tmp_path / "work", CORRECT_KERNEL + library)
    (tmp_path / "work/other.py").write_text(RUNNERS["module"][1].format(name="other"))
    for _ in range(2):
        assert get_statuses(spec, f"{tmp_path}/work/other.py:other") == ["pass"] * 4


def test_two_definitions_of_one_custom_op_are_refused_by_name(tmp_path):
    kernel = """
import torch
@torch.library.custom_op("opstudy_test::concat", mutates_args=())
def concat(sources: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(sources, 1) + {offset}
"""
    old, new = (
        write_runner(tmp_path / name, kernel.format(offset=offset))
        for name, offset in (("old", 0), ("new", 1))
    )
    with pytest.raises(opstudy.UsageError, match="custom op opstudy_test::concat of new/ was defined again"):
        get_statuses(new, old)
    assert (get_statuses(new)[0], get_statuses(old)[0]) == ("fail", "pass")
