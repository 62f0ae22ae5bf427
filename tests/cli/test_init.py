import json
import subprocess
import sys

import pytest

from opstudy.batch.request import Request
from opstudy.cli.init import copy_bundled_files
from opstudy.core.errors import UsageError
from opstudy.core.locations import BUNDLED_DIRECTORY


def test_every_notebook_and_params_file_is_copied(tmp_path):
    directory = tmp_path / "études à moi" / "new"
    list(copy_bundled_files(directory))
    for pattern in ("notebooks/*.ipynb", "params/*.yaml"):
        copies = {path.name: path.read_bytes() for path in directory.glob(pattern)}
        assert copies
        assert copies == {path.name: path.read_bytes() for path in BUNDLED_DIRECTORY.glob(pattern)}


def test_existing_files_are_kept_and_named(tmp_path):
    (tmp_path / "params").mkdir()
    (tmp_path / "params/lstm.yaml").write_text("mine")
    (tmp_path / "params/adam.yaml").symlink_to(tmp_path / "absent")
    kept = [line for line in copy_bundled_files(tmp_path) if line.startswith("kept")]
    assert len(kept) == 2
    assert "adam.yaml" in kept[0]
    assert "lstm.yaml" in kept[1]
    assert (tmp_path / "params/lstm.yaml").read_text() == "mine"
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("file_name", ["study", "study/params"])
def test_file_with_name_of_directory_is_refused(tmp_path, file_name):
    (tmp_path / file_name).parent.mkdir(exist_ok=True)
    (tmp_path / file_name).write_text("mine")
    with pytest.raises(UsageError, match="a file has that name"):
        list(copy_bundled_files(tmp_path / "study"))
    assert (tmp_path / file_name).read_text() == "mine"


@pytest.mark.parametrize("working_directory", [".", "notebooks"])
def test_run_uses_edited_copies(tmp_path, monkeypatch, working_directory):
    list(copy_bundled_files(tmp_path))
    (tmp_path / "params/lstm.yaml").write_text(
        "family: lstm\nsuites:\n  quick:\n    - {batch: 3, steps: 2, hidden: 5}\n"
    )
    path = tmp_path / "notebooks/lstm.ipynb"
    notebook = json.loads(path.read_bytes())
    notebook["cells"].append({"cell_type": "markdown", "id": "mine", "metadata": {}, "source": "My remark"})
    path.write_text(json.dumps(notebook))
    monkeypatch.chdir(tmp_path / working_directory)
    (job,) = Request(families=["lstm"], dtypes=["float32"]).build_jobs()
    assert b"hidden: 5}" in job.params
    assert len(job.case_bytes) == 1
    assert "My remark" in job.notebook


@pytest.mark.parametrize("arguments", [["init", "study"], ["--help"]])
def test_command_does_not_import_torch(tmp_path, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "opstudy", *arguments]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "distributed"})
