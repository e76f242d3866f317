"""`ls.main`, a script's command line, and the `lockstep` command."""

import copy
import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lockstep import commands, submitting, sweep_arguments
from lockstep.commands import COMMANDS
from lockstep.datasets.errors import LockstepError, Refused, suggest
from lockstep.tools import TOOLS
from lockstep.trainers import dotted, synced, tracebacks
from lockstep.trainers.fields import REQUIRED, Field, fields_of, resolve, without_credentials
from lockstep.trainers.options import OPTIONS
from lockstep.trainers.trainer import Trainer, trainer_fields


def main(trainer_class: type[Trainer], /, *, stages: Callable[..., Any] | None = None, **defaults: Any) -> None:
    """Do what the command line says. Keywords give this script's own defaults.

    With `stages`, training calls `stages(an ls.Stages, **the fields that were given)`.
    Exits with 2 if something is refused, 1 if the run fails, and 128 plus the signal if it is stopped.
    """
    with _exiting():
        if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
            raise Refused(f"ls.main takes a Trainer class, like ls.main(MyTrainer), and got {trainer_class!r}.")
        if stages is not None and not callable(stages):  # A field of that name.
            defaults, stages = {**defaults, "stages": stages}, None
        _run(trainer_class, defaults, stages, f"python {os.path.basename(sys.argv[0])}")


def lockstep() -> None:
    """The command. Its Trainer is named in a job file, unless it works on a directory or a cluster."""
    with _exiting():
        name, *rest = sys.argv[1:] or ["--help"]
        if name == "check" and rest and submitting.is_cluster_file(rest[0]):
            submitting.on_head(rest[0], "lockstep", "check", *rest[1:])
        is_for_job = name == "check" and any(map(_is_job_file, rest))
        if name in ("--help", "-h") or (name in TOOLS and not is_for_job and {"--help", "-h"} & {*rest[:1]}):
            tools = (f"  {f'{name} {tool.usage}':<48}  {tool.help}" for name, tool in TOOLS.items())
            print("usage: lockstep COMMAND job.yaml [name=value ...]", "", _commands(), "", sep="\n")
            print("With no job file:", *tools, sep="\n")
        elif name in TOOLS and not is_for_job:
            TOOLS[name].run(name, rest, _parse(rest, OPTIONS, {}) if name == "check" else {})
        else:
            _run(None, {}, None, "lockstep")


def _is_job_file(argument: str) -> bool:
    return argument.lower().endswith((".yaml", ".yml")) and ("=" not in argument or os.path.isfile(argument))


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


def _run(
    cls: type[Trainer] | None, defaults: Mapping[str, Any], stages: Callable[..., Any] | None, program: str
) -> None:
    is_on_head = synced.settle() is not None
    arguments = sys.argv[1:]
    name = arguments[0] if arguments and arguments[0] in COMMANDS else "train"
    own = fields_of(command := COMMANDS[name], command)
    rest = [argument for argument in arguments[name in arguments[:1] :] if argument not in ("--help", "-h")]
    if files := list(filter(_is_job_file, rest)):
        cls, defaults = _with_files(cls, defaults, files, {a.partition("=")[0] for a in rest} - own.keys())
    if cls is None:
        raise Refused(
            f"Give a job file that names its trainer: lockstep {name} job.yaml. "
            f"The commands are {', '.join(COMMANDS | TOOLS)}."
        )
    if dataclasses.is_dataclass(cls):
        raise Refused(f"Remove @dataclass from {cls.__name__}: a Trainer takes its fields without it.")
    fields = trainer_fields(cls)
    if "--help" in arguments or "-h" in arguments:
        print(_help(program, name, cls, own, {"keep": 1, **defaults} if name == "sweep" else defaults))
        return
    defaults, rest = dict(defaults), [argument for argument in rest if argument not in files]
    section = {} if "sweep" in fields else defaults.pop("sweep", {})
    space, preset, rest = sweep_arguments.sort(section, rest, fields) if name == "sweep" else ({}, {}, rest)
    typed = _parse(rest, fields | OPTIONS | own, defaults | preset)
    settings = resolve(own, preset | {key: typed.pop(key) for key in own.keys() & typed.keys()}, "argument")
    called = [program] if program == "lockstep" else sys.orig_argv[: len(sys.orig_argv) - len(arguments)]
    single = [without_credentials(a) for a in rest if re.split("[.=]", a)[0] not in {*own, "dir"}]
    single += ["dir=none"] * bool(defaults.get("dir"))  # The usual one is then the sweep's.
    words = {"program": called, "names_train": program == "lockstep", "arguments": [*files, *single]}

    def how_to_resume(dir: str) -> str:
        if is_on_head:  # The command that was typed is on another machine.
            return f"run the same command again, with {shlex.quote(f'dir={dir}')}"
        kept = [argument for argument in arguments if not argument.startswith("dir=")]
        return "run: " + shlex.join([*called, *kept, f"dir={dir}"])

    command(**settings).run(commands.Job(cls, defaults, typed, stages, how_to_resume, space, words))


