"""Gives class names the same indices in every folder that one `build_data` reads."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from lockstep.datasets.errors import Refused, suggest

_seen: ContextVar[list[list[str]] | None] = ContextVar("classes", default=None)


@contextmanager
def shared_classes(known: Iterable[list[str]] = ()) -> Iterator[None]:
    """Within this, a folder that lacks some classes of an earlier or `known` one takes that one's indices."""
    token = _seen.set(list(known))
    try:
        yield
    finally:
        _seen.reset(token)


def choose_classes(found: set[str], given: Sequence[str] | None, where: str) -> list[str]:
    """The names in order of index."""
    seen = _seen.get()
    if given is None:
        chosen = next((earlier for earlier in seen or () if found <= set(earlier)), sorted(found))
    else:
        chosen = list(map(str, given))
        if len(set(chosen)) < len(chosen):
            raise Refused(f"classes={chosen} names a class twice.")
        for name in sorted(found - set(chosen)):
            raise Refused(f"{where} has the class {name!r}, which classes= lacks. {suggest(name, chosen)}")
    if seen is not None:
        seen.append(chosen)
    return chosen
