"""Validates the arguments of `opstudy run` and splits them into jobs, before any notebook starts."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from opstudy.batch.job import ImportedSource, Job
from opstudy.batch.notebook_source import read_notebook
from opstudy.batch.sources import probe_runners, read_source
from opstudy.core.dtypes import parse_dtype
from opstudy.core.errors import UsageError
from opstudy.core.family import Family
from opstudy.core.import_spec import is_import_spec
from opstudy.core.locations import find_project_file
from opstudy.engine.loading import check_unique_names, find_family, get_family_runners
from opstudy.families import get_family
from opstudy.suites.entries import Suite
from opstudy.suites.selection import (
    filter_suites,
    find_params_file,
    keep_requested,
    load_suites,
    select_suites,
    validate_names,
)


@dataclass(frozen=True, kw_only=True)
class Request:
    families: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    suites: Sequence[str] = ()
    params: Path | None = None
    runners: Sequence[str] = ()
    phases: Sequence[str] = ()
    case_glob: str | None = None
    seed: int = 0
    timeout: float = 300

    def build_jobs(self) -> list[Job]:
        """With several families, a dtype, suite, runner or phase needs to exist for only one of them."""
        suites_by_family, sources = self._load_families()
        families = list(suites_by_family)
        validate_names("dtype", map(parse_dtype, self.dtypes), (family.dtypes for family in families))
        validate_names("phase", self.phases, map(get_phase_names, families))
        sources |= self._validate_runners(families)
        jobs = [
            job
            for family, suites in suites_by_family.items()
            for job in self._build_family_jobs(family, filter_suites(suites, self.case_glob), sources)
        ]
        if not jobs and self.case_glob:
            example = next(iter(suites_by_family[families[0]].values())).cases[0].id
            raise UsageError(
                f"no case matches {self.case_glob!r}; ids look like {example}, and * matches any text"
            )
        if not jobs:
            raise UsageError(
                "no family has one of these dtypes together with one of these runners and phases"
            )
        return jobs

    @property
    def family_spec(self) -> str | None:
        return next(filter(is_import_spec, self.families), None)

    def _load_families(self) -> tuple[dict[Family, dict[str, Suite]], dict[str, ImportedSource]]:
        """Return each family's suites, and the source of the family if it is not built in."""
        if not (spec := self.family_spec):
            selected = select_suites(self.families, self.suites, self.params)
            families = {get_family(name): suite_names for name, suite_names in selected.items()}
            return {family: load_suites(family, names, self.params) for family, names in families.items()}, {}
        if len(self.families) > 1:
            raise UsageError(f"{spec} must be the only family of its run; a later run can use the same --out")
        family, scope = find_family(spec)
        if not re.fullmatch(r"\w[\w.-]*", family.name):
            raise UsageError(
                f"{spec} is named {family.name!r}, which cannot be part of a file name; rename it"
            )
        return {family: load_suites(family, self.suites, self.params)}, {
            spec: read_source(spec, family.name, scope)
        }

    def _validate_runners(self, families: list[Family]) -> dict[str, ImportedSource]:
        import_specs = list(filter(is_import_spec, dict.fromkeys(self.runners)))
        names = [spec for spec in dict.fromkeys(self.runners) if spec not in import_specs]
        if import_specs and len(families) > 1:
            example = f"opstudy run pooling --runner {import_specs[0]}"
            raise UsageError(f"the runner {import_specs[0]} needs one family; name it, as in: {example}")
        validate_names("runner", names, [*map(get_family_runners, families), ["file.py:function"]])
        sources = probe_runners(import_specs, self.timeout)
        check_unique_names([*names, *(source.name for source in sources.values())])
        return sources

    def _build_family_jobs(
        self, family: Family, suites: dict[str, Suite], sources: dict[str, ImportedSource]
    ) -> Iterator[Job]:
        available_runners = {*get_family_runners(family), *sources}
        runners = [spec for spec in dict.fromkeys(self.runners) if spec in available_runners]
        phases = [name for name in get_phase_names(family) if name in self.phases]
        if not suites or (self.runners and not runners) or (self.phases and not phases):
            return
        notebook_path = find_project_file(
            "notebooks", "family.ipynb" if self.family_spec else f"{family.name}.ipynb"
        )
        if not re.search(r"batch\s*=\s*batch", notebook := read_notebook(notebook_path)):
            raise UsageError(
                f"{notebook_path} does not pass batch=batch to report.run; move it away, and run "
                "`opstudy init` for a current copy"
            )
        has_params_file = self.params or not family.cases
        params = find_params_file(family.name, self.params).read_bytes() if has_params_file else None
        public_family = hide_directories(PurePath(self.family_spec or family.name))
        public_params = hide_directories(self.params) if self.params else None
        public_runners = [hide_directories(PurePath(spec)) for spec in runners]
        cases = [case for suite in suites.values() for case in suite.cases]
        for dtype in keep_requested(family.dtypes, list(map(parse_dtype, self.dtypes))):
            yield Job(
                family=family.name,
                family_spec=self.family_spec,
                dtype=dtype,
                suites=list(suites),
                case_glob=self.case_glob,
                runners=runners,
                phases=phases,
                seed=self.seed,
                params=params,
                notebook=notebook,
                command=self._format_command(public_family, dtype, list(suites), public_runners, phases),
                public_paths={"family": public_family, "params": public_params, "runners": public_runners},
                timeout=self.timeout,
                case_bytes=[family.estimate_memory(case, dtype) for case in cases],
                sources=sources,
            )

    def _format_command(
        self, family: str, dtype: str, suites: list[str], runners: list[str], phases: list[str]
    ) -> str:
        options = {
            "dtype": [dtype],
            "suite": suites,
            "params": [hide_directories(self.params)] if self.params else [],
            "runner": runners,
            "phase": phases,
            "case": [self.case_glob] if self.case_glob else [],
            "seed": [str(self.seed)] if self.seed else [],
        }
        words = (
            word for name, values in options.items() for value in values for word in (f"--{name}", value)
        )
        return shlex.join(["opstudy", "run", family, *words])


def get_phase_names(family: Family) -> list[str]:
    return [phase.name for phase in family.phases]


def hide_directories(path: PurePath) -> str:
    """Return only the name of a path that leaves the working directory, since reports are shared."""
    return path.name if path.is_absolute() or ".." in path.parts else str(path)
