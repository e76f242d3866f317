"""The user's own Python files as the driver has them, for workers to import in place of any copy on their disks."""

import importlib
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import machinery, util
from itertools import islice
from pathlib import Path
from typing import Any

import lockstep
from lockstep.datasets.errors import Refused
from lockstep.datasets.identity import is_installed
from lockstep.trainers.user_code import file_of

MOST_BYTES = 100 << 20
# Enough to tell a folder of code from one of data, which may have millions of files.
_MOST_ENTRIES = 5000
_LOCKSTEP = os.path.dirname(lockstep.__file__)


@dataclass(frozen=True)
class Sources:
    """Modules keep the paths that they have on the driver, so that `__file__` means the same everywhere."""

    files: dict[str, bytes]
    import_path: list[str]

    @classmethod
    def here(cls) -> Sources:
        """Those not yet imported too, since `build_model` may import them.

        A file that is saved later changes nothing until its module is reloaded, or until `forget`.
        """
        global _taken
        if _installed:
            return _installed
        path = [os.path.abspath(folder) for folder in sys.path]
        modules = {name: module for name, module in list(sys.modules.items()) if _is_own(file_of(module))}
        imported = {name: file_of(module) for name, module in modules.items()}
        # An editable install may be found by other means than the path.
        roots = {n: os.path.dirname(f.removesuffix("/__init__.py")) for n, f in imported.items() if "." not in n}
        whole_path = path + [root for name, root in roots.items() if name != "__main__" and root not in path]
        specs = {name: vars(module).get("__spec__") for name, module in modules.items()}  # A reload makes a new one.
        if taken := _taken:
            is_reloaded = any(taken[1].get(name, spec) is not spec for name, spec in specs.items())
            is_new = {f for name, f in imported.items() if name not in taken[1]} - taken[0].files.keys()
            if not is_reloaded and not is_new and set(whole_path) <= set(taken[0].import_path):
                taken[1].update(specs)
                return taken[0]
        own = [folder for folder in path if not is_installed(folder + os.sep)]
        sources = cls(_read_all(list(imported.values()), own), whole_path)
        _taken = (sources, specs)
        return sources

    def install(self) -> None:
        """On a worker. It forgets the modules of earlier jobs if any was edited since."""
        global _installed
        before, _installed = _installed, self
        sys.path[:] = dict.fromkeys(self.import_path + sys.path)
        if before and before.files == self.files:
            return
        if not before:
            sys.path_hooks.insert(0, _Finder)
        for name, module in list(sys.modules.items()) if before else ():
            if isinstance(getattr(module, "__dict__", {}).get("__loader__"), _Loader):
                del sys.modules[name]
                package, _, own_name = name.rpartition(".")  # A namespace package stays.
                getattr(sys.modules.get(package), "__dict__", {}).pop(own_name, None)
        _folders.clear()
        for file in self.files:
            while (file := os.path.dirname(file)) not in _folders:
                _folders.add(file)
        sys.path_importer_cache.clear()
        importlib.invalidate_caches()


_installed: Sources | None = None
_taken: tuple[Sources, dict[str, Any]] | None = None
_folders: set[str] = set()


def forget() -> None:
    """Have the files read again."""
    global _taken
    _taken = None


def _read_all(imported: list[str], folders: list[str]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    seen: set[str] = set()
    size = 0
    for folder in [*folders, *map(os.path.dirname, imported)]:
        for file in _python_files(folder, seen):
            with suppress(OSError):
                if (size := size + os.path.getsize(file)) > MOST_BYTES:
                    raise Refused(
                        f"The Python files in and below {folder} take more than {MOST_BYTES >> 20} MiB, the most "
                        "that is sent to workers. Give the script a folder of its own, or install large packages."
                    )
                files[file] = Path(file).read_bytes()
    for file in set(imported) - files.keys():
        with suppress(OSError):
            files[file] = Path(file).read_bytes()
    return files


def _is_own(file: str) -> bool:
    return (
        file.endswith(".py") and os.path.isabs(file) and not is_installed(file) and not file.startswith(_LOCKSTEP + "/")
    )


def _python_files(folder: str, seen: set[str], is_below: bool = False, in_package: bool = False) -> Iterator[str]:
    """In the folder, and in each below it that has some."""
    if folder in seen or folder == _LOCKSTEP:
        return
    try:
        with os.scandir(folder) as listing:
            entries = list(islice(listing, _MOST_ENTRIES))
    except OSError:
        return
    files = [entry.path for entry in entries if entry.name.endswith(".py")]
    if is_below and not files and not in_package:
        return
    seen.add(folder)
    yield from files
    for entry in entries:
        if entry.name.isidentifier() and (entry.is_symlink() or entry.is_dir()) and not _leads_back(entry):
            yield from _python_files(entry.path, seen, True, in_package=f"{folder}/__init__.py" in files)


def _leads_back(entry: os.DirEntry[str]) -> bool:
    real = os.path.realpath
    return entry.is_symlink() and f"{real(os.path.dirname(entry.path))}/".startswith(f"{real(entry.path)}/")


class _Finder:
    """For one folder of the import path. All but Python files are looked for on this machine's disk."""

    def __init__(self, folder: str) -> None:
        if folder not in _folders:
            raise ImportError
        self._folder = folder
        self._on_disk = machinery.FileFinder(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        )

    def find_spec(self, name: str, target: Any = None) -> machinery.ModuleSpec | None:
        assert _installed
        base = os.path.join(self._folder, name.rpartition(".")[2])
        for file in (f"{base}/__init__.py", f"{base}.py"):
            if file in _installed.files:
                return util.spec_from_file_location(name, file, loader=_Loader(name, file))
        if (spec := self._on_disk.find_spec(name)) or base not in _folders:
            return spec
        spec = machinery.ModuleSpec(name, None)
        spec.submodule_search_locations = [base]
        return spec

    def invalidate_caches(self) -> None:
        self._on_disk.invalidate_caches()

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """What `pkgutil` asks for, when a package imports all its modules."""
        assert _installed
        for file in sorted(_installed.files):
            folder, name = os.path.split(file.removesuffix("/__init__.py").removesuffix(".py"))
            if folder == self._folder:
                yield prefix + name, file.endswith("/__init__.py")


class _Loader(machinery.SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        assert _installed
        return _installed.files[path] if path in _installed.files else super().get_data(path)

    def get_code(self, name: str) -> Any:
        """Compiled files on this disk may be of another copy, and so may the lines that a traceback would show."""
        source = self.get_data(self.path)
        linecache.cache[self.path] = (len(source), None, util.decode_source(source).splitlines(True), self.path)
        return self.source_to_code(source, self.path)
