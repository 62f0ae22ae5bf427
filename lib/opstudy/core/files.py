"""Atomic file writes, and file hashes."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

FilePath = str | os.PathLike[str]


def write_atomically(contents: Mapping[Path, str]) -> None:
    """Write each text to a temporary file and then rename them all, so that a full disk replaces no file."""
    temporary_paths = {path: path.with_name(f".{path.name}.{os.getpid()}.part") for path in contents}
    try:
        for path, temporary_path in temporary_paths.items():
            temporary_path.write_text(contents[path], encoding="utf-8", errors="backslashreplace", newline="")
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def hash_file(path: Path) -> str | None:
    with suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return None
