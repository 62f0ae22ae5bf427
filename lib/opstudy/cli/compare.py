"""`opstudy compare`: writes the comparison's page and returns the exit status."""

from pathlib import Path

from opstudy import compare
from opstudy.batch.notebook_source import read_notebook
from opstudy.batch.output_directory import check_no_overwrite, make_timestamped_path, write_files
from opstudy.cli.console import print_line
from opstudy.core.errors import EXIT_FAILURES, EXIT_OK, ReportError, UsageError
from opstudy.core.locations import find_project_file

PAGE_NAME = "compare.html"


def compare_runs(old: Path, new: Path, common_rows: bool, out: Path | None, overwrite: bool) -> int:
    comparison = compare.load(old, new, common_rows=common_rows)
    source = read_notebook(find_project_file("notebooks", "compare.ipynb"))
    out = out or make_timestamped_path("compare")
    if not overwrite:
        check_no_overwrite(out, [PAGE_NAME])
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write to {out}: {error.strerror}") from None
    print_line(comparison.verdict.text, comparison.verdict.kind)
    for remark in comparison.remarks:
        print_line(remark)
    write_files(out, {PAGE_NAME: render_comparison(source, old, new, common_rows)})
    print_line(str(out / PAGE_NAME))
    return EXIT_FAILURES if comparison.got_worse else EXIT_OK


def render_comparison(source: str, old: Path, new: Path, common_rows: bool) -> str:
    """The executed notebook is not kept, because its parameters are paths on this machine."""
    # It imports Jupyter, which invalid input need not wait for.
    from opstudy.batch.notebook import NotebookRun, export_html

    try:
        executed = NotebookRun(
            source, {"old": str(old), "new": str(new), "common_rows": common_rows}, {}
        ).execute()
    except ReportError as error:
        raise ReportError(f"no page: {error}") from None
    return export_html(executed, "opstudy comparison")
