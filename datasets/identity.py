"""A digest of a function that changes when its code does, or anything that it can reach and may use."""

import dis
import hashlib
import pickle
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from importlib.util import resolve_name
from itertools import pairwise
from typing import Any

import torch

from lockstep.datasets import parcels

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FROM_DICT_OR_", "LOAD_FAST", "STORE_FAST_LOAD_FAST")
_WRAPPERS = (staticmethod, classmethod, type(cache(len)))
# These may find a variable by a name in a string.
_BY_NAME = {"eval", "exec", "globals", "query"}
_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__"}


def digest(value: Any) -> str | None:
    """None if the value holds something that cannot be compared, such as an open connection."""
    try:
        return f"{sys.implementation.cache_tag} {_Digester({}).of(value)}"
    except Exception:
        return None


def is_installed(path: str) -> bool:
    """Whether a module's file is part of Python or of a package, and not the user's own."""
    return "-packages/" in path or path.startswith(_STANDARD_LIBRARY)


class _Digester(pickle.Pickler):
    """Pickle walks the values. What it would name without describing is described here."""

    def __init__(self, described: dict[int, tuple[int, Any]]) -> None:
        self._hash = hashlib.blake2b()
        super().__init__(types.SimpleNamespace(write=self._hash.update), 5)
        self._described = described

    def of(self, value: Any) -> str:
        self.dump(value)
        return self._hash.hexdigest()

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, str | bytes | int | float | None):
            # Pickle would tell equal strings from identical ones, which varies between starts.
            return value.encode(errors="surrogatepass") if type(value) is str else None
        if isinstance(value, set | frozenset):
            return "set", sorted(_Digester(dict(self._described)).of(item) for item in value)
        if isinstance(value, torch.Tensor):
            return str(value.dtype), tuple(value.shape), parcels.raw(value)
        if isinstance(value, types.CodeType):
            flags = (value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_exceptiontable)
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars, flags
        if isinstance(value, types.MappingProxyType):
            return (dict(value),)
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, cached_property):
            return (value.func,)
        if not isinstance(value, types.FunctionType | types.MethodType | type | types.ModuleType):
            return (type(value).__name__, value.__wrapped__) if type(value) in _WRAPPERS else None

        key = id(value) if not isinstance(value, types.MethodType) else hash((id(value.__self__), id(value.__func__)))
        if key in self._described:
            return "again", self._described[key][0]
        self._described[key] = (len(self._described), value)
        return _describe(value)


def _describe(value: Any) -> tuple[Any, ...]:
    if isinstance(value, types.MethodType):
        function = value.__func__
        if not isinstance(function, types.FunctionType) or _library(function.__module__):
            return function, value.__self__
        return function, _used(value.__self__, _attributes(function.__code__).get(function.__code__.co_varnames[0]))
    is_module = isinstance(value, types.ModuleType)
    library = _library(value.__name__ if is_module else value.__module__)
    if is_module:
        return library or ({name: v for name, v in vars(value).items() if not name.startswith("__")},)
    if isinstance(value, type):
        if library:
            return library, value.__qualname__
        own = {n: v for n, v in vars(value).items() if n not in _BOOKKEEPING and not n.startswith(_MACHINERY)}
        return value.__qualname__, type(value), value.__bases__, {n: v for n, v in own.items() if not _is_slot(v)}

    code, uses = value.__code__, _attributes(value.__code__)
    captured = {}
    for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            captured[name] = cell.cell_contents
    if library := _library(value.__globals__.get("__name__")):
        return library, value.__qualname__, captured
    reached = {name: value.__globals__[name] for name in uses if name in value.__globals__ and name not in captured}
    reached = {name: v for name, v in reached.items() if name in set(_names(code))} | captured
    if _BY_NAME & set(_names(code)):
        words = re.findall(r"\w+", " ".join(c for inner in _codes(code) for c in inner.co_consts if isinstance(c, str)))
        reached |= {word: value.__globals__[word] for word in words if word in value.__globals__}
    used = {name: _used(v, uses.get(name)) for name, v in reached.items()}
    return code, value.__defaults__, value.__kwdefaults__, vars(value), used, list(_imports(code, value.__globals__))


_MACHINERY = ("_abc_", "__annotat", "__dataclass_", "__orig_bases__", "__parameters__")


def _is_slot(value: Any) -> bool:
    return isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType)


def _library(name: str | None) -> tuple[str, str] | None:
    """An installed module counts by its version."""
    package = (name or "").partition(".")[0]
    if package == "__main__" or name not in sys.modules:
        return None
    module = sys.modules[name]
    path = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    if path and not is_installed(path) and package != "lockstep":
        return None
    return name, str(vars(sys.modules.get(package, module)).get("__version__"))


def _used(value: Any, attributes: set[str | None] | None) -> Any:
    """Only what is asked of it, so that a function that reads `self.size` does not depend on `self.lr`."""
    if not attributes or None in attributes:
        return value
    if isinstance(value, types.ModuleType) and _library(value.__name__):  # Its settings, such as sys.argv.
        found = {name: vars(value).get(name) for name in sorted(map(str, attributes))}
        return value, {name: v for name, v in found.items() if type(v) in (bool, int, float, str, list)}
    return {name: getattr(value, name, "no such attribute") for name in sorted(map(str, attributes))}


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _names(code: types.CodeType) -> Iterator[str]:
    return (name for inner in _codes(code) for name in inner.co_names)


def _attributes(code: types.CodeType) -> dict[str, set[str | None]]:
    """For each variable, the attributes read from it, with None if it is also used whole."""
    uses: dict[str, set[str | None]] = {}
    for inner in _codes(code):
        for this, following in pairwise(dis.get_instructions(inner)):
            if this.opname.startswith(_LOADS):
                *earlier, last = this.argval if isinstance(this.argval, tuple) else [this.argval]
                for name in earlier if this.opname.startswith("LOAD") else ():
                    uses.setdefault(name, set()).add(None)
                uses.setdefault(last, set()).add(following.argval if following.opname == "LOAD_ATTR" else None)
        if "super" in inner.co_names and inner.co_argcount:
            uses.setdefault(inner.co_varnames[0], set()).add(None)
    return uses


def _imports(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """The modules that a function imports when it runs."""
    for inner in _codes(code):
        steps = list(dis.get_instructions(inner))
        for level, wanted, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                name = resolve_name("." * level.argval + step.argval, namespace.get("__package__"))
                with suppress(ImportError):
                    yield __import__(name, fromlist=wanted.argval or ())
                    yield import_module(name)
