"""The result of importing a log or tracing a model: cases, remarks, and their params file."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from opstudy.core.case import Case
from opstudy.core.errors import UsageError
from opstudy.core.files import FilePath, write_atomically
from opstudy.suites.document import MAX_PARAMS_BYTES
from opstudy.suites.files import format_params_file

MAX_LOCATIONS_SHOWN = 5


@dataclass(frozen=True)
class Remark:
    """Why `count` calls of `op` have no exact case. `places` are their log lines or module names."""

    op: str
    reason: str
    places: tuple[str, ...]
    count: int

    def format_locations(self) -> str:
        shown, hidden_count = self.places[:MAX_LOCATIONS_SHOWN], len(self.places) - MAX_LOCATIONS_SHOWN
        return ", ".join(shown) + (f" and {hidden_count:,} more" if hidden_count > 0 else "")

    def __str__(self) -> str:
        return f"{self.format_locations()}: {self.op}: {self.reason}"


@dataclass(frozen=True, repr=False)
class ImportedSuite:
    """Cases and dtypes by family, calls that have no case (`left_out`), and inexact cases (`changed`)."""

    name: str
    source: str
    cases: dict[str, list[Case]]
    dtypes: dict[str, list[str]]
    left_out: list[Remark]
    changed: list[Remark]

    def format_commands(self, path: FilePath) -> list[str]:
        """Return the commands that run the params file `path`, each family in its recorded dtypes."""
        families_by_dtypes: dict[tuple[str, ...], list[str]] = {}
        for family, dtypes in self.dtypes.items():
            families_by_dtypes.setdefault(tuple(dtypes), []).append(family)
        return [
            shlex.join(
                ["opstudy", "run", *(names if len(families_by_dtypes) > 1 else ()), "--params", str(path)]
            )
            + "".join(f" --dtype {dtype}" for dtype in dtypes)
            for dtypes, names in families_by_dtypes.items()
        ]

    def format_summary(self, path: FilePath | None = None) -> str:
        """Return the counts and remarks and, if `path` is given, the commands that run that params file."""
        sections = {
            f"From {self.source}:": [self._format_counts(family) for family in self.cases] or ["no cases"],
            "Left out:": list(map(str, self.left_out)),
            "Recorded with a difference:": list(map(str, self.changed)),
            "To run:": self.format_commands(path) if path else [],
        }
        blocks = [[title, *(f"  {item}" for item in items)] for title, items in sections.items() if items]
        return "\n".join(replace_control_characters(line) for block in blocks for line in block)

    def to_yaml(self, file_name: str = "FILE") -> str:
        """Return the text of a params file named `file_name`, with the summary as a leading comment."""
        if not self.cases:
            raise UsageError(f"There is no case to save. {self.format_summary()}")
        comment = "".join(f"# {line}\n" for line in self.format_summary(file_name).splitlines())
        text = comment + format_params_file(self.name, self.cases)
        if len(text.encode()) > MAX_PARAMS_BYTES:
            raise UsageError(f"{self.source}: its cases exceed a params file's 1 MiB; import it in parts")
        return text

    def save(self, path: FilePath, overwrite: bool = False) -> None:
        """Write the cases to the params file `path`.

        Raises UsageError if there are no cases, if `path` cannot be written, or if it exists with other
        content and `overwrite` is false.
        """
        path = Path(path).expanduser()
        text = self.to_yaml(path.name)
        try:
            if path.exists() and not path.is_file():
                raise UsageError(f"{path} is not a file; name one, such as {path / 'cases.yaml'}")
            if path.exists() and not overwrite and path.read_bytes() != text.encode():
                raise UsageError(
                    f"{path} exists; choose another name, or replace it with --overwrite "
                    "(from Python, overwrite=True)"
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically({path: text})
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}") from None

    def _format_counts(self, family: str) -> str:
        counts = {"case": len(self.cases[family]), "call": sum(case.calls for case in self.cases[family])}
        parts = [f"{count:,} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items()]
        return f"{family}: {', '.join(parts)}, in {', '.join(self.dtypes[family])}"

    def _repr_html_(self) -> str:
        from opstudy.rendering.markup import TEMPLATES, Html

        template = TEMPLATES.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
        return Html(template.render(suite=self))._repr_html_()

    def __repr__(self) -> str:
        return self.format_summary()


def replace_control_characters(line: str) -> str:
    """A control character from a log could end a YAML comment or act as a terminal escape sequence."""
    return "".join(character if character.isprintable() else "?" for character in line)
