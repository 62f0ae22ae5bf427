"""Our kernels against the best passing peer, case by case, and against the floor.

python benchmarks/kernels.py [FAMILY ...]     run `models`, 24 cases of `full` and 12 fresh ones
python benchmarks/kernels.py --of DIRECTORY      tabulate an earlier run

FlagGems is among pooling's peers if it is installed. A missed goal is in bold.
"""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path
from random import Random
from subprocess import Popen
from sys import executable

import pandas as pd
from draws import DRAWS
from standing import format_goals_table, format_ratios_table, join_peer_times

import opstudy
from opstudy.engine.plan import as_family
from opstudy.suites.files import format_params_file
from opstudy.suites.selection import parse_cases

SUITES = ["models", "sample", "fresh"]
# These runners demonstrate a fault or a pitfall, and are not meant to be fast.
NON_PEERS = {"torch-indexed", "torch-global-ieee", "torch-tf32"}
FLAG_GEMS = f"{Path(__file__).with_name('flag_gems_runner.py')}:flaggems"


def format_params(families: list[str], suites: list[str], random: Random) -> str:
    cases = {
        "models": lambda name: opstudy.cases(name, "models"),
        "sample": lambda name: Random(0).sample(opstudy.cases(name, "full"), 24),
        "fresh": lambda name: parse_cases(as_family(name), [DRAWS[name](random) for _ in range(12)]).cases,
    }
    return "---\n".join(
        format_params_file(suite, {name: cases[suite](name) for name in families}) for suite in suites
    )


def run_reports(families: list[str], suites: list[str], peers: list[str], directory: Path) -> None:
    built_in = {runner.name for name in families for runner in as_family(name).runners}
    runs = {directory: [f"--runner={name}" for name in sorted({*(peers or built_in - NON_PEERS), "triton"})]}
    if not peers and "pooling" in families and find_spec("flag_gems"):
        runs[directory / "flaggems"] = ["pooling", f"--runner={FLAG_GEMS}"]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        print(format_params(families, suites, Random()), file=file, flush=True)
        command = [executable, "-m", "opstudy", "run", f"--params={file.name}"]
        for process in [Popen([*command, f"--out={out}", *options]) for out, options in runs.items()]:
            process.wait()


def format_tables(directory: Path) -> str:
    runs = {directory, *(report.parent for report in directory.glob("*/*-*.json"))}
    ours = join_peer_times(pd.concat([opstudy.load(run).frame for run in runs], ignore_index=True))
    return f"{format_ratios_table(ours)}\n\n{format_goals_table(ours)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--of", metavar="DIRECTORY")
    parser.add_argument("--suite", action="append", choices=SUITES, help="only this suite")
    parser.add_argument("--peer", action="append", metavar="RUNNER", help="only this peer")
    parser.add_argument("--out", metavar="DIRECTORY", help="keep the reports here")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(DRAWS):
        parser.error(f"no kernel for {', '.join(unknown)}; choose from {', '.join(DRAWS)}")
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(arguments.of or arguments.out or scratch)
        if not arguments.of:
            run_reports(
                arguments.families or list(DRAWS), arguments.suite or SUITES, arguments.peer, directory
            )
        print(format_tables(directory))
