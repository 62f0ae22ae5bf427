"""The syntax that names an object in the user's code: `file.py:name`, `package.module:name` or `file.py`."""

from pathlib import Path


def is_import_spec(spec: object) -> bool:
    return isinstance(spec, str) and (":" in spec or spec.endswith(".py"))


def split_import_spec(spec: str) -> tuple[str, str]:
    """Return the file or module, and the object's name, which is empty for a whole file."""
    source, _, name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
    return source, name


def resolve_spec_file(spec: str) -> Path | None:
    """Return the absolute path of the file in `spec`, or None if it names a module."""
    source, _ = split_import_spec(spec)
    return Path(source).expanduser().resolve() if source.endswith(".py") else None
