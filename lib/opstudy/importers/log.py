"""Extraction of MIOpenDriver and benchdnn commands from a log."""

import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from opstudy.core.errors import UsageError
from opstudy.importers import miopen
from opstudy.importers.benchdnn import DRIVER_FLAGS, BenchdnnParser
from opstudy.importers.collector import Collector
from opstudy.importers.imported_suite import ImportedSuite
from opstudy.importers.miopen_flags import FLAG_NAMES

MAX_LOG_BYTES = 64 * 2**20
ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# The line continuation of POSIX shells, PowerShell and cmd.exe.
LINE_CONTINUATION = re.compile(r"(?:\\|(?<=\s)[`^])$")
COMMAND_START = re.compile(
    r"MIOpenDriver(?:\.exe)?[\"']?\s+(?P<op>\w+)"
    # MIOpen prints an RNN call to stdout without the program name, and to stderr with it.
    r"|(?<!\S)(?P<stdout_op>rnn(?:_seq)?(?:b?fp16)?)(?=\s+-[a-zA-Z]\s)"
    r"|(?P<benchdnn>benchdnn|__REPRO:)(?:\.exe)?[\"']?(?=\s+-)"
)
MIOPEN_START = re.compile(r"MIOpenDriver|(?<!\S)rnn\w*\s+-")
DIGITS = re.compile(r"[0-9]+")
OPTION = re.compile(r"--[a-z]")
DESCRIPTOR = re.compile(r"_?(?:[a-z]{1,3}[0-9]+_?){3}|(?:[a-z]+[0-9]+_?)?sic[0-9]|[0-9]+(?:x[0-9]+)+:[0-9]+x")
# An argument, including a quoted problem name, or a terminator: a shell operator, a comment or a backtick.
TOKEN = re.compile(r"(?P<end>[12]>|[|&;<>`#])|(?:n\"[^\"]*\"?|[^\s|&;<>`])+")


def import_log(log: Path, out: Path | None = None, overwrite: bool = False) -> str:
    """Write the cases in `log` to the params file `out`, and return a summary.

    If `out` is None, return the file's text instead. Raises UsageError if the log cannot be read or has no
    case, or if `out` exists with other content and `overwrite` is false.
    """
    suite = read_log(log)
    if out is None:
        return suite.to_yaml().rstrip()
    if out.expanduser().resolve() == log.expanduser().resolve():
        raise UsageError(f"{out} is the log itself; choose another name for the params file")
    suite.save(out, overwrite)
    return suite.format_summary(out)


