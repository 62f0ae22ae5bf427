"""Redaction removes paths and names from error text and changes nothing else."""

from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opstudy.core.privacy import redact_host_details


@contextmanager
def mock_account(user_name, home_directory):
    with (
        mock.patch("socket.gethostname", return_value="node17.example.org"),
        mock.patch("psutil.Process.username", return_value=user_name),
        mock.patch.object(Path, "home", return_value=Path(home_directory)),
    ):
        yield


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/srv/project/kernel.py", line 3', 'File "kernel.py", line 3'),
        ("gcc -isystem/home/user/inc -L/opt/acme/lib", "gcc -isystem…/inc -L…/lib"),
        ("file:///Users/user/k.ptx", "file:k.ptx"),
        ("LD=/lib:/home/user/lib", "LD=/lib:lib"),
        ("no such directory: /home/bob", "no such directory: …"),
        ("-I/mnt/Alice Smith/include", "-I…/include"),
        (r"C:\Users\bob\k.cu and 'D:\\acme\\k.cu'", "k.cu and 'k.cu'"),
        (r"\\fileserver\acme\k.cu", "k.cu"),
        ("cannot write /tmp/torchinductor_alice", "cannot write torchinductor_<user>"),
        ("alice@node17 is node17.example.org", "<user>@<host> is <host>"),
        ("malice", "malice"),
    ],
)
def test_paths_and_names_are_redacted(text, expected):
    with mock_account("alice", "/mnt/Alice Smith"):
        assert redact_host_details(text) == expected


@pytest.mark.parametrize("user_name", ["root", "runner", "user", "1000"])
@pytest.mark.parametrize(
    "text",
    [
        "square root of a negative number",
        "the runner raised a user error after 1000 steps",
        "a/b, read/write and cube/root/x",
        "(a+b)/c/d, x[0]/2/n, -b/2/a, n // 2 and -inf/inf/nan",
        "see https://pytorch.org/docs/home/notes/cuda.html or tcp://127.0.0.1:8786",
        "../include/k.h, ./k/a.py and 3 GB/s/SM",
    ],
)
def test_ordinary_text_is_unchanged(user_name, text):
    with mock_account(user_name, "/root"):
        assert redact_host_details(text) == text


PREFIXES = ["", "in ", "'", "(", "-I", "-isystem", "-Wl,-rpath,", "--out=", "PATH=/bin:", "file://", "host:"]
PREFIXES += ["sqlite:///", "error\\n", "\x1b[01m\x1b[K", "@"]


@given(
    prefix=st.sampled_from(PREFIXES),
    root=st.sampled_from(["/", "/home/", "/Users/", "/root/", "/usr/local/", "C:/"]),
    directories=st.lists(st.text("az09._-+é", max_size=4).map("secret{}".format), min_size=1, max_size=4),
    suffix=st.sampled_from(["", ":12: error", "'", ") failed"]),
)
def test_no_directory_of_an_absolute_path_remains(prefix, root, directories, suffix):
    with mock_account("root", "/root"):
        redacted = redact_host_details(f"{prefix}{root}{'/'.join(directories)}/k.ptx{suffix}")
    assert "secret" not in redacted
    assert redacted.endswith(f"k.ptx{suffix}")
