"""Imports of large libraries."""

import gc
from importlib import import_module
from types import ModuleType


def quickly(name: str) -> ModuleType:
    """With the collector off, which would otherwise take a third of the time and find next to nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        return import_module(name)
    finally:
        if was_on:
            gc.enable()
