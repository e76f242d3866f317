"""`ls.main`: a script's command line."""

import dataclasses
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep.datasets.errors import LockstepError, Refused, suggest
from lockstep.trainers import tracebacks
from lockstep.trainers.fields import REQUIRED, Field
from lockstep.trainers.options import OPTIONS, Options
from lockstep.trainers.trainer import Trainer, trainer_fields


def main(trainer_class: type[Trainer], /, **defaults: Any) -> None:
    """Train with the `name=value` arguments of the command line. Keywords give this script's own defaults.

    Exits with 2 if something is refused, 1 if the run fails, and 128 plus the signal if it is stopped.
    """
    try:
        _run(trainer_class, defaults, sys.argv[1:])
    except LockstepError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refused) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        print(tracebacks.describe(error), end="", file=sys.stderr)
        sys.exit(1)


def _run(trainer_class: type[Trainer], defaults: Mapping[str, Any], arguments: Sequence[str]) -> None:
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise Refused(f"ls.main takes a Trainer class, like ls.main(MyTrainer), and got {trainer_class!r}.")
    if dataclasses.is_dataclass(trainer_class):
        raise Refused(f"Remove @dataclass from {trainer_class.__name__}: a Trainer takes its fields without it.")
    fields = trainer_fields(trainer_class)
    if "--help" in arguments or "-h" in arguments:
        print(_help(trainer_class, fields, defaults))
        return
    values = {**defaults, **_parse(arguments, fields | OPTIONS)}
    options = Options(**{name: value for name, value in values.items() if name in OPTIONS})
    trainer = trainer_class(**{name: value for name, value in values.items() if name not in OPTIONS})

    def how_to_resume(dir: str) -> str:
        rest = [argument for argument in arguments if not argument.startswith("dir=")]
        return "run: " + shlex.join([*sys.orig_argv[: len(sys.orig_argv) - len(arguments)], *rest, f"dir={dir}"])

    from lockstep.fitting import start

    start(trainer, options, how_to_resume)


def _parse(arguments: Sequence[str], known: Mapping[str, Field]) -> dict[str, Any]:
    values = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals or name.startswith("-"):
            meant = name.lstrip("-").replace("-", "_")
            example = f"{meant}={text or 'VALUE'}" if meant in known else "lr=3e-4"
            raise Refused(f"{argument!r} is not of the form name=value, like {example}. --help lists the names.")
        if name not in known:
            raise Refused(f"There is no field or option {name!r}. {suggest(name, known)}")
        values[name] = known[name].parse(text)
    return values


def _help(trainer_class: type[Trainer], fields: Mapping[str, Field], defaults: Mapping[str, Any]) -> str:
    def setting(field: Field) -> str:
        value = defaults.get(field.name, field.default)
        if field.name == "workers" and isinstance(value, tuple):
            value = "..".join(map(str, value))
        return f"{field.name}={'(required)' if value is REQUIRED else value}"

    lines = [f"usage: python {os.path.basename(sys.argv[0])} [name=value ...]"]
    if trainer_class.__doc__:
        lines += ["", trainer_class.__doc__.strip()]
    for title, group in (("Fields say what is learned:", fields), ("Options say where and how:", OPTIONS)):
        lines += ["", title, *(f"  {setting(field):<24}  {field.help}".rstrip() for field in group.values())]
    return "\n".join(lines)
