"""The commands and their options. Each imports its implementation when it runs, so that --help is quick."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from opstudy.core.dtypes import parse_dtype
from opstudy.core.errors import EXIT_INTERRUPTED, EXIT_NO_REPORT, EXIT_USAGE, ReportError, UsageError
from opstudy.core.import_spec import is_import_spec
from opstudy.families import parse_family_name

app = typer.Typer(
    help="Is a GPU operator right, and how close to the hardware's limit does it run?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Repeated = list[str] | None
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing files.")]


@contextmanager
def handle_errors() -> Iterator[None]:
    """Turn an expected exception into one message and an exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except (UsageError, ReportError) as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(EXIT_USAGE if isinstance(error, UsageError) else EXIT_NO_REPORT) from None
    except KeyboardInterrupt:
        typer.echo("Stopped. Add --resume to the same command to continue a run.", err=True)
        raise typer.Exit(EXIT_INTERRUPTED) from None


@app.command("run")
def run_command(
    families: Annotated[
        Repeated,
        typer.Argument(metavar="[FAMILY]...", help="By default, all built-in ones. Or file.py:FAMILY."),
    ] = None,
    dtype: Annotated[Repeated, typer.Option(help="Repeatable. By default, all.")] = None,
    suite: Annotated[
        Repeated, typer.Option(help="quick (the default), full, models, edge or huge. Repeatable.")
    ] = None,
    params: Annotated[Path | None, typer.Option(help="A params file instead of the built-in suites.")] = None,
    runner: Annotated[
        Repeated, typer.Option(help="A built-in name, module:function or file.py:function. Repeatable.")
    ] = None,
    case: Annotated[str | None, typer.Option(metavar="GLOB", help="Only cases whose id matches.")] = None,
    phase: Annotated[Repeated, typer.Option(help="Only this phase, such as forward. Repeatable.")] = None,
    seed: Annotated[int, typer.Option(help="The seed of the inputs.")] = 0,
    device: Annotated[
        Repeated, typer.Option(help="Such as cpu or cuda:1. Repeat it to spread reports over GPUs.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="By default, a new directory under reports/.")] = None,
    overwrite: Overwrite = False,
    resume: Annotated[bool, typer.Option("--resume", help="Continue an interrupted run.")] = False,
    timeout: Annotated[
        float, typer.Option(min=0.1, metavar="SECONDS", help="The limit for one row, or one runner's import.")
    ] = 300,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Send the reports to this Dask cluster's workers.")
    ] = None,
) -> None:
    """Check and time runners, and write a report per family and dtype.

    Exit status: 0 every runner passed, 1 a runner failed or was not checked, 2 bad usage or input, 3 a report
    could not be produced.
    """
    with handle_errors():
        family_names, dtypes = (
            [name if is_import_spec(name) else parse_family_name(name) for name in families or []],
            list(map(parse_dtype, dtype or [])),
        )
        params, out = params and params.expanduser(), out and out.expanduser()
        from opstudy.suites.selection import select_suites

        if not any(map(is_import_spec, family_names)):
            select_suites(family_names, suite or [], params)  # Its errors need not wait for torch to load.
        from opstudy.batch.request import Request
        from opstudy.cli.run import run_request

        request = Request(
            families=family_names,
            dtypes=dtypes,
            suites=suite or [],
            params=params,
            runners=runner or [],
            phases=phase or [],
            case_glob=case,
            seed=seed,
            timeout=timeout,
        )
        raise typer.Exit(run_request(request, device or [], scheduler, out, resume, overwrite))


@app.command("list")
def list_command() -> None:
    """Show the families with their dtypes, suites and runners."""
    with handle_errors():
        from opstudy.cli.listing import list_families

        typer.echo("\n".join(list_families()))


@app.command("compare")
def compare_command(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A run's directory, or one of its JSON files.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The run to compare with it.")],
    common_rows: Annotated[
        bool, typer.Option("--common-rows", help="Compare only the rows that both runs checked.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(help="The directory for compare.html. By default, a new one under reports/."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Show on one page what broke, what was fixed and what changed speed between two runs.

    Exit status: 0 nothing got worse, 1 a new failure, a slowdown or a row that is no longer checked, 2 bad
    usage or input, 3 the page could not be produced.
    """
    with handle_errors():
        from opstudy.cli.compare import compare_runs

        raise typer.Exit(compare_runs(old, new, common_rows, out and out.expanduser(), overwrite))


@app.command("init")
def init_command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Created if needed.")],
) -> None:
    """Copy the notebooks and params files into a directory, to edit and run there. Nothing is overwritten."""
    with handle_errors():
        from opstudy.cli.init import copy_bundled_files

        for line in copy_bundled_files(directory.expanduser()):
            typer.echo(line)


@app.command("import")
def import_command(
    log: Annotated[Path, typer.Argument(help="A log with MIOpenDriver or benchdnn commands.")],
    out: Annotated[Path | None, typer.Option(help="The params file. By default, standard output.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert the MIOpenDriver and benchdnn commands in a log into a params file."""
    with handle_errors():
        from opstudy.importers.log import import_log

        typer.echo(import_log(log, out, overwrite))