def _with_files(
    cls: type[Trainer] | None, defaults: Mapping[str, Any], files: list[str], typed: set[str]
) -> tuple[type[Trainer] | None, dict[str, Any]]:
    """A later file's settings replace an earlier one's."""
    from lockstep import job_files

    values = dict(defaults)
    for file in files:
        values |= job_files.read(file)
    sys.path[:0] = [
        folder
        for folder in dict.fromkeys([*(os.path.dirname(os.path.abspath(f)) for f in files), os.getcwd()])
        if folder not in sys.path
    ]
    if "trainer" in values:
        cls = dotted.find(named := values.pop("trainer"), "lockstep")
        if not (isinstance(cls, type) and issubclass(cls, Trainer)):
            raise Refused(f"trainer: {named} is not a subclass of ls.Trainer.")
    if cls:
        cls = job_files.with_named_parts(cls, values.keys() | typed)
        dotted.find_all(values)
        known = trainer_fields(cls) | OPTIONS
        for name in values.keys() - known.keys() - {"sweep"}:
            raise Refused(f"There is no field or option {name!r}, which the job file gives. {suggest(name, known)}")
        values |= {
            name: known[name].parse(text) for name, text in values.items() if str(text).lower() == "none" and text
        }
    return cls, values


def _parse(arguments: Sequence[str], known: Mapping[str, Field], defaults: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals or name.startswith("-"):
            meant = name.lstrip("-").replace("-", "_")
            example = f"{meant}={text or 'VALUE'}" if meant in known else "lr=3e-4"
            raise Refused(
                f"{argument!r} is not of the form name=value, like {example}, nor a command in first place "
                f"({', '.join(COMMANDS)}). --help lists the names."
            )
        name, *keys = name.split(".")
        if name not in known:
            raise Refused(f"There is no field or option {name!r}. {suggest(name, known)}")
        if keys:
            whole = values.get(name, defaults.get(name, known[name].default))
            values[name] = _with_entry(copy.deepcopy(whole), keys, text, argument)
        else:
            values[name] = known[name].parse(text)
    return values


def _with_entry(whole: Any, keys: list[str], text: str, argument: str) -> Any:
    """For `model.width=64`."""
    from lockstep import job_files

    if not isinstance(whole, dict):
        raise Refused(f"{argument!r} sets an entry of {whole!r:.80}, which is not a mapping.")
    first, *rest = keys
    text = f"[{text}]" if "," in text and text[0] not in "[{'\"" else text
    whole[first] = (
        _with_entry(whole.get(first), rest, text, argument) if rest else job_files.parse(text, repr(argument))
    )
    return whole


def _commands() -> str:
    return "\n".join(["Commands:", *(f"  {name:<24}  {command.__doc__}" for name, command in COMMANDS.items())])


def _help(program: str, name: str, cls: type[Trainer], own: Mapping[str, Field], defaults: Mapping[str, Any]) -> str:
    def setting(field: Field) -> str:
        value = defaults.get(field.name, field.default)
        if field.name == "workers" and isinstance(value, tuple):
            value = "..".join(map(str, value))
        return f"{field.name}={'(required)' if value is REQUIRED else '' if value == () else value}"

    lines = [f"usage: {program} {'[COMMAND]' if name == 'train' else name} [job.yaml] [name=value ...]"]
    if cls.__doc__:
        lines += ["", cls.__doc__.strip()]
    lines += ["", _commands()]
    groups = {
        f"{name} takes:": own,
        "Fields say what is learned:": trainer_fields(cls),
        "Options say where and how:": OPTIONS,
    }
    for title, group in groups.items():
        lines += ["", title, *(f"  {setting(field):<24}  {field.help}".rstrip() for field in group.values())] * bool(
            group
        )
    return "\n".join(lines)
