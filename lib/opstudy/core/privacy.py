"""Redaction of paths, the host name and the user name from text that goes into shared reports."""

import re
import socket
import sys
from pathlib import Path

import psutil

WEB_URL = re.compile(r"(https?://[^\s'\"]+)")
# A slash after a word or a bracket is a division or part of a relative path, unless the word is a compiler
# flag or an escape sequence.
PATH_START = (
    r"(?P<prefix>(?<![\w-])-(?:[A-Zo]|isystem|iquote|isysroot|idirafter|include|rpath)|\\[nt]|\x1b\[[\d;]*[mK]"
    r"|(?<![\w./\\)\]~])|(?=/(?:home|Users|…)/))"
)
# A POSIX, drive or UNC root, then every component except the last.
PARENT_DIRECTORIES = re.compile(PATH_START + r"(?:/|[A-Za-z]:[/\\]|\\\\)[/\\]*(?:[^\s/\\'\":]+[/\\]+)+")
ANY_HOME_DIRECTORY = r"(?:/|[A-Za-z]:[/\\]+)(?:home|Users)[/\\]+[\w.-]+"
# Default accounts of images and CI services. They identify no one, and are also words in error messages.
GENERIC_USER_NAMES = ("root", "user", "admin", "runner", "worker", "test", "app", "default", "ubuntu")


def redact_host_details(text: str) -> str:
    """Return `text` with absolute paths reduced to their last component, and without host and user names."""
    # Splitting on a capturing group puts the URLs at the odd indices.
    text = "".join(
        part if index % 2 else redact_paths(part) for index, part in enumerate(WEB_URL.split(text))
    )
    host_name = socket.gethostname()
    user_name = psutil.Process().username().rpartition("\\")[2]
    placeholders = {host_name: "<host>", host_name.partition(".")[0]: "<host>"}
    # psutil returns the numeric user ID of an account that has no name.
    if user_name not in GENERIC_USER_NAMES and not user_name.isdigit():
        placeholders[user_name] = "<user>"
    names = "|".join(re.escape(name) for name in placeholders if name)
    # A name can be a suffix, as in torchinductor_NAME.
    return re.sub(rf"(?<![^\W_])(?:{names})(?![\w-])", lambda match: placeholders.get(match[0], ""), text)


def redact_paths(text: str) -> str:
    # These directories are matched literally, because they can contain spaces and end in a private name.
    directories = sorted({str(Path.cwd()), str(Path.home()), sys.prefix} - {"/"}, key=len, reverse=True)
    pattern = "|".join([*map(re.escape, directories), ANY_HOME_DIRECTORY])
    text = re.sub(rf"{PATH_START}/*(?:{pattern})(?![\w-]|\.\w)", r"\g<prefix>/…/…", text)
    return PARENT_DIRECTORIES.sub(lambda match: f"{match['prefix']}…/" if match["prefix"] else "", text)
