"""The base class of every family's case: the common fields, validation and the case id."""

import itertools
import zlib
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from opstudy.core.fields import Size, View

MAX_LIST_LENGTH = 48


class InvalidCaseError(ValueError):
    """Each field is valid, but their combination describes no operation. A grid drops such cases."""


def format_value(value: object) -> str:
    """Return a field's `value` as it appears in a case id, such as "2x3" for (2, 3)."""
    if isinstance(value, tuple):
        return "x".join(map(format_value, value)) or "scalar"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def format_list(items: tuple[Any, ...]) -> str:
    """Return `items` run-length encoded and joined by "+", or their count and checksum if that is long."""
    runs = [(format_value(item), len(list(run))) for item, run in itertools.groupby(items)]
    text = "+".join(item if count == 1 else f"{item}({count})" for item, count in runs)
    return text if len(text) <= MAX_LIST_LENGTH else f"{len(items)}tensors.{zlib.crc32(text.encode()):08x}"


class Case(BaseModel):
    """One problem for an operator. A family's subclass adds its sizes and options as pydantic fields.

    A default that depends on earlier fields is a `default_factory` that takes their validated values. It
    reads them with `.get`, because a field that failed validation is absent.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    # The names of the inputs that `viewed` accepts.
    operands: ClassVar[tuple[str, ...]] = ()

    name: Annotated[str, Field(max_length=200)] = ""
    # How often a model makes this call. It is only used as the case's weight in a report.
    calls: Size = 1
    view: View = "dense"
    viewed: str = "all"
    backward_twice: bool = False

    @model_validator(mode="after")
    def _validate_viewed(self) -> Self:
        if self.viewed not in ("all", *self.operands):
            choices = ", ".join(("all", *self.operands))
            raise ValueError(f"viewed must be one of {choices}, not {self.viewed!r:.60}")
        if self.view == "dense":
            self.set_derived_fields(viewed="all")
        return self

    def set_derived_fields(self, **fields: object) -> None:
        """Normalize `fields` during validation, so that equivalent problems are equal cases."""
        self.__dict__.update(fields)

    @property
    def id(self) -> str:
        """The stable identifier: the name, the sizes, then each option that is not at its default."""
        family_fields = [field for field in type(self).model_fields if field not in Case.model_fields]
        overrides = self.format_id_parts()
        fields = (*family_fields, "view", "viewed", "backward_twice")
        parts = [overrides[field] if field in overrides else self._format_field(field) for field in fields]
        return "-".join(filter(None, [self.name, *parts]))

    def format_id_parts(self) -> dict[str, str]:
        """Return the id's text for each field that the family abbreviates. An empty text omits the field."""
        return {}

    def dump_explicit_fields(self) -> dict[str, Any]:
        """Return the JSON values of the fields that are not at their default, which rebuild the case."""
        fields = self.model_dump(mode="json")
        return {field: value for field, value in fields.items() if self._is_explicit(field)}

    def copy_with(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced, without validation."""
        return self.model_copy(update=changes)

    def as_executed(self) -> Self:
        """Return the case that the runner and the reference receive, for example with rounded scalars."""
        return self

    def get_default(self, field: str) -> Any:
        """Return the default of `field`, given this case's other fields."""
        definition = type(self).model_fields[field]
        return definition.get_default(call_default_factory=True, validated_data=vars(self))

    def _is_explicit(self, field: str) -> bool:
        return bool(getattr(self, field) != self.get_default(field))

    def _format_field(self, field: str) -> str:
        value = getattr(self, field)
        if not self._is_explicit(field):
            return ""
        if isinstance(value, bool):
            return field if value else f"no_{field}"
        return value if isinstance(value, str) else f"{field}{format_value(value)}"
