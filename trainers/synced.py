"""On a cluster's head, keeps runs out of the project's folder, which the launcher overwrites with the user's own."""

import os
import shutil
from pathlib import Path

from lockstep.datasets.errors import Refused

VARIABLE = "LOCKSTEP_PROJECT"
_LIST = "runs/.linked"


def sheltered(path: str) -> str:
    """The place of a run: below runs/ if it would lie elsewhere in the project, with a link to it."""
    if not (project := os.environ.get(VARIABLE)) or not (runs := Path(project, "runs")).is_symlink():
        return path
    asked, root = Path(path).resolve(), Path(project).resolve()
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
    _link(root, name)
    return str(place)


def restore_links(project: Path) -> None:
    """After a sync, which puts a folder of the user's in the place of a link of the same name."""
    for name in _linked(project):
        if (project / "runs" / name).exists():
            _link(project, Path(name))


def _linked(project: Path) -> list[str]:
    return (project / _LIST).read_text().splitlines() if (project / _LIST).exists() else []


def _link(project: Path, name: Path) -> None:
    if not (link := project / name).is_symlink():
        if link.exists():  # The original is still on the user's machine.
            shutil.rmtree(link)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(project / "runs" / name)
