"""Executes a notebook with papermill, and exports it as a page."""

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient.exceptions import DeadKernelError
from nbconvert import HTMLExporter
from papermill.exceptions import PapermillExecutionError

from opstudy.core.errors import ReportError
from opstudy.engine.processes import describe_exit, kill_process_tree
from opstudy.rendering.markup import render_page

# Cells with this tag are for interactive use, and are not executed in a batch.
EXPLORE_TAG = "explore"
# A Unix socket's path holds only about 100 bytes.
MAX_SOCKET_DIRECTORY_LENGTH = 60


class NotebookRun:
    def __init__(self, source: str, parameters: Mapping[str, Any], environment: Mapping[str, str]) -> None:
        self.notebook = nbformat.reads(source, as_version=4)
        self.notebook.cells = [cell for cell in self.notebook.cells if not has_tag(cell, EXPLORE_TAG)]
        self.parameters, self.environment = dict(parameters), environment
        self.process: subprocess.Popen[bytes] | None = None

    def execute(self) -> Any:
        """Return the executed notebook without private data. Raises ReportError if the execution fails."""
        # Failures are raised as exceptions, which hold everything that the log would.
        logging.getLogger("papermill").setLevel(logging.CRITICAL)
        parent = "/tmp" if len(tempfile.gettempdir()) > MAX_SOCKET_DIRECTORY_LENGTH else None
        with tempfile.TemporaryDirectory(prefix="opstudy", dir=parent) as directory:
            try:
                executed = papermill.execute_notebook(
                    self.notebook,
                    None,
                    self.parameters,
                    kernel_name="python3",
                    kernel_manager_class=self._make_kernel_manager_class(Path(directory)),
                    shutdown_kernel="immediate",
                    progress_bar=False,
                    start_timeout=300,
                )
            except PapermillExecutionError as error:
                raise ReportError(f"its notebook raised {error.ename}: {error.evalue}") from None
            except DeadKernelError:
                raise ReportError(describe_exit(self.process.poll() if self.process else None)) from None
            except Exception as error:
                raise ReportError(f"{type(error).__name__}: {error}") from None
            finally:
                self.kill()
        return remove_private_data(executed)

    def kill(self) -> None:
        if self.process:
            kill_process_tree(self.process)

    def _make_kernel_manager_class(self, directory: Path) -> type[AsyncKernelManager]:
        """The kernel runs this interpreter, on private Unix sockets and without IPython start-up files."""
        run, environment = self, {**os.environ, **self.environment, "IPYTHONDIR": str(directory)}
        environment.pop("MPLBACKEND", None)

        class KernelManager(AsyncKernelManager):
            kernel_spec = KernelSpec(
                language="python",
                argv=[sys.executable, "-P", "-m", "opstudy.batch.jupyter_kernel", "-f", "{connection_file}"],
            )

            def __init__(self, **options: Any) -> None:
                paths = {"ip": str(directory / "s"), "connection_file": str(directory / "c.json")}
                super().__init__(**options, transport="ipc", **paths)

            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override, unused-ignore]
                streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                await super().start_kernel(**options | streams | {"env": environment})
                run.process = self.provisioner.process  # type: ignore[union-attr]

        return KernelManager


def has_tag(cell: Any, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())


def remove_private_data(notebook: Any) -> Any:
    """Remove printed output, which is unbounded, and papermill's metadata, which holds paths."""
    notebook.metadata.pop("papermill", None)
    for cell in notebook.cells:
        cell.metadata.pop("papermill", None)
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.output_type != "stream"]
    return notebook


def replace_injected_parameters(notebook: Any, parameters: Mapping[str, Any]) -> None:
    for cell in notebook.cells:
        if has_tag(cell, "injected-parameters"):
            cell.source = "\n".join(f"{name} = {value!r}" for name, value in parameters.items())


def export_html(notebook: Any, title: str) -> str:
    exporter = HTMLExporter(
        template_name="basic",
        exclude_input=True,
        exclude_output_prompt=True,
        exclude_input_prompt=True,
        exclude_anchor_links=True,
    )
    return render_page(title, exporter.from_notebook_node(notebook)[0])
