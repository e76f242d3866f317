"""Typed class attributes as named settings: found, checked, parsed from text and recorded."""

import copy
import inspect
import json
import typing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from lockstep.datasets.errors import Refused, suggest

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Field:
    """One setting of a class."""

    name: str
    kind: Any
    default: Any

    @property
    def help(self) -> str:
        """The text in `Annotated[kind, "text"]`."""
        return next((m for m in reversed(getattr(self.kind, "__metadata__", ())) if isinstance(m, str)), "")

    def check(self, value: Any) -> Any:
        """The value as the field's type, or an error that says why not."""
        try:
            checked = self._adapter().validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise Refused(f"{self.name}={value!r} is not valid: {reason[0].lower()}{reason[1:]}.") from None
        if isinstance(value, bool) and type(checked) in (int, float):
            raise Refused(f"{self.name}={value!r} is not valid: input should be a number.")
        return checked

    def parse(self, text: str) -> Any:
        """A value typed on the command line, in the first reading that the field's type accepts."""
        readings: list[Any] = [None] if text.lower() in ("none", "null") else []
        with suppress(ValueError):
            readings.append(json.loads(text))
        for reading in (*readings, text, text.split(",") if text else []):
            try:
                return self.check(reading)
            except Refused:
                continue
        return self.check(text)

    def _adapter(self) -> TypeAdapter[Any]:
        # Wrapped, because pydantic refuses a config for a bare dataclass or model.
        kind: Any = Annotated[self.kind, ""]
        return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True))


def own_field_names(cls: type) -> list[str]:
    """The fields that the body of a class declares."""
    return [
        name
        for name, kind in inspect.get_annotations(cls).items()
        if not name.startswith("_") and "ClassVar" not in str(kind)
    ]


def fields_of(cls: type, base: type) -> dict[str, Field]:
    """All fields of a class. Those of `base` keep its types, so that its checks cannot be annotated away."""
    kinds = typing.get_type_hints(cls, include_extras=True) | typing.get_type_hints(base, include_extras=True)
    names = [name for owner in (base, *reversed(cls.__mro__)) for name in own_field_names(owner)]
    return {name: Field(name, kinds[name], getattr(cls, name, REQUIRED)) for name in names}


def resolve(fields: Mapping[str, Field], given: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Checked values for all fields, with defaults for those not given."""
    for name in given:
        if name not in fields:
            raise Refused(f"There is no {what} {name!r}. {suggest(name, fields)}")
    values = {}
    for name, field in fields.items():
        if name not in given and field.default is REQUIRED:
            raise Refused(f"The {what} {name!r} has no default. Give it a value: {name}=...")
        values[name] = field.check(given[name] if name in given else copy.deepcopy(field.default))
    return values


def recorded(name: str, value: Any) -> Any:
    """A value as run.json holds it, the same in every process."""

    def by_name(item: Any) -> str:
        if hasattr(item, "__qualname__"):
            return f"{item.__module__}.{item.__qualname__}"
        if " at 0x" in repr(item):
            raise Refused(
                f"The field {name!r} holds a {type(item).__name__}, which cannot be recorded with the run. "
                "Make fields of the values that it is built from."
            )
        return repr(item)

    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    return to_jsonable_python(value, fallback=by_name, inf_nan_mode="strings")