def read_log(log: Path) -> ImportedSuite:
    try:
        with log.expanduser().open("rb") as file:
            content = file.read(MAX_LOG_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{log}: {error.strerror}") from None
    if len(content) > MAX_LOG_BYTES:
        raise UsageError(
            f"{log}: a log can be at most {MAX_LOG_BYTES >> 20} MiB; extract the commands with grep"
        )
    try:
        return parse_log(content.decode("utf-8-sig", errors="replace"), log.name)
    except UsageError as error:
        raise UsageError(f"{log}: {error}") from None


def parse_log(text: str, source: str) -> ImportedSuite:
    collector = Collector()
    benchdnn = BenchdnnParser(collector)
    for line_number, line in join_wrapped_lines(ANSI_ESCAPE.sub("", text)):
        parse_line(line, f"line {line_number}", collector, benchdnn)
    suite = collector.build_suite("imported", source)
    if not (suite.cases or suite.left_out):
        raise UsageError(
            "no MIOpenDriver or benchdnn command found. If the log is UTF-16, as PowerShell's > writes it, "
            "save it as UTF-8. MIOpen logs its commands under MIOPEN_ENABLE_LOGGING_CMD=1"
        )
    return suite


def join_wrapped_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the logical lines of `text`, each with the number of its first physical line."""
    start_number, parts = 1, [""]
    is_continued, miopen_prefix = False, None
    for line_number, physical_line in enumerate(io.StringIO(text, newline=None), 1):
        line, has_continuation = LINE_CONTINUATION.subn("", physical_line.rstrip())
        remainder = line if miopen_prefix is None else remove_log_prefix(line, miopen_prefix)
        if is_continued or (miopen_prefix is not None and is_wrapped(parts[-1], remainder)):
            parts.append(remainder)
        elif line or has_continuation:
            yield start_number, " ".join(parts)
            start_number, parts, miopen_prefix = line_number, [line], None
        if miopen_prefix is None and (match := MIOPEN_START.search(line)):
            miopen_prefix = line[: match.start()]
        is_continued = bool(has_continuation)
    yield start_number, " ".join(parts)


def remove_log_prefix(line: str, prefix: str) -> str:
    """Remove the leading tokens that `line` shares with `prefix`. Digits can differ, as in timestamps."""
    tokens = line.split()
    for prefix_token in DIGITS.sub("0", prefix).split():
        if not tokens or DIGITS.sub("0", tokens[0]) != prefix_token:
            break
        del tokens[0]
    return " ".join(tokens).lstrip("> ")


def is_wrapped(previous_line: str, line: str) -> bool:
    """Return whether `line` continues the MIOpenDriver command in `previous_line`."""
    last_token = previous_line.rstrip().rpartition(" ")[2]
    first_token, second_token, *_ = *line.split(maxsplit=2), "", ""
    if last_token.endswith(("MIOpenDriver", "MIOpenDriver.exe")):
        return bool(miopen.OP.fullmatch(first_token))
    if last_token in FLAG_NAMES:
        return bool(first_token) and (not second_token or second_token in FLAG_NAMES)
    # A terminal can wrap inside a value. Joined, its tail is an unknown flag, and the command is reported.
    is_value_tail = bool(re.fullmatch(r"[\d,.x]+", first_token))
    return (second_token if is_value_tail else first_token) in FLAG_NAMES


def tokenize_command(command: str) -> tuple[str, ...]:
    tokens = []
    for match in TOKEN.finditer(command.rstrip("\"',.)]} ")):
        if match["end"]:
            break
        tokens.append(match[0].strip("\"'"))
    return tuple(filter(None, tokens))


def parse_line(line: str, location: str, collector: Collector, benchdnn: BenchdnnParser) -> None:
    matches = list(COMMAND_START.finditer(line))
    if not matches:
        parse_batch_line(line.lstrip(), location, benchdnn)
    for match, next_match in itertools.zip_longest(matches, matches[1:]):
        arguments = line[match.end() : next_match.start() if next_match else None]
        if match["benchdnn"]:
            benchdnn.start_command()
            benchdnn.parse_tokens(tokenize_command(arguments), location, match["benchdnn"])
        elif miopen.OP.fullmatch(op := match["op"] or match["stdout_op"]) or arguments.lstrip()[:1] == "-":
            with collector.catch_unsupported(op, location):
                calls, direction = miopen.parse_command(op, tokenize_command(arguments))
                collector.add_calls(op, location, calls, (match.lastgroup, direction))


def parse_batch_line(line: str, location: str, benchdnn: BenchdnnParser) -> None:
    if line.startswith("--") or DESCRIPTOR.match(line):
        # In a batch file, options persist across lines until the next driver flag.
        tokens = tokenize_command(line)
        if DRIVER_FLAGS.intersection(tokens):
            benchdnn.start_command()
        elif not all(token.startswith("--") or DESCRIPTOR.match(token) for token in tokens):
            return
        benchdnn.parse_tokens(tokens, location, "")
    elif (first_option := OPTION.search(line)) and not line.startswith("#"):
        # After an unknown prefix, only a descriptor distinguishes benchdnn's --pool from another program's.
        tokens = tokenize_command(line[first_option.start() :])
        if DRIVER_FLAGS.intersection(tokens) and any(map(DESCRIPTOR.match, tokens)):
            benchdnn.start_command()
            benchdnn.parse_tokens(tokens, location, "create" if "create:" in line else "run")
