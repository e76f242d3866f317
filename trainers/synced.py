"""On a cluster's head, keeps runs out of the project's folder, which Ray overwrites or deletes."""

import os
import re
import shutil
from pathlib import Path

from lockstep.datasets.errors import Refused

VARIABLE = "LOCKSTEP_PROJECT"
_LIST = "runs/.linked"


def link_runs(project: Path) -> None:
    """Make the project's runs/ a link to the one in the home."""
    kept, runs = Path.home() / "runs", project / "runs"
    if not runs.is_symlink():
        kept.mkdir(exist_ok=True)
        for sent in runs.iterdir() if runs.exists() else ():
            if not (kept / sent.name).exists():
                shutil.move(sent, kept)
        _link(runs, kept)
    restore_links(project)


def settle() -> Path | None:
    """Gives the copy of the user's folder that this process works in, if it does, with its links in place."""
    if uploaded := re.match(r".*/runtime_resources/working_dir_files/[^/]+", os.getcwd()):
        link_runs(Path(uploaded[0]))
        return Path(uploaded[0])
    return Path(os.environ[VARIABLE]) if VARIABLE in os.environ else None


def sheltered(path: str) -> str:
    """The place of a run: below runs/ if it would lie elsewhere in the project, with a link to it."""
    if not (project := settle()):
        return path
    asked, root, runs = Path(path).resolve(), project.resolve(), project / "runs"
    if not asked.is_relative_to(root) or asked == root:
        # Not by way of the link, which a sync may replace while the run goes on.
        return str(runs / asked.relative_to(runs.resolve())) if asked.is_relative_to(runs.resolve()) else path
    name = asked.relative_to(root)
    if (place := runs / name).exists():
        if str(name) not in _linked(root):
            raise Refused(f"On a cluster, dir={name} is kept in runs/{name}, which is taken. Choose another dir.")
    else:
        place.parent.mkdir(parents=True, exist_ok=True)
        asked.mkdir(parents=True, exist_ok=True)
        shutil.move(asked, place)
        with (root / _LIST).open("a") as linked:
            print(name, file=linked)
    _link(root / name, place)
    return str(place)


def restore_links(project: Path) -> None:
    """After a sync, which puts a folder of the user's in the place of a link of the same name."""
    for name in _linked(project):
        if (project / "runs" / name).exists():
            _link(project / name, project / "runs" / name)


def _linked(project: Path) -> list[str]:
    return (project / _LIST).read_text().splitlines() if (project / _LIST).exists() else []


def _link(link: Path, target: Path) -> None:
    if not link.is_symlink():
        if link.exists():  # A copy from the user's machine, of which the latest is kept.
            shutil.rmtree(aside := link.with_name(f".{link.name}-sent"), ignore_errors=True)
            link.rename(aside)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
