"""`opstudy init`: copies of the notebooks and params files, for a user to edit."""

from collections.abc import Iterator
from pathlib import Path

from opstudy.core.errors import UsageError
from opstudy.core.locations import BUNDLED_DIRECTORY

PATTERNS = ("notebooks/*.ipynb", "params/*.yaml")


def copy_bundled_files(directory: Path) -> Iterator[str]:
    """Copy each bundled file that `directory` lacks, and yield a line about each."""
    for source in (path for pattern in PATTERNS for path in sorted(BUNDLED_DIRECTORY.glob(pattern))):
        target = directory / source.relative_to(BUNDLED_DIRECTORY)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            is_created = create_file(target, source.read_bytes())
        except (FileExistsError, NotADirectoryError):
            raise UsageError(
                f"cannot create the directory {target.parent}: a file has that name; choose another"
            ) from None
        except OSError as error:
            raise UsageError(f"cannot write {target}: {error.strerror}") from None
        yield f"wrote       {target}" if is_created else f"kept        {target} (already there)"
    yield "In that directory `opstudy run` uses these copies, and `jupyter lab notebooks` opens them."


def create_file(path: Path, content: bytes) -> bool:
    """Return False if `path` already exists, even as a broken link."""
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    except OSError:
        # The next attempt would mistake the incomplete file for the user's own.
        path.unlink(missing_ok=True)
        raise
    return True
