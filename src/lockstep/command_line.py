"""`ls.main`, a script's command line, and the `lockstep` command. Each command imports only what it needs."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lockstep.datasets import importing
from lockstep.datasets.errors import LockstepError, Refused
from lockstep.tools import TOOLS
from lockstep.trainers import tracebacks

if TYPE_CHECKING:
    from lockstep.trainers.trainer import Trainer


def main(trainer_class: type[Trainer], /, *, stages: Callable[..., Any] | None = None, **defaults: Any) -> None:
    """Do what the command line says. Keywords give this script's own defaults.

    With `stages`, training calls `stages(an ls.Stages, **the fields that were given)`.
    Exits with 2 if something is refused, 1 if the run fails, and 128 plus the signal if it is stopped.
    """
    from lockstep import arguments
    from lockstep.trainers.trainer import Trainer

    with _exiting():
        if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
            raise Refused(f"ls.main takes a Trainer class, like ls.main(MyTrainer), and got {trainer_class!r}.")
        if stages is not None and not callable(stages):  # A field of that name.
            defaults, stages = {**defaults, "stages": stages}, None
        arguments.obey(trainer_class, defaults, stages, f"python {os.path.basename(sys.argv[0])}")


def lockstep() -> None:
    """The command. Its Trainer is named in a job file, unless it works on a directory or a cluster."""
    with _exiting():
        name, *rest = sys.argv[1:] or ["--help"]
        asks_for_help = bool({"--help", "-h"} & {name, *rest[:1]})
        if name in TOOLS and name != "check" and not asks_for_help:
            return TOOLS[name].run(name, rest, {})
        importing.quickly("lockstep.arguments")
        from lockstep import arguments, submitting
        from lockstep.trainers.options import OPTIONS

        if name == "check" and rest and submitting.is_cluster_file(rest[0]):
            submitting.on_head(rest[0], "lockstep", "check", *rest[1:])
        is_for_job = name == "check" and any(map(arguments.is_job_file, rest))
        if is_for_job or name not in (*TOOLS, "--help", "-h"):
            arguments.obey(None, {}, None, "lockstep")
        elif asks_for_help:
            tools = (f"  {f'{name} {tool.usage}':<48}  {tool.help}" for name, tool in TOOLS.items())
            print("usage: lockstep COMMAND job.yaml [name=value ...]", "", arguments.list_commands(), "", sep="\n")
            print("With no job file:", *tools, sep="\n")
        else:
            TOOLS[name].run(name, rest, arguments.parse(rest, OPTIONS, {}))


@contextmanager
def _exiting() -> Iterator[None]:
    try:
        yield
    except LockstepError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refused) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        print(tracebacks.describe(error), end="", file=sys.stderr)
        sys.exit(1)
