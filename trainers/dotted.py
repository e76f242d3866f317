"""Objects that are named by a dotted path, as in a YAML file."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from lockstep.datasets.errors import Refused, suggest
from lockstep.trainers import declarations


def find(path: Any, home: str | None = None) -> Any:
    """What `package.module.name` stands for. A name with no dot is looked for in the module `home`."""
    if not isinstance(path, str):
        raise Refused(f"Expected a dotted path, like torch.nn.Linear, and got {path!r:.80}.")
    try:
        return pkgutil.resolve_name(f"{home}.{path}" if home and "." not in path else path)
    except (ImportError, AttributeError, ValueError) as error:
        if home and "." not in path:
            raise Refused(f"{home} has no {path!r}. {suggest(path, dir(pkgutil.resolve_name(home)))}") from None
        raise Refused(f"{path!r} cannot be found: {error}. Write module.name, with the module importable.") from None


def build(spec: Any, *first: Any, home: str | None = None, **defaults: Any) -> Any:
    """Call what a dotted path names, or a mapping's `type` with its `args` and its other entries as keywords."""
    given = dict(spec) if isinstance(spec, Mapping) else {"type": spec}
    if "type" not in given:
        raise Refused(f"{spec!r:.200} does not say what to build. Add its dotted path, like type: torch.nn.Linear")
    name = given.pop("type")
    if not callable(function := find(name, home)):
        raise Refused(f"{name!r} is a {type(function).__name__}, not a class or a function.")
    return call(function, name, defaults | given, *first)


def call(function: Any, name: str, given: Mapping[str, Any], *first: Any) -> Any:
    """With `args` by position and the other entries as keywords. Those that say what to build are built."""
    keywords = {key: _inner(value) for key, value in given.items()}
    args = keywords.pop("args", [])
    arguments = [*first, *(args if isinstance(args, list) else [args])]
    try:
        declarations.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise Refused(f"{name} cannot be called so: {error}.") from None
    except ValueError:  # It has no signature.
        pass
    return function(*arguments, **keywords)


def find_all(value: Any) -> None:
    """Import what a value names, however deep, so that a wrong name shows at once."""
    if is_spec(value):
        find(value["type"])
    for entry in value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ():
        find_all(entry)


def is_spec(value: Any) -> bool:
    """Whether a value says what to build."""
    return isinstance(value, Mapping) and "." in str(value.get("type", ""))


def _inner(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_inner, value))
    if isinstance(value, Mapping) and not is_spec(value):
        return {key: _inner(entry) for key, entry in value.items()}
    return build(value) if is_spec(value) else value
