"""The directories that hold notebooks and params files."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]
BUNDLED_DIRECTORY = (PACKAGE_DIRECTORY / (PACKAGE_DIRECTORY / "root.txt").read_text().strip()).resolve()


def get_project_directory() -> Path:
    """Return the working directory, or its parent if the working directory is notebooks/."""
    directory = Path.cwd()
    return directory.parent if directory.name == "notebooks" else directory


def find_project_file(subdirectory: str, name: str) -> Path:
    """Return the project's copy of `subdirectory/name` if it exists, or else the bundled file."""
    path = get_project_directory() / subdirectory / name
    return path if path.is_file() else BUNDLED_DIRECTORY / subdirectory / name
