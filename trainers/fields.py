"""Typed class attributes as named settings: found, checked, parsed from text and recorded."""

import copy
import dataclasses
import inspect
import json
import math
import re
import sys
import typing
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from types import GenericAlias
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from lockstep.datasets.errors import Refused, suggest
from lockstep.trainers import declarations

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
            checked = self._adapter().validate_python((value,))[0]
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise Refused(f"{self.name}={value!r} is not valid: {reason[0].lower()}{reason[1:]}.") from None
        if isinstance(value, bool) and type(checked) in (int, float):
            raise Refused(f"{self.name}={value!r} is not valid: input should be a number.")
        return checked

    def parse(self, text: str) -> Any:
        """A value typed on the command line, in the first reading that the field's type accepts."""
        readings: list[Any] = [None] if text.lower() in ("none", "null") else []
        readings += [member for name, member in getattr(self.kind, "__members__", {}).items() if name == text]
        with suppress(ValueError):
            readings.append(json.loads(text))
        for reading in (*readings, text, text.split(",") if text else []):
            try:
                return self.check(reading)
            except Refused:
                continue
        return self.check(text)

    def _adapter(self) -> TypeAdapter[Any]:
        try:
            return _adapter_of(self.kind, repr(self.kind))  # Unions are equal in any order, and their texts are not.
        except TypeError:  # It cannot be hashed.
            return _adapter_of.__wrapped__(self.kind, "")


@lru_cache(maxsize=256)
def _adapter_of(kind: Any, _: str) -> TypeAdapter[Any]:
    # Wrapped, because pydantic refuses a config for a bare dataclass or model.
    wrapped: Any = GenericAlias(tuple, kind)
    return TypeAdapter(wrapped, config=ConfigDict(arbitrary_types_allowed=True))


def own_field_names(cls: type) -> list[str]:
    """The fields that the body of a class declares. Not cached, since a worker first makes a class without one."""
    return [
        name
        for name, kind in declarations.annotations(cls).items()
        if not name.startswith("_") and "ClassVar" not in str(kind)
    ]


def field_names(cls: type) -> set[str]:
    """Unlike their types, these are known on a worker too, which lacks the script's imports."""
    return {name for owner in cls.__mro__ for name in own_field_names(owner)}


def fields_of(cls: type, base: type) -> dict[str, Field]:
    """All fields of a class. Those of `base` keep its types, so that its checks cannot be annotated away."""
    owners = {name: owner for owner in (base, *reversed(cls.__mro__)) for name in own_field_names(owner)}
    owners |= dict.fromkeys(own_field_names(base), base)
    return {name: Field(name, _kind(owner, name), getattr(cls, name, REQUIRED)) for name, owner in owners.items()}


@lru_cache(maxsize=1024)
def _kind(owner: type, name: str) -> Any:
    """One annotation alone, since those of other attributes may name what only a type checker imports."""
    only = type("Only", (), {"__annotations__": {name: declarations.annotations(owner)[name]}})
    module_names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        return typing.get_type_hints(only, module_names, dict(vars(owner)), include_extras=True)[name]
    except NameError as error:
        raise Refused(f"The type of {owner.__name__}.{name} is unknown: {error} at the top of its module.") from None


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


def without_credentials(text: str) -> str:
    """With the key and the secret of any URI in it left out."""
    return re.sub(r"(?<=://)[^@\s/:]{0,256}:[^@\s]{0,512}@", "...@", text)


def recorded(name: str, value: Any) -> Any:
    """A value as run.json holds it: the same in every process, and different for different values."""

    def plain(item: Any) -> Any:
        if isinstance(item, BaseModel) or (dataclasses.is_dataclass(item) and not isinstance(item, type)):
            item = dict(item) if isinstance(item, BaseModel) else dataclasses.asdict(item)
        if isinstance(item, Mapping):
            return {str(plain(key)): plain(entry) for key, entry in item.items()}
        if isinstance(item, set | frozenset):
            return sorted(map(plain, item), key=repr)
        if isinstance(item, list | tuple):
            return list(map(plain, item))
        if isinstance(item, str) and not isinstance(item, Enum):
            return without_credentials(str(item))
        if isinstance(item, float) and not math.isfinite(item):
            return str(item)
        return to_jsonable_python(item, fallback=described)

    def described(item: Any) -> str:
        text = f"{item.__module__}.{item.__qualname__}" if hasattr(item, "__qualname__") else repr(item)
        if " at 0x" in text or "<lambda>" in text:
            raise Refused(
                f"The field {name!r} holds {item!r}, which cannot be recorded with the run. "
                "Give a function with a name, or make fields of the values that it is built from."
            )
        for method in ("state_dict", "tolist"):  # The text of a module or a tensor leaves values out.
            if hasattr(type(item), method):
                return f"{text} #{zlib.crc32(json.dumps(plain(getattr(item, method)())).encode()):08x}"
        return text

    return plain(value)


def restored(field: Field, own: Any, stored: Any) -> Any:
    """A field's stored value. The record only describes functions and the like, so those must be given again."""
    for value in (own, stored):
        try:
            if value is not REQUIRED and recorded(field.name, checked := field.check(value)) == stored:
                return checked
        except Refused:
            continue
    raise Refused(
        f"The checkpoint was trained with {field.name}={stored!r}, which cannot be made again from its record. "
        f"Give the Trainer that value, or pass {field.name}= to use another."
    )
