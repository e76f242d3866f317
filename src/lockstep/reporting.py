"""`ls.report` and `lockstep report`. Like `lockstep show`, they need directories alone."""

import os
from collections.abc import Iterable
from dataclasses import replace

from lockstep.controlling import runs_in
from lockstep.datasets.errors import Refused
from lockstep.reports import page, sections
from lockstep.trainers.display import format_path
from lockstep.trainers.run import Run
from lockstep.trainers.storage import CannotWrite, Folder
from lockstep.trainers.sweeps.sweep import Sweep

Location = str | os.PathLike[str]
_DEFAULT = "report.html"


def report(dirs: Location | Run | Sweep | Iterable[Location | Run | Sweep], out: Location | None = None) -> str:
    """Write one self-contained HTML page about runs, sweeps or folders of them, and give its path.

    With no `out` it is report.html, which replaces only an earlier report.
    """
    given = list(dirs) if isinstance(dirs, Iterable) and not isinstance(dirs, str | bytes) else [dirs]
    if not given:
        raise Refused("There is nothing to report on. Name a run, a sweep, or a folder of them.")
    file = _destination(out)
    found: dict[str, Run | Sweep] = {}
    try:
        for one in given:
            held = [one] if isinstance(one, Run | Sweep) else runs_in(Folder.at(one))
            found |= {each.dir: each for each in held}
        contents = sections.about(list(found.values()))
    except OSError as error:
        raise Refused(f"The runs cannot be read: {error}. Check the location, and your access to it.") from None
    text = page.render(contents)
    try:
        replace(file.parent, path=file.parent.path or "/").write(file.name, text.encode())
    except CannotWrite as error:
        raise Refused(str(error).replace("another dir", "another out")) from None
    return str(file)


def report_command(*words: str) -> None:
    """Only `out=` and `dir=` are names, since a URI or a folder's name may hold "=" too."""
    outs = [word.removeprefix("out=") for word in words if word.startswith("out=")]
    dirs = [word.removeprefix("dir=") for word in words if not word.startswith("out=")]
    if len(outs) > 1 or not dirs or any(word.startswith("-") or not word for word in dirs):
        raise Refused("usage: lockstep report DIR [DIR ...] [out=FILE]")
    print(format_path(report(dirs, *outs)))


def _destination(out: Location | None) -> Folder:
    file = Folder.at(_DEFAULT if out is None else out)
    if not file.local:
        if "/" not in file.path or (not file.is_file and file.entries()):
            raise Refused(f"out={file} is not a file. Give a name like out={file}/{_DEFAULT}.")
        return file
    # The page is moved into place, which would replace a link or a device itself.
    path = os.path.realpath(file.path)
    if out is None and os.path.lexists(file.path) and not _is_report(path):
        raise Refused(
            f"{_DEFAULT} is here already, and is not a report. Give out=FILE, or out={_DEFAULT} to replace it."
        )
    if (os.path.exists(path) and not os.path.isfile(path)) or str(out).endswith("/"):
        raise Refused(f"out={out} is not a file. Give a name like out={_DEFAULT}.")
    return Folder.at(path)


def _is_report(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return page.MARK.encode() in file.read(1024)
