"""Each notebook runs from top to bottom through plain papermill."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from opstudy.families import FAMILY_NAMES
from tests import REPOSITORY_ROOT

NOTEBOOKS = sorted((REPOSITORY_ROOT / "notebooks").glob("*.ipynb"))
ASSERTION_CELL = """
assert results.passed
assert {(row["dtype"], row["runner"]) for row in results.rows} == {("float16", "torch")}
"""


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_through_plain_papermill(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert sum("parameters" in cell.metadata.get("tags", ()) for cell in notebook.cells) == 1
    parameters = []
    if path.stem in FAMILY_NAMES:
        parameters = ["-p", "dtype", "float16", "-p", "suite", "quick", "-p", "runners", "torch"]
        notebook.cells.append(nbformat.v4.new_code_cell(ASSERTION_CELL))
    nbformat.write(notebook, tmp_path / "in.ipynb")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb", *parameters]
    process = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=280
    )
    assert process.returncode == 0, process.stderr[-2000:]
