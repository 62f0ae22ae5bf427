"""Loading of YAML documents together with the line number of each value."""

import itertools
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.nodes import CollectionNode, MappingNode, Node, ScalarNode, SequenceNode

from opstudy.core.errors import UsageError

MAX_PARAMS_BYTES = 2**20
MAX_DEPTH = 20
# Nested aliases can expand a small file exponentially.
MAX_VALUES = 2_000_000
# Inside [ ] or { }, YAML ends the scalar at the tuple's first comma.
PYTHON_TUPLE = re.compile(r"\([^)]*|\(.*,.*\)")


class ParamsConstructor(SafeConstructor):
    """Keeps the shape 0x8 and the name 2024-01-01 as text, and rejects values that YAML would split."""

    def construct_yaml_int(self, node: ScalarNode) -> Any:
        return node.value if "x" in node.value else super().construct_yaml_int(node)

    def construct_object(self, node: Node, deep: bool = False) -> Any:
        if isinstance(node, ScalarNode):
            if not node.style and PYTHON_TUPLE.fullmatch(node.value):
                problem = f"{node.value!r:.60}: YAML has no tuples in ( ); write a list such as [0.9, 0.99]"
                raise ConstructorError(problem=problem, problem_mark=node.start_mark)
        elif isinstance(node, CollectionNode) and node.flow_style:
            check_commas(node)
        return super().construct_object(node, deep)


def check_commas(node: Node) -> None:
    """Reject a thousands separator or a decimal comma inside [ ] or { }, where it would split a number."""
    is_mapping = isinstance(node, MappingNode)
    neighbors = list(itertools.pairwise(itertools.chain(*node.value) if is_mapping else node.value))
    has_spaces = any(b.start_mark.index - a.end_mark.index > 1 for a, b in neighbors)
    for a, b in neighbors[1::2] if is_mapping else neighbors:
        is_plain = all(isinstance(item, ScalarNode) and not item.style for item in (a, b))
        if not is_plain or b.start_mark.index - a.end_mark.index != 1:
            continue
        text = f"{a.value},{b.value}"
        if is_mapping:
            is_ambiguous = bool(re.search(r"\d,\d", text))
        else:
            # [64,128,256] and [8x128,256x8] are compact lists, unlike [512, 1,536] and [50,257x768].
            could_be_number = re.search(r"(?<![\d.])\d{1,3},\d{3}(?![\d.])|^0,\d+$", text)
            is_compact = not has_spaces and a.value.isdigit() == b.value.isdigit()
            is_ambiguous = bool(re.search(r"\d,0\d", text) or (could_be_number and not is_compact))
        if is_ambiguous:
            raise ConstructorError(
                problem=f"the comma in {text!r:.60} splits it into two values; write one number without a "
                "comma (1024, 0.5), or several values as a list with a space after each comma ([1, 24])",
                problem_mark=a.start_mark,
            )


ParamsConstructor.add_constructor("tag:yaml.org,2002:int", ParamsConstructor.construct_yaml_int)
ParamsConstructor.add_constructor("tag:yaml.org,2002:timestamp", ParamsConstructor.construct_yaml_str)


@dataclass(frozen=True)
class SourceLocation:
    """The position of a value in the file `source`. `node` is None for a value passed from Python."""

    source: str
    node: Node | None = None

    def __getitem__(self, key: object) -> "SourceLocation":
        """Return the location of the field or item `key`, or this location if it has none."""
        child = None
        if isinstance(self.node, MappingNode):
            child = next((value for name, value in reversed(self.node.value) if name.value == str(key)), None)
        elif isinstance(self.node, SequenceNode) and isinstance(key, int) and key < len(self.node.value):
            child = self.node.value[key]
        return SourceLocation(self.source, child) if child else self

    @property
    def scalar_text(self) -> str | None:
        """The value as it is written in the file: "007" for the integer 7."""
        return self.node.value if isinstance(self.node, ScalarNode) else None

    def make_error(self, message: object) -> UsageError:
        line = f":{self.node.start_mark.line + 1}" if self.node else ""
        return UsageError(f"{self.source}{line}: {message}")


def load_documents(path: Path) -> list[tuple[Any, SourceLocation]]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_PARAMS_BYTES + 1)
        if len(content) > MAX_PARAMS_BYTES:
            raise UsageError(f"{path}: a params file can be at most 1 MiB; use a grid, or split it")
        return parse_documents(path, content)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except MarkedYAMLError as error:
        cause = " ".join(f"{error.context or ''}: {error.problem}".strip(": ").split())
        if "'\\t'" in cause:
            cause += "; indent with spaces, not tabs"
        elif "\N{NO-BREAK SPACE}".encode() in content:
            cause += "; replace the file's no-break spaces (U+00A0) with spaces"
        raise UsageError(
            f"{path}:{(error.problem_mark or error.context_mark).line + 1}: {cause[:300]}"
        ) from None
    except YAMLError as error:
        raise UsageError(
            f"{path}: cannot decode the file; save it as UTF-8 ({str(error).splitlines()[0]})"
        ) from None


@lru_cache(maxsize=16)
def parse_documents(path: Path, content: bytes) -> list[tuple[Any, SourceLocation]]:
    check_nesting_depth(path, content)
    documents = []
    for node in make_yaml_loader().compose_all(content):
        location = SourceLocation(str(path), node)
        check_alias_expansion(location)
        try:
            documents.append((make_yaml_loader().constructor.construct_document(node), location))
        except (ValueError, TypeError, KeyError) as error:
            raise location.make_error(f"cannot parse a value in this document: {error}") from None
    return documents


def make_yaml_loader() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = ParamsConstructor
    return yaml


def check_nesting_depth(path: Path, content: bytes) -> None:
    depth = 0
    for event in make_yaml_loader().parse(content):
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise UsageError(f"{path}:{event.start_mark.line + 1}: nested more than {MAX_DEPTH} levels deep")


def check_alias_expansion(location: SourceLocation) -> None:
    level, value_count = [location.node], 0
    for _ in range(MAX_DEPTH + 1):
        collections = [node for node in level if node and not isinstance(node, ScalarNode)]
        value_count += sum(len(node.value) for node in collections)
        if not collections:
            return
        if value_count > MAX_VALUES:
            break
        level = [item[1] if isinstance(item, tuple) else item for node in collections for item in node.value]
    raise location.make_error(f"aliases expand to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
