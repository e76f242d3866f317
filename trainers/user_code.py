"""Tells the user's own modules from installed ones."""

import os
import sys
from types import ModuleType

from lockstep.datasets.identity import is_installed


def user_modules(cls: type) -> dict[str, ModuleType]:
    """The imported modules in or below the folder of the script, or that of a class, by their relative paths."""
    files = [file_of(sys.modules.get(name)) for name in (cls.__module__, "__main__")]
    folders = [os.path.join(os.path.dirname(file) if file else os.getcwd(), "") for file in files]
    found = {}
    for name, module in list(sys.modules.items()):
        path = file_of(module)
        installed = is_installed(path) or name.partition(".")[0] == "lockstep"
        folder = next(filter(path.startswith, folders), None)
        if folder and path.endswith(".py") and not installed:
            found[path.removeprefix(folder)] = module
    return found


def file_of(module: object) -> str:
    path = getattr(module, "__dict__", {}).get("__file__")  # Lazy modules import on any other access.
    return path if isinstance(path, str) else ""
